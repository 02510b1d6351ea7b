"""Fills in the shape of a run's batches. `earlier` holds the settings of the checkpoint being resumed, which stand."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from devkit.config.layout import Layout, LayoutRefusal, divisors
from devkit.config.settings import Settings, first_given
from devkit.core.errors import Refusal
from devkit.lm.build.constraints import check_layout
from devkit.runtime.fp8 import FP8_MULTIPLE
from devkit.runtime.runtime import Runtime

if TYPE_CHECKING:
    from devkit.models.config.spec import ModelSpec

MICRO_BATCH_TOKENS = 8192  # on a CPU, and on a device whose memory is not known
MOST_MICRO_BATCH_TOKENS = 2**16  # Matrix multiplies are long past gaining from more.
MEMORY_SHARE = 0.8  # The estimate leaves out fragmentation, and the driver's and the collectives' memory.


def choose_seq_len(settings: Settings, max_positions: int | None, earlier: Mapping[str, Any]) -> int:
    positions = max_positions or math.inf
    usual_length = min(64 if settings.model in ("tiny", "tiny-moe") else 256, positions)
    seq_len = first_given(settings.seq_len, earlier.get("seq_len"), usual_length)
    if seq_len > positions:
        raise Refusal(
            f"--seq-len {seq_len} is longer than the model's {positions} positions. Use --seq-len {positions} or less, "
            f"or for a model trained from scratch, --model-set max_position_embeddings={seq_len}."
        )
    return seq_len


def choose_shape(
    settings: Settings, spec: "ModelSpec", world_size: int, earlier: Mapping[str, Any], *, rt: Runtime | None = None
) -> Settings:
    """The settings with their sequence length, batch and micro-batch filled in. Refuses a layout that cannot work.

    Given `rt`, on every rank, the micro-batch follows the memory of an accelerator.
    """
    settings = _keep_speed_settings(settings, earlier)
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
    batch_size = settings.batch_size or max(math.ceil(settings.usual_batch_size / unit), layout.pp) * unit
    settings = replace(settings, batch_size=batch_size)
    return replace(settings, micro_batch_size=_choose_micro_batch(settings, spec, layout, earlier, rt))


def _keep_speed_settings(settings: Settings, earlier: Mapping[str, Any]) -> Settings:
    """The settings with each fast path off that the stored run had off, or that did not exist then."""
    off: dict[str, Any] = {
        name: False
        for name in ("compile", "graphs")
        if earlier and getattr(settings, name) is None and earlier.get(name, False) is False
    }
    return replace(settings, **off)


def _choose_micro_batch(
    settings: Settings, spec: "ModelSpec", layout: Layout, earlier: Mapping[str, Any], rt: Runtime | None
) -> int:
    assert settings.batch_size and settings.seq_len
    rows, row_tokens = settings.batch_size // layout.dp, settings.seq_len // layout.cp
    sizes = _possible_micro_batches(settings, layout, rows, row_tokens)
    # A pipeline idles while it fills and drains, so it gets several micro-batches for each stage.
    fewest = 1 if layout.pp == 1 else 2 * layout.pp
    wanted = [size for size in sizes if size * row_tokens <= MOST_MICRO_BATCH_TOKENS and rows // size >= fewest]
    without_estimate = max((size for size in wanted if size * row_tokens <= MICRO_BATCH_TOKENS), default=sizes[0])
    if rt is None or len(sizes) == 1 or not rt.backend.is_accelerator:
        return without_estimate
    # Dropout masks and rounding follow the micro-batch, so it changes in mid-run only if it must.
    stored = earlier.get("micro_batch_size")
    stored = stored if stored in sizes and _has_same_layout(settings, earlier) else None
    if not all(rt.gather(rt.backend.total_memory())):
        return stored or without_estimate
    if (fits := _memory_test(rt, settings, spec, layout, settings.seq_len)) is None:
        return stored or sizes[0]
    if stored and fits(stored, True):
        return stored
    return next((size for size in reversed(wanted) if fits(size, False)), sizes[0])


def _has_same_layout(settings: Settings, earlier: Mapping[str, Any]) -> bool:
    """Whether a row takes the memory that it did. A size that suited one layout may not fit under another."""
    names = ("dp_mode", "tp", "cp", "pp", "ep", "activation_checkpointing")
    return all(earlier.get(name, getattr(settings, name)) == getattr(settings, name) for name in names)


def _memory_test(
    rt: Runtime, settings: Settings, spec: "ModelSpec", layout: Layout, seq_len: int
) -> Callable[[int, bool], bool] | None:
    """A test of whether a micro-batch fits on every rank, barely or safely. None if the model cannot be sized."""
    # They import transformers' models, which `devkit prepare` does without.
    from devkit.run.memory.estimate import estimate_memory
    from devkit.run.memory.model_profile import ModelProfile
    from devkit.run.memory.preflight import memory_for_training

    model = ModelProfile(spec, settings, rt.backend, rt.dtype, seq_len)
    memory = memory_for_training(rt, model.state, settings)
    # A run goes on without a fast path that fails its check, and then needs more. --compile makes that an error.
    fallback, eager = model.with_own_attention(), replace(settings, compile=bool(settings.compile))

    def fits(size: int, barely: bool) -> bool:
        usual = estimate_memory(model, replace(settings, micro_batch_size=size), layout).peak
        worst = estimate_memory(fallback, replace(eager, micro_batch_size=size), layout).peak
        return all(rt.gather(usual <= memory if barely else usual <= MEMORY_SHARE * memory and worst <= memory))

    try:
        fits(1, False)
    except Refusal:
        return None
    return fits


def _possible_micro_batches(settings: Settings, layout: Layout, rows: int, row_tokens: int) -> list[int]:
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
        return aligned
    return sizes


def describe_choices(settings: Settings, world_size: int) -> str:
    layout = Layout.of(settings, world_size)
    decay = "constant" if settings.schedule == "constant" else f"{settings.schedule} to {settings.min_lr:.3g}"
    return (
        f"{settings.steps} steps, batch size {settings.batch_size} x {settings.seq_len} tokens, micro-batch size "
        f"{settings.micro_batch_size}, {layout}; lr {settings.lr:.3g} after {settings.warmup_steps} steps, {decay}"
    )
