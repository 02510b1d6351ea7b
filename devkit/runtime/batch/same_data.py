"""Makes sure that all ranks cut their batches from the same dataset."""

import gc
import zlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from devkit.core.errors import Refusal
from devkit.launchers.cpu_collectives import CpuCollectives


def refuse_difference(what: str) -> Refusal:
    return Refusal(
        f"{what} between the ranks, but rt.loader cuts one dataset among them. Give every rank the same: do not shard "
        "it yourself, sort lists of files, and draw random data before rt.prepare or from a generator with one seed."
    )


def digest_leaves(sample: object) -> list[int]:
    """A checksum for each tensor, array, image, number and text in a sample."""
    if isinstance(sample, Mapping):
        sample = [sample[key] for key in sorted(sample, key=str)]
    if isinstance(sample, list | tuple):
        return [digest for each in sample for digest in digest_leaves(each)]
    if isinstance(sample, torch.Tensor):
        return [zlib.crc32(sample.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy().data)]
    if hasattr(sample, "__array_interface__") and not (array := np.asarray(sample)).dtype.hasobject:
        return [zlib.crc32(array.tobytes())]
    return [zlib.crc32(ascii(sample).encode())] if isinstance(sample, int | float | str | bytes) else []


def agree_on_subsets(hosts: CpuCollectives, dataset: object, ranks: int) -> None:
    """Give the results of `random_split` in a dataset the indices that rank 0 drew, as one process would have."""
    subsets = list(_find_subsets(dataset, set()))
    if not hosts.is_same([len(subset.indices) for subset in subsets]):
        raise refuse_difference("The dataset's size differs")
    for subset in subsets:
        if hosts.is_same(digest_leaves(np.asarray(subset.indices))):
            continue
        first = hosts.broadcast(subset.indices)
        # Shards that the program cut itself cover the dataset. Taking rank 0's would drop the others' data.
        covers_all = len(first) * ranks > len(subset.dataset) - ranks  # type: ignore[arg-type]
        overlaps = first is not subset.indices and not set(first).isdisjoint(subset.indices)
        is_no_split, any_overlaps = hosts.start_maximum([int(type(subset.indices) is not list), int(overlaps)])()
        if is_no_split or (covers_all and not any_overlaps):
            raise refuse_difference("A Subset's indices differ")
        # The split's other parts may be read without rt.loader, and must not hold what is now trained on.
        others = sorted(_other_parts(subset), key=len)
        if hosts.is_same(list(map(len, others))):
            for other, indices in zip(others, hosts.broadcast([each.indices for each in others]), strict=True):
                other.indices = indices
        subset.indices = first


def _other_parts(subset: Subset[object]) -> list[Subset[object]]:
    """The live Subsets of the same dataset that share no index with this one."""
    own = set(subset.indices)
    alike = (each for each in gc.get_objects() if type(each) is Subset and vars(each).get("dataset") is subset.dataset)
    return [each for each in alike if type(each.indices) is list and own.isdisjoint(each.indices)]


def _find_subsets(dataset: object, seen: set[int]) -> Iterator[Subset[object]]:
    seen.add(id(dataset))
    if isinstance(dataset, Subset):
        yield dataset
    for value in getattr(dataset, "__dict__", {}).values():
        holds_datasets = isinstance(value, list | tuple) and value and isinstance(value[0], Dataset)
        for inner in value if holds_datasets else [value]:
            if isinstance(inner, Dataset) and id(inner) not in seen:
                yield from _find_subsets(inner, seen)


def check_samples(hosts: CpuCollectives, size: int, most: int, read: Callable[[list[int]], list[list[int]]]) -> None:
    """Refuse datasets that differ in their size, or in one of `most` samples, whose digests `read` gives."""
    if not hosts.is_same(size):
        raise refuse_difference("The dataset's size differs")
    indices = sorted({place * (size - 1) // (most - 1) for place in range(most if size else 0)})
    own = read(indices)
    if hosts.is_same(own):
        return
    # What differs between two readings on one rank was drawn from a generator of the dataset's own.
    for index, *readings in zip(indices, *hosts.gather(own), *hosts.gather(read(indices)), strict=True):
        ranks = len(readings) // 2
        if all(readings) and all(len(readings[rank]) == len(readings[ranks + rank]) for rank in range(ranks)):
            leaves = zip(*readings, strict=False)
            if any(leaf[:ranks] == leaf[ranks:] and len(set(leaf)) > 1 for leaf in leaves):
                raise refuse_difference(f"Sample {index} of the dataset differs")
