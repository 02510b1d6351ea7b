"""Fills in the shape of a run's batches. `earlier` holds the settings of the checkpoint being resumed, which stand."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from devkit.config.layout import Layout, LayoutRefusal, divisors
from devkit.config.settings import Settings, first_given
from devkit.core.errors import Refusal
from devkit.lm.constraints import check_layout
from devkit.runtime.fp8 import FP8_MULTIPLE

if TYPE_CHECKING:
    from devkit.models.spec import ModelSpec

BATCH_SIZE = 12
MICRO_BATCH_TOKENS = 8192


def choose_seq_len(settings: Settings, max_positions: int | None, earlier: Mapping[str, Any]) -> int:
    positions = max_positions or math.inf
    usual_length = min(64 if settings.model == "tiny" else 256, positions)
    seq_len = first_given(settings.seq_len, earlier.get("seq_len"), usual_length)
    if seq_len > positions:
        raise Refusal(
            f"--seq-len {seq_len} is longer than the model's {positions} positions. Use --seq-len {positions} or less, "
            f"or for a model trained from scratch, --model-set max_position_embeddings={seq_len}."
        )
    return seq_len


def choose_shape(settings: Settings, spec: "ModelSpec", world_size: int, earlier: Mapping[str, Any]) -> Settings:
    """The sequence length, the batch and the micro-batch. Refuses a layout that cannot work."""
    seq_len = choose_seq_len(settings, spec.max_positions, earlier)
    settings = replace(
        settings, seq_len=seq_len, batch_size=first_given(settings.batch_size, earlier.get("batch_size"))
    )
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


def describe_choices(settings: Settings, world_size: int) -> str:
    layout = Layout.of(settings, world_size)
    decay = "constant" if settings.schedule == "constant" else f"{settings.schedule} to {settings.min_lr:.3g}"
    return (
        f"{settings.steps} steps, batch size {settings.batch_size} x {settings.seq_len} tokens, micro-batch size "
        f"{settings.micro_batch_size}, {layout}; lr {settings.lr:.3g} after {settings.warmup_steps} steps, {decay}"
    )
