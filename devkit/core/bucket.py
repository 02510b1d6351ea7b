"""The objects under a URL, through fsspec. Passing errors are retried, and no listing that can change is cached."""

import os
import posixpath
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from devkit.core import durable
from devkit.core.errors import Refusal, summarise
from devkit.core.urls import without_logins

T = TypeVar("T")

PATIENCE = 30.0  # seconds for which a failing request is tried again


class Unreachable(Refusal):
    """A refusal before training. Whoever meets it later knows what is safe, and says so in a `Failure`."""

    def __init__(self, url: str, error: BaseException) -> None:
        self.reason = without_logins(summarise(error))
        super().__init__(f"{url} cannot be reached: {self.reason}. Check the network, the bucket and the credentials.")


class Stat(NamedTuple):
    size: int
    modified: float  # by the server's clock
    version: str  # another whenever the content is

    @classmethod
    def of(cls, info: dict[str, Any]) -> "Stat":
        modified = info.get("LastModified") or info.get("mtime")
        version = info.get("ETag") or info.get("generation") or ""
        return cls(info["size"], modified.timestamp() if modified else 0.0, str(version))


class Bucket:
    """Names are relative to the URL. A missing object raises FileNotFoundError, and any other fault `Unreachable`."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url
        protocol, _, self._root = url.partition("://")
        # The Hub's files are named by commit and never change. Its client would read 5 MB beyond each range.
        options = {"block_size": 1} if protocol == "hf" else {"use_listings_cache": False}
        # An instance of its own has connections of its own, so a heartbeat never queues behind an upload.
        self._fs = fsspec.filesystem(protocol, skip_instance_cache=True, **options)

    def list(self, folder: str = "") -> dict[str, Stat]:
        """Every object under a folder, at any depth."""
        start, found = self._key(folder) + "/", {}
        with suppress(FileNotFoundError):
            found = self._retry(lambda: self._fs.find(self._key(folder), detail=True))
        return {
            key.removeprefix(self._root + "/"): Stat.of(info)
            for key, info in found.items()
            # A console makes an empty object for a folder. And a name must not lead out of a local copy.
            if key.startswith(start) and not key.endswith("/") and ".." not in key.split("/")
        }

    def stat(self, name: str) -> Stat | None:
        info = self._info(name)
        return Stat.of(info) if info.get("type") == "file" else None

    def is_folder(self, name: str) -> bool:
        return self._info(name).get("type") == "directory"

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._retry(lambda: self._fs.cat_file(self._key(name), start=start, end=stop))
        return None

    def write(self, name: str, content: bytes) -> None:
        self._retry(lambda: self._fs.pipe_file(self._key(name), content))

    def upload(self, path: Path, name: str) -> None:
        self._retry(lambda: self._fs.put_file(os.fspath(path), self._key(name)))

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with durable.staging(path) as staged:
            self._retry(lambda: self._fs.get_file(self._key(name), os.fspath(staged)))

    def move(self, name: str, new_name: str) -> None:
        self._retry(lambda: self._fs.cp_file(self._key(name), self._key(new_name)))
        self.delete(name)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._retry(lambda: self._fs.rm_file(self._key(name)))

    def _info(self, name: str) -> dict[str, Any]:
        with suppress(FileNotFoundError):
            return self._retry(lambda: self._fs.info(self._key(name)))
        return {}

    def _key(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self._root, name))

    def _retry(self, request: Callable[[], T]) -> T:
        first_failure, pause = None, 0.1
        while True:
            try:
                return request()
            except FileNotFoundError:
                raise
            except Exception as error:  # Each client has errors of its own.
                first_failure = first_failure or time.monotonic()
                if isinstance(error, PermissionError) or time.monotonic() - first_failure + pause > PATIENCE:
                    raise Unreachable(self.url, error) from None
            time.sleep(pause)
            pause = min(2 * pause, 5)
