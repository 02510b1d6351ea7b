"""Whether two runs are the same training run."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from devkit.checkpoint.folder import read_run
from devkit.errors import Refusal
from devkit.report.metrics import FILE_NAME, Line, read_metrics, series

# How far rounding alone takes the loss, relative to it: at the first step, and at most, once training has amplified it.
_LOSS_TOLERANCES = {"fp32": (1e-5, 3e-2), "fp16": (1e-3, 3e-2), "bf16": (3e-3, 3e-2), "fp8": (2e-2, 6e-2)}
_DOUBLING_STEPS = 5
_NORM_FACTOR = 20  # The gradient norm is that much more sensitive.
_FINGERPRINT_TOLERANCE = 1e-4
_UNREMARKABLE = ("settings.out", "settings.resume", "data.summary", "model.fingerprint", "branched_from", "saved_step")


@dataclass(frozen=True)
class Recording:
    folder: Path
    run: dict[str, Any]
    lines: dict[int, Line]  # by step

    @classmethod
    def read(cls, path: Path) -> "Recording":
        folder = path.parent if path.name in (FILE_NAME, "run.json") else path
        return cls(folder, read_run(folder), {line["step"]: line for line in read_metrics(folder)})

    @property
    def number_format(self) -> str:
        return "fp8" if self.run["fp8"] else self.run["backend"]["precision"]

    @property
    def tokens_per_s(self) -> float:
        rates = series(list(self.lines.values()), "tokens_per_s")[1]
        return statistics.median(rates[1:] or rates)  # The first line pays for warming up.


@dataclass(frozen=True)
class Gap:
    step: int
    field: str
    first: float
    second: float
    tolerance: float

    @property
    def size(self) -> float:
        """Relative. A step that neither run could take is no gap."""
        if math.isnan(self.first) or math.isnan(self.second):
            return 0.0 if math.isnan(self.first) == math.isnan(self.second) else math.inf
        return abs(self.first - self.second) / (max(abs(self.first), abs(self.second)) or 1)


class Comparison:
    def __init__(self, first: Recording, second: Recording, tolerance: float | None = None) -> None:
        """`tolerance` replaces the loss's own."""
        self.first, self.second, self._tolerance = first, second, tolerance
        self.steps = sorted(first.lines.keys() & second.lines.keys())
        if not self.steps:
            raise Refusal(f"{first.folder} and {second.folder} have logged no step in common. Train them further.")
        self.number_format = max(first.number_format, second.number_format, key=_LOSS_TOLERANCES.__getitem__)

    def differences(self) -> dict[str, tuple[Any, Any]]:
        first, second = _flatten(self.first.run), _flatten(self.second.run)
        names = [name for name in first | second if name not in _UNREMARKABLE]
        return {name: (first.get(name), second.get(name)) for name in names if first.get(name) != second.get(name)}

    def same_first_weights(self) -> bool:
        first, second = (each.run["model"] for each in (self.first, self.second))
        pairs = zip(first["fingerprint"], second["fingerprint"], strict=True)
        return first["parameters"] == second["parameters"] and all(
            abs(a - b) < _FINGERPRINT_TOLERANCE for a, b in pairs
        )

    def first_other_batch(self) -> int | None:
        def batch(recording: Recording, step: int) -> tuple[int, int]:
            return recording.lines[step]["batch_checksum"], recording.lines[step]["tokens"]

        return next((step for step in self.steps if batch(self.first, step) != batch(self.second, step)), None)

    def gaps(self) -> list[Gap]:
        found = []
        for step in self.steps:
            lines, tolerance = (self.first.lines[step], self.second.lines[step]), self.tolerance(step)
            for field, factor in (("loss", 1), ("val_loss", 1), ("grad_norm", _NORM_FACTOR)):
                if all(field in line for line in lines):
                    first, second = (math.nan if line[field] is None else line[field] for line in lines)
                    found.append(Gap(step, field, first, second, tolerance * factor))
        return found

    def first_parting(self) -> Gap | None:
        return next((gap for gap in self.gaps() if gap.size > gap.tolerance), None)

    def tolerance(self, step: int) -> float:
        at_first, most = _LOSS_TOLERANCES[self.number_format]
        return self._tolerance or min(at_first * 2 ** min((step - 1) / _DOUBLING_STEPS, 30), most)


def _flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in table.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
