"""Muon's orthogonalisation. It needs whole matrices, so a team of ranks shares them out, each to one owner."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

from devkit.core.shards import expert_parallel_size, local_region

# A quintic whose slope at 0 is as steep as can be. Five rounds bring the singular values to between 0.7 and 1.2.
_A, _B, _C, _ROUNDS = 3.4445, -4.7750, 2.0315, 5
_ROUND_VALUES = 2**25  # what a rank orthogonalises between two exchanges, which bounds the buffers

Region = tuple[slice, ...]
Parts = Sequence[torch.Tensor] | Mapping[int, torch.Tensor]  # this rank's, by their matrices' numbers


def newton_schulz(matrices: torch.Tensor) -> torch.Tensor:
    """For each of a batch of matrices, one with the same singular vectors and singular values near 1."""
    is_tall = matrices.size(1) > matrices.size(2)
    wide = matrices.mT if is_tall else matrices
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True, dtype=torch.float32).clamp(min=1e-20)
    wide = wide.to(matrices.dtype)
    for _ in range(_ROUNDS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), wide, beta=_A)
    return wide.mT if is_tall else wide


def _team_part(weight: torch.Tensor) -> tuple[torch.Size, Region]:
    """The shape that a team holds between its ranks, and this rank's place in it. Other teams have other experts."""
    (first, *others), rows = local_region(weight), len(weight) // (expert_parallel_size(weight) or 1)
    start = first.start % rows if rows < len(weight) else first.start
    return torch.Size([rows, *weight.shape[1:]]), (slice(start, start + first.stop - first.start), *others)


@dataclass
class _Round:
    """The matrices that each rank owns in one round, their values, and whose parts it sends to each owner."""

    owned: list[list[int]]
    values: list[int]
    sent: dict[tuple[int, int], list[int]] = field(default_factory=lambda: defaultdict(list))  # by sender and owner


class Team:
    """Ranks that hold the same weights between them, whether as shards, as copies or as both."""

    def __init__(
        self,
        weights: Sequence[nn.Parameter],
        group: dist.ProcessGroup | None,
        dtype: torch.dtype,
        stacks: Mapping[nn.Parameter, int],
    ) -> None:
        """Every rank of `group` gives the same weights in the same order. `dtype` is that of the arithmetic."""
        self._group, self._dtype = group, dtype
        self._shapes = [_team_part(weight)[0] for weight in weights]
        self._matrix_shapes = [
            (len(weight) // stacks.get(weight, 1), weight.size(1)) if weight.dim() == 2 else weight.shape[-2:]
            for weight in weights
        ]
        self._device = weights[0].device
        self._rank, self._size = (dist.get_rank(group), dist.get_world_size(group)) if group else (0, 1)
        self._regions = self._exchange_regions(weights)  # by rank and matrix
        self._rounds = self._share_out()

    def orthogonalise(self, parts: Sequence[torch.Tensor]) -> None:
        """Orthogonalise this rank's part of each matrix in place, to the root mean square of an AdamW update."""
        for each in self._rounds:
            wholes = self._gather(each, parts)
            by_shape = defaultdict(list)
            for index in wholes:
                by_shape[self._shapes[index], self._matrix_shapes[index]].append(index)
            for (shape, matrix), indices in by_shape.items():
                batch = torch.stack([wholes[index] for index in indices]).view(-1, *matrix)  # Experts come stacked.
                results = newton_schulz(batch) * (0.2 * math.sqrt(max(matrix)))
                wholes |= zip(indices, results.reshape(-1, *shape), strict=True)
            self._scatter(each, wholes, parts)

    def exchanges_rightly(self) -> bool:
        """Whether known values survive the first round's two exchanges, at their real sizes. Some drivers' do not."""
        if self._group is None:
            return True
        first, own = self._rounds[0], self._regions[self._rank]
        indices = [index for owned in first.owned for index in owned]
        sent = {index: self._pattern(index, own[index]) for index in indices}
        wholes, returned = self._gather(first, sent), {index: torch.zeros_like(part) for index, part in sent.items()}
        self._scatter(first, wholes, returned)
        # What was gathered wrongly comes back wrong to some rank, and all ranks' answers are put together.
        return all(torch.equal(returned[index], sent[index]) for index in indices)

    def _pattern(self, index: int, region: Region) -> torch.Tensor:
        """This part of a matrix of small whole numbers, which bf16 holds exactly."""
        pattern = torch.tensor(index % 61, dtype=self._dtype, device=self._device)
        for span, period in zip(region, (59, 53, 47), strict=False):
            pattern = pattern.unsqueeze(-1) + (torch.arange(span.start, span.stop) % period).to(pattern)
        return pattern

    def _exchange_regions(self, weights: Sequence[torch.Tensor]) -> list[list[Region]]:
        own = [_team_part(weight)[1] for weight in weights]
        if self._group is None:
            return [own] * self._size
        ends = torch.tensor([end for region in own for span in region for end in (span.start, span.stop)])
        by_rank = [torch.empty_like(ends, device=self._device) for _ in range(self._size)]
        dist.all_gather(by_rank, ends.to(self._device), self._group)
        readers = [iter(each.tolist()) for each in by_rank]
        return [[tuple(slice(next(ends), next(ends)) for _ in region) for region in own] for ends in readers]

    def _share_out(self) -> list[_Round]:
        """The rounds. The costliest matrices come first, each to the rank that has the least work."""
        costs = [shape.numel() * min(shape[-2:]) for shape in self._shapes]
        rounds: list[_Round] = []
        loads = [0] * self._size
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            owner = loads.index(min(loads))
            loads[owner] += costs[index]
            if not rounds or rounds[-1].values[owner] >= _ROUND_VALUES:
                rounds.append(_Round([[] for _ in loads], [0] * self._size))
            rounds[-1].owned[owner].append(index)
            rounds[-1].values[owner] += self._shapes[index].numel()
            senders: dict[str, int] = {}  # One for each different part. What the owner holds itself does not travel.
            for rank in (owner, *range(self._size)):
                senders.setdefault(str(self._regions[rank][index]), rank)
            for sender in senders.values():
                if sender != owner:
                    rounds[-1].sent[sender, owner].append(index)
        return rounds

    def _gather(self, each: _Round, parts: Parts) -> dict[int, torch.Tensor]:
        me, wholes = self._rank, {}
        for index in each.owned[me]:
            wholes[index] = parts[index].new_empty(self._shapes[index], dtype=self._dtype)
            wholes[index][self._regions[me][index]] = parts[index]
        if each.sent:
            ranks = range(self._size)
            self._all_to_all(
                [[parts[index] for index in each.sent.get((me, owner), ())] for owner in ranks],
                [[wholes[i][self._regions[rank][i]] for i in each.sent.get((rank, me), ())] for rank in ranks],
            )
        return wholes

    def _scatter(self, each: _Round, wholes: dict[int, torch.Tensor], parts: Parts) -> None:
        ranks = range(self._size)
        self._all_to_all(
            [[wholes[index][self._regions[rank][index]] for index in wholes] for rank in ranks],
            [[parts[index] for index in each.owned[owner]] for owner in ranks],
        )

    def _all_to_all(self, sources: list[list[torch.Tensor]], targets: list[list[torch.Tensor]]) -> None:
        """Send each rank its `sources`, and fill its `targets` with what it sends."""
        flat_sources, flat_targets = ([tensor for row in table for tensor in row] for table in (sources, targets))
        if self._group is not None:
            sent_sizes, sizes = ([sum(t.numel() for t in row) for row in table] for table in (sources, targets))
            sent, received = (
                torch.empty(sum(counts), dtype=self._dtype, device=self._device) for counts in (sent_sizes, sizes)
            )
            for place, source in zip(_cut_like(sent, flat_sources), flat_sources, strict=True):
                place.copy_(source)
            dist.all_to_all_single(received, sent, sizes, sent_sizes, self._group)
            flat_sources = _cut_like(received, flat_targets)
        for target, source in zip(flat_targets, flat_sources, strict=True):
            target.copy_(source)


def _cut_like(flat: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if not tensors:
        return []
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
