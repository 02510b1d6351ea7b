"""What some tokens hold, in a form that is small enough to store and that finds them again in other data.

Hashes find a document or a passage wherever it has moved. Marks find a span to the token while it stays at its place in
its file. They take only samples, so they also serve raw tokens that are too many to read, and release 0.2 stored them.

The hash of a conversation's opening is kept with its bits inverted. So a conversation is found in one that goes on from
it, but two that only begin with the same greeting are not each other's copies.
"""

import io
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from devkit.data.sampling.conversation_rows import Answers
from devkit.data.store.hashes import FileHashes, hash_file
from devkit.data.store.stream import Stream
from devkit.data.store.tokens import FileSpan, TokenFile

SPLIT_FILE = "data-split.npz"  # in a checkpoint
MOST_TRAINED = 1 << 21  # hashes of training data that a run stores
_HEAD, _SAMPLE, _SAMPLES = 16, 256, 16  # tokens that are hashed at a file's start, and in each of a span's samples
_SPANS_AT_EACH_END = 256  # that have marks. A change of the hold-out shows first beside the cut.
LANDMARK = 1 << 24  # tokens at the end of large raw tokens, whose passages are hashed
_PROBE = 4096  # tokens that are read to look for them
_NO_SPANS = np.empty((0, 2), np.int64)


class Part(NamedTuple):
    """Some of a stream, in what that is counted in."""

    stream: Stream
    start: int = 0
    stop: int | None = None

    def spans(self) -> Iterator[FileSpan]:
        stream = self.stream
        stop = stream.length if self.stop is None else self.stop
        return stream.tokens.spans_of(stream.offset(self.start), stream.offset(stop))


@dataclass(frozen=True)
class Contents:
    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # sorted
    marks: tuple[str, ...] = ()
    is_sample: bool = False  # whether all hashes above the last were left out

    @classmethod
    def of(cls, parts: Iterable[Part], most: int | None = None) -> "Contents":
        """The hashes of all that the parts hold, whole or in part. Of more than `most`, the smallest are kept."""
        parts = list(parts)
        hashes, is_sample = _smallest((each for part in parts for each in hashes_of(part, whole_only=False)), most)
        return cls(hashes, tuple(mark for part in parts for mark in marks_of(part.spans())), is_sample)

    def joined(self, other: "Contents", most: int | None = None) -> "Contents":
        hashes, is_sample = _smallest([self.hashes, other.hashes], most)
        for each in (self, other):
            if each.is_sample:
                hashes, is_sample = hashes[hashes <= each.hashes[-1]], True
        return Contents(hashes, tuple(dict.fromkeys(self.marks + other.marks)), is_sample)

    def has(self, hashes: np.ndarray, surely: bool = False) -> np.ndarray:
        if not len(self.hashes):
            return np.zeros(len(hashes), bool)
        found = self.hashes.take(np.searchsorted(self.hashes, hashes), mode="clip") == hashes
        # Where the sample shows an overlap, what it cannot tell counts as found.
        return found | (hashes > self.hashes[-1]) if self.is_sample and not surely and found.any() else found

    def copies_in(self, stream: Stream, least: int, besides: "Contents | None" = None) -> np.ndarray:
        """The start and stop of each document that it has, and of each run of its passages of `least` tokens.

        Passages that `besides` has too do not count.
        """

        def find(file: TokenFile) -> np.ndarray:
            if file not in stream.hashes:
                return _NO_SPANS
            return self._copies(stream.hashes[file](), least, besides or Contents())

        return _locate(stream, find) if len(self.hashes) else _NO_SPANS

    def marked_in(self, stream: Stream) -> np.ndarray:
        """The start and stop of each marked span."""
        return _locate(stream, self._marked) if self.marks else _NO_SPANS

    def landmarks_in(self, stream: Stream) -> np.ndarray:
        """A span inside each copy of a landmark that it has. Probes are so close that none is missed."""

        def is_found(start: int) -> bool:
            probe = stream.tokens[start : start + _PROBE]
            return bool(self.has(hash_file(probe, np.array([0, len(probe)])).of_passages).any())

        gap = LANDMARK // 256  # Four probes in a row are too far apart for a common licence.
        starts = range(0, len(stream.tokens) - 4 * gap, LANDMARK // 2) if len(self.hashes) else ()
        found = [(at, at + 1) for at in starts if all(map(is_found, range(at, at + 4 * gap, gap)))]
        return np.array(found, np.int64).reshape(-1, 2)

    def _copies(self, file: FileHashes, least: int, besides: "Contents") -> np.ndarray:
        found = np.flatnonzero(self.has(file.of_documents) | self.has(~file.of_documents))
        found = np.append(found, file.openings[self.has(file.of_openings)])
        is_found, (starts, stops) = self.has(file.of_passages), file.passages.T
        is_found &= ~besides.has(file.of_passages, surely=True)
        is_first = np.isin(starts, file.bounds)
        run = np.cumsum(is_first | ~is_found | ~np.roll(is_found, 1))
        # What only repeats itself, such as a ruled line, counts once.
        once = np.flatnonzero(is_found)[np.unique((file.of_passages + run.astype(np.uint64))[is_found], True)[1]]
        is_found &= np.bincount(run[once], (stops - starts)[once], len(run) + 1)[run] >= least
        # A copy seldom begins and ends where passages do, so those beside it hold some of it.
        is_found |= (np.roll(is_found, 1) & ~is_first) | np.roll(is_found & ~is_first, -1)
        return np.concatenate([np.stack([file.bounds[found], file.bounds[found + 1]], 1), file.passages[is_found]])

    @cached_property
    def _marks_by_head(self) -> dict[str, list[list[str]]]:
        by_head = defaultdict(list)
        for head, *rest in map(str.split, self.marks):
            by_head[head].append(rest)
        return by_head

    def _marked(self, file: TokenFile) -> list[tuple[int, int]]:
        found = []
        for start, stop, first, *rest in self._marks_by_head.get(_sample(file, 0, _HEAD), ()):
            span = FileSpan(file, int(start), int(stop))
            if span.stop > len(file) or _sample(*span) != first:
                continue
            # Release 0.2 stored the first sample only, which files with a long common opening share.
            if _mark(span).endswith(rest[0]) if rest else span.start or span.stop >= len(file) / 2:
                found.append((span.start, span.stop))
        return found


@dataclass(frozen=True)
class Split:
    """What a run and its trunks have had on each side."""

    held_out: Contents
    trained: Contents
    sources: tuple[str, ...] = ()  # the names of those that were trained on
    unhashed: tuple[str, ...] = ()  # those of them that have left only marks
    landmarks: Contents = field(default_factory=Contents)  # by which those are known under another name

    def joined(self, other: "Split") -> "Split":
        sides = self.held_out.joined(other.held_out), self.trained.joined(other.trained, MOST_TRAINED)
        names = self.sources + other.sources, self.unhashed + other.unhashed
        return Split(*sides, *names, self.landmarks.joined(other.landmarks))


def pack_splits(**splits: Split | None) -> bytes:
    arrays: dict[str, Any] = {
        f"{name}.{side}.{key}": np.asarray(getattr(getattr(split, side), key))
        for name, split in splits.items()
        for side in (("held_out", "trained", "landmarks") if split else ())
        for key in ("hashes", "marks", "is_sample")
    }
    for name, split in splits.items():
        if split:
            arrays |= {f"{name}.sources": np.array(split.sources), f"{name}.unhashed": np.array(split.unhashed)}
    np.savez(content := io.BytesIO(), **arrays)
    return content.getvalue()


def read_split(checkpoint: Path, name: str) -> Split | None:
    """One of the splits that were packed: the run's `own`, or its `trunk`'s."""
    if not (checkpoint / SPLIT_FILE).is_file():
        return None
    with np.load(checkpoint / SPLIT_FILE) as file:
        if f"{name}.trained.hashes" not in file:
            return None
        sides = (
            Contents(file[f"{side}.hashes"], tuple(file[f"{side}.marks"].tolist()), bool(file[f"{side}.is_sample"]))
            for side in (f"{name}.held_out", f"{name}.trained", f"{name}.landmarks")
        )
        sources, unhashed = (tuple(file[f"{name}.{key}"].tolist()) for key in ("sources", "unhashed"))
        return Split(next(sides), next(sides), sources, unhashed, next(sides))


def hashes_of(part: Part, whole_only: bool) -> Iterator[np.ndarray]:
    """The hashes of the documents and passages of a part. Its ends may cut some in two."""
    for file, inside in _by_file(part.spans()):
        if file not in part.stream.hashes:
            continue
        known = part.stream.hashes[file]()
        held, sizes = np.diff(inside.count_before(known.bounds)), np.diff(known.bounds)
        may_be_cut = ~np.isin(known.bounds[:-1], known.passages[:, 0]) & (not whole_only)
        sizes[-1] -= 1  # A packed stream lacks its last end-of-text token.
        is_held = (held > 0) & (may_be_cut | (held >= sizes))
        yield from (known.of_documents[is_held], ~known.of_openings[is_held[known.openings]])
        held, sizes = np.diff(inside.count_before(known.passages))[:, 0], np.diff(known.passages)[:, 0]
        yield known.of_passages[held >= (sizes if whole_only else 1)]


def landmarks_of(streams: Iterable[Stream]) -> Contents:
    ends = (stream.tokens[-LANDMARK:] for stream in streams)
    return Contents(_smallest((hash_file(end, np.array([0, len(end)])).of_passages for end in ends), None)[0])


def marks_of(spans: Iterable[FileSpan]) -> list[str]:
    kept = list(spans)
    del kept[_SPANS_AT_EACH_END:-_SPANS_AT_EACH_END]
    return list(map(_mark, kept))


def _smallest(batches: Iterable[np.ndarray], most: int | None) -> tuple[np.ndarray, bool]:
    """The hashes in order, each once, and whether there were more than `most`."""
    kept, size, limit = [np.empty(0, np.uint64)], 0, None
    for batch in batches:
        kept.append(batch if limit is None else batch[batch < limit])
        size += len(kept[-1])
        if most and size > 2 * most:
            kept = [np.unique(np.concatenate(kept))[: most + 1]]
            size, limit = len(kept[0]), kept[0][most] if len(kept[0]) > most else None
    merged = np.unique(np.concatenate(kept))
    return merged[:most], len(merged) > (most or len(merged))


def _by_file(spans: Iterable[FileSpan]) -> Iterator[tuple[TokenFile, Answers]]:
    """Each file, with what counts the tokens that these spans have of it."""
    for file, own in itertools.groupby(spans, lambda span: span.file):
        yield file, Answers(np.array([span[1:] for span in own], np.int64).ravel())


def _locate(stream: Stream, find: Callable[[TokenFile], np.ndarray | list[tuple[int, int]]]) -> np.ndarray:
    """Spans of files, as spans of the stream's tokens."""
    found, offset = [_NO_SPANS], 0
    for file, inside in _by_file(span for span in stream.tokens.spans if span.start < span.stop):
        found.append(offset + inside.count_before(np.array(find(file), np.int64).reshape(-1, 2)))
        offset += int(inside.count_before(inside.edges[-1]))
    spans = np.concatenate(found)
    return spans[spans[:, 0] < spans[:, 1]]


def _mark(span: FileSpan) -> str:
    file, start, stop = span
    places = range(start, stop, max(_SAMPLE, (stop - start) // _SAMPLES))
    samples = [_sample(file, at, stop) for at in (*places, max(start, stop - _SAMPLE))]
    return (
        f"{_sample(file, 0, _HEAD)} {start} {stop} {samples[0]} {xxhash.xxh3_64_hexdigest(''.join(samples).encode())}"
    )


def _sample(file: TokenFile, start: int, stop: int) -> str:
    return xxhash.xxh3_64_hexdigest(file[start : min(stop, start + _SAMPLE)].astype(np.int64).tobytes())
