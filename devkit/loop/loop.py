"""Everything around a training loop, for any model: resuming, saving, validating, logging and stopping."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import torch

from devkit.config.options import LoopOptions
from devkit.config.values import checked
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.urls import shown
from devkit.loop.batches import BatchSource, as_source, read_together
from devkit.loop.checkpoint.entries import StateEntries
from devkit.loop.checkpoint.state import TrainingState
from devkit.loop.description import check_same_batches, describe_job, describe_models, describe_start
from devkit.loop.report.reporter import Reporter, Workload, check_settings
from devkit.loop.requests import Request, Requests
from devkit.loop.run_folder import RunFolder
from devkit.loop.saves import Saves, unknown_metric
from devkit.loop.shared_errors import SharedErrors
from devkit.loop.step_body import StepBody
from devkit.loop.step_end import StepEnd
from devkit.loop.validation import Validate, Validation
from devkit.runtime.batch.loader import DistributedLoader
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
        self._step_end: StepEnd
        self._body: StepBody | None = None
        self._validation: Validation | None = None
        self.folder = folder.path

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
        return self._body.step if self._body else self._folder.step

    @property
    def epoch(self) -> int:
        """That of the batch at hand, counted from 0."""
        return self._body.epoch if self._body else 0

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
        stream = as_source(source, self._entries.holds(source), self._rt.data_group.handed_out)
        steps = self._resolve_steps(stream)
        folder, validates = self._folder, self._validate is not None
        if folder.has_reached(steps) and not (validates and folder.owes_validation()):
            folder.confirm_finished(self._on_finish)
            fix = f"Give {'more' if self.step >= steps else 'another number of'} steps to extend it"
            say(f"The run in {shown(self.folder)} is already finished, at step {self.step}. {fix}.")
            return
        if isinstance(source, DistributedLoader) and folder.checkpoint:  # The first batch may already be too short.
            source.habit.sums |= folder.checkpoint.manifest.get("sums_batches", False)
        body = self._begin(steps)
        if not self._step_end.is_over:
            with closing(read_together(stream, self.step, steps, self._errors, self._rt.world_size)) as parts:
                yield from body.hand_out(parts, self._spikes, self._options.log_every)
        self._step_end.end()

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
        if self._body is None or self._body.part is None:
            raise RuntimeError("Call report once for each batch of `batches`.")
        is_share = self._workload.loss_is_share
        self._body.report(loss, grad_norm, lr, tokens, batch_checksum, extra, loss_is_share=is_share)

    def end_step(self) -> None:
        """Save, validate and log if they are due. That happens by itself at the end of the loop's body."""
        if self._body:
            self._body.end_step()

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

    def _begin(self, steps: int) -> StepBody:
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
        self._body = self._stack.enter_context(StepBody(rt, folder, self._entries, step_end, self._errors))
        step_end.begin(may_hold_older_state=folder.may_hold_older_state(bool(self._entries.others)))
        return self._body
