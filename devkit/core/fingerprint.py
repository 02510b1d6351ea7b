"""A few numbers that tell whether two runs began from the same weights, whatever their layouts."""

import math
from collections.abc import Iterable, Mapping

import torch

from devkit.core.shards import local, local_region, plain

_LENGTH, _SAMPLES = 4, 16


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
