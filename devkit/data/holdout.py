"""The rows of one source: those that are trained on, and those that validate."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import xxhash

from devkit.config.settings import DataOptions
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.sampling.conversation_rows import Answers, Conversations
from devkit.data.sampling.pair_rows import Pairs
from devkit.data.sampling.rows import Rows
from devkit.data.sources.notes import count
from devkit.data.store.stream import Stream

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
    pairs: bool = False
    document_attention: bool = False

    @classmethod
    def of(cls, options: DataOptions, least_rows: int = 1, pairs: bool = False) -> "RowShape":
        if options.seq_len is None:
            raise ValueError("seq_len is not filled in.")
        packs = options.packing and options.document_attention
        return cls(options.seq_len, packs, options.train_on, least_rows, pairs, options.document_attention)


@dataclass(frozen=True)
class Division:
    """One source's tokens. Those before `cut` train, and the rest or else `held_out` validate."""

    stream: Stream
    cut: int  # in what the stream is counted in
    held_out: Stream | None
    own_end: Stream | None = None  # what validates in place of the rest, where that was on both sides

    @property
    def end(self) -> tuple[Stream, int]:
        """The stream whose end validates, and where that starts."""
        return (self.own_end, 0) if self.own_end else (self.stream, self.cut)


def divide(stream: Stream, held_out: Stream | None, shape: RowShape, val_fraction: float | None) -> Division:
    if stream.answers is None:
        all_rows(stream, shape)
    if held_out or val_fraction == 0:
        return Division(stream, stream.length, held_out)
    if stream.answers is None:
        return Division(stream, _text_to_train_on(stream, val_fraction, shape.seq_len), None)
    return Division(stream, _conversations_to_train_on(stream, val_fraction), None)


def source_rows(division: Division, shape: RowShape, val_fraction: float | None) -> SourceRows:
    stream, cut, held_out = division.stream, division.cut, division.held_out
    validation = all_rows(held_out, shape) if held_out else None
    tail, start = division.end
    train: Rows
    end: Rows
    if stream.answers is None or stream.bounds is None:
        train, end = _text_rows(stream, shape.seq_len, cut), tail.rows(shape.seq_len, start, tail.length)
        identity = f"{stream.digest} {len(stream.tokens)} {cut} {stream.bounds is None}"
    else:
        train = _require_answers(conversation_rows(stream, shape, 0, cut, shape.least_rows), stream.name)
        end = conversation_rows(tail, shape, start, tail.length)
        if start < tail.length and (len(end) or val_fraction):
            _require_answers(end, f"The held-out end of {stream.name}")
        marks = [xxhash.xxh3_128_hexdigest(each.data) for each in (stream.bounds, stream.answers)]
        identity = f"{stream.digest} {marks} {cut} {train.is_packed} {shape.train_on}"
    if len(end):
        validation = end
    elif cut < stream.length or start < tail.length:
        say(f"No validation: what {stream.name} holds out makes no row with a target. Give --val-data.")
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()
    return SourceRows(train, validation, fingerprint, _summary(stream, train, validation))


def conversation_rows(stream: Stream, shape: RowShape, start: int, stop: int, least_rows: int = 1) -> Conversations:
    assert stream.bounds is not None and stream.answers is not None
    if shape.pairs:
        return Pairs(
            stream.tokens,
            shape.seq_len,
            stream.bounds[start : stop + 1],
            Answers(stream.answers),
            packed=shape.packs_conversations,
            document_attention=shape.document_attention,
            least_rows=least_rows,
        )
    every_token = np.concatenate([[0], stream.repeats, [len(stream.tokens)]])  # each once
    answers, bounds = Answers(stream.answers if shape.train_on == "answers" else every_token), stream.bounds
    return Conversations(
        stream.tokens, shape.seq_len, bounds[start : stop + 1], answers, shape.packs_conversations, least_rows
    )


def _conversations_to_train_on(stream: Stream, asked: float | None) -> int:
    """How many documents train. A small set keeps all: each conversation may teach something that no other does."""
    assert stream.bounds is not None
    total = len(bounds := stream.whole_bounds) - 1
    held = int(total * DEFAULT_VAL_FRACTION) if asked is None else math.ceil(round(total * asked, 9))
    if not held:
        say(_too_little(stream))
    if held == total:
        raise Refusal(
            f"--val-fraction {asked} leaves no conversation of {stream.name} for training. Change it (0 turns "
            "validation off), or give more data."
        )
    return int(np.searchsorted(stream.bounds, bounds[total - held]))


def _require_answers(rows: Conversations, name: str) -> Conversations:
    if isinstance(rows, Pairs):
        return _require_pairs(rows, name)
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
        say(f"{name}: left out {count(unanswered, 'conversation')} with no answer to train on.")
    return rows


def _require_pairs(rows: Pairs, name: str) -> Pairs:
    longer = (
        f"A row holds both answers, each after the prompt, and the longest pair needs {rows.longest:,} tokens. Raise "
        "--seq-len, as far as the model's positions allow."
    )
    if not len(rows):
        raise Refusal(f"{name} has no pair that fits --seq-len {rows.seq_len}. {longer}")
    if rows.too_long:
        say(f"warning: {name}: left out {count(rows.too_long, 'pair')} beyond --seq-len {rows.seq_len}. {longer}")
    return rows


def _too_little(stream: Stream) -> str:
    return (
        f"No validation: {DEFAULT_VAL_FRACTION:.0%} of {stream.name} is too little. Set --val-fraction or --val-data."
    )


def all_rows(stream: Stream, shape: RowShape) -> Rows:
    if stream.answers is not None:
        return _require_answers(conversation_rows(stream, shape, 0, stream.length), stream.name)
    return _text_rows(stream, shape.seq_len, stream.length)


def _text_rows(stream: Stream, seq_len: int, stop: int) -> Rows:
    if stream.bounds is not None and stream.length == 1 and len(stream.tokens) - 1 > seq_len:
        raise Refusal(
            f"{stream.name} is one document of {len(stream.tokens) - 1:,} tokens, and --no-packing would keep only "
            f"the first {seq_len}. Drop --no-packing, or give a file or a JSON line for each document."
        )
    rows = stream.rows(seq_len, 0, stop)
    if not len(rows):
        raise Refusal(
            f"{stream.name} has {count(stop, 'token')}, but one window of --seq-len {seq_len} needs "
            f"{seq_len + 1}. Give more data or a shorter --seq-len."
        )
    return rows


def _text_to_train_on(stream: Stream, asked: float | None, seq_len: int) -> int:
    """Where the training data ends."""
    cut = int(stream.length * (1 - (asked or DEFAULT_VAL_FRACTION)))
    train, validation = stream.rows(seq_len, 0, cut), stream.rows(seq_len, cut, stream.length)
    if len(train) and len(validation):
        return cut
    if asked is None:
        say(_too_little(stream))
        return stream.length
    unit, needed = ("token", f"{seq_len + 1} for one window") if stream.bounds is None else ("document", "one")
    raise Refusal(
        f"--val-fraction {asked} leaves {count(cut, unit)} of {stream.name} for training and "
        f"{stream.length - cut:,} for validation, "
        f"but each needs {needed}. Change it (0 turns validation off), or give more data."
    )


def _summary(stream: Stream, train: Rows, validation: Rows | None) -> str:
    validates = f"{f'{len(validation):,}' if validation else 'none'} for validation"
    if isinstance(train, Pairs):
        held_out = validation.pair_counts.sum() if isinstance(validation, Pairs) else 0
        return (
            f"{stream.name}: {count(int(train.pair_counts.sum()), 'pair')} in {count(len(train), 'row')} of "
            f"{train.seq_len} for training, and {held_out:,} for validation; {train.padding:.1%} of the positions "
            "are padding"
        )
    if isinstance(train, Conversations):
        return (
            f"{stream.name}: {count(stream.length - len(stream.repeats) // 2, 'conversation')}, {len(stream.tokens):,} "
            f"tokens; {count(len(train), 'packed row' if train.is_packed else 'row')} of {train.seq_len} for training "
            f"and {validates}; {train.coverage()[0]:,} tokens are trained on, and {train.padding:.1%} of the positions "
            f"are padding; {train.cut:,} cut, {train.unanswered:,} with no answer left"
        )
    row = "window" if stream.bounds is None else "row"
    documents = f"{count(stream.documents, 'document')}, " if stream.documents else ""
    tokens = stream.length if stream.bounds is None else len(stream.tokens)
    targets, available = train.coverage()
    padding = 1 - targets / (len(train) * train.seq_len)
    return (
        f"{stream.name}: {documents}{tokens:,} tokens; {count(len(train), row)} of {train.seq_len} for training and "
        f"{validates}; {targets * 1000 // max(1, available) / 10:.1f}% of the training tokens are trained on"
        + ("" if stream.bounds is None else f", and {padding:.1%} of the positions are padding")
    )
