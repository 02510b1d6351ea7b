"""A language-model job: a `Loop`, with the model's description, its data, its validation and its export."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch

from devkit.config.settings import BatchShape, Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.urls import shown
from devkit.data.batches import Batch, Feed
from devkit.data.contents import SPLIT_FILE, pack_splits
from devkit.data.own_dataset import Dataset
from devkit.data.sampling.rows import Rows
from devkit.loop.checkpoint.folder import MODEL
from devkit.loop.loop import Loop
from devkit.loop.run_folder import RunFolder
from devkit.loop.saves import unknown_metric
from devkit.optim.schedule import Schedule, remember_peak_rates
from devkit.run import record
from devkit.run.batch_shape import describe_choices
from devkit.run.export.hf import export_run, model_files, run_export_is_whole
from devkit.run.inference.sample import print_sample
from devkit.run.naming import folder_of_job
from devkit.run.objectives.objective import Objective
from devkit.run.objectives.preferences import PairLoss, Preferences
from devkit.run.objectives.reference import Reference, reference_key
from devkit.run.objectives.teacher import build_teacher
from devkit.run.resolve import resolve_run
from devkit.run.schedule import describe_jump
from devkit.runtime.runtime import Runtime

if TYPE_CHECKING:
    from devkit.lm.engine.model import LanguageModel

_LOOP_SETTINGS = """steps save_every save_minutes keep keep_best log_every eval_every on_nonfinite on_spike tracker
    profile_steps peak_tflops"""


class Run:
    """All of a recipe but its loop: data, resuming, logging, validation, saving and stopping. Every rank enters it."""

    def __init__(
        self,
        rt: Runtime,
        settings: Settings,
        *,
        trains_all: bool = False,
        pairs: bool = False,
        teacher: str | None = None,
        dataset: Dataset | None = None,
        val_dataset: Dataset | None = None,
    ) -> None:
        """`trains_all` promises that every weight gets the usual optimizer state, so that a model too large for that
        can be refused before it is built. Without it that is only a warning.

        `pairs` reads the data as preference pairs, for `preferences`. `teacher` names the model of `prepare_teacher`.
        `dataset` and `val_dataset` hold rows of token ids, in place of --data.
        """
        self._objective = Objective(pairs=pairs, teacher=teacher, dataset=dataset, val_dataset=val_dataset)
        self._objective.check_settings(settings)
        self._preferences: Preferences | None = None
        self._trains_all = trains_all
        self.finished = False  # whether the folder's run was already complete, so that there is nothing to train
        self._rt, place = rt, folder_of_job(settings, rt.job)
        self._folder = RunFolder(
            rt, place, resume=settings.resume, time_limit=settings.time_limit, requeue=settings.requeue
        )
        self.folder = self._folder.path
        self.settings = replace(settings, out=shown(self.folder))
        self._loop: Loop
        self._batch: Batch | None = None  # handed out, and not yet reported

    @property
    def status(self) -> str:
        """One of starting, running, finished, interrupted and failed."""
        return self._folder.status

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            folder = stack.enter_context(self._folder)
            run = resolve_run(self._rt, self.settings, folder, self._objective, trains_all=self._trains_all)
            self.settings, self.spec, self._corpus, self._origin = run.settings, run.spec, run.corpus, run.origin
            with self._rt.suspend_watchdog():
                self._files = model_files(self.spec) if self._rt.is_main else {}
                if self._rt.is_main:
                    self._files[SPLIT_FILE] = pack_splits(own=run.corpus.split(), trunk=run.trunk)
            self._feed = Feed(self._rt, self.settings, self._corpus.end_of_text, self.spec.tokenizer)
            self._validations = {f"/{name}": rows for name, rows in run.corpus.validations.items()}  # by their suffix
            if run.corpus.validation is not None:
                self._validations[""] = run.corpus.validation
            names = (
                [f"val_loss{suffix}" for suffix in dict.fromkeys([*self._validations, ""])] if self._validations else []
            )
            if self.settings.keep_best not in (None, *names):
                raise unknown_metric(str(self.settings.keep_best), names)
            steps, validates = Schedule.of(run.settings).steps, bool(self._validations)
            self.finished = folder.has_reached(steps) and not (validates and folder.owes_validation())
            if self.finished:
                assert folder.checkpoint
                folder.confirm_finished(
                    self._export,
                    is_whole=not self._rt.is_main or run_export_is_whole(self.folder, folder.checkpoint),
                )
                say(record.describe_finished(folder.checkpoint, self.settings, self.folder))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        was_running = self.status == "running"  # The recipe has left its loop by `break`.
        if was_running:
            self._loop.stop()
        self._stack.__exit__(*error)
        if was_running:
            self._show_model()

    def prepare_teacher(self) -> "LanguageModel":
        """The teacher, frozen and laid out as the model will be. Give it to `prepare_model`."""
        if self.spec.teacher is None:
            raise Refusal("This run has no teacher. Name one, as in Run(rt, settings, teacher=FOLDER).")
        return build_teacher(self._rt, self.spec.teacher, self.settings)

    def preferences(self, model: "LanguageModel", loss: PairLoss) -> Preferences:
        """What trains and validates the model on `loss(log_probs, reference)`, a function of whole pairs' scores.

        The reference is the model as it is now. So call this before `batches` loads a checkpoint into it.
        """
        if not self._objective.pairs or self.status != "starting":
            raise Refusal("Call run.preferences in a Run with pairs=True, before the loop over its batches.")
        train, feed, origin = self._corpus.train, self._feed, self._origin
        needed = {train: feed.training_rows(train, self._folder.step + 1, origin.step, origin.rows_done)}
        needed |= {rows: feed.validation_rows(rows) for rows in self._validations.values()}
        key = reference_key(self.settings, self._rt.precision, self.spec, self._corpus, model.details)
        reference = Reference(self._rt, list(needed), self.folder, key)
        self._preferences = Preferences(self._rt, model, self.settings, loss, reference, train)
        self._preferences.score_reference(feed, needed, self._folder.stopper)
        return self._preferences

    def batches(
        self,
        model: "LanguageModel",
        optimizer: Any,
        state: Mapping[str, Any] | None = None,
        *,
        validate: Callable[[Iterator[Batch]], Mapping[str, Any]] | None = None,
    ) -> Iterator[Batch]:
        """Load the checkpoint, and yield the batches that follow it. Call `report` once for each.

        `optimizer` may be a list of optimizers. `state` is whatever else checkpoints should hold, as for a `Loop`.
        `validate(batches)` replaces the cross-entropy in validation. It returns numbers by name, with "loss".
        """
        if self.finished:
            return
        if self.status != "starting":
            raise RuntimeError("A run has one loop over its batches. To train again, enter another Run.")
        if taken := {"model", "optimizer"}.intersection(state or ()):
            raise Refusal(f"The run's state has its own {taken.pop()!r}. Give yours another name.")
        if self._objective.pairs and self._preferences is None:
            raise Refusal("With pairs=True, call run.preferences first. Both answers would be learned as they are.")
        self._model, self._own_validation = model, validate
        self._loop = self._stack.enter_context(self._make_loop(model, optimizer, state or {}))
        self._describe()
        for batch in self._loop.batches(self._training_batches):
            self._batch = batch
            yield batch
        self._show_model()

    def report(self, *, loss: torch.Tensor, grad_norm: torch.Tensor, lr: float, **extra: Any) -> None:
        """End a step: save, validate and log if they are due.

        `extra` numbers are logged too. Each must be the same on all ranks, or be `loss` itself.
        """
        batch, self._batch = self._batch, None
        if batch is None:
            raise RuntimeError("Call run.report once for each batch of run.batches.")
        if taken := {"tokens", "batch_checksum", "val_loss"}.intersection(extra):
            raise ValueError(f"devkit logs {', '.join(sorted(taken))} itself. Give your own number another name.")
        if batch.bookmarks:  # A new dict, since a save that is under way holds the old one.
            stored = self._folder.run_status.record
            stored["data"] = stored["data"] | {"bookmarks": batch.bookmarks}
        numbers = self._model.metrics | extra
        self._loop.report(
            loss=loss, grad_norm=grad_norm, lr=lr, tokens=batch.tokens, batch_checksum=batch.checksum, **numbers
        )
        self._loop.end_step()

    def save(self) -> None:
        """Save at the end of this step."""
        self._loop.save()

    def finish(self) -> None:
        """Make this step the last: it is validated, saved and exported. A `break` alone only pauses the run."""
        self._loop.finish()

    def _make_loop(self, model: "LanguageModel", optimizer: Any, state: Mapping[str, Any]) -> Loop:
        rt, settings, checkpoint = self._rt, self.settings, self._folder.checkpoint
        _require_stored(model)
        if checkpoint:
            record.require_same_pretrained_weights(checkpoint, settings, model.details)
        remember_peak_rates(optimizer, settings)  # before the checkpoint's rates replace those that it was built with
        return Loop(
            rt,
            self._folder,
            state={"model": model, "optimizer": optimizer, **state},
            validate=self._validate if self._validations else None,
            on_finish=self._export,
            flops_per_token=model.flops_per_token,
            loss_is_share=True,
            config=settings,
            record=record.describe_run(
                settings, rt.world_size, self.spec, self._corpus, self._origin, model.details, checkpoint
            ),
            files=self._files,
            **{name: getattr(settings, name) for name in _LOOP_SETTINGS.split()},
        )

    def _describe(self) -> None:
        say(f"{self.settings.out}: {self._corpus.summary}\n{describe_choices(self.settings, self._rt.world_size)}")
        steps = Schedule.of(self.settings).steps - self._origin.step
        for line in self._corpus.describe_mix(steps, BatchShape.of(self.settings).batch_size):
            say(f"  {line}")
        if self._corpus.train.is_packed:
            say("Conversations that share a row do not see each other.")
        if self.settings.document_attention and self._corpus.has_text:
            say(f"Documents do not see each other. Each ends with token {self._corpus.end_of_text}.")
        if jump := describe_jump(self.settings, self._folder.start.settings, self._loop.step):
            say(jump)

    def _training_batches(self, first_step: int) -> Iterator[Batch]:
        return self._feed.training(self._corpus.train, first_step, self._origin.step, self._origin.rows_done)

    def _validate(self) -> dict[str, Any]:
        """The validation's numbers. Without --val-data, a data mix's are the weighted means of its sources'."""
        found = {suffix: self._measure(rows) for suffix, rows in self._validations.items()}
        if "" not in found:
            weights = {suffix: self._corpus.weights[suffix[1:]] for suffix in found}
            found[""] = {
                name: sum(weight * found[suffix][name] for suffix, weight in weights.items()) / sum(weights.values())
                for name in next(iter(found.values()))
            }
        return {f"val_{name}{suffix}": value for suffix, numbers in found.items() for name, value in numbers.items()}

    def _measure(self, rows: Rows) -> Mapping[str, Any]:
        batches = self._loop.interruptible(self._feed.validation(rows))
        if self._own_validation is not None:
            return self._own_validation(batches)
        if self._preferences is not None:
            return self._preferences.validate(rows, batches)
        return {"loss": self._model.validation_loss(batches)}

    def _export(self) -> None:
        if self._rt.is_main:
            export_run(self._folder.newest_checkpoint(), self.folder, self.spec)

    def _show_model(self) -> None:
        if self.status == "finished":
            with self._rt.suspend_watchdog():
                if self._rt.is_main:
                    say(f"The model is in {shown(self.folder / MODEL)}.")
                    print_sample(self.folder / MODEL, self.settings)


def _require_stored(model: "LanguageModel") -> None:
    stored = {id(tensor) for tensor in model.tensors().values()}
    for name, weight in model.module.named_parameters():
        if id(weight) not in stored and (weight.requires_grad or "lora" not in model.details):
            raise Refusal(
                f"{name} was added to the model after prepare_model, so no checkpoint and no export would hold it. "
                "Add it in a function, and give that to prepare_model as transform=."
            )
