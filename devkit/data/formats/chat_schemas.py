"""Which tables hold conversations, and the conversation in each row. It is the same for every kind of file."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.columns import IDS, MASK, matching_columns, token_row
from devkit.data.formats.conversation import (
    IGNORE,
    REASONING_KEYS,
    TOLERANT,
    Conversation,
    Labelled,
    Message,
    Reading,
    bad_row,
    left_out,
)
from devkit.data.formats.json_scanner import Number
from devkit.data.formats.messages import (
    MARKS,
    MEDIA,
    decoded,
    first_role,
    is_message,
    is_trained,
    is_unwanted,
    read_messages,
    read_tools,
    text_of,
    with_numbers,
)

Record = dict[str, Any]
Shape = Literal["labels", "messages", "pair", "alpaca", "preference"]

_LISTS = ("messages", "conversations", "conversation")
_LABELS = ("labels", "completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
_COMPLETIONS, _OUTPUTS, _INPUTS = ("completion", "response"), ("output", "response"), ("input", "context")
_SYSTEMS, _TOOLS = ("system", "system_prompt"), ("tools", "functions")
_BESIDE = (*_SYSTEMS, *_TOOLS, "chat_template_kwargs")
_TEXTS = (*_LISTS, *_COMPLETIONS, *_OUTPUTS, *_INPUTS, "prompt", "instruction", "history")
_VOTES, SIDES = ("label", "kto_tag"), ("chosen", "rejected")
_ABOUT_THE_ROW = (*_VOTES, *MEDIA, *MARKS)  # They count whichever column has the messages.
KNOWN = {*_TEXTS, *_BESIDE, *_LABELS, *SIDES, *_ABOUT_THE_ROW, IDS, MASK}
PREFERENCE_DATA = "so it is preference data"
OPENING_ROLES = ("system", "developer", "user")


def _plain(name: str) -> str:
    return name.strip().casefold()


def _first(names: Iterable[str], choices: Sequence[str]) -> str | None:
    return next((choice for choice in choices if choice in names), None)


def shape_of(names: Iterable[str]) -> Shape | None:
    """The kind of conversation that a row with these columns would be."""
    found = set(map(_plain, names))
    if IDS in found and _first(found, _LABELS):
        return "labels"
    if _first(found, _LISTS):
        return "messages"
    if "instruction" in found and _first(found, _OUTPUTS):
        return "alpaca"
    if "prompt" in found and _first(found, _COMPLETIONS):
        return "pair"
    return "preference" if found.issuperset(SIDES) and "text" not in found else None


def useful_columns(names: Sequence[str], wanted: str | None) -> list[str]:
    """The columns that a conversation could be read from."""
    if wanted is None and shape_of(names) is None:
        return []
    return [name for name in names if _plain(name) in KNOWN or (wanted and _plain(name) == _plain(wanted))]


def _cells(record: Any, wanted: str | None) -> Record:
    """The record's cells that are not null. --text-column may name the messages, also in an inner object."""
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
    beside, cell = {name: cells[name] for name in (*_BESIDE, *_ABOUT_THE_ROW) if name in cells}, cells[_plain(wanted)]
    question = _first(cells.keys() - {_plain(wanted)}, ("prompt", *_LISTS))
    if question and first_role([cell] if is_message(cell) else cell) == "assistant":  # as in preference data
        return beside | {"prompt": cells[question], "completion": cell}
    return beside | {"messages": cell}


def _are_messages(cell: Any) -> bool:
    if isinstance(cell, str):
        return first_role(cell) is not None
    if not isinstance(cell, list) or not cell:
        return False
    return any(map(is_message, cell)) or (isinstance(cell[0], str) and _are_messages("[" + cell[0]))


def is_conversation(record: Any, wanted: str | None) -> bool:
    cells = _cells(record, wanted)
    if wanted is not None:
        cell = cells.get("messages")
        return "completion" in cells or (
            first_role(cell) in (*OPENING_ROLES, "assistant") if isinstance(cell, str) else _are_messages(cell)
        )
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
    sample: Sequence[Any], names: Sequence[str], wanted: str | None, reading: Reading, place: str
) -> bool:
    """Whether a table holds conversations, by its first rows. `names` are all its columns."""
    if wanted is not None or not matching_columns(names, None):
        return any(is_conversation(record, wanted) for record in sample)
    if 2 * sum(is_conversation(record, None) for record in sample) <= len(sample):
        return False
    if reading.startswith("text first"):
        say(f"{place}: the column 'text' is read. To read the conversations beside it, give a --chat-template.")
        return False
    say(f"{place}: its conversations are read. To read the column 'text' beside them, pass --text-column text.")
    return True


def read_row(record: Any, wanted: str | None, place: str, reading: Reading) -> Conversation | Labelled | None:
    """The row's conversation. None for an empty row."""
    if reading not in TOLERANT.values():
        return _read_row(record, wanted, place, is_tolerant=False)
    try:
        chat = _read_row(record, wanted, place, is_tolerant=True)
    except Refusal as refusal:
        return left_out(place, refusal)
    return replace(chat, may_be_left_out=True) if isinstance(chat, Conversation) else chat


def _read_row(record: Any, wanted: str | None, place: str, is_tolerant: bool) -> Conversation | Labelled | None:
    cells = _cells(record, wanted)
    if is_empty_row(record):
        return None
    shape = _shape_of_row(cells)
    if shape is None:
        filled = [name for name, cell in record.items() if cell is not None] if isinstance(record, dict) else []
        found = ", ".join(repr(name[:40]) for name in filled) or "none of them"
        needs = repr(wanted) if wanted else "'messages', 'prompt' with 'completion', or 'instruction' with 'output'"
        raise bad_row(place, f"a conversation needs {needs}, and this row has {found}")
    masks = _LABELS if shape == "labels" else ()  # Beside token ids, 'loss_mask' has a value for each token.
    marks = {key: cell for key, cell in cells.items() if key in MARKS and key not in masks and cell != ""}
    _refuse_unwanted(cells, place)
    is_learned = True
    try:
        is_learned = is_trained(marks, "the row", place)
        _refuse_other_meanings(cells, place)
    except Refusal:
        if not is_tolerant:
            raise
        say(
            "note: Some rows have a weight, a preference or media beside their messages, for which a new run is "
            "refused. This run began without reading those, and goes on so."
        )
    if shape == "labels":
        return _labelled(cells, place) if is_learned else None
    row = _Row(cells, place)
    chat = row.pair() if shape == "pair" else row.alpaca() if shape == "alpaca" else row.messages(wanted)
    row.review_unread(chat)
    return chat if is_learned or chat is None else replace(chat, answers=[])


def _refuse_unwanted(cells: Record, place: str) -> None:
    for name, cell in cells.items():
        if name in _VOTES and is_unwanted(cell):
            raise Refusal(
                f"{place}: {name!r} is {cell}, which marks an answer that is not wanted, and supervised training would "
                f"learn it. Keep only the wanted rows, or remove {name!r} if it means something else."
            )


def _refuse_other_meanings(cells: Record, place: str) -> None:
    """Refuses a row that is not a conversation to imitate as it stands."""
    for name, cell in cells.items():
        if name in SIDES and not _is_blank(cell):
            raise Refusal(
                f"{place} has {name!r}, {PREFERENCE_DATA}, which supervised training cannot learn from as it "
                "is. Use `devkit dpo`, or name the preferred answers' column alone, as in --text-column chosen."
            )
        if name in MEDIA and not _is_blank(cell) and cell != "[]":
            raise Refusal(
                f"{place} has {name!r}, and only text can be trained on. Remove such rows, or remove {name!r} if it "
                "means something else."
            )


def is_empty_row(record: Any) -> bool:
    """Whether it is blank, or a header that comes again, as in joined CSV files."""
    if not isinstance(record, dict):
        return _is_blank(record)
    return all(map(_is_blank, record.values())) or all(_is_name(*each) for each in record.items())


def filled_cells(record: Any) -> Record:
    """The cells that are not blank, by their columns' names in lower case."""
    return {name: cell for name, cell in _cells(record, None).items() if not _is_blank(cell)}


def _is_name(name: str, cell: Any) -> bool:
    return isinstance(cell, str) and _plain(cell.lstrip("\ufeff")) == _plain(name)


class _Row:
    """Reads a conversation from the cells that are not blank, and knows which it has used."""

    def __init__(self, cells: Record, place: str) -> None:
        self._cells = {name: cell for name, cell in cells.items() if not _is_blank(cell)}
        self._place, self._read, self._is_revised = place, list[str](), False

    def messages(self, label: str | None) -> Conversation | None:
        column, cell = self._take(*_LISTS)
        return None if cell is None else self._conversation(*read_messages(cell, label or column, self._place))

    def pair(self) -> Conversation | None:
        """Answers inside the prompt are context, and are not trained on."""
        prompt, _, is_plain_prompt = self._side(("prompt",), OPENING_ROLES, "user")
        if is_plain_prompt and (context := self._text(*_INPUTS)) not in prompt[0]["content"]:
            prompt[0]["content"] += "\n\n" + context  # as in Alpaca's format
            self._is_revised = True
        completion, answers, is_plain = self._side(_COMPLETIONS, ("assistant",), "assistant")
        answers = [len(prompt) + index for index in answers]
        return self._conversation([*prompt, *completion], answers, is_plain_prompt and is_plain)

    def alpaca(self) -> Conversation | None:
        history = decoded(self._take("history")[1], "'history'", self._place) or []
        if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise bad_row(self._place, "'history' is not a list of [question, answer] pairs")
        texts = [text_of(each, "'history'", self._place) for turn in history for each in turn]
        texts += ["\n\n".join(filter(None, (self._text("instruction"), self._text(*_INPUTS)))), self._text(*_OUTPUTS)]
        messages = [{"role": "assistant" if index % 2 else "user", "content": each} for index, each in enumerate(texts)]
        return self._conversation(messages, list(range(1, len(messages), 2)))

    def review_unread(self, chat: Conversation | None) -> None:
        """Refuses a row whose answer or history is in a column that was not read, and names any other."""
        lacks_answer = chat is not None and chat.messages[-1]["role"] != "assistant"
        for name in self._cells:
            if name in (*_TEXTS, *_BESIDE, *_LABELS) and name not in self._read:
                read = " and ".join(repr(each) for each in self._read if each in _TEXTS)
                if (name in (*_COMPLETIONS, *_OUTPUTS) and lacks_answer) or (
                    name == "history" and "prompt" in self._read
                ):
                    raise bad_row(
                        self._place, f"{name!r} cannot be joined to {read}. Put the whole exchange in 'messages'"
                    )
                say(f"The column {name!r} is left out of conversations that are read from {read}.")

    def _take(self, *choices: str) -> tuple[str, Any]:
        if (column := _first(self._cells, choices)) is None:
            return choices[0], None
        self._read.append(column)
        return column, self._cells[column]

    def _text(self, *choices: str) -> str:
        column, cell = self._take(*choices)
        return "" if cell is None else text_of(cell, repr(column), self._place)

    def _side(self, choices: Sequence[str], openers: Sequence[str], role: str) -> tuple[list[Message], list[int], bool]:
        """One side's messages, its answers, and whether it is plain text. A string is, unless it spells messages."""
        column, cell = self._take(*choices)
        cell = [cell] if is_message(cell) else cell
        if first_role(cell) in openers if isinstance(cell, str) else _are_messages(cell):
            return *read_messages(cell, column, self._place), False
        if role == "assistant" and isinstance(cell, list):  # Its parts may have marks.
            return *read_messages([{"role": role, "content": cell}], column, self._place), False
        return [{"role": role, "content": "" if cell is None else text_of(cell, repr(column), self._place)}], [0], True

    def _conversation(self, messages: list[Message], answers: list[int], is_plain: bool = False) -> Conversation | None:
        if not messages:
            return None
        place, has_system = self._place, messages[0]["role"] == "system"
        system = "" if has_system and messages[0]["content"].strip() else self._text(*_SYSTEMS)
        if system and has_system:
            messages[0]["content"] = system
        elif system:
            messages, answers = [{"role": "system", "content": system}, *messages], [index + 1 for index in answers]
        said = [index for index in answers if not _says_nothing(messages[index])]
        if said != answers:
            say("Some answers are empty, so they have nothing to train on.")
        options = with_numbers(decoded(self._take("chat_template_kwargs")[1], "'chat_template_kwargs'", place)) or {}
        if not isinstance(options, dict):
            raise bad_row(place, "'chat_template_kwargs' is not an object")
        tools = read_tools(self._take(*_TOOLS)[1], place)
        return Conversation(place, messages, said, tools, options, is_plain and not system, self._is_revised)


def _says_nothing(answer: Message) -> bool:
    return all(_is_blank(answer.get(key)) for key in ("content", "tool_calls", *REASONING_KEYS))


def _labelled(cells: Record, place: str) -> Labelled | None:
    ids = _integers(cells, IDS, place)
    columns = {name: _integers(cells, name, place) for name in (*_LABELS, MASK) if name in cells}
    for name, column in columns.items():
        if len(column) != len(ids):
            raise bad_row(place, f"{IDS!r} has {len(ids)} values, but {name!r} has {len(column)}")
    is_kept = columns.pop(MASK, np.ones_like(ids)) != 0
    is_target = is_kept.copy()
    for name, column in columns.items():
        is_target &= column != (IGNORE if name == "labels" else 0)
    if "labels" in columns and len(wrong := np.flatnonzero(is_target & (columns["labels"] != ids))):
        raise bad_row(
            place,
            f"label {wrong[0] + 1} is {columns['labels'][wrong[0]]} where the token is {ids[wrong[0]]}. Each label "
            f"must be {IGNORE} or its own token, and not shifted",
        )
    return Labelled(place, token_row(ids, is_kept, place), is_target[is_kept]) if is_kept.any() else None


def _integers(cells: Record, column: str, place: str) -> np.ndarray:
    items = decoded(cells[column], repr(column), place) or []
    try:
        if isinstance(items, list) and set(map(type, items)) <= {int, bool, Number}:
            return np.fromiter(map(int, items), np.int64)
    except (ValueError, OverflowError):
        pass
    raise bad_row(place, f"{column!r} is not a list of whole numbers")
