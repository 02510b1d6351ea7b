"""Batches of any torch dataset, cut among the ranks so that their number does not change the result."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from backends.base import Backend, Placement
from devkit.core.errors import Refusal
from devkit.core.private import map_tensors
from devkit.core.seeds import derive_seed, host_generators_kept, seed_host_generators


@dataclass(frozen=True)
class LocalBatch:
    """A rank's part of a batch, with what is known of the whole."""

    data: Any
    in_use: Callable[[], AbstractContextManager[None]] = nullcontext  # Inside it, the Runtime weighs by this part.
    weight: float = 1.0
    epoch: int = 0
    samples: int | None = None
    checksum: int | None = None


class DistributedLoader:
    """Yields this rank's part of each batch, on its device. Each pass over it is the next epoch."""

    def __init__(
        self,
        dataset: Dataset,
        backend: Backend,
        placement: Placement,
        open_loops: list["DistributedLoader"],
        *,
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        seed: int,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise Refusal("rt.loader cuts batches by index. Give it a dataset with __len__ and __getitem__.")
        if batch_size < placement.world_size:
            ranks = placement.world_size
            raise Refusal(f"batch_size={batch_size} is shared by {ranks} ranks, so some get none. Use {ranks} or more.")
        self.epoch = 0  # set it to continue a run
        # The current part's size against an even share. Times a mean loss, it makes uneven parts add up rightly.
        self.weight = 1.0
        self._dataset, self._size, self._options = dataset, len(dataset), options
        self._backend, self._placement, self._open_loops = backend, placement, open_loops
        self._batch_size, self._shuffle, self._drop_last, self._seed = batch_size, shuffle, drop_last, seed

    def __len__(self) -> int:
        return self._size // self._batch_size if self._drop_last else math.ceil(self._size / self._batch_size)

    def __iter__(self) -> Iterator[Any]:
        epoch, self.epoch = self.epoch, self.epoch + 1
        batches = self._batches(epoch)
        for batch, data in zip(batches, self._read(self._dataset, map(self._own_part, batches), epoch), strict=True):
            with self._weighted(self._weight_in(batch)):
                yield self._to_device(data)

    def describe(self) -> dict[str, Any]:
        """All that decides which samples a batch has."""
        names = ("size", "batch_size", "shuffle", "drop_last", "seed")
        return {name: getattr(self, f"_{name}") for name in names}

    def parts_from(self, position: int) -> Iterator[LocalBatch]:
        """Epoch after epoch, leaving out the first `position` batches without reading them.

        What a sample draws at random depends on the seed, the epoch and its index alone: not on the ranks, on the
        workers, or on where the reading began.
        """
        first_epoch, done = divmod(position, len(self))
        for epoch in itertools.count(first_epoch):
            batches, done = self._batches(epoch)[done:], 0
            dataset = _Seeded(self._dataset, derive_seed(self._seed, "samples", epoch))
            with host_generators_kept():
                reading = iter(self._read(dataset, map(self._own_part, batches), epoch))
            for batch in batches:
                with host_generators_kept():
                    data = self._to_device(next(reading))
                checksum = zlib.crc32(batch.numpy().tobytes())
                yield LocalBatch(
                    data,
                    partial(self._weighted, self._weight_in(batch)),
                    self._weight_in(batch),
                    epoch,
                    len(batch),
                    checksum,
                )

    def _batches(self, epoch: int) -> Sequence[torch.Tensor]:
        order = torch.arange(self._size)
        if self._shuffle:
            order = torch.randperm(
                self._size, generator=torch.Generator().manual_seed(derive_seed(self._seed, "order", epoch))
            )
        return order.split(self._batch_size)[: len(self)]

    def _own_part(self, batch: torch.Tensor) -> list[int]:
        """A rank with no sample left still has to join the backward pass. It repeats one, at weight 0."""
        return batch[self._placement.rank :: self._placement.world_size].tolist() or batch[:1].tolist()

    def _weight_in(self, batch: torch.Tensor) -> float:
        rank, ranks = self._placement.rank, self._placement.world_size
        return len(batch[rank::ranks]) * ranks / len(batch)

    def _read(self, dataset: Any, parts: Iterable[list[int]], epoch: int) -> DataLoader:
        seed = derive_seed(self._seed, "workers", epoch, self._placement.rank)
        options: dict[str, Any] = {
            "pin_memory": self._backend.pin_memory,
            "generator": torch.Generator().manual_seed(seed),
        }
        return DataLoader(dataset, batch_sampler=parts, **options | self._options)

    def _to_device(self, data: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self._backend.device, non_blocking=True), data)

    @contextmanager
    def _weighted(self, weight: float) -> Iterator[None]:
        self.weight = weight
        self._open_loops.append(self)
        try:
            yield
        finally:
            self._open_loops.remove(self)


class _Seeded(Dataset):
    def __init__(self, dataset: Any, seed: int) -> None:
        self._dataset, self._seed = dataset, seed

    def __getattr__(self, name: str) -> Any:
        """A `worker_init_fn` may look for the dataset's own attributes."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __getitem__(self, index: int) -> Any:
        seed_host_generators(derive_seed(self._seed, index))
        return self._dataset[index]
