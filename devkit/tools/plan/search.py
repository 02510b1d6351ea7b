"""Every layout that can work, with its memory and its traffic, the likely fastest first."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from backends.base import Backend
from devkit.config.layout import Layout, batch_problem, divisors
from devkit.config.settings import Settings
from devkit.lm.build.constraints import model_problem
from devkit.run.batch_shape import MEMORY_SHARE, MICRO_BATCH_TOKENS, MOST_MICRO_BATCH_TOKENS
from devkit.run.memory.estimate import FP32, Memory, estimate_memory, held_experts, stage_parameters
from devkit.run.memory.model_profile import Anatomy

# A recent GPU cluster, in FLOP and bytes a second. Only their ratios matter, and only for the order of the list.
_COMPUTE, _WITHIN_NODE, _BETWEEN_NODES = 400e12, 200e9, 25e9
_HIDDEN_BY_COMPUTE = 0.7  # the share of data-parallel traffic that overlaps with the passes
# For each form of activation checkpointing, the time that it adds, in forward passes.
_RECOMPUTED: dict[Any, float] = {False: 0.0, "selective": 0.2, True: 1.0}


@dataclass(frozen=True)
class Cluster:
    ranks: int
    ranks_per_node: int
    memory: float  # bytes a rank
    backend: Backend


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
        words = [f"--dp {layout.dp} --dp-mode {layout.dp_mode}"]
        if layout.dp_mode == "hsdp":
            words.append(f"--dp-shard {layout.dp_shard}")
        words += [f"--{axis} {size}" for axis in ("tp", "cp", "pp", "ep") if (size := getattr(layout, axis)) > 1]
        words += [f"--micro-batch-size {settings.micro_batch_size}"]
        if settings.sequence_parallel:
            words.append("--sequence-parallel")
        if settings.activation_checkpointing:
            words.append("--activation-checkpointing")
        if settings.activation_checkpointing == "selective":
            words.append("selective")
        return " ".join(words)


def search(model: Anatomy, settings: Settings, cluster: Cluster) -> list[Option]:
    """For each layout, its fastest variant that fits, or else its smallest."""

    def rank(option: Option) -> tuple[bool, float]:
        return not option.fits, option.seconds if option.fits else option.memory.peak

    layouts = _layouts(model, settings, cluster.ranks)
    most_tokens = MICRO_BATCH_TOKENS if cluster.backend.device_type == "cpu" else MOST_MICRO_BATCH_TOKENS
    best = [
        min((estimate(model, each, cluster) for each in _variants(model, layout, most_tokens)), key=rank)
        for layout in layouts
    ]
    return sorted(best, key=rank)


def _layouts(model: Anatomy, settings: Settings, ranks: int) -> Iterator[Settings]:
    for tp, cp, pp in itertools.product(divisors(ranks), repeat=3):
        dp, left_over = divmod(ranks, tp * cp * pp)
        if left_over:
            continue
        for ep in divisors(math.gcd(dp, model.experts or 1)):
            cut = replace(settings, dp=dp, tp=tp, cp=cp, pp=pp, ep=ep)
            if not (model_problem(cut, model.config) or batch_problem(cut, dp)):
                yield cut
                if dp * cp > 1:
                    yield replace(cut, dp_mode="fsdp")
                yield from (replace(cut, dp_mode="hsdp", dp_shard=shard) for shard in divisors(dp)[1:-1])


def _variants(model: Anatomy, settings: Settings, most_tokens: int) -> Iterator[Settings]:
    assert settings.batch_size and settings.seq_len and settings.dp
    rows, largest = settings.batch_size // settings.dp, max(1, most_tokens * settings.cp // settings.seq_len)
    sizes = [size for size in reversed(divisors(rows)) if size <= largest and rows // size >= settings.pp]
    for size, by_position, recompute in itertools.product(sizes, (False, True)[: settings.tp], _RECOMPUTED):
        variant = replace(
            settings, micro_batch_size=size, sequence_parallel=by_position, activation_checkpointing=recompute
        )
        if not model_problem(variant, model.config):
            yield variant


def estimate(model: Anatomy, settings: Settings, cluster: Cluster) -> Option:
    assert settings.batch_size and settings.micro_batch_size and settings.seq_len
    layout = Layout.of(settings, cluster.ranks)
    memory = estimate_memory(model, settings, layout, cluster.backend)
    micro_batches = settings.batch_size // layout.dp // settings.micro_batch_size
    passes = 3 + _RECOMPUTED[settings.activation_checkpointing]
    compute = model.flops_per_token * settings.batch_size * settings.seq_len / cluster.ranks * passes / 3 / _COMPUTE
    # A pipeline goes at the pace of its slowest stage, and idles while it fills and drains.
    work = [len(layout.stage_blocks(stage, model.blocks)) * model.block_parameters for stage in range(layout.pp)]
    work[-1] += model.head_parameters
    seconds = compute * max(work) * layout.pp / sum(work) * (1 + (layout.pp - 1) / micro_batches)
    traffic = _traffic(model, settings, layout, micro_batches) | _expert_traffic(model, settings, layout, micro_batches)
    for axis, reach in _reaches(model, layout).items():
        taken = traffic[axis] / (_WITHIN_NODE if reach <= cluster.ranks_per_node else _BETWEEN_NODES)
        seconds += taken - _HIDDEN_BY_COMPUTE * min(taken, compute) * (axis in ("shard", "replica", "expert_shard"))
    return Option(
        settings, layout, memory, sum(traffic.values()), seconds, memory.peak <= MEMORY_SHARE * cluster.memory
    )


def _reaches(model: Anatomy, layout: Layout) -> dict[str, int]:
    """Over how many neighbouring ranks one group of each axis is spread."""
    stage, (_, experts) = layout.dp * layout.cp * layout.tp, held_experts(model, layout)
    return {
        "tp": layout.tp,
        "cp": layout.tp * layout.cp,
        "shard": layout.tp * layout.shards,
        "replica": stage,
        "pp": stage * layout.pp,
        "ep": experts.holders,
        "expert_shard": experts.holders * experts.shards,
        "expert_replica": stage,
    }


def _others(ranks: int) -> float:
    return 1 - 1 / ranks


def _expert_traffic(model: Anatomy, settings: Settings, layout: Layout, micro_batches: int) -> dict[str, float]:
    """`_traffic` for experts that have a mesh of their own, if tokens choose them evenly."""
    assert settings.batch_size and settings.seq_len
    blocks, (held, ranks) = len(layout.stage_blocks(0, model.blocks)), held_experts(model, layout)
    rows = settings.batch_size * settings.seq_len / (layout.dp * layout.cp * layout.tp) * model.routed_rows * blocks
    passes = 3 if settings.activation_checkpointing else 2
    exchanged = model.gathered_bytes + FP32 if layout.pp > 1 else micro_batches * (2 * model.gathered_bytes + FP32)
    return {
        "ep": 2 * passes * _others(ranks.holders) * rows * model.width * model.compute_bytes,
        "expert_shard": _others(ranks.shards) * exchanged * blocks * held,
        "expert_replica": 2 * _others(ranks.replicas) * FP32 * blocks * held / ranks.shards,
    }


def _traffic(model: Anatomy, settings: Settings, layout: Layout, micro_batches: int) -> dict[str, float]:
    """The bytes that a rank of the first stage sends in a step, along each axis, by ring algorithms."""
    assert settings.batch_size and settings.seq_len
    blocks, (block, outside) = len(layout.stage_blocks(0, model.blocks)), stage_parameters(model, layout, 0)
    parameters, low = blocks * block + outside, model.compute_bytes
    residual = settings.batch_size // layout.dp * settings.seq_len // layout.cp * model.width * low
    passes = 3 if settings.activation_checkpointing else 2
    heads = getattr(model.config, "num_attention_heads", 1)
    kv_share = (getattr(model.config, "num_key_value_heads", None) or heads) / heads
    # A pipeline gathers and sums once a step. Otherwise each micro-batch does, and gathers its blocks twice.
    exchanged = (model.gathered_bytes + FP32) * parameters
    exchanged = exchanged if layout.pp > 1 else micro_batches * (exchanged + model.gathered_bytes * blocks * block)
    tied = FP32 * model.head_parameters / layout.tp / layout.shards if model.is_tied else 0
    return {
        "tp": 2 * _others(layout.tp) * residual * (2 * blocks * passes + 2),
        "cp": _others(layout.cp) * residual / layout.tp * (2 + 2 * kv_share) * blocks * passes,
        "shard": _others(layout.shards) * exchanged,
        "replica": 2 * _others(layout.replicas) * FP32 * parameters / layout.shards,
        "pp": residual * min(layout.pp - 1, 2) + tied if layout.pp > 1 else 0,
    }
