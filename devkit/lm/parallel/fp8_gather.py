"""Sequence parallelism's gathers in FP8, where all that reads the result would round it to FP8 anyway.

The ranks agree on the scale that the whole tensor would get, so a layer that rounds it again finds the same values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from devkit.lm.amp.fp8 import Recipe, is_fp8, to_fp8
from devkit.lm.parallel.sequence import BY_POSITION, move


def shared_recipe(layers: Sequence[nn.Module]) -> Recipe | None:
    """The recipe of these layers, if each rounds the whole of its input, and of its gradient, by one scale."""
    recipes = {Recipe.of(layer) if is_fp8(layer) else None for layer in layers}
    recipe = recipes.pop()
    return None if recipes or recipe is None or recipe.is_rowwise else recipe


def _gather(part: torch.Tensor, mesh: DeviceMesh, recipe: Recipe, dtype: torch.dtype) -> DTensor:
    largest = move(part.abs().amax(-1).amax().float(), mesh, Partial("max"), Replicate())
    scale = recipe.scale(largest, dtype)
    as_bytes = to_fp8(part, scale, dtype).view(torch.uint8)  # Every collective library carries those.
    whole = move(as_bytes, mesh, BY_POSITION, Replicate()).view(dtype).float() / scale
    return DTensor.from_local(whole.to(part.dtype), mesh, [Replicate()], run_check=False)


class GatherInput(torch.autograd.Function):
    """From this rank's positions to a replicated DTensor, for column layers."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, mesh: DeviceMesh, recipe: Recipe) -> DTensor:
        ctx.mesh = mesh
        return _gather(hidden, mesh, recipe, recipe.value_dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: DTensor) -> tuple[torch.Tensor, None, None]:
        return grad_output.redistribute(ctx.mesh, [BY_POSITION]).to_local(), None, None


class GatherGradient(torch.autograd.Function):
    """From a row layer's partial sums to this rank's positions. The backward pass is the one that gathers."""

    @staticmethod
    def forward(ctx: Any, partial: DTensor, mesh: DeviceMesh, recipe: Recipe) -> torch.Tensor:
        ctx.mesh, ctx.recipe = mesh, recipe
        return partial.redistribute(mesh, [BY_POSITION]).to_local()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[DTensor, None, None]:
        return _gather(grad_output, ctx.mesh, ctx.recipe, ctx.recipe.gradient_dtype), None, None
