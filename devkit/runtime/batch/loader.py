"""Batches of any torch dataset, cut among the ranks so that their number does not change the result."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from devkit.core.errors import Refusal
from devkit.core.private import map_leaves
from devkit.core.seeds import derive_seed, host_generators_kept
from devkit.runtime.batch import same_data
from devkit.runtime.batch.empty import accepting_empty_parts, mark_empty
from devkit.runtime.batch.group import DataGroup
from devkit.runtime.batch.handed_out import Habit, Pass, Split
from devkit.runtime.batch.reading import Collator, IndexedReader, Probe, Read, StreamReader, in_batches, seeded

T = TypeVar("T")
_PROBES, _PROBES_IN_MEMORY = 8, 256  # how many samples the ranks compare


@dataclass(frozen=True)
class LocalBatch:
    """A rank's part of a batch, with what is known of the whole."""

    in_use: Callable[[], AbstractContextManager[Any]]  # Gives its data. Inside it, the Runtime weighs by this part.
    weight: float = 1.0
    epoch: int = 0
    samples: int | None = None
    checksum: int | None = None
    habit: Habit | None = None

    @classmethod
    def of(cls, data: object, epoch: int = 0) -> "LocalBatch":
        """One that no loader has cut."""
        return cls(partial(nullcontext, data), epoch=epoch)


class DistributedLoader:
    """Yields this rank's part of each batch, on its device. Each pass over it is the next epoch."""

    def __init__(
        self,
        dataset: Any,
        group: DataGroup,
        batch_size: int | None,
        *,
        seed: int,
        shuffle: bool | None = None,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> None:
        self.epoch = 0  # set it to continue a run
        # The current part's size against an even share. Times a mean loss, it makes uneven parts add up rightly.
        self.weight = 1.0
        self.habit = Habit()
        self._dataset, self._group, self._seed, self._options = dataset, group, seed, options
        self._is_stream = isinstance(dataset, IterableDataset)
        self._sampler = sampler if batch_sampler is None else batch_sampler
        self._samples_batches = batch_sampler is not None
        self._has_own_order = self._is_stream or self._sampler is not None
        self._size = len(dataset) if isinstance(dataset, Sized) else None
        self._batch_size, self._drop_last, self._collate = batch_size or 0, drop_last, collate_fn or default_collate
        self._shuffle = not self._has_own_order if shuffle is None else shuffle
        self._check(has_both_samplers=sampler is not None and batch_sampler is not None)
        self._order_is_checked = not self._has_own_order or group.job.placement.world_size == 1
        if group.job.placement.world_size > 1:
            self._agree_on_dataset()

    def __len__(self) -> int:
        source: Any = self._dataset if self._sampler is None else self._sampler
        if self._samples_batches:
            return len(source)
        return len(source) // self._batch_size if self._drop_last else math.ceil(len(source) / self._batch_size)

    def __iter__(self) -> Iterator[Any]:
        epoch, self.epoch = self.epoch, self.epoch + 1
        this_pass, is_whole = Pass(self.habit), False
        try:
            for read in self._read_epoch(epoch):
                trains = torch.is_grad_enabled() and (not this_pass.splits or this_pass.has_trained)
                if trains:
                    self._group.begin_training()
                with self._use(read, this_pass, trains=trains) as data:
                    assert self._group.split
                    this_pass.splits.append(self._group.split)
                    this_pass.watch(data)
                    yield data
            is_whole = True
        finally:
            self._group.handed_out.end_pass(this_pass, is_whole)

    def describe(self) -> dict[str, Any]:
        """All that decides which samples a batch has."""
        names = ("size", "batch_size", "shuffle", "drop_last", "seed")
        sampler = {} if self._sampler is None else {"sampler": type(self._sampler).__name__}
        return {name: getattr(self, f"_{name}") for name in names} | sampler

    def parts_from(self, position: int) -> Iterator[LocalBatch]:
        """Epoch after epoch, leaving out the first `position` batches. Only a stream's have to be read for that."""
        # An order of the program's own may depend on the epochs before, and so may their lengths.
        first_epoch, skip = (0, position) if self._has_own_order else divmod(position, len(self))
        for each in self._orderers():
            if isinstance(generator := getattr(each, "generator", None), torch.Generator):
                generator.manual_seed(generator.initial_seed())
        endless = Pass(self.habit)
        for epoch in itertools.count(first_epoch):
            read = None
            for read in self._read_epoch(epoch, skip):
                if not read.size:
                    skip -= 1
                    continue
                checksum = None if self._is_stream else read.checksum
                use = partial(self._use, read, endless, trains=True)
                yield LocalBatch(use, self._share(read)[1], epoch, read.size, checksum, self.habit)
            if read is None:
                return

    def _check(self, has_both_samplers: bool) -> None:
        size, ranks = self._batch_size, self._group.size
        if not self._is_stream and (self._size is None and self._sampler is None):
            raise Refusal("rt.loader needs a dataset with __len__ and __getitem__, or a torch IterableDataset.")
        if self._is_stream + self._shuffle + has_both_samplers + (self._sampler is not None) > 1:
            raise Refusal("One thing sets the order: shuffle=True, a sampler, a batch_sampler or an IterableDataset.")
        if self._samples_batches and (size or self._drop_last):
            raise Refusal("A batch_sampler makes the batches itself. Drop batch_size and drop_last.")
        if not self._samples_batches and not (isinstance(size, Integral) and size >= ranks):
            raise Refusal(f"batch_size={size} is shared by {ranks} ranks, so some get none. Use {ranks} or more.")

    def _agree_on_dataset(self) -> None:
        hosts = self._group.job.cpu_collectives
        same_data.agree_on_subsets(hosts, self._dataset, self._group.size)

        def read(indices: list[int]) -> list[list[int]]:
            # In a worker if there are any: a dataset may open its files at the first reading, and not survive a fork.
            with host_generators_kept():
                return list(self._torch_loader(Probe(self._dataset), 0, indices, most_workers=1))

        if not self._is_stream and self._size is not None:
            most = _PROBES_IN_MEMORY if type(self._dataset) in (TensorDataset, torch.Tensor, list) else _PROBES
            same_data.check_samples(hosts, self._size, most, read)

    def _orderers(self) -> list[object]:
        """What sets the order. torch's BatchSampler has another sampler inside."""
        return [self._dataset] if self._is_stream else [self._sampler, getattr(self._sampler, "sampler", None)]

    def _read_epoch(self, epoch: int, skip: int = 0) -> Generator[Read, None, None]:
        """Leaves no trace on the generators. All ranks compare the first batch that is read in an order of its own."""
        reads = self._reads(epoch, skip)
        while True:
            read = None
            try:
                with host_generators_kept():
                    read = next(reads, None)
            finally:  # The others must not wait here for a rank that cannot read.
                if not self._order_is_checked and (read is None or read.size):
                    checksums = set(self._group.job.cpu_collectives.gather(read and read.checksum)) - {None}
                    self._order_is_checked = bool(checksums)
                    if len(checksums) > 1:
                        raise same_data.refuse_difference("The first batch differs")
            if read is None:
                return
            yield read

    def _reads(self, epoch: int, skip: int) -> Iterator[Read]:
        for each in self._orderers():
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        collator = Collator(self._collate, self._group.rank, self._group.size)
        seed = derive_seed(self._seed, "samples", epoch)
        if self._is_stream:
            batching: dict[str, Any] = {"size": self._batch_size, "drop_last": self._drop_last, "skip": skip}
            stream = StreamReader(self._dataset, collator, seed, **batching)
            yield from self._torch_loader(stream, epoch, None, most_workers=1)  # More would change the order.
            return
        batches = enumerate(self._batches(epoch))
        yield from (Read() for _ in itertools.islice(batches, skip))
        if first := list(itertools.islice(batches, 1)):
            reader = IndexedReader(self._dataset, collator, seed, may_repeat=self._has_own_order)
            yield from self._torch_loader(reader, epoch, itertools.chain(first, batches))

    def _batches(self, epoch: int) -> Iterator[list[Any]]:
        """The indices of each batch."""
        seed = derive_seed(self._seed, "order", epoch)
        if self._sampler is None:
            size, generator = len(self._dataset), torch.Generator().manual_seed(seed)
            order = torch.randperm(size, generator=generator) if self._shuffle else torch.arange(size)
            return (batch.tolist() for batch in order.split(self._batch_size)[: len(self)])
        if self._samples_batches:
            return filter(None, map(list, seeded(self._sampler, seed)))
        return seeded(in_batches(self._sampler, self._batch_size, self._drop_last), seed)

    def _torch_loader(
        self, reader: Dataset[T], epoch: int, jobs: Iterable[Any] | None, most_workers: float = math.inf
    ) -> DataLoader[T]:
        seed = derive_seed(self._seed, "workers", epoch)
        defaults = {"pin_memory": self._group.job.backend.pin_memory, "generator": torch.Generator().manual_seed(seed)}
        options: dict[str, Any] = defaults | self._options
        options["num_workers"] = min(options.get("num_workers", 0), most_workers)
        return DataLoader(reader, batch_size=None, sampler=jobs, collate_fn=_as_it_is, **options)

    def _share(self, read: Read) -> tuple[int, float]:
        """This rank's rows, and their weight."""
        rows = len(range(self._group.rank, read.size, self._group.size))
        return rows, rows * self._group.size / read.size

    @contextmanager
    def _use(self, read: Read, of: Pass, *, trains: bool) -> Iterator[Any]:
        group, (rows, self.weight) = self._group, self._share(read)
        # A filler row takes any code through the same steps as the other ranks, but a total would include it.
        is_filled = read.size < group.size and (read.empty is None or (trains and not self.habit.sums))
        is_empty = not rows and not is_filled
        split = Split(read.size, rows, self.weight, is_filled, read.checksum, of)
        with group.handed_out.working_on(split), accepting_empty_parts(group.models) if is_empty else nullcontext():
            yield self._to_device(read.empty if is_empty else read.data, is_empty)

    def _to_device(self, data: T, is_empty: bool = False) -> T:
        def move(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor):
                leaf = leaf.to(self._group.job.backend.device, non_blocking=True)
                return mark_empty(leaf) if is_empty else leaf
            if isinstance(leaf, Mapping) and hasattr(leaf, "update"):  # such as a tokenizer's BatchEncoding
                leaf.update(map_leaves(move, dict(leaf)))
            return leaf

        return map_leaves(move, data)


def _as_it_is(read: T) -> T:
    return read
