"""Every layout that can work, with its memory and its traffic, the likely fastest first."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from devkit.config.flags import as_flags
from devkit.config.layout import Layout, candidate_layouts, divisors
from devkit.config.settings import BatchShape, Settings
from devkit.lm.build.constraints import batch_problem, model_problem
from devkit.lm.moe.exchange import keeps_rows
from devkit.lm.parallel.pipeline_schedule import AUTOMATIC, choose_schedule
from devkit.run.batch_shape import (
    MEMORY_SHARE,
    MICRO_BATCH_TOKENS,
    checkpoints_by_default,
    may_shard_optimizer,
    most_tokens,
)
from devkit.run.memory.estimate import Memory, estimate_memory
from devkit.run.memory.model_profile import ModelProfile
from devkit.run.memory.state import FP32
from devkit.run.objectives.teacher import teacher_settings
from devkit.runtime.fp8 import FP8_MULTIPLE

# A recent GPU cluster, in FLOP and bytes a second. Only their ratios matter, and only for the order of the list.
_COMPUTE, _WITHIN_NODE, _BETWEEN_NODES = 400e12, 200e9, 25e9
_HIDDEN_BY_COMPUTE = 0.7  # the share of overlapped traffic that the passes hide
# For each form of activation checkpointing, the time that it adds, in forward passes.
_RECOMPUTED: dict[bool | Literal["selective"], float] = {False: 0.0, "selective": 0.2, True: 1.0}
_FUSED_RECOMPUTATION = 0.02  # the selective form's, in compiled blocks


@dataclass(frozen=True)
class Cluster:
    ranks: int
    ranks_per_node: int
    memory: float  # bytes a rank


@dataclass(frozen=True)
class Option:
    settings: Settings
    layout: Layout
    memory: Memory
    sent: float  # bytes a rank and step
    seconds: float  # a step, on the assumed cluster
    fits: bool

    @property
    def flags(self) -> str:
        layout, settings = self.layout, self.settings
        values: dict[str, object] = {"dp": layout.dp, "dp_mode": layout.dp_mode, "dp_shard": settings.dp_shard}
        values |= {axis: size for axis in ("tp", "cp", "pp", "ep") if (size := getattr(layout, axis)) > 1}
        values["pp_schedule"] = None if settings.pp_schedule == "auto" else settings.pp_schedule
        names = ("micro_batch_size", "activation_checkpointing", "shard_optimizer")
        return as_flags(values | {name: getattr(settings, name) or None for name in names})


class _Traffic(NamedTuple):
    sent: float  # bytes a rank and step
    span: int  # the number of neighbouring ranks over which one group is spread
    overlaps: bool = False  # with the passes


def search(model: ModelProfile, settings: Settings, cluster: Cluster) -> list[Option]:
    """For each layout, its fastest variant that fits, or else its smallest."""

    def rank(option: Option) -> tuple[bool, float]:
        return not option.fits, option.seconds if option.fits else option.memory.peak

    layouts = _layouts(model, settings, cluster.ranks)
    by_layout = ([estimate(model, each, cluster) for each in _variants(model, cut, cluster.ranks)] for cut in layouts)
    return sorted((min(options, key=rank) for options in by_layout if options), key=rank)


def _layouts(model: ModelProfile, settings: Settings, ranks: int) -> Iterator[Settings]:
    for cut in candidate_layouts(replace(settings, ep=model.state.expert_count or 1), ranks):
        assert cut.dp
        if model.state.expert_count % cut.ep or model_problem(cut, model.config) or batch_problem(cut, cut.dp):
            continue
        if (teacher := model.state.teacher) and model_problem(
            teacher_settings(cut, "", teacher.config), teacher.config
        ):
            continue
        yield cut
        if cut.dp * cut.cp > 1:
            yield replace(cut, dp_mode="fsdp")
        yield from (replace(cut, dp_mode="hsdp", dp_shard=shard) for shard in divisors(cut.dp)[1:-1])


def _variants(model: ModelProfile, settings: Settings, ranks: int) -> Iterator[Settings]:
    assert settings.batch_size and settings.dp
    tokens = (
        most_tokens(model.config, Layout.of(settings, ranks)) if model.backend.is_accelerator else MICRO_BATCH_TOKENS
    )
    rows, largest = settings.batch_size // settings.dp, max(1, tokens * settings.cp // model.seq_len)
    sizes = [size for size in reversed(divisors(rows)) if size <= largest and rows // size >= settings.pp]
    if settings.fp8 != "off":
        sizes = [size for size in sizes if size * model.seq_len // settings.cp % FP8_MULTIPLE == 0]
    schedules = AUTOMATIC if settings.pp > 1 else AUTOMATIC[:1]
    is_default = checkpoints_by_default(model.backend, settings, model.config, Layout.of(settings, ranks))
    forms = [form for form in _RECOMPUTED if form or not is_default]
    for size, recompute, schedule in itertools.product(sizes, forms, schedules):
        variant = replace(settings, micro_batch_size=size, activation_checkpointing=recompute, pp_schedule=schedule)
        yield variant
        if may_shard_optimizer(variant, Layout.of(variant, ranks)):
            yield replace(variant, shard_optimizer=True)


def estimate(model: ModelProfile, settings: Settings, cluster: Cluster) -> Option:
    layout, shape = Layout.of(settings, cluster.ranks), BatchShape.of(settings)
    memory = estimate_memory(model, settings, layout)
    micro_batches = shape.batch_size // layout.dp // shape.micro_batch_size
    is_fused = settings.activation_checkpointing == "selective" and model.is_compiled(settings)
    passes = 3 + (_FUSED_RECOMPUTATION if is_fused else _RECOMPUTED[settings.activation_checkpointing or False])
    compute = model.flops_per_token * shape.batch_size * shape.seq_len / cluster.ranks * passes / 3 / _COMPUTE
    schedule = choose_schedule(settings, model.config, layout.dp) if layout.pp > 1 else None
    seconds = compute * (schedule.step_time() if schedule else 1)
    traffic = list(_traffic(model, settings, layout, micro_batches, schedule.stages_a_rank if schedule else 1))
    for sent, span, overlaps in traffic:
        taken = sent / (_WITHIN_NODE if span <= cluster.ranks_per_node else _BETWEEN_NODES)
        seconds += taken - _HIDDEN_BY_COMPUTE * min(taken, compute) * overlaps
    fits = memory.peak <= MEMORY_SHARE * cluster.memory
    return Option(settings, layout, memory, sum(each.sent for each in traffic), seconds, fits)


def _others(ranks: int) -> float:
    return 1 - 1 / ranks


def _traffic(
    model: ModelProfile, settings: Settings, layout: Layout, micro_batches: int, stages_a_rank: int
) -> Iterator[_Traffic]:
    """What a rank of the first stage sends along each axis, by ring algorithms, if tokens choose experts evenly."""
    stage, tp, stage_ranks = model.state.stage(layout, 0), layout.tp, layout.dp * layout.cp * layout.tp
    tokens = BatchShape.of(settings).batch_size // layout.dp * model.seq_len // layout.cp
    residual = tokens * model.width * model.compute_bytes
    passes, experts = stage.blocks * (3 if settings.activation_checkpointing else 2), stage.expert_ranks
    regathers = model.overlaps(settings)  # each column layer's input, which is half of an exchange
    yield _Traffic(2 * _others(tp) * residual * (2 * passes + stage.blocks * regathers + 2), tp, overlaps=regathers)
    yield _Traffic(_others(layout.cp) * residual / tp * (2 + 2 * model.kv_heads / model.heads) * passes, tp * layout.cp)
    is_repeated = settings.activation_checkpointing is True
    transfers = 4 + 2 * is_repeated + (not keeps_rows(experts.ep_size, settings.activation_checkpointing))
    routed = residual / tp * model.routed_rows * stage.blocks
    yield _Traffic(_others(experts.ep_size) * routed * transfers, experts.ep_size)
    tied = FP32 * model.state.head.trained / tp / layout.shards * (model.state.is_tied and layout.pp > 1)
    yield _Traffic(residual * min(layout.pp * stages_a_rank - 1, 2 * stages_a_rank) + tied, stage_ranks * layout.pp)
    for weights, block, shards, replicas, stride in (
        (stage.dense, stage.block, layout.shards, layout.replicas, tp),
        (stage.experts * stage.blocks, stage.experts, experts.shards, experts.replicas, experts.ep_size),
    ):
        exchanged = weights.nbytes_as(model.gathered_bytes) + FP32 * weights.trained
        if layout.pp == 1:  # A pipeline gathers and sums once a step. Here each micro-batch does, and gathers twice.
            exchanged = micro_batches * (exchanged + stage.blocks * block.nbytes_as(model.gathered_bytes))
        yield _Traffic(_others(shards) * exchanged, stride * shards, overlaps=True)
        yield _Traffic(2 * _others(replicas) * FP32 * weights.trained / shards, stage_ranks, overlaps=True)
    yield _Traffic(_others(layout.moment_shards) * FP32 * stage.dense.trained, layout.moment_shards)
