"""Holds each step's results on the device, and reads many steps with one collective and one transfer."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from devkit.runtime.precision import LossScaler

if TYPE_CHECKING:
    from devkit.runtime.runtime import Runtime

_BYTE_SHIFTS = (0, 8, 16, 24)


@dataclass(frozen=True)
class Step:
    number: int
    loss: float
    grad_norm: float
    loss_scale: float | None  # the one that this step used, under fp16

    @property
    def skipped(self) -> bool:
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm))

    @property
    def overflowed(self) -> bool:
        """Skipped only because the fp16 loss scale was too high, which is how the right scale is found."""
        return self.skipped and math.isfinite(self.loss) and (self.loss_scale or 0) > LossScaler.MIN_SCALE


@dataclass(frozen=True)
class Reading:
    """The same on every rank."""

    steps: list[Step]
    checksum: int  # of the last step's global batch
    peak_memory: float  # bytes, on the rank with the most
    waited: float  # seconds spent waiting for these steps' batches, on the rank with the most


class StepBuffer:
    def __init__(self, rt: "Runtime") -> None:
        self._rt = rt
        self._numbers: list[int] = []
        self._losses: list[torch.Tensor] = []
        self._norms: list[torch.Tensor] = []
        self._scales = [rt.scaler.scale] if rt.scaler else []  # one ahead: a step ends by setting the next one's
        self._checksum = 0
        self._waited = 0.0

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, batch: Any, loss: torch.Tensor, grad_norm: torch.Tensor) -> None:
        self._numbers.append(batch.step)
        self._losses.append(loss.detach())
        self._norms.append(grad_norm.detach())
        if self._rt.scaler:
            self._scales.append(self._rt.scaler.scale)
        self._checksum = batch.checksum
        self._waited += batch.waited

    def read(self) -> Reading:
        """Empty the buffer. All ranks call it together."""
        rt, count = self._rt, len(self)
        own = torch.tensor(self._host_values(), dtype=torch.float32).to(rt.device)
        totals = rt.sum(torch.cat([torch.stack(self._losses).float().flatten(), own]))
        values = torch.cat([totals, torch.stack(self._norms + self._scales).float()]).tolist()
        sizes = (count, len(_BYTE_SHIFTS), rt.world_size, rt.world_size, count, len(self._scales))
        remaining = iter(values)
        losses, pieces, peaks, waits, norms, scales = ([next(remaining) for _ in range(size)] for size in sizes)
        steps = [Step(n, losses[i], norms[i], scales[i] if scales else None) for i, n in enumerate(self._numbers)]
        checksum = sum(int(piece) << shift for piece, shift in zip(pieces, _BYTE_SHIFTS, strict=True)) % 2**32
        self._numbers, self._losses, self._norms, self._scales, self._waited = [], [], [], self._scales[-1:], 0.0
        return Reading(steps, checksum, max(peaks), max(waits))

    def _host_values(self) -> list[float]:
        """Laid out so that one fp32 sum carries them all: an integer as bytes, a maximum as a slot for each rank."""
        rt = self._rt
        peaks, waits = [0.0] * rt.world_size, [0.0] * rt.world_size
        peaks[rt.rank], waits[rt.rank] = rt.backend.peak_memory(), self._waited
        return [*((self._checksum >> shift) & 0xFF for shift in _BYTE_SHIFTS), *peaks, *waits]
