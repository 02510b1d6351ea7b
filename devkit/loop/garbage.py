"""Full garbage collections between steps, on all ranks at once. A rank that pauses alone holds up all the others."""

import gc
import os
from typing import Self

_NEVER = 2**31 - 1


class FullCollections:
    """Inside it Python collects only young objects, and `falls_due` says when it would have collected them all."""

    def __enter__(self) -> Self:
        self._thresholds, self._process = gc.get_threshold(), os.getpid()
        self._promoted, self._old = 0, 0
        gc.set_threshold(*self._thresholds[:2], _NEVER)
        gc.callbacks.append(self._count)
        return self

    def __exit__(self, *_: object) -> None:
        gc.callbacks.remove(self._count)
        gc.set_threshold(*self._thresholds)

    def falls_due(self) -> bool:
        """Python's own rule: after enough young collections, once the old objects have grown by a quarter."""
        if gc.get_count()[2] <= self._thresholds[2]:
            return False
        self._old = self._old or len(gc.get_objects(2)) - self._promoted
        if is_due := self._promoted > self._old / 4:
            self._promoted = 0  # The collection may come a step later, and must be asked for only once.
        return is_due

    def _count(self, phase: str, info: dict[str, int]) -> None:
        if os.getpid() != self._process:  # A loader's worker has no steps.
            gc.set_threshold(*self._thresholds)
        elif info["generation"] == 2:
            self._promoted = self._old = 0
        elif info["generation"] == 1:
            self._promoted += len(gc.get_objects(0) + gc.get_objects(1)) if phase == "start" else -info["collected"]
