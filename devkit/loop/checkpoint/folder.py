"""A run's folder: its run.json and the checkpoints in it. Nothing here imports torch."""

import itertools
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from devkit.core import durable, lease
from devkit.core.errors import Refusal, has_flags
from devkit.core.urls import shown

FORMAT_VERSION = 2
RUN_FILE = "run.json"
LOCK_FILE = ".lock"
CHECKPOINTS = "checkpoints"
MODEL = "model"
ADAPTER = "adapter"  # of a LoRA run
DAMAGED = "damaged-"
FROZEN = "frozen"  # beside the checkpoints: the files of the weights that they have in common
MANIFEST = "manifest.json"
UNSENT = "unsent"  # in a checkpoint of rank 0's working copy, until the bucket has it
OUTDATED = "outdated"  # in a checkpoint: the validation of its step has changed the state since


class NewerFormat(Refusal):
    """Raised for what a later release wrote, which must never be taken for damage."""


def as_given(folder: Path | str) -> str:
    """A run's folder, as a message names it."""
    return f"--out {shown(folder)}" if has_flags() else shown(folder)


def another_folder() -> str:
    return "give another --out" if has_flags() else "give another folder"


def check_format(content: dict[str, Any], path: Path, known: int) -> None:
    if isinstance(version := content.get("format_version"), int) and version > known:
        raise NewerFormat(f"{path} has format {version}, and this devkit reads up to {known}. Upgrade torch-devkit.")


def read_run(path: str | Path) -> dict[str, Any]:
    """The run.json of a run's folder. The status of a job that died while `running` reads as `failed`."""
    file = Path(path) if Path(path).name == RUN_FILE else Path(path, RUN_FILE)
    abandoned = lease.is_free(file.parent / LOCK_FILE)  # first: a job writes its last status before it lets go
    try:
        record = json.loads(file.read_bytes())
    except OSError as error:
        raise Refusal(f"{path} is not a run ({file}: {error.strerror}). Give a run's folder.") from None
    except ValueError as error:
        raise Refusal(f"{file} is not valid JSON: {error}. Restore it, or run the training command again.") from None
    if isinstance(record, dict):
        check_format(record, file, FORMAT_VERSION)
    if not isinstance(record, dict) or not {"format_version", "status", "settings"} <= record.keys():
        raise Refusal(f"{file} was not written by devkit. Give a run's folder.")
    return record | {"status": "failed"} if record["status"] == "running" and abandoned else record


def write_run(folder: Path, record: dict[str, Any]) -> None:
    durable.write_text(folder / RUN_FILE, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2) + "\n")


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step:08d}"


def step_in_name(path: Path) -> int | None:
    match = re.fullmatch(r"step-([0-9]{8,})", path.name)
    return int(match[1]) if match else None


def list_checkpoints(folder: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    steps = (step_in_name(path) for path in (folder / CHECKPOINTS).glob("step-*"))
    return [checkpoint_path(folder, step) for step in sorted(step for step in steps if step is not None)]


def list_set_aside(folder: Path) -> list[Path]:
    return sorted((folder / CHECKPOINTS).glob(DAMAGED + "*"))


def set_aside(path: Path, prefix: str = DAMAGED) -> Path:
    """Keep a folder under a name that is neither resumed, pruned nor overwritten."""
    names = (path.with_name(prefix + path.name + (f"-{count}" if count > 1 else "")) for count in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def prune(folder: Path, keep: int, best_step: int | None = None) -> None:
    """Delete all checkpoints but the newest `keep` and the best, and the frozen weights that none of those needs."""
    for path in list_checkpoints(folder)[:-keep] if keep else ():
        if step_in_name(path) != best_step:
            durable.retire(path)
    if shared := list((folder / CHECKPOINTS / FROZEN).glob("*")):
        with suppress(OSError):  # A manifest that cannot be read may need any of them.
            checkpoints = [*list_checkpoints(folder), *list_set_aside(folder)]
            manifests = b"".join((path / MANIFEST).read_bytes() for path in checkpoints)
            for file in shared:
                if os.fsencode(file.name) not in manifests:
                    durable.retire(file)
