"""The error for a request that cannot run. It lives in the lowest layer because every layer raises it."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_has_flags = False


class Refusal(Exception):
    """Raised before training starts. The message gives the cause and the fix; the exit status is 2."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to a mistyped one."""
    nearest = difflib.get_close_matches(name, list(valid), n=1, cutoff=0)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def option(name: str, value: object = None) -> str:
    """A setting as the user gives it: `--dp-mode fsdp` to a command, and `dp_mode="fsdp"` in a script of their own."""
    if not _has_flags:
        return f"{name}=" + ("" if value is None else f'"{value}"' if isinstance(value, str) else str(value))
    flag = ("--no-" if value is False else "--") + name.replace("_", "-")
    return flag if value is None or isinstance(value, bool) else f"{flag} {value}"


def has_flags() -> bool:
    """Whether the settings come from devkit's command line, and not from a script's own arguments."""
    return _has_flags


@contextmanager
def using_flags(used: bool = True) -> Iterator[None]:
    global _has_flags
    before, _has_flags = _has_flags, used
    try:
        yield
    finally:
        _has_flags = before
