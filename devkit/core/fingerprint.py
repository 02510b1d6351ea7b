"""Numbers that tell whether weights are the same: samples, which no layout changes, and checksums of every bit."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
import xxhash

from devkit.core.shards import local, local_region, plain

_LENGTH, _SAMPLES = 4, 16
_CHUNK = 2**22  # words that are summed at a time


def sample_weight(tensor: torch.Tensor) -> list[float]:
    """Sums of values spread evenly over a whole weight. Sums, unlike a hash, forgive a processor's rounding."""
    return tensor.detach().take(_places(tensor)).double().view(_LENGTH, _SAMPLES).sum(1).tolist()


def sample_region(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's terms of those sums, for a weight that may be sharded."""
    part, region = local(plain(tensor).detach()), local_region(tensor)
    indices = torch.unravel_index(_places(tensor), tensor.shape) if tensor.dim() else ()
    is_held = torch.ones(_LENGTH * _SAMPLES, dtype=torch.bool)
    for index, span in zip(indices, region, strict=True):
        is_held &= (span.start <= index) & (index < span.stop)
    held = tuple((index[is_held] - span.start).to(part.device) for index, span in zip(indices, region, strict=True))
    values = torch.zeros(len(is_held))
    values[is_held] = part[held].float().cpu()
    return values.view(_LENGTH, _SAMPLES).sum(1)


def _places(tensor: torch.Tensor) -> torch.Tensor:
    count = _LENGTH * _SAMPLES
    return torch.arange(count) * (tensor.numel() - 1) // (count - 1)


def combine_samples(by_rank: Iterable[Mapping[str, list[float]]]) -> list[float]:
    samples = {name: sums for ranks_samples in by_rank for name, sums in ranks_samples.items()}
    return [round(math.fsum(sums[place] for sums in samples.values()), 8) for place in range(_LENGTH)]


def checksums(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """A checksum of all the bits of this rank's part of each tensor. Those on a device are summed there."""
    data = {name: local(plain(tensor).detach()) for name, tensor in tensors.items()}
    found = {name: xxhash.xxh3_64_intdigest(_bytes(each).numpy().data) for name, each in data.items() if each.is_cpu}
    if elsewhere := [name for name in data if name not in found]:
        found |= zip(elsewhere, weighted_sums([data[name] for name in elsewhere]), strict=True)
    return found


def weighted_sums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Each tensor's words times fixed odd numbers, summed modulo 2**64. A change of any one word always shows."""
    generator, count = torch.Generator().manual_seed(0), min(_CHUNK, max(tensor.nbytes for tensor in tensors))
    factors = (torch.randint(2**62, (count,), generator=generator, device="cpu") * 2 + 1).to(tensors[0].device)
    sums = []
    for tensor in tensors:
        data, total = _bytes(tensor), factors.new_zeros(())
        word = torch.int16 if tensor.itemsize == 2 else torch.int32 if tensor.itemsize > 2 else torch.uint8
        for chunk in data.view(word).split(_CHUNK):
            total = total * 3 + (chunk * factors[: len(chunk)]).sum()
        sums.append(total)
    return torch.stack(sums).tolist()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    # A dimension of one element may have any stride, which `view` refuses.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
