"""What a Loop does around the program's own code for a step: handing out its batch, taking its report, and leaving."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch

from devkit.core.errors import Failure
from devkit.core.messages import say
from devkit.core.shards import whole
from devkit.loop.checkpoint.entries import StateEntries
from devkit.loop.optimizer_hooks import OptimizerHooks
from devkit.loop.report.numbers import check_numbers
from devkit.loop.report.steps import StepReport
from devkit.loop.report.stragglers import Stragglers
from devkit.loop.run_folder import RunFolder
from devkit.loop.shared_errors import SharedError, SharedErrors
from devkit.loop.step_end import StepEnd
from devkit.runtime.batch.loader import LocalBatch
from devkit.runtime.runtime import Runtime
from devkit.runtime.spikes import SpikeDetector


class StepBody:
    """A context manager, whose exit ends the run after a `break`, and saves what it can after an error."""

    def __init__(
        self, rt: Runtime, folder: RunFolder, entries: StateEntries, step_end: StepEnd, errors: SharedErrors
    ) -> None:
        self._rt, self._folder, self._entries, self._step_end, self._errors = rt, folder, entries, step_end, errors
        self.part: LocalBatch | None = None  # handed out, and not yet reported
        self.epoch = 0
        self._waited, self._stragglers = 0.0, Stragglers(rt)
        self._hooks = OptimizerHooks(entries, self._stragglers.after_update)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._hooks)
            for model in self._entries.models.values():
                if isinstance(model, torch.nn.Module) and hasattr(model, "reshard"):  # before FSDP gathers its weights
                    hook = model.register_forward_pre_hook(lambda *_: self._stragglers.mark("forward"), prepend=True)
                    stack.enter_context(hook)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        self._stack.close()
        if self._folder.status != "running":
            return
        if error is None:
            try:
                return self._leave()
            except SharedError as shared:
                error = shared
        if isinstance(error, SharedError):
            raise error.kind(f"{error} {self._step_end.rescue()}") from error.__cause__
        # An error of the user's own, after a step's report.
        is_sound = self._step_end.is_between_steps and not self._hooks.is_accumulating
        place = f"{self._folder.path}/{self.step}"
        if is_sound and isinstance(error, Exception) and self._errors.is_on_all_ranks(place):
            with suppress(Failure):
                say(self._step_end.rescue())

    @property
    def step(self) -> int:
        return self._folder.step + (self.part is not None)

    def hand_out(self, parts: Iterable[LocalBatch], spikes: SpikeDetector | None, log_every: int) -> Iterator[Any]:
        """Yield each part's data, until the run is over."""
        asked_at = time.perf_counter()
        self._stragglers.ask_for_batch()
        for part in parts:
            self.part, self.epoch, self._waited = part, part.epoch, time.perf_counter() - asked_at
            self._hooks.begin_step(self.step)
            self._stragglers.begin_step()
            with self._rt.record_step(spikes) as self._record, part.in_use() as data:
                self._record.on_backward = lambda: self._stragglers.mark("backward")
                yield data
            self._end_body()
            if self.step % log_every == 0:
                self._stragglers.check()
            if self._step_end.is_over:
                return
            asked_at = time.perf_counter()
            self._stragglers.ask_for_batch()

    def report(
        self,
        loss: torch.Tensor | float,
        grad_norm: torch.Tensor | float | None,
        lr: torch.Tensor | float | None,
        tokens: int | None,
        checksum: int | None,
        extra: Mapping[str, torch.Tensor | float],
        *,
        loss_is_share: bool,
    ) -> None:
        part, updates = self.part, self._record.updates
        assert part is not None
        check_numbers({"loss": loss, **extra})
        self._hooks.check_new_groups()
        spikes = [update.is_spike for update in updates if update.is_spike is not None]
        counts = {"tokens": tokens, "samples": part.samples}
        if checksum is None and part.checksum is not None:
            checksum = part.checksum if self._rt.is_main else 0
        if part.habit and part.habit.sums:
            self._folder.run_status.record["sums_batches"] = True
        report = StepReport(
            step=self.step,
            loss=whole(torch.as_tensor(loss)),
            losses=[] if loss_is_share else self._record.losses,
            weight=part.weight if part.samples else self._rt.data_group.weight,  # The body may read a loader itself.
            grad_norm=_norm_to_log(grad_norm, [update.grad_norm for update in updates]),
            is_spike=torch.stack(spikes).any() if spikes[1:] else next(iter(spikes), None),
            lr=self._hooks.lr if lr is None else lr,
            counts={unit: int(count) for unit, count in counts.items() if count is not None},
            checksum=checksum,
            waited=self._waited,
            extra=extra,
        )
        self._step_end.record(report)
        self.part = None

    def end_step(self) -> None:
        if self.part is None:
            self._mark_end()
            self._step_end.end_step(self._hooks.is_accumulating)

    def _mark_end(self) -> None:
        self._hooks.end_step()
        self._stragglers.mark("end")

    def _end_body(self) -> None:
        if self.part is not None:
            raise RuntimeError(f"Step {self.step} was not reported. Call report once for each batch.")
        self._mark_end()
        if refusal := self._hooks.refusal:
            # Later steps are saved first. After the first two, the mended program does better to start anew.
            self._step_end.is_between_steps &= self.step > 2
            raise refusal
        self._step_end.end_body(self._hooks.is_accumulating)

    def _leave(self) -> None:
        """After a `break`."""
        self._hooks.end_step()
        part, self.part = self.part, None
        if part is None:
            return self._step_end.leave(self._hooks.is_accumulating)
        has_updated = self._hooks.has_stepped or bool(self._record.updates)
        self._step_end.leave_inside_step(has_updated, {"samples": part.samples} if part.samples else {})


def _norm_to_log(given: torch.Tensor | float | None, of_updates: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The norm to log. It is not finite if that of any update is not, so that no skipped update goes unnoticed."""
    if len(of_updates) == 1 and (given is None or given is of_updates[0]):
        return of_updates[0]
    total = torch.stack(list(of_updates)).norm() if of_updates else None
    if given is None:
        return total
    return torch.as_tensor(given) if total is None else total * 0 + given
