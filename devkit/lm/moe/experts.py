"""An MoE's experts, in the run's precision, with each token sent to the rank that holds its expert.

The router and any shared experts stay as transformers wrote them, and so do the weights' names.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from devkit.core.shards import local
from devkit.lm.moe.exchange import Fusible, exchange, sorting
from devkit.lm.moe.mlp import activate, matrix_names, project
from devkit.lm.parallel.sequence import SequenceParallel


@dataclass(frozen=True, kw_only=True)
class ExpertContext:
    """How the ranks share one layer of experts' work."""

    kernel: bool = False  # whether one kernel multiplies for all experts
    is_split: bool = False  # whether the weights are DTensors
    ep_group: dist.ProcessGroup | None = None  # the ranks that each have other experts
    keeps_rows: bool = False  # that have arrived, for the backward pass, which otherwise has them sent again
    sequence: SequenceParallel | None = None

    @property
    def same_tokens(self) -> DeviceMesh | None:
        """The tensor-parallel ranks, in a pass in which they all arrive with the same tokens."""
        return None if self.sequence is None or self.sequence.is_on else self.sequence.mesh


def replace_forward(experts: Sequence[Any], context: ExpertContext) -> None:
    """Give the experts our `forward`, through a subclass: with one of its own, each block would be compiled anew."""
    for module in experts:
        module.__class__ = _with_our_forward(module.__class__)
        vars(module).update(devkit_experts=context, devkit_casts={}, devkit_fusible=Fusible())


@functools.cache
def _with_our_forward(kind: Any) -> type:
    return type(kind.__name__, (kind,), {"forward": _forward})


@contextmanager
def weights_cast(experts: Sequence[Any], dtype: torch.dtype) -> Iterator[None]:
    """A block in which all passes share one copy of each weight in the compute format."""
    for module in experts:
        unpacked = [name for name in matrix_names(module) if hasattr(module, name)]
        matrices = {name: local(getattr(module, name).detach()) for name in unpacked}
        module.devkit_casts = {name: each.to(dtype) for name, each in matrices.items() if each.dtype != dtype}
    try:
        yield
    finally:
        for module in experts:
            for cast in module.devkit_casts.values():  # Copies that a block was compiled with outlive this reference.
                cast.untyped_storage().resize_(0)
            module.devkit_casts = {}


def _forward(module: Any, hidden: torch.Tensor, top_k: torch.Tensor, routing_weights: torch.Tensor) -> torch.Tensor:
    """The layer's output. `hidden` is [token, feature], and the others are [token, choice]."""
    device_type = hidden.device.type
    tokens = hidden.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else hidden
    route = _route_over_ranks if module.devkit_experts.is_split else _route
    return route(module, tokens, top_k, routing_weights, hidden.dtype)


@torch.compiler.disable(reason="the host must learn how many tokens go to each rank's experts")
def _route_over_ranks(
    module: Any, tokens: torch.Tensor, top_k: torch.Tensor, routing_weights: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    mesh, route = module.devkit_experts.same_tokens, _route if module.devkit_experts.ep_group is None else exchange
    if mesh is None:
        return route(module, tokens, top_k, routing_weights, dtype)
    own_tokens, own_top_k, own_weights = (_own_rows(each, mesh) for each in (tokens, top_k, routing_weights))
    own = route(module, own_tokens, own_top_k, own_weights, tokens.dtype)
    everyones = DTensor.from_local(own, mesh, [Shard(0)], run_check=False).redistribute(mesh, [Replicate()])
    return everyones.to_local()[: len(tokens)].to(dtype)


def _own_rows(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """This rank's part of the rows. One that only pads the last part has a routing weight of 0."""
    filled = F.pad(tensor, (0, 0, 0, -len(tensor) % mesh.size()))
    return DTensor.from_local(filled, mesh, [Replicate()], run_check=False).redistribute(mesh, [Shard(0)]).to_local()


def _route(
    module: Any, tokens: torch.Tensor, top_k: torch.Tensor, routing_weights: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """The layer's output, where this rank holds all the experts."""
    experts, (up, down) = top_k.flatten(), matrix_names(module)
    counts = experts.new_zeros(module.num_experts).scatter_add(0, experts, torch.ones_like(experts))
    order, inverse = sorting(experts)
    rows = _Reorder.apply(tokens, order, inverse, top_k.size(1))
    rows = project(module, up, rows, counts)  # One name for all, which frees what the backward pass does not need.
    rows = activate(module, rows)
    rows = project(module, down, rows, counts)
    rows = _Reorder.apply(rows, inverse, order, 1).unflatten(0, top_k.shape)
    return (rows * routing_weights.unsqueeze(-1)).sum(1).to(dtype)


class _Reorder(torch.autograd.Function):
    """`copies` of each row, in another order. Autograd's own gradient would add with atomics, which do not repeat."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor, copies: int) -> torch.Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return rows.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_output = grad_output.index_select(0, ctx.saved_tensors[0])
        if ctx.copies > 1:
            grad_output = grad_output.unflatten(0, (-1, ctx.copies)).sum(1)
        return grad_output, None, None, None
