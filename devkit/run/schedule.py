"""Fills in how long a run is and how fast it learns. `earlier` holds the settings of the checkpoint being resumed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from devkit.config.options import MOST_STEPS
from devkit.config.settings import Settings, first_given
from devkit.core.errors import Refusal
from devkit.optim.schedule import Schedule

if TYPE_CHECKING:
    from devkit.models.config.spec import ModelSpec

STEPS = 1000
KEEP = 3
_SCHEDULE = ("steps", "lr", "min_lr", "warmup_steps", "schedule", "decay_steps")
_LEAST_JUMP = 0.05  # of the learning rate, for a warning


@dataclass(frozen=True)
class Origin:
    """Where a run's present data began: at the start, or at the branch that was given --new-data."""

    step: int = 0
    tokens: int = 0
    rows_done: int | None = None  # the rows read by then, if the branch changed only the batch size


def choose_schedule(
    settings: Settings,
    spec: "ModelSpec",
    rows: int,
    earlier: Mapping[str, Any],
    *,
    extends_from: int | None = None,
    origin: Origin | None = None,
    row_tokens: float | None = None,
) -> Settings:
    """The number of steps, the learning rates and the checkpoints to keep, for training data of this many rows.

    `extends_from` is the step at which the folder's own run resumes. `row_tokens` is the targets in an average row.
    """
    steps = first_given(
        settings.steps, _steps_for_amount(settings, rows, origin or Origin(), row_tokens), earlier.get("steps"), STEPS
    )
    width = getattr(spec.config.get_text_config(), "hidden_size", 768)
    usual_lr = 0.25 / max(width, 64) / (10 if settings.pretrained else 1)
    if settings.lora_rank:  # Adapters start from nothing, and need about ten times the rate of full tuning.
        usual_lr = max(10 * usual_lr, 2e-4)
    lr = first_given(settings.lr, earlier.get("lr"), float(f"{usual_lr * settings.usual_lr_factor:.2g}"))
    min_lr = first_given(settings.min_lr, earlier.get("min_lr") if lr == earlier.get("lr") else None, lr / 10)
    least = settings.least_warmup_steps
    kept_warmup = _kept_warmup(earlier, steps, extends_from, least)
    warmup_steps = first_given(settings.warmup_steps, kept_warmup, _usual_warmup(steps, least))
    decay_steps = None
    if settings.schedule == "wsd":
        decay_steps = first_given(settings.decay_steps, earlier.get("decay_steps"), math.ceil(steps / 5))
        if decay_steps and warmup_steps + decay_steps > steps:
            raise Refusal(
                f"--warmup-steps {warmup_steps} and --decay-steps {decay_steps} overlap in a run of {steps} steps. "
                "Shorten one of them, or give more --steps."
            )
    keep = first_given(settings.keep, earlier.get("keep"), KEEP)
    rates = {"lr": lr, "min_lr": min_lr, "warmup_steps": warmup_steps, "decay_steps": decay_steps}
    return replace(settings, steps=steps, epochs=None, tokens=None, keep=keep, **rates)


def _steps_for_amount(settings: Settings, rows: int, origin: Origin, row_tokens: float | None) -> int | None:
    """--tokens counts from the run's first step, and --epochs from the first on its present data."""
    assert settings.batch_size and settings.seq_len
    if settings.tokens is not None:
        flag, wanted_rows = "--tokens", (settings.tokens - origin.tokens) / (row_tokens or settings.seq_len)
    elif settings.epochs is not None:
        flag, wanted_rows = "--epochs", settings.epochs * rows - (origin.rows_done or 0)
    else:
        return None
    steps = max(1, origin.step + math.ceil(round(wanted_rows / settings.batch_size, 9)))
    if steps > MOST_STEPS:
        raise Refusal(f"{flag} comes to {steps:,} steps, beyond the limit of {MOST_STEPS:,}. Give less.")
    return steps


def _usual_warmup(steps: int, least: int) -> int:
    return min(max(steps // 10, least), steps // 3, 2000)


def _kept_warmup(earlier: Mapping[str, Any], steps: int, extends_from: int | None, least: int) -> int | None:
    """A trial's warm-up was short because the trial was. Extended, it gets the one that its new length needs."""
    if not earlier:
        return None
    was_chosen = earlier["warmup_steps"] == _usual_warmup(earlier["steps"], least)
    is_trial = was_chosen and extends_from is not None and extends_from < _usual_warmup(steps, least)
    return None if is_trial else earlier["warmup_steps"]


def describe_jump(settings: Settings, earlier: Mapping[str, Any], step: int) -> str | None:
    """A warning, if the settings of a resume after this step take the learning rate away from its course."""
    now = Schedule.of(settings)
    if not earlier or step >= now.steps:
        return None
    before = Schedule.of(Settings(**{name: earlier.get(name) for name in _SCHEDULE}))  # type: ignore[arg-type]
    was, would_be = before.learning_rate(step), now.learning_rate(step)
    if abs(would_be - was) <= _LEAST_JUMP * max(was, would_be):
        return None
    return (
        f"warning: The learning rate jumps from {was:.3g} at step {step} to {now.learning_rate(step + 1):.3g}, "
        "because it follows the new settings as if they had held from step 1. To extend a run without a jump, train "
        "with --schedule wsd, and branch from a checkpoint before its decay."
    )
