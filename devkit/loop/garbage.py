"""Full garbage collections between steps, on all ranks at once. A rank that pauses alone holds up all the others."""

import gc
import os
import time
from typing import Self

_NEVER = 2**31 - 1
_USUAL = gc.get_threshold()[2]
_SHARE_OF_TIME = 0.002
_FIRST_SECONDS = 10.0


class FullCollections:
    """Inside it Python collects only young objects by itself."""

    def __enter__(self) -> Self:
        self._thresholds, self._due_at = gc.get_threshold(), time.monotonic() + _FIRST_SECONDS
        self._step = -2  # of the last request
        gc.set_threshold(*self._thresholds[:2], _NEVER)
        return self

    def __exit__(self, *_: object) -> None:
        gc.set_threshold(*self._thresholds)

    def is_due(self) -> bool:
        """After as many young collections as Python waits for, and seldom enough to cost next to nothing."""
        return gc.get_count()[2] > _USUAL and time.monotonic() > self._due_at

    def collect(self, step: int) -> None:
        was_just_done, self._step = step == self._step + 1, step
        if was_just_done:  # A request takes a step to arrive, so it comes twice.
            return
        began = time.monotonic()
        gc.collect()
        self._due_at = began + (time.monotonic() - began) / _SHARE_OF_TIME


def _restore_in_child() -> None:
    """A loader's worker has no steps between which to collect."""
    youngest, young, old = gc.get_threshold()
    gc.set_threshold(youngest, young, _USUAL if old == _NEVER else old)


os.register_at_fork(after_in_child=_restore_in_child)
