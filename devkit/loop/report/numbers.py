"""A loop's own numbers, from each rank's to the whole batch's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
    stand_ins: dict[str, float] = field(default_factory=dict)


def check_numbers(values: Mapping[str, Any]) -> None:
    """Refuse what is not a single number, without waiting for the device."""
    for name, value in values.items():
        size = value.numel() if isinstance(value, torch.Tensor) else getattr(value, "size", 1)
        if size != 1 or not (hasattr(value, "__float__") or isinstance(value, str)):
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise Refusal(f"{name} is a {type(value).__name__}{shape}, but only single numbers are logged. Reduce it.")


def as_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    plain = {name: whole(each).detach() if isinstance(each, torch.Tensor) else each for name, each in values.items()}
    return {name: value if type(value) is int else float(value) for name, value in plain.items()}


def stand_ins(numbers: Mapping[str, float], losses: Sequence[Losses]) -> dict[str, float]:
    """For each number that is one of these losses or terms, what makes its mean the whole batch's. Otherwise NaN."""
    floats = {name: number for name, number in numbers.items() if type(number) is float}
    return {name: float(stand_in(torch.tensor(number), losses)) for name, number in floats.items()}


def agree(values: Sequence[float]) -> bool:
    return all(value == values[0] or (math.isnan(value) and math.isnan(values[0])) for value in values)


def values_of(name: str, reports: Sequence[RankReport]) -> list[float]:
    return [report.numbers[name] for report in reports if name in report.numbers]


def mean_over_ranks(name: str, reports: Sequence[RankReport]) -> float:
    """The mean, weighted by each rank's part of the batch. A number that all ranks agree on keeps every digit."""
    values = values_of(name, reports)
    weights = [report.weight for report in reports if name in report.numbers]
    exact = [report.stand_ins.get(name, math.nan) for report in reports]
    if not any(map(math.isnan, exact)) and any(weights):
        return exact[0] if agree(exact) else sum(exact) / len(exact)
    if agree(values) or not any(weights):
        return values[0]
    return sum(weight * value for weight, value in zip(weights, values, strict=True) if weight) / sum(weights)
