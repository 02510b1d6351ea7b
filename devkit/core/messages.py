"""The one way to tell the user something."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_collected = ContextVar[list[str] | None]("collected", default=None)
progress_bars: list["tqdm"] = []  # the open ones, which a line goes above


def say(text: str, *, stderr: bool = False, end: str = "\n", styled: bool = False) -> None:
    """Print a line. A closed pipe, a lost terminal or a character that it lacks does not end the run.

    stdout is the job's log, which rank 0 alone writes. `stderr` is for what any one process has to tell.
    `styled` text has colour codes of our own, around parts that the caller has made `printable`.
    """
    if not stderr and (lines := _collected.get()) is not None:
        return lines.append(text)
    dist = sys.modules.get("torch.distributed")
    if not stderr and dist and dist.is_initialized() and dist.get_rank():
        return
    stream = sys.stderr if stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    bars = [] if stderr else progress_bars  # A signal handler or the watchdog must not wait for a bar's lock.
    try:
        for bar in bars:
            bar.clear()
        stream.write((text if styled else printable(text)).encode(encoding, "replace").decode(encoding) + end)
        stream.flush()
        for bar in bars:
            bar.refresh()
    except (OSError, ValueError):
        with suppress(OSError, ValueError):  # Otherwise Python fails again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def collected() -> Iterator[list[str]]:
    """A list that takes this thread's lines for stdout, on any rank, in place of printing them."""
    lines: list[str] = []
    token = _collected.set(lines)
    try:
        yield lines
    finally:
        _collected.reset(token)


def printable(text: str) -> str:
    """The text without the codes that reprogram a terminal, which a file's name or a model's output can hold."""
    return _CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r\n", "\n"))
