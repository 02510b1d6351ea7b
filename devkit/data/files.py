"""Opening a data file, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from devkit.core.errors import Refusal

RECORD_LIMIT = 64_000_000  # characters in one row. A text file is streamed, so it has no limit.
_CHUNK = 1 << 18
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")

# The UTF-32 marks begin like the UTF-16 ones, so they come first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# pyarrow reports damage as ValueError or OSError, and zipfile a password as RuntimeError.
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class DataFile:
    """A file on disk or in an archive."""

    name: str
    open_raw: Callable[[], IO[bytes]]
    encoding: str | None = None

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The decompressed bytes. Damage that comes to light while they are read is refused."""
        try:
            with self.open_raw() as raw:
                yield _decompressed(raw)
        except (PermissionError, FileNotFoundError) as error:
            raise Refusal(f"{self.name} cannot be opened: {error.strerror}. Check the path and its owner.") from error
        except _DAMAGE as error:
            raise Refusal(f"{self.name} is corrupt or cut short: {error}. Copy or download it again.") from error

    def chunks(self) -> Iterator[str]:
        """The text, a bounded piece at a time, without a byte-order mark and with every line end as a line feed."""
        with self.open() as stream:
            head = stream.read(max(_CHUNK, 4096))
            encoding, mark = self._detect_encoding(head)
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
            line = 1
            for data in itertools.chain([head[len(mark) :]], iter(lambda: stream.read(_CHUNK), b""), [None]):
                try:
                    text = decoder.decode(data or b"", final=data is None)
                except UnicodeDecodeError as error:
                    raise self._undecodable(error, encoding, line) from error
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

    def _detect_encoding(self, head: bytes) -> tuple[str, bytes]:
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if head.startswith(mark):
                return encoding, mark
        if self.encoding:  # It may have been given for other files of the folder.
            is_wide = re.match(r"utf-(16|32)", codecs.lookup(self.encoding).name)
            return ("utf-8" if not is_wide and _is_plainly_utf8(head) else self.encoding), b""
        sample = head[:4096]
        if sample.startswith(b"\x93NUMPY"):
            raise Refusal(f"{self.name} is a NumPy array. Save its tokens raw: array.astype('uint32').tofile('a.bin').")
        even, odd = sample[0::2].count(0), sample[1::2].count(0)
        if even + odd <= max(1, len(sample) // 50):
            return "utf-8", b""
        # In UTF-16, spaces, line ends and Latin letters put a zero in every other byte.
        guess = "utf-16-le" if odd > even else "utf-16-be"
        # So do small 16-bit token ids, but they also give control characters.
        if min(even, odd) <= max(even, odd) // 20 and not _CONTROL.search(sample.decode(guess, "ignore")):
            return guess, b""
        raise self._not_text()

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
            f"{self.name} is binary or corrupt, not text. Give text, JSON, CSV, Parquet, Arrow or .bin tokens, with "
            "that format's extension, and unpack a tar archive first. If it is text, pass its --encoding."
        )


def _is_plainly_utf8(head: bytes) -> bool:
    """Text in another encoding is almost never valid UTF-8 beyond ASCII."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    except UnicodeDecodeError:
        return False


def record_too_long(place: str) -> Refusal:
    return Refusal(
        f"{place}: a record is over the limit of {RECORD_LIMIT:,} characters. Split it into several records, or "
        "save it as a text file, which may have any size."
    )


def _decompressed(raw: IO[bytes]) -> Any:
    """Goes by the content, because a name such as part.parquet.gz often means compression inside the format."""
    magic = raw.read(10)
    raw.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", magic):
        return bz2.open(raw)
    if magic.startswith(b"\xfd7zXZ\0"):
        return lzma.open(raw)
    if codec := {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}.get(magic[:4]):
        import pyarrow

        return pyarrow.CompressedInputStream(raw, codec)
    return raw
