"""Opening a data file, whatever its compression, encoding and line ends."""

import bz2
import codecs
import collections
import gzip
import io
import itertools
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
_CHUNK = 1 << 18
_LFS_POINTER = re.compile(rb"version https://\S+/spec/v1\r?\n(ext-.*\n)*oid sha256:")
# pyarrow reports damage as ValueError or OSError, and zipfile a password as RuntimeError.
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)


def _open_lz4(raw: IO[bytes]) -> Any:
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
    legacy: bool = False  # whether to read it as release 0.1 did, faults included
    reading: Reading = "text only"

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The decompressed bytes. Damage that comes to light while they are read is refused."""
        try:
            with self.open_raw() as raw:
                head = raw.read(HEAD)
                raw.seek(0)
                if not self.legacy:
                    refuse_lfs_pointer(self.name, head)
                # By the content, because a name such as part.parquet.gz often means compression inside the format.
                compression = filetype.match(head, _COMPRESSIONS)
                yield _DECOMPRESSORS[compression.extension](raw) if compression else raw
        except (PermissionError, FileNotFoundError) as error:
            raise unopenable(self.name, error) from error
        except _DAMAGE as error:
            raise Refusal(f"{self.name} is corrupt or cut short: {error}. Copy or download it again.") from error

    def chunks(self) -> Iterator[str]:
        """The text, a bounded piece at a time, without a byte-order mark and with every line end as a line feed."""
        return self._decoded(counts_lines=False)

    def _decoded(self, *, counts_lines: bool) -> Iterator[str]:
        with self.open() as stream:
            head = stream.read(max(_CHUNK, HEAD))
            encoding = self._encoding_of(head)
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
            line = 1
            for data in itertools.chain([head], iter(lambda: stream.read(_CHUNK), b""), [None]):
                try:
                    text = decoder.decode(data or b"", final=data is None)
                except UnicodeDecodeError as error:
                    if not counts_lines:  # Counting takes as long as decoding, so it is left to a second reading.
                        collections.deque(self._decoded(counts_lines=True), maxlen=0)
                    raise self._undecodable(error, encoding.removesuffix("-sig"), line) from error
                if counts_lines:
                    line += text.count("\n")
                yield text

    def lines(self) -> Iterator[str]:
        number, unfinished = 1, ""
        for chunk in self.chunks():
            *finished, rest = chunk.split("\n")
            for line in finished:
                yield unfinished + line + "\n"
                unfinished = ""
            number += len(finished)
            unfinished += rest
            if len(unfinished) > RECORD_LIMIT:
                raise record_too_long(f"{self.name}, line {number}")
        if unfinished:
            yield unfinished

    def _encoding_of(self, head: bytes) -> str:
        found, sample = json.detect_encoding(head), head[:HEAD]
        if found in ("utf-8-sig", "utf-16", "utf-32"):  # It has a byte-order mark.
            return found
        if self.encoding:  # It may have been given for other files of the folder.
            is_wide = re.match(r"utf-(16|32)", codecs.lookup(self.encoding).name)
            return "utf-8" if not is_wide and _is_plainly_utf8(head) else self.encoding
        if sample.count(0) <= max(1, len(sample) // 50):
            return "utf-8"
        import charset_normalizer

        # So many zeros are UTF-16 or not text. Of a few letters, both byte orders look alike.
        readings = charset_normalizer.from_bytes(sample, cp_isolation=["utf_16_le", "utf_16_be"], threshold=1)
        if not readings:
            raise self._not_text()
        return min(readings, key=lambda each: (each.chaos, codecs.lookup(each.encoding).name != found)).encoding

    def _undecodable(self, error: UnicodeDecodeError, encoding: str, line: int) -> Refusal:
        if encoding == "utf-8" and b"\0" in error.object:
            return self._not_text()
        line += len(re.findall(r"\r\n?|\n", error.object[: error.start].decode(encoding, "ignore")))
        return Refusal(
            f"{self.name}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {encoding.upper()}. Pass "
            "the file's encoding, such as --encoding cp1252 (Western Windows), cp1251, shift_jis or gb18030."
        )

    def _not_text(self) -> Refusal:
        return Refusal(
            f"{self.name} is binary or corrupt, not text. Give text, JSON, CSV, Parquet, Arrow or tokens (.bin, .npy), "
            "with that format's extension, and unpack a tar archive first. If it is text, pass its --encoding."
        )


def _is_plainly_utf8(head: bytes) -> bool:
    """Text in another encoding is almost never valid UTF-8 beyond ASCII."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    except UnicodeDecodeError:
        return False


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
