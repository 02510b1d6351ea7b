"""Notices a gradient norm that is far above the recent ones, on the device, so that the host need not wait."""

import math

import torch

WINDOW, LEAST_HISTORY = 128, 10
DEVIATIONS, LEAST_RATIO = 6, 2  # A spike is beyond both: steady norms have almost no deviation.


class SpikeDetector:
    """The recent gradient norms. Every rank sees the same, so all decide alike."""

    def __init__(self, device: torch.device, *, skips: bool) -> None:
        self.skips = skips
        self._recent = torch.full((WINDOW,), math.nan, device=device)  # newest last

    def observe(self, norm: torch.Tensor) -> torch.Tensor:
        """Whether this norm is a spike. One that is not finite is no spike, and is not remembered."""
        mean = self._recent.nanmean()
        deviation = (self._recent - mean).square().nanmean().sqrt()
        limit = torch.maximum(mean + DEVIATIONS * deviation, LEAST_RATIO * mean)
        finite = norm.isfinite()
        is_spike = (norm > limit) & (self._recent[-LEAST_HISTORY] > 0) & finite
        # A spike is remembered as the limit: one cannot hide the next, yet a lasting rise soon becomes the usual.
        remembered = torch.where(is_spike, limit, norm).reshape(1).float()
        self._recent = torch.where(finite, torch.cat([self._recent[1:], remembered]), self._recent)
        return is_spike

    def state_dict(self) -> dict[str, list[float]]:
        return {"recent": [norm for norm in self._recent.tolist() if not math.isnan(norm)]}

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        recent = [math.nan] * (WINDOW - len(state["recent"])) + state["recent"]
        self._recent = torch.tensor(recent, dtype=torch.float32).to(self._recent.device)
