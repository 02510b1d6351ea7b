"""One live job to a folder, and one folder for all of its ranks."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from devkit.core import durable, lease
from devkit.core.errors import Refusal
from devkit.core.messages import say

if TYPE_CHECKING:
    from devkit.launchers.cpu_collectives import CpuCollectives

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


def is_abandoned(folder: Path) -> bool:
    """Whether it is known that no live job holds the folder."""
    return lease.is_free(folder / LOCK_FILE)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Make the folder and hold its lock. What was made here is removed again if no run came of it."""
    lock = folder / LOCK_FILE
    with ExitStack() as stack:
        try:
            made = [path for path in (lock, folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lease.hold(lock, patience=_LOCK_PATIENCE, on_lost=partial(_give_way, folder)))
        except lease.Busy:
            raise Refusal(
                f"Another job is running in --out {folder}. Wait for it to end, or give another --out."
            ) from None
        except OSError as error:
            reason = "it is a file" if folder.is_file() else durable.explain(error)
            raise Refusal(f"--out {folder} cannot be used: {reason}. Give a folder that you can write to.") from None
        try:
            yield
        finally:
            with suppress(OSError):
                if made and not (folder / "run.json").exists():
                    lock.unlink()
                    stack.close()
                    for path in made[1:]:
                        path.rmdir()


def _give_way(folder: Path) -> None:
    """At once and with no clean-up, for whatever this job wrote from now on would land in the other's run."""
    cause = (
        f"This job has lost its lock on --out {folder}, so it ends without writing there. "
        f"Another job takes the lock of one that stands still for {lease.LEASE_SECONDS:g} s."
    )
    say(f"error: {cause}", stderr=True)
    os._exit(1)


def check_shared(folder: Path, collectives: "CpuCollectives", is_main: bool) -> None:
    """Refuse a folder in which some rank does not see a file that rank 0 has just made."""
    with collectives.suspend_watchdog():
        pass  # Rank 0 may still be waiting out a dead job's lease.
    probe = folder / collectives.broadcast(f"{durable.PARTIAL}probe-{uuid.uuid4().hex}")
    try:
        if is_main:
            probe.touch()
    except OSError as error:
        raise Refusal(f"--out {folder} cannot be written to: {durable.explain(error)}. Give another folder.") from None
    collectives.barrier()
    # Listing the folder makes NFS forget that the file was missing.
    seen = collectives.gather_to_main(_comes_true(lambda: any(folder.glob(probe.name + "*")), _SHARING_PATIENCE))
    if is_main:
        probe.unlink(missing_ok=True)
    if blind := collectives.broadcast([str(rank) for rank, found in enumerate(seen or ()) if not found][:8]):
        raise Refusal(
            f"--out {folder} is not the same folder on every rank: what rank 0 wrote there is not seen by "
            f"rank {', '.join(blind)}. Give an absolute path on a filesystem that all hosts share."
        )
