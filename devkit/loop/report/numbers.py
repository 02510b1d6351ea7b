"""A loop's own numbers, from each rank's to the whole batch's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devkit.core.errors import Refusal
from devkit.core.shards import whole
from devkit.runtime.batch.backward import Losses, stand_in


@dataclass(frozen=True)
class RankReport:
    """What a rank sends to rank 0 for a log line."""

    numbers: dict[str, float]
    weight: float = 1.0
    loss: float = math.nan  # as this rank reported it
    checksum: int = 0
    peak_memory: int = 0
    waited: float = 0.0


def check_numbers(values: Mapping[str, Any]) -> None:
    """Refuse what is not a single number, without waiting for the device."""
    for name, value in values.items():
        size = value.numel() if isinstance(value, torch.Tensor) else getattr(value, "size", 1)
        if size != 1 or not (hasattr(value, "__float__") or isinstance(value, str)):
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise Refusal(f"{name} is a {type(value).__name__}{shape}, but only single numbers are logged. Reduce it.")


def as_numbers(values: Mapping[str, Any], losses: Sequence[Losses] = ()) -> dict[str, float]:
    """Plain numbers. One that is a term of these losses gives way to its stand-in, so that it too is logged exactly."""

    def as_number(value: Any) -> float:
        if type(value) is int:
            return value
        number = float(whole(value).detach() if isinstance(value, torch.Tensor) else value)
        replacement = float(stand_in(number, losses))
        return number if replacement == float(torch.tensor(number, dtype=torch.float32)) else replacement

    return {name: as_number(value) for name, value in values.items()}


def agree(values: Sequence[float]) -> bool:
    return all(value == values[0] or (math.isnan(value) and math.isnan(values[0])) for value in values)


def values_of(name: str, reports: Sequence[RankReport]) -> list[float]:
    return [report.numbers[name] for report in reports if name in report.numbers]


def mean_over_ranks(name: str, reports: Sequence[RankReport]) -> float:
    """The mean, weighted by each rank's part of the batch. A number that all ranks agree on keeps every digit."""
    values = values_of(name, reports)
    weights = [report.weight for report in reports if name in report.numbers]
    if agree(values) or not any(weights):
        return values[0]
    return sum(weight * value for weight, value in zip(weights, values, strict=True) if weight) / sum(weights)
