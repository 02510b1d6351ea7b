"""One live job to a folder. A job that has lost its folder never writes there again."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from devkit.core import durable, lease
from devkit.core.errors import Failure, Refusal
from devkit.core.messages import say
from devkit.loop.checkpoint.folder import CHECKPOINTS, LOCK_FILE, RUN_FILE, another_folder, as_given

_LOCK_PATIENCE = 2.0  # seconds; a reader holds the lock for an instant, and a killed job takes a moment to go


class FolderLost(Failure):
    def __init__(self, folder: Path | str) -> None:
        super().__init__(
            f"This job has lost its lock on {as_given(folder)}, so it ends without writing there. Either the folder "
            f"was deleted, or another job took it while this one stood still for {lease.LEASE_SECONDS:g} s."
        )


def busy(folder: Path | str) -> Refusal:
    return Refusal(f"Another job is running in {as_given(folder)}. Wait for it to end, or {another_folder()}.")


@contextmanager
def claim(folder: Path) -> Iterator[bytes | None]:
    """Make the folder and hold its lock, on one rank. Yields the claim that every rank gives to `require_claim`.

    What was made here is removed again if no run came of it.
    """
    lock = folder / LOCK_FILE
    with ExitStack() as stack:
        try:
            made = [path for path in (lock, folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lease.hold(lock, patience=_LOCK_PATIENCE, on_lost=partial(_exit_if_taken, folder)))
            own = lease.current_claim(lock)
            for parent in (folder, folder / CHECKPOINTS):
                durable.restore_replaced(parent)
        except lease.Busy:
            raise busy(folder) from None
        except OSError as error:
            reason = "it is a file" if folder.is_file() else durable.explain(error)
            fix = "Give a folder that you can write to"
            raise Refusal(f"{as_given(folder)} cannot be used: {reason}. {fix}.") from None
        try:
            yield own
        finally:
            with suppress(OSError):
                if made and not (folder / RUN_FILE).exists() and lease.current_claim(lock) == own:
                    lock.unlink()
                    stack.close()
                    for path in made[1:]:
                        path.rmdir()


def require_claim(folder: Path, own: bytes | None) -> None:
    if lease.current_claim(folder / LOCK_FILE) != own:
        raise FolderLost(folder)


def _exit_if_taken(folder: Path) -> None:
    """Exit at once, before the program's own code can write into another job's run."""
    if (folder / LOCK_FILE).exists():
        say(f"error: {FolderLost(folder)}", stderr=True)
        os._exit(1)
