"""Sources of documents: files that are read here, and datasets that the datasets library loads."""

import itertools
import os
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from devkit.core.errors import Refusal
from devkit.data.files import DataFile
from devkit.data.locate import Location, format_of, is_data_file, is_hidden, split_name
from devkit.data.read_csv import read_csv
from devkit.data.read_json import read_json

Document = str | Iterator[str] | None  # a text file comes in chunks, and a null row as None
Note = Callable[[str], None]


class Source(ABC):
    name: str

    @abstractmethod
    def identity(self) -> Any:
        """JSON that changes whenever the documents may have. It needs no network."""

    @abstractmethod
    def documents(self, note: Note) -> Iterator[Document]: ...

    @abstractmethod
    def share_read(self) -> float:
        """How far `documents` has come, from 0 to 1."""


class FileSource(Source):
    def __init__(self, location: Location, split: str | None, column: str | None, encoding: str | None) -> None:
        self.name, self.location = location.name, location
        self.split, self.column, self.encoding = split or "train", column, encoding
        self._sizes = {path: stat(path).st_size for part in self._parts() for path in files_of(location, part)}
        self._finished = 0
        self._handle: IO[bytes] | None = None

    def identity(self) -> Any:
        return [stamps(list(self._sizes)), self.split, self.column, self.encoding]

    def documents(self, note: Note) -> Iterator[Document]:
        if "[" not in self.split:
            for part in self._parts():
                yield from self._read(part, note)
            return
        rows = {part: sum(1 for _ in self._read(part, note)) for part in self._parts()}
        self._finished = 0
        for part in parse_split(self.split).to_absolute(rows):
            yield from itertools.islice(self._read(part.splitname, note), part.from_, part.to)

    def share_read(self) -> float:
        current = self._handle.tell() if self._handle and not self._handle.closed else 0
        return min(1.0, (self._finished + current) / max(1, sum(self._sizes.values())))

    def _parts(self) -> list[str]:
        return [part.partition("[")[0].strip() for part in self.split.split("+")]

    def _read(self, split: str, note: Note) -> Iterator[Document]:
        for path in files_of(self.location, split):
            yield from read_file(DataFile(str(path), partial(self._open, path), self.encoding), self.column, note)
            self._finished += self._sizes[path]

    def _open(self, path: Path) -> IO[bytes]:
        self._handle = path.open("rb")
        return self._handle


def read_file(file: DataFile, column: str | None, note: Note) -> Iterator[Document]:
    """A table gives a document for each row. Any other file is one document."""
    match format_of(file.name):
        case "json":
            return read_json(file, column, note)
        case "csv":
            return read_csv(file, column, note)
        case "parquet" | "arrow" as kind:
            from devkit.data import read_arrow  # only these formats pay for importing pyarrow

            return (read_arrow.read_parquet if kind == "parquet" else read_arrow.read_arrow)(file, column)
        case "zip":
            return _read_zip(file, column, note)
        case "tokens":
            raise Refusal(f"{file.name} is in an archive, but raw tokens are read in place. Unpack it first.")
    if column:
        note(f"warning: {file.name} is read as plain text, without --text-column. Name a table .csv, .tsv or .jsonl.")
    return iter([file.chunks()])


def _read_zip(file: DataFile, column: str | None, note: Note) -> Iterator[Document]:
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        for member in sorted(archive.namelist(), key=PurePosixPath):
            path = PurePosixPath(member)
            if member.endswith("/") or any(map(is_hidden, path.parts)):
                continue
            if is_data_file(path):
                inner = DataFile(f"{file.name}/{member}", partial(archive.open, member), file.encoding)
                yield from read_file(inner, column, note)
            else:
                note(f"{file.name}/{member} is not a data file and is left out.")


def files_of(location: Location, split: str) -> Sequence[Path]:
    splits = location.splits or {"train": list(location.files)}
    if split_name(split) not in splits:
        raise Refusal(f"{location.name} has no split {split!r}. Give --split one of: {', '.join(splits)}.")
    return splits[split_name(split)]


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


def stat(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise Refusal(f"{path} cannot be opened: {error.strerror}. Check the path and its owner.") from error


def stamps(files: Sequence[Path]) -> list[Any]:
    """The change time catches an edit that kept the size and put the modification time back."""
    found = ((path, stat(path)) for path in files)
    return [[path.name, str(path.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns] for path, s in found]
