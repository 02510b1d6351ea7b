"""Whether two runs are the same training run."""

import json
import math
import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from devkit.config.policy import as_stored, policies
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.nested import flatten
from devkit.core.urls import shown
from devkit.loop.checkpoint.folder import read_run
from devkit.loop.report.metrics import FILE_NAME, Line, read_metrics, typical_speed

# How far rounding alone moves the first step's loss, relative to it.
_ROUNDING = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 3e-3, "fp8": 2e-2}
# Training amplifies rounding: quickly around a spike in the loss, but never from nothing, and only so far.
_DOUBLING_STEPS, _LARGEST_GAP = 5, 8e-2
_LARGEST_JUMP, _JUMP_STEPS = 1000, 10
_MEAN_OF, _LARGEST_MEAN_GAP = 10, 2.5e-2  # In the mean of that many lines it mostly cancels, and a real drift does not.
_FACTORS = {"loss": 1, "val_loss": 1, "grad_norm": 20}  # The gradient norm is that much more sensitive.
_FINGERPRINT_TOLERANCE = 1e-4
MODEL_CONFIG = "model.config."
_UNREMARKABLE = (
    "data.summary",
    "data.marks.trained",
    "data.marks.held_out",
    "model.fingerprint",
    "model.revision",
    "model.weights_digest",
    "branched_from",
    "saved_step",
    "format_version",
)


@dataclass(frozen=True)
class Recording:
    folder: Path
    run: dict[str, Any]
    lines: dict[int, Line]  # by step

    @classmethod
    def read(cls, path: Path) -> "Recording":
        folder = path.parent if path.name in (FILE_NAME, "run.json") else path
        run = read_run(folder)
        if "model" in run["settings"]:  # What an earlier release lacked has a default that behaves as it did.
            run["settings"] = as_stored(Settings()) | run["settings"]
        return cls(folder, run, {line["step"]: line for line in read_metrics(folder)})

    @property
    def number_format(self) -> str:
        return "fp8" if self.run["fp8"] else self.run["backend"]["precision"]

    @property
    def validation_identity(self) -> str:
        """The same for runs whose validation losses can be compared."""
        settings, data = self.run["settings"], self.run["data"]
        content = [data.get("vocabulary"), self.validation.get("fingerprint")]
        return json.dumps([*content, *(settings.get(name) for name in settings_with("validation"))])

    @property
    def validation(self) -> dict[str, Any]:
        """The validation data's `fingerprint`, and `since_step`, after which it has been in use. Empty before 0.3."""
        return self.run["data"].get("validation") or {}

    @property
    def first_step(self) -> int:
        """A branch logs its first step, and holds no line from before it."""
        return min(self.lines) if self.run["branched_from"] else 1

    def shared_steps(self, other: "Recording") -> int:
        """How far its weights are the other run's, bit for bit, because it branched from that run or with it."""
        origin = self.run["branched_from"]
        is_trunk = origin and Path(origin).parent.parent in (other.folder.resolve(), Path(shown(other.folder)))
        if is_trunk or (origin and origin == other.run["branched_from"]):
            return min(self.lines) - 1
        return 0

    @property
    def speed(self) -> float:
        return typical_speed(list(self.lines.values()))


@dataclass(frozen=True)
class Gap:
    step: int
    field: str
    first: float
    second: float
    tolerance: float

    @property
    def size(self) -> float:
        """The logarithm of their ratio: for a small gap, the relative one. A step that both skipped is no gap."""
        if math.isnan(self.first) or math.isnan(self.second):
            return 0.0 if math.isnan(self.first) == math.isnan(self.second) else math.inf
        if self.first * self.second <= 0:  # A loss of your own may be 0, or below it.
            return 0.0 if self.first == self.second else math.inf
        return abs(math.log(self.first / self.second))


class Comparison:
    def __init__(self, first: Recording, second: Recording, tolerance: float | None = None) -> None:
        """`tolerance` replaces the loss's own."""
        self.first, self.second, self._tolerance = first, second, tolerance
        self.steps = sorted(first.lines.keys() & second.lines.keys())
        if not self.steps:
            raise Refusal(f"{first.folder} and {second.folder} have logged no step in common. Train them further.")
        self.number_format = max(first.number_format, second.number_format, key=_ROUNDING.__getitem__)
        fingerprints = {run.validation.get("fingerprint") for run in (first, second)} - {None}
        self.validates_alike = not self.changed_settings("validation") and len(fingerprints) < 2
        self._validated_alike_after = max(run.validation.get("since_step", 0) for run in (first, second))
        self._first_own_step = 1 + max(first.shared_steps(second), second.shared_steps(first))

    @cached_property
    def differences(self) -> dict[str, tuple[Any, Any]]:
        first, second = flatten(self.first.run), flatten(self.second.run)
        # A field of the config on one side only comes from another release of transformers.
        one_sided = {name for name in first.keys() ^ second.keys() if name.startswith(MODEL_CONFIG)}
        unlisted = {*_UNREMARKABLE, *one_sided, *(f"settings.{name}" for name in settings_with("unlisted"))}
        names = [name for name in first | second if name not in unlisted]
        return {name: (first.get(name), second.get(name)) for name in names if first.get(name) != second.get(name)}

    def same_first_weights(self) -> bool:
        first, second = (each.run["model"] for each in (self.first, self.second))
        pairs = zip(first["fingerprint"], second["fingerprint"], strict=False)
        return first["parameters"] == second["parameters"] and all(
            abs(a - b) < _FINGERPRINT_TOLERANCE for a, b in pairs
        )

    def first_other_batch(self) -> int | None:
        def batch(recording: Recording, step: int) -> list[int | None]:
            return [recording.lines[step].get(field) for field in ("batch_checksum", "tokens", "samples")]

        return next((step for step in self.steps if batch(self.first, step) != batch(self.second, step)), None)

    def first_other_rate(self) -> int | None:
        rates = [[run.lines[step].get("lr") or 0 for run in (self.first, self.second)] for step in self.steps]
        return next((step for step, pair in zip(self.steps, rates, strict=True) if not math.isclose(*pair)), None)

    def skipped_steps(self) -> tuple[list[int], list[int]]:
        """Each run's steps that did not update, among those that both have logged."""
        runs = (self.first, self.second)
        first, second = (
            [
                step
                for line in run.lines.values()
                for step in line.get("skipped_steps", ())
                if max(each.first_step for each in runs) <= step <= self.steps[-1]
            ]
            for run in runs
        )
        return first, second

    def changed_settings(self, role: str) -> list[str]:
        """Those that differ, of the settings whose policy gives them this role in a comparison."""
        return [name for name in settings_with(role) if f"settings.{name}" in self.differences]

    def gaps(self) -> list[Gap]:
        found: list[Gap] = []
        recent: dict[str, deque[Gap]] = {field: deque(maxlen=_MEAN_OF) for field in _FACTORS}
        worst = 0.0
        for previous, step in zip([None, *self.steps], self.steps, strict=False):
            tolerance = self._tolerance_at(step, previous, worst)
            for field, first, second in self._values(step):
                found.append(gap := Gap(step, field, first, second, tolerance * _FACTORS[field]))
                worst = max(worst, gap.size / _FACTORS[field])
                recent[field].extend([gap] * math.isfinite(first + second))
                if len(window := recent[field]) == _MEAN_OF:
                    means = statistics.mean(g.first for g in window), statistics.mean(g.second for g in window)
                    allowed = (self._tolerance or _LARGEST_MEAN_GAP) * _FACTORS[field]
                    found.append(Gap(step, f"the recent mean of {field}", *means, allowed))
        return found

    def _values(self, step: int) -> Iterator[tuple[str, float, float]]:
        lines = self.first.lines[step], self.second.lines[step]
        validates_alike = self.validates_alike and step > self._validated_alike_after
        for field in _FACTORS:
            if all(field in line for line in lines) and (field != "val_loss" or validates_alike):
                first, second = (math.nan if line[field] is None else line[field] for line in lines)
                # Under fp16 one run may skip a step that the other takes.
                if field != "grad_norm" or "loss_scale" not in lines[0] | lines[1] or math.isfinite(first + second):
                    yield field, first, second

    def first_parting(self) -> Gap | None:
        return next((gap for gap in self.gaps() if gap.size > gap.tolerance), None)

    def _tolerance_at(self, step: int, previous: int | None, worst_so_far: float) -> float:
        rounding = _ROUNDING[self.number_format]
        allowed = min(rounding * 2 ** min(max(step - self._first_own_step, 0) / _DOUBLING_STEPS, 30), _LARGEST_GAP)
        if previous is not None and step - previous <= _JUMP_STEPS:
            allowed = min(allowed, rounding + _LARGEST_JUMP * worst_so_far)
        return self._tolerance or allowed


def settings_with(role: str) -> list[str]:
    return [name for name, policy in policies(Settings).items() if policy.in_compare == role]
