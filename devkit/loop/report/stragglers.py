"""Names a rank that is steadily slower than the others.

Ranks wait for each other, so their steps all take equally long. Only the parts of a step in which they do not meet can
differ: from an update to the next forward pass, and, unless that pass gathers weights, on to the backward pass.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable

from devkit.core.messages import say
from devkit.runtime.runtime import Runtime

_FEWEST_STEPS, _MOST_STEPS = 10, 50  # that are judged together
_LEAST_RATIO = 1.25  # to the other ranks' time
_LEAST_SHARE = 0.1  # of a step

Reading = Callable[[], float]
Times = dict[str, tuple[float, float]]  # the lower quartile and the median of the seconds up to each mark


class Stragglers:
    """Times a rank's own parts of each step, on its device, without waiting for that."""

    def __init__(self, rt: Runtime) -> None:
        self._rt = rt
        self._timers: dict[str, Callable[[], Reading]] = {}
        self._steps: deque[dict[str, Reading]] = deque(maxlen=_MOST_STEPS)
        self._marks: dict[str, Reading] = {}
        self._began: deque[float] = deque(maxlen=_MOST_STEPS)
        self._named: set[int] = set()

    def ask_for_batch(self) -> None:
        self._marks = {}
        self._start("batch", "forward", "backward")

    def begin_step(self) -> None:
        self.mark("batch")
        self._steps.append(self._marks)
        self._began.append(time.perf_counter())

    def after_update(self) -> None:
        self._start("end")

    def mark(self, name: str) -> None:
        """Note that the step has come to its batch, its first forward or backward pass, or its end."""
        if stop := self._timers.pop(name, None):
            self._marks[name] = stop()

    def check(self) -> None:
        """Name a slow rank, once. All ranks call it together, after a log line has waited for the device."""
        if len(self._steps) < _FEWEST_STEPS:
            return
        by_rank = self._rt.job.cpu_collectives.gather_to_main(self._own_times())
        step = statistics.median(
            later - first for first, later in zip(self._began, list(self._began)[1:], strict=False)
        )
        if by_rank and (found := find_slow_rank(by_rank, step)) and found[0] not in self._named:
            self._named.add(found[0])
            say(
                f"note: rank {found[0]} is steadily slower than the others. They wait for it for at least "
                f"{found[1]:.3g} s of each step's {step:.3g} s. Check its device, its host and its data."
            )
        self._steps.clear()

    def _start(self, *names: str) -> None:
        if self._rt.world_size > 1:
            self._timers |= {name: self._rt.backend.start_timer() for name in names}

    def _own_times(self) -> Times:
        times = {}
        for name in ("batch", "forward", "backward"):
            seconds = [marks[name]() + marks.get("end", float)() for marks in self._steps if name in marks]
            if len(seconds) >= _FEWEST_STEPS:
                low, middle, _ = statistics.quantiles(seconds)
                times[name] = low, middle
        return times


def find_slow_rank(by_rank: list[Times], step_seconds: float) -> tuple[int, float] | None:
    """The rank that in three steps of four is well behind the others' median, and by how many seconds."""
    delays = []
    for name in ("batch", "forward", "backward"):
        ranked = sorted((times[name], rank) for rank, times in enumerate(by_rank) if name in times)
        if len(ranked) > 1:
            (own, _), rank = ranked.pop()
            usual = statistics.median(middle for (_, middle), _ in ranked)
            if own > max(_LEAST_RATIO * usual, usual + _LEAST_SHARE * step_seconds):
                delays.append((rank, own - usual))
    return max(delays, key=lambda delay: delay[1], default=None)
