"""Batches of any torch dataset, cut among the ranks so that their number does not change the result."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, IterableDataset

from backends.base import Backend, Placement
from devkit.core.errors import Refusal
from devkit.core.seeds import derive_seed


class Loader:
    """Yields this rank's part of each batch, on its device. Each pass over it is the next epoch."""

    def __init__(
        self,
        dataset: Dataset,
        backend: Backend,
        placement: Placement,
        open_loops: list["Loader"],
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
        rank, ranks = self._placement.rank, self._placement.world_size
        batches = self._order().split(self._batch_size)[: len(self)]
        # A rank with no sample left still has to join the backward pass. It repeats one, at weight 0.
        parts = (batch[rank::ranks].tolist() or batch[:1].tolist() for batch in batches)
        workers_generator = torch.Generator().manual_seed(derive_seed(self._seed, "workers", self.epoch, rank))
        options = {"pin_memory": self._backend.pin_memory, "generator": workers_generator, **self._options}
        self.epoch += 1
        self._open_loops.append(self)
        try:
            for batch, part in zip(batches, DataLoader(self._dataset, batch_sampler=parts, **options), strict=True):
                self.weight = len(batch[rank::ranks]) * ranks / len(batch)
                yield tree_map_only(torch.Tensor, lambda t: t.to(self._backend.device, non_blocking=True), part)
        finally:
            self._open_loops.remove(self)

    def _order(self) -> torch.Tensor:
        if not self._shuffle:
            return torch.arange(self._size)
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "order", self.epoch))
        return torch.randperm(self._size, generator=generator)
