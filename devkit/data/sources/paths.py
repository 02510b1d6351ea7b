"""Where a data file lies: on disk, in a bucket, or inside a zip archive."""

import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import IO

from devkit.data.formats.files import DataFile, unopenable
from devkit.data.formats.registry import format_of
from devkit.data.sources.names import is_hidden
from devkit.data.sources.objects import AnyPath, Status


@dataclass(frozen=True)
class DataPath:
    path: AnyPath
    members: tuple[str, ...] = ()  # the way to it through an archive, and through archives inside that
    member_size: int = field(default=0, compare=False)

    def __str__(self) -> str:
        return "/".join([str(self.path), *self.members])

    @property
    def name(self) -> str:
        return self.members[-1].rpartition("/")[2] if self.members else self.path.name

    @property
    def size(self) -> int:
        return self.member_size if self.members else self._status.st_size

    @cached_property
    def real(self) -> tuple[str, ...]:
        """A key that is the same for every path that leads to this file."""
        return real_path(self.path), *self.members

    def stamp(self) -> list[str | int]:
        """The file's place, size and times. The change time catches an edit that put the modification time back."""
        status = self._status
        return [self.path.name, *self.real, status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def open(self) -> IO[bytes]:
        if not self.members:
            return self.path.open("rb")
        return _archive(DataPath(self.path, self.members[:-1]), self._status.st_ctime_ns).open(self.members[-1])

    def unpacked(self) -> Iterator["DataPath"]:
        """The files in a zip archive, or else this file itself."""
        if format_of(self.name) != "zip":
            yield self
            return
        listed = _archive(self, self._status.st_ctime_ns).infolist()
        for member in sorted(listed, key=lambda each: PurePosixPath(each.filename)):
            if not member.is_dir() and not any(map(is_hidden, PurePosixPath(member.filename).parts)):
                yield from DataPath(self.path, (*self.members, member.filename), member.file_size).unpacked()

    @cached_property
    def _status(self) -> os.stat_result | Status:
        try:
            return self.path.stat()
        except OSError as error:
            raise unopenable(self.path, error) from error


def real_path(path: AnyPath) -> str:
    return os.path.realpath(path) if isinstance(path, Path) else str(path)


@lru_cache(maxsize=4)
def _archive(place: DataPath, version: int) -> zipfile.ZipFile:
    """The open archive. It is kept, because its list of members would otherwise be read again for each of them."""
    with DataFile(str(place), place.open).open() as stream:
        if not place.members and isinstance(stream, io.BufferedReader):
            return zipfile.ZipFile(place.path if isinstance(place.path, Path) else place.open())
        copy = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the archive
        shutil.copyfileobj(stream, copy)
        return zipfile.ZipFile(copy)
