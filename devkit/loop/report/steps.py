"""Holds each step's results on the device, and reads many steps with one collective and one transfer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from devkit.runtime.batch.backward import Losses, stand_in
from devkit.runtime.precision import LossScaler
from devkit.runtime.runtime import Runtime


@dataclass(frozen=True)
class Step:
    number: int
    loss: float
    grad_norm: float | None
    loss_scale: float | None  # the one that this step used, under fp16
    is_spike: bool

    @property
    def skipped(self) -> bool:
        """Whether the step was skipped for not being finite."""
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm or 0))

    @property
    def overflowed(self) -> bool:
        """Whether it was skipped only because the fp16 loss scale was too high, as happens while it is tuned."""
        return self.skipped and math.isfinite(self.loss) and (self.loss_scale or 0) > LossScaler.MIN_SCALE


class StepBuffer:
    def __init__(self, rt: Runtime) -> None:
        self._rt = rt
        self._numbers: list[int] = []
        self._losses: list[tuple[torch.Tensor, Sequence[Losses]]] = []
        self._weights: list[float] = []
        self._others: dict[tuple[int, str], torch.Tensor] = {}  # the same on every rank, by step and field
        self._next_scale = rt.scaler.scale if rt.scaler else None  # A step ends by setting the next one's.

    def __len__(self) -> int:
        return len(self._numbers)

    def add(
        self,
        step: int,
        loss: torch.Tensor,
        weight: float,
        grad_norm: torch.Tensor | None,
        is_spike: torch.Tensor | None,
        passes: Sequence[Losses] = (),
    ) -> None:
        """Hold a step, whose loss is the sum over the ranks of `weight` times `loss`."""
        self._numbers.append(step)
        self._losses.append((loss.detach(), passes))
        self._weights.append(weight)
        others = {"grad_norm": grad_norm, "loss_scale": self._next_scale, "is_spike": is_spike}
        self._others |= {(step, name): value.detach() for name, value in others.items() if value is not None}
        self._next_scale = self._rt.scaler.scale if self._rt.scaler else None

    def read(self) -> list[Step]:
        """Empty the buffer. All ranks call it together, and get the same steps."""
        device = self._rt.device
        weights = torch.tensor(self._weights, dtype=torch.float32).to(device)
        losses = [(_scalar(loss, device), passes) for loss, passes in self._losses]
        readings = torch.stack([torch.stack([loss, stand_in(loss, passes)]) for loss, passes in losses], 1)
        sums = (readings * weights).where(weights > 0, 0)
        if self._rt.world_size > 1:
            dist.all_reduce(sums)
        totals = sums[0].where(sums[1].isnan(), sums[1])
        values = torch.cat([totals, *(_scalar(each, device).reshape(1) for each in self._others.values())]).tolist()
        others = dict(zip(self._others, values[len(self) :], strict=True))
        steps = [
            Step(
                number,
                loss,
                others.get((number, "grad_norm")),
                others.get((number, "loss_scale")),
                bool(others.get((number, "is_spike"))),
            )
            for number, loss in zip(self._numbers, values, strict=False)
        ]
        self._numbers, self._losses, self._weights, self._others = [], [], [], {}
        return steps


def _scalar(value: torch.Tensor, device: torch.device) -> torch.Tensor:
    return value.reshape(()).to(device, torch.float32)
