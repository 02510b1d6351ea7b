"""Checks that each collective that training uses delivers the right values.

The values are whole numbers that every format holds exactly, in any order of summation, so any difference is a fault.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from devkit.core.collectives import all_gather_single, reduce_scatter_single
from devkit.runtime.precision import DTYPES
from devkit.runtime.runtime import Runtime
from devkit.tools.doctor.check import Check, Probe, difference, outcome_of

_DTYPES = DTYPES | {"int64": torch.int64}
_LARGE = 2**18  # over all ranks. Libraries switch algorithm with the size.

# What arrived on the device, and what should have.
Exchange = Callable[[Runtime, int, torch.dtype], tuple[torch.Tensor, torch.Tensor]]


def probes(rt: Runtime) -> dict[str, Probe]:
    exchanges: dict[str, Exchange] = {
        "all-reduce sum": partial(_all_reduce, dist.ReduceOp.SUM, torch.sum),
        "all-reduce min": partial(_all_reduce, dist.ReduceOp.MIN, torch.amin),
        "all-reduce max": partial(_all_reduce, dist.ReduceOp.MAX, torch.amax),
        "broadcast": _broadcast,
        "all-gather": _all_gather,
        "reduce-scatter": _reduce_scatter,
        "all-to-all": _all_to_all,
        "uneven all-to-all": _uneven_all_to_all,
    }
    if rt.world_size > 1:
        exchanges["send and receive"] = _ring_exchange
    found: dict[str, Probe] = {name: partial(_check, rt, exchange, _DTYPES) for name, exchange in exchanges.items()}
    if rt.backend.carries_fp8(rt.job.collective) and rt.backend.fp8_support().level != "unavailable":
        found["FP8 all-gather"] = partial(_check, rt, _all_gather, {"fp8": torch.float8_e4m3fn})
    # First, as in a run under --tp: some libraries fail only if a job's first collective is on a subgroup.
    return {"mesh groups": partial(_mesh_groups, rt)} | found


def _check(rt: Runtime, exchange: Exchange, dtypes: dict[str, torch.dtype]) -> Check:
    sizes = (33, _LARGE // rt.world_size + 1)
    problems = [difference(name, *exchange(rt, size, dtype)) for name, dtype in dtypes.items() for size in sizes]
    return outcome_of(problems, ", ".join(dtypes))


def _values(rt: Runtime, rank: int, size: int, start: int = 0) -> torch.Tensor:
    """What a rank contributes: -7 to 15. At most 16 ranks are nonzero at one position, so a sum stays below 256."""
    positions = torch.arange(start, start + size)
    values = (positions * 5 + positions // 23 + rank * (1 + positions % 22)) % 23 - 7
    return values * ((positions + rank) % max(rt.world_size, 16) < 16)


def _of_all(rt: Runtime, size: int, start: int = 0) -> torch.Tensor:
    return torch.stack([_values(rt, rank, size, start) for rank in range(rt.world_size)])


def _own(rt: Runtime, size: int, dtype: torch.dtype) -> torch.Tensor:
    return _values(rt, rt.rank, size).to(dtype).to(rt.device)


def _blank(rt: Runtime, size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.full((size,), -256).to(dtype).to(rt.device)


def _all_reduce(
    op: dist.ReduceOp.RedOpType, reduce: Callable[..., torch.Tensor], rt: Runtime, size: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    dist.all_reduce(tensor := _own(rt, size, dtype), op)
    return tensor, reduce(_of_all(rt, size), dim=0)


def _broadcast(rt: Runtime, size: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    dist.broadcast(tensor := _own(rt, size, dtype), rt.world_size - 1)
    return tensor, _values(rt, rt.world_size - 1, size)


def _all_gather(rt: Runtime, size: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    all_gather_single(whole := _blank(rt, size * rt.world_size, dtype), _own(rt, size, dtype))
    return whole, _of_all(rt, size)


def _reduce_scatter(rt: Runtime, size: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    reduce_scatter_single(part := _blank(rt, size, dtype), _own(rt, size * rt.world_size, dtype))
    return part, _of_all(rt, size, start=rt.rank * size).sum(dim=0)


def _all_to_all(rt: Runtime, size: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    dist.all_to_all_single(parts := _blank(rt, size * rt.world_size, dtype), _own(rt, size * rt.world_size, dtype))
    return parts, _of_all(rt, size, start=rt.rank * size)


def _uneven_all_to_all(rt: Runtime, size: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """An exchange as of MoE tokens: each pair of ranks has its own length, and the last of several gets nothing."""

    def length(source: int, target: int) -> int:
        return 0 if 0 < target == rt.world_size - 1 else size // (1 + (source + target) % 3)

    ranks = range(rt.world_size)
    sent, received = [length(rt.rank, rank) for rank in ranks], [length(rank, rt.rank) for rank in ranks]
    dist.all_to_all_single(parts := _blank(rt, sum(received), dtype), _own(rt, sum(sent), dtype), received, sent)
    starts = [sum(length(rank, earlier) for earlier in range(rt.rank)) for rank in ranks]
    return parts, torch.cat([_values(rt, rank, received[rank], starts[rank]) for rank in ranks])


def _ring_exchange(rt: Runtime, size: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    before, after = (rt.rank - 1) % rt.world_size, (rt.rank + 1) % rt.world_size
    send_and_receive(rt, _own(rt, size, dtype), after, received := _blank(rt, size, dtype), before)
    return received, _values(rt, before, size)


def send_and_receive(rt: Runtime, sent: torch.Tensor, target: int, received: torch.Tensor, source: int) -> None:
    transfers = [dist.P2POp(dist.isend, sent, target), dist.P2POp(dist.irecv, received, source)]
    # Where a library runs them one after the other, two ranks that both send first would wait for ever.
    for work in dist.batch_isend_irecv(transfers if rt.rank < target else transfers[::-1]):
        work.wait()


def _mesh_groups(rt: Runtime) -> Check:
    inner = next(size for size in (2, 3, 1) if rt.world_size % size == 0)
    ranks = torch.arange(rt.world_size).view(-1, inner)
    mesh = rt.backend.create_mesh(tuple(ranks.shape), ("outer", "inner"))
    problems = []
    for axis, members in (("outer", ranks[:, rt.rank % inner]), ("inner", ranks[rt.rank // inner])):
        dist.all_reduce(total := _own(rt, 33, torch.float32), group=mesh.get_group(axis))
        problems.append(difference(f"a sum over the {axis} axis", total, _of_all(rt, 33)[members].sum(dim=0)))
    return outcome_of(problems, f"sums over each axis of {len(ranks)} x {inner} ranks")
