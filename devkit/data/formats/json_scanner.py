"""The values of a JSON or JSON Lines file, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from devkit.core.errors import Refusal
from devkit.core.nested import is_deeper
from devkit.data.formats import files
from devkit.data.formats.files import DataFile

DEEPEST = 200  # levels of arrays and objects in one record
_GAP = re.compile(r"[\s,\ufeff]*")  # files joined with cat have byte-order marks in the middle

Record = tuple[int, Any]  # a value and the line on which it starts


class Number(str):
    """A JSON number, spelled as in the file."""


_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None)


class Scanner:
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
            except RecursionError:
                raise self._too_deep() from None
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
        if end - self.position > 2 * DEEPEST and is_deeper(value, DEEPEST):
            raise self._too_deep()
        self._advance(end)
        return value

    def _too_deep(self) -> Refusal:
        return Refusal(
            f"{self.name}, line {self.line}: the record that starts here nests values more than {DEEPEST} deep. "
            "Flatten or remove it."
        )

    def _check_size(self, end: int) -> None:
        if end - self.position > files.RECORD_LIMIT:
            if self.line == 1 and self.buffer[self.position] == "{":
                raise Refusal(
                    f"{self.name}, line 1: a record is over the limit of {files.RECORD_LIMIT:,} characters. If it "
                    "wraps many records under one key, save those as JSON Lines or as a plain array. Else split it."
                )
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
