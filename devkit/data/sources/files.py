"""Sources of documents, in shards that are tokenised and cached one by one. Files are read here."""

import itertools
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, TYPE_CHECKING

from devkit.core.errors import Refusal
from devkit.data.formats.columns import Document
from devkit.data.formats.conversation import Reading
from devkit.data.formats.files import DataFile
from devkit.data.formats.registry import read_file
from devkit.data.sources.locate import Location
from devkit.data.sources.paths import DataPath

if TYPE_CHECKING:
    from datasets import ReadInstruction

# Each file is a shard of its own, but many small ones are gathered: a shard costs a folder and an open file.
_MANY_FILES, _SMALL_FILE, _GATHERED = 64, 1 << 22, 256


@dataclass(frozen=True)
class SourceShard:
    name: str
    identity: object  # JSON that changes whenever the documents may have. It needs no network.
    documents: Callable[[], Iterator[Document]]
    ends_source: Callable[[], bool] = lambda: False  # for a source that learns its length only by being read
    identity_in_format_1: object = None  # of a whole Hub dataset, whose commit of that time may be had nowhere else


class DocumentSource(ABC):
    name: str

    @abstractmethod
    def identity(self) -> object:
        """JSON that tells this source from others."""

    @abstractmethod
    def shards(self) -> Iterator[SourceShard]: ...

    @abstractmethod
    def share_read(self) -> float:
        """How far reading has come, from 0 to 1."""


class FileSource(DocumentSource):
    def __init__(
        self, location: Location, split: str, column: str | None, encoding: str | None, reading: Reading
    ) -> None:
        self.name, self.location, self.reading = location.name, location, reading
        self.split, self.column, self.encoding = split, column, encoding
        self._files = [file for name in splits_named(split) for file in location.files_of(name)]
        *offsets, self._size = itertools.accumulate((file.size for file in self._files), initial=0)
        self._offsets = dict(zip(self._files, offsets, strict=True))
        self._position = 0
        self._handle: IO[bytes] | None = None

    def identity(self) -> object:
        return [self._identity_of(self._files), self.split]

    def shards(self) -> Iterator[SourceShard]:
        if "[" in self.split:  # A slice counts rows across the files.
            yield SourceShard(self.name, self.identity(), self._read_slices)
            return
        for files in _gathered(self._files):
            name = str(files[0]) if len(files) == 1 else self.name
            yield SourceShard(name, self._identity_of(files), partial(self._read, files))

    def share_read(self) -> float:
        current = self._handle.tell() if self._handle and not self._handle.closed else 0
        return min(1.0, (self._position + current) / max(1, self._size))

    def _identity_of(self, files: Sequence[DataPath]) -> object:
        return [[file.stamp() for file in files], self.column, self.encoding, False, self.reading]  # as format 3 has it

    def _read_slices(self) -> Iterator[Document]:
        instruction = parse_split(self.split)
        rows = {name: sum(1 for _ in self._read(self.location.files_of(name))) for name in splits_named(self.split)}
        for each in instruction.to_absolute(rows):
            yield from itertools.islice(self._read(self.location.files_of(each.splitname)), each.from_, each.to)

    def _read(self, files: Iterable[DataPath]) -> Iterator[Document]:
        for file in files:
            opened = DataFile(str(file), partial(self._open, file), self.encoding, self.reading)
            yield from read_file(opened, self.column)
            self._position = self._offsets[file] + file.size

    def _open(self, file: DataPath) -> IO[bytes]:
        self._position, self._handle = self._offsets[file], file.open()
        return self._handle


def _gathered(files: Sequence[DataPath]) -> Iterator[list[DataPath]]:
    """The files of each shard. One ends after certain names, not after a count, so that a new file changes one only."""
    group: list[DataPath] = []
    for file in files:
        is_alone = len(files) <= _MANY_FILES or file.size > _SMALL_FILE
        if is_alone and group:
            yield group
        group = [file] if is_alone else [*group, file]
        if is_alone or zlib.crc32(ascii(file.name).encode()) % _GATHERED == 0:
            yield group
            group = []
    if group:
        yield group


def splits_named(split: str) -> list[str]:
    """The splits that it names: train and test, for 'train[:5%]+test'."""
    return [each.partition("[")[0].strip() for each in split.split("+")]


def parse_split(split: str) -> "ReadInstruction":
    from datasets import ReadInstruction

    try:
        instruction = ReadInstruction.from_spec(split)
        instruction.to_absolute(dict.fromkeys(re.findall(r"[\w.]+", split), 100))
    except ValueError as error:
        raise Refusal(
            f"--split {split!r} is not valid. Write it like train, 'train[:1%]' or 'train[:5000]'."
        ) from error
    return instruction
