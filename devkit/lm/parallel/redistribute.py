"""Moves features between tensor-parallel ranks, where a layer needs other ones than its rank has made.

Every column is stored as equal runs of rows, so that checkpoints, FSDP and optimizers know one kind of cut. A fused
projection's run is not some of each part, and a run of keys may be less than a head, so their outputs are
redistributed.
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

from devkit.lm.all_to_all import all_to_all
from devkit.lm.plans.tp_shapes import FeatureRun, Span


@dataclass(frozen=True, kw_only=True)
class _Routes:
    group: dist.ProcessGroup
    outgoing: list[Span]  # of this rank's output, in the order of their receivers
    sent: list[int]  # features, for each rank
    received: list[int]
    arriving: list[int]  # each piece's width, in the order of their senders
    order: list[int]  # in which those pieces are joined


def redistribute_output(column: nn.Module, parts: Sequence[FeatureRun], mesh: DeviceMesh) -> None:
    """Give a sharded column's output this rank's units of each part, one part after another."""
    ranks, rank = mesh.size(), mesh.get_local_rank()
    if len(parts) == 1 and parts[0].copies(ranks) == 1:
        return
    by_receiver = [_pieces(parts, receiver, ranks) for receiver in range(ranks)]
    outgoing = [[span for owner, span in pieces if owner == rank] for pieces in by_receiver]
    own = by_receiver[rank]
    arrival = sorted(range(len(own)), key=lambda index: own[index][0])
    vars(column)["devkit_routes"] = _Routes(
        group=mesh.get_group(),
        outgoing=[span for spans in outgoing for span in spans],
        sent=[_width(spans) for spans in outgoing],
        received=[_width([span for owner, span in own if owner == sender]) for sender in range(ranks)],
        arriving=[_width([own[index][1]]) for index in arrival],
        order=[arrival.index(index) for index in range(len(own))],
    )
    column.register_forward_hook(_redistribute)


def _pieces(parts: Sequence[FeatureRun], rank: int, ranks: int) -> list[tuple[int, Span]]:
    """The pieces that a rank needs, in order: the rank that makes each, and its span in that rank's output."""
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


def _redistribute(column: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
    routes = column.devkit_routes
    by_feature = output.movedim(-1, 0)
    outgoing = torch.cat([by_feature[start:stop] for start, stop in routes.outgoing])
    pieces = all_to_all(outgoing, routes.group, routes.sent, routes.received).split(routes.arriving)
    return torch.cat([pieces[index].movedim(0, -1) for index in routes.order], -1).contiguous()


def normalise_across_ranks(norm: Any, part: FeatureRun, mesh: DeviceMesh) -> None:
    """Make a norm over all heads or features gather them, and return this rank's. Its weight stays whole.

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
