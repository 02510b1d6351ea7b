"""Gathers the ranks' rows, such as predictions, in the order in which one process would have had them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from devkit.core.errors import Refusal
from devkit.core.shards import whole
from devkit.runtime.batch.group import DataGroup
from devkit.runtime.batch.handed_out import Split

_OTHER_ROWS = (
    "The loss is made of gathered rows that are not one for each sample of the batch, so their order depends on the "
    "ranks. Give rt.gather_rows each view on its own, and join or flatten them afterwards."
)
_SUMMED = (
    'A loss of gathered rows is the whole batch\'s on every rank, so reduction="sum" would count it once for each. '
    "Give rt.backward their mean, times their number if need be, without that option."
)


def gather_rows(group: DataGroup, rows: Any, pad: float | None) -> Any:
    """The rows of the batch at hand, or of a whole pass up to here. Any others follow each other rank by rank."""
    if isinstance(rows, Mapping):
        return {name: gather_rows(group, each, pad) for name, each in rows.items()}
    if isinstance(rows, tuple) and all(isinstance(each, str) for each in rows):  # as torch collates texts
        return tuple(gather_rows(group, list(rows), pad))
    if isinstance(rows, tuple):
        return tuple(gather_rows(group, each, pad) for each in rows)
    if isinstance(rows, np.ndarray):
        return gather_rows(group, torch.tensor(rows), pad).cpu().numpy()
    if not (isinstance(rows, list) or (isinstance(rows, torch.Tensor) and rows.dim())):
        raise Refusal("rt.gather_rows takes a tensor, an array or a list of rows, or a dict or tuple of those.")
    splits: Sequence[Split] = group.last_pass or ([group.split] if group.split else [])
    if not group.last_pass and group.split and (so_far := group.split.of.splits) and len(rows) == _length(so_far):
        splits = so_far
    group.handed_out.note_reduction()
    if (len(splits) == 1 and splits[0].has_filler) or len(rows) == _length(splits):
        rows = _without_fillers(rows, splits)
    if isinstance(rows, list):
        parts = group.job.cpu_collectives.gather(rows)[:: group.tp]
        joined = [row for part in parts for row in part]
        return [joined[index] for index in _order([len(part) for part in parts], splits)]
    own = whole(rows).as_subclass(torch.Tensor)
    tensors = _gather_tensors(group, own.detach(), pad)
    lengths = [len(part) for part in tensors]
    fits = not group.split or (list(splits) == [group.split] and _fit(lengths, _owners(splits, group.size)))
    return _Joined.apply(own, tensors, group, fits)[_order(lengths, splits)]


class _Joined(torch.autograd.Function):
    """The ranks' rows after each other. Every rank's loss depends on this rank's, so their gradients add up."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, parts: list[torch.Tensor], group: DataGroup, fits: bool) -> torch.Tensor:
        ctx.shape, ctx.group, ctx.fits, ctx.start = own.shape, group, fits, sum(map(len, parts[: group.rank]))
        return torch.cat(parts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        if ctx.group.size > 1 and (ctx.group.adds_losses or not ctx.fits):
            raise Refusal(_SUMMED if ctx.fits else _OTHER_ROWS)
        total = ctx.group.sum_(gradient.clone(memory_format=torch.contiguous_format))
        own = total[ctx.start :][tuple(map(slice, ctx.shape))] if ctx.shape[0] else total.new_zeros(ctx.shape)
        return own, None, None, None


def _length(splits: Sequence[Split]) -> int:
    return sum(split.rows + split.has_filler for split in splits)


def _without_fillers(rows: Any, splits: Sequence[Split]) -> Any:
    is_real = [real for split in splits for real in [True] * split.rows + [False] * split.has_filler]
    kept = [index for index, real in enumerate(is_real) if real]
    return [rows[index] for index in kept] if isinstance(rows, list) else rows[kept]


def _owners(splits: Sequence[Split], ranks: int) -> np.ndarray:
    return np.array([row % ranks for split in splits for row in range(split.size)], dtype=np.int64)


def _fit(lengths: list[int], owners: np.ndarray) -> bool:
    return np.bincount(owners, minlength=len(lengths)).tolist() == lengths


def _order(lengths: list[int], splits: Sequence[Split]) -> list[int]:
    """For each place in the batches, the index of its row when the ranks' rows follow each other."""
    owners = _owners(splits, len(lengths))
    return owners.argsort(kind="stable").argsort().tolist() if _fit(lengths, owners) else list(range(sum(lengths)))


def _gather_tensors(group: DataGroup, own: torch.Tensor, pad: float | None) -> list[torch.Tensor]:
    kinds = group.job.cpu_collectives.gather((tuple(own.shape), own.dtype))[:: group.tp]
    shapes, dtypes = zip(*[kind for kind in kinds if kind[0][0]] or kinds[:1], strict=True)
    if len(set(dtypes)) > 1 or len({len(shape) if pad is not None else shape[1:] for shape in shapes}) > 1:
        raise Refusal(
            f"rt.gather_rows was given rows that differ between the ranks: {sorted(set(kinds), key=str)}. "
            "For sequences of several lengths, give pad= the value to fill them with."
        )
    largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    padded = torch.full(largest, pad or 0, dtype=dtypes[0], device=group.job.backend.device)
    if len(own):
        padded[tuple(map(slice, own.shape))] = own
    parts = [padded] if group.size == 1 else [torch.empty_like(padded) for _ in kinds]
    if group.size > 1 and padded.numel():  # As bytes: not every collective takes booleans or float64.
        as_bytes = [part.view(torch.uint8) for part in parts]
        dist.all_gather(as_bytes, padded.view(torch.uint8), group=group.process_group)
    return [part[: shape[0]] for part, (shape, _) in zip(parts, kinds, strict=True)]
