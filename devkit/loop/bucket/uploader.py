"""Sends checkpoints from the working copy to the bucket, each rank its own files, while training goes on."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from devkit.core import durable
from devkit.core.bucket import Bucket, Unreachable
from devkit.core.errors import Failure
from devkit.core.messages import say
from devkit.launchers.cpu_collectives import first_problem
from devkit.loop.bucket.remote import Incomplete, RemoteRun
from devkit.loop.checkpoint.folder import (
    CHECKPOINTS,
    FROZEN,
    MANIFEST,
    UNSENT,
    checkpoint_path,
    list_checkpoints,
    step_in_name,
)
from devkit.loop.checkpoint.lock import FolderLost
from devkit.loop.checkpoint.manifest import Damaged, is_shared, read_checkpoint
from devkit.runtime.runtime import Runtime

_PAUSE = 5.0  # seconds between two attempts


@dataclass(frozen=True)
class Upload:
    step: int
    files: list[str]  # those that this rank sends
    keep: int = 0
    best_step: int | None = None
    since: float = field(default_factory=time.monotonic)  # when its save began


class Uploader:
    """A thread on every rank. All are given the same uploads in the same order, and work on the same one.

    When the bucket is slower than the saves, the newest checkpoint goes first, and those that `keep` would prune anyway
    are dropped. During an outage they wait on the local disks.
    """

    def __init__(self, rt: Runtime, bucket: Bucket, path: Path, remote: RemoteRun | None, leads_disk: bool) -> None:
        """`remote` is rank 0's."""
        self.on_sent: Callable[[int, float], None] = lambda step, seconds: None  # called from the thread
        self._rt, self._bucket, self._path, self._remote, self._leads_disk = rt, bucket, path, remote, leads_disk
        self._collectives = rt.job.cpu_collectives.another()
        self._main_path = self._collectives.broadcast(path)  # so that all ranks end with the same message
        self._changed = threading.Condition()
        self._uploads: list[Upload] = []  # all so far
        self._pending: list[int] = []  # indices of those that are neither sent nor dropped
        self._is_awaited = self._is_closed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="upload", daemon=True)
        self._thread.start()

    def add(self, upload: Upload) -> None:
        with self._changed:
            self._pending.append(len(self._uploads))
            self._uploads.append(upload)
            self._changed.notify_all()

    def poll(self) -> None:
        """Raise the error that has ended the uploads, if one has."""
        if self._error:
            raise self._error

    def wait(self, seconds: float | None = None) -> None:
        """Return once all is sent. If an attempt that begins after this call fails, its error is raised."""
        with self._rt.job.cpu_collectives.watchdog.suspended(), self._changed:
            self._is_awaited = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._pending or self._error, seconds)
            self._is_awaited = False
        self.poll()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(2)

    def send(self, upload: Upload) -> str | None:
        """Make one attempt, on all ranks. Returns what went wrong, if anything did."""
        path = checkpoint_path(self._path, upload.step)
        problem = self._together(self._remote.lease.check if self._remote else lambda: None)
        problem = problem or self._together(lambda: self._send_shards(path, upload.files))
        return problem or self._together(lambda: self._publish(path, upload))

    def _work(self) -> None:
        try:
            is_failing, failed_at = False, 0.0
            while (index := self._next()) is not None:
                upload, is_last_attempt = self._uploads[index], self._collectives.any(self._is_awaited)
                if not (problem := self.send(upload)):
                    # An outage that has passed says nothing of how long the next save will take.
                    self.on_sent(upload.step, time.monotonic() - max(upload.since, failed_at))
                # A step that is saved again takes the files of its first save away.
                elif self._collectives.any(self._is_replaced(index)):
                    pass
                elif is_last_attempt:
                    raise Failure(f"{self._outage(problem)} Run the same command again there, to send it.")
                else:
                    if not is_failing:
                        say(f"warning: {self._outage(problem)} Training goes on, and so do the attempts.")
                    with self._changed:
                        self._changed.wait_for(lambda: self._is_awaited or self._is_closed, _PAUSE)
                    is_failing, failed_at = True, time.monotonic()
                    continue
                is_failing = False
                self._settle({index})
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _next(self) -> int | None:
        """The index of the upload that all ranks work on next, or None once the job ends."""
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._is_closed)
            if self._is_closed:
                return None
        known = -self._collectives.start_maximum([-len(self._uploads)])()[0]  # to every rank
        newest, by_step = self._uploads[known - 1], {self._uploads[index].step: index for index in range(known)}
        steps = [newest.best_step, *sorted(by_step, reverse=True)[: newest.keep or None]]
        wanted = [by_step[step] for step in steps if step in by_step and by_step[step] in self._pending]
        self._settle({index for index in self._pending if index < known and index not in wanted})
        return wanted[0] if wanted else self._next()

    def _settle(self, done: set[int]) -> None:
        """Take uploads off the list, and free the disk of all checkpoints but the newest and those still to send."""
        with self._changed:
            pending = [index for index in self._pending if index not in done]
            waiting, newest = {self._uploads[index].step for index in pending}, self._uploads[-1].step
        for path in list_checkpoints(self._path) if self._leads_disk else ():
            if (step := step_in_name(path) or 0) < newest and step not in waiting:
                durable.retire(path)
        with self._changed:
            self._pending = [index for index in self._pending if index not in done]
            self._changed.notify_all()

    def _is_replaced(self, index: int) -> bool:
        return any(later.step == self._uploads[index].step for later in self._uploads[index + 1 :])

    def _together(self, work: Callable[[], None]) -> str | None:
        """Do work of any length on every rank, and share the first problem. Short waits keep off every timeout."""
        outcome: list[BaseException] = []

        def attempt() -> None:
            try:
                work()
            except BaseException as error:
                outcome.append(error)

        (worker := threading.Thread(target=attempt, daemon=True)).start()
        while True:
            worker.join(0.25)
            is_busy, is_closed = self._collectives.start_maximum([int(worker.is_alive()), int(self._is_closed)])()
            if is_closed:
                raise Failure(f"The job ended during an upload. Its checkpoint is in {self._path}.")
            if not is_busy:
                break
        error = outcome[0] if outcome else None
        if self._collectives.any(isinstance(error, FolderLost)):
            raise FolderLost(self._bucket.url)
        if not isinstance(error, Unreachable | Incomplete | Damaged | OSError | None):
            raise error
        found = first_problem(
            self._collectives, str(getattr(error, "reason", durable.explain(error))) if error else None
        )
        return found[1] if found else None

    def _send_shards(self, path: Path, names: list[str]) -> None:
        shared = self._bucket.list(f"{CHECKPOINTS}/{FROZEN}") if any(map(is_shared, names)) else {}
        for name in names:
            if name.replace("..", CHECKPOINTS, 1) not in shared:
                durable.check_held(path)
                self._bucket.upload(path / name, f"{CHECKPOINTS}/{path.name}/{name}")

    def _publish(self, path: Path, upload: Upload) -> None:
        if self._remote:
            manifest = (path / MANIFEST).read_bytes()
            self._remote.publish(read_checkpoint(path), manifest)
            if (path / MANIFEST).read_bytes() == manifest:
                durable.erase(path / UNSENT)
            with suppress(Unreachable):  # The next upload prunes again.
                newest = (self._uploads or [upload])[-1]
                self._remote.prune(newest.keep, newest.best_step)

    def _outage(self, problem: str) -> str:
        step = self._uploads[-1].step
        return (
            f"Step {step} could not be sent to {self._bucket.url}: {problem}. It is kept in "
            f"{checkpoint_path(self._main_path, step)}, each rank's part on its own host."
        )
