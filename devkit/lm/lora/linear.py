"""Adds an adapter's product, `scale * up @ down @ input`, to the output of a linear layer.

Tensor parallelism does not cut an adapter. Each rank multiplies by the features that it holds of the layer, which
needs no collective in the passes, and the ranks sum the small gradients once a step.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard

from devkit.core.shards import local_region, shard_count
from devkit.lm.private import is_view

Spans = tuple[tuple[int, int], ...]


class Factor(nn.Module):
    """One of an adapter's two matrices. Not an nn.Linear, which other code would take for a layer to call."""

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape, dtype=torch.float32, device=device))


@dataclass(frozen=True, kw_only=True)
class _Share:
    """The part of an adapter that belongs to one linear layer on this rank."""

    down: Factor
    up: Factor
    scale: float
    rows: Spans | None  # of `up`; None for all
    columns: Spans | None  # of `down`
    may_overwrite: bool  # the layer's output, which selective checkpointing keeps


def add_adapter_to(
    layer: Any, down: Factor, up: Factor, features: list[int], scale: float, may_overwrite: bool
) -> None:
    """Hook an adapter onto a layer. `features` are the rows of `up` that belong to the whole of this layer."""
    rows, columns = features, list(range(down.weight.size(1)))
    if shard_count(layer.weight) > 1:
        held_rows, held_columns = local_region(layer.weight)
        rows, columns = rows[held_rows], columns[held_columns]
    vars(layer)["devkit_adapter"] = _Share(
        down=down,
        up=up,
        scale=scale,
        may_overwrite=may_overwrite,
        rows=_as_spans(rows, up.weight.size(0)),
        columns=_as_spans(columns, down.weight.size(1)),
    )
    layer.register_forward_hook(_add_adapter, prepend=True)  # before tensor parallelism sums the ranks' outputs


def _as_spans(indices: list[int], size: int) -> Spans | None:
    spans: list[tuple[int, int]] = []
    for index in indices:
        start = spans.pop()[0] if spans and spans[-1][1] == index else index
        spans.append((start, index + 1))
    return None if spans == [(0, size)] else tuple(spans)


def _taken(weight: torch.Tensor, spans: Spans | None, dim: int) -> torch.Tensor:
    if spans is None:
        return weight
    return torch.cat([weight.narrow(dim, start, stop - start) for start, stop in spans], dim)


def _add_adapter(layer: Any, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
    share, inputs = layer.devkit_adapter, args[0]
    dtype = torch.float32 if output.dtype == torch.float16 else output.dtype  # No weight's gradient is held in fp16.
    down, up = _taken(share.down.weight, share.columns, 1).to(dtype), _taken(share.up.weight, share.rows, 0).to(dtype)

    def product(rows: torch.Tensor) -> torch.Tensor:
        return (((rows.to(dtype) @ down.T) * share.scale) @ up.T).to(output.dtype)

    with torch.autocast(output.device.type, enabled=False):
        if isinstance(output, DTensor):
            if share.columns is None:
                own, cut = product(inputs.to_local(grad_placements=[Partial()])), [Shard(-1)]
                return output + DTensor.from_local(own, output.device_mesh, cut, run_check=False)
            own = product(inputs.to_local())
            return output + DTensor.from_local(own, output.device_mesh, [Partial()], run_check=False)
        if torch.compiler.is_compiling() or not share.may_overwrite or is_view(output) or output.dtype != dtype:
            return output + product(inputs)
        return _AddInPlace.apply(output, inputs.to(dtype), down, up, share.scale)


class _AddInPlace(torch.autograd.Function):
    """Adds the product without writing it out, which in eager code takes as long as making it."""

    @staticmethod
    def forward(
        ctx: Any, output: torch.Tensor, inputs: torch.Tensor, down: torch.Tensor, up: torch.Tensor, scale: float
    ) -> torch.Tensor:
        low_rank = (inputs.reshape(-1, inputs.size(-1)) @ down.T).mul_(scale)
        output.view(-1, output.size(-1)).addmm_(low_rank, up.T)
        ctx.mark_dirty(output)
        ctx.save_for_backward(inputs, low_rank, down, up)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, low_rank, down, up = ctx.saved_tensors
        rows = grad_output.reshape(-1, grad_output.size(-1))
        grad_low_rank = (rows @ up).mul_(ctx.scale)
        grad_inputs = (grad_low_rank @ down).view(inputs.shape) if ctx.needs_input_grad[1] else None
        grad_down = grad_low_rank.T @ inputs.reshape(-1, inputs.size(-1))
        return grad_output, grad_inputs, grad_down, (low_rank.T @ rows).T, None  # The wide matrix is best read by rows.
