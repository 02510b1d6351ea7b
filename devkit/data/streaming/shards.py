"""A source's files as shards that can be read apart. They follow from the files' sizes, so listing them reads nothing.

A shard is a range of bytes, with the lines, row groups or tokens that begin in it. A file that can only be read from
its start has all its documents in its first shard.
"""

import bisect
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import AnyStr

import filetype
import numpy as np

from devkit.core.errors import Refusal
from devkit.data.formats.columns import Document
from devkit.data.formats.conversation import Conversation, Labelled, Reading
from devkit.data.formats.files import RECORD_LIMIT, DataFile, unopenable
from devkit.data.formats.json_scanner import Scanner
from devkit.data.formats.records import read_records
from devkit.data.formats.registry import format_of, read_file, uncompressed
from devkit.data.sources.hf_dataset import DatasetSource
from devkit.data.sources.objects import ObjectPath
from devkit.data.sources.paths import DataPath
from devkit.data.sources.splits import Selection
from devkit.data.store.raw_tokens import read_raw_tokens
from devkit.data.store.stream import StreamLoader

# Runs store their place in the data as numbers of shards, so these must not change.
SHARD = 1 << 21  # bytes
_PARQUET_FACTOR = 8  # Each of its shards costs a reading of the footer.
_HEAD = 1 << 18  # bytes that tell whether a file can be cut


class Text(str):
    """A text file, or a piece of one. Unlike a row's text, it may be cut."""


def size_of(document: Document) -> int:
    """Characters or token ids."""
    if isinstance(document, Conversation):
        return len(str(document.messages))
    if isinstance(document, Labelled):
        return len(document.ids)
    return len(document) if isinstance(document, str | np.ndarray) else 0


class Shards:
    def __init__(self, selections: Sequence[Selection], loader: StreamLoader) -> None:
        self.name = " + ".join(each.location.name for each in selections)
        self._loader, self.column = loader, selections[0].column
        self._reading: Reading = "conversations first" if loader.chats.has_template else "text first"
        self.files = [file for each in selections for file in self._files_of(each)]
        self.is_remote = any(isinstance(file.path, ObjectPath) for file in self.files)
        self.size = sum(file.size for file in self.files)
        self._firsts = [0, *itertools.accumulate(-(-file.size // _shard_size(file)) for file in self.files)]
        self._can_cut: dict[DataPath, bool] = {}

    def __len__(self) -> int:
        return self._firsts[-1]

    def place(self, shard: int) -> tuple[DataPath, int, int]:
        """The shard's file, and its first byte and the end of its last."""
        index = bisect.bisect_right(self._firsts, shard) - 1
        file = self.files[index]
        start = (shard - self._firsts[index]) * _shard_size(file)
        return file, start, min(file.size, start + _shard_size(file))

    def documents(self, shard: int) -> Iterator[Document]:
        (file, start, stop), options = self.place(shard), self._loader.options
        self.require_unchanged(shard)
        whole, kind = DataFile(str(file), file.open, options.encoding, self._reading), format_of(file.name)
        if kind == "tokens":
            yield read_raw_tokens(file.path, start, stop, options.token_dtype, self._loader.spec.vocab_size)
        elif stop - start == file.size or not self._is_cut(file):
            for document in () if start else read_file(whole, self.column):
                yield from self._pieces(document, whole.name) if isinstance(document, Iterator) else [document]
        elif kind == "arrow":
            from devkit.data.formats import arrow

            yield from arrow.read_row_groups(whole, self.column, start, stop)
        else:
            offset, content = _lines(file, start, stop)
            name = f"{file} from byte {offset:,}" if offset else str(file)
            part = DataFile(name, partial(io.BytesIO, content), None, self._reading)
            if kind == "json":
                yield from read_records(iter(Scanner(part)), part, self.column)
            else:
                yield Text("".join(part.chunks()))

    def require_unchanged(self, shard: int) -> None:
        """For a file on disk. Each read of an object checks its version."""
        file = self.place(shard)[0]
        if not isinstance(file.path, ObjectPath) and DataPath(file.path).stamp()[-3:-1] != file.stamp()[-3:-1]:
            raise Refusal(f"{file.path} was written to since the job began. Put it back as it was.")

    def _files_of(self, selection: Selection) -> list[DataPath]:
        name, options = selection.location.name, self._loader.options
        if "[" in (selection.split or ""):
            raise Refusal(f"--split {selection.split!r} counts rows, which --stream cannot do. Drop the slice.")
        if selection.location.kind == "tokens" and not options.packing:
            raise Refusal(f"{name} holds raw tokens, which have no documents to pad. Drop --no-packing.")
        if not selection.location.is_dataset:
            return selection.files()
        dataset = selection.source(options.encoding, self._reading, (self._loader.revisions or {}).get(name))
        assert isinstance(dataset, DatasetSource)
        files = [member for file in dataset.files_to_stream() for member in file.unpacked()]
        if unknown := [file.name for file in files if format_of(file.name) in (None, "tokens")]:
            raise Refusal(f"{name} has files that only the datasets library reads ({unknown[0]}). Drop --stream.")
        return files

    def _is_cut(self, file: DataPath) -> bool:
        """Whether it is Parquet, or plain UTF-8 text or JSON Lines, whatever its name says."""
        if file not in self._can_cut:
            head, kind = _read(file, 0, min(_HEAD, file.size)), format_of(file.name)
            is_plain = not (self._loader.options.encoding or filetype.guess(head))
            is_plain = is_plain and json.detect_encoding(head).startswith("utf-8")
            if kind == "arrow":
                self._can_cut[file] = head.startswith(b"PAR1")
            elif kind == "json":
                self._can_cut[file] = is_plain and _begins_with_a_record(head)
            else:
                self._can_cut[file] = is_plain and not self._is_rendered(head.decode("utf-8-sig", "replace"))
        return self._can_cut[file]

    def _pieces(self, chunks: Iterator[str], name: str) -> Iterator[Text]:
        text = ""
        for chunk in chunks:
            text += chunk
            while len(text) > SHARD + SHARD // 16:
                if self._is_rendered(text):
                    raise Refusal(f"{name} holds rendered conversations, which --stream would cut. Give one a row.")
                yield Text(text[: (cut := _cut(text, SHARD, ("\n\n", "\n", " ")))])
                text = text[cut:]
        yield Text(text)

    def _is_rendered(self, text: str) -> bool:
        chats = self._loader.chats
        return bool(chats.has_template and chats.recogniser and chats.recogniser.wrote(text))


def _shard_size(file: DataPath) -> int:
    name, kind = file.name.lower(), format_of(file.name)
    if file.members or uncompressed(name) != name or kind not in (None, "text", "json", "arrow", "tokens"):
        return max(1, file.size)
    if kind == "arrow":
        return SHARD * _PARQUET_FACTOR if name.endswith((".parquet", ".pq")) else max(1, file.size)
    return SHARD


def _begins_with_a_record(head: bytes) -> bool:
    line, end, _ = head.lstrip().partition(b"\n")
    with suppress(ValueError, RecursionError):
        return bool(end) and isinstance(json.loads(line), dict)
    return False


def _read(file: DataPath, start: int, stop: int) -> bytes:
    if isinstance(file.path, ObjectPath):
        return file.path.read(start, stop)
    try:
        with file.open() as stream:
            stream.seek(start)
            return stream.read(stop - start)
    except OSError as error:
        raise unopenable(file, error) from error


def _lines(file: DataPath, start: int, stop: int) -> tuple[int, bytes]:
    """Where a shard of text or JSON Lines really begins, and its bytes. Both its ends move on to the next break."""
    size, is_json = stop - start, format_of(file.name) == "json"
    content = _read(file, start, min(file.size, stop + SHARD // 16))
    if is_json and start and b"\n" not in content[:size]:
        return stop, b""
    while is_json and b"\n" not in content[size:] and len(content) < min(file.size - start, 8 * RECORD_LIMIT):
        content += _read(file, start + len(content), min(file.size, start + 2 * len(content)))

    def moved(at: int) -> int:
        if is_json:
            return content.find(b"\n", at) + 1 or len(content)
        at = _cut(content, at, (b"\n\n", b"\n", b" "))
        while at < len(content) and content[at] >> 6 == 2:  # inside a character
            at += 1
        return at

    first = moved(0) if start else 0
    return start + first, content[first : moved(size)]


def _cut(text: AnyStr, at: int, breaks: Sequence[AnyStr]) -> int:
    """The end of the best break that is near after this place, or else the place itself."""
    ends = (found + len(each) for each in breaks if (found := text.find(each, at, at + SHARD // 32)) >= 0)
    return next(ends, at)
