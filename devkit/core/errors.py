"""The two errors that are reported as a message, without a traceback."""

from backends.refusal import Refusal, did_you_mean

__all__ = ["Failure", "Refusal", "did_you_mean"]


class Failure(Exception):
    """Training cannot go on, for a cause that the message explains in full. The exit status is 1."""
