"""A lock that holds across hosts, and that a killed process cannot leave stuck.

`flock` does both on a local disk and on NFS, but holds within one host only on GPFS and on some Lustre mounts. So the
holder also keeps a ticket beside the lock file, and touches it every second. Whoever wants the lock makes a ticket of
its own and then looks for others: of two that do so at once, at least one sees the other. A ticket that nobody
touches any more is removed. No two hosts' clocks are compared to decide that.
"""

import errno
import fcntl
import glob
import hashlib
import math
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from devkit.core.messages import say

LEASE_SECONDS = 20.0  # how long a ticket may lie untouched before its holder counts as dead
_TOUCHES_PER_LEASE = 20
_TICKET = ".held-"


class Busy(Exception):
    """A live process holds the lock."""


@contextmanager
def hold(
    path: Path,
    *,
    patience: float = math.inf,
    until: Callable[[], object] = lambda: False,
    on_lost: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Hold the lock file `path`, whose folder must exist. Raises `Busy` if a live holder outlasts `patience` seconds.

    Once `until()` is true the wait ends, and the block runs without the lock.
    `on_lost` is called from a thread if this process stood still for a whole lease, and another took the lock.
    """
    with path.open("ab") as file:
        ticket = _acquire(path, file.fileno(), patience, until)
        if ticket is None:
            yield
            return
        released = threading.Event()
        keeper = threading.Thread(target=_keep_alive, args=(ticket, path, released, on_lost), daemon=True)
        keeper.start()
        try:
            yield
        finally:
            released.set()
            keeper.join()
            with suppress(OSError):
                ticket.unlink()


def is_free(path: Path) -> bool:
    """Whether it is known that nobody holds the lock. It does not wait, so it goes by this host's clock."""
    try:
        with path.open("rb") as file:
            if not _try_flock(file.fileno(), fcntl.LOCK_SH):
                return False
        oldest = time.time() - LEASE_SECONDS
        return all(_is_known_dead(ticket) or touched < oldest for ticket, touched in _tickets(path).items())
    except OSError as error:
        return error.errno == errno.ENOENT


def _acquire(path: Path, descriptor: int, patience: float, until: Callable[[], object]) -> Path | None:
    """This process's ticket, or None if `until` came true first."""
    started, rivals = time.monotonic(), _Rivals(path)
    while not until():
        is_ours_on_this_host = _try_flock(descriptor, fcntl.LOCK_EX)
        if is_ours_on_this_host and not rivals.remain() and (ticket := _try_ticket(path)):
            path.open("ab").close()  # The last holder may have removed it.
            return ticket
        waited = time.monotonic() - started
        if waited > patience and (not is_ours_on_this_host or rivals.one_is_alive):
            raise Busy
        # At random, so that two who have backed off from each other do not meet again.
        pause = random.SystemRandom().uniform(0.5, 1) * min(0.02 + waited / 10, LEASE_SECONDS / _TOUCHES_PER_LEASE)
        time.sleep(pause)
        rivals.watched(pause)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    return None


class _Rivals:
    """Watches other processes' tickets, and removes those of the dead."""

    def __init__(self, path: Path) -> None:
        self.one_is_alive = False
        self._path = path
        # The sum of the pauses. While a filesystem hangs for everyone, the holder cannot touch its ticket either.
        self._clock = 0.0
        self._seen: dict[Path, tuple[float, float]] = {}  # when each was touched, and since when that is known
        self._has_spoken = False

    def watched(self, seconds: float) -> None:
        self._clock += seconds

    def remain(self) -> bool:
        before, self._seen = self._seen, {}
        for ticket, touched in _tickets(self._path).items():
            last_touched, since = before.get(ticket, (touched, self._clock))
            if touched != last_touched:
                self.one_is_alive, since = True, self._clock
            if _is_known_dead(ticket) or self._clock - since > LEASE_SECONDS:
                ticket.unlink(missing_ok=True)
                continue
            self._seen[ticket] = touched, since
            if self._clock - since > LEASE_SECONDS / 5 and not self._has_spoken:
                self._has_spoken = True
                say(f"The holder of {self._path} seems to have died. Waiting {LEASE_SECONDS:g} s to be sure.")
        self.one_is_alive = self.one_is_alive and bool(self._seen)
        return bool(self._seen)


def _try_flock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # The filesystem has no flock at all, and the tickets decide alone.
    return True


def _try_ticket(path: Path) -> Path | None:
    ticket = path.with_name(f"{path.name}{_TICKET}{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}")
    ticket.touch(exist_ok=False)
    if list(_tickets(path)) == [ticket]:
        return ticket
    ticket.unlink(missing_ok=True)
    return None


def _tickets(path: Path) -> dict[Path, float]:
    """When each was last touched."""
    found = {}
    for ticket in path.parent.glob(glob.escape(path.name + _TICKET) + "*"):
        try:
            with ticket.open("rb") as file:  # NFS gives fresh times only for a file that is opened.
                found[ticket] = os.fstat(file.fileno()).st_mtime
        except PermissionError:  # another user's
            with suppress(FileNotFoundError):
                found[ticket] = ticket.stat().st_mtime
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
    return found


def _keep_alive(ticket: Path, path: Path, released: threading.Event, on_lost: Callable[[], None]) -> None:
    while not released.wait(LEASE_SECONDS / _TOUCHES_PER_LEASE):
        try:
            os.utime(ticket)
        except FileNotFoundError:
            if path.exists():  # Otherwise the whole folder was moved or deleted, which is no rival's doing.
                on_lost()
            return
        except OSError:
            continue  # A network filesystem may recover within the lease.


def _machine() -> str:
    """The same for processes that see the same process ids."""
    marks = [socket.gethostname()]
    with suppress(OSError):
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(" ".join(marks).encode()).hexdigest()[:12]


def _is_known_dead(ticket: Path) -> bool:
    """On the holder's own machine there is no need to wait for the lease."""
    machine, _, rest = ticket.name.rpartition(_TICKET)[2].partition("-")
    pid = rest.partition("-")[0]
    if machine != _machine() or not pid.isdigit():
        return False
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return not psutil.pid_exists(int(pid))  # /proc may hide other users' processes.
