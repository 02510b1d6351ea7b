"""Conversations from JSON Lines or JSON."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from devkit.core.errors import Refusal
from devkit.data.formats.chat_schemas import holds_conversations, is_conversation, read_row, shape_of
from devkit.data.formats.columns import Document, Note, matching_columns
from devkit.data.formats.files import DataFile
from devkit.data.formats.json_scanner import Record
from devkit.data.formats.messages import is_message

_SAMPLE = 1000


def read_conversations(
    file: DataFile, sample: list[Record], rest: Iterator[Record], wanted: str | None, note: Note
) -> Iterator[Document] | None:
    """None, with `rest` untouched, if the file's first records are not conversations."""
    if file.reading == "text only":
        return None
    if len(sample) == 1 and isinstance(whole := sample[0][1], dict):
        inner, wanted = _unwrapped(whole, wanted, file.name)
        sample = [(sample[0][0], record) for record in inner]
    records = [record for _, record in sample[:_SAMPLE]]
    names = list(dict.fromkeys(key for record in records if isinstance(record, dict) for key in record))
    if not holds_conversations(records, names, wanted, file.reading, file.name, note):
        if wanted is None and {"role", "content"} <= set(names) and not matching_columns(names, None):
            raise Refusal(f'{file.name} holds single messages. Write each conversation as {{"messages": [...]}}.')
        return None
    shares_lines = len(sample) > 1 and sample[0][0] == sample[1][0]
    return _rows(itertools.chain(sample, rest), wanted, file.name, shares_lines, note)


def _rows(
    records: Iterable[Record], wanted: str | None, name: str, shares_lines: bool, note: Note
) -> Iterator[Document]:
    for number, (line, record) in enumerate(records, 1):
        yield read_row(record, wanted, f"{name}, record {number}" if shares_lines else f"{name}, line {line}", note)


def _unwrapped(whole: dict[str, Any], wanted: str | None, name: str) -> tuple[list[Any], str | None]:
    """The records in a file that is one object, and their column."""
    outer, _, inner = (wanted or "").partition(".")
    if inner and isinstance(whole.get(outer), list):
        return whole[outer], inner
    if rows := _by_column(whole, wanted):
        return rows, wanted
    if matching_columns(list(whole), wanted):
        return [whole], wanted
    if any(map(_is_log, whole.values())):
        return [], wanted
    wrappers = [key for key, value in whole.items() if isinstance(value, list) and _are_rows(value, wanted)]
    if is_conversation(whole, wanted) and not any(shape_of([key]) for key in wrappers):
        return [whole], wanted
    if len(wrappers) > 1:
        raise Refusal(
            f"{name} has conversations under {' and '.join(map(repr, wrappers[:5]))}. Save each list as a file of its "
            f"own, or say what to read, such as --text-column {wrappers[0]}.messages."
        )
    if wrappers:
        return whole[wrappers[0]], wanted
    if not {"prompt", "chosen", "rejected"} & whole.keys() and _are_rows(
        list(whole.values()), wanted
    ):  # {"id1": {"messages": ...}, "id2": ...}
        return list(whole.values()), wanted
    if len(whole) == 1 and isinstance(only := next(iter(whole.values())), dict):
        return _unwrapped(only, wanted, name)
    return [whole], wanted


def _are_rows(items: list[Any], wanted: str | None) -> bool:
    return any(is_conversation(item, wanted) for item in items[:_SAMPLE])


def _is_log(value: Any) -> bool:
    """Records that each hold a text, such as a messenger's export, whatever their list is called."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "text" in first and "role" not in first and not is_conversation(first, None)


def _by_column(whole: dict[str, Any], wanted: str | None) -> list[dict[str, Any]] | None:
    """The rows of {"prompt": [...], "completion": [...]}, or of pandas' {"prompt": {"0": ...}, ...}."""
    if all(isinstance(cells, dict) and all(map(str.isdigit, cells)) for cells in whole.values()):
        labels = dict.fromkeys(label for cells in whole.values() for label in cells)
        rows = [{key: cells.get(label) for key, cells in whole.items()} for label in labels]
        return rows if _are_rows(rows, wanted) else None
    if not all(isinstance(cells, list) for cells in whole.values()) or len(set(map(len, whole.values()))) > 1:
        return None
    rows = [dict(zip(whole, cells, strict=True)) for cells in zip(*whole.values(), strict=True)]
    # One row whose cells are lists, of messages or of ids, has that shape too.
    is_one_row = any(is_message(cell) for row in rows[:1] for cell in row.values())
    return rows if not is_one_row and _are_rows(rows, wanted) else None
