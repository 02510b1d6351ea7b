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
from devkit.lm.all_to_all import all_to_all
from devkit.lm.moe.grouped_mm import grouped_linear
from devkit.models.private import apply_gate


@dataclass(frozen=True, kw_only=True)
class ExpertContext:
    """How the ranks share one layer of experts' work."""

    kernel: bool = False  # whether torch's grouped matrix multiply serves
    is_split: bool = False  # whether the weights are DTensors
    ep_group: dist.ProcessGroup | None = None  # the ranks that each have other experts
    same_tokens: DeviceMesh | None = None  # the tensor-parallel ranks, where they all arrive with the same tokens


def replace_forward(experts: Sequence[Any], context: ExpertContext) -> None:
    """Give the experts our `forward`, through a subclass: with one of its own, each block would be compiled anew."""
    for module in experts:
        module.__class__ = _with_our_forward(module.__class__)
        vars(module).update(devkit_experts=context, devkit_casts={})


@functools.cache
def _with_our_forward(kind: Any) -> type:
    return type(kind.__name__, (kind,), {"forward": _forward})


@contextmanager
def weights_cast(experts: Sequence[Any], dtype: torch.dtype) -> Iterator[None]:
    """A block in which all passes share one copy of each weight in the compute format."""
    for module in experts:
        unpacked = [name for name in _matrix_names(module) if hasattr(module, name)]
        matrices = {name: local(getattr(module, name).detach()) for name in unpacked}
        module.devkit_casts = {name: each.to(dtype) for name, each in matrices.items() if each.dtype != dtype}
    try:
        yield
    finally:
        for module in experts:
            for cast in module.devkit_casts.values():  # Copies that a block was compiled with outlive this reference.
                cast.untyped_storage().resize_(0)
            module.devkit_casts = {}


def _matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _forward(module: Any, hidden: torch.Tensor, top_k: torch.Tensor, routing_weights: torch.Tensor) -> torch.Tensor:
    """The layer's output. `hidden` is [token, feature], and the others are [token, choice]."""
    device_type = hidden.device.type
    tokens = hidden.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else hidden
    route = _route_over_ranks if module.devkit_experts.is_split else _route
    return route(module, tokens, top_k, routing_weights).to(hidden.dtype)


@torch.compiler.disable(reason="the host must learn how many tokens go to each rank's experts")
def _route_over_ranks(
    module: Any, tokens: torch.Tensor, top_k: torch.Tensor, routing_weights: torch.Tensor
) -> torch.Tensor:
    mesh = module.devkit_experts.same_tokens
    if mesh is None:
        return _route(module, tokens, top_k, routing_weights)
    own = _route(module, *(_own_rows(each, mesh) for each in (tokens, top_k, routing_weights))).to(tokens.dtype)
    everyones = DTensor.from_local(own, mesh, [Shard(0)], run_check=False).redistribute(mesh, [Replicate()])
    return everyones.to_local()[: len(tokens)]


def _own_rows(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """This rank's part of the rows. One that only pads the last part has a routing weight of 0."""
    filled = F.pad(tensor, (0, 0, 0, -len(tensor) % mesh.size()))
    return DTensor.from_local(filled, mesh, [Replicate()], run_check=False).redistribute(mesh, [Shard(0)]).to_local()


def _route(module: Any, tokens: torch.Tensor, top_k: torch.Tensor, routing_weights: torch.Tensor) -> torch.Tensor:
    experts = top_k.flatten()
    counts = experts.new_zeros(module.num_experts).scatter_add(0, experts, torch.ones_like(experts))
    order, inverse = _sorting(experts)
    rows = _Reorder.apply(tokens, order, inverse, top_k.size(1))
    ep_group = module.devkit_experts.ep_group
    rows = _apply(module, rows, counts) if ep_group is None else _dispatch(module, rows, counts, ep_group)
    by_choice = _Reorder.apply(rows, inverse, order, 1).unflatten(0, top_k.shape)
    return (by_choice * routing_weights.unsqueeze(-1)).sum(1)


def _dispatch(module: Any, rows: torch.Tensor, counts: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """`_apply` on the ranks that hold the experts. Every rank takes part, with rows or without: the others wait."""
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts, group=group)
    by_rank = torch.stack([counts, arriving]).view(2, group.size(), -1)
    sent, received = by_rank.sum(2).tolist()
    rows = all_to_all(rows, group, sent, received)
    # They come sorted by sender first, and by expert within that.
    experts = torch.arange(by_rank.size(2), device=rows.device).repeat(group.size())
    order, inverse = _sorting(experts.repeat_interleave(arriving, output_size=len(rows)))
    rows = _apply(module, _Reorder.apply(rows, order, inverse, 1), by_rank[1].sum(0))
    return all_to_all(_Reorder.apply(rows, inverse, order, 1), group, received, sent)


def _apply(module: Any, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """The output of this rank's experts, for rows that are sorted by expert."""
    up, down = _matrix_names(module)
    inner = _project(module, up, rows, counts)
    inner = apply_gate(module, inner) if module.has_gate else module.act_fn(inner)
    return _project(module, down, inner.to(rows.dtype), counts)


def _project(module: Any, name: str, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    kernel = module.devkit_experts.kernel
    if hasattr(module, f"{name}_nf4"):  # under --quantize, in the stack's place
        products = getattr(module, f"{name}_nf4")(rows, module.is_transposed, counts, kernel)
    else:
        weight, cast = local(getattr(module, name)), module.devkit_casts.get(name)
        if module.is_transposed:
            weight, cast = weight.mT, None if cast is None else cast.mT
        products = grouped_linear(rows, weight, cast, counts, kernel)
    if hasattr(module, f"{name}_lora"):
        products = products + getattr(module, f"{name}_lora")(rows, counts, kernel)
    if not module.has_bias:
        return products
    bias = local(getattr(module, f"{name}_bias")).float()  # so that its gradient is summed in fp32
    return products + bias.repeat_interleave(counts, 0, output_size=len(rows)).to(rows.dtype)


def _sorting(experts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The order that sorts them, and the order that undoes it."""
    order = experts.argsort(stable=True)
    return order, torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))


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
