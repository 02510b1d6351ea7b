"""A checkpoint's manifest, and the checksums that tell a whole checkpoint from a damaged one."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict

from devkit.core.errors import Refusal, has_flags, option
from devkit.core.urls import shown
from devkit.loop.checkpoint.folder import (
    CHECKPOINTS,
    FROZEN,
    MANIFEST,
    RUN_FILE,
    check_format,
    list_checkpoints,
    step_in_name,
)

FORMAT_VERSION = 3
METADATA = ".metadata"  # torch.distributed.checkpoint's index of the tensors
# The rest of a manifest is what run.json says of the run.
OWN_KEYS = ("format_version", "step", "tokens", "samples", "line", "saved_at", "values", "files", "index", "checksum")


class FileRecord(TypedDict):
    bytes: int
    sha256: str


class Damaged(Refusal):
    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(f"The checkpoint {shown(path)} is damaged: {fault}. Restore it from a copy, or use another.")
        self.fault = fault


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def files(self) -> dict[str, FileRecord]:
        return self.manifest["files"]

    @property
    def index(self) -> str:
        """The name of the file that lists the tensors."""
        return self.manifest["index"] if self.manifest.get("index") in self.files else METADATA

    def find_fault(self, names: Iterable[str]) -> str | None:
        """What is wrong with the first of these files that is not as it was written."""
        return next(filter(None, map(self._fault_in, names)), None)

    def _fault_in(self, name: str) -> str | None:
        try:
            found = describe_file(self.path / name) if (self.path / name).is_file() else None
        except PermissionError as error:
            raise _unreadable(self.path / name, error) from None
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
        if found is None:
            return f"{name} is missing" + f" (copy {FROZEN}/ along with a checkpoint)" * is_shared(name)
        if found["bytes"] != self.files[name]["bytes"]:
            return f"{name} has {found['bytes']:,} bytes instead of {self.files[name]['bytes']:,}"
        return None if found == self.files[name] else f"{name} does not match its checksum"


def shared_name(record: FileRecord) -> str:
    """The path, from a checkpoint, of a file of frozen weights. Its content names it, so it never changes."""
    return f"../{FROZEN}/{record['sha256']}.distcp"


def is_shared(name: str) -> bool:
    return bool(re.fullmatch(rf"\.\./{FROZEN}/[0-9a-f]{{64}}\.distcp", name))


def _unreadable(path: Path, error: PermissionError) -> Refusal:
    return Refusal(f"{path} cannot be read: {error.strerror}. Change its permissions.")


def describe_file(path: Path) -> FileRecord:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}


def _checksum(content: dict[str, Any]) -> str:
    covered = {key: value for key, value in content.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    content = json.loads(json.dumps({"format_version": FORMAT_VERSION, **content}))  # as a reader will see it
    (folder / MANIFEST).write_text(json.dumps(content | {"checksum": _checksum(content)}, indent=1) + "\n")


def read_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint in a folder, of which only the manifest is read and checked."""
    try:
        content = json.loads((path / MANIFEST).read_bytes())
    except PermissionError as error:
        raise _unreadable(path / MANIFEST, error) from None
    except OSError as error:
        raise Damaged(path, f"{MANIFEST} cannot be read ({error.strerror})") from None
    except ValueError:
        raise Damaged(path, f"{MANIFEST} is not valid JSON") from None
    if isinstance(content, dict):
        check_format(content, path, FORMAT_VERSION)
    if not isinstance(content, dict) or content.get("checksum") != _checksum(content):
        raise Damaged(path, f"{MANIFEST} does not match its checksum")
    if step_in_name(path) not in (None, content["step"]):
        raise Damaged(path, f"it holds step {content['step']}, which is not the step in its name")
    own = [PurePosixPath(name) for name in content["files"] if not is_shared(name)]
    if any(name.is_absolute() or ".." in name.parts for name in own):
        raise Damaged(path, f"{MANIFEST} names a file outside the checkpoint")
    return Checkpoint(path, content)


def verify(path: Path) -> Checkpoint:
    """The checkpoint in a folder, after reading every byte. Raises `Damaged` unless all are as they were written."""
    checkpoint = read_checkpoint(path)
    if fault := checkpoint.find_fault(checkpoint.files):
        raise Damaged(path, fault)
    return checkpoint


def checkpoints_at(path: Path) -> list[Path]:
    """The checkpoint that a user's path names, or those of the run that it names, oldest first."""
    if not path.is_dir():
        fix = f"Give a run, or a checkpoint such as RUN/{CHECKPOINTS}/step-00000100"
        raise Refusal(f"{shown(path)} is not a folder. {fix}.")
    if step_in_name(path) is not None or (path / MANIFEST).exists() or (path / METADATA).exists():
        return [path]
    run = path.parent if path.name == CHECKPOINTS else path
    if found := list_checkpoints(run):
        return found
    if (run / RUN_FILE).exists():
        raise Refusal(f"{shown(run)} has no checkpoint. A run is saved at its end, and by {option('save_every')}.")
    fix = "To start from a model's weights, use --pretrained" if has_flags() else "Give a Loop's folder"
    raise Refusal(f"{shown(path)} is neither a run nor a checkpoint. {fix}.")
