"""Runs a loop's validation so that it leaves no trace on training, and can be stopped between its batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from devkit.core.errors import Refusal
from devkit.core.seeds import host_generators_kept, random_state_kept
from devkit.launchers.stopping import Stopper
from devkit.loop.checkpoint.entries import StateEntries
from devkit.loop.report.numbers import RankReport, agree, as_numbers, check_numbers, mean_over_ranks, values_of
from devkit.loop.report.reporter import OWN_FIELDS
from devkit.loop.shared_errors import SharedError, SharedErrors
from devkit.runtime.runtime import Runtime

T = TypeVar("T")
Validate = Callable[[], Any]


class Interrupted(BaseException):
    """Leaves the user's function. It is no `Exception`, so that an `except` of theirs lets it through."""


class Validation:
    def __init__(
        self, rt: Runtime, validate: Validate, parts: StateEntries, stopper: Stopper, errors: SharedErrors
    ) -> None:
        self._rt, self._validate, self._stopper, self._errors = rt, validate, stopper, errors
        self._modules = [model for model in parts.models.values() if isinstance(model, nn.Module)]
        self.is_running = False

    def run(self) -> dict[str, float] | None:
        """The results by name, or None if the job was told to stop. All ranks call it together."""
        if self._stopper.should_interrupt():
            return None
        handed_out = self._rt.data_group.handed_out
        try:
            with self._apart_from_training(), handed_out.validating() as passes:
                results = _named(self._validate())
        except Interrupted:
            return None
        except SharedError:
            raise
        except Exception as error:
            self._errors.join_next_vote(error)
        self._errors.vote()
        own = RankReport(results, sum(split.rows for each in passes.values() for split in each))
        reports = self._rt.job.cpu_collectives.gather_to_main(own) or []
        if not any(report.weight for report in reports):  # It used no loader.
            reports = [RankReport(report.numbers) for report in reports]
        names = dict.fromkeys(name for report in reports for name in report.numbers)
        unequal = [name for name in names if not agree(values_of(name, reports))]
        means, unequal = self._rt.broadcast(({name: mean_over_ranks(name, reports) for name in names}, unequal))
        if unequal and (problem := handed_out.problem_of_passes(list(passes.values()))):
            raise Refusal(f"validate returned another {unequal[0]} on each rank. {problem}")
        return means

    def interruptible(self, batches: Iterable[T]) -> Iterator[T]:
        remaining, end = iter(batches), object()
        while True:
            batch: Any = end
            with self._errors.held():
                batch = next(remaining, end)
            self._errors.vote()
            if batch is end:
                return
            if self._stopper.should_interrupt():
                raise Interrupted
            yield batch

    @contextmanager
    def _apart_from_training(self) -> Iterator[None]:
        modes = [(module, module.training) for model in self._modules for module in model.modules()]
        self.is_running = True
        try:
            for model in self._modules:
                model.eval()
            with torch.no_grad(), random_state_kept(self._rt.backend), host_generators_kept():
                yield
        finally:
            self.is_running = False
            for module, was_training in modes:
                module.training = was_training
                if hasattr(module, "reshard"):  # A forward pass with no backward leaves FSDP's weights gathered.
                    module.reshard()  # type: ignore[operator]


def _named(results: Any) -> dict[str, float]:
    named = results if isinstance(results, Mapping) else {"val_loss": results}
    if not named or OWN_FIELDS.intersection(named):
        raise Refusal(f"validate returned the names {list(named)}. Return the loss, or names such as val_loss.")
    check_numbers(named)
    return as_numbers(named)
