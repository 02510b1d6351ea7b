"""The learning rate of each step."""

import math

import torch

from devkit.config.settings import Settings


def learning_rate(step: int, settings: Settings) -> float:
    """Rises in a line to --lr at the end of the warm-up, and reaches --min-lr at the last step. Steps count from 1."""
    peak, floor, warmup, steps = settings.lr, settings.min_lr, settings.warmup_steps, settings.steps
    if peak is None or floor is None or warmup is None or steps is None:
        raise ValueError("The schedule is not filled in. Pass `run.settings`, not the settings that Run was given.")
    if step <= warmup:
        return peak * step / warmup
    if settings.schedule == "constant":
        return peak
    progress = (step - warmup) / (steps - warmup)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
    return floor + (peak - floor) * remaining


def set_learning_rate(optimizer: torch.optim.Optimizer, step: int, settings: Settings) -> float:
    """Give the optimizer this step's rate, and return it."""
    lr = learning_rate(step, settings)
    for group in optimizer.param_groups:
        group["lr"] = lr
    return lr
