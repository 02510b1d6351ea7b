"""The two errors that are reported as a message, without a traceback."""

from collections.abc import Iterator

from backends.refusal import Refusal, did_you_mean, has_flags, option, using_flags

__all__ = ["DeviceFailure", "Failure", "Refusal", "did_you_mean", "has_flags", "option", "summarise", "using_flags"]


class Failure(Exception):
    """Training cannot go on, for a cause that the message explains in full. The exit status is 1."""


class DeviceFailure(Failure):
    """One rank's hardware has computed wrongly. A restart can go on without it."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def summarise(error: BaseException) -> str:
    """An error's type and first line, without a full stop. For a compiler's error, those of its cause."""
    cause = getattr(error, "inner_exception", error)
    return ": ".join([type(cause).__name__, *str(cause).strip().splitlines()[:1]]).rstrip(".")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then each one that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
