"""A few numbers that tell whether two runs began from the same weights, whatever their layouts."""

import math
from collections.abc import Iterable, Mapping

import torch

_LENGTH, _SAMPLES = 4, 16


def sample_weight(tensor: torch.Tensor) -> list[float]:
    """Sums of values spread evenly over a whole weight. Sums, unlike a hash, forgive a processor's rounding."""
    count = _LENGTH * _SAMPLES
    places = torch.arange(count) * (tensor.numel() - 1) // (count - 1)
    return tensor.detach().take(places).double().view(_LENGTH, _SAMPLES).sum(1).tolist()


def combine_samples(by_rank: Iterable[Mapping[str, list[float]]]) -> list[float]:
    samples = {name: sums for ranks_samples in by_rank for name, sums in ranks_samples.items()}
    return [round(math.fsum(sums[place] for sums in samples.values()), 8) for place in range(_LENGTH)]
