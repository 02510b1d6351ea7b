"""Keeps a job alive long enough to save when nobody reads its output any more."""

import errno
import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


@contextmanager
def tolerant_output(on_broken_pipe: Callable[[], None]) -> Iterator[None]:
    """Printing to a closed terminal or pipe raises nothing in this block, nor after it.

    Waiting for SIGHUP would be too late: writes fail from the moment the terminal is gone.
    """
    streams = [_Tolerant(stream, on_broken_pipe) for stream in (sys.stdout, sys.stderr)]
    try:
        with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
            yield
    finally:
        for stream in streams:
            stream.discard_if_closed()


class _Tolerant:
    def __init__(self, stream: TextIO, on_broken_pipe: Callable[[], None]) -> None:
        self._stream, self._on_broken_pipe = stream, on_broken_pipe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError as error:
            self._give_up(error)
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._give_up(error)

    def close(self) -> None:
        self._stream.close()

    def discard_if_closed(self) -> None:
        with suppress(OSError, ValueError, AttributeError):  # Not every stream has a descriptor.
            watcher = select.poll()
            watcher.register(self._stream.fileno(), 0)
            if any(events & (select.POLLHUP | select.POLLERR) for _, events in watcher.poll(0)):
                self._discard()

    def _give_up(self, error: OSError) -> None:
        if error.errno not in (errno.EIO, errno.EPIPE):
            raise error
        self._discard()
        if error.errno == errno.EPIPE:
            self._on_broken_pipe()

    def _discard(self) -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
