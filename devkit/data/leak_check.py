"""Recognises, in a branch's data, the tokens that its trunk trained on or held out.

A run stores a few marks and not the tokens, so a file is recognised wherever it has moved, but text that has moved
inside a file is not.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from devkit.data.sampling.conversation_rows import Conversations
from devkit.data.sampling.mix import DataMix
from devkit.data.sampling.rows import Documents, Rows, Windows
from devkit.data.store.tokens import TokenFile, TokenFiles

_HEAD, _SAMPLE = 16, 256  # tokens that are hashed: at a file's start, and at a span's
_FILES_AT_EACH_END = 8  # A change of the hold-out moves the cut, so it shows first in the files beside that.


class _Span(NamedTuple):
    file: TokenFile
    start: int
    stop: int


def extent(rows: Rows) -> tuple[TokenFiles, int, int]:
    """The tokens that the rows of one source are cut from, and where in them they start and stop."""
    assert isinstance(rows, Conversations | Documents | Windows) and isinstance(rows.tokens, TokenFiles)
    if isinstance(rows, Conversations | Documents):
        return rows.tokens, int(rows.bounds[0]), int(rows.bounds[-1])
    return rows.tokens, rows.start, rows.stop


def make_marks(sets: Iterable[Rows]) -> list[str]:
    marks = []
    for rows in sources_of(sets):
        spans = list(_spans(rows))
        del spans[_FILES_AT_EACH_END:-_FILES_AT_EACH_END]
        marks += [f"{_head(file)} {start} {stop} {_sample(file, start, stop)}" for file, start, stop in spans]
    return marks


def find_marked(sets: Iterable[Rows], marks: Sequence[str]) -> str | None:
    """The name of the first data in these rows that has some of the marked tokens."""
    parsed = [(head, int(start), int(stop), sample) for head, start, stop, sample in map(str.split, marks)]
    for rows in sources_of(sets):
        for span in _spans(rows):
            own_head = _head(span.file)
            for head, start, stop, sample in parsed:
                overlaps = max(start, span.start) < min(stop, span.stop)
                if head == own_head and overlaps and sample == _sample(span.file, start, stop):
                    return span.file.name
    return None


def sources_of(sets: Iterable[Rows]) -> list[Rows]:
    return [source for rows in sets for source in (rows.sources if isinstance(rows, DataMix) else [rows])]


def _spans(rows: Rows) -> Iterator[_Span]:
    tokens, start, stop = extent(rows)
    for file in tokens.files:
        span = _Span(file, max(0, start), min(len(file), stop))
        if span.start < span.stop:
            yield span
        start, stop = start - len(file), stop - len(file)


def _head(file: TokenFile) -> str:
    return _sample(file, 0, _HEAD)


def _sample(file: TokenFile, start: int, stop: int) -> str:
    return xxhash.xxh3_64_hexdigest(file[start : min(stop, start + _SAMPLE)].astype(np.int64).tobytes())
