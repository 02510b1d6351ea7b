"""Everything around a training loop, for any model: resuming, saving, validating, logging and stopping."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import torch

from devkit.config.options import LoopOptions
from devkit.config.values import checked
from devkit.core.errors import Failure, Refusal
from devkit.core.messages import say
from devkit.core.shards import whole
from devkit.core.urls import shown
from devkit.loop.batches import BatchSource, as_source, read_together
from devkit.loop.checkpoint.entries import StateEntries
from devkit.loop.checkpoint.state import TrainingState
from devkit.loop.description import check_same_batches, describe_job, describe_models, describe_start
from devkit.loop.optimizer_hooks import OptimizerHooks
from devkit.loop.report.numbers import check_numbers
from devkit.loop.report.reporter import Reporter, StepReport, Workload, check_settings
from devkit.loop.report.stragglers import Stragglers
from devkit.loop.requests import Request, Requests
from devkit.loop.run_folder import RunFolder
from devkit.loop.saves import Saves, unknown_metric
from devkit.loop.shared_errors import SharedError, SharedErrors
from devkit.loop.step_end import StepEnd
from devkit.loop.validation import Validate, Validation
from devkit.runtime.batch.loader import LocalBatch
from devkit.runtime.runtime import Runtime
from devkit.runtime.spikes import SpikeDetector

T = TypeVar("T")

_OPTIONS = "save_every save_minutes log_every eval_every keep keep_best tracker on_nonfinite on_spike"


class Loop:
    """A resumable training loop: a context manager that every rank enters. docs/reference/api.md has its arguments."""

    def __init__(
        self,
        rt: Runtime,
        folder: str | Path | RunFolder,
        *,
        state: Mapping[str, object],
        steps: int | None = None,
        epochs: float | None = None,
        save_every: int = 500,
        save_minutes: float = 30.0,
        keep: int = 3,
        keep_best: str | None = None,
        log_every: int = 10,
        validate: Validate | None = None,
        eval_every: int = 500,
        on_finish: Callable[[], object] | None = None,
        resume: str | Path = "auto",
        time_limit: str | float | None = None,
        requeue: bool = False,
        on_nonfinite: Literal["stop", "skip"] = "stop",
        on_spike: Literal["ignore", "warn", "skip"] = "ignore",
        tracker: str | Sequence[str] = (),
        profile_steps: str | None = None,
        flops_per_token: float | None = None,
        peak_tflops: float | None = None,
        loss_is_share: bool = False,
        config: Mapping[str, Any] | LoopOptions | None = None,
        record: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        if (steps is None) == (epochs is None):
            raise Refusal("A Loop needs to know its length. Give steps= or epochs=, and not both.")
        self._options = checked(
            LoopOptions,
            steps=steps,
            epochs=epochs,
            save_every=save_every,
            save_minutes=save_minutes,
            keep=keep,
            keep_best=keep_best,
            log_every=log_every,
            eval_every=eval_every,
            on_nonfinite=on_nonfinite,
            on_spike=on_spike,
            tracker=tracker,
            profile_steps=profile_steps,
            peak_tflops=peak_tflops,
        )
        check_settings(self._options)
        if keep_best is not None and validate is None:
            raise unknown_metric(keep_best, [])
        self._enters_folder = not isinstance(folder, RunFolder)
        if not isinstance(folder, RunFolder):
            folder = RunFolder(rt, folder, resume=resume, time_limit=time_limit, requeue=requeue)
        elif (resume, time_limit, requeue) != ("auto", None, False):
            raise Refusal("Give resume=, time_limit= and requeue= to the RunFolder, which has already been entered.")
        self._rt, self._folder, self._entries = rt, folder, StateEntries(rt, state)
        self._validate, self._on_finish, self._files = validate, on_finish, dict(files or {})
        self._config_class = type(config) if isinstance(config, LoopOptions) else LoopOptions
        config = asdict(config) if isinstance(config, LoopOptions) else config
        self._config, self._record = json.loads(json.dumps([dict(config or {}), dict(record or {})], default=str))
        self._workload = Workload(loss_is_share=loss_is_share, flops_per_token=flops_per_token)
        self._errors, self._requests = SharedErrors(rt), Requests(rt.job.cpu_collectives)
        self._spikes = None if on_spike == "ignore" else SpikeDetector(rt.device, skips=on_spike == "skip")
        self._step_end: StepEnd | None = None
        self._validation: Validation | None = None
        self._part: LocalBatch | None = None  # handed out, and not yet reported
        self._waited, self._stragglers = 0.0, Stragglers(rt)
        self.folder = folder.path
        self.epoch = 0  # of the batch at hand, counted from 0

    def __enter__(self) -> Self:
        """Lock the folder, and load its checkpoint into `state`."""
        rt, folder = self._rt, self._folder
        with ExitStack() as stack:
            if self._enters_folder:
                stack.enter_context(folder)
            self._entries.check_trained_weights()
            if not folder.checkpoint:  # A run that was stored without its scheduler must still open.
                self._entries.check_schedulers()
            self._state = TrainingState(rt, self._entries, self._spikes)
            if "model" not in self._record:
                # A run that goes on from a checkpoint began with that one's weights, not with those just built.
                self._record["model"] = (
                    folder.checkpoint.manifest["model"] if folder.checkpoint else describe_models(rt, self._entries)
                )
            if folder.checkpoint:
                with rt.suspend_watchdog():
                    self._state.restore(folder.checkpoint, folder.is_new_branch)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @property
    def step(self) -> int:
        """The step of the batch at hand, counted from 1. Outside the loop, the number of steps that are done."""
        return self._folder.step + (self._part is not None)

    @property
    def status(self) -> str:
        """One of starting, running, finished, interrupted and failed."""
        return self._folder.status

    @property
    def finished(self) -> bool:
        """Whether the last step is done and saved. After the loop, False means that it was stopped early."""
        return self.status == "finished"

    def batches(self, source: Any = None) -> Iterator[Any]:
        """Yield a batch for each step that is left, and end early on a signal or a time limit.

        `source` is `rt.loader(...)`, a list, a function from the first step to its batches, or an iterable that is
        in `state`. With none, the steps' numbers are yielded. Call `report` once for each.
        """
        if self.status != "starting":
            raise RuntimeError("A loop runs once over its batches, through all epochs. To train again, enter another.")
        stream = as_source(source, self._entries.holds(source))
        steps = self._resolve_steps(stream)
        folder, validates = self._folder, self._validate is not None
        if folder.has_reached(steps) and not (validates and folder.owes_validation()):
            folder.confirm_finished(self._on_finish)
            fix = f"Give {'more' if self.step >= steps else 'another number of'} steps to extend it"
            say(f"The run in {shown(self.folder)} is already finished, at step {self.step}. {fix}.")
            return
        step_end = self._begin(steps)
        if not step_end.is_over:
            with closing(read_together(stream, self.step, steps, self._errors, self._rt.world_size)) as parts:
                asked_at = time.perf_counter()
                self._stragglers.ask_for_batch()
                for part in parts:
                    self._part, self.epoch, self._waited = part, part.epoch, time.perf_counter() - asked_at
                    self._hooks.begin_step(self.step)
                    self._stragglers.begin_step()
                    with self._rt.record_step(self._spikes) as self._step_record, part.in_use():
                        self._step_record.on_backward = lambda: self._stragglers.mark("backward")
                        yield part.data
                    self._end_body(step_end)
                    if step_end.is_over:
                        break
                    asked_at = time.perf_counter()
                    self._stragglers.ask_for_batch()
        step_end.end()

    def report(
        self,
        *,
        loss: torch.Tensor | float,
        grad_norm: torch.Tensor | float | None = None,
        lr: torch.Tensor | float | None = None,
        tokens: int | None = None,
        batch_checksum: int | None = None,
        **extra: torch.Tensor | float,
    ) -> None:
        """Note this step's numbers, without waiting for the device. Each is this rank's mean, and is logged as the
        whole batch's. `tokens` counts over all ranks. The norm and the rate default to those of this step's update."""
        part = self._part
        if part is None or self._step_end is None:
            raise RuntimeError("Call report once for each batch of `batches`.")
        check_numbers({"loss": loss, **extra})
        self._hooks.check_new_groups()
        updates, losses = self._step_record.updates, [] if self._workload.loss_is_share else self._step_record.losses
        spikes = [update.is_spike for update in updates if update.is_spike is not None]
        counts = {"tokens": tokens, "samples": part.samples}
        if batch_checksum is None and part.checksum is not None:
            batch_checksum = part.checksum if self._rt.is_main else 0
        report = StepReport(
            step=self.step,
            loss=whole(torch.as_tensor(loss)),
            losses=losses,
            weight=part.weight,
            grad_norm=_norm_to_log(grad_norm, [update.grad_norm for update in updates]),
            is_spike=torch.stack(spikes).any() if spikes[1:] else next(iter(spikes), None),
            lr=self._hooks.lr if lr is None else lr,
            counts={unit: int(count) for unit, count in counts.items() if count is not None},
            checksum=batch_checksum,
            waited=self._waited,
            extra=extra,
        )
        self._step_end.record(report)
        self._part = None

    def end_step(self) -> None:
        """Save, validate and log if they are due. That happens by itself at the end of the loop's body."""
        if self._step_end is not None and self._part is None:
            self._hooks.end_step()
            self._stragglers.mark("end")
            self._step_end.end_step(self._hooks.is_accumulating)

    def save(self) -> None:
        """Save at the end of this step. Like `finish` and `stop`, it may be called in the loop's body or in `validate`,
        and takes effect one step later if only some ranks call it."""
        self._request("save")

    def finish(self) -> None:
        """Make this step the last, as `break` does. It is saved and validated, and the run counts as finished."""
        self._request("finish")

    def stop(self) -> None:
        """Save and end the loop after this step, as a signal does. The next launch goes on."""
        self._request("stop")

    def interruptible(self, batches: Iterable[T]) -> Iterator[T]:
        """The batches of `validate`, between which a signal or the time limit can end it. The next launch then runs
        it again. Every rank must have equally many."""
        if self._validation is None or not self._validation.is_running:
            return iter(batches)
        return self._validation.interruptible(batches)

    def say(self, text: str) -> None:
        """Print a line from rank 0, above the progress bar."""
        say(text)

    def _end_body(self, step_end: StepEnd) -> None:
        if self._part is not None:
            raise RuntimeError(f"Step {self.step} was not reported. Call report once for each batch.")
        self._hooks.end_step()
        self._stragglers.mark("end")
        if refusal := self._hooks.refusal:
            # Later steps are saved first. After the first two, the mended program does better to start anew.
            step_end.is_between_steps &= self.step > 2
            raise refusal
        step_end.end_body(self._hooks.is_accumulating)
        if self.step % self._options.log_every == 0:
            self._stragglers.check()

    def _request(self, request: Request) -> None:
        if self.status != "running":
            raise RuntimeError(f"Call {request} inside the loop over `batches`. A loop that has ended has been saved.")
        self._requests.own.add(request)

    def _resolve_steps(self, source: BatchSource) -> int:
        """The number of steps. Refuses data that is not the checkpoint's."""
        if self._options.epochs is not None:
            if source.per_epoch is None:
                raise Refusal("epochs= needs batches whose number is known, such as rt.loader's. Give steps= instead.")
            steps = math.ceil(round(self._options.epochs * source.per_epoch, 9))
            self._options = replace(self._options, steps=max(steps, 1), epochs=None)
        if "data" not in self._record:
            self._record["data"] = source.identity
            check_same_batches(self._folder.start, source.identity)
        assert self._options.steps is not None
        return self._options.steps

    def _begin(self, steps: int) -> StepEnd:
        rt, folder, options = self._rt, self._folder, self._options
        own = {name: getattr(options, name) for name in _OPTIONS.split()} | {"seed": rt.seed}
        settings = json.loads(json.dumps(own | self._config | {"steps": steps}))
        record = {"settings": settings, **describe_job(rt, folder.start)}
        record |= self._record | {"versions": record["versions"] | self._record.get("versions", {})}
        is_fp8 = record["fp8"] and record["fp8"]["level"] == "native"
        workload = replace(self._workload, number_format="fp8" if is_fp8 else rt.precision, config=settings)
        reporter = Reporter(rt, options, self.folder, workload, self.step + 1, folder.start.counts)
        if folder.checkpoint:
            self._state.restore_generators(folder.checkpoint)
        if folder.start.last_step(steps) != steps:
            record["finished_early"] = {"step": self.step, "of": steps}
        folder.open(record)
        for line in describe_start(folder.start, record, self._config_class):
            say(line)
        if self._validate is not None:
            self._validation = Validation(rt, self._validate, self._entries, folder.stopper, self._errors)
        saves = Saves(rt, folder, options, self._state, self._errors, self._files)
        step_end = StepEnd(
            rt, folder, options, saves, reporter, self._errors, self._requests, self._validation, self._on_finish
        )
        self._step_end = self._stack.enter_context(step_end)
        self._stack.push(self._leave)
        self._hooks = self._stack.enter_context(OptimizerHooks(self._entries, self._stragglers.after_update))
        for model in self._entries.models.values():
            if isinstance(model, torch.nn.Module) and hasattr(model, "reshard"):  # before FSDP gathers its weights
                hook = model.register_forward_pre_hook(lambda *_: self._stragglers.mark("forward"), prepend=True)
                self._stack.enter_context(hook)
        step_end.begin(may_hold_older_state=folder.may_hold_older_state(bool(self._entries.others)))
        return step_end

    def _leave(self, error_type: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        step_end = self._step_end
        if step_end is None or self.status != "running":
            return
        if error is None:  # The loop was left by `break`.
            try:
                self._hooks.end_step()
                part, self._part = self._part, None
                if part is None:
                    return step_end.leave(self._hooks.is_accumulating)
                has_updated = self._hooks.has_stepped or bool(self._step_record.updates)
                return step_end.leave_inside_step(has_updated, {"samples": part.samples} if part.samples else {})
            except SharedError as shared:
                error = shared
        if isinstance(error, SharedError):
            raise error.kind(f"{error} {step_end.rescue()}") from error.__cause__
        # An error of the user's own, after a step's report.
        is_sound = step_end.is_between_steps and not self._hooks.is_accumulating
        if is_sound and isinstance(error, Exception) and self._errors.is_on_all_ranks(f"{self.folder}/{self.step}"):
            with suppress(Failure):
                say(step_end.rescue())


def _norm_to_log(given: torch.Tensor | float | None, of_updates: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The norm to log. It is not finite if that of any update is not, so that no skipped update goes unnoticed."""
    if len(of_updates) == 1 and (given is None or given is of_updates[0]):
        return of_updates[0]
    total = torch.stack(list(of_updates)).norm() if of_updates else None
    if given is None:
        return total
    return torch.as_tensor(given) if total is None else total * 0 + given
