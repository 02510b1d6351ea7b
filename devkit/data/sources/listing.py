"""The files that a folder or a pattern holds, without those that runs have written there."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import TypeVar

from fsspec.utils import glob_translate

from devkit.core.errors import Refusal
from devkit.core.urls import checked_place, is_bucket
from devkit.data.sources.names import is_hidden
from devkit.data.sources.objects import AnyPath, ObjectPath
from devkit.models.config.hub import cache_folder

P = TypeVar("P", Path, ObjectPath)

_WILDCARD = re.compile(r"[*?[]")
_DEFAULT_OUT = re.compile(r".*/runs/[^/]+-[0-9a-f]{8}")
_WRITTEN_BY_A_RUN = re.compile(
    r"run\.json|metrics\.(jsonl|csv)|wandb(\.json)?|checkpoints|model|adapter|tensorboard|profile|against-\w+"
)


def path_of(name: str) -> AnyPath:
    return ObjectPath.of(checked_place(name)) if is_bucket(name) else Path(os.path.expanduser(name))


def is_pattern(name: str) -> bool:
    return bool(_WILDCARD.search(name)) and not os.path.exists(os.path.expanduser(name))


def base_of(pattern: P) -> P:
    """The folder in which a pattern's wildcards begin."""
    for folder in pattern.parents:
        if not _WILDCARD.search(str(folder)):
            return folder
    raise Refusal(f"{pattern} has a wildcard in its bucket's name. Name each bucket.")


def _walk(folder: Path, skips: Callable[[Path, Collection[str]], bool]) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise Refusal(f"{error.filename} cannot be listed: {error.strerror}. Check its permissions.") from error

    found: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited or skips(Path(parent), [*folders, *names]):
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        found += (Path(parent, name) for name in names if not is_hidden(name))
    return sorted(found)


def files_in(base: Path, out: str | None, pattern: Path | None = None) -> tuple[list[Path], list[Path]]:
    """What lies under `base` or matches `pattern`, and the folders left out for being those of runs or of the cache.

    The files must be the same before a run has written anything as at its resume.
    """
    own = {_real(cache_folder()), _real(out) if out else ""}
    outputs = []

    def is_output(folder: Path, names: Collection[str]) -> bool:
        if folder != base and (_is_run(names) or _real(folder) in own or _DEFAULT_OUT.fullmatch(_real(folder))):
            outputs.append(folder)
            return True
        return False

    @cache
    def lies_in_output(folder: Path) -> bool:
        if folder in (base, folder.parent):
            return False
        return is_output(folder, os.listdir(folder)) or lies_in_output(folder.parent)

    if pattern:
        matches = (Path(match) for match in glob.glob(str(pattern), recursive=True) if not os.path.isdir(match))
        found = sorted(path for path in matches if not lies_in_output(path.parent))
    else:
        found = _walk(base, is_output)
    if _real(base) in own or ((base / "run.json").exists() and (base / "checkpoints").exists()):
        found = [path for path in found if not _WRITTEN_BY_A_RUN.fullmatch(path.relative_to(base).parts[0])]
    return found, outputs


def objects_in(
    base: ObjectPath, out: str | None, pattern: ObjectPath | None = None
) -> tuple[list[ObjectPath], list[ObjectPath]]:
    """The objects under `base` or that match `pattern`, and the runs' folders that are left out."""
    listed, depth = base.objects(), len(base.parts)
    names: dict[ObjectPath, set[str]] = defaultdict(set)  # in each folder
    for path in listed:
        for level in range(depth, len(path.parts)):
            names[ObjectPath(path.parts[:level])].add(path.parts[level])
    own = path_of(out) if out else None
    runs = {folder for folder in names if folder == own or _is_run(names[folder])}
    outputs = runs - {base}
    matches = re.compile(glob_translate("/".join(pattern.parts[depth:])) if pattern else "").match

    def is_data(path: ObjectPath) -> bool:
        way = path.parts[depth:]
        is_written = (base in runs and _WRITTEN_BY_A_RUN.fullmatch(way[0])) or outputs.intersection(path.parents)
        is_passed_over = any(part.startswith(".") if pattern else is_hidden(part) for part in way)
        return bool(matches("/".join(way))) and not is_written and not is_passed_over

    return list(filter(is_data, listed)), sorted(outputs)


def _is_run(names: Collection[str]) -> bool:
    return "run.json" in names and any(name in names for name in ("metrics.jsonl", "checkpoints", ".lock"))


def _real(path: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(path))
