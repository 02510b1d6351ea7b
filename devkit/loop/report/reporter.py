"""Turns the steps of a run into log lines, metrics.jsonl, trackers' curves and a closing summary."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from devkit.config.options import LoopOptions
from devkit.core.errors import Failure, Refusal, option
from devkit.core.messages import say
from devkit.loop.report.clock import Clock
from devkit.loop.report.console import Console, format_duration
from devkit.loop.report.metrics import Line, append_metrics, rewind_metrics
from devkit.loop.report.numbers import RankReport, agree, as_numbers, mean_over_ranks, stand_ins, values_of
from devkit.loop.report.profiler import Profiler, steps_to_profile
from devkit.loop.report.speed import Speed
from devkit.loop.report.steps import Step, StepBuffer, StepReport
from devkit.loop.report.trackers import Trackers, check_installed
from devkit.runtime.runtime import Runtime

OWN_FIELDS = frozenset(
    {"step", "loss", "grad_norm", "lr", "tokens", "tokens_per_s", "tflops_per_device", "mfu", "peak_memory_gib"}
    | {"data_wait_s", "loss_scale", "skipped_steps", "batch_checksum", "time"}
)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What the reporter must know of the training to make sense of its numbers."""

    loss_is_share: bool = False  # whether the ranks' losses add up to the batch's, and do not average to it
    flops_per_token: float | None = None
    number_format: str = "fp32"  # of the matrix multiplies, for their peak rate
    config: Mapping[str, Any] = field(default_factory=dict)  # for trackers


def check_settings(settings: LoopOptions) -> None:
    """Refuse what cannot be reported. It needs no rank, so it can run before any is started."""
    check_installed(settings)
    steps_to_profile(settings)
    if settings.peak_tflops == 0:
        raise Refusal(f"{option('peak_tflops', 0)} is no peak. Give one device's dense TFLOP/s, or leave it out.")


class Reporter:
    """The log of a run. Every rank has one and makes the same calls, and rank 0's does the writing."""

    def __init__(
        self,
        rt: Runtime,
        settings: LoopOptions,
        folder: Path,
        workload: Workload,
        first_step: int,
        counts: Mapping[str, int],
    ) -> None:
        """`counts` are the tokens or samples of the steps before the first."""
        check_settings(settings)
        self.counts = Counter(counts)
        self._rt, self._settings, self._folder, self._workload = rt, settings, folder, workload
        self._first_step = first_step
        self._buffer = StepBuffer(rt)
        self._clock = Clock(rt.job.started_at)
        peak_tflops = settings.peak_tflops or rt.backend.peak_tflops(workload.number_format)
        self._speed = Speed(rt.world_size, workload.flops_per_token, peak_tflops, first_step - 1, counts)
        self._console: Console | None = None
        self._trackers: Trackers | None = None
        self._profiler: Profiler | None = None
        self._profiled = steps_to_profile(settings)
        self._step = self._written_step = first_step - 1  # the last one recorded, and the last that has a line
        self._last: StepReport | None = None  # until it has its line
        self._steps: list[Step] = []  # since the last line
        self._waited = 0.0
        self._peak_memory_gib: float | None = None
        self._skipped = self._spikes = 0
        self._warned_of: set[str] = set()

    def __enter__(self) -> Self:
        with self._clock.phase("start-up"):
            if self._rt.is_main:
                rewind_metrics(self._folder, self._first_step)
                self._trackers = Trackers(self._folder, self._settings.tracker, self._workload.config, self._first_step)
                self._console = Console(self._step, self._settings.steps or 0)
            if self._profiled and self._profiled[-1] < self._first_step:
                given = option("profile_steps", self._settings.profile_steps)
                say(f"{given} lies before this resume: no trace is made.")
            self._rt.backend.synchronize()
        self._profile_next_step()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.finish_profile()
        if self._console:
            self._console.close()
        if self._trackers:
            self._trackers.close(failed=error_type is not None)

    def record(self, report: StepReport) -> None:
        """Note a step, without waiting for the device."""
        if taken := OWN_FIELDS.intersection(report.extra):
            raise ValueError(f"devkit logs {', '.join(sorted(taken))} itself. Give your own number another name.")
        weight = 1.0 if self._workload.loss_is_share else report.weight / self._rt.world_size
        self._buffer.add(report, weight)
        self._step, self._last = report.step, report
        self._waited += report.waited
        self.counts.update(report.counts)
        if self._console:
            self._console.advance()
        self._profile_next_step()

    def count_unreported(self, counts: Mapping[str, int]) -> None:
        """Note a last step that was trained, but has no numbers."""
        self._step += 1
        self.counts.update(counts)

    def check(self) -> None:
        """Wait for the steps so far, and apply --on-nonfinite and --on-spike to them. All ranks call it together."""
        if not self._buffer:
            return
        steps = self._buffer.read()
        self._steps += steps
        skipped = [step for step in steps if step.skipped]
        self._skipped += len(skipped)
        if spikes := [step for step in steps if step.is_spike]:
            self._report_spikes(spikes)
        if bad := [step for step in skipped if not step.overflowed]:
            self._report_nonfinite(bad)

    def gather(self) -> list[RankReport] | None:
        """What `make_line` needs, on rank 0, unless the last step has had its line. All ranks call it together."""
        self.check()
        if (last := self._last) is None:
            return None
        memory, waited, self._waited = self._rt.backend.peak_memory(), self._waited, 0.0
        loss = float(last.loss.detach()) if last.extra else math.nan
        numbers = as_numbers(last.extra)
        own = RankReport(
            numbers, last.weight, loss, last.checksum or 0, memory, waited, stand_ins(numbers, last.losses)
        )
        reports = self._rt.job.cpu_collectives.gather_to_main(own)
        if reports is None:
            self._last, self._steps = None, []
        return reports

    def make_line(self, reports: list[RankReport]) -> Line:
        last, steps, self._last, self._steps = self._last, self._steps, None, []
        assert last is not None
        self._peak_memory_gib = round(max(report.peak_memory for report in reports) / 2**30, 4)
        spikes = [step.number for step in steps if step.is_spike]
        drops_spikes = self._settings.on_spike == "skip"
        line = {
            "step": last.step,
            "loss": steps[-1].loss,
            "grad_norm": steps[-1].grad_norm,
            "lr": None if last.lr is None else float(last.lr),
            **self.counts,
            **self._speed.since_last_line(self._clock.seconds()["training"], last.step, self.counts),
            "peak_memory_gib": self._peak_memory_gib,
            "data_wait_s": round(max(report.waited for report in reports), 6),
            "batch_checksum": None if last.checksum is None else sum(report.checksum for report in reports) % 2**32,
            "time": round(time.time(), 3),
            "loss_scale": steps[-1].loss_scale,
            "skipped_steps": [step.number for step in steps if step.skipped or (step.is_spike and drops_spikes)]
            or None,
            "spikes": spikes or None,
        }
        names = dict.fromkeys(name for report in reports for name in report.numbers)
        extra = dict(self._combine(name, reports, last) for name in names)
        return {name: value for name, value in line.items() if value is not None} | extra

    def write(self, line: Line) -> None:
        """Send a line to the file, the console and the trackers, on rank 0."""
        assert self._console and self._trackers
        if line["step"] <= self._written_step:  # It was written before, without the validation that it now has.
            rewind_metrics(self._folder, line["step"])
        append_metrics(self._folder, line)
        self._written_step = line["step"]
        self._console.show(line)
        self._trackers.write(line)

    def check_validation(self, step: int, results: Mapping[str, float]) -> None:
        if not math.isfinite(loss := results.get("val_loss", 0)):
            problem = f"The validation loss after step {step} is {loss}."
            if self._settings.on_nonfinite == "stop":
                skip = option("on_nonfinite", "skip")
                raise Failure(f"{problem} Lower the learning rate, or use {skip} to train on regardless.")
            say(f"warning: {problem}")

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """A block of time that is not training. It waits for the device, so queued work counts where it belongs."""
        self._rt.backend.synchronize()
        with self._clock.phase(phase), self._profiler.range(phase) if self._profiler else nullcontext():
            yield
            self._rt.backend.synchronize()

    def summarise(self, status: str) -> None:
        """Print how far this launch came and where its time went. It needs no other rank."""
        self.finish_profile()
        if self._console:
            self._console.close()
        seconds = self._clock.seconds()
        facts = self._speed.summary(seconds["training"], self._step, self.counts)
        if self._peak_memory_gib is not None:
            facts.append(f"peak memory {self._peak_memory_gib:.2f} GiB a rank")
        trained = self._step - self._first_step + 1
        if self._skipped:
            facts.append(f"{self._skipped} of {trained} updates skipped as not finite")
        if self._spikes:
            facts.append(f"{self._spikes} of {trained} steps were spikes")
        reached = f"{status.capitalize()} at step {self._step} of {self._settings.steps}"
        phases = ", ".join(f"{name} {format_duration(spent)}" for name, spent in seconds.items())
        say(f"{reached}: {', '.join(facts)}." if facts else f"{reached}.")
        say(f"Wall time {format_duration(sum(seconds.values()))}: {phases}.")

    def _report_nonfinite(self, steps: list[Step]) -> None:
        first = steps[0]
        if first.grad_norm is None:  # The loop steps its optimizer itself, so nothing kept the gradients out.
            raise Failure(f"The loss of step {first.number} is {first.loss}. Lower the learning rate.")
        problem = f"Step {first.number} is not finite (loss {first.loss:.4g}, gradient norm {first.grad_norm:.4g})"
        if self._settings.on_nonfinite == "stop":
            fix = f"Use {option('precision', 'bf16')} or fp32, lower" if self._rt.scaler else "Lower"
            raise Failure(
                f"{problem}. It did not change the weights. {fix} the learning rate, or pass it with "
                f"{option('on_nonfinite', 'skip')}."
            )
        say(f"warning: {problem} and was skipped{_like_others(steps)}.")

    def _report_spikes(self, steps: list[Step]) -> None:
        self._spikes += len(steps)
        first = steps[0]
        is_skipped = self._settings.on_spike == "skip"
        outcome = "It was skipped" if is_skipped else f"{option('on_spike', 'skip')} would drop it"
        problem = f"Step {first.number} is a spike, with a gradient norm of {first.grad_norm:.4g}"
        say(f"warning: {problem}. {outcome}{_like_others(steps)}.")

    def _combine(self, name: str, reports: list[RankReport], last: StepReport) -> tuple[str, float]:
        if not self._workload.loss_is_share:
            return name, mean_over_ranks(name, reports)
        values = values_of(name, reports)
        if values == [report.loss for report in reports]:
            return name, sum(values)
        if agree(values):
            return name, values[0]
        fix = "Report rt.sum(value) for a share, such as a multiple of the loss, or rt.mean(value) for a mean"
        if isinstance(last.extra.get(name), torch.Tensor):
            raise Refusal(f"The reported {name} differs between the ranks. {fix}.")
        if name not in self._warned_of:  # It may well be meant as rank 0's, as a timing is.
            self._warned_of.add(name)
            say(f"note: The reported {name} differs between the ranks, so it is logged as {name}/rank0. {fix}.")
        return f"{name}/rank0", values[0]

    def _profile_next_step(self) -> None:
        step = self._step + 1
        if step not in self._profiled or step > (self._settings.steps or 0):
            return self.finish_profile()
        if self._profiler is None:
            with self._clock.phase("profiling"):
                self._profiler = Profiler(self._rt)
        self._profiler.begin_step(step)

    def finish_profile(self) -> None:
        if self._profiler is None:
            return
        profiler, self._profiler = self._profiler, None
        with self.timed("profiling"):
            profiler.stop()
            if self._step < max(self._profiled[0], self._first_step):
                return
            try:
                say(f"Wrote a profiler trace for each rank to {profiler.save(self._folder, self._step).parent}.")
            except (OSError, Failure) as error:
                say(f"warning: Rank {self._rt.rank} could not write its profiler trace: {error}.", stderr=True)


def _like_others(steps: list[Step]) -> str:
    return f", like {len(steps) - 1} more up to step {steps[-1].number}" if steps[1:] else ""
