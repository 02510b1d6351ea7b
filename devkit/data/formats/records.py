"""Documents from records: the rows of any format that gives a dict or a string for each."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.chat_schemas import holds_conversations, read_row
from devkit.data.formats.columns import (
    IDS,
    MASK,
    Document,
    choose_column,
    matching_columns,
    note_labels,
    token_row,
    wants_ids,
)
from devkit.data.formats.conversation import TOLERANT
from devkit.data.formats.files import DataFile
from devkit.data.formats.json_scanner import Number, Record
from devkit.data.formats.pairs import read_pair

SAMPLE = 1000  # the records whose keys are the file's columns
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ABSENT = object()


def read_records(records: Iterator[Record], file: DataFile, wanted: str | None) -> Iterator[Document]:
    """The text, token ids or conversation in each record. Each comes with the line that a refusal names."""
    sample = list(itertools.islice(records, SAMPLE))
    rows, records = [record for _, record in sample], itertools.chain(sample, records)
    names = list(dict.fromkeys(key for row in rows if isinstance(row, dict) for key in row))
    if file.reading == "pairs" or holds_conversations(rows, names, wanted, file.reading, file.name):
        shares_lines = len(sample) > 1 and sample[0][0] == sample[1][0]
        for number, (line, record) in enumerate(records, 1):
            place = f"{file.name}, {f'record {number}' if shares_lines else f'line {line}'}"
            yield read_pair(record, place) if file.reading == "pairs" else read_row(record, wanted, place, file.reading)
        return
    if wanted is None and {"role", "content"} <= set(names) and not matching_columns(names, None):
        raise Refusal(f'{file.name} holds single messages. Write each conversation as {{"messages": [...]}}.')
    column, strays = _column_of(sample, names, wanted, file.name), 0
    filled = (row for row in rows if isinstance(row, dict) and _cell(row, column, file.name) is not _ABSENT)
    usual_keys = {key for row in filled for key in row}
    for number, (line, record) in enumerate(records):
        cell = record.get(column) if type(record) is dict else record
        if type(cell) is not str:
            cell = _cell(record, column, f"{file.name}, line {line}")
        if isinstance(cell, str):
            yield without_surrogates(cell)
        elif cell is not _ABSENT and cell is not None:
            yield _ids(cell, record, column, f"{file.name}, line {line}")
        else:  # A writer may leave out a null, but text under another key must not vanish.
            if cell is _ABSENT and (key := _stray_key(record, usual_keys)):
                strays += 1
                # The first row may be a header. Release 0.2 passed over one such row anywhere.
                if strays == 1 and (wanted or not number or file.reading in TOLERANT.values()):
                    say(f"{file.name}, line {line} has {key!r} and no {column!r}, so it is not read as a document.")
                elif wanted is None:
                    raise Refusal(
                        f"{file.name}, line {line}: the row has no {column!r} as others do, but has {key!r}. Give all "
                        f"rows the same key, or pass --text-column {column} to leave these out."
                    )
            yield None


def without_surrogates(text: str) -> str:
    if text.isascii() or not _SURROGATE.search(text):
        return text
    say("The data has halves of surrogate pairs, which are not characters. Each is read as U+FFFD.")
    return _SURROGATE.sub("\ufffd", text)


def _stray_key(record: dict[str, Any], usual_keys: set[str]) -> str | None:
    """The unusual key that is likeliest to hold this record's text."""
    keys = [
        key for key, value in record.items() if key not in usual_keys and type(value) in (str, list, dict) and value
    ]
    return max(keys, key=lambda key: len(str(record[key])), default=None)


def _column_of(sample: list[Record], names: list[str], wanted: str | None, name: str) -> str:
    if wants_ids(names, wanted) and not any(isinstance(_cell(each, IDS, name), str) for _, each in sample):
        note_labels(names, name)
        return IDS
    if not names or matching_columns(names, wanted) or (wanted and wanted.partition(".")[0] in names):
        return wanted or "text"
    return names[choose_column(names, wanted, f"{name}, line {sample[0][0]}")]


def _cell(record: Any, column: str, place: str) -> Any:
    """The record's value in that column. A dot in the column's name leads into an inner object."""
    if not isinstance(record, dict):
        if record is None or type(record) is str:
            return record
        raise Refusal(f'{place}: {str(record)[:40]} is not a document. Write each as {{"text": "..."}} or a string.')
    keys = list(record)
    if matching_columns(keys, column):
        return record[keys[choose_column(keys, column, place)]]
    outer, _, inner = column.partition(".")
    return _cell(record[outer], inner, place) if inner and isinstance(record.get(outer), dict) else _ABSENT


def _ids(cell: Any, record: dict[str, Any], column: str, place: str) -> np.ndarray:
    if not (
        isinstance(cell, list)
        and all(type(item) is int or (type(item) is Number and len(item) < 12 and item.isdigit()) for item in cell)
    ):
        raise Refusal(
            f"{place}: {column!r} holds a {type(cell).__name__}, not text or token ids. The columns are: "
            f"{', '.join(map(repr, record))}. Name one that holds text with --text-column."
        )
    mask = record.get(MASK)
    kept = np.array([item not in ("0", "0.0", False) for item in mask]) if isinstance(mask, list) else None
    return token_row(np.fromiter(map(int, cell), np.int64), kept, place)
