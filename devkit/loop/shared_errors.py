"""Brings an error that leaves the weights sound to every rank between two steps, so that they can save together."""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from devkit.core.errors import Failure, Refusal, summarise
from devkit.core.messages import say
from devkit.launchers.cpu_collectives import first_problem
from devkit.runtime.runtime import Runtime

_MEETING_SECONDS = 20.0  # how long a rank with an error waits for the others, which may be stuck in a collective
_SAME_ERROR_SECONDS = 5.0


class SharedError(Exception):
    """One rank's error, raised on all ranks at the same place."""

    def __init__(self, cause: str, kind: type[Exception]) -> None:
        super().__init__(cause)
        self.kind = kind  # Refusal or Failure


class SharedErrors:
    def __init__(self, rt: Runtime) -> None:
        self._rt = rt
        self._error: Exception | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        """A block whose error waits for the next vote. It must make no collective."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def start_vote(self) -> Callable[[], None]:
        """A function that raises if any rank held an error at this call. All ranks call it together."""
        result = self._start()
        return lambda: self._count(result())

    def vote(self) -> None:
        self.start_vote()()

    def join_next_vote(self, error: Exception) -> NoReturn:
        """Share an error at the others' next vote, or raise it as it is if they never get there."""
        self._error, results = error, []
        result = self._start()

        def wait() -> None:
            with suppress(RuntimeError):
                results.append(result())

        (waiting := threading.Thread(target=wait, daemon=True)).start()
        waiting.join(min(_MEETING_SECONDS, self._rt.job.timeout / 2))
        if results:
            self._count(results[0])
        raise error

    def is_on_all_ranks(self, place: str) -> bool:
        """Whether every rank has an error here. Ranks without one have gone on elsewhere."""
        return self._rt.job.cpu_collectives.sign_in(_SAME_ERROR_SECONDS, f"error/{place}")

    def _start(self) -> Callable[[], list[int]]:
        return self._rt.job.cpu_collectives.start_maximum([int(self._error is not None)])

    def _count(self, votes: list[int]) -> None:
        if not votes[0]:
            return
        error, self._error = self._error, None
        found = first_problem(self._rt, None if error is None else _describe(error))
        assert found
        rank, (cause, kind) = found
        if rank == self._rt.rank and not isinstance(error, Refusal | Failure):
            say("".join(traceback.format_exception(error)), stderr=True, end="")
        raise SharedError(cause if self._rt.world_size == 1 else f"On rank {rank}: {cause}", kind) from error


@contextmanager
def refusing_together(rt: Runtime) -> Iterator[None]:
    """A block for slow work without collectives. A refusal on any rank is raised on all, so a program can catch it."""
    problem = None
    with rt.suspend_watchdog():
        try:
            yield
        except Refusal as refusal:
            problem = str(refusal)
    if found := first_problem(rt, problem):
        raise Refusal(found[1])


def _describe(error: Exception) -> tuple[str, type[Exception]]:
    if isinstance(error, Refusal | Failure):
        return str(error), Refusal if isinstance(error, Refusal) else Failure
    return summarise(error) + ".", Failure
