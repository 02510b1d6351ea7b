"""The results of the doctor's checks, and the comparison that they share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch


@dataclass(frozen=True)
class Check:
    """The result of one check. A probe returns its own rank's, and `check_conformance` combines and names those."""

    name: str = field(default="", kw_only=True)
    detail: str
    status: Literal["passed", "warning", "skipped", "failed"] = "passed"
    per_rank: list[float] = field(default_factory=list)  # of a measurement, in the unit that `detail` names


# A check that finds a wrong value returns a failed outcome after its last collective, so that no rank is left waiting.
Probe = Callable[[], Check]


def outcome_of(problems: list[str | None], passed: str) -> Check:
    """A failure that names the first problem, or if there is none a pass with this detail."""
    found = [problem for problem in problems if problem]
    more = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
    return Check(found[0] + more, "failed") if found else Check(passed)


def difference(what: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float = 0.0) -> str | None:
    """A description of the values that are off by more than `tolerance` times the largest expected one."""
    got, expected = got.detach().cpu().double().flatten(), expected.double().flatten()
    if got.shape != expected.shape:
        return f"{what}: got {len(got)} values, expected {len(expected)}"
    largest = expected.abs().max() if len(expected) else 0.0
    wrong = (~((got - expected).abs() <= tolerance * largest)).nonzero().flatten()
    if not len(wrong):
        return None
    return f"{what}: {len(wrong)} of {len(got)} values are wrong, such as {got[wrong[0]]:g} for {expected[wrong[0]]:g}"
