"""The rows of one source: those that are trained on, and those that validate."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.data.columns import Note
from devkit.data.notes import count
from devkit.data.rows import Rows
from devkit.data.stream import Stream
from devkit.data.tokens import BLOCK, TokenFile

DEFAULT_VAL_FRACTION = 0.01


@dataclass(frozen=True)
class Divided:
    train: Rows
    validation: Rows | None
    fingerprint: str  # of the training rows' content, wherever the data lies
    summary: str


def divide(stream: Stream, held_out: Stream | None, settings: Settings, say: Note) -> Divided:
    assert settings.seq_len is not None
    all_rows(stream, settings.seq_len)
    validation: Rows | None
    if held_out:
        cut, validation = stream.length, all_rows(held_out, settings.seq_len)
    else:
        cut, validation = _hold_out_the_end(stream, settings.val_fraction, settings.seq_len, say)
    train = stream.rows(settings.seq_len, 0, cut)
    identity = f"{stream.digest} {len(stream.tokens)} {cut} {settings.packing}"
    return Divided(
        train, validation, hashlib.sha256(identity.encode()).hexdigest(), _summary(stream, train, validation)
    )


def warn_of_copies(train: Sequence[Stream], held_out: Sequence[Stream], say: Note) -> None:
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


def all_rows(stream: Stream, seq_len: int) -> Rows:
    rows = stream.rows(seq_len, 0, stream.length)
    if not len(rows):
        raise Refusal(
            f"{stream.name} has {count(stream.length, 'token')}, but one window of --seq-len {seq_len} needs "
            f"{seq_len + 1}. Give more data or a shorter --seq-len."
        )
    return rows


def _hold_out_the_end(stream: Stream, asked: float | None, seq_len: int, say: Note) -> tuple[int, Rows | None]:
    """Where the training data ends, and the validation rows after it."""
    if asked == 0:
        return stream.length, None
    cut = int(stream.length * (1 - (asked or DEFAULT_VAL_FRACTION)))
    train, validation = stream.rows(seq_len, 0, cut), stream.rows(seq_len, cut, stream.length)
    if len(train) and len(validation):
        return cut, validation
    if asked is None:
        say(
            f"No validation: {DEFAULT_VAL_FRACTION:.0%} of {stream.name} is too little. "
            "Set --val-fraction or --val-data."
        )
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
