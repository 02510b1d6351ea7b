"""Holds each step's results on the device, and reads many steps with one collective and one transfer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from devkit.runtime.batch.backward import Losses, as_number, stand_in
from devkit.runtime.precision import LossScaler
from devkit.runtime.runtime import Runtime


@dataclass(frozen=True)
class Step:
    number: int
    loss: float
    grad_norm: float | None = None
    loss_scale: float | None = None  # the one that this step used, under fp16
    is_spike: bool = False

    @property
    def skipped(self) -> bool:
        """Whether the step was skipped for not being finite."""
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm or 0))

    @property
    def overflowed(self) -> bool:
        """Whether it was skipped only because the fp16 loss scale was too high, as happens while it is tuned."""
        return self.skipped and math.isfinite(self.loss) and (self.loss_scale or 0) > LossScaler.MIN_SCALE


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """One step, as this rank saw it."""

    step: int
    loss: torch.Tensor
    losses: Sequence[Losses] = ()  # of the step's backward passes
    weight: float = 1.0  # of this rank's part of the batch, against an even share
    grad_norm: torch.Tensor | None = None
    is_spike: torch.Tensor | None = None
    lr: torch.Tensor | float | None = None
    counts: Mapping[str, int] = field(default_factory=dict)  # the whole batch's tokens or samples
    checksum: int | None = None  # summed over the ranks, it identifies the batch
    waited: float = 0.0  # seconds, for the batch
    extra: Mapping[str, Any] = field(default_factory=dict)


class StepBuffer:
    def __init__(self, rt: Runtime) -> None:
        self._rt = rt
        self._reports: list[StepReport] = []
        self._others: dict[tuple[int, str], torch.Tensor] = {}  # the same on every rank, by step and field
        self._next_scale = rt.scaler.scale if rt.scaler else None  # A step ends by setting the next one's.

    def __len__(self) -> int:
        return len(self._reports)

    def add(self, report: StepReport, weight: float) -> None:
        """Hold a step, whose loss is the sum over the ranks of `weight` times the reported one."""
        self._reports.append(
            StepReport(step=report.step, loss=report.loss.detach(), losses=report.losses, weight=weight)
        )
        others = {"grad_norm": report.grad_norm, "loss_scale": self._next_scale, "is_spike": report.is_spike}
        self._others |= {(report.step, name): value.detach() for name, value in others.items() if value is not None}
        self._next_scale = self._rt.scaler.scale if self._rt.scaler else None

    def read(self) -> list[Step]:
        """Empty the buffer. All ranks call it together, and get the same steps."""
        device, reports = self._rt.device, self._reports
        self._rt.check_losses()
        weights = torch.tensor([report.weight for report in reports], dtype=torch.float32).to(device)
        losses = torch.stack([as_number(report.loss, device) for report in reports])
        exact = torch.stack([stand_in(loss, report.losses) for loss, report in zip(losses, reports, strict=True)])
        sums = torch.stack([(losses * weights).where(weights > 0, 0), exact / self._rt.world_size])
        if self._rt.world_size > 1:
            dist.all_reduce(sums)
        totals = sums[0].where(sums[1].isnan(), sums[1])
        values = torch.cat([totals, *(as_number(each, device).reshape(1) for each in self._others.values())]).tolist()
        others: dict[int, dict[str, Any]] = {report.step: {} for report in reports}
        for (step, name), value in zip(self._others, values[len(reports) :], strict=True):
            others[step][name] = bool(value) if name == "is_spike" else value
        self._reports, self._others = [], {}
        return [Step(each.step, loss, **others[each.step]) for each, loss in zip(reports, values, strict=False)]
