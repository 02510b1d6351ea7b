"""Imports large libraries without the garbage collector, which would add a third to the time and find nothing."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A block for imports, in which the garbage collector does not run."""
    thresholds, modules = gc.get_threshold(), len(sys.modules)
    gc.set_threshold(0)  # Not `gc.disable`: the watchdog's thread switches that too.
    try:
        yield
    finally:
        if len(sys.modules) > modules and not gc.get_freeze_count():
            # This moves the new objects to the oldest generation without looking at them.
            gc.freeze()
            gc.unfreeze()
        gc.set_threshold(*thresholds)
