"""Documents from JSON Lines or JSON. Both are streamed, and either may have the other's extension."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from devkit.core.errors import Refusal
from devkit.data.formats.columns import (
    IDS,
    MASK,
    Document,
    Note,
    choose_column,
    matching_columns,
    note_labels,
    token_row,
    wants_ids,
)
from devkit.data.formats.files import DataFile
from devkit.data.formats.json_chats import read_conversations
from devkit.data.formats.json_scanner import Number, Record, Scanner

_SAMPLE = 1000  # the records whose keys are the file's columns
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_USUAL_WRAPPERS = {"data", "dataset", "documents", "docs", "entries", "examples", "items", "records", "rows", "train"}
_ABSENT = object()


def read_json(file: DataFile, wanted: str | None, note: Note) -> Iterator[Document]:
    records = iter(Scanner(file))
    sample, column = list(itertools.islice(records, _SAMPLE)), wanted
    if (conversations := read_conversations(file, sample, records, wanted, note)) is not None:
        yield from conversations
        return
    if len(sample) == 1 and isinstance(sample[0][1], dict):
        line, whole = sample[0]
        inner, column = _unwrapped(whole, wanted, file, note)
        sample = [(line, record) for record in inner]
    column = _column_of(sample, column, file.name, note)
    strays = _Strays(file, sample, column, wanted is not None, note)
    for line, record in itertools.chain(sample, records):
        text = record.get(column) if type(record) is dict else record
        if type(text) is not str:
            cell = _cell(record, column, f"{file.name}, line {line}")
            if cell is _ABSENT:
                strays.check(line, record)
            if not isinstance(cell, str):
                yield (
                    None if cell is _ABSENT or cell is None else _ids(cell, record, column, f"{file.name}, line {line}")
                )
                continue
            text = cell
        if not text.isascii() and _SURROGATE.search(text):
            note(f"{file.name} has halves of surrogate pairs, which are not characters. Each is read as U+FFFD.")
            text = _SURROGATE.sub("\ufffd", text)
        yield text


def _column_of(sample: list[Record], wanted: str | None, name: str, note: Note) -> str:
    names = list(dict.fromkeys(key for _, record in sample if isinstance(record, dict) for key in record))
    if wants_ids(names, wanted) and not any(isinstance(_cell(each, IDS, name), str) for _, each in sample):
        note_labels(names, name, note)
        return IDS
    if not names or matching_columns(names, wanted) or (wanted and wanted.partition(".")[0] in names):
        return wanted or "text"
    return names[choose_column(names, wanted, f"{name}, line {sample[0][0]}")]


def _cell(record: Any, column: str, place: str) -> Any:
    """A dot in the column's name leads into an inner object."""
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
        isinstance(cell, list) and all(type(item) is Number and len(item) < 12 and item.isdigit() for item in cell)
    ):
        raise Refusal(
            f"{place}: {column!r} holds a {type(cell).__name__}, not text or token ids. The columns are: "
            f"{', '.join(map(repr, record))}. Name one that holds text with --text-column."
        )
    mask = record.get(MASK)
    kept = np.array([item not in ("0", "0.0", False) for item in mask]) if isinstance(mask, list) else None
    return token_row(np.fromiter(map(int, cell), np.int64), kept, place)


class _Strays:
    """Rows that lack the column. A writer may leave out a null, but text under another key must not vanish."""

    def __init__(self, file: DataFile, sample: list[Record], column: str, is_named: bool, note: Note) -> None:
        self._file, self._column, self._is_named, self._note = file, column, is_named, note
        self._sample = sample
        self._usual_keys: set[str] | None = None
        self._count = 0

    def check(self, line: int, record: dict[str, Any]) -> None:
        name, column = self._file.name, self._column
        if self._usual_keys is None:
            rows = (each for _, each in self._sample if isinstance(each, dict))
            self._usual_keys = {key for each in rows if _cell(each, column, name) is not _ABSENT for key in each}
        others = [key for key, value in record.items() if key not in self._usual_keys and _may_be_text(value)]
        if self._file.legacy or not others:
            return
        self._count += 1
        key = max(others, key=lambda each: len(str(record[each])))
        if self._count == 1:  # One such row is often a header.
            self._note(f"warning: {name}, line {line} has {key!r} and no {column!r}. Such rows are left out.")
        elif not self._is_named:
            raise Refusal(
                f"{name}, line {line}: the row has no {column!r} as others do, but has {key!r}. Give all rows the "
                f"same key, or pass --text-column {column} to leave these out."
            )


def _may_be_text(value: Any) -> bool:
    return type(value) in (str, list, dict) and bool(value)


def _unwrapped(whole: dict[str, Any], wanted: str | None, file: DataFile, note: Note) -> tuple[list[Any], str | None]:
    """The records in a file that is one object, and their column."""
    keys = list(whole)
    outer, _, inner = (wanted or "").partition(".")
    if inner and wanted not in whole and isinstance(whole.get(outer), list | dict):
        if isinstance(whole[outer], list):
            return whole[outer], inner
        return _unwrapped(whole[outer], inner, file, note)
    wrappers = [key for key in keys if _holds_records(whole[key], wanted)]
    if matches := matching_columns(keys, IDS if wants_ids(keys, wanted) else wanted):
        key = keys[matches[0]]
        if (rows := _by_column(whole, key)) is not None:
            return rows, wanted
        if file.legacy or not wrappers:
            return [whole], wanted
        return _text_or_records(whole, key, wrappers, wanted, file.name, note), wanted
    if len(wrappers) == 1:
        return whole[wrappers[0]], wanted
    if wrappers:
        raise _which_records(file.name, wrappers, wanted)
    if _holds_records(list(whole.values()), wanted):  # {"id1": {"text": ...}, "id2": ...}
        return list(whole.values()), wanted
    lists = [field for field in whole.values() if isinstance(field, list)]
    if len(lists) == 1 and (len(whole) == 1 or any(isinstance(item, dict) for item in lists[0])):
        return lists[0], wanted
    if len(whole) == 1 and isinstance(whole[keys[0]], dict):
        return _unwrapped(whole[keys[0]], wanted, file, note)
    return [whole], wanted


def _by_column(whole: dict[str, Any], key: str) -> list[Any] | None:
    """The rows of {"text": [...]} or of pandas' {"text": {"0": ...}}. None if the object is itself one row."""
    cells = whole[key]
    if isinstance(cells, dict) and all(name.isdigit() for name in cells):
        cells = list(cells.values())
    if not isinstance(cells, list) or (cells and type(cells[0]) is Number):
        return None
    if cells and isinstance(cells[0], list):
        masks = whole[MASK] if isinstance(whole.get(MASK), list) else []
        return [{key: ids, MASK: mask} for ids, mask in itertools.zip_longest(cells, masks)]
    return cells


def _holds_records(value: Any, wanted: str | None) -> bool:
    rows = (list(item) for item in value[:_SAMPLE] if isinstance(item, dict)) if isinstance(value, list) else ()
    return any(matching_columns(names, wanted) or wants_ids(names, wanted) for names in rows)


def _text_or_records(
    whole: dict[str, Any], key: str, wrappers: list[str], wanted: str | None, name: str, note: Note
) -> list[Any]:
    """For an object with both: a data set and its description, or else one document and its comments or segments."""
    usual = [each for each in wrappers if each.lower() in _USUAL_WRAPPERS]
    if len(wrappers) == len(usual) == 1:
        note(f"{name}: the documents are the records under {usual[0]!r}. The {key!r} beside them is left out.")
        return whole[usual[0]]
    inner = (_cell(item, key, name) for each in wrappers for item in whole[each] if isinstance(item, dict))
    if wanted is None and sum(len(text) for text in inner if isinstance(text, str)) > 2 * len(str(whole[key])):
        raise _which_records(name, wrappers, wanted, f", or --text-column {key} for the one text beside them")
    note(f"{name}: {key!r} is read as one document. The records under {wrappers[0]!r} are left out.")
    return [whole]


def _which_records(name: str, wrappers: list[str], wanted: str | None, otherwise: str = "") -> Refusal:
    return Refusal(
        f"{name} has records under {' and '.join(map(repr, wrappers[:5]))}. Say what to read, such as "
        f"--text-column {wrappers[0]}.{wanted or 'text'}{otherwise}."
    )
