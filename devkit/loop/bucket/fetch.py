"""Local copies of what lies in a bucket, for reading. They have the bucket's layout. Nothing here imports torch."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from devkit.core import durable, lease
from devkit.core.bucket import Bucket, Stat
from devkit.core.errors import Refusal
from devkit.core.urls import checked_place, copy_of, is_url, shown
from devkit.loop.bucket.lease import TICKETS
from devkit.loop.checkpoint.folder import LOCK_FILE, MANIFEST, MODEL, RUN_FILE, read_run
from devkit.loop.checkpoint.manifest import Damaged, checkpoints_at, read_checkpoint
from devkit.loop.report.metrics import FILE_NAME

Wanted = Literal["records", "model", "newest", "all"]


def fetched(place: str | Path, wanted: Wanted = "records") -> Path:
    """A path as it is. For a URL, a local copy of the runs, the checkpoint or the model there.

    The records are each run.json, metrics.jsonl and manifest. "newest" adds the newest whole checkpoint, and "all"
    every checkpoint. "model" adds the export of a finished run, or else is "newest".
    """
    if not is_url(place := checked_place(place)):
        return Path(place)
    url = place.removesuffix("/" + RUN_FILE).removesuffix("/" + FILE_NAME)
    bucket, path = Bucket(url), copy_of(url)
    if not (objects := bucket.list()):
        raise Refusal(f"There is nothing at {url}. Give the URL of a run, or of one of its checkpoints.")
    _mirror(bucket, path, objects, (RUN_FILE, FILE_NAME, MANIFEST))
    for name, stat in objects.items():
        if Path(name).parent.name == TICKETS and (path / name).parent.parent.is_dir():
            lease.show_as_held(path / Path(name).parent.parent / LOCK_FILE, stat.modified)
    if wanted == "model" and "adapter_config.json" in objects:
        return fetched(url.rpartition("/")[0], wanted)  # Its run has the merged model.
    if wanted == "model" and "config.json" in objects:
        with suppress(FileNotFoundError):
            bucket.download(f"../{RUN_FILE}", path.parent / RUN_FILE)
        _mirror(bucket, path, objects)
    elif wanted == "model" and f"{MODEL}/config.json" in objects and read_run(path)["status"] == "finished":
        fetched(f"{url}/{MODEL}", "model")
    elif wanted != "records":
        for checkpoint in reversed(checkpoints_at(path)):
            with suppress(Damaged):  # Whoever reads the copy finds that out.
                if not download_checkpoint(checkpoint, afresh=wanted == "all") and wanted != "all":
                    break
    return path


def download_checkpoint(path: Path, share: slice = slice(None), afresh: bool = False) -> str | None:
    """Make a share of the files of a checkpoint's local copy whole. Returns what is wrong with one, if that fails."""
    bucket = Bucket(shown(path))
    with suppress(FileNotFoundError):
        bucket.download(MANIFEST, path / MANIFEST)
    checkpoint = read_checkpoint(path)
    for name in sorted(checkpoint.files)[share]:
        fault = "it was not read" if afresh else checkpoint.find_fault([name])
        for _ in range(2):  # once more, for bytes that were spoilt on their way
            if fault:
                durable.erase(path / name)
                with suppress(FileNotFoundError):
                    bucket.download(name, path / name)
                fault = checkpoint.find_fault([name])
        if fault:
            return fault
    return None


def _mirror(bucket: Bucket, path: Path, objects: dict[str, Stat], only: tuple[str, ...] = ()) -> None:
    """Make the local files, or those with certain names, the same as the bucket's."""
    for file in list(path.rglob("*")):
        is_ours = file.name in only if only else not file.name.startswith(durable.PARTIAL)
        if is_ours and file.is_file() and file.relative_to(path).as_posix() not in objects:
            durable.erase(file.parent if file.name == MANIFEST else file)
    for name, stat in objects.items():
        file = path / name
        # The bucket's times are in whole seconds, which is too coarse for the small files that change often.
        if file.name in only if only else not file.exists() or (file.stat().st_size, file.stat().st_mtime) != stat:
            with suppress(FileNotFoundError):  # A live job has pruned it.
                bucket.download(name, file)
                os.utime(file, (stat.modified, stat.modified))
