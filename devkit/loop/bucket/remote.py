"""What rank 0 does between its working copy and the run in the bucket: fetch, publish, prune and set aside."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from devkit.core import durable
from devkit.core.bucket import Bucket
from devkit.core.errors import Failure, Refusal
from devkit.loop.bucket.lease import BucketLease
from devkit.loop.checkpoint.folder import (
    ADAPTER,
    CHECKPOINTS,
    FROZEN,
    MANIFEST,
    MODEL,
    OUTDATED,
    RUN_FILE,
    list_checkpoints,
    list_set_aside,
    read_run,
    step_in_name,
)
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.loop.report.metrics import FILE_NAME

_FILES = (RUN_FILE, FILE_NAME, "wandb.json")  # what a launch needs of the last, beside these folders
_FOLDERS = (MODEL, ADAPTER, "tensorboard")
_STAYS_LOCAL = (CHECKPOINTS, "wandb")  # Checkpoints travel by themselves, and W&B sends its own.
MISSING = "has not arrived"


class Incomplete(Failure):
    """A file of a checkpoint is on none of this job's disks."""


class RemoteRun:
    """The run in the bucket. Nothing there changes without asking the lease first."""

    def __init__(self, bucket: Bucket, path: Path, lease: BucketLease) -> None:
        self._bucket, self._path, self.lease = bucket, path, lease
        self._sent: dict[str, tuple[int, int]] = {}  # the size and time of each local file that the bucket has too
        self._sending = threading.Lock()

    def pull(self, sends_own_files: bool) -> None:
        """Make the working copy say what the bucket does. Of the checkpoints it takes only the manifests.

        `sends_own_files` is whether other files in it, which the program wrote, are still the run's newest.
        """
        names = [name for name in self._bucket.list(CHECKPOINTS) if Path(name).name == MANIFEST]
        for path in (*list_checkpoints(self._path), *list_set_aside(self._path)):
            if self._name(path / MANIFEST) not in names:
                durable.erase(path)
        for name in (*_FILES, *_FOLDERS):
            durable.erase(self._path / name)
        names += [*_FILES, *(name for folder in _FOLDERS for name in self._bucket.list(folder))]
        for name in names:
            with suppress(FileNotFoundError):
                self._bucket.download(name, self._path / name)
        self._sent = {
            name: stat for name, stat in own_files(self._path).items() if name in names or not sends_own_files
        }
        # A job that died may have sent a validation's line, and not the state that this validation changed.
        for path in list_checkpoints(self._path):
            (path / OUTDATED).touch()
        with suppress(Refusal):
            if read_run(self._path)["status"] in ("finished", "interrupted"):
                for path in list_checkpoints(self._path):
                    (path / OUTDATED).unlink()

    def send_files(self) -> None:
        """Send what has changed outside the checkpoints. run.json goes last, so it never says more than is there."""
        with self._sending:
            files = {name: stat for name, stat in own_files(self._path).items() if name == RUN_FILE}
            run_json = self._run_json()
            files = own_files(self._path) | files
            if files == self._sent:
                return
            self.lease.check()
            for name in (name for name in files if files[name] != self._sent.get(name) and name != RUN_FILE):
                with suppress(FileNotFoundError):
                    self._bucket.upload(self._path / name, name)
            self.lease.check()
            for name in self._sent.keys() - files.keys():
                if name.partition("/")[0] in _FOLDERS:
                    self._bucket.delete(name)
            if run_json:
                self._bucket.write(RUN_FILE, run_json.encode())
            self._sent = files

    def publish(self, checkpoint: Checkpoint, manifest: bytes) -> None:
        """Give a checkpoint its manifest, and so its existence, once the ranks have sent their shards."""
        self.send_files()  # The metrics must reach as far as the checkpoint.
        self.lease.check()
        folder = self._name(checkpoint.path)
        for name in checkpoint.files:
            if not name.endswith(".distcp"):
                self._bucket.upload(checkpoint.path / name, f"{folder}/{name}")
        found = self._bucket.list(folder) | self._bucket.list(f"{CHECKPOINTS}/{FROZEN}")
        keys = {name: f"{folder}/{name}".replace(f"{folder}/..", CHECKPOINTS) for name in checkpoint.files}
        for name, key in keys.items():
            if key not in found or found[key].size != checkpoint.files[name]["bytes"]:
                raise Incomplete(f"{name} {MISSING}")
        self.lease.check()
        self._bucket.write(f"{folder}/{MANIFEST}", manifest)
        kept = {*keys.values(), f"{folder}/{MANIFEST}"}
        self._delete(name for name in found if name.startswith(folder) and name not in kept)  # of an earlier attempt

    def prune(self, keep: int, best_step: int | None) -> None:
        """Delete old checkpoints, uploads that never got a manifest, and frozen weights that nothing needs."""
        objects = self._bucket.list(CHECKPOINTS)
        step_of = {name: step_in_name(Path(name.split("/")[1])) for name in objects}
        manifests = [name for name in objects if Path(name).name == MANIFEST]
        steps = sorted(step for name in manifests if (step := step_of[name]) is not None)
        # While the best is still on its way, the one before it must stay.
        kept = {None, best_step, *(steps[-keep:] if best_step in (None, *steps) else steps)}
        self.lease.check()
        self._delete(sorted((name for name in objects if step_of[name] not in kept), key=lambda n: n not in manifests))
        if shared := [name for name in objects if name.split("/")[1] == FROZEN]:
            needed = b"".join(self._bucket.read(name) or b"" for name in manifests if step_of[name] in kept)
            self._delete(name for name in shared if Path(name).name.encode() not in needed)

    def set_aside(self, moves: Mapping[Path, Path]) -> None:
        """Repeat in the bucket what `tidy` has done in the working copy."""
        self.lease.check()
        for old, new in moves.items():
            if old.parent.name == CHECKPOINTS:  # A model has been pulled, so `send_files` moves it.
                names = self._bucket.list(self._name(old))
                for name in sorted(names, key=lambda name: Path(name).name != MANIFEST):
                    self._bucket.move(name, self._name(new) + name.removeprefix(self._name(old)))

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._bucket.delete(name)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._path).as_posix()

    def _run_json(self) -> str:
        with suppress(FileNotFoundError):
            return (self._path / RUN_FILE).read_text("utf-8", "replace")
        return ""


def own_files(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and time of each file of a working copy that is sent as it is."""
    tops = [path for path in folder.iterdir() if not path.name.startswith(".") and path.name not in _STAYS_LOCAL]
    found = {}
    for path in (path for top in tops for path in (top, *top.rglob("*"))):
        with suppress(FileNotFoundError):
            if path.is_file():
                found[path.relative_to(folder).as_posix()] = (stat := path.stat()).st_size, stat.st_mtime_ns
    return found
