"""Rows of whole conversations, in which only the answers are targets."""

from collections.abc import Iterator

import numpy as np

from devkit.data.formats.conversation import IGNORE, edges_of
from devkit.data.sampling.packing import pack, spread
from devkit.data.sampling.rows import Rows, Tokens


class Answers:
    """Which tokens of a stream are trained on: those from `edges[0]` up to `edges[1]`, from `edges[2]`, and so on."""

    def __init__(self, edges: np.ndarray) -> None:
        self.edges = edges
        # An empty answer at the start gives every position one that begins at or before it.
        self._starts, self._sizes = np.append(0, edges[::2]), np.append(0, edges[1::2] - edges[::2])
        self._through = np.cumsum(self._sizes)

    def count_before(self, positions: np.ndarray) -> np.ndarray:
        index = np.searchsorted(self._starts, positions, "right") - 1
        return self._through[index] - np.maximum(0, self._starts[index] + self._sizes[index] - positions)

    def position_of(self, counts: np.ndarray) -> np.ndarray:
        """For each count n, the position of the stream's n-th trained token."""
        index = np.searchsorted(self._through, counts, "left")
        return self._starts[index] + self._sizes[index] - 1 - (self._through[index] - counts)

    def mask(self, start: int, stop: int) -> np.ndarray:
        return np.searchsorted(self.edges, np.arange(start, stop), "right") % 2 == 1


class Conversations(Rows):
    """Rows of whole conversations. Conversation i is tokens `bounds[i]` up to `bounds[i + 1]`.

    It is cut at `seq_len` inputs, and ends with its last target, because no loss depends on what follows that. One
    that has no target is in no row. Packed rows are at least `least_rows`, if there are that many conversations.
    """

    def __init__(
        self, tokens: Tokens, seq_len: int, bounds: np.ndarray, answers: Answers, packed: bool, least_rows: int = 1
    ) -> None:
        self.tokens, self.seq_len, self.bounds, self.answers, self.is_packed = tokens, seq_len, bounds, answers, packed
        starts, stops = bounds[:-1], bounds[1:]
        before = answers.count_before(starts + 1)  # Nothing predicts a conversation's first token.
        through = answers.count_before(np.minimum(stops, starts + seq_len + 1))
        targets, available = through - before, answers.count_before(stops) - before
        self.cut = int(((targets < available) & (targets > 0)).sum())
        self.unanswered = int((targets == 0).sum())
        self.lost_to_cut = int(((targets == 0) & (available > 0)).sum())  # those of them that do have an answer
        self._available = int(available.sum())
        kept = np.flatnonzero(targets)
        lengths = answers.position_of(through[kept]) - starts[kept]
        row_of = arrange(lengths, seq_len, least_rows) if packed and len(kept) else np.arange(len(kept))
        self._place(starts[kept], lengths, targets[kept], row_of)

    def _place(self, starts: np.ndarray, lengths: np.ndarray, targets: np.ndarray, row_of: np.ndarray) -> None:
        """Put the conversations that begin at `starts`, with so many inputs and targets, in these rows."""
        order = np.argsort(row_of, kind="stable")
        self._starts, self._lengths = starts[order], lengths[order]
        self._firsts = np.append(0, np.cumsum(np.bincount(row_of)))  # each row's place in those two
        self._targets = np.diff(np.append(0, np.cumsum(targets[order]))[self._firsts])

    def __len__(self) -> int:
        return len(self._targets)

    def coverage(self) -> tuple[int, int]:
        return int(self._targets.sum()), self._available

    @property
    def padding(self) -> float:
        """The share of the positions that hold no conversation."""
        return 1 - int(self._lengths.sum()) / (len(self) * self.seq_len)

    def count_targets(self, indices: np.ndarray) -> int:
        return int(self._targets[indices].sum())

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.empty((len(indices), self.seq_len), np.int64)
        targets = np.full_like(inputs, IGNORE)
        for row, at, start, length in self._pieces(indices):
            tokens = self.tokens[start : start + length + 1].astype(np.int64)
            inputs[row, at : at + length] = tokens[:-1]
            inputs[row, at + length :] = tokens[-1]  # any valid id
            is_trained = self.answers.mask(start + 1, start + length + 1)
            targets[row, at : at + length] = np.where(is_trained, tokens[1:], IGNORE)
        return inputs, targets

    def mark_documents(self, indices: np.ndarray, positions: np.ndarray) -> None:
        for row, at, _, length in self._pieces(indices):
            positions[row, at : at + length] = np.arange(length)
            positions[row, at + length :] = np.arange(self.seq_len - at - length)  # The padding is one more.

    def answer_spans(self, indices: np.ndarray) -> Iterator[tuple[int, int]]:
        """Where in the tokens each run of these rows' targets starts and stops."""
        for _, _, start, length in self._pieces(indices):
            is_trained = self.answers.mask(start + 1, start + length + 1)
            edges = [start + 1 + edge for edge in edges_of(is_trained)]
            yield from zip(edges[::2], edges[1::2], strict=True)

    def _pieces(self, indices: np.ndarray) -> Iterator[tuple[int, int, int, int]]:
        """For each conversation: its row among these, where it begins there and in the tokens, and its inputs."""
        for row, index in enumerate(np.asarray(indices).tolist()):
            own, at = slice(self._firsts[index], self._firsts[index + 1]), 0
            for start, length in zip(self._starts[own].tolist(), self._lengths[own].tolist(), strict=True):
                yield row, at, start, length
                at += length


def arrange(lengths: np.ndarray, seq_len: int, least_rows: int) -> np.ndarray:
    """The row of each conversation. With fewer than `least_rows`, a batch would hold some rows twice."""
    row_of = pack(lengths, seq_len)
    if row_of.max() + 1 >= least_rows:
        return row_of
    spread_out = spread(lengths, seq_len, least_rows)
    return row_of if spread_out is None else spread_out
