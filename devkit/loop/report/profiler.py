"""--profile-steps: a torch.profiler trace for each rank, with ranges that Nsight and VTune show too."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from devkit.config.options import LoopOptions
from devkit.core import durable
from devkit.core.errors import Refusal, option
from devkit.runtime.runtime import Runtime


def steps_to_profile(settings: LoopOptions) -> range:
    text = settings.profile_steps
    if text is None:
        return range(0)
    given = option("profile_steps", text)
    match = re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise Refusal(f"{given} is no range. Give a first and a last step, counted from 1, such as 10:12.")
    if settings.steps is not None and int(match[1]) > settings.steps:
        raise Refusal(f"{given} begins after the last step, {settings.steps}. Give earlier steps.")
    return range(int(match[1]), int(match[2]) + 1)


class Profiler:
    """A trace that records from its creation until `stop`."""

    def __init__(self, rt: Runtime) -> None:
        self._rt = rt
        self._steps: list[int] = []
        self._hooks, self._step_range, self._part_range = ExitStack(), ExitStack(), ExitStack()
        self._profile = torch.profiler.profile(activities=rt.backend.profiler_activities(), record_shapes=True)
        rt.backend.synchronize()
        with warnings.catch_warnings(action="ignore"):  # about schedules of several cycles, which this is not
            self._profile.start()
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._open_optimizer_range))
        self._hooks.enter_context(register_optimizer_step_post_hook(lambda *_: self._part_range.close()))

    @contextmanager
    def range(self, name: str) -> Iterator[None]:
        with self._rt.backend.trace_range(name), torch.profiler.record_function(name):
            yield

    def begin_step(self, step: int) -> None:
        self._end_step()
        self._steps.append(step)
        self._step_range.enter_context(self.range(f"step {step}"))

    def stop(self) -> None:
        self._end_step()
        self._hooks.close()
        self._profile.stop()

    def save(self, folder: Path, last_step: int) -> Path:
        """Write the trace of a profiler that has stopped."""
        path = folder / "profile" / f"steps-{self._steps[0]}-{last_step}.rank-{self._rt.rank}.pt.trace.json"
        durable.check_held(path)
        path.parent.mkdir(exist_ok=True)
        self._profile.export_chrome_trace(str(path))
        path.stat()  # torch only logs a write that fails.
        return path

    def _open_optimizer_range(self, *_: object) -> None:
        self._part_range.enter_context(self.range("optimizer"))

    def _end_step(self) -> None:
        self._part_range.close()
        self._step_range.close()
