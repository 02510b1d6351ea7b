"""Which tables hold conversations, and the conversation in each row. It is the same for every kind of file."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from devkit.data.columns import IDS, MASK, Note, matching_columns, token_row
from devkit.data.conversation import Conversation, Labelled, Message, Reading, bad_row
from devkit.data.json_scanner import Number
from devkit.data.messages import decoded, is_message, read_messages, read_tools, text_of, with_numbers
from devkit.data.rows import IGNORE

Record = dict[str, Any]
Shape = Literal["labels", "messages", "pair", "alpaca"]

_LISTS = ("messages", "conversations", "conversation")
_LABELS = ("labels", "completion_mask", "assistant_masks")
_COMPLETIONS, _OUTPUTS, _INPUTS = ("completion", "response"), ("output", "response"), ("input", "context")
_OTHERS = (IDS, MASK, "prompt", "instruction", "history", "system", "tools", "chat_template_kwargs")
_KNOWN = {*_LISTS, *_LABELS, *_COMPLETIONS, *_OUTPUTS, *_INPUTS, *_OTHERS}
_ENCODED_MESSAGES = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL | re.IGNORECASE)


def _plain(name: str) -> str:
    return name.strip().casefold()


def _first(names: Iterable[str], choices: Sequence[str]) -> str | None:
    return next((choice for choice in choices if choice in names), None)


def shape_of(names: Iterable[str]) -> Shape | None:
    """What a row with these columns would be."""
    found = set(map(_plain, names))
    if IDS in found and _first(found, _LABELS):
        return "labels"
    if _first(found, _LISTS):
        return "messages"
    if "instruction" in found and _first(found, _OUTPUTS):
        return "alpaca"
    if "prompt" in found and _first(found, _COMPLETIONS):
        return "pair"
    return None


def useful_columns(names: Sequence[str], wanted: str | None) -> list[str]:
    """Those that a conversation could be read from."""
    if wanted is None and shape_of(names) is None:
        return []
    return [name for name in names if _plain(name) in _KNOWN or (wanted and _plain(name) == _plain(wanted))]


def _cells(record: Any, wanted: str | None) -> Record:
    """Without nulls. --text-column may name the list of messages, and a dot in it leads into an inner object."""
    if isinstance(record, list) and wanted is None and _are_messages(record):
        return {"messages": record}
    if not isinstance(record, dict):
        return {}
    cells = {_plain(name): cell for name, cell in record.items() if cell is not None}
    if wanted is None:
        return cells
    outer, _, inner = _plain(wanted).partition(".")
    if _plain(wanted) not in cells:
        return _cells(cells[outer], inner) if inner and isinstance(cells.get(outer), dict) else {}
    beside = {name: cells[name] for name in ("system", "tools", "chat_template_kwargs") if name in cells}
    return beside | {"messages": cells[_plain(wanted)]}


def _are_messages(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_ENCODED_MESSAGES.match(cell))
    if not isinstance(cell, list) or not cell:
        return False
    return any(map(is_message, cell)) or (isinstance(cell[0], str) and _are_messages("[" + cell[0]))


def is_conversation(record: Any, wanted: str | None) -> bool:
    cells = _cells(record, wanted)
    if wanted is not None:  # A string in the column that was named is text, whatever it spells.
        return isinstance(cells.get("messages"), list) and _are_messages(cells["messages"])
    shape = _shape_of_row(cells)
    if shape == "labels":  # A classifier's data has one label for each row.
        marks = cells[_first(cells, _LABELS) or ""]
        return isinstance(marks, list) or str(marks).lstrip().startswith("[")
    if shape == "messages":
        cell = cells[_first(cells, _LISTS) or ""]
        return _are_messages(cell) or (isinstance(cell, list) and any(isinstance(item, dict) for item in cell))
    return shape is not None


def _shape_of_row(cells: Record) -> Shape | None:
    """A CSV file has no nulls, so there the columns of another shape are empty strings."""
    return shape_of(name for name, cell in cells.items() if not _is_blank(cell)) or shape_of(cells)


def _is_blank(cell: Any) -> bool:
    return not (cell.strip() if isinstance(cell, str) else cell) and cell != 0


def holds_conversations(
    sample: Sequence[Any], names: Sequence[str], wanted: str | None, reading: Reading, place: str, note: Note
) -> bool:
    """Decides by a table's first rows. `names` are all its columns."""
    if reading == "text only":
        return False
    if wanted is not None or not matching_columns(names, None):
        return any(is_conversation(record, wanted) for record in sample)
    if 2 * sum(is_conversation(record, None) for record in sample) <= len(sample):
        return False
    if reading == "text first":
        note(f"{place}: the column 'text' is read. To read the conversations beside it, give a --chat-template.")
        return False
    note(f"{place}: its conversations are read. To read the column 'text' beside them, pass --text-column text.")
    return True


def read_row(record: Any, wanted: str | None, place: str) -> Conversation | Labelled | None:
    """None for an empty row."""
    cells = _cells(record, wanted)
    values = record.values() if isinstance(record, dict) else [record]
    if all(map(_is_blank, values)):
        return None
    match _shape_of_row(cells):
        case "labels":
            return _labelled(cells, place)
        case "messages":
            column = _first([name for name in cells if not _is_blank(cells[name])], _LISTS)
            if column is None:
                return None
            return _conversation(*read_messages(cells[column], wanted or column, place), cells, place)
        case "pair":
            return _pair(cells, place)
        case "alpaca":
            return _alpaca(cells, place)
    filled = [name for name, cell in record.items() if cell is not None] if isinstance(record, dict) else []
    found = ", ".join(repr(name[:40]) for name in filled) or "none of them"
    needs = repr(wanted) if wanted else "'messages', 'prompt' with 'completion', or 'instruction' with 'output'"
    raise bad_row(place, f"a conversation needs {needs}, and this row has {found}")


def _conversation(
    messages: list[Message], answers: list[int], cells: Record, place: str, is_plain_pair: bool = False
) -> Conversation | None:
    if not messages:
        return None
    system = "" if _is_blank(cells.get("system")) else text_of(cells["system"], "'system'", place)
    if system and messages[0]["role"] != "system":
        messages, answers = [{"role": "system", "content": system}, *messages], [index + 1 for index in answers]
    options = with_numbers(decoded(cells.get("chat_template_kwargs"), "'chat_template_kwargs'", place)) or {}
    if not isinstance(options, dict):
        raise bad_row(place, "'chat_template_kwargs' is not an object")
    tools = read_tools(cells.get("tools"), place)
    return Conversation(place, messages, answers, tools, options, is_plain_pair and not system)


def _pair(cells: Record, place: str) -> Conversation | None:
    """Answers inside the prompt are context, and are not trained on."""

    def side(column: str, role: str) -> tuple[list[Message], list[int], bool]:
        cell = [cells[column]] if is_message(cells[column]) else cells[column]
        if _are_messages(cell):
            return *read_messages(cell, column, place), False
        return [{"role": role, "content": text_of(cell, repr(column), place)}], [0], True

    prompt, _, is_plain_prompt = side("prompt", "user")
    completion, answers, is_plain = side(_first(cells, _COMPLETIONS) or "", "assistant")
    answers = [len(prompt) + index for index in answers]
    return _conversation([*prompt, *completion], answers, cells, place, is_plain_prompt and is_plain)


def _alpaca(cells: Record, place: str) -> Conversation | None:
    def text(column: str | None) -> str:
        return text_of(cells[column], repr(column), place) if column else ""

    history = decoded(cells.get("history"), "'history'", place) or []
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise bad_row(place, "'history' is not a list of [question, answer] pairs")
    question = "\n\n".join(part for part in (text("instruction"), text(_first(cells, _INPUTS))) if part.strip())
    texts = [text_of(each, "'history'", place) for turn in history for each in turn]
    texts += [question, text(_first(cells, _OUTPUTS))]
    messages = [{"role": "assistant" if index % 2 else "user", "content": each} for index, each in enumerate(texts)]
    return _conversation(messages, list(range(1, len(messages), 2)), cells, place)


def _labelled(cells: Record, place: str) -> Labelled | None:
    ids = _integers(cells, IDS, place)
    columns = {name: _integers(cells, name, place) for name in (*_LABELS, MASK) if name in cells}
    for name, column in columns.items():
        if len(column) != len(ids):
            raise bad_row(place, f"{IDS!r} has {len(ids)} values, but {name!r} has {len(column)}")
    is_kept = columns.pop(MASK, np.ones_like(ids)) != 0
    is_trained = is_kept.copy()
    for name, column in columns.items():
        is_trained &= column != (IGNORE if name == "labels" else 0)
    if "labels" in columns and len(wrong := np.flatnonzero(is_trained & (columns["labels"] != ids))):
        raise bad_row(
            place,
            f"label {wrong[0] + 1} is {columns['labels'][wrong[0]]} where the token is {ids[wrong[0]]}. Each label "
            f"must be {IGNORE} or its own token, and not shifted",
        )
    return Labelled(place, token_row(ids, is_kept, place), is_trained[is_kept]) if is_kept.any() else None


def _integers(cells: Record, column: str, place: str) -> np.ndarray:
    items = decoded(cells[column], repr(column), place) or []
    try:
        if isinstance(items, list) and set(map(type, items)) <= {int, bool, Number}:
            return np.fromiter(map(int, items), np.int64)
    except (ValueError, OverflowError):
        pass
    raise bad_row(place, f"{column!r} is not a list of whole numbers")
