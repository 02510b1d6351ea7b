"""Refuses a model whose state cannot fit, before it is built. Only memory that is certain to be needed is counted."""

import math
from dataclasses import dataclass, replace

import psutil
import torch

from backends.host_memory import total_bytes
from devkit.config.layout import Layout
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.models.config.size import shallow_copy
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.adapters import count_adapter_weights, vocabulary_weights
from devkit.models.weights.build import template_of
from devkit.models.weights.frozen import narrow_frozen_weights
from devkit.runtime.blocks import find_blocks
from devkit.runtime.runtime import Runtime

_WEIGHT_BYTES = 4  # in fp32
_TRAINING_BYTES = {"adamw": 12, "muon": 8}  # a weight's gradient, and two moments or at least one
_STATE_SHARE = 0.7  # of the memory, in a layout that is advised. Activations need the rest.


@dataclass(frozen=True)
class Room:
    """The memory at hand, in bytes."""

    device: int | None  # None where it is not known
    ranks_on_device: int
    host: int
    ranks_on_host: int
    is_host: bool  # whether the device's memory is the host's


def require_room(rt: Runtime, spec: ModelSpec, settings: Settings, *, trains_all: bool = True) -> None:
    """Without `trains_all`, a recipe may freeze weights or use a leaner optimizer, so only the weights must fit."""
    room, (weights, trained) = _find_room(rt), count_weights(spec)
    held = _WEIGHT_BYTES * weights
    if settings.lora_rank:
        held, trained = count_with_lora(spec, settings, rt.dtype)
    state = held + _TRAINING_BYTES[settings.optimizer] * trained
    # transformers maps fp32 files instead of reading them, and the system can drop those pages.
    is_mapped = settings.pretrained and getattr(spec.config, "dtype", None) in (None, torch.float32)
    built = 0 if is_mapped and not (settings.lora_rank and rt.dtype == torch.bfloat16) else held
    if not (problem := _shortage(room, state, built, settings, rt.world_size)):
        return
    advice = _advise(room, state, built, settings, rt.world_size)
    if trains_all or _shortage(room, held, built, settings, rt.world_size):
        raise Refusal(f"This model has {weights:,} parameters, and cannot fit: {problem}. {advice}")
    rt.print(f"warning: Unless this recipe trains only some weights, it will run out of memory: {problem}. {advice}")


def count_weights(spec: ModelSpec) -> tuple[int, int]:
    """All of them, and those that are trained."""
    config, depth = shallow_copy(spec.config)
    model = template_of(replace(spec, config=config))
    in_blocks = {id(weight) for block in find_blocks(model).values() for weight in block.parameters()}
    counts = {weight: weight.numel() * (depth if id(weight) in in_blocks else 1) for weight in model.parameters()}
    return round(sum(counts.values())), round(sum(count for weight, count in counts.items() if weight.requires_grad))


def count_with_lora(spec: ModelSpec, settings: Settings, dtype: torch.dtype) -> tuple[int, int]:
    """The bytes of all weights under this compute format, and the number of those that are trained."""
    model = template_of(spec)
    adapters = count_adapter_weights(model, settings)
    if dtype == torch.bfloat16:
        narrow_frozen_weights(model, spec)
    tables = sum(weight.numel() for weight in vocabulary_weights(model)) if spec.grown_from else 0
    return sum(weight.nbytes for weight in model.parameters()) + _WEIGHT_BYTES * adapters, adapters + tables


def _find_room(rt: Runtime) -> Room:
    placement, devices, device = rt.job.placement, rt.backend.device_count(), rt.backend.total_memory()
    swap, is_host = psutil.swap_memory().total, rt.device.type == "cpu" and devices is None
    sharing = 1
    if devices is None:
        sharing = placement.local_size
    elif placement.shares_device:
        sharing = len(range(placement.local_rank % devices, placement.local_size, devices))
    if is_host and device:
        return Room(device + swap, sharing, device + swap, placement.local_size, is_host)
    return Room(device, sharing, total_bytes() + swap, placement.local_size, is_host)


def _shortage(room: Room, state: float, built: int, settings: Settings, ranks: int) -> str | None:
    """`state` is the bytes of the whole model in training, and `built` those that it takes before it is laid out."""
    layout = Layout.of(settings, ranks)
    each = state / (layout.shards * layout.tp * layout.pp)
    if room.device and each * room.ranks_on_device > room.device:
        where = "this host" if room.is_host else "the device"
        need = _need(each, room.ranks_on_device, where)
        return f"under {layout}, its weights, gradients and optimizer state take {need}, which has {_size(room.device)}"
    if not settings.deferred_init and built * room.ranks_on_host > room.host:
        need = _need(built, room.ranks_on_host, "this host")
        return f"building it whole before it is laid out takes {need}, which has {_size(room.host)}"
    return None


def _need(each: float, ranks: int, where: str) -> str:
    return f"{_size(each)} on {where}" if ranks == 1 else f"{_size(each)} for each of {ranks} ranks on {where}"


def _advise(room: Room, state: int, built: int, settings: Settings, ranks: int) -> str:
    roomy = state / _STATE_SHARE
    sharded = replace(settings, dp_mode="fsdp", dp_shard=None)
    changes = {
        "--deferred-init": replace(settings, deferred_init=True),
        "--dp-mode fsdp": sharded,
        "--dp-mode fsdp --deferred-init": replace(sharded, deferred_init=True),
    }
    without = ", without --dp-shard" if settings.dp_shard else ""
    for need in (roomy, state):
        for flags, changed in changes.items():
            if not _shortage(room, need, built, changed, ranks):
                return f"Use {flags}{without if 'fsdp' in flags else ''}. `devkit plan` counts the activations too."
    lora = "--lora-rank 16, " if settings.pretrained and not settings.lora_rank else ""
    count = math.ceil(roomy / (room.device or room.host))
    return (
        f"Use {lora}a smaller model, or --dp-mode fsdp --deferred-init on {count:,} such "
        f"{'hosts' if room.is_host else 'devices'} or more. `devkit plan` lists the layouts that fit."
    )


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
