"""A job's hold on a run in a bucket: its lease there, and a folder on each host's disk in which the ranks write."""

import hashlib
import secrets
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from devkit.core import durable, lease
from devkit.core.bucket import Bucket, Unreachable
from devkit.core.errors import Failure, Refusal
from devkit.core.messages import say
from devkit.core.urls import copy_of
from devkit.loop.bucket.lease import BucketLease
from devkit.loop.bucket.remote import MISSING, RemoteRun, own_files
from devkit.loop.bucket.uploader import Upload, Uploader
from devkit.loop.checkpoint.folder import (
    CHECKPOINTS,
    LOCK_FILE,
    RUN_FILE,
    UNSENT,
    checkpoint_path,
    list_checkpoints,
    set_aside,
)
from devkit.loop.checkpoint.lock import FolderLost, claim, require_claim
from devkit.loop.checkpoint.manifest import read_checkpoint
from devkit.loop.shared_errors import refusing_together
from devkit.runtime.runtime import Runtime

_TICKET = ".ticket"  # in the working copy: the last lease that was taken from it
_WRITER = ".writer"  # in both: a mark of the last job that changed the run
_SEND_EVERY = 60.0  # seconds, for the metrics and the other small files


class WorkingCopy:
    """A context manager that every rank enters. Hosts need no shared disk, but may have one."""

    def __init__(self, rt: Runtime, url: str) -> None:
        self.url = url
        # Not under another run's copy, as its URL may be.
        self.path = copy_of(url, Path("runs", hashlib.sha256(url.encode()).hexdigest()[:16], url.rpartition("/")[2]))
        self._rt = rt
        self._lease: BucketLease | None = None
        self._remote: RemoteRun | None = None
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        rt, self._bucket = self._rt, Bucket(self.url)
        with ExitStack() as stack:
            self.leads_disk = share_of_disk(rt, self.path.parent).start == 0
            with refusing_together(rt):
                if self.leads_disk:
                    stack.enter_context(claim(self.path))
                    self._untouched = own_files(self.path)
                if rt.is_main:
                    self._take_lease(stack)
            self._claim = lease.current_claim(self.path / LOCK_FILE)
            stack.enter_context(durable.guarded(self.path, self._check_held))
            self.uploader = Uploader(rt, self._bucket, self.path, self._remote, self.leads_disk)
            stack.callback(self.uploader.close)
            self._catch_up()
            stack.callback(self._closed.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def open(self, moves: dict[Path, Path]) -> None:
        """Begin to change the run, once nothing can be refused any more. `moves` are what `tidy` has set aside."""
        if self._remote:
            self._remote.set_aside(moves)
            durable.write_text(self.path / _WRITER, mark := secrets.token_hex(8))
            self._bucket.write(_WRITER, mark.encode())
            threading.Thread(target=self._keep_sending, args=(self._remote,), name="send-files", daemon=True).start()
            say(f"The working copy of {self.url} is {self.path}.")
        elif self.leads_disk:
            for folder in (self.path, self.path / CHECKPOINTS):
                durable.erase_partials(folder)

    def send(self, step: int, files: list[str], keep: int, best_step: int | None, since: float) -> None:
        self.uploader.add(Upload(step, files, keep, best_step, since))

    def prune(self, keep: int, best_step: int) -> None:
        if self._remote:
            self._remote.prune(keep, best_step)

    def send_files(self) -> None:
        """Send all that has changed outside the checkpoints. It needs no other rank."""
        try:
            if self._remote:
                self._remote.send_files()
            elif self.leads_disk:  # such as this host's profiler traces. Only the lease's holder sends run.json.
                files = own_files(self.path)
                for name in (name for name in files if name != RUN_FILE and files[name] != self._untouched.get(name)):
                    self._bucket.upload(self.path / name, name)
                self._untouched = files
        except Unreachable as error:
            raise Failure(f"{error} The run's newest files are in {self.path}. Run the same command again.") from None

    def _take_lease(self, stack: ExitStack) -> None:
        # This job holds the working copy, so the last one that did has ended.
        self._lease = stack.enter_context(BucketLease(self.url, _read(self.path / _TICKET)))
        durable.write_text(self.path / _TICKET, self._lease.ticket)
        self._remote = RemoteRun(self._bucket, self.path, self._lease)

    def _check_held(self) -> None:
        if self._lease and self._lease.is_lost:
            raise FolderLost(self.url)
        require_claim(self.path, self._claim)

    def _catch_up(self) -> None:
        """Send the checkpoints that the last job here could not, unless the run has gone on elsewhere. Then pull."""
        rt, unsent, is_newest = self._rt, [], False
        with refusing_together(rt):
            if self._remote:
                mark = _read(self.path / _WRITER)
                is_newest = mark is not None and self._bucket.read(_WRITER) == mark.encode()
                unsent = [read_checkpoint(path) for path in list_checkpoints(self.path) if (path / UNSENT).exists()]
        for step, names in rt.broadcast([(each.step, list(each.files)) for each in unsent if is_newest]):
            path = checkpoint_path(self.path, step)
            held = [name for name in names if self.leads_disk and name.endswith(".distcp") and (path / name).exists()]
            with rt.job.cpu_collectives.watchdog.suspended():
                problem = self.uploader.send(Upload(step, held))
            if not problem:
                say(f"Sent step {step}, which the last job here could not send, to {self.url}.")
            elif not problem.endswith(MISSING):
                raise Refusal(f"{path} still cannot be sent to {self.url}: {problem}. Try again later.")
        with refusing_together(rt):
            if self._remote:
                cause = "a part of it is on another host" if is_newest else "the run has gone on without it"
                for path in (each.path for each in unsent if (each.path / UNSENT).exists()):
                    kept = set_aside(path, "unsent-")
                    say(f"warning: {path.name} never reached {self.url}, and {cause}. It is kept as {kept}.")
                self._remote.pull(sends_own_files=is_newest)

    def _keep_sending(self, remote: RemoteRun) -> None:
        while not self._closed.wait(_SEND_EVERY):
            with suppress(Failure, OSError):  # The uploader tells of an outage.
                remote.send_files()


def share_of_disk(rt: Runtime, folder: Path) -> slice:
    """This rank's share of any work on a folder, among the ranks that see the same one. All ranks call it together."""
    prefix = rt.broadcast(f"{durable.PARTIAL}{secrets.token_hex(4)}-")
    with refusing_together(rt):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{prefix}{rt.rank}").touch()
        except OSError as error:
            raise Refusal(f"{folder} cannot be used: {durable.explain(error)}. Set DEVKIT_CACHE to another.") from None
    ranks = sorted(int(path.name.removeprefix(prefix)) for path in folder.glob(prefix + "*"))
    rt.barrier()
    durable.erase(folder / f"{prefix}{rt.rank}")
    return slice(ranks.index(rt.rank), None, len(ranks))


def _read(path: Path) -> str | None:
    return path.read_text() if path.exists() else None
