"""One live job to a folder."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from devkit.core import durable, lease
from devkit.core.errors import Refusal
from devkit.core.messages import say

LOCK_FILE = ".lock"
_LOCK_PATIENCE = 2.0  # seconds; a reader holds the lock for an instant, and a killed job takes a moment to go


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
            stack.enter_context(
                lease.hold(lock, patience=_LOCK_PATIENCE, on_lost=partial(_exit_without_writing, folder))
            )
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


def _exit_without_writing(folder: Path) -> None:
    """Exit at once and with no clean-up: whatever this job wrote from now on would land in the other's run."""
    cause = (
        f"This job has lost its lock on --out {folder}, so it ends without writing there. "
        f"Another job takes the lock of one that stands still for {lease.LEASE_SECONDS:g} s."
    )
    say(f"error: {cause}", stderr=True)
    os._exit(1)
