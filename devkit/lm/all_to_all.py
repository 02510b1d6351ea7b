"""The differentiable all-to-all that tensor and context parallelism share."""

from typing import Any

import torch
import torch.distributed as dist

Splits = list[int] | None


def all_to_all(
    rows: torch.Tensor, group: dist.ProcessGroup | None, sent: Splits = None, received: Splits = None
) -> torch.Tensor:
    """The rows that the ranks send here, in rank order. The splits count rows for each rank; None means equal ones."""
    return _AllToAll.apply(rows, group, sent, received)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, group: dist.ProcessGroup, sent: Splits, received: Splits) -> torch.Tensor:
        ctx.group, ctx.sent, ctx.received = group, sent, received
        return _exchange(rows, group, sent, received)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _exchange(grad_output, ctx.group, ctx.received, ctx.sent), None, None, None


def _exchange(rows: torch.Tensor, group: dist.ProcessGroup, sent: Splits, received: Splits) -> torch.Tensor:
    arrived = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    # torch 2.11's compiler drops, in silence, the gradient of a result that was written in place.
    return arrived.clone() if torch.compiler.is_compiling() else arrived
