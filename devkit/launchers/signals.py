"""Hears the signals that ask a job to stop, even while the main thread is busy inside torch."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

# A terminal sends Ctrl-C to the spawn parent and to its ranks alike. The parent passes it on under another number, so
# that a rank does not take one key press for two.
RELAYED_SIGINT = signal.SIGUSR2
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT, RELAYED_SIGINT)
_ECHO_SECONDS = 0.05  # A wrapper such as `timeout` signals both its child and the child's process group.
_HEARING_SECONDS = 0.5

_listening = False


def in_main_thread() -> bool:
    """Python lets no other thread set a handler."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def handlers_restored(numbers: Iterable[signal.Signals]) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in numbers} if in_main_thread() else {}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def disregard(numbers: Iterable[signal.Signals], instead: Callable[[], object] = lambda: None) -> None:
    """Ignore signals. Unlike SIG_IGN, it still wakes a listener, and is not inherited by programs that are run."""
    for number in numbers if in_main_thread() else ():
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup asks for the run to go on.
            signal.signal(number, lambda *_: instead())


def is_listening() -> bool:
    return _listening


@contextmanager
def listening(on_signal: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Call `on_signal` from a thread for each stop signal, instead of what the signal would do."""
    global _listening
    if not in_main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    heard: queue.SimpleQueue[int] = queue.SimpleQueue()  # unlike a lock, safe in a signal handler
    thread = threading.Thread(target=_listen, args=(reader, on_signal, heard), daemon=True)
    thread.start()
    with handlers_restored(STOP_SIGNALS):
        previous, _listening = signal.set_wakeup_fd(writer), True
        # The main thread lets the listener go first, so that a signal during a step counts at the end of that step.
        disregard(STOP_SIGNALS, partial(_wait_for, heard))
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            _listening = False
            os.write(writer, b"\0")  # Closing is not enough: a forked child may hold the pipe open.
            thread.join()
            os.close(reader)
            os.close(writer)


def _wait_for(heard: "queue.SimpleQueue[int]") -> None:
    with suppress(queue.Empty):
        heard.get(timeout=_HEARING_SECONDS)


def _listen(reader: int, on_signal: Callable[[signal.Signals], None], heard: "queue.SimpleQueue[int]") -> None:
    heard_at: dict[int, float] = {}
    while number := os.read(reader, 1)[0]:
        if number in STOP_SIGNALS and time.monotonic() - heard_at.get(number, -1.0) > _ECHO_SECONDS:
            heard_at[number] = time.monotonic()
            on_signal(signal.Signals(number))
        if number in STOP_SIGNALS:
            heard.put(number)


def _detach_child() -> None:
    """A pool ends its workers with SIGTERM. They must obey, and their signal must not count as this rank's."""
    global _listening
    if _listening:
        _listening = False
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_detach_child)
