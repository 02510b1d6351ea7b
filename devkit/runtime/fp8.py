"""Swaps a model's linear layers for torchao's FP8 ones. The weights stay fp32, under the same names."""

import dataclasses
import functools
import logging
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import nn

from devkit.core import private
from devkit.core.errors import Refusal, option
from devkit.core.extras import require_extra
from devkit.core.messages import say
from devkit.launchers.job import Job

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

FP8_MULTIPLE = 16  # of features and of tokens, as CUDA's FP8 matrix multiply demands
# FP8 saves time in proportion to a layer's inputs x outputs, and its casts cost in proportion to inputs + outputs.
# These are the largest layers that gained nothing in torchao's measurements on an H100.
_BREAK_EVEN = {"tensorwise": (1024, 4096), "rowwise": (2048, 4096), "rowwise_with_gw_hp": (2048, 4096)}


def _off() -> str:
    return option("fp8", "off")


def _import_float8() -> ModuleType:
    require_extra("fp8", "torchao", "FP8")
    # On import it reports each of its optional kernels that this torch cannot load. Training uses none of them.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            import torchao.float8
    except Exception as error:
        raise Refusal(
            f"torchao does not load beside torch {torch.__version__}: {error!r}. Install the torchao release that was "
            f"made for this torch, or use {_off()}."
        ) from error
    finally:
        logging.disable(logging.NOTSET)
    return torchao.float8


def convert_to_fp8(
    job: Job,
    model: nn.Module,
    scaling: str,
    *,
    shards: int,
    head: nn.Module | None,
    shape_on_a_rank: Callable[[str, torch.Size], tuple[int, ...]] = lambda name, shape: tuple(shape),
) -> dict[str, Any]:
    """Convert every layer that can be, before FSDP cuts it into `shards`. Prints what was done, and returns it."""
    support = job.backend.fp8_support()
    if support.level == "unavailable":
        raise Refusal(f"{option('fp8', scaling)} cannot run here: {support.reason}. Use {_off()}.")
    float8 = _import_float8()
    shapes, kept = {}, defaultdict(list)
    for name, layer in model.named_modules():
        weights = [weight for weight in layer.parameters(recurse=False) if weight.dim() >= 2]
        if weights and not isinstance(layer, nn.Embedding):
            shape = shape_on_a_rank(name, weights[0].shape)
            if reason := _why_not_converted(layer, head, shape):
                kept[reason].append(name)
            else:
                shapes[name] = shape
    left_out = "; ".join(f"{_name_patterns(names)} ({reason})" for reason, names in kept.items())
    if not shapes:
        raise Refusal(
            f"{option('fp8')} would convert no layer: {left_out}. "
            f"Use widths that are multiples of {FP8_MULTIPLE}, or {_off()}."
        )
    # Other scalings cast a weight differently for the backward pass, so they need it in high precision.
    all_gather = scaling == "tensorwise" and shards > 1 and job.backend.carries_fp8(job.collective)
    all_gather = all_gather and all(outputs % shards == 0 for outputs, _ in shapes.values())
    config = dataclasses.replace(
        float8.Float8LinearConfig.from_recipe_name(scaling),
        emulate=support.level == "emulated",
        enable_fsdp_float8_all_gather=all_gather,
    )
    float8.convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name in shapes)
    for name in shapes:
        model.get_submodule(name).__class__ = _layer_class()
    gathering = ", with FP8 all-gather" if all_gather else ""
    too_small = [name for name, shape in shapes.items() if _gain(*shape) <= _gain(*_BREAK_EVEN[scaling])]
    say(f"fp8: {scaling}{gathering}, {support.level}: {support.reason}")
    say(f"fp8: converted {len(shapes)} layers; left in high precision: {left_out or 'none'}")
    if too_small:
        say(_too_small_note(too_small, shapes))
    counts = {"converted": len(shapes), "not_converted": dict(kept), "too_narrow": too_small}
    return {"scaling": scaling, "level": support.level, "reason": support.reason, "all_gather": all_gather, **counts}


@torch.no_grad()
def precompute_fp8_scales(model: nn.Module) -> None:
    """Find the scales of all the weights that FSDP gathers in FP8, in one collective instead of one for each gather.

    Every rank calls this before the first forward pass of each step and of each validation. Then, and not after the
    optimizer's step, because a restore or a recipe may change the weights too. Without FP8 all-gather it does nothing.
    """
    shards = {
        weight: shard for weight in model.parameters() if (shard := private.fp8_gathered_shard(weight)) is not None
    }
    if not shards:
        return
    first = cast("DTensor", next(iter(shards)))
    # FSDP's axis is the first that cuts a weight. Tensor-parallel ranks multiply apart, each with its own scale.
    axis = next(axis for axis, placement in enumerate(first.placements) if not placement.is_replicate())
    group = first.device_mesh.get_group(axis)
    private.set_fp8_scales(list(shards.values()), lambda largest: dist.all_reduce(largest, dist.ReduceOp.MAX, group))


def precompute_fp8_scales_in_forward(model: nn.Module) -> None:
    """Precompute the scales before each forward pass, for a sharded model whose steps devkit does not run."""
    model.register_forward_pre_hook(lambda module, args: precompute_fp8_scales(module), prepend=True)


def _gain(outputs: int, inputs: int) -> float:
    return outputs * inputs / (outputs + inputs)


def _too_small_note(too_small: list[str], shapes: dict[str, tuple[int, ...]]) -> str:
    outputs, inputs = max((shapes[name] for name in too_small), key=math.prod)
    if len(too_small) == len(shapes):
        which, advice = "every layer is", f"On a GPU, {_off()} is likely to be faster."
    else:
        which, advice = f"{_name_patterns(too_small)}:", "They run in FP8 with the rest."
    return f"fp8: {which} too narrow to gain speed (at most {outputs} x {inputs} on a rank). {advice}"


def _why_not_converted(layer: nn.Module, head: nn.Module | None, shape: tuple[int, ...]) -> str | None:
    if layer is head:
        return "the output head"
    if type(layer) is not nn.Linear:
        return f"{type(layer).__name__} is not a plain linear layer"
    # A CPU would take any shape. Holding it to CUDA's rule makes a CPU run predict the GPU's.
    if any(size % FP8_MULTIPLE for size in shape):
        return f"{shape[0]} x {shape[1]} on a rank, not multiples of {FP8_MULTIPLE}"
    return None


def _name_patterns(names: list[str]) -> str:
    patterns = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names)
    return ", ".join(patterns) if len(names) == len(patterns) else f"{len(names)} layers, {', '.join(patterns)}"


@functools.cache
def _layer_class() -> type:
    """torchao casts its input under CUDA's autocast only. Elsewhere the backward pass would mix two formats.

    A hook would do too, but layers that read one input would then each get a tensor of their own.
    """
    kind = _import_float8().float8_linear.Float8Linear

    def forward(layer: nn.Module, input: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled(device_type := input.device.type):
            input = input.to(torch.get_autocast_dtype(device_type))
        return kind.forward(layer, input)

    return type(kind.__name__, (kind,), {"forward": forward})


def __getattr__(name: str) -> type:
    """Lets pickle find that class, which cannot be made before torchao is imported."""
    if name != "Float8Linear":
        raise AttributeError(name)
    return _layer_class()
