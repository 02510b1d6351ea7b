"""The rows of one source: those that are trained on, and those that validate."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from devkit.config.settings import DataOptions
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.sampling.conversation_rows import Answers, Conversations
from devkit.data.sampling.rows import Rows
from devkit.data.sources.notes import count
from devkit.data.store.stream import Stream
from devkit.data.store.tokens import BLOCK, TokenFile

DEFAULT_VAL_FRACTION = 0.01


@dataclass(frozen=True)
class SourceRows:
    train: Rows
    validation: Rows | None
    fingerprint: str  # of the training rows' content, wherever the data lies
    summary: str


@dataclass(frozen=True)
class RowShape:
    """How a stream is cut into rows."""

    seq_len: int
    packs_conversations: bool  # only where they cannot see each other
    train_on: str
    least_rows: int = 1  # of packed conversations to train on

    @classmethod
    def of(cls, options: DataOptions, least_rows: int = 1) -> "RowShape":
        if options.seq_len is None:
            raise ValueError("seq_len is not filled in.")
        return cls(options.seq_len, options.packing and options.document_attention, options.train_on, least_rows)


def divide(stream: Stream, held_out: Stream | None, shape: RowShape, val_fraction: float | None) -> SourceRows:
    if stream.answers is not None:
        return _divide_conversations(stream, held_out, shape, val_fraction)
    all_rows(stream, shape)
    validation: Rows | None
    if held_out:
        cut, validation = stream.length, all_rows(held_out, shape)
    else:
        cut, validation = _hold_out_the_end(stream, val_fraction, shape.seq_len)
    train = stream.rows(shape.seq_len, 0, cut)
    identity = f"{stream.digest} {len(stream.tokens)} {cut} {stream.bounds is None}"
    return SourceRows(
        train, validation, hashlib.sha256(identity.encode()).hexdigest(), _summary(stream, train, validation)
    )


def _divide_conversations(
    stream: Stream, held_out: Stream | None, shape: RowShape, val_fraction: float | None
) -> SourceRows:
    assert stream.bounds is not None and stream.answers is not None
    cut = stream.length if held_out else _conversations_to_train_on(stream, val_fraction)
    train = _require_answers(_conversation_rows(stream, shape, 0, cut, shape.least_rows), stream.name)
    validation = all_rows(held_out, shape) if held_out else None
    if cut < stream.length:
        end, name = _conversation_rows(stream, shape, cut, stream.length), f"The held-out end of {stream.name}"
        if len(end) or val_fraction:
            validation = _require_answers(end, name)
        else:
            say(f"No validation: the last conversations of {stream.name} have no answer. Give --val-data.")
    marks = [xxhash.xxh3_128_hexdigest(each.data) for each in (stream.bounds, stream.answers)]
    identity = f"{stream.digest} {marks} {cut} {train.is_packed} {shape.train_on}"
    summary = (
        f"{stream.name}: {count(stream.length, 'conversation')}, {len(stream.tokens):,} tokens; "
        f"{count(len(train), 'packed row' if train.is_packed else 'row')} of {train.seq_len} for training and "
        f"{f'{len(validation):,}' if validation else 'none'} for validation; {train.coverage()[0]:,} tokens are "
        f"trained on, and {train.padding:.1%} of the positions are padding; {train.cut:,} cut, "
        f"{train.unanswered:,} with no answer left"
    )
    return SourceRows(train, validation, hashlib.sha256(identity.encode()).hexdigest(), summary)


def _conversation_rows(stream: Stream, shape: RowShape, start: int, stop: int, least_rows: int = 1) -> Conversations:
    assert stream.bounds is not None and stream.answers is not None
    answers = Answers(stream.answers if shape.train_on == "answers" else np.array([0, len(stream.tokens)]))
    return Conversations(
        stream.tokens, shape.seq_len, stream.bounds[start : stop + 1], answers, shape.packs_conversations, least_rows
    )


def _conversations_to_train_on(stream: Stream, asked: float | None) -> int:
    """How many conversations train. A small set keeps all: each may teach something that no other does."""
    if asked is None:
        held = int(stream.length * DEFAULT_VAL_FRACTION)
        if not held:
            say(_too_little(stream))
        return stream.length - held
    cut = stream.length - math.ceil(round(stream.length * asked, 9))
    if not cut:
        raise Refusal(
            f"--val-fraction {asked} leaves no conversation of {stream.name} for training. Change it (0 turns "
            "validation off), or give more data."
        )
    return cut


def _require_answers(rows: Conversations, name: str) -> Conversations:
    longer = f"The longest has {int(np.diff(rows.bounds).max()):,} tokens: raise --seq-len."
    if not len(rows) and rows.lost_to_cut:
        raise Refusal(f"{name} has no answer that begins within --seq-len {rows.seq_len}. {longer}")
    if not len(rows):
        raise Refusal(f"{name} has no answer to train on. Give messages of the assistant, or pass --train-on all.")
    if rows.cut or rows.lost_to_cut:
        say(
            f"warning: {name}: --seq-len {rows.seq_len} cuts the answers of {count(rows.cut, 'conversation')} short, "
            f"and leaves {rows.lost_to_cut:,} more with none. {longer}"
        )
    if unanswered := rows.unanswered - rows.lost_to_cut:
        say(f"warning: {name}: left out {count(unanswered, 'conversation')} with no answer.")
    return rows


def _too_little(stream: Stream) -> str:
    return (
        f"No validation: {DEFAULT_VAL_FRACTION:.0%} of {stream.name} is too little. Set --val-fraction or --val-data."
    )


def warn_of_copies(train: Sequence[Stream], held_out: Sequence[Stream]) -> None:
    """Finds a validation file that is among the training files under another name, or in another format.

    Someone who made such a copy may mean it, as for a trial that should overfit.
    """

    def samples(file: TokenFile) -> list[list[int]]:
        return [file[start : start + BLOCK].tolist() for start in (0, len(file) // 2, max(0, len(file) - BLOCK))]

    by_length: dict[int, list[TokenFile]] = {}
    for file in (file for stream in held_out for file in stream.tokens.files if len(file)):
        by_length.setdefault(len(file), []).append(file)
    for file in (file for stream in train for file in stream.tokens.files):
        for held in by_length.get(len(file), ()):
            if file[:16].tolist() == held[:16].tolist() and samples(file) == samples(held):
                say(
                    f"warning: {held.name} is to validate, but {file.name} has the same tokens and is trained on. The "
                    "validation loss will not show overfitting. Remove one of them, or validate on other data."
                )
                return


def all_rows(stream: Stream, shape: RowShape) -> Rows:
    seq_len = shape.seq_len
    if stream.answers is not None:
        return _require_answers(_conversation_rows(stream, shape, 0, stream.length), stream.name)
    if stream.bounds is not None and stream.length == 1 and len(stream.tokens) - 1 > seq_len:
        raise Refusal(
            f"{stream.name} is one document of {len(stream.tokens) - 1:,} tokens, and --no-packing would keep only "
            f"the first {seq_len}. Drop --no-packing, or give a file or a JSON line for each document."
        )
    rows = stream.rows(seq_len, 0, stream.length)
    if not len(rows):
        raise Refusal(
            f"{stream.name} has {count(stream.length, 'token')}, but one window of --seq-len {seq_len} needs "
            f"{seq_len + 1}. Give more data or a shorter --seq-len."
        )
    return rows


def _hold_out_the_end(stream: Stream, asked: float | None, seq_len: int) -> tuple[int, Rows | None]:
    """Where the training data ends, and the validation rows after it."""
    if asked == 0:
        return stream.length, None
    cut = int(stream.length * (1 - (asked or DEFAULT_VAL_FRACTION)))
    train, validation = stream.rows(seq_len, 0, cut), stream.rows(seq_len, cut, stream.length)
    if len(train) and len(validation):
        return cut, validation
    if asked is None:
        say(_too_little(stream))
        return stream.length, None
    unit, needed = ("token", f"{seq_len + 1} for one window") if stream.bounds is None else ("document", "one")
    raise Refusal(
        f"--val-fraction {asked} leaves {count(cut, unit)} of {stream.name} for training and "
        f"{stream.length - cut:,} for validation, "
        f"but each needs {needed}. Change it (0 turns validation off), or give more data."
    )


def _summary(stream: Stream, train: Rows, validation: Rows | None) -> str:
    row = "window" if stream.bounds is None else "row"
    documents = f"{count(stream.documents, 'document')}, " if stream.documents else ""
    tokens = stream.length if stream.bounds is None else len(stream.tokens)
    targets, available = train.coverage()
    padding = 1 - targets / (len(train) * train.seq_len)
    return (
        f"{stream.name}: {documents}{tokens:,} tokens; {count(len(train), row)} of {train.seq_len} for training and "
        f"{f'{len(validation):,}' if validation else 'none'} for validation; "
        f"{targets * 1000 // max(1, available) / 10:.1f}% of the training tokens are trained on"
        + ("" if stream.bounds is None else f", and {padding:.1%} of the positions are padding")
    )
