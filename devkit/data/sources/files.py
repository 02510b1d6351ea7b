"""Sources of documents, in parts that are tokenised and cached one by one. Files are read here."""

import itertools
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from devkit.core.errors import Refusal
from devkit.data.formats.columns import Document, Note
from devkit.data.formats.conversation import Reading
from devkit.data.formats.csv import read_csv
from devkit.data.formats.files import DataFile
from devkit.data.formats.json import read_json
from devkit.data.sources.locate import Location
from devkit.data.sources.names import format_of
from devkit.data.sources.paths import DataPath

# Each file is a part of its own, but many small ones are gathered: a part costs a folder and an open file.
_MANY_FILES, _SMALL_FILE, _GATHERED = 64, 1 << 22, 256
_CHECKSUM_LIST = re.compile(r"(([0-9a-fA-F]{32,128} [ *]\S.*|(MD5|SHA\d+) \(.+\) = [0-9a-f]{32,128})(\n+|\Z))+")


@dataclass(frozen=True)
class Part:
    name: str
    identity: Any  # JSON that changes whenever the documents may have. It needs no network.
    documents: Callable[[Note], Iterator[Document]]
    ends_source: Callable[[], bool] = lambda: False  # for a source that learns its length only by being read


class Source(ABC):
    name: str
    reading: Reading

    @abstractmethod
    def identity(self) -> Any:
        """JSON that tells this source from others."""

    @abstractmethod
    def parts(self) -> Iterator[Part]: ...

    @abstractmethod
    def share_read(self) -> float:
        """How far reading has come, from 0 to 1."""

    def _as_read(self, identity: list[Any]) -> list[Any]:
        """What is read as text only keeps the identity that it had before there was another way."""
        return identity if self.reading == "text only" else [*identity, self.reading]


class FileSource(Source):
    def __init__(
        self,
        location: Location,
        split: str,
        column: str | None,
        encoding: str | None,
        legacy: bool = False,
        reading: Reading = "text only",
    ) -> None:
        self.name, self.location, self.reading = location.name, location, reading
        self.split, self.column, self.encoding, self.legacy = split, column, encoding, legacy
        self._files = [file for name in splits_named(split) for file in location.files_of(name)]
        *offsets, self._size = itertools.accumulate((file.size for file in self._files), initial=0)
        self._offsets = dict(zip(self._files, offsets, strict=True))
        self._position = 0
        self._handle: IO[bytes] | None = None

    def identity(self) -> Any:
        return [self._identity_of(self._files), self.split]

    def parts(self) -> Iterator[Part]:
        if "[" in self.split:  # A slice counts rows across the files.
            yield Part(self.name, self.identity(), self._read_slices)
            return
        for files in [self._files] if self.legacy else _gathered(self._files):
            name = str(files[0]) if len(files) == 1 else self.name
            yield Part(name, self._identity_of(files), partial(self._read, files))

    def share_read(self) -> float:
        current = self._handle.tell() if self._handle and not self._handle.closed else 0
        return min(1.0, (self._position + current) / max(1, self._size))

    def _identity_of(self, files: Sequence[DataPath]) -> Any:
        return self._as_read([[file.stamp() for file in files], self.column, self.encoding, self.legacy])

    def _read_slices(self, note: Note) -> Iterator[Document]:
        instruction = parse_split(self.split)
        rows = {
            name: sum(1 for _ in self._read(self.location.files_of(name), note)) for name in splits_named(self.split)
        }
        for each in instruction.to_absolute(rows):
            yield from itertools.islice(self._read(self.location.files_of(each.splitname), note), each.from_, each.to)

    def _read(self, files: Iterable[DataPath], note: Note) -> Iterator[Document]:
        for file in files:
            opened = DataFile(str(file), partial(self._open, file), self.encoding, self.legacy, self.reading)
            yield from read_file(opened, self.column, note)
            self._position = self._offsets[file] + file.size

    def _open(self, file: DataPath) -> IO[bytes]:
        self._position, self._handle = self._offsets[file], file.open()
        return self._handle


def _gathered(files: Sequence[DataPath]) -> Iterator[list[DataPath]]:
    """A group ends after certain names and not after a count, so that one more file changes one group only."""
    group: list[DataPath] = []
    for file in files:
        if len(files) <= _MANY_FILES or file.size > _SMALL_FILE:
            if group:
                yield group
            yield [file]
            group = []
            continue
        group.append(file)
        if zlib.crc32(ascii(file.name).encode()) % _GATHERED == 0:
            yield group
            group = []
    if group:
        yield group


def read_file(file: DataFile, column: str | None, note: Note) -> Iterator[Document]:
    """A table gives a document for each row. Any other file is one document."""
    match format_of(file.name):
        case "json":
            return read_json(file, column, note)
        case "csv":
            return read_csv(file, column, note)
        case "parquet" | "arrow" as kind:
            from devkit.data.formats import arrow

            return (arrow.read_parquet if kind == "parquet" else arrow.read_arrow)(file, column, note)
    return _read_text(file, column, note)


def _read_text(file: DataFile, column: str | None, note: Note) -> Iterator[Document]:
    chunks = file.chunks()
    first = next(chunks)
    if not file.legacy and _CHECKSUM_LIST.fullmatch(first.rpartition("\n")[0] or first):
        note(f"{file.name} is a list of checksums, and is left out.")
        return
    if column:
        note(f"warning: {file.name} is read as plain text, without --text-column. Name a table .csv, .tsv or .jsonl.")
    yield itertools.chain([first], chunks)


def splits_named(split: str) -> list[str]:
    """train and test, for 'train[:5%]+test'."""
    return [each.partition("[")[0].strip() for each in split.split("+")]


def parse_split(split: str) -> Any:
    from datasets import ReadInstruction

    try:
        instruction = ReadInstruction.from_spec(split)
        instruction.to_absolute(dict.fromkeys(re.findall(r"[\w.]+", split), 100))
    except ValueError as error:
        raise Refusal(
            f"--split {split!r} is not valid. Write it like train, 'train[:1%]' or 'train[:5000]'."
        ) from error
    return instruction
