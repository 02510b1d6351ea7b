"""Opening a data file, whatever its compression, encoding and line ends."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import filetype

from devkit.core.errors import Refusal
from devkit.data.formats.conversation import Reading

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

RECORD_LIMIT = 64_000_000  # characters in one row. A text file is streamed, so it has no limit.
HEAD = 4096  # the bytes that tell what a file is
_CHUNK = _HEAD_OF_TEXT = 1 << 18
_LFS_POINTER = re.compile(rb"version https://\S+/spec/v1\r?\n(ext-.*\n)*oid sha256:")
# pyarrow reports damage as ValueError or OSError, and zipfile a password as RuntimeError.
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)


def _open_lz4(raw: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return pyarrow.CompressedInputStream(raw, "lz4")


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),  # as in `zstd --long=31`
    "lz4": _open_lz4,
}
_COMPRESSIONS = [filetype.get_type(ext=extension) for extension in _DECOMPRESSORS]


@dataclass(frozen=True)
class DataFile:
    """A file on disk or in an archive."""

    name: str
    open_raw: Callable[[], IO[bytes]]
    encoding: str | None = None
    reading: Reading = "text first"

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The decompressed bytes. Damage that comes to light while they are read is refused."""
        try:
            with self.open_raw() as raw:
                head = raw.read(HEAD)
                raw.seek(0)
                refuse_lfs_pointer(self.name, head)
                # By the content, because a name such as part.parquet.gz often means compression inside the format.
                compression = filetype.match(head, _COMPRESSIONS)
                yield _DECOMPRESSORS[compression.extension](raw) if compression else raw
        except (PermissionError, FileNotFoundError) as error:
            raise unopenable(self.name, error) from error
        except _DAMAGE as error:
            raise Refusal(f"{self.name} is corrupt or cut short: {error}. Copy or download it again.") from error

    def chunks(self) -> Iterator[str]:
        """The text, a bounded chunk at a time."""
        with self._text() as text:
            yield from iter(partial(text.read, _CHUNK), "")

    def lines(self) -> Iterator[str]:
        with self._text() as text:
            for number, line in enumerate(iter(partial(text.readline, RECORD_LIMIT + 2), ""), 1):
                if len(line) > RECORD_LIMIT + 1:
                    raise record_too_long(f"{self.name}, line {number}")
                yield line

    @contextmanager
    def _text(self, errors: str = "strict") -> Iterator[IO[str]]:
        """The open text, without a byte-order mark and with every line end as a line feed."""
        with self.open() as stream:
            buffered = io.BufferedReader(stream, _HEAD_OF_TEXT)
            encoding = self._codec(buffered.peek())
            try:
                yield io.TextIOWrapper(buffered, encoding, errors)
            except UnicodeError as error:
                with self._text("replace") as text:
                    line = next((number for number, each in enumerate(text, 1) if "\ufffd" in each), 1)
                raise Refusal(
                    f"{self.name}, line {line}: the text is not valid {encoding.removesuffix('-sig').upper()}. Pass "
                    "the file's encoding, such as --encoding cp1252 (Western Windows), cp1251, shift_jis or utf-16-le."
                ) from error

    def _codec(self, head: bytes) -> str:
        """--encoding is for the files of a folder that are neither marked nor plainly UTF-8."""
        if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
            return marked
        if self.encoding and (head.isascii() or "\ufffd" in head.decode(errors="replace")[: _HEAD_OF_TEXT // 4]):
            return self.encoding
        if head[:HEAD].count(0) > max(1, len(head[:HEAD]) // 50):
            raise Refusal(
                f"{self.name} is binary or corrupt, or else UTF-16 or UTF-32 without a byte-order mark. Give text, "
                "JSON, CSV, Parquet, Arrow or tokens (.bin, .npy), with that format's extension, and unpack a tar "
                "archive first. If it is text, pass its encoding, such as --encoding utf-16-le."
            )
        return "utf-8"


def refuse_lfs_pointer(name: str, head: bytes) -> None:
    if _LFS_POINTER.match(head):
        raise Refusal(f"{name} is a Git LFS pointer, not the data itself. Fetch that with `git lfs pull` in its clone.")


def unopenable(name: object, error: OSError) -> Refusal:
    return Refusal(f"{name} cannot be opened: {error.strerror}. Check the path and its owner.")


def record_too_long(place: str) -> Refusal:
    return Refusal(
        f"{place}: a record is over the limit of {RECORD_LIMIT:,} characters. Split it into several records, or "
        "save it as a text file, which may have any size."
    )
