"""Refuses a model whose state cannot fit, before it is built. Only memory that is certain to be needed is counted."""

import math
from dataclasses import dataclass, replace

import psutil
import torch

from backends.host_memory import total_bytes
from devkit.config.layout import Layout
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.models.config.spec import ModelSpec
from devkit.run.memory.state import ModelState, measure_state
from devkit.runtime.runtime import Runtime

_STATE_SHARE = 0.7  # of the memory, in a layout that is advised. Activations need the rest.


@dataclass(frozen=True)
class Capacity:
    """The memory at hand, in bytes."""

    device: int | None  # None where it is not known
    ranks_on_device: int
    host: int
    ranks_on_host: int
    is_host: bool  # whether the device's memory is the host's


def require_room(rt: Runtime, spec: ModelSpec, settings: Settings, *, trains_all: bool = True) -> None:
    """Refuses a model that cannot fit. Without `trains_all` a recipe may freeze weights, so only those must fit."""
    room, model, ranks = find_capacity(rt), measure_state(spec, settings, rt.dtype), rt.world_size
    swap = psutil.swap_memory().total
    room = replace(room, host=room.host + swap, device=room.device and room.device + swap * room.is_host)
    # transformers maps fp32 files instead of reading them, and the system can drop those pages.
    is_mapped = settings.pretrained and getattr(spec.config, "dtype", None) in (None, torch.float32)
    built = 0 if is_mapped and not (settings.lora_rank and rt.dtype == torch.bfloat16) else model.whole.nbytes
    if not (problem := _shortage(room, model, built, settings, ranks)):
        return
    advice = _advise(room, model, built, settings, ranks)
    if trains_all or _shortage(room, model, built, settings, ranks, weights_only=True):
        raise Refusal(f"This model has {model.whole.count:,.0f} parameters, and cannot fit: {problem}. {advice}")
    say(f"warning: Unless this recipe trains only some weights, it will run out of memory: {problem}. {advice}")


def find_capacity(rt: Runtime) -> Capacity:
    placement, devices, device = rt.job.placement, rt.backend.device_count(), rt.backend.total_memory()
    is_host, sharing = rt.device.type == "cpu" and devices is None, 1
    if placement.shares_device or not devices:
        sharing = math.ceil(placement.local_size / (devices or 1))
    return Capacity(device, sharing, (is_host and device) or total_bytes(), placement.local_size, is_host)


def _shortage(
    room: Capacity, model: ModelState, built: float, settings: Settings, ranks: int, *, weights_only: bool = False
) -> str | None:
    """What does not fit, if anything. `built` is the bytes that the model takes before it is laid out."""
    layout = Layout.of(settings, ranks)
    stages = [model.stage(layout, index).sharded for index in range(layout.pp)]
    each = sum(weights.nbytes if weights_only else weights.state_bytes for weights in stages) / layout.pp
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


def _advise(room: Capacity, model: ModelState, built: float, settings: Settings, ranks: int) -> str:
    tight = replace(room, device=round(_STATE_SHARE * (room.device or 0)))
    sharded = replace(settings, dp_mode="fsdp", dp_shard=None)
    changes = {
        "--deferred-init": replace(settings, deferred_init=True),
        "--dp-mode fsdp": sharded,
        "--dp-mode fsdp --deferred-init": replace(sharded, deferred_init=True),
    }
    without = ", without --dp-shard" if settings.dp_shard else ""
    for available in (tight, room):
        for flags, changed in changes.items():
            if not _shortage(available, model, built, changed, ranks):
                return f"Use {flags}{without if 'fsdp' in flags else ''}. `devkit plan` counts the activations too."
    lora = "--lora-rank 16, " if settings.pretrained and not settings.lora_rank else ""
    count = math.ceil(model.whole.state_bytes / _STATE_SHARE / (room.device or room.host))
    return (
        f"Use {lora}a smaller model, or --dp-mode fsdp --deferred-init on {count:,} such "
        f"{'hosts' if room.is_host else 'devices'} or more. `devkit plan` lists the layouts that fit."
    )


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
