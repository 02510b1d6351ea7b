"""Tokens cut into the rows that a batch is made of."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from devkit.data.formats.conversation import IGNORE
from devkit.data.sampling.sampler import shuffled

ENDLESS = 1 << 40  # the length of rows that are streamed
_REQUESTS = 16  # that are under way at once, for rows in a bucket


class Tokens(Protocol):
    """Token ids that can be sliced, such as an array or a file."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


class Rows(ABC):
    """Sequences of `seq_len` inputs, each with the next token as its target."""

    seq_len: int
    is_packed = False  # whether a row holds conversations that must not see each other

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def coverage(self) -> tuple[int, int]:
        """The targets in all rows, and how many there would be if nothing were cut off."""

    @abstractmethod
    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, both int64 of shape [len(indices), seq_len], already shifted and padded on the right."""

    @abstractmethod
    def count_targets(self, indices: np.ndarray) -> int:
        """The targets in these rows that count towards the loss. Reads no tokens."""

    def mark_documents(self, indices: np.ndarray, positions: np.ndarray) -> None:  # noqa: B027
        """Rows whose documents are not told apart by the end-of-text token write each input's position in its own."""

    def order(self, seed: int | str, start: int, count: int) -> np.ndarray:
        """A chunk of the endless order in which the rows are trained on."""
        return shuffled(seed, len(self), start, count)

    @property
    def sample(self) -> "Rows":
        """These rows, or if they are streamed, the first that this job has read."""
        return self

    def bookmarks(self) -> dict[str, Any]:
        """For each streamed source, where a resume begins to read to get to the rows of the latest `order`."""
        return {}


class _Spans(Rows):
    """Each row is a span of one sequence of tokens."""

    def __init__(self, tokens: Tokens, seq_len: int, starts: np.ndarray | None) -> None:
        """`starts` are those of the documents, where the end-of-text token does not tell them apart."""
        self.tokens, self.seq_len, self.starts = tokens, seq_len, starts

    @abstractmethod
    def _spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each row starts in the tokens, and how many targets it has."""

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.empty((len(indices), self.seq_len), np.int64)
        targets = np.full_like(inputs, IGNORE)
        starts, counts = self._spans(self._checked(indices))
        for row, tokens in enumerate(self._read(map(slice, starts.tolist(), (starts + counts + 1).tolist()))):
            count = len(tokens) - 1
            inputs[row, :count] = tokens[:-1]
            inputs[row, count:] = tokens[-1]  # any valid id: a causal model cannot see what follows its last target
            targets[row, :count] = tokens[1:]
        return inputs, targets

    def count_targets(self, indices: np.ndarray) -> int:
        return int(self._spans(self._checked(indices))[1].sum())

    def mark_documents(self, indices: np.ndarray, positions: np.ndarray) -> None:
        if self.starts is not None:
            firsts = self._spans(np.asarray(indices))[0][:, None]
            places = firsts + np.arange(self.seq_len)
            positions[:] = places - np.maximum(firsts, self.starts[np.searchsorted(self.starts, places, "right") - 1])

    def _read(self, spans: Iterable[slice]) -> Iterable[np.ndarray]:
        if not getattr(self.tokens, "is_remote", False):
            return map(self.tokens.__getitem__, spans)
        with ThreadPoolExecutor(_REQUESTS, "devkit-ranges") as pool:
            return pool.map(self.tokens.__getitem__, spans)

    def _checked(self, indices: np.ndarray) -> np.ndarray:
        indices = np.asarray(indices, np.int64)
        if indices.size and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"rows {indices.min()} to {indices.max()} were asked for, out of {len(self)}")
        return indices


class Windows(_Spans):
    """One token stream. Window i is tokens i*seq_len to (i+1)*seq_len, both included, counted from `start`."""

    def __init__(
        self, tokens: Tokens, seq_len: int, start: int = 0, stop: int | None = None, starts: np.ndarray | None = None
    ) -> None:
        super().__init__(tokens, seq_len, starts)
        self.start = start
        self.stop = len(tokens) if stop is None else stop

    def __len__(self) -> int:
        return max(0, self.stop - self.start - 1) // self.seq_len

    def coverage(self) -> tuple[int, int]:
        return len(self) * self.seq_len, self.stop - self.start - 1

    def _spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.start + indices * self.seq_len, np.full(len(indices), self.seq_len)


class AllWindows(Windows):
    """The windows, and then a shorter one for the tokens that are left."""

    def __len__(self) -> int:
        return max(0, math.ceil((self.stop - self.start - 1) / self.seq_len))

    def _spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = self.start + indices * self.seq_len
        return starts, np.minimum(self.stop - 1 - starts, self.seq_len)


class Documents(_Spans):
    """One document a row, with its end-of-text token. Document i is tokens `bounds[i]` up to `bounds[i + 1]`."""

    def __init__(self, tokens: Tokens, seq_len: int, bounds: np.ndarray, starts: np.ndarray | None = None) -> None:
        super().__init__(tokens, seq_len, starts)
        self.bounds = bounds

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def coverage(self) -> tuple[int, int]:
        block = 1 << 20
        lengths = (np.diff(self.bounds[start : start + block + 1]) for start in range(0, len(self), block))
        targets = sum(int(np.minimum(length - 1, self.seq_len).sum()) for length in lengths)
        return targets, int(self.bounds[-1] - self.bounds[0]) - len(self)

    def _spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = self.bounds[indices]
        return starts, np.minimum(self.bounds[indices + 1] - starts - 1, self.seq_len)
