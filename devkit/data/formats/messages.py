"""From messages as datasets spell them to messages as chat templates take them."""

import ast
import json
import math
import re
import warnings
from typing import Any

from devkit.data.formats.conversation import Message, bad_row
from devkit.data.formats.json_scanner import Number

_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "function_call"], "assistant"),
    **dict.fromkeys(["function", "observation", "function_response", "function-response"], "tool"),
}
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
    """The JSON reader leaves numbers as they are spelled, which a template would put in quotes."""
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
        weight = with_numbers(message.pop("weight", 1))
        if weight not in (0, 1):
            raise bad_row(place, f"message {index + 1} has the weight {weight!r}, which must be 0 or 1")
        flags = [with_numbers(message.pop(key, True)) for key in ("train", "loss")]
        if message["role"] == "assistant" and weight and all(flags):
            answers.append(index)
        messages.append(message)
    return messages, answers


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
    if content is None and not calls:
        raise bad_row(place, f"{name} has no 'content'")
    if role == "tool" and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(with_numbers(content), ensure_ascii=False)
    message = with_numbers(fields) | {"role": role, "content": text_of("" if content is None else content, name, place)}
    if calls:
        each = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, name, place) for call in each]
    return message


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(p, dict) and p.get("type") in _TEXT_PARTS for p in content)


def text_of(content: Any, name: str, place: str) -> str:
    """Parts are joined, since most templates take only a string."""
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
    """OpenAI's format has the arguments as a string of JSON, and templates want the object."""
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
