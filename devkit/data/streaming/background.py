"""Threads that do not hold up the end of a job. Python waits for an executor's, even in a read that is stuck."""

import atexit
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import TypeVar

T = TypeVar("T")
_NAME = "devkit-stream"
_GRACE = 2.0  # seconds


def in_background(work: Callable[[], T]) -> Future[T]:
    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    future: Future[T] = Future()
    threading.Thread(target=run, name=_NAME, daemon=True).start()
    return future


def stop_at_exit() -> None:
    """Call between pieces of background work."""
    if not threading.main_thread().is_alive():
        raise CancelledError


@atexit.register
def _let_threads_stop() -> None:
    """A thread that is inside pyarrow when Python ends can abort the process. One that waits for a server cannot."""
    deadline = time.monotonic() + _GRACE
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join(max(0, deadline - time.monotonic()))
