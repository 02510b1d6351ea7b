"""Documents from JSON Lines or JSON. Both are streamed, and either may have the other's extension."""

import itertools
from collections.abc import Iterator
from typing import Any

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.chat_schemas import is_conversation, shape_of
from devkit.data.formats.columns import IDS, Document, matching_columns, wants_ids
from devkit.data.formats.files import DataFile
from devkit.data.formats.json_scanner import Number, Scanner
from devkit.data.formats.messages import is_message
from devkit.data.formats.records import SAMPLE, read_records

_USUAL_WRAPPERS = {"data", "dataset", "documents", "docs", "entries", "examples", "items", "records", "rows", "train"}


def read(file: DataFile, column: str | None) -> Iterator[Document]:
    records = iter(Scanner(file))
    first = list(itertools.islice(records, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], dict):
        inner, column = _unwrap(whole, column, file.name)
        first = [(first[0][0], record) for record in inner]
    return read_records(itertools.chain(first, records), file, column)


def _unwrap(whole: dict[str, Any], wanted: str | None, name: str) -> tuple[list[Any], str | None]:
    """The records in a file that is one object, and their column."""
    outer, _, inner = (wanted or "").partition(".")
    if inner and wanted not in whole and isinstance(part := whole.get(outer), list | dict):
        return (part, inner) if isinstance(part, list) else _unwrap(part, inner, name)
    if rows := _by_column(whole, wanted):
        return rows, wanted
    wrappers = [key for key, value in whole.items() if isinstance(value, list) and _are_rows(value, wanted)]
    # A messenger's export has texts under "messages" too, but they have no roles.
    wrappers = [
        key
        for key in wrappers
        if not (shape_of([key]) and isinstance(first := whole[key][0], dict) and "role" in first)
    ]
    if is_conversation(whole, wanted) and not any(shape_of([key]) for key in wrappers):
        return [whole], wanted
    if key := _key_of_document(list(whole), wanted):
        return _text_or_records(whole, key, wrappers, wanted, name) if wrappers else [whole], wanted
    if len(wrappers) > 1:
        raise _which_records(whole, name, wrappers, wanted)
    if wrappers:
        return whole[wrappers[0]], wanted
    if {"prompt", "chosen", "rejected"} & whole.keys():
        return [whole], wanted
    if _are_rows(values := list(whole.values()), wanted):  # {"id1": {"text": ...}, "id2": ...}
        return values, wanted
    lists = [value for value in values if isinstance(value, list)]
    if len(lists) == 1 and (len(whole) == 1 or any(isinstance(item, dict) for item in lists[0])):
        return lists[0], wanted
    return _unwrap(values[0], wanted, name) if len(values) == 1 and isinstance(values[0], dict) else ([whole], wanted)


def _key_of_document(keys: list[str], wanted: str | None) -> str | None:
    """The key that holds a record's text or token ids."""
    return next((keys[index] for index in matching_columns(keys, IDS if wants_ids(keys, wanted) else wanted)), None)


def _are_rows(items: list[Any], wanted: str | None) -> bool:
    return any(
        is_conversation(item, wanted) or (isinstance(item, dict) and _key_of_document(list(item), wanted))
        for item in items[:SAMPLE]
    )


def _by_column(whole: dict[str, Any], wanted: str | None) -> list[dict[str, Any]] | None:
    """The rows of {"text": [...]}, or of pandas' {"text": {"0": ...}}. None if the object is not such a table."""
    columns = {
        key: {str(index): cell for index, cell in enumerate(cells)} if isinstance(cells, list) else cells
        for key, cells in whole.items()
        if isinstance(cells, list) or (isinstance(cells, dict) and all(map(str.isdigit, cells)))
    }
    labels = dict.fromkeys(label for cells in columns.values() for label in cells)
    rows = [{key: cells.get(label) for key, cells in columns.items()} for label in labels]
    if not _are_rows(rows, wanted):
        return None
    # One row whose cells are lists, of messages or of ids, has that shape too.
    key, first = _key_of_document(list(columns), wanted), rows[0].values()
    has_lone_messages = any(map(is_message, first)) and not any(isinstance(cell, list) for cell in first)
    is_one_row = has_lone_messages or (key and type(rows[0][key]) is Number)
    return None if is_one_row else [whole | row for row in rows]


def _text_or_records(whole: dict[str, Any], key: str, wrappers: list[str], wanted: str | None, name: str) -> list[Any]:
    """The records of an object with both: a data set and its description, or one document and its segments."""
    if len(wrappers) == 1 and wrappers[0].lower() in _USUAL_WRAPPERS:
        say(f"{name}: the documents are the records under {wrappers[0]!r}. The {key!r} beside them is left out.")
        return whole[wrappers[0]]
    inner = (item.get(key, "") for each in wrappers for item in whole[each] if isinstance(item, dict))
    if wanted is None and sum(len(text) for text in inner if isinstance(text, str)) > 2 * len(str(whole[key])):
        raise _which_records(whole, name, wrappers, wanted, f", or --text-column {key} for the one text beside them")
    say(f"{name}: {key!r} is read as one document. The records under {wrappers[0]!r} are left out.")
    return [whole]


def _which_records(
    whole: dict[str, Any], name: str, wrappers: list[str], wanted: str | None, otherwise: str = ""
) -> Refusal:
    column = wanted or ("messages" if is_conversation(whole[wrappers[0]][0], None) else "text")
    return Refusal(
        f"{name} has records under {' and '.join(map(repr, wrappers[:5]))}. Save each list as a file of its own, or "
        f"say what to read, such as --text-column {wrappers[0]}.{column}{otherwise}."
    )
