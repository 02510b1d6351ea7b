"""Keeps each document on one side, training or validation.

Where data is on both, the first of these decides: the side that a trunk had it on, validation data that the user named,
and then training. So holding out the end of a source never costs more training data than that end.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.contents import MOST_TRAINED, Contents, Part, Split, hashes_of, landmarks_of, marks_of
from devkit.data.formats.conversation import edges_of
from devkit.data.holdout import Division
from devkit.data.sampling.conversation_rows import Conversations
from devkit.data.sampling.mix import DataMix
from devkit.data.sampling.rows import Documents, Rows, Windows
from devkit.data.sources.notes import count
from devkit.data.store.stream import Stream
from devkit.data.store.tokens import TokenFiles

_LEAST_COPY = 1024  # tokens of a long document. Fewer may be no more than a common licence.


def extent(rows: Rows) -> tuple[TokenFiles, int, int]:
    """The tokens that the rows of one source are cut from, and where in them they start and stop."""
    assert isinstance(rows, Conversations | Documents | Windows) and isinstance(rows.tokens, TokenFiles)
    if isinstance(rows, Conversations | Documents):
        return rows.tokens, int(rows.bounds[0]), int(rows.bounds[-1])
    return rows.tokens, rows.start, rows.stop


def sources_of(sets: Iterable[Rows]) -> list[Rows]:
    return [source for rows in sets for source in (rows.sources if isinstance(rows, DataMix) else [rows])]


def holds_all(sets: Iterable[Rows], marks: Sequence[str]) -> bool:
    """Whether these rows have the tokens that release 0.2 stored these marks of, at least."""
    own = (mark for tokens, *span in map(extent, sources_of(sets)) for mark in marks_of(tokens.spans_of(*span)))

    def contents(marks: Iterable[str]) -> set[tuple[int, str]]:
        return {(int(stop) - int(start), sample) for _, start, stop, sample, *_ in map(str.split, marks)}

    return contents(marks) <= contents(own)


def split_of(divisions: Sequence[Division], common: Stream | None) -> Split:
    held_out = [*_named(divisions, common), *(Part(*each.end) for each in divisions)]
    sides = Contents.of(held_out), Contents.of(map(_training, divisions), MOST_TRAINED)
    unhashed = [each for each in divisions if not each.stream.hashes]
    names = (tuple(each.stream.name for each in chosen) for chosen in (divisions, unhashed))
    validating = (each.stream for each in unhashed if each.held_out or each.own_end or each.cut < each.stream.length)
    return Split(*sides, next(names), next(names), landmarks_of(validating))


def separate(
    divisions: Sequence[Division], common: Stream | None, trunk: Split | None, holds_out: bool
) -> tuple[list[Division], Stream | None]:
    """The sources and any common validation data, with nothing on both sides. Ends validate if it `holds_out`."""
    if trunk:
        divisions, common = [_as_in_trunk(each, trunk, holds_out) for each in divisions], _untrained(common, trunk)
    named = Contents.of(_named(divisions, common))
    divisions = [_without_copies(each, named) for each in divisions]
    in_ends = Contents.of(Part(*each.end) for each in divisions)
    if not len(in_ends.hashes):
        return divisions, common
    trained = (hashes for each in divisions for hashes in hashes_of(_training(each), whole_only=True))
    shared = [in_ends.hashes[:0], *(hashes[in_ends.has(hashes) | in_ends.has(~hashes)] for hashes in trained)]
    on_both_sides = Contents(np.unique(np.concatenate(shared)))
    return [_with_clean_end(each, on_both_sides) for each in divisions], common


def without(stream: Stream, contents: Contents) -> Stream:
    """The stream without its copies of these contents. It may be left empty."""
    if not len(copies := _copies(stream, contents)):
        return stream
    edges = _segments(stream, 0, copies)
    return _take(stream, edges, ~_overlaps(edges, copies))


def _named(divisions: Sequence[Division], common: Stream | None) -> list[Part]:
    return [Part(stream) for stream in (common, *(each.held_out for each in divisions)) if stream]


def _training(division: Division) -> Part:
    return Part(division.stream, 0, division.cut)


def _copies(stream: Stream, contents: Contents) -> np.ndarray:
    return np.concatenate([contents.marked_in(stream), contents.copies_in(stream, _LEAST_COPY)])


class _Sides(NamedTuple):
    edges: np.ndarray  # of a stream's segments. The others have a value for each segment.
    was_held: np.ndarray
    was_trained: np.ndarray
    is_in_place: np.ndarray


def _sides(stream: Stream, cut: int, trunk: Split) -> _Sides:
    found = [trunk.held_out.marked_in(stream), trunk.trained.marked_in(stream)]
    # A held-out end may be short, so any passage of it counts, unless it is as common as a licence.
    found += [trunk.held_out.copies_in(stream, 0, trunk.trained), trunk.trained.copies_in(stream, _LEAST_COPY)]
    edges = _segments(stream, cut, *found)
    held, trained, has_held, has_trained = (_overlaps(edges, spans) for spans in found)
    is_in_place = held | trained  # Only marks know where in a document or a passage the trunk's cut lay.
    return _Sides(edges, held | (has_held & ~is_in_place), trained | (has_trained & ~is_in_place), is_in_place)


def _as_in_trunk(division: Division, trunk: Split, holds_out: bool) -> Division:
    stream, cut = division.stream, division.stream.offset(division.cut)
    edges, was_held, was_trained, is_in_place = _sides(stream, cut, trunk)
    is_apart = division.held_out is not None and len(trunk.held_out.marked_in(division.held_out))
    is_lost = trunk.held_out.marks and not (is_apart or was_held.any() or was_trained.all())
    has_its_name = stream.name in (trunk.unhashed if stream.hashes else trunk.sources)
    if is_lost and (has_its_name or (_overlaps(edges, trunk.landmarks.landmarks_in(stream)) & ~is_in_place).any()):
        raise Refusal(
            f"{stream.name} is the trunk's data with changes, so what the trunk held out cannot be found: of release "
            "0.2's data and of large raw tokens only places are known. Give the trunk's data as it was, and new data "
            "in other files."
        )
    is_end = edges[:-1] >= cut
    # Where nothing has moved, copies of training data in the end stay as unused as they were, so the rows are the same.
    has_moved = not (was_held & is_in_place & is_end).any()
    is_training = ~was_held & (~is_end | (was_trained if has_moved else is_in_place))
    is_validation = (is_end | was_held) & ~was_trained & (holds_out and division.held_out is None)
    if (is_training == is_end).any() or (is_validation != is_end).any():
        say(f"{stream.name}: the branch keeps its trunk's split between training and validation.")
        division = _retrained(division, edges, is_training, "its trunk held out")
        division = replace(division, own_end=_take(stream, edges, is_validation))
    return replace(division, held_out=_untrained(division.held_out, trunk))


def _untrained(validation: Stream | None, trunk: Split) -> Stream | None:
    """Validation data without what a trunk trained on."""
    if validation is None:
        return None
    edges, _, was_trained, _ = _sides(validation, 0, trunk)
    if not was_trained.any():
        return validation
    if _is_empty(rest := _take(validation, edges, ~was_trained)):
        raise Refusal(f"{validation.name} is to validate, but the trunk trained on it. Give other --val-data.")
    say(f"{validation.name}: only what the trunk did not train on validates.")
    return rest


def _without_copies(division: Division, validation: Contents) -> Division:
    stream, cut = division.stream, division.stream.offset(division.cut)
    if not ((copies := _copies(stream, validation))[:, 0] < cut).any():
        return division
    edges = _segments(stream, cut, copies)
    is_training = edges[:-1] < cut
    is_copy = _overlaps(edges, copies) & is_training
    say(f"{stream.name}: not trained on, because they copy validation data: {_described(stream, edges, is_copy)}.")
    end = division.own_end or _take(stream, edges, ~is_training)
    return replace(_retrained(division, edges, is_training & ~is_copy, "is validation data"), own_end=end)


def _with_clean_end(division: Division, trained: Contents) -> Division:
    stream, start = division.end
    if start == stream.length:
        return division
    cut, copies = stream.offset(start), trained.copies_in(stream, _LEAST_COPY)
    edges = _segments(stream, cut, copies)
    is_end = edges[:-1] >= cut
    if not (is_copy := _overlaps(edges, copies) & is_end).any():
        return division
    say(f"{stream.name}: not validated on, because they copy training data: {_described(stream, edges, is_copy)}.")
    return replace(division, own_end=_take(stream, edges, is_end & ~is_copy))


def _described(stream: Stream, edges: np.ndarray, is_chosen: np.ndarray) -> str:
    first = next(stream.tokens.spans_of(int(edges[is_chosen.argmax()]), len(stream.tokens)))
    return f"{count(int(np.diff(edges)[is_chosen].sum()), 'token')}, first in {first.file.name}"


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


def _retrained(division: Division, edges: np.ndarray, is_training: np.ndarray, why: str) -> Division:
    stream = division.stream
    if (is_training == (edges[:-1] < stream.offset(division.cut))).all():
        return division
    if _is_empty(train := _take(stream, edges, is_training)):
        raise Refusal(f"{stream.name} has nothing to train on but what {why}. Give other data.")
    return replace(division, stream=train, cut=train.length)


def _is_empty(stream: Stream) -> bool:
    return stream.length < (2 if stream.bounds is None else 1)
