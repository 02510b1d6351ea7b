"""The two errors that are reported as a message, without a traceback."""

import re

from backends.refusal import Refusal, did_you_mean

__all__ = ["Failure", "Refusal", "did_you_mean", "printable"]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Failure(Exception):
    """Training cannot go on, for a cause that the message explains in full. The exit status is 1."""


def printable(text: str) -> str:
    """A file's name, or a model's output, can hold the codes that reprogram a terminal. Lines and tabs stay."""
    return _CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r\n", "\n"))
