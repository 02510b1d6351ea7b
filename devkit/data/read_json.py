"""Documents from JSON Lines or JSON. Both are streamed, and either may have the other's extension."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from devkit.core.errors import Refusal
from devkit.data import files
from devkit.data.columns import choose_column, matching_columns
from devkit.data.files import DataFile

_SAMPLE = 1000  # the records whose keys are the file's columns
_GAP = re.compile(r"[\s,\ufeff]*")  # files joined with cat have byte-order marks in the middle
_SURROGATE = re.compile(r"[\ud800-\udfff]")

Record = tuple[int, Any]  # a value and the line on which it starts


class _Number(str):
    """A JSON number, spelled as in the file."""


_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None)


def read_json(file: DataFile, column: str | None, note: Callable[[str], None]) -> Iterator[str | None]:
    records = iter(_Scanner(file))
    sample = list(itertools.islice(records, _SAMPLE))
    if len(sample) == 1:
        line, value = sample[0]
        sample = [(line, record) for record in _unwrapped(value, column)]
    names = list(dict.fromkeys(key for _, record in sample if isinstance(record, dict) for key in record))
    if names and not matching_columns(names, column):
        column = names[choose_column(names, column, f"{file.name}, line {sample[0][0]}")]
    for line, record in itertools.chain(sample, records):
        text = _text_of(record, column or "text", f"{file.name}, line {line}")
        if text and not text.isascii() and _SURROGATE.search(text):
            note(f"{file.name} has halves of surrogate pairs, which are not characters. Each is read as U+FFFD.")
            text = _SURROGATE.sub("\ufffd", text)
        yield text


def _unwrapped(value: Any, column: str | None) -> list[Any]:
    """The records in a file that is one object: {"text": [...]}, pandas' {"text": {"0": ...}} or {"data": [...]}."""
    if not isinstance(value, dict):
        return [value]
    if matches := matching_columns(list(value), column):
        cells = list(value.values())[matches[0]]
        if isinstance(cells, dict) and all(key.isdigit() for key in cells):
            cells = list(cells.values())
        return cells if isinstance(cells, list) else [value]
    lists = [field for field in value.values() if isinstance(field, list)]
    if len(lists) == 1 and (len(value) == 1 or any(isinstance(item, dict) for item in lists[0])):
        return lists[0]
    return [value]


def _text_of(record: Any, column: str, place: str) -> str | None:
    if not isinstance(record, dict):
        if record is None or type(record) is str:
            return record
        raise Refusal(f'{place}: {str(record)[:40]} is not a document. Write each as {{"text": "..."}} or a string.')
    if column not in record:
        keys = list(record)
        if not matching_columns(keys, column):
            return None
        column = keys[choose_column(keys, column, place)]
    value = record[column]
    if value is not None and not isinstance(value, str):
        raise Refusal(
            f"{place}: {column!r} holds a {type(value).__name__}, not text. The columns are: "
            f"{', '.join(map(repr, record))}. Name one that holds text with --text-column."
        )
    return value


class _Scanner:
    """Yields the values at the top level of a file, and the items of an array there, holding one at a time."""

    def __init__(self, file: DataFile) -> None:
        self.name, self.chunks = file.name, file.chunks()
        self.buffer, self.position, self.line = "", 0, 1

    def __iter__(self) -> Iterator[Record]:
        in_array = False
        while character := self._next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self.position += 1
            else:
                yield self.line, self._value()
        if in_array:
            raise Refusal(f"{self.name}, line {self.line}: the file ends inside an array. Copy or download it again.")

    def _next_character(self) -> str:
        while True:
            gap = _GAP.match(self.buffer, self.position)
            self._advance(gap.end() if gap else self.position)
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
                break
            except json.JSONDecodeError as error:
                self._check_size(error.pos)
                # The buffer may end inside a string, an escape or a word such as -Infinity.
                unterminated = error.msg.startswith("Unterminated")
                if unterminated:
                    self._check_size(len(self.buffer))
                if not ((unterminated or error.pos > len(self.buffer) - 16) and self._read_more()):
                    raise Refusal(
                        f"{self.name}, line {self.line}: the record that starts here is not valid JSON "
                        f"({error.msg.removesuffix(' at')} at {error.doc[error.pos : error.pos + 20]!r}). "
                        "Repair or remove it."
                    ) from error
        self._check_size(end)
        self._advance(end)
        return value

    def _check_size(self, end: int) -> None:
        if end - self.position > files.RECORD_LIMIT:
            raise files.record_too_long(f"{self.name}, line {self.line}")

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long record is parsed a few times only. False at the file's end."""
        parts, added = [self.buffer[self.position :]], 0
        for chunk in self.chunks:
            parts.append(chunk)
            added += len(chunk)
            if added > len(parts[0]):
                break
        self.buffer, self.position = "".join(parts), 0
        return added > 0
