"""Moves features between tensor-parallel ranks, where a layer needs other ones than its rank has made.

Every column is stored as equal runs of rows, so that checkpoints, FSDP and optimizers know one kind of cut. A fused
projection's run is not some of each part, and a run of keys may be less than a head, so their outputs are traded.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from devkit.lm.plans.tp_shapes import Part, Span


@dataclass(frozen=True, kw_only=True)
class _Trade:
    group: dist.ProcessGroup
    outgoing: list[Span]  # of this rank's output, in the order of their receivers
    sent: list[int]  # features, for each rank
    received: list[int]
    arriving: list[int]  # each piece's width, in the order of their senders
    order: list[int]  # in which those pieces are joined


def regroup_output(column: nn.Module, parts: Sequence[Part], mesh: DeviceMesh) -> None:
    """Call it once the column is cut. Its output then has this rank's units of each part, one part after another."""
    ranks, rank = mesh.size(), mesh.get_local_rank()
    if len(parts) == 1 and parts[0].copies(ranks) == 1:
        return
    by_receiver = [_pieces(parts, receiver, ranks) for receiver in range(ranks)]
    outgoing = [[span for owner, span in pieces if owner == rank] for pieces in by_receiver]
    own = by_receiver[rank]
    arrival = sorted(range(len(own)), key=lambda index: own[index][0])
    vars(column)["devkit_trade"] = _Trade(
        group=mesh.get_group(),
        outgoing=[span for spans in outgoing for span in spans],
        sent=[_width(spans) for spans in outgoing],
        received=[_width([span for owner, span in own if owner == sender]) for sender in range(ranks)],
        arriving=[_width([own[index][1]]) for index in arrival],
        order=[arrival.index(index) for index in range(len(own))],
    )
    column.register_forward_hook(_trade)


def _pieces(parts: Sequence[Part], rank: int, ranks: int) -> list[tuple[int, Span]]:
    """What a rank needs, in order: who makes each piece, and where it lies in that rank's output."""
    run, offset, pieces = sum(part.width for part in parts) // ranks, 0, []
    for part in parts:
        for first, last in part.spans(rank, ranks):
            start, stop = offset + first, offset + last
            for owner in range(start // run, (stop - 1) // run + 1):
                pieces.append((owner, (max(start - owner * run, 0), min(stop - owner * run, run))))
        offset += part.width
    return pieces


def _width(spans: Sequence[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def _trade(column: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
    trade = column.devkit_trade
    by_feature = output.movedim(-1, 0)
    outgoing = torch.cat([by_feature[start:stop] for start, stop in trade.outgoing])
    pieces = _AllToAll.apply(outgoing, trade.sent, trade.received, trade.group).split(trade.arriving)
    return torch.cat([pieces[index].movedim(0, -1) for index in trade.order], -1).contiguous()


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> torch.Tensor:
        ctx.sent, ctx.received, ctx.group = sent, received, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _all_to_all(gradients, ctx.received, ctx.sent, ctx.group), None, None, None


def _all_to_all(rows: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> torch.Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    # torch 2.11's compiler drops, in silence, the gradient of a result that was written in place.
    return arrived.clone() if torch.compiler.is_compiling() else arrived


def normalise_across_ranks(norm: Any, part: Part, mesh: DeviceMesh) -> None:
    """A norm over all heads or features gets them all, and hands on this rank's. Its weight stays whole.

    `part` describes the first dimension of its weight.
    """
    ranks = mesh.size()
    norm.devkit_across = (mesh, part.units, part.copies(ranks), part.spans(mesh.get_local_rank(), ranks))
    norm.__class__ = _gathering(norm.__class__)


@functools.cache
def _gathering(kind: Any) -> type:
    def forward(norm: Any, hidden: torch.Tensor) -> torch.Tensor:
        mesh, units, copies, spans = norm.devkit_across
        dim = hidden.dim() - norm.weight.dim()
        if copies == 1 and hidden.size(dim) == norm.weight.size(0):  # It reads something that is not cut.
            return kind.forward(norm, hidden)
        shards = DTensor.from_local(hidden.contiguous(), mesh, [Shard(dim)], run_check=False)
        gathered = shards.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        if copies > 1:
            gathered = gathered.unflatten(dim, (units, copies, -1)).select(dim + 1, 0).flatten(dim, dim + 1)
        output = kind.forward(norm, gathered)
        return torch.cat([output.narrow(dim, start, stop - start) for start, stop in spans], dim)

    return type(kind.__name__, (kind,), {"forward": forward})
