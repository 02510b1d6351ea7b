"""The two errors that are reported as a message, without a traceback."""

from backends.refusal import Refusal, did_you_mean, has_flags, option, using_flags

__all__ = ["Failure", "Refusal", "did_you_mean", "has_flags", "option", "summarise", "using_flags"]


class Failure(Exception):
    """Training cannot go on, for a cause that the message explains in full. The exit status is 1."""


def summarise(error: BaseException) -> str:
    """An error's type and first line, without a full stop. For a compiler's error, those of its cause."""
    cause = getattr(error, "inner_exception", error)
    return ": ".join([type(cause).__name__, *str(cause).strip().splitlines()[:1]]).rstrip(".")
