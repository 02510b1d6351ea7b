"""Fills in how long a run is and how fast it learns. `earlier` holds the settings of the checkpoint being resumed."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from devkit.config.settings import Settings, first_given

if TYPE_CHECKING:
    from devkit.models.spec import ModelSpec

STEPS = 1000
KEEP = 3


def choose_schedule(settings: Settings, spec: "ModelSpec", rows: int, earlier: Mapping[str, Any]) -> Settings:
    """The number of steps, the learning rates and the checkpoints to keep, for training data of this many rows."""
    assert settings.batch_size is not None
    by_epochs = settings.epochs and math.ceil(round(settings.epochs * rows / settings.batch_size, 9))
    steps = max(1, first_given(settings.steps, by_epochs, earlier.get("steps"), STEPS))
    width = getattr(spec.config.get_text_config(), "hidden_size", 768)
    usual_lr = 0.25 / max(width, 64) / (10 if settings.pretrained else 1)
    lr = first_given(settings.lr, earlier.get("lr"), float(f"{usual_lr:.2g}"))
    min_lr = first_given(settings.min_lr, earlier.get("min_lr") if lr == earlier.get("lr") else None, lr / 10)
    # With under 100 steps of it the loss spikes, and where a run ends up is left to rounding.
    usual_warmup = min(max(steps // 10, 100), steps // 3, 2000)
    warmup_steps = first_given(settings.warmup_steps, earlier.get("warmup_steps"), usual_warmup)
    keep = first_given(settings.keep, earlier.get("keep"), KEEP)
    return replace(settings, steps=steps, epochs=None, lr=lr, min_lr=min_lr, warmup_steps=warmup_steps, keep=keep)
