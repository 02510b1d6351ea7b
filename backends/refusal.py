"""The error for a request that cannot run. It lives in the lowest layer because every layer raises it."""

import difflib
from collections.abc import Iterable


class Refusal(Exception):
    """Raised before training starts. The message gives the cause and the fix; the exit status is 2."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to a mistyped one."""
    nearest = difflib.get_close_matches(name, list(valid), n=1, cutoff=0)
    return f"Did you mean {nearest[0]}?" if nearest else ""
