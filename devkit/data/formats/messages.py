"""From messages as datasets spell them to messages as chat templates take them."""

import ast
import itertools
import json
import math
import re
import warnings
from typing import Any

from devkit.data.formats.conversation import PARTS, REASONING_KEYS, Message, bad_row
from devkit.data.formats.json_scanner import Number

_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "function_call"], "assistant"),
    **dict.fromkeys(["function", "observation", "function_response", "function-response"], "tool"),
}
# Other trainers' marks on a message or a part of one. The first are false for text that is not to be learned.
_TRAINED = ("train", "training", "trainable", "learn", "loss", "calculate_loss", "loss_mask", "step_loss_mask")
_WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight")
_FLAGS = {**dict.fromkeys(["true", "yes", "1", "1.0"], True), **dict.fromkeys(["false", "no", "0", "0.0"], False)}
_UNWANTED = re.compile(r"-[\d.]+|rejected|bad|negative|undesirable")
MARKS = (*_TRAINED, *_WEIGHTS, "masked")
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")
_TEXT_PARTS = ("text", "input_text", "output_text")
_FIRST_SPEAKER = re.compile(r"""\s*\[\s*\{.*?["'](?:role|from)["']\s*:\s*["']?([\w-]*)""", re.DOTALL | re.IGNORECASE)
# A quoted string, or the gap where NumPy prints no comma between two objects.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")


def decoded(cell: Any, what: str, place: str) -> Any:
    """A list or an object that a table keeps as a string: in JSON, or as pandas writes it to a CSV file."""
    if not isinstance(cell, str):
        return cell
    if not cell.strip():
        return None
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", "it is nested too deeply").removesuffix(" at")
    try:
        with warnings.catch_warnings(action="ignore"):
            literal = _STRING_OR_GAP.sub(lambda found: found[1] or ", ", cell.strip())
            return json.loads(json.dumps(ast.literal_eval(literal)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise bad_row(place, f"{what} is not valid JSON ({problem} in {cell[:40]!r})") from None


def with_numbers(value: Any) -> Any:
    """The value with real numbers. The JSON reader leaves them as spelled, which a template would put in quotes."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return json.loads(value) if type(value) is Number else value


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and any(key.lower() in ("role", "from") for key in item)


def first_role(cell: Any) -> str | None:
    """Who begins a list of messages, or a string that spells one. None for anything else."""
    if isinstance(cell, list) and cell:
        cell = f"[{cell[0]}" if isinstance(cell[0], str) else json.dumps(cell[:1], default=str)
    found = _FIRST_SPEAKER.match(cell) if isinstance(cell, str) else None
    return _ROLES.get(found[1].lower(), found[1].lower()) if found else None


def read_messages(cell: Any, column: str, place: str) -> tuple[list[Message], list[int]]:
    """The messages, and which of them are answers to train on."""
    items = decoded(cell, repr(column), place)
    if not isinstance(items, list):
        raise bad_row(place, f"{column!r} is not a list of messages")
    messages, answers = [], []
    for index, item in enumerate(items):
        message = _message(item, f"message {index + 1}", place)
        if is_trained(message, f"message {index + 1}", place) and message["role"] == "assistant":
            answers.append(index)
        messages.append(message)
    return messages, answers


def as_flag(value: Any) -> bool | None:
    """True or false, however a table spells it. None for any other value."""
    return _FLAGS.get(str(value).strip().lower())


def is_unwanted(vote: Any) -> bool:
    """Whether a label says that an answer is not to be imitated."""
    return as_flag(vote) is False or bool(_UNWANTED.fullmatch(str(vote).strip().lower()))


def is_trained(fields: dict[str, Any], name: str, place: str) -> bool:
    """Whether no mark in a row, a message or a part of one says that it is not to be learned. Takes the marks out."""
    found = True
    for key in [key for key in fields if key in MARKS]:
        if (value := fields.pop(key)) is None:
            continue
        if (flag := as_flag(value)) is None:
            raise bad_row(place, f"{name} has the {key} {str(value)[:40]}, which must be 0 or 1, or true or false")
        found &= flag != (key == "masked")
    return found


def _marked_parts(content: Any, details: Any, name: str, place: str) -> list[list[Any]]:
    """The pieces of an answer's text, each with whether it is trained on. None of them if all are."""
    text = text_of(content, name, place)
    parts = [(text, True)]
    if isinstance(content, list):
        parts = [
            (text_of([p], name, place), not isinstance(p, dict) or is_trained(dict(p), name, place)) for p in content
        ]
    elif details:  # axolotl's ranges of characters, with both ends included. What they leave out is not trained on.
        is_kept = [False] * len(text)
        try:
            for each in with_numbers(decoded(details, f"{name}'s 'train_detail'", place)):
                for at in range(len(text))[each["begin_offset"] : each["end_offset"] + 1]:
                    is_kept[at] = is_trained(dict(each), name, place)
        except (KeyError, TypeError):
            raise bad_row(place, f"{name}'s 'train_detail' needs 'begin_offset' and 'end_offset'") from None
        runs = itertools.groupby(zip(text, is_kept, strict=True), key=lambda pair: pair[1])
        parts = [("".join(character for character, _ in run), flag) for flag, run in runs]
    if all(flag for _, flag in parts):
        return []
    return [[piece.strip(), flag] for text, flag in parts for piece in re.split("</?think>", text) if piece.strip()]


def _message(item: Any, name: str, place: str) -> Message:
    if isinstance(item, str) and item.lstrip().startswith("{"):
        item = decoded(item, name, place)
    if not isinstance(item, dict):
        raise bad_row(place, f'{name} is {str(item)[:40]!r}, and not like {{"role": "user", "content": "..."}}')
    # Parquet gives every message the fields of all the others, as nulls.
    fields = {key.lower(): value for key, value in item.items() if value is not None}
    speaker = fields.pop("role" if "role" in fields else "from", None)
    if type(speaker) is not str or not speaker.strip():
        raise bad_row(place, f"{name} has no 'role'")
    speaker = speaker.strip().lower()
    role = _ROLES.get(speaker, speaker)
    content = fields.pop(next((key for key in ("content", "value", "text") if key in fields), "content"), None)
    calls = decoded(fields.pop("tool_calls", None) or fields.pop("function_call", None), f"{name}'s tool call", place)
    if speaker == "function_call":
        calls, content = decoded(content, f"{name}'s tool call", place), None
    if unknown := [key for key in (*MEDIA, "mask") if fields.get(key) not in (None, "", [])]:
        fix = "Say what is trained on with 'train'" if unknown[0] == "mask" else "Only text can be trained on"
        raise bad_row(place, f"{name} has {unknown[0]!r}. {fix}")
    if isinstance(content, list) and (thoughts := [part for part in content if _is_thought(part)]):
        if not all(is_trained(dict(part), name, place) for part in thoughts):
            raise bad_row(
                place, f"{name} marks a 'thinking' part as not trained on. Write it as text between <think> tags"
            )
        fields["reasoning_content"] = "".join(text_of(part["thinking"], name, place) for part in thoughts)
        content = [part for part in content if not _is_thought(part)]
    if is_unwanted(fields.get("label")):
        raise bad_row(place, f"{name} has the 'label' {fields['label']}. Say what is trained on with 'train'")
    if content is None and not calls and not fields.keys() & {*REASONING_KEYS, "tool_responses"}:
        raise bad_row(place, f"{name} has no 'content'")
    if role == "tool" and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(with_numbers(content), ensure_ascii=False)
    message = with_numbers(fields) | {"role": role, "content": text_of("" if content is None else content, name, place)}
    details = message.pop("train_detail", None) or message.pop("training_detail", None)
    may_have_marks = role == "assistant" and (details or isinstance(content, list))
    if may_have_marks and (parts := _marked_parts(content, details, name, place)):
        message |= {PARTS: parts} if any(flag for _, flag in parts) or calls else {"train": False}
    if calls:
        each = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, name, place) for call in each]
    return message


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking" and "thinking" in part


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(p, dict) and p.get("type") in _TEXT_PARTS for p in content)


def text_of(content: Any, name: str, place: str) -> str:
    """The content as one text. Parts are joined, since most templates take only a string."""
    if type(content) is float and math.isnan(content):
        raise bad_row(place, f"{name} is missing (NaN)")
    if isinstance(content, str) or type(content) in (int, float):
        return str(content)
    if not isinstance(content, list):
        raise bad_row(place, f"{name} holds a {type(content).__name__}, not text")
    texts = []
    for part in content:
        kind = (part.get("type") or "text") if isinstance(part, dict) else "text"
        text = part.get("text") if isinstance(part, dict) else part
        if kind not in _TEXT_PARTS or not isinstance(text, str):
            found = "without text" if kind in _TEXT_PARTS else f"of type {kind!r}"
            raise bad_row(place, f"{name} has a part {found}, and only text can be trained on")
        texts.append(text)
    return "".join(texts)


def _tool_call(call: Any, name: str, place: str) -> dict[str, Any]:
    """The call as templates take it, with an object for the arguments, which OpenAI's format has as a string."""
    call = with_numbers(decoded(call, f"{name}'s tool call", place))
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise bad_row(place, f"{name} has a tool call without a 'name'")
    key = next((key for key in ("arguments", "parameters", "args", "input") if function.get(key) is not None), None)
    arguments = decoded(function.get(key), f"{name}'s 'arguments'", place)
    known = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
    return known | {"id": call["id"]} if call.get("id") is not None else known


def read_tools(cell: Any, place: str) -> list[dict[str, Any]] | None:
    tools = decoded(cell, "'tools'", place)
    if not tools:
        return None
    tools = [decoded(tool, "a tool", place) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise bad_row(place, "'tools' is not a list of JSON schemas")
    return with_numbers(tools)
