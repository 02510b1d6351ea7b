"""Turns any rank's request, such as a call of `save`, into a decision that all ranks take after the same step."""

from collections.abc import Callable
from typing import Literal, get_args

from devkit.launchers.cpu_collectives import CpuCollectives

Request = Literal["save", "finish", "stop", "collect garbage"]
_REQUESTS: tuple[Request, ...] = get_args(Request)


class Requests:
    """What all ranks ask for is granted at once, and what only some do one step later.

    That way a rank that asks for nothing never waits for the vote: it travels during the next step.
    """

    def __init__(self, collectives: CpuCollectives) -> None:
        self.own: set[Request] = set()
        self._collectives = collectives
        self._vote: Callable[[], list[int]] | None = None

    def granted(self) -> set[Request]:
        """The requests to act on now. All ranks call it together, and get the same answer."""
        granted, own, self.own = self.finish_vote(), self.own, set()
        self._vote = self._collectives.start_maximum([int(not own), *(int(each in own) for each in _REQUESTS)])
        if own and not self._vote()[0]:  # No rank is without a request, so every rank has waited for this answer.
            granted |= self.finish_vote()
        return granted

    def finish_vote(self) -> set[Request]:
        """The requests of the vote that is still under way."""
        vote, self._vote = self._vote, None
        return {each for each, asked in zip(_REQUESTS, vote()[1:], strict=True) if asked} if vote else set()
