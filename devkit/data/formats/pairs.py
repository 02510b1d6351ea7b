"""Preference pairs: a prompt with a chosen and a rejected answer, in the columns that TRL and LlamaFactory use."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from devkit.core.errors import Refusal
from devkit.data.formats.chat_schemas import OPENING_ROLES, SIDES, filled_cells, is_empty_row, read_row
from devkit.data.formats.conversation import Conversation, bad_row
from devkit.data.formats.messages import MARKS, MEDIA, first_role, is_message, read_messages

_PROMPTS = ("prompt", "messages", "conversations", "conversation", "instruction", "question", "query", "input")
_BESIDE = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs", *MEDIA, *MARKS)
_IN_THE_PROMPT = ("input", "context", "history")
_SHORT_PROMPT = 10  # words. Two answers to a prompt that was not read may well share so many.


@dataclass(frozen=True, kw_only=True)
class Pair(Conversation):
    """The conversation that ends with the chosen answer, and the one that ends with the rejected answer."""

    rejected: Conversation
    is_text: bool = False  # whether its strings hold their prompt, so that no template could tell who speaks


def pair_columns(names: Sequence[str]) -> list[str]:
    """The columns to read. Without a known prompt, any other might hold it."""
    known = {name: name.strip().casefold() for name in names}
    has_prompt, useful = set(known.values()) & set(_PROMPTS), (*SIDES, *_PROMPTS, *_BESIDE, *_IN_THE_PROMPT)
    return [name for name in names if known[name] in useful or not has_prompt]


def read_pair(record: Any, place: str) -> Pair | None:
    """The row's pair. None for an empty row."""
    if is_empty_row(record):
        return None
    cells = filled_cells(record)
    if not cells.keys() & SIDES:
        raise Refusal(
            f"{place} is no preference pair: it has no 'chosen' and 'rejected', but "
            f"{', '.join(repr(name[:40]) for name in cells) or 'no columns'}. Give rows such as "
            '{"prompt": "...", "chosen": "...", "rejected": "..."}.'
        )
    for side in SIDES:
        if side not in cells:
            raise bad_row(place, f"{side!r} is missing or empty")
    column = next((name for name in _PROMPTS if name in cells), None)
    whole = [first_role(cells[side]) in OPENING_ROLES for side in SIDES]
    is_text = not any(whole) and column is None
    if all(whole):
        chosen, rejected = _from_conversations(cells, place)
    elif any(whole):
        raise bad_row(place, "only one of 'chosen' and 'rejected' begins with the prompt")
    elif column is None:
        chosen, rejected = _from_texts(record, cells, place)
    else:
        chosen, rejected = (_after_prompt(cells, column, side, place) for side in SIDES)
        _require_whole_prompt(cells, column, chosen)
    if chosen.messages == rejected.messages:
        raise bad_row(place, "'chosen' and 'rejected' are the same")
    for side, chat in zip(SIDES, (chosen, rejected), strict=True):
        if not chat.answers:
            raise bad_row(place, f"{side!r} has no answer of the assistant")
    return Pair(**vars(chosen), rejected=rejected, is_text=is_text)


def _conversation(cells: dict[str, Any], own: dict[str, Any], place: str) -> Conversation:
    chat = read_row({name: cells[name] for name in _BESIDE if name in cells} | own, None, place, "pairs")
    if not isinstance(chat, Conversation):
        raise bad_row(place, "it has no messages")
    return chat


def _after_prompt(cells: dict[str, Any], column: str, side: str, place: str) -> Conversation:
    answer, own = cells[side], {name: cells[name] for name in _IN_THE_PROMPT if name in cells and name != column}
    if isinstance(answer, str) and first_role(cells[column]) and first_role(f"[{answer}]") == "assistant":
        answer = f"[{answer}]"  # one message, as a CSV file holds it
    if not isinstance(answer, str | int | float | list) and not is_message(answer):
        raise bad_row(place, f"{side!r} holds a {type(answer).__name__}, and not text or messages")
    if column == "instruction" and isinstance(answer, str) and first_role(answer) is None:
        chat = _conversation(cells, own | {"instruction": cells[column], "output": answer}, place)
        return replace(chat, answers=chat.answers[-1:])  # The answers in its history are part of the prompt.
    chat = _conversation(cells, own | {"prompt": cells[column], "completion": answer}, place)
    if chat.answers and chat.messages[chat.answers[0] - 1]["role"] == "assistant":
        raise bad_row(place, f"{column!r} ends with an answer, so {side!r} would follow it as a second one")
    return chat


def _require_whole_prompt(cells: dict[str, Any], column: str, chosen: Conversation) -> None:
    """Refuses a row with a second prompt column that says more than the one that was read."""
    said = "\n".join(message["content"] for message in chosen.messages)
    for name in (name for name in (*_PROMPTS, "context") if name in cells and name != column):
        messages = read_messages(cells[name], name, chosen.place)[0] if first_role(cells[name]) else None
        texts = [str(cells[name])] if messages is None else [message["content"] for message in messages]
        if not all(text.strip() in said for text in texts):
            raise bad_row(chosen.place, f"{name!r} cannot be joined to {column!r}. Put the whole prompt in 'prompt'")


def _from_conversations(cells: dict[str, Any], place: str) -> list[Conversation]:
    """Each side holds the prompt: the messages that they share. A prompt of text beside them only repeats it."""
    chats = [_conversation(cells, {"messages": cells[side]}, place) for side in SIDES]
    pairs = zip(*(chat.messages for chat in chats), strict=False)
    shared = next((at for at, (one, other) in enumerate(pairs) if one != other), min(len(c.messages) for c in chats))
    if any(chat.messages[shared:] and chat.messages[shared]["role"] != "assistant" for chat in chats):
        raise bad_row(place, f"'chosen' and 'rejected' have other prompts: they part at message {shared + 1}")
    if first_role(cells.get("prompt")):
        prompt = read_messages(cells["prompt"], "prompt", place)[0]
        if any(message not in chats[0].messages[:shared] for message in prompt):
            raise bad_row(place, "'chosen' and 'rejected' begin with another prompt than 'prompt'")
    return [replace(chat, answers=[index for index in chat.answers if index >= shared]) for chat in chats]


def _from_texts(record: dict[str, Any], cells: dict[str, Any], place: str) -> list[Conversation]:
    """Each side is one text, and the prompt is the start that they share."""
    texts = [cells[side] for side in SIDES]
    are_texts = all(isinstance(text, str) and first_role(text) is None for text in texts)
    shared = os.path.commonprefix(texts) if are_texts else ""  # noqa: RUF071 - of texts
    unread = (cell for name, cell in cells.items() if name not in SIDES and isinstance(cell, str))
    may_be_elsewhere = len(shared.split()) < _SHORT_PROMPT and any(
        len(t.split()) > 2 and t not in shared for t in unread
    )
    if not shared.strip() or may_be_elsewhere or any(name.strip().casefold() in _PROMPTS for name in record):
        raise bad_row(place, "it has no 'prompt', and 'chosen' and 'rejected' do not begin with one")
    if beside := next((name for name in (*_BESIDE, *_IN_THE_PROMPT) if name in cells), None):
        raise bad_row(place, f"{beside!r} cannot be joined to texts that hold their own prompt")
    roles = ("user", "assistant")
    sides = (
        [{"role": r, "content": t} for r, t in zip(roles, (shared, text[len(shared) :]), strict=True)] for text in texts
    )
    return [Conversation(place, messages, [1], is_plain_pair=True) for messages in sides]
