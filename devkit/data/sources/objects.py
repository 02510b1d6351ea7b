"""Objects in a bucket or on the Hub, with as much of `Path` as the readers of data use."""

import io
import os
import zlib
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from devkit.core.bucket import Bucket, Stat
from devkit.core.errors import Refusal

_FIRST_REQUEST, _LARGEST_REQUEST = 1 << 18, 1 << 23  # bytes


class Status(NamedTuple):
    """As `os.stat` has it. Both times are a hash of the object's version."""

    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int


@lru_cache
def _client(url: str, process: int) -> Bucket:
    """One for each process, because s3fs hangs after a fork."""
    return Bucket(url)


@dataclass(frozen=True, order=True)
class ObjectPath:
    parts: tuple[str, ...]  # such as "s3:/", the bucket, and the parts of the key
    listed: Stat | None = field(default=None, compare=False)

    @classmethod
    def of(cls, url: str) -> "ObjectPath":
        scheme, _, rest = url.partition("://")
        return cls((f"{scheme}:/", *rest.split("/")))

    def __str__(self) -> str:
        return "/".join(self.parts)

    def __truediv__(self, name: str) -> "ObjectPath":
        return ObjectPath((*self.parts, *name.split("/")))

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parent(self) -> "ObjectPath":
        return ObjectPath(self.parts[: max(2, len(self.parts) - 1)])

    @property
    def parents(self) -> list["ObjectPath"]:
        return [ObjectPath(self.parts[:depth]) for depth in range(len(self.parts) - 1, 1, -1)]

    def with_name(self, name: str) -> "ObjectPath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "ObjectPath":
        return self.with_name(PurePosixPath(self.name).with_suffix(suffix).name)

    def found(self) -> "ObjectPath | None":
        """The object as it is now, or None if there is none."""
        stat = self._bucket.stat(self._key) if self._key else None
        return stat and ObjectPath(self.parts, stat)

    def is_file(self) -> bool:
        return bool(self.listed or self.found())

    def is_dir(self) -> bool:
        return self._bucket.is_folder(self._key)

    def objects(self) -> list["ObjectPath"]:
        """Those under this folder at any depth, in the order in which paths sort."""
        listed = self._bucket.list(self._key).items()
        return sorted(ObjectPath((*self.parts[:2], *key.split("/")), stat) for key, stat in listed)

    def stat(self) -> Status:
        if (stat := self.listed or self._bucket.stat(self._key)) is None:
            raise self._changed()
        return Status(stat.size, version := zlib.crc32(stat.version.encode()), version)

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BufferedReader(_Reader(self), _LARGEST_REQUEST)

    def read_bytes(self) -> bytes:
        return self.read(0, self.stat().st_size)

    def read(self, start: int, stop: int, checks_version: bool = True) -> bytes:
        """These bytes of the object as it was listed. Refuses if it has been replaced or deleted."""
        content = self._bucket.read(self._key, start, stop) if start < stop else b""
        if content is None or len(content) != stop - start:
            raise self._changed()
        if checks_version and self.listed and ObjectPath(self.parts).stat() != self.stat():
            raise self._changed()
        return content

    def download(self, path: Path) -> None:
        self._bucket.download(self._key, path)

    @property
    def _bucket(self) -> Bucket:
        return _client("/".join(self.parts[:2]), os.getpid())

    @property
    def _key(self) -> str:
        return "/".join(self.parts[2:])

    def _changed(self) -> Refusal:
        return Refusal(f"{self} was replaced or deleted since the job began. Put it back, and run the command again.")


AnyPath = Path | ObjectPath


class _Reader(io.RawIOBase):
    """Requests grow while reading goes on in order, so that a look at a header or a footer costs little."""

    def __init__(self, path: ObjectPath) -> None:
        self._path, self._size = path, path.stat().st_size
        self._position, self._request = 0, _FIRST_REQUEST

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("it is shorter than its format allows")
        if position != self._position:
            self._position, self._request = position, _FIRST_REQUEST
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._request, self._size - self._position))
        if count:
            buffer[:count] = self._path.read(self._position, self._position + count)
        self._position, self._request = self._position + count, min(2 * self._request, _LARGEST_REQUEST)
        return count
