"""Refuses a model whose state or checkpoint cannot fit, before it is built. Only what is surely needed counts."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil
import torch

from backends.host_memory import total_bytes
from devkit.config.layout import Layout
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.models.config.spec import ModelSpec
from devkit.run.memory.state import FP32, ModelState, frozen_variants, measure_state
from devkit.runtime.runtime import Runtime

_STATE_SHARE = 0.7  # of the memory, in a layout that is advised. Activations need the rest.
_DRIVER_SHARE = 0.05  # of a device's memory. So much may be in use on a device that has no other user.


@dataclass(frozen=True)
class Capacity:
    """The memory at hand, in bytes."""

    device: int | None  # None where it is not known
    ranks_on_device: int
    host: int
    ranks_on_host: int
    is_host: bool  # whether the device is the host's processor
    is_integrated: bool  # whether it is a GPU that works in the host's memory
    swap: int = 0
    in_use: int = 0  # of the host's, by a rank that has no model yet


def require_room(rt: Runtime, spec: ModelSpec, settings: Settings, *, trains_all: bool = True) -> None:
    """Refuses a model that cannot fit. Without `trains_all` a recipe may freeze weights, so only those must fit."""
    room, model, ranks = _find_capacity(rt), measure_state(spec, settings, rt.dtype), rt.world_size
    # transformers maps fp32 files instead of reading them, and the system can drop those pages.
    is_mapped = settings.pretrained and getattr(spec.config, "dtype", None) in (None, torch.float32)
    built = 0 if is_mapped and not (settings.lora_rank and rt.dtype == torch.bfloat16) else model.whole.nbytes
    built = max(built, model.teacher.whole.nbytes) if model.teacher else built
    if not (problem := _shortage(room, model, built, settings, ranks)):
        return
    advice = _advise(room, model, built, settings, ranks, _smaller_ways(rt, room, spec, settings))
    if trains_all or _shortage(room, model, built, settings, ranks, weights_only=True):
        teacher = f" beside its teacher's {model.teacher.parameters:,}" if model.teacher else ""
        raise Refusal(f"This model has {model.parameters:,} parameters{teacher}, and cannot fit: {problem}. {advice}")
    say(f"warning: Unless this recipe trains only some weights, it will run out of memory: {problem}. {advice}")


def memory_for_training(rt: Runtime, model: ModelState, settings: Settings) -> float:
    """A rank's share of its device's bytes: of the total, so that a command repeats, unless others fill the device."""
    room = _find_capacity(rt)
    memory: float = room.device or 0
    if not (room.is_host or room.is_integrated) and (free := rt.backend.free_memory()) is not None:
        memory = min(memory, free + _DRIVER_SHARE * memory)
    memory /= room.ranks_on_device
    if room.is_integrated:
        memory = min(memory, room.host / room.ranks_on_host - _checkpoint_bytes(model, settings) / rt.world_size)
    return max(memory, 1)


def _find_capacity(rt: Runtime) -> Capacity:
    placement, devices, device = rt.job.placement, rt.backend.device_count(), rt.backend.total_memory()
    is_host, sharing = rt.device.type == "cpu" and devices is None, 1
    if placement.shares_device or not devices:
        sharing = math.ceil(placement.local_size / (devices or 1))
    process = psutil.Process().memory_info()
    return Capacity(
        device=device,
        ranks_on_device=sharing,
        host=(is_host and device) or total_bytes(),
        ranks_on_host=placement.local_size,
        is_host=is_host,
        is_integrated=not is_host and rt.backend.shares_host_memory(),
        swap=psutil.swap_memory().total,
        in_use=process.rss - getattr(process, "shared", 0),
    )


def _checkpoint_bytes(model: ModelState, settings: Settings, *, weights_only: bool = False) -> float:
    """The size of a checkpoint. Each rank copies its share to the host, for a thread to write."""
    whole = model.whole
    return (FP32 * whole.trained if settings.lora_rank else whole.nbytes) + FP32 * whole.moments * (not weights_only)


def _shortage(
    room: Capacity, model: ModelState, built: float, settings: Settings, ranks: int, *, weights_only: bool = False
) -> str | None:
    """What does not fit, if anything. `built` is the bytes that the model takes before it is laid out."""
    layout = Layout.of(settings, ranks)
    stages = [model.stage(layout, index).sharded for index in range(layout.pp)]
    each = sum(weights.nbytes if weights_only else weights.state_bytes for weights in stages) / layout.pp
    if model.teacher:
        each += sum(model.teacher.stage(layout, index).sharded.nbytes for index in range(layout.pp)) / layout.pp
    if room.device and each * room.ranks_on_device > room.device + room.swap * room.is_host:
        where = "this host" if room.is_host else "the device"
        need = _need(each, room.ranks_on_device, where)
        return f"under {layout}, its weights, gradients and optimizer state take {need}, which has {_size(room.device)}"
    if not (settings.deferred_init or settings.quantize) and built * room.ranks_on_host > room.host + room.swap:
        need = _need(built, room.ranks_on_host, "this host")
        return f"building it whole before it is laid out takes {need}, which has {_size(room.host)}"
    copy = _checkpoint_bytes(model, settings, weights_only=weights_only) / ranks
    if room.is_host:  # The copy can take the gradients' place, and be swapped out.
        what, gradients = "its state and a checkpoint's copy take", sum(FP32 * stage.trained for stage in stages)
        needed, available = each + copy - gradients / layout.pp * (not weights_only), room.host + room.swap
    elif room.is_integrated:
        what = "the device works in the host's memory, where its state and a checkpoint's page-locked copy take"
        needed, available = room.in_use + each + copy, room.host
    else:
        what, needed, available = "the process and a checkpoint's page-locked copy take", room.in_use + copy, room.host
    if needed * room.ranks_on_host > available:
        return f"{what} {_need(needed, room.ranks_on_host, 'this host')}, which has {_size(room.host)}"
    return None


def _need(each: float, ranks: int, where: str) -> str:
    return f"{_size(each)} on {where}" if ranks == 1 else f"{_size(each)} for each of {ranks} ranks on {where}"


def _with_room_for_activations(room: Capacity) -> Capacity:
    return replace(room, device=round(_STATE_SHARE * (room.device or 0)))


def _smaller_ways(rt: Runtime, room: Capacity, spec: ModelSpec, settings: Settings) -> Iterator[str]:
    """The flags for LoRA and NF4 with which the model would fit."""
    for flags, changed in frozen_variants(settings) if settings.pretrained else ():
        with suppress(Refusal):  # Not every model can take them.
            model, tight = measure_state(spec, changed, rt.dtype), _with_room_for_activations(room)
            for layout in (changed, replace(changed, dp_mode="fsdp", dp_shard=None)):
                if not _shortage(tight, model, 0, layout, rt.world_size):
                    flags += " --dp-mode fsdp" * (layout != changed)
                    yield flags + " --deferred-init" * (not (changed.deferred_init or changed.quantize))
                    break


def _advise(
    room: Capacity, model: ModelState, built: float, settings: Settings, ranks: int, smaller_ways: Iterator[str]
) -> str:
    sharded = replace(settings, dp_mode="fsdp", dp_shard=None)
    changes = {
        "--deferred-init": replace(settings, deferred_init=True),
        "--dp-mode fsdp": sharded,
        "--dp-mode fsdp --deferred-init": replace(sharded, deferred_init=True),
    }
    without = ", without --dp-shard" if settings.dp_shard else ""
    for available in (_with_room_for_activations(room), room):
        for flags, changed in changes.items():
            if not _shortage(available, model, built, changed, ranks):
                return f"Use {flags}{without if 'fsdp' in flags else ''}. `devkit plan` counts the activations too."
    lora = "".join(f"{flags}, " for flags in smaller_ways)
    state, copy = model.whole.state_bytes, _checkpoint_bytes(model, settings)
    hosts = (copy + state * (room.is_host or room.is_integrated)) / _STATE_SHARE / room.host
    devices = 0 if room.is_host or not room.device else state / _STATE_SHARE / room.device
    more = f"{math.ceil(devices):,} such devices or more"
    if hosts * room.ranks_on_host > max(devices, ranks) or not devices:
        more = f"{math.ceil(hosts):,} such hosts or more, or give the job more of the host's memory"
    return f"Use {lora}a smaller model, or --dp-mode fsdp --deferred-init on {more}. `devkit plan` lists the layouts."


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
