"""Turns the steps of a run into log lines, metrics.jsonl, trackers' curves and a closing summary."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from devkit.config.settings import Settings
from devkit.core.errors import Failure, Refusal
from devkit.loop.report.clock import Clock
from devkit.loop.report.console import Console, format_duration, write
from devkit.loop.report.metrics import Line, append_metrics, rewind_metrics
from devkit.loop.report.profiler import Profiler, steps_to_profile
from devkit.loop.report.steps import Reading, Step, StepBuffer
from devkit.loop.report.trackers import Trackers, check_installed

if TYPE_CHECKING:
    from devkit.runtime.runtime import Runtime

OWN_FIELDS = frozenset(
    {"step", "loss", "val_loss", "grad_norm", "lr", "tokens", "tokens_per_s", "tflops_per_device", "mfu"}
    | {"peak_memory_gib", "data_wait_s", "loss_scale", "skipped_steps", "batch_checksum", "time"}
)


def check_settings(settings: Settings) -> None:
    """Refuse what cannot be reported. It needs no rank, so it can run before any is started."""
    check_installed(settings)
    steps_to_profile(settings)
    if settings.peak_tflops == 0:
        raise Refusal("--peak-tflops is 0. Give one device's dense peak in TFLOP/s, or leave it out.")


class Reporter:
    """Every rank has one and makes the same calls. Rank 0's does the writing."""

    def __init__(
        self, rt: "Runtime", settings: Settings, folder: Path, model: Any, first_step: int, tokens_before: int
    ) -> None:
        check_settings(settings)
        self.tokens = tokens_before
        self._rt, self._settings, self._folder, self._model = rt, settings, folder, model
        self._first_step, self._tokens_before = first_step, tokens_before
        self._buffer = StepBuffer(rt)
        self._clock = Clock(rt.job.started_at)
        self._console: Console | None = None
        self._trackers: Trackers | None = None
        self._profiler: Profiler | None = None
        self._profiled = steps_to_profile(settings)
        self._step = first_step - 1  # the last one recorded
        self._lr, self._extra = 0.0, dict[str, Any]()
        self._readings: list[Reading] = []  # since the last line
        self._last_line: Line = {"tokens": tokens_before}
        self._seconds_at_last_line = 0.0
        self._skipped = 0

    def __enter__(self) -> Self:
        with self._clock.phase("start-up"):
            if self._rt.is_main:
                rewind_metrics(self._folder, self._first_step)
                self._trackers = Trackers(self._folder, self._settings, self._first_step, self.say)
                self._console = Console(self._step, self._settings.steps or 0)
            if self._profiled and self._profiled[-1] < self._first_step:
                self.say(f"--profile-steps {self._settings.profile_steps} lies before this resume: no trace is made.")
            self._rt.backend.synchronize()
        self._profile_next_step()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._finish_profile()
        if self._console:
            self._console.close()
        if self._trackers:
            self._trackers.close(failed=error_type is not None)

    def record(self, batch: Any, *, loss: torch.Tensor, grad_norm: torch.Tensor, lr: float, **extra: Any) -> None:
        """Note a step, without waiting for the device. `loss` is this rank's share of the step's loss."""
        if taken := OWN_FIELDS.intersection(extra):
            raise ValueError(f"devkit logs {', '.join(sorted(taken))} itself. Give your own number another name.")
        self._buffer.add(batch, loss, grad_norm)
        self._step, self._lr, self._extra = batch.step, lr, extra
        self.tokens += batch.tokens
        if self._console:
            self._console.advance()
        self._profile_next_step()

    def check(self) -> None:
        """Wait for the steps so far, and apply --on-nonfinite to them. All ranks call it together."""
        if not self._buffer:
            return
        self._readings.append(self._buffer.read())
        skipped = [step for step in self._readings[-1].steps if step.skipped]
        self._skipped += len(skipped)
        if bad := [step for step in skipped if not step.overflowed]:
            self._report_nonfinite(bad)

    def log(self, val_loss: float | None = None) -> None:
        """Write the line of the last recorded step, unless it has one. All ranks call it together."""
        self.check()
        if self._readings:
            extra = {name: value if type(value) is int else float(value) for name, value in self._extra.items()}
            line = self._last_line = self._next_line(val_loss) | extra
            if self._console and self._trackers:
                append_metrics(self._folder, line)
                self._console.show(line, extra)
                self._trackers.write(line)
        elif val_loss is not None:
            self.say(f"step {self._step}  val_loss {val_loss:.4f}")
        if val_loss is not None and not math.isfinite(val_loss):
            problem = f"The validation loss after step {self._step} is {val_loss}."
            if self._settings.on_nonfinite == "stop":
                raise Failure(f"{problem} Lower --lr, or use --on-nonfinite skip to train on regardless.")
            self.say(f"warning: {problem}")

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Time that is not training. It waits for the device, so that queued work counts where it belongs."""
        self._rt.backend.synchronize()
        with self._clock.phase(phase), self._profiler.range(phase) if self._profiler else nullcontext():
            yield
            self._rt.backend.synchronize()

    def say(self, text: str) -> None:
        if self._console:
            self._console.say(text)
        elif self._rt.is_main:
            write(text)

    def summarise(self, status: str) -> None:
        """Print how far this launch came and where its time went. It needs no other rank."""
        self._finish_profile()
        if self._console:
            self._console.close()
        seconds = self._clock.seconds()
        facts = [f"{status.capitalize()} at step {self._step} of {self._settings.steps}: {self.tokens:,} tokens"]
        if self.tokens > self._tokens_before:
            facts.append(f"{(self.tokens - self._tokens_before) / seconds['training']:,.0f} tokens/s")
        if "peak_memory_gib" in self._last_line:
            facts.append(f"peak memory {self._last_line['peak_memory_gib']:.2f} GiB a rank")
        if self._skipped:
            facts.append(f"{self._skipped} of {self._step - self._first_step + 1} updates skipped as not finite")
        phases = ", ".join(f"{name} {format_duration(spent)}" for name, spent in seconds.items())
        self.say(f"{', '.join(facts)}.\nWall time {format_duration(sum(seconds.values()))}: {phases}.")

    def _report_nonfinite(self, steps: list[Step]) -> None:
        first = steps[0]
        problem = f"Step {first.number} is not finite (loss {first.loss:.4g}, gradient norm {first.grad_norm:.4g})"
        if self._settings.on_nonfinite == "stop":
            fix = "Use --precision bf16 or fp32, lower --lr" if self._rt.scaler else "Lower --lr"
            raise Failure(f"{problem}. It did not change the weights. {fix}, or pass it with --on-nonfinite skip.")
        others = f", like {len(steps) - 1} more up to step {steps[-1].number}" if steps[1:] else ""
        self.say(f"warning: {problem} and was skipped{others}.")

    def _next_line(self, val_loss: float | None) -> Line:
        readings, self._readings = self._readings, []
        step = readings[-1].steps[-1]
        line = {
            "step": step.number,
            "loss": step.loss,
            "grad_norm": step.grad_norm,
            "lr": float(self._lr),
            "tokens": self.tokens,
            **self._speed(),
            "peak_memory_gib": round(readings[-1].peak_memory / 2**30, 4),
            "data_wait_s": round(sum(reading.waited for reading in readings), 6),
            "batch_checksum": readings[-1].checksum,
            "time": round(time.time(), 3),
            "loss_scale": step.loss_scale,
            "skipped_steps": [s.number for reading in readings for s in reading.steps if s.skipped] or None,
            "val_loss": None if val_loss is None else float(val_loss),
        }
        return {field: value for field, value in line.items() if value is not None}

    def _speed(self) -> dict[str, float | None]:
        """Over the training time since the last line."""
        before, self._seconds_at_last_line = self._seconds_at_last_line, self._clock.seconds()["training"]
        tokens_per_s = (self.tokens - self._last_line["tokens"]) / (self._seconds_at_last_line - before)
        tflops = tokens_per_s * self._model.flops_per_token / self._rt.world_size / 1e12
        fp8 = self._model.details.get("fp8")
        number_format = "fp8" if fp8 and fp8["level"] == "native" else self._rt.precision
        peak = self._settings.peak_tflops or self._rt.backend.peak_tflops(number_format)
        return {"tokens_per_s": tokens_per_s, "tflops_per_device": tflops, "mfu": tflops / peak if peak else None}

    def _profile_next_step(self) -> None:
        step = self._step + 1
        if step not in self._profiled or step > (self._settings.steps or 0):
            return self._finish_profile()
        if self._profiler is None:
            with self._clock.phase("profiling"):
                self._profiler = Profiler(self._rt)
        self._profiler.begin_step(step)

    def _finish_profile(self) -> None:
        if self._profiler is None:
            return
        profiler, self._profiler = self._profiler, None
        with self.timed("profiling"):
            profiler.stop()
            if self._step < max(self._profiled[0], self._first_step):
                return
            try:
                self.say(f"Wrote a profiler trace for each rank to {profiler.save(self._folder, self._step).parent}.")
            except OSError as error:
                write(f"warning: Rank {self._rt.rank} could not write its profiler trace: {error}.")
