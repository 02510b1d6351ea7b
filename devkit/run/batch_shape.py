"""Fills in the shape of a run's batches. `earlier` holds the settings of the checkpoint being resumed, which stand."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from backends.base import Backend
from devkit.config.layout import Layout, LayoutRefusal, divisors
from devkit.config.settings import BatchShape, Settings, first_given
from devkit.core.errors import Refusal
from devkit.lm.build.constraints import check_layout
from devkit.lm.parallel.pipeline_schedule import AUTOMATIC, choose_schedule
from devkit.lm.plans.plan import find_plan, is_built_in
from devkit.models.config import facts
from devkit.runtime.fp8 import FP8_MULTIPLE
from devkit.runtime.runtime import Runtime

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from devkit.models.config.spec import ModelSpec

MICRO_BATCH_TOKENS = 8192  # on a CPU, and on a device whose memory is not known
_MOST_MICRO_BATCH_TOKENS = 2**16  # Matrix multiplies are long past gaining from more.
_ENOUGH_WORK = 8192 * 2048**2  # tokens times the width squared: a block's pass then lasts milliseconds on an H100
_PASS_TOKENS = {True: 256, False: 32}  # what a pass costs beside its tokens, on an accelerator and on a CPU
MEMORY_SHARE = 0.8  # The estimate leaves out fragmentation, and the driver's and the collectives' memory.
_FULLEST_SHARE = 0.9  # for a fallback, and for a size that a resume would rather keep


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
    settings: Settings,
    spec: "ModelSpec",
    world_size: int,
    earlier: Mapping[str, Any],
    *,
    rt: Runtime | None = None,
    trains_all: bool = False,
) -> Settings:
    """The settings with their sequence length, batch and micro-batch filled in. Refuses a layout that cannot work.

    Given `rt`, on every rank, the micro-batch follows the memory of an accelerator. With `trains_all`, which promises
    the usual optimizer for every weight, so do the sharding of its state and activation checkpointing.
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
    if settings.activation_checkpointing is None:
        is_chosen = trains_all and rt is not None and checkpoints_by_default(rt.backend, settings, spec.config, layout)
        settings = replace(settings, activation_checkpointing="selective" if is_chosen else False)
    return _choose_micro_batch(settings, spec, layout, earlier, rt, trains_all)


def _keep_speed_settings(settings: Settings, earlier: Mapping[str, Any]) -> Settings:
    """The settings with each fast path off that the stored run had off, or that did not exist then."""
    kept: dict[str, Any] = {
        name: False
        for name in ("compile", "graphs", "activation_checkpointing", "sequence_parallel")
        if earlier and getattr(settings, name) is None and earlier.get(name, False) is False
    }
    return replace(settings, **kept)


def checkpoints_by_default(backend: Backend, settings: Settings, config: "PretrainedConfig", layout: Layout) -> bool:
    """A compiled block recomputes norms and activations inside other kernels, which costs next to nothing.

    An unknown block may change a product in place, as LoRA does, and in eager code the selective form forbids that.
    A block with collectives cannot keep that form on a rank whose compiler has failed.
    """
    is_compiled = backend.is_accelerator and first_given(settings.compile, backend.compiles_by_default)
    is_plain = is_built_in(find_plan(config)) and layout.tp * layout.cp == 1 and not settings.lora_rank
    # Under `tensorwise` it also spares reading back each input that was cast.
    gains = settings.fp8 == "tensorwise" or (settings.fp8 == "off" and layout.shards * layout.pp > 1)
    return is_compiled and is_plain and gains


def _choose_micro_batch(
    settings: Settings,
    spec: "ModelSpec",
    layout: Layout,
    earlier: Mapping[str, Any],
    rt: Runtime | None,
    trains_all: bool,
) -> Settings:
    """The settings with the fastest micro-batch, and schedule of a pipeline, that fit."""
    assert settings.batch_size and settings.seq_len
    rows, row_tokens = settings.batch_size // layout.dp, settings.seq_len // layout.cp
    sizes = _possible_micro_batches(settings, layout, rows, row_tokens)
    is_accelerator = rt is not None and rt.backend.is_accelerator
    sizes_wanted = [size for size in sizes if size * row_tokens <= most_tokens(spec.config, layout)] or sizes[:1]
    wanted = fastest_first(settings, spec.config, layout.dp, sizes_wanted, is_accelerator)
    largest_unsized = max(MICRO_BATCH_TOKENS // row_tokens, sizes[0])
    without_estimate = next(each for each in wanted if BatchShape.of(each).micro_batch_size <= largest_unsized)
    stored = _stored_choice(settings, layout, earlier, sizes)
    if rt is None or not is_accelerator:
        return stored if stored and layout.pp > 1 else without_estimate
    may_shard = trains_all and may_shard_optimizer(settings, layout)
    if (len(sizes) == len(wanted) == 1 and not may_shard) or not all(rt.gather(rt.backend.total_memory())):
        return stored or without_estimate
    smallest = min(wanted, key=lambda each: (each.micro_batch_size, each.pp_schedule != AUTOMATIC[-1]))
    if (fits := _memory_test(rt, settings, spec, layout, settings.seq_len)) is None:
        return stored or smallest
    if stored and not (may_shard and earlier.get("shard_optimizer")) and fits(stored, True):
        return stored
    # The last resort: gathering the weights takes as long as sharing their update saves, and hides a sick replica.
    last = replace(smallest, shard_optimizer=True) if may_shard else smallest
    return next((each for each in wanted if fits(each, False)), last)


def most_tokens(config: "PretrainedConfig", layout: Layout) -> int:
    """The tokens in an accelerator's micro-batch, beyond which more would only take memory."""
    width = facts.number(facts.text_config(config), "hidden_size")
    # A pass under FSDP gathers all weights, however few its tokens. A part of a matrix, or an expert, has less to do.
    if layout.shards * layout.tp > 1 or facts.experts_per_layer(config) or not width:
        return _MOST_MICRO_BATCH_TOKENS
    return min(max(int(_ENOUGH_WORK / width**2), MICRO_BATCH_TOKENS), _MOST_MICRO_BATCH_TOKENS)


def _stored_choice(settings: Settings, layout: Layout, earlier: Mapping[str, Any], sizes: list[int]) -> Settings | None:
    """Dropout masks and rounding follow the micro-batch and the stages, so they change in mid-run only if they must."""
    if earlier.get("micro_batch_size") not in sizes or not _has_same_layout(settings, earlier):
        return None
    if layout.pp > 1 and settings.pp_schedule == "auto":
        settings = replace(settings, pp_schedule=earlier.get("pp_schedule", "1f1b-even"))
    return replace(settings, micro_batch_size=earlier["micro_batch_size"])


def may_shard_optimizer(settings: Settings, layout: Layout) -> bool:
    is_open = settings.shard_optimizer is None and settings.optimizer == "adamw" and not settings.lora_rank
    return is_open and replace(layout, shard_optimizer=True).moment_shards > 1


def fastest_first(
    settings: Settings, config: "PretrainedConfig", dp: int, sizes: Sequence[int], is_accelerator: bool
) -> list[Settings]:
    """The settings with each of these micro-batches, and each schedule that they leave open."""
    if settings.pp == 1:
        return [replace(settings, micro_batch_size=size) for size in sorted(sizes, reverse=True)]
    timed: dict[tuple[int, Any], float] = {}
    for size in sizes:
        # Small micro-batches multiply less well, but with large ones a pipeline idles as it fills and drains.
        overhead = 1 + _PASS_TOKENS[is_accelerator] * settings.cp / (size * (settings.seq_len or 1))
        for name in AUTOMATIC if settings.pp_schedule == "auto" else (settings.pp_schedule,):
            candidate = replace(settings, micro_batch_size=size, pp_schedule=name)
            schedule = choose_schedule(candidate, config, dp)
            timed[size, schedule.name] = schedule.step_time() * overhead
    return [
        replace(settings, micro_batch_size=size, pp_schedule=name)
        for size, name in sorted(timed, key=timed.__getitem__)
    ]


def _has_same_layout(settings: Settings, earlier: Mapping[str, Any]) -> bool:
    """Whether a row takes the memory that it did. A size that suited one layout may not fit under another."""
    names = ("dp_mode", "tp", "cp", "pp", "ep", "activation_checkpointing")
    return all(earlier.get(name, getattr(settings, name)) == getattr(settings, name) for name in names)


def _memory_test(
    rt: Runtime, settings: Settings, spec: "ModelSpec", layout: Layout, seq_len: int
) -> Callable[[Settings, bool], bool] | None:
    """A test of whether a micro-batch fits on every rank, barely or safely. None if the model cannot be sized."""
    # They import transformers' models, which `devkit prepare` does without.
    from devkit.run.memory.estimate import estimate_memory
    from devkit.run.memory.model_profile import ModelProfile
    from devkit.run.memory.preflight import memory_for_training

    model = ModelProfile(spec, settings, rt.backend, rt.dtype, seq_len)
    memory = memory_for_training(rt, model.state, settings)
    # A run goes on without a fast path that fails its check, and then needs more. --compile makes that an error.
    fallback = model.with_own_attention()

    def fits(candidate: Settings, barely: bool) -> bool:
        worst = usual = estimate_memory(model, candidate, layout).peak
        if layout.tp > 1 and settings.sequence_parallel is None:  # A transform or a hook may yet turn it off.
            worst = estimate_memory(model, replace(candidate, sequence_parallel=False), layout).peak
        worst = max(worst, estimate_memory(fallback, replace(candidate, compile=bool(settings.compile)), layout).peak)
        return all(
            rt.gather(max(usual, worst) <= _FULLEST_SHARE * memory and (barely or usual <= MEMORY_SHARE * memory))
        )

    try:
        fits(replace(settings, micro_batch_size=1), False)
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
    schedule = f", {settings.pp_schedule}" if layout.pp > 1 else ""
    return (
        f"{settings.steps} steps, batch size {settings.batch_size} x {settings.seq_len} tokens, micro-batch size "
        f"{settings.micro_batch_size}, {layout}{schedule}; lr {settings.lr:.3g} after {settings.warmup_steps} steps, "
        f"{decay}"
    )
