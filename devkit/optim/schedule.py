"""The learning rate of each step."""

import inspect
import math
from dataclasses import dataclass

import torch

from devkit.config.options import OptimizerOptions
from devkit.core.optimizers import Optimizers, parameter_groups, with_inner_optimizers

PEAK = "peak_lr"  # in a parameter group: its own rate, which the schedule scales


@dataclass(frozen=True)
class Schedule:
    """A run's length and learning rates, once every automatic choice is made."""

    steps: int
    peak: float
    floor: float
    warmup_steps: int
    decay_steps: int
    kind: str

    @classmethod
    def of(cls, settings: OptimizerOptions) -> "Schedule":
        steps, peak, floor, warmup = settings.steps, settings.lr, settings.min_lr, settings.warmup_steps
        if steps is None or peak is None or floor is None or warmup is None:
            raise ValueError("The schedule is not filled in. Pass `run.settings`, not the settings that Run was given.")
        decay = (settings.decay_steps or 0) if settings.schedule == "wsd" else steps - warmup
        return cls(steps, peak, floor, warmup, decay, settings.schedule)

    def learning_rate(self, step: int) -> float:
        """The rate of a step, counted from 1: the peak at the end of the warm-up, and the floor at the last step."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if self.kind == "constant" or step <= self.steps - self.decay_steps:
            return self.peak
        progress = (step - (self.steps - self.decay_steps)) / self.decay_steps
        remaining = (1 + math.cos(math.pi * progress)) / 2 if self.kind == "cosine" else 1 - progress
        return self.floor + (self.peak - self.floor) * remaining


def set_learning_rate(optimizer: Optimizers, step: int, settings: OptimizerOptions) -> float:
    """Scale each group's own rate as the schedule scales --lr at this step. `optimizer` may be a list.

    Returns the rate that all groups now have, or where they differ, the schedule's own.
    """
    lr, groups = Schedule.of(settings).learning_rate(step), parameter_groups(optimizer)
    if any(PEAK not in group for group in groups):
        remember_peak_rates(optimizer, settings)
    rates = [lr if group[PEAK] == settings.lr else group[PEAK] * lr / (settings.lr or 1) for group in groups]
    for group, rate in zip(groups, rates, strict=True):
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
    return rates[0] if len(set(rates)) == 1 else lr


def remember_peak_rates(optimizer: Optimizers, settings: OptimizerOptions) -> None:
    """Note each group's rate as its peak. One that was given none, or 0 like all others, gets --lr."""
    members = with_inner_optimizers(optimizer)
    defaults = [inspect.signature(type(each).__init__).parameters.get("lr") for each in members]
    groups = parameter_groups(optimizer)
    has_no_rates = not any(group.get("lr") for group in groups)
    for group in groups:
        # By identity: a rate that the program gave is another object than the default, even if they are equal.
        was_left_out = any(default is not None and group.get("lr") is default.default for default in defaults)
        group.setdefault(PEAK, settings.lr if has_no_rates or was_left_out else float(group.get("lr", 0)))
