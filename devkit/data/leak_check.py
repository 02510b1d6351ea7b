"""Keeps validation tokens out of training: copies of them, and in a branch, what its trunk had on the other side.

Tokens are known by marks: a hash of a file's first tokens, a span of it, and hashes of samples of that span. So a file
is recognised wherever it has moved, in any format and after it has grown, but text that has moved inside a file is not.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.conversation import edges_of
from devkit.data.holdout import Division
from devkit.data.sampling.conversation_rows import Conversations
from devkit.data.sampling.mix import DataMix
from devkit.data.sampling.rows import Documents, Rows, Windows
from devkit.data.sources.notes import count
from devkit.data.store.stream import Stream, join
from devkit.data.store.tokens import FileSpan, TokenFile, TokenFiles

_HEAD, _SAMPLE, _SAMPLES = 16, 256, 16  # tokens that are hashed at a file's start, and in each of a span's samples
_FILES_AT_EACH_END = 256  # that a run stores marks of. A change of the hold-out shows first beside the cut.


def extent(rows: Rows) -> tuple[TokenFiles, int, int]:
    """The tokens that the rows of one source are cut from, and where in them they start and stop."""
    assert isinstance(rows, Conversations | Documents | Windows) and isinstance(rows.tokens, TokenFiles)
    if isinstance(rows, Conversations | Documents):
        return rows.tokens, int(rows.bounds[0]), int(rows.bounds[-1])
    return rows.tokens, rows.start, rows.stop


def sources_of(sets: Iterable[Rows]) -> list[Rows]:
    return [source for rows in sets for source in (rows.sources if isinstance(rows, DataMix) else [rows])]


def make_marks(sets: Iterable[Rows]) -> list[str]:
    marks: list[str] = []
    for tokens, start, stop in map(extent, sources_of(sets)):
        spans = list(tokens.spans_of(start, stop))
        del spans[_FILES_AT_EACH_END:-_FILES_AT_EACH_END]
        marks += map(_mark, spans)
    return marks


def keep_trunks_split(
    divisions: list[Division], common: Stream | None, marks: Mapping[str, Any], validates: bool
) -> tuple[list[Division], Stream | None]:
    """A branch's sources and common validation data, with no token on another side than its trunk had it on."""
    held_out, trained, kept = _Marks(marks["held_out"]), _Marks(marks["trained"]), []
    found = [(held_out.find(each.stream), trained.find(each.stream)) for each in divisions]
    validates_apart = [each.held_out is not None and len(held_out.find(each.held_out)) for each in divisions]
    for division, (was_held, was_trained), is_apart in zip(divisions, found, validates_apart, strict=True):
        stream, cut = division.stream, division.stream.offset(division.cut)
        may_mix = (held_out.lost and not is_apart) or (trained.lost and division.cut < stream.length)
        had = marks.get("sources", {}).get(stream.name, 0)
        if (may_mix and not _is_known(stream, had, was_held, was_trained)) or held_out.has_shifted(stream):
            raise Refusal(
                f"{stream.name} has the trunk's data with other tokens or in other places, so the trunk's split cannot "
                "be found in it. Keep the trunk's files, --split and --chat-template, and put more data at their end "
                "or in other files. Or remove the rows that the trunk held out, and give the rest under another name, "
                "with --val-data or --val-fraction 0."
            )
        edges = _segments(stream, cut, was_held, was_trained)
        is_end, is_held = edges[:-1] >= cut, _overlaps(edges, was_held)
        is_validation = (is_end | is_held) & ~_overlaps(edges, was_trained)
        is_training = ~is_held & ~is_validation
        is_validation &= validates and division.held_out is None
        if (is_training == is_end).any() or (is_validation != is_end).any():
            say(f"{stream.name}: the branch keeps its trunk's split between training and validation.")
            division = _redivided(division, edges, is_training, is_validation, "its trunk held out")
        kept.append(replace(division, held_out=_untrained(division.held_out, trained)))
    return kept, _untrained(common, trained)


def _is_known(stream: Stream, had: int, was_held: np.ndarray, was_trained: np.ndarray) -> bool:
    """Whether these spans cover all of a source, or as many tokens as it had in the trunk, or all that has marks."""
    spans = np.concatenate([was_held, was_trained])
    edges = np.unique(spans)
    covered = np.diff(edges)[_overlaps(edges, spans)].sum()
    return covered >= min(had, stream.offset(stream.length)) or len(was_trained) >= 2 * _FILES_AT_EACH_END


def _untrained(validation: Stream | None, trained: "_Marks") -> Stream | None:
    """Validation data without what a trunk trained on."""
    if validation is None or not len(spans := trained.find(validation)):
        return validation
    edges = _segments(validation, 0, spans)
    rest = _take(validation, edges, ~_overlaps(edges, spans))
    if _is_empty(rest):
        raise Refusal(f"{validation.name} is to validate, but the trunk trained on it. Give other --val-data.")
    say(f"{validation.name}: only what the trunk did not train on validates.")
    return rest


def leave_out_copies(divisions: list[Division], common: Stream | None) -> list[Division]:
    """The sources without the training tokens that copy any validation tokens."""
    validation = [(each.stream, each.cut) for each in divisions]
    validation += [(stream, 0) for stream in (common, *(each.held_out for each in divisions)) if stream]
    held = (each.tokens.spans_of(each.offset(start), each.offset(each.length)) for each, start in validation)
    marks, kept = _Marks([_mark(span) for spans in held for span in spans]), []
    for division in divisions:
        stream, cut = division.stream, division.stream.offset(division.cut)
        if ((copies := marks.find(stream))[:, 0] < cut).any():
            edges = _segments(stream, cut, copies)
            is_end = edges[:-1] >= cut
            is_copy = _overlaps(edges, copies) & ~is_end
            first = next(stream.tokens.spans_of(int(edges[is_copy.argmax()]), cut))
            size = count(int(np.diff(edges)[is_copy].sum()), "token")
            say(
                f"{stream.name}: not trained on, because they copy validation data: {size}, first in {first.file.name}."
            )
            division = _redivided(division, edges, ~is_copy & ~is_end, is_end, "is validation data")
        kept.append(division)
    return kept


def holds_all(sets: Iterable[Rows], marks: Sequence[str]) -> bool:
    """Whether these rows have the tokens that release 0.2 stored these marks of, at least."""
    return set(marks) <= {mark.rpartition(" ")[0] for mark in make_marks(sets)}


class _Marks:
    def __init__(self, marks: Iterable[str]) -> None:
        self._by_head: dict[str, list[list[str]]] = defaultdict(list)
        self.lost: set[tuple[str, ...]] = set()  # the marks that `find` has found in no stream
        for head, *rest in map(str.split, marks):
            self._by_head[head].append(rest)
            self.lost.add((head, *rest))

    def has_shifted(self, stream: Stream) -> bool:
        """Whether the conversations of a lost mark are in the stream, at another place."""
        if stream.answers is None or (bounds := stream.bounds) is None:
            return False
        for _, start, stop, *hashes in self.lost:
            if len(hashes) < 2:  # One sample may be no more than a common system message.
                continue
            size = int(stop) - int(start)
            for at in bounds[np.isin(bounds + size, bounds)].tolist():
                span = next(stream.tokens.spans_of(at, at + size))
                if _sample(*span) == hashes[0] and _mark(span).split()[3:] == hashes:
                    return True
        return False

    def find(self, stream: Stream) -> np.ndarray:
        """The start and stop of each marked span in a stream's tokens."""
        found, offset = [], 0
        for file, first, last in stream.tokens.spans if self._by_head else ():
            head = _sample(file, 0, _HEAD) if len(file) else ""
            for start, stop, *hashes in self._by_head.get(head, ()):
                span = FileSpan(file, int(start), int(stop))
                # Release 0.2 stored the first sample only, which files with a long common opening share.
                fits = span.stop <= len(file) and (
                    len(hashes) > 1 or span.start or len(file) - span.stop <= len(file) // 2
                )
                if (
                    fits
                    and max(first, span.start) < min(last, span.stop)
                    and _mark(span).split()[3:][: len(hashes)] == hashes
                ):
                    self.lost.discard((head, start, stop, *hashes))
                    found.append((offset + max(first, span.start) - first, offset + min(last, span.stop) - first))
            offset += last - first
        return np.array(found, np.int64).reshape(-1, 2)


def _mark(span: FileSpan) -> str:
    file, start, stop = span
    places = range(start, stop, max(_SAMPLE, (stop - start) // _SAMPLES))
    samples = [_sample(file, at, stop) for at in (*places, max(start, stop - _SAMPLE))]
    return (
        f"{_sample(file, 0, _HEAD)} {start} {stop} {samples[0]} {xxhash.xxh3_64_hexdigest(''.join(samples).encode())}"
    )


def _sample(file: TokenFile, start: int, stop: int) -> str:
    return xxhash.xxh3_64_hexdigest(file[start : min(stop, start + _SAMPLE)].astype(np.int64).tobytes())


def _segments(stream: Stream, cut: int, *spans: np.ndarray) -> np.ndarray:
    """The edges of what can change sides: documents, or else the runs of tokens between these spans' ends."""
    if stream.bounds is not None:
        return stream.whole_bounds
    return np.unique(
        np.minimum(np.concatenate([[0, cut, stream.length], *(each.ravel() for each in spans)]), stream.length)
    )


def _overlaps(edges: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """For each segment, whether any span has a token of it."""
    begun = np.searchsorted(np.sort(spans[:, 0]), edges[1:], "left")
    return begun > np.searchsorted(np.sort(spans[:, 1]), edges[:-1], "right")


def _take(stream: Stream, edges: np.ndarray, is_taken: np.ndarray) -> Stream:
    return stream.take(edges[edges_of(is_taken)])


def _redivided(
    division: Division, edges: np.ndarray, is_training: np.ndarray, is_validation: np.ndarray, why: str
) -> Division:
    train, end = (_take(division.stream, edges, each) for each in (is_training, is_validation))
    if _is_empty(train):
        raise Refusal(f"{train.name} has nothing to train on but what {why}. Give other data.")
    return replace(division, stream=join([train, end]) if end.length else train, cut=train.length)


def _is_empty(stream: Stream) -> bool:
    return stream.length < (2 if stream.bounds is None else 1)
