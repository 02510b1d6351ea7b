"""Writes that a crash or a full disk cannot leave half done."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from devkit.core.errors import causes

PARTIAL = ".partial-"  # the prefix of whatever is not yet written, or not yet deleted
_REPLACED = ".replaced-"  # the prefix of a folder while another takes its name
_guards: dict[Path, Callable[[], None]] = {}


@contextmanager
def guarded(folder: Path, check: Callable[[], None]) -> Iterator[None]:
    """A block in which nothing is staged, published or retired under `folder` unless `check()` returns."""
    _guards[key := folder.absolute()] = check
    try:
        yield
    finally:
        del _guards[key]


def check_held(path: Path) -> None:
    """Raise if `path` lies in a guarded folder that this process has lost. Call it before any other kind of write."""
    for folder, check in list(_guards.items()):
        if path.absolute().is_relative_to(folder):
            check()


def partial_path(path: Path) -> Path:
    """An unused name beside `path`, and so on the same filesystem."""
    check_held(path)
    return path.with_name(f"{PARTIAL}{path.name}-{uuid.uuid4().hex[:8]}")


def sync(path: Path) -> None:
    """Force a file, or the list of names in a folder, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some filesystems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def publish(staged: Path, path: Path, *, replaces_folder: bool = False) -> None:
    """Give a finished file or folder its name, once all of it is on the disk.

    No rename replaces a folder, so with `replaces_folder` a kill can leave neither in place: see `restore_replaced`.
    """
    check_held(path)
    for entry in (*staged.rglob("*"), staged):
        sync(entry)
    check_held(path)  # The sync may have taken long.
    old = path.with_name(_REPLACED + path.name) if replaces_folder and path.is_dir() else None
    if old:
        erase(old)
        path.rename(old)
    staged.replace(path)
    sync(path.parent)
    if old:
        erase(old)


def restore_replaced(folder: Path) -> None:
    """Undo a `publish` in `folder` that was killed half way. Only the holder of the run's lock may call this."""
    for old in folder.glob(_REPLACED + "*"):
        if (path := old.with_name(old.name.removeprefix(_REPLACED))).exists():
            erase(old)
        else:
            old.rename(path)


@contextmanager
def staging(path: Path, *, replaces_folder: bool = False) -> Iterator[Path]:
    """A place to write to, which becomes `path` if the block ends well, and is erased otherwise."""
    staged = partial_path(path)
    try:
        yield staged
        publish(staged, path, replaces_folder=replaces_folder)
    finally:
        erase(staged)


def write_text(path: Path, text: str) -> None:
    """Write a file so that a reader, or a restart after a crash, finds either the old one or the whole new one."""
    with staging(path) as staged:
        staged.write_text(text, encoding="utf-8")


def erase(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def retire(path: Path) -> None:
    """Delete a folder so that no part of it is ever seen under its name."""
    erase(path.rename(partial_path(path)))


def erase_partials(folder: Path) -> None:
    """Clear away what a killed job left. Only the holder of the run's lock may call this."""
    for leftover in folder.glob(PARTIAL + "*"):
        erase(leftover)


def explain(error: BaseException) -> str:
    """The system's own reason for a failed write, which torch wraps in errors that do not state it."""
    if (cause := next((each for each in causes(error) if isinstance(each, OSError)), None)) is None:
        return str(error)
    return f"the disk is full ({cause.strerror})" if cause.errno == errno.ENOSPC else cause.strerror or str(cause)
