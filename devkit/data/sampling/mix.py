"""Several sources in set shares. Which one a row comes from is worked out from its position, and nothing is stored."""

import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from devkit.core.errors import Refusal
from devkit.data.sampling.rows import Rows

_BLOCK, _LONGEST_PERIOD = 4096, 1 << 17  # rows
_SMALLEST_SHARE = Fraction(1, 100_000)


class Concatenated(Rows):
    """The rows of several `sources`, numbered one after the other."""

    def _number(self, sources: Sequence[Rows], first: int = 0) -> None:
        self.sources, self._starts = sources, np.cumsum([first, *map(len, sources)])

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs, targets = (np.empty((len(indices), self.seq_len), np.int64) for _ in range(2))
        for rows, places, own in self._by_source(indices):
            inputs[places], targets[places] = rows.read(own)
        return inputs, targets

    def count_targets(self, indices: np.ndarray) -> int:
        return sum(rows.count_targets(own) for rows, _, own in self._by_source(indices))

    def mark_documents(self, indices: np.ndarray, positions: np.ndarray) -> None:
        for rows, places, own in self._by_source(indices):
            marked = positions[places]
            rows.mark_documents(own, marked)
            positions[places] = marked

    def _by_source(self, indices: np.ndarray) -> Iterator[tuple[Rows, np.ndarray, np.ndarray]]:
        indices = np.asarray(indices, np.int64)
        sources = np.searchsorted(self._starts, indices, "right") - 1
        for source in np.unique(sources).tolist():
            places = sources == source
            yield self.sources[source], places, indices[places] - self._starts[source]


class DataMix(Concatenated):
    """`weights` are the sources' shares of the trained tokens."""

    def __init__(self, sources: Sequence[Rows], weights: Sequence[float]) -> None:
        self._number(sources)
        self.seq_len = sources[0].seq_len
        self.is_packed = any(rows.is_packed for rows in sources)
        # As decimals, so that 0.1 and 0.9 repeat after ten rows. A source of short rows needs more of them.
        rates = [
            Fraction(str(weight)) * len(rows) / max(1, rows.coverage()[0])
            for rows, weight in zip(sources, weights, strict=True)
        ]
        total = sum(rates)
        self.row_shares = tuple(rate / total for rate in rates)
        if min(self.row_shares) < _SMALLEST_SHARE:
            raise Refusal(f"--mix gives a source less than {float(_SMALLEST_SHARE):.3%} of the rows. Raise or drop it.")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def coverage(self) -> tuple[int, int]:
        targets, available = zip(*(rows.coverage() for rows in self.sources), strict=True)
        return sum(targets), sum(available)

    def order(self, seed: int | str, start: int, count: int) -> np.ndarray:
        sources, ordinals = interleave(self.row_shares, start, count)
        indices = np.empty(count, np.int64)
        for source in np.unique(sources).tolist():
            own = ordinals[sources == source]  # They are consecutive.
            order = self.sources[source].order(seed_of_source(seed, source), int(own[0]), len(own))
            indices[sources == source] = self._starts[source] + order
        return indices

    def bookmarks(self) -> dict[str, Any]:
        return {key: value for rows in self.sources for key, value in rows.bookmarks().items()}


def seed_of_source(seed: int | str, source: int) -> int | str:
    """The first source keeps the run's seed, so that a data mix of one is that source alone."""
    return f"{seed}/{source}" if source else seed


def mean_targets(rows: Rows) -> float:
    """The targets in the average row that training draws. A data mix draws by its shares, not by its sources' sizes."""
    if isinstance(rows, DataMix):
        pairs = zip(rows.sources, rows.row_shares, strict=True)
        return float(sum(share * source.coverage()[0] / len(source) for source, share in pairs))
    return rows.coverage()[0] / len(rows)


def interleave(shares: tuple[Fraction, ...], start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For `count` positions from `start`: the source of each, and how many rows that source has given before it."""
    length = _block_length(shares)
    first, offset = divmod(start, length)
    blocks = [_block(shares, length, block) for block in range(first, (start + count - 1) // length + 1)]
    sources, ordinals = (blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1))[:, offset : offset + count]
    return sources, ordinals


@lru_cache(maxsize=4)
def _block_length(shares: tuple[Fraction, ...]) -> int:
    """Whole periods if they are short, for then no source is ahead or behind at a block's end."""
    period = math.lcm(*(share.denominator for share in shares))
    if period <= _LONGEST_PERIOD:
        return period * math.ceil(_BLOCK / period)
    return max(_BLOCK, math.ceil(2 / min(shares)))  # Rounding cannot make a count fall from one block to the next.


def _counts(shares: tuple[Fraction, ...], position: int) -> list[int]:
    """The rows that each source has given at a block's end: its share, rounded up where that is nearest."""
    counts = [math.floor(share * position) for share in shares]
    nearest = sorted(range(len(shares)), key=lambda source: counts[source] - shares[source] * position)
    for source in nearest[: position - sum(counts)]:
        counts[source] += 1
    return counts


@lru_cache(maxsize=4)
def _block(shares: tuple[Fraction, ...], length: int, block: int) -> np.ndarray:
    """Tijdeman's rule for the chairman assignment problem: of the rows that may come now, the one due first.

    Begun where all are level, it keeps every source less than one row from its share.
    """
    start = block * length
    slack = max(2, 2 * len(shares) - 2)  # A row may come when 1 / slack of it is owed, and is due when that is left.
    rows = []
    spans = zip(shares, _counts(shares, start), _counts(shares, start + length), strict=True)
    for source, (share, before, after) in enumerate(spans):
        period, pace = share.denominator, slack * share.numerator
        for ordinal in range(before, after):
            earliest = -(-(slack * ordinal + 1) * period // pace)
            rows.append((earliest, (slack * (ordinal + 1) - 1) * period // pace, source, ordinal))
    rows.sort(reverse=True)
    ready: list[tuple[int, ...]] = []
    order = []
    for position in range(start + 1, start + length + 1):
        while rows and (rows[-1][0] <= position or not ready):
            heapq.heappush(ready, rows.pop()[1:])
        order.append(heapq.heappop(ready)[1:])
    return np.array(order, np.int64).T
