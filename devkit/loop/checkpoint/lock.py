"""One live job to a folder, and one folder for all of its ranks."""

import errno
import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from devkit.core import durable
from devkit.core.errors import Refusal

LOCK_FILE = ".lock"
_LOCK_PATIENCE = 2.0  # seconds; a reader holds the lock for an instant, and a killed job takes a moment to go
_SHARING_PATIENCE = 10.0  # seconds that a network filesystem may take to show a new file on another host


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


# flock, because the kernel releases it however the job ends: a lock file's mere presence would block the requeue.
def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_abandoned(folder: Path) -> bool:
    """Whether it is known that no live job holds the folder."""
    try:
        with (folder / LOCK_FILE).open("rb") as file:
            return _try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError as error:
        return error.errno == errno.ENOENT


@contextmanager
def claim(folder: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Make the folder and hold its lock. What was made here is removed again if no run came of it."""
    lock = folder / LOCK_FILE
    try:
        made = [path for path in (lock, folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        file = lock.open("ab")
    except OSError as error:
        reason = "it is a file" if folder.is_file() else durable.explain(error)
        raise Refusal(f"--out {folder} cannot be used: {reason}. Give a folder that you can write to.") from None
    with file:
        _take(file.fileno(), folder, say)
        try:
            yield
        finally:
            with suppress(OSError):
                if made and not (folder / "run.json").exists():
                    lock.unlink()
                    for path in made[1:]:
                        path.rmdir()


def _take(descriptor: int, folder: Path, say: Callable[[str], None]) -> None:
    try:
        taken = _comes_true(lambda: _try_lock(descriptor, fcntl.LOCK_EX), _LOCK_PATIENCE)
    except OSError as error:
        say(f"warning: {folder} cannot be locked ({error.strerror}), so a second job in it would go unnoticed.")
        return
    # A file with no name left was the lock of a job that was refused while this one waited.
    if not taken or os.fstat(descriptor).st_nlink == 0:
        raise Refusal(f"Another job is running in --out {folder}. Wait for it to end, or give another --out.")


def check_shared(folder: Path, host: Any, is_main: bool) -> None:
    """Refuse a folder in which some rank does not see a file that rank 0 has just made."""
    probe = folder / host.broadcast(f"{durable.PARTIAL}probe-{uuid.uuid4().hex}")
    try:
        if is_main:
            probe.touch()
    except OSError as error:
        raise Refusal(f"--out {folder} cannot be written to: {durable.explain(error)}. Give another folder.") from None
    host.barrier()
    # Listing the folder makes NFS forget that the file was missing.
    seen = host.gather(_comes_true(lambda: any(folder.glob(probe.name + "*")), _SHARING_PATIENCE))
    if is_main:
        probe.unlink(missing_ok=True)
    if blind := [str(rank) for rank, found in enumerate(seen) if not found]:
        raise Refusal(
            f"--out {folder} is not the same folder on every rank: what rank 0 wrote there is not seen by "
            f"rank {', '.join(blind[:8])}. Give an absolute path on a filesystem that all hosts share."
        )
