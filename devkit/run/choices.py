"""Fills in the settings that the user left open. `earlier` holds those of the checkpoint being resumed, which stand."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from devkit.config.layout import Layout, LayoutRefusal, divisors
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.lm.constraints import check_layout
from devkit.runtime.fp8 import FP8_MULTIPLE

if TYPE_CHECKING:
    from devkit.models.spec import ModelSpec

BATCH_SIZE = 12
MICRO_BATCH_TOKENS = 8192
STEPS = 1000
KEEP = 3


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)


def choose_seq_len(settings: Settings, max_positions: int | None, earlier: Mapping[str, Any]) -> int:
    positions = max_positions or math.inf
    usual_length = min(64 if settings.model == "tiny" else 256, positions)
    seq_len = _first(settings.seq_len, earlier.get("seq_len"), usual_length)
    if seq_len > positions:
        raise Refusal(
            f"--seq-len {seq_len} is longer than the model's {positions} positions. Use --seq-len {positions} or less, "
            f"or for a model trained from scratch, --model-set max_position_embeddings={seq_len}."
        )
    return seq_len


def choose_shape(settings: Settings, spec: "ModelSpec", world_size: int, earlier: Mapping[str, Any]) -> Settings:
    """The sequence length, the batch and the micro-batch. Refuses a layout that cannot work."""
    seq_len = choose_seq_len(settings, spec.max_positions, earlier)
    settings = replace(settings, seq_len=seq_len, batch_size=_first(settings.batch_size, earlier.get("batch_size")))
    try:
        layout = check_layout(settings, spec.config, world_size)
    except LayoutRefusal as refusal:
        if earlier and refusal.setting == "batch_size":
            advice = "A resumed run keeps its batch size, so change the ranks or the layout."
            raise Refusal(f"{refusal.cause}. {advice}") from None
        raise
    unit = layout.dp * (settings.micro_batch_size or 1)
    batch_size = settings.batch_size or max(math.ceil(BATCH_SIZE / unit), layout.pp) * unit
    micro_batch_size = _choose_micro_batch(settings, layout, batch_size // layout.dp, seq_len // layout.cp)
    return replace(settings, batch_size=batch_size, micro_batch_size=micro_batch_size)


def _choose_micro_batch(settings: Settings, layout: Layout, rows: int, row_tokens: int) -> int:
    sizes = [settings.micro_batch_size] if settings.micro_batch_size else divisors(rows)
    sizes = [size for size in sizes if rows // size >= layout.pp]
    if settings.fp8 != "off":
        aligned = [size for size in sizes if size * row_tokens % FP8_MULTIPLE == 0]
        if not aligned:
            step = FP8_MULTIPLE * layout.cp
            raise Refusal(
                f"FP8 needs a multiple of {FP8_MULTIPLE} tokens in a micro-batch, but {sizes[-1]} x {row_tokens} is "
                f"{sizes[-1] * row_tokens}. Use --seq-len {math.ceil(row_tokens * layout.cp / step) * step}."
            )
        sizes = aligned
    # A pipeline idles while it fills and drains, so it gets several micro-batches for each stage.
    fewest = 1 if layout.pp == 1 else 2 * layout.pp
    fitting = [size for size in sizes if size * row_tokens <= MICRO_BATCH_TOKENS and rows // size >= fewest]
    return max(fitting, default=sizes[0])


def choose_schedule(settings: Settings, spec: "ModelSpec", rows: int, earlier: Mapping[str, Any]) -> Settings:
    """The number of steps, the learning rates and the checkpoints to keep, for training data of this many rows."""
    assert settings.batch_size is not None
    by_epochs = settings.epochs and math.ceil(round(settings.epochs * rows / settings.batch_size, 9))
    steps = max(1, _first(settings.steps, by_epochs, earlier.get("steps"), STEPS))
    width = getattr(spec.config.get_text_config(), "hidden_size", 768)
    usual_lr = 0.25 / max(width, 64) / (10 if settings.pretrained else 1)
    lr = _first(settings.lr, earlier.get("lr"), float(f"{usual_lr:.2g}"))
    min_lr = _first(settings.min_lr, earlier.get("min_lr") if lr == earlier.get("lr") else None, lr / 10)
    # With under 100 steps of it the loss spikes, and where a run ends up is left to rounding.
    usual_warmup = min(max(steps // 10, 100), steps // 3, 2000)
    warmup_steps = _first(settings.warmup_steps, earlier.get("warmup_steps"), usual_warmup)
    keep = _first(settings.keep, earlier.get("keep"), KEEP)
    return replace(settings, steps=steps, epochs=None, lr=lr, min_lr=min_lr, warmup_steps=warmup_steps, keep=keep)


def describe_choices(settings: Settings, world_size: int) -> str:
    layout = Layout.of(settings, world_size)
    decay = "constant" if settings.schedule == "constant" else f"{settings.schedule} to {settings.min_lr:.3g}"
    return (
        f"{settings.steps} steps, batch size {settings.batch_size} x {settings.seq_len} tokens, micro-batch size "
        f"{settings.micro_batch_size}, {layout}; lr {settings.lr:.3g} after {settings.warmup_steps} steps, {decay}"
    )
