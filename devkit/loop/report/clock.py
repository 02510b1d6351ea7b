"""Splits a run's wall time into phases."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    """A stopwatch that gives every second to one phase: training, unless a `phase` block is open."""

    def __init__(self, started_at: float) -> None:
        """`started_at` is the `time.monotonic()` at which the job began."""
        self._seconds = {"start-up": time.monotonic() - started_at, "training": 0, "validation": 0, "checkpoints": 0}
        self._current = "training"
        self._since = time.perf_counter()

    def seconds(self) -> dict[str, float]:
        self._switch(self._current)
        return dict(self._seconds)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._current
        self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, name: str) -> None:
        now = time.perf_counter()
        self._seconds[self._current] = self._seconds.get(self._current, 0.0) + now - self._since
        self._current, self._since = name, now
