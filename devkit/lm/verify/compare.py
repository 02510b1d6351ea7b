"""The one comparison of two passes' results, for every parity check."""

import math
from dataclasses import dataclass

import torch

_TINY = 1e-30  # so that zero is matched by zero alone


@dataclass(frozen=True)
class Tolerance:
    """Relative limits, wide enough for a deep model's rounding: a wrong kernel is off by far more."""

    output: float
    norm: float  # of all the gradients together
    gradient: float  # of any one weight
    floor: float = 0.1  # A gradient smaller than this share of a typical one is judged as if it were that large.


TOLERANCES = {
    "fp32": Tolerance(1e-4, 1e-3, 2e-2),
    "fp16": Tolerance(5e-3, 2e-2, 0.1),
    "bf16": Tolerance(1e-2, 5e-2, 0.3),
    "fp8": Tolerance(5e-2, 0.2, 0.8),
}
# A trained model has a few huge activations, through which rounding alone moves some gradients by half their size.
# In an MoE, rounding sends some tokens to other experts.
WIDE_TOLERANCE = Tolerance(5e-2, 0.2, 0.8, floor=1.0)


@dataclass(frozen=True)
class PassResult:
    output: torch.Tensor  # the summed loss, or what a stage passes on
    gradients: dict[str, torch.Tensor]  # this rank's parts

    def is_finite(self) -> bool:
        return math.isfinite(sum(map(_norm, (self.output, *self.gradients.values()))))

    def copy(self) -> "PassResult":
        """A result whose gradients a later pass does not overwrite."""
        return PassResult(self.output, {name: gradient.clone() for name, gradient in self.gradients.items()})


def disagreement(
    found: PassResult, expected: PassResult, tolerance: Tolerance, reference: str = "the plain path"
) -> str | None:
    """How a result differs from the `reference`'s by more than rounding, if it does."""
    norms = {name: _norm(gradient) for name, gradient in expected.gradients.items()}
    total, size = math.hypot(*norms.values()), _norm(expected.output) + _TINY
    # Some gradients, such as a key's bias, are zero but for rounding.
    floor, gaps = tolerance.floor * total / math.sqrt(len(norms) or 1), []
    for name, gradient in expected.gradients.items():
        gap = _norm(found.gradients.get(name, 0) - gradient) / max(norms[name], floor, _TINY)
        gaps.append((f"the gradient of {name}", gap, tolerance.gradient))
    gaps.sort(key=lambda each: -each[1])
    what, most = ("a stage's output", tolerance.gradient) if expected.output.dim() else ("the loss", tolerance.output)
    gaps.append((what, _norm(found.output - expected.output) / size, most))
    found_total = math.hypot(*(_norm(found.gradients[name]) for name in norms if name in found.gradients))
    gaps.append(("the gradient norm", abs(found_total - total) / (total + _TINY), tolerance.norm))
    for what, gap, most in gaps:
        if not gap <= most:
            return f"{what} is off by {gap:.2g} of {reference}'s, where rounding explains {most:g}"
    return None


def _norm(tensor: torch.Tensor) -> float:
    return tensor.square().sum().sqrt().item()
