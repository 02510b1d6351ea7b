"""The learning rate of each step."""

import inspect
import math
from typing import Any

import torch

from devkit.config.settings import Settings
from devkit.core.optimizers import parameter_groups, with_inner_optimizers

PEAK = "peak_lr"  # in a parameter group: its own rate, which the schedule scales


def learning_rate(step: int, settings: Settings) -> float:
    """Rises in a line to --lr at the end of the warm-up, and reaches --min-lr at the last step. Steps count from 1."""
    peak, floor, warmup, steps = settings.lr, settings.min_lr, settings.warmup_steps, settings.steps
    if peak is None or floor is None or warmup is None or steps is None:
        raise ValueError("The schedule is not filled in. Pass `run.settings`, not the settings that Run was given.")
    if step <= warmup:
        return peak * step / warmup
    decay_begins = steps - (settings.decay_steps or 0) if settings.schedule == "wsd" else warmup
    if settings.schedule == "constant" or step <= decay_begins:
        return peak
    progress = (step - decay_begins) / (steps - decay_begins)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
    return floor + (peak - floor) * remaining


def set_learning_rate(optimizer: Any, step: int, settings: Settings) -> float:
    """Scale each group's own rate as the schedule scales --lr at this step. `optimizer` may be a list.

    Returns the rate that all groups now have, or where they differ, the schedule's own.
    """
    lr, groups = learning_rate(step, settings), parameter_groups(optimizer)
    if any(PEAK not in group for group in groups):
        remember_peak_rates(optimizer, settings)
    rates = [lr if group[PEAK] == settings.lr else group[PEAK] * lr / (settings.lr or 1) for group in groups]
    for group, rate in zip(groups, rates, strict=True):
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
    return rates[0] if len(set(rates)) == 1 else lr


def remember_peak_rates(optimizer: Any, settings: Settings) -> None:
    """A group's peak is the rate that it was built with. One that was given none, or 0 like all others, gets --lr."""
    members = with_inner_optimizers(optimizer)
    defaults = [inspect.signature(type(each).__init__).parameters.get("lr") for each in members]
    groups = parameter_groups(optimizer)
    has_no_rates = not any(group.get("lr") for group in groups)
    for group in groups:
        # By identity: a rate that the program gave is another object than the default, even if they are equal.
        was_left_out = any(default is not None and group.get("lr") is default.default for default in defaults)
        group.setdefault(PEAK, settings.lr if has_no_rates or was_left_out else float(group.get("lr", 0)))
