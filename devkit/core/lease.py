"""A lock that holds across hosts, and that a killed process cannot leave stuck.

`flock` does both on a local disk and on NFS, but holds within one host only on GPFS and on some Lustre mounts. So the
holder also takes filelock's lease, a marker file with a heartbeat. The lease alone would not do: it cannot tell a
suspended process on this host from a dead one.
"""

import errno
import fcntl
import math
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil
from filelock import SoftFileLease, Timeout

from devkit.core.messages import say

LEASE_SECONDS = 20.0  # how long a holder may go without a heartbeat before it counts as dead
_BEATS_PER_LEASE = 20

# A forked child, such as a loader's worker, would keep the flock of a killed holder.
_lock_files = weakref.WeakSet[IO[bytes]]()
os.register_at_fork(after_in_child=lambda: [file.close() for file in list(_lock_files)])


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
    `on_lost` is called from a thread if the lock is deleted, or taken while this process stands still.
    """
    lease = _lease(path, on_lost)
    with path.open("ab") as file:
        _lock_files.add(file)
        _acquire(lease, file.fileno(), patience, until)
        path.open("ab").close()  # The last holder may have removed it.
        try:
            yield
        finally:
            with suppress(OSError):
                lease.release()


def is_free(path: Path) -> bool:
    """Whether it is known that nobody holds the lock. It does not wait, so it goes by this host's clock."""
    lease = _lease(path)
    try:
        with path.open("rb") as file:
            is_free_here = _try_flock(file.fileno(), fcntl.LOCK_SH)
        return is_free_here and (_died_here(lease) or _last_beat(lease) < time.time() - LEASE_SECONDS)
    except OSError as error:
        return error.errno == errno.ENOENT


def show_as_held(path: Path, last_beat: float) -> None:
    """Make `is_free` say of a copy of a lock what is known of the original: that its holder lived at that time."""
    for file in (path, Path(_lease(path).lock_file)):
        file.touch()
        os.utime(file, (last_beat, last_beat))


def current_claim(path: Path) -> bytes | None:
    """What identifies the present hold on the lock, for any process on any host. None if there is none."""
    try:
        return Path(_lease(path).lock_file).read_bytes()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            return None
        raise


def _lease(path: Path, on_lost: Callable[[], None] = lambda: None) -> SoftFileLease:
    interval = LEASE_SECONDS / _BEATS_PER_LEASE
    return SoftFileLease(
        f"{path}.lease", lease_duration=LEASE_SECONDS, heartbeat_interval=interval, on_compromise=lambda _: on_lost()
    )


def _acquire(lease: SoftFileLease, descriptor: int, patience: float, until: Callable[[], object]) -> None:
    started = quiet_since = time.monotonic()
    beat, has_spoken = _last_beat(lease), False
    while not until():
        if has_flock := _try_flock(descriptor, fcntl.LOCK_EX):
            with suppress(Timeout):
                lease.acquire(blocking=False)
                return
        now, previous, beat = time.monotonic(), beat, _last_beat(lease)
        quiet_since = quiet_since if beat == previous else now
        # filelock takes a zombie for a live holder, and never breaks the empty marker that a power cut can leave.
        if has_flock and (_died_here(lease) or (now - quiet_since > LEASE_SECONDS and lease.owner is None)):
            lease.break_lock()
        elif now - started > patience and (not has_flock or beat > previous > 0):
            raise Busy
        elif has_flock and now - quiet_since > LEASE_SECONDS / 5 and not has_spoken:
            has_spoken = True
            say(f"The holder of {lease.lock_file} seems to have died. Waiting {LEASE_SECONDS:g} s to be sure.")
        time.sleep(min(0.02 + (now - started) / 10, LEASE_SECONDS / _BEATS_PER_LEASE))
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _try_flock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except OSError as error:  # Where the filesystem has no flock at all, the lease decides alone.
        return not isinstance(error, BlockingIOError)
    return True


def _last_beat(lease: SoftFileLease) -> float:
    """The time of the holder's last heartbeat, or 0 if there is no holder."""
    with suppress(OSError), open(lease.lock_file, "rb") as file:  # NFS gives fresh times only for an open file.
        return os.fstat(file.fileno()).st_mtime
    return 0.0


def _died_here(lease: SoftFileLease) -> bool:
    if (owner := lease.owner) is None or owner.hostname.partition("?")[0] != socket.gethostname():
        return False
    try:
        return psutil.Process(owner.pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return not psutil.pid_exists(owner.pid)  # /proc may hide other users' processes.
