"""One live job to a run in a bucket, which has no locks and no renames.

A job that wants the run writes a ticket, and then lists the tickets: of two that do so at once, at least one sees the
other and backs off. The holder rewrites its ticket as a heartbeat. One that stays the same for a whole lease is
deleted, and its successor's ticket has a higher generation. No two clocks are compared to decide that.
"""

import random
import secrets
import threading
import time
from contextlib import suppress
from typing import Self

from devkit.core import lease
from devkit.core.bucket import Bucket, Unreachable
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.loop.checkpoint.lock import FolderLost, busy

TICKETS = ".lease"
_BEATS_PER_LEASE = 5


class BucketLease:
    """Rank 0's hold on a run. `dead_ticket` is one whose job is known to have ended, so that nobody waits for it."""

    def __init__(self, url: str, dead_ticket: str | None) -> None:
        self.is_lost = False
        self._bucket, self._dead_ticket = Bucket(url), dead_ticket
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="bucket-lease", daemon=True)

    def __enter__(self) -> Self:
        while True:
            tickets = self._wait_out_rivals()
            generation = 1 + max(map(_generation, tickets), default=0)
            self.ticket = f"{TICKETS}/{generation}-{secrets.token_hex(8)}"
            try:
                self._bucket.write(self.ticket, b"")
            except FileNotFoundError:
                raise Refusal(f"The bucket of {self._bucket.url} does not exist. Create it first.") from None
            if self._bucket.list(TICKETS).keys() - tickets == {self.ticket}:
                break
            self._bucket.delete(self.ticket)
            time.sleep(random.SystemRandom().uniform(0, 1))  # so that the two do not meet again
        for ticket in tickets:
            self._bucket.delete(ticket)
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat.join(lease.LEASE_SECONDS / _BEATS_PER_LEASE)
        if not self._heartbeat.is_alive():  # Otherwise the bucket is down, and the ticket will expire.
            with suppress(Unreachable):
                self._bucket.delete(self.ticket)

    def check(self) -> None:
        """Ask the bucket whether the run is still this job's."""
        tickets = self._bucket.list(TICKETS)
        if self.ticket not in tickets or max(map(_generation, tickets)) > _generation(self.ticket):
            self.is_lost = True
        if self.is_lost:
            raise FolderLost(self._bucket.url)

    def _wait_out_rivals(self) -> set[str]:
        """The tickets that there are, once none can be a live job's."""
        beats, since = self._beats(), time.monotonic()
        has_spoken = False
        while beats.keys() - {self._dead_ticket} and (waited := time.monotonic() - since) < lease.LEASE_SECONDS:
            if waited > 2 * lease.LEASE_SECONDS / _BEATS_PER_LEASE and not has_spoken:
                has_spoken = True
                say(f"The job in {self._bucket.url} seems to have died. Waiting {lease.LEASE_SECONDS:g} s to be sure.")
            time.sleep(lease.LEASE_SECONDS / 40)
            before, beats = beats, self._beats()
            if any(beat != before.get(ticket, beat) for ticket, beat in beats.items()):
                raise busy(self._bucket.url)
            if beats.keys() - before.keys():
                since = time.monotonic()
        return set(beats)

    def _beats(self) -> dict[str, bytes]:
        beats = {ticket: self._bucket.read(ticket) for ticket in self._bucket.list(TICKETS)}
        return {ticket: beat for ticket, beat in beats.items() if beat is not None}

    def _beat(self) -> None:
        while not self.is_lost and not self._released.wait(lease.LEASE_SECONDS / _BEATS_PER_LEASE):
            with suppress(Unreachable, FolderLost, FileNotFoundError):  # An outage takes the run from nobody.
                self.check()
                self._bucket.write(self.ticket, secrets.token_bytes(8))


def _generation(ticket: str) -> int:
    return int(ticket.removeprefix(TICKETS + "/").partition("-")[0])
