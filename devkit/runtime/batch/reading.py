"""Reads and collates one rank's rows of a batch, in the main process or in a worker.

All that is drawn at random here follows from a seed for the epoch: not from the ranks, the workers, or where the
reading began.
"""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate

from devkit.core.errors import Refusal
from devkit.core.seeds import derive_seed, digest_host_generators, seed_host_generators
from devkit.runtime.batch.same_data import digest_leaves

T = TypeVar("T")


class Read(NamedTuple):
    """What is read for one batch. One that is skipped has no size."""

    size: int = 0
    data: Any = None  # this rank's rows, or if it has none, the batch's first as a filler
    empty: Any = None  # if any rank has no rows, the same structure with none, where it can be made
    checksum: int | None = None  # what tells this batch from others


@dataclass(frozen=True)
class Collator:
    collate: Callable[[list[Any]], Any]
    rank: int
    ranks: int

    def __call__(self, fetch: Callable[[int], Any], size: int, checksum: int | None) -> Read:
        """`fetch` gives a fresh copy of a row, and seeds the generators by it."""
        rows = range(self.rank, size, self.ranks)
        samples = [fetch(row) for row in rows or [0]]
        may_draw = 0 < len(rows) < size and self.collate is not default_collate
        before = digest_host_generators() if may_draw else None
        data, empty = self.collate(samples), None
        if may_draw and digest_host_generators() != before:
            # What it draws for one row depends on the others, so it has to see them all.
            whole = self.collate([fetch(row) for row in range(size)])
            try:
                data = _take_rows(whole, size, data, len(rows), slice(self.rank, None, self.ranks))
            except _NoRows as error:
                raise Refusal(
                    f"collate_fn draws random numbers, so each rank takes its rows out of the whole batch, but {error} "
                    "has no row for each sample. Draw them in the dataset's __getitem__ instead."
                ) from None
        if size < self.ranks:
            with suppress(_NoRows):
                empty = _take_rows(self.collate([fetch(0), fetch(0)]), 2, data, 1, slice(0))
        return Read(size, data, empty, checksum)


class _NoRows(Exception):
    pass


def _take_rows(whole: Any, size: int, part: Any, part_size: int, rows: slice) -> Any:
    """Some rows of a collated batch. A batch of another size, `part`, shows along which dimensions they lie."""
    if isinstance(whole, torch.Tensor | np.ndarray):
        for dim, sizes in enumerate(zip(whole.shape, part.shape, strict=False)):
            if sizes == (size, part_size):
                taken = whole[(slice(None),) * dim + (rows,)]
                return taken.contiguous() if isinstance(taken, torch.Tensor) else taken
        if whole.shape != part.shape:
            raise _NoRows(f"its tensor of shape {tuple(whole.shape)}")
    elif isinstance(whole, Mapping):
        mapping = copy.copy(whole) if isinstance(whole, MutableMapping) else {}
        mapping.update({key: _take_rows(value, size, part[key], part_size, rows) for key, value in whole.items()})
        return mapping
    elif isinstance(whole, list | tuple) and (len(whole), len(part)) == (size, part_size):
        return whole[rows]
    elif isinstance(whole, list | tuple) and len(whole) == len(part):
        fields = [_take_rows(each, size, other, part_size, rows) for each, other in zip(whole, part, strict=True)]
        return type(whole)(*fields) if hasattr(whole, "_fields") else type(whole)(fields)
    elif not isinstance(whole, int | float | str | np.generic | None):
        raise _NoRows(f"its {type(whole).__name__}")
    return whole


def seeded(items: Iterable[T], seed: int) -> Iterator[T]:
    """The items, each made with the generators seeded by its position."""
    seed_host_generators(seed)
    for position, item in enumerate(items):
        yield item
        seed_host_generators(derive_seed(seed, position))


def in_batches(items: Iterable[T], size: int, drop_last: bool) -> Iterator[list[T]]:
    remaining = iter(items)
    while len(batch := list(itertools.islice(remaining, size))) >= (size if drop_last else 1):
        yield batch


class _Wrapper:
    """A `worker_init_fn` may get and set the dataset's own attributes."""

    def __init__(self, dataset: Any, **own: object) -> None:
        vars(self).update(_dataset=dataset, **{f"_{name}": value for name, value in own.items()})

    def __getattr__(self, name: str) -> Any:
        if name == "_dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._dataset, name, value)


class IndexedReader(_Wrapper, Dataset[Read]):
    """Reads a batch from its number and its indices."""

    def __init__(self, dataset: Dataset[Any], collator: Collator, seed: int, *, may_repeat: bool) -> None:
        super().__init__(dataset, collator=collator, reading_seed=seed, may_repeat=may_repeat)

    def __getitem__(self, batch: tuple[int, Sequence[Any]]) -> Read:
        number, indices = batch

        def fetch(row: int) -> Any:
            key = (number, row) if self._may_repeat else (indices[row],)  # A repeated sample is augmented anew.
            seed_host_generators(derive_seed(self._reading_seed, *key))
            return self._dataset[indices[row]]

        content = repr(indices).encode() if self._may_repeat else np.array(indices, np.int64).tobytes()
        return self._collator(fetch, len(indices), zlib.crc32(content))


class StreamReader(_Wrapper, IterableDataset[Read]):
    """Reads all of a stream, and collates this rank's rows of each batch but the first `skip`."""

    def __init__(
        self, dataset: Iterable[Any], collator: Collator, seed: int, *, size: int, drop_last: bool, skip: int
    ) -> None:
        super().__init__(dataset, collator=collator, reading_seed=seed, batching=(size, drop_last), skipping=skip)

    def __iter__(self) -> Iterator[Read]:
        for number, samples in enumerate(seeded(in_batches(self._dataset, *self._batching), self._reading_seed)):
            yield self._collated(number, samples) if number >= self._skipping else Read()

    def _collated(self, number: int, samples: list[Any]) -> Read:
        def fetch(row: int) -> Any:
            if self._collator.collate is default_collate:  # It neither draws nor changes its samples.
                return samples[row]
            seed_host_generators(derive_seed(self._reading_seed, number, row))
            return copy.deepcopy(samples[row])

        checksum = zlib.crc32(repr(digest_leaves(samples)).encode()) if number == self._skipping else None
        return self._collator(fetch, len(samples), checksum)


class Probe(_Wrapper, Dataset[list[int]]):
    """The digests of a sample's leaves, and none for a sample that cannot be read."""

    def __getitem__(self, index: int) -> list[int]:
        seed_host_generators(index)
        with suppress(Exception):  # The batch that holds it will report that.
            return digest_leaves(self._dataset[index])
        return []
