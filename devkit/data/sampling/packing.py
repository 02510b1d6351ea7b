"""Packs whole conversations into rows. The result depends on their lengths alone.

It works on how many there are of each length, so that millions of conversations take about as long as thousands.
"""

import bisect
import heapq
from collections import Counter

import numpy as np


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each item. Lengths are from 1 to `capacity`, and the rows are numbered from 0."""
    stock = _Stock(lengths)
    by_length = np.argsort(lengths, kind="stable")
    next_of = (np.cumsum(stock.counts) - stock.counts).tolist()  # for each length, a place in `by_length`
    row_of, rows = np.empty(len(lengths), np.int64), 0
    while stock.lengths:
        pattern = _fill_row(stock, capacity)
        # As many rows as can be are filled in the same way.
        more = min(int(stock.counts[length]) // uses for length, uses in pattern.items())
        numbers = np.arange(rows, rows + more + 1)
        for length, uses in pattern.items():
            stock.take(length, more * uses)
            start, next_of[length] = next_of[length], next_of[length] + uses * len(numbers)
            # In turns, so that neighbours in the data, which are often alike, land in different rows.
            row_of[by_length[start : next_of[length]].reshape(uses, -1)] = numbers
        rows += len(numbers)
    return row_of


class _Stock:
    def __init__(self, lengths: np.ndarray) -> None:
        self.counts = np.bincount(lengths)
        self.lengths: list[int] = np.flatnonzero(self.counts).tolist()  # of which some are left, in order

    def take(self, length: int, count: int) -> None:
        self.counts[length] -= count
        if count and not self.counts[length]:
            del self.lengths[bisect.bisect_left(self.lengths, length)]

    def longest_within(self, room: int) -> int | None:
        index = bisect.bisect_right(self.lengths, room)
        return self.lengths[index - 1] if index else None

    def one_of_a_pair(self, room: int) -> int | None:
        """The longer of two lengths that together fill the room exactly."""
        low, high = (room + 1) // 2, min(room - self.lengths[0], self.lengths[-1])
        if low > high:
            return None
        pairs = np.minimum(self.counts[low : high + 1], self.counts[room - high : room - low + 1][::-1])
        if 2 * low == room:
            pairs[0] //= 2
        best = int(pairs.argmax())  # the most plentiful, which spares the lengths that are scarce
        return low + best if pairs[best] else None


def _fill_row(stock: _Stock, room: int) -> Counter[int]:
    """The longest item that is left, and others that fill the row as exactly as they can."""
    pattern: Counter[int] = Counter()
    length = stock.longest_within(room)
    while length is not None:
        count = max(1, min(int(stock.counts[length]), (room - 2 * stock.lengths[-1]) // length))
        stock.take(length, count)
        pattern[length] += count
        room -= length * count
        length = stock.longest_within(room)
        if length is not None and length < room:
            length = stock.one_of_a_pair(room) or stock.longest_within(room - 2 * stock.lengths[0]) or length
    return pattern


def spread(lengths: np.ndarray, capacity: int, rows: int) -> np.ndarray | None:
    """The row of each item, among so many rows that are about equally full. None if they do not fit that way."""
    fills, row_of = [(0, row) for row in range(min(rows, len(lengths)))], np.empty(len(lengths), np.int64)
    for item in np.argsort(-lengths, kind="stable").tolist():
        fill, row_of[item] = fills[0]
        if fill + lengths[item] > capacity:
            return None
        heapq.heapreplace(fills, (fill + int(lengths[item]), int(row_of[item])))
    return row_of
