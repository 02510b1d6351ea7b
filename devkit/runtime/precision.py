"""Compute formats, and the loss scaling that fp16 needs."""

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class LossScaler:
    """Keeps small fp16 gradients from rounding to zero.

    torch's GradScaler needs float64, which some GPUs lack, and judges each rank's overflow on its own.
    """

    INITIAL_SCALE = 2.0**16
    MIN_SCALE = 1.0  # An overflow at this scale is not the scaling's doing.
    GROWTH_INTERVAL = 2000

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), self.INITIAL_SCALE, device=device)
        self._clean_steps = torch.zeros((), device=device)

    def update(self, finite: torch.Tensor) -> None:
        """Halve the scale after an overflow, and double it after many steps without one."""
        clean_steps = (self._clean_steps + 1) * finite
        grow = clean_steps >= self.GROWTH_INTERVAL
        # A new tensor each time, so that a report can keep the scale that each step used.
        self.scale = torch.where(finite, self.scale * (1 + grow), (self.scale / 2).clamp(min=self.MIN_SCALE))
        self._clean_steps = clean_steps * ~grow

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale.item(), "clean_steps": self._clean_steps.item()}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.scale = torch.full_like(self.scale, state["scale"])
        self._clean_steps = torch.full_like(self._clean_steps, state["clean_steps"])
