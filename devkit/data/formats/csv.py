"""Documents from CSV or TSV. Every cell is text: nothing is read as a number or as missing."""

import collections
import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from devkit.core.errors import Refusal
from devkit.core.messages import collected, say
from devkit.data.formats import files
from devkit.data.formats.chat_schemas import (
    holds_conversations,
    note_spelled_messages,
    read_row,
    shape_of,
    useful_columns,
)
from devkit.data.formats.columns import Document, choose_column, matching_columns, unclear_column
from devkit.data.formats.files import DataFile

_HEADER_WITHIN = 50  # lines
_SAMPLE = 256  # rows
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\uffff"  # not a character, so the commas in a table of one column stay in its text


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    padded: bool  # a space follows each separator
    quoted: bool = True


def read(file: DataFile, column: str | None) -> Iterator[Document]:
    csv.field_size_limit(max(csv.field_size_limit(), files.RECORD_LIMIT))
    filled = ((number, line) for number, line in enumerate(file.lines(), 1) if line.strip())
    top = list(itertools.islice(filled, _HEADER_WITHIN))
    if not top:
        return
    if column is None and (conversations := _conversations(file, top)):
        yield from conversations
        return
    header = _find_header(top, column, file.name)
    index = choose_column(header.names, column, f"{file.name}, line {header.line}")
    for number, (_, cells) in enumerate(_numbered_rows(file, _settled(file, header, index, top[0][0]))):
        cell = cells[index] if index < len(cells) else None
        if column is not None and number == 0:
            note_spelled_messages(cell, column, file.name)
        yield cell


def _conversations(file: DataFile, top: list[tuple[int, str]]) -> Iterator[Document] | None:
    """The table's conversations, or None if it holds none."""
    header = _header_of_conversations(top)
    if header is None:
        return None
    names = header.names
    with collected() as notes:  # They hold only if this is the header.
        header = _settled(file, header, names.index(useful_columns(names, None)[0]), top[0][0])
    records = ((line, dict(zip(names, cells, strict=False))) for line, cells in _numbered_rows(file, header))
    sample = list(itertools.islice(records, _SAMPLE))
    if not holds_conversations([record for _, record in sample], names, None, file.reading, file.name):
        return None
    for name in useful_columns(names, None):
        if len(matching_columns(names, name)) > 1:
            raise Refusal(f"{file.name}, line {header.line} has more than one column named {name!r}. Rename one.")
    for each in notes:
        say(each)
    rows = itertools.chain(sample, records)
    return (read_row(record, None, f"{file.name}, line {line}") for line, record in rows)


def _header_of_conversations(top: list[tuple[int, str]]) -> _Header | None:
    """The widest of the lines that name such columns, so not a title. None if the header of a text comes first."""
    found = []
    for number, line in top:
        readings = [_as_header(number, line, separator) for separator in _SEPARATORS]
        found += [header for header in readings if shape_of(header.names)]
        if not found and any(matching_columns(header.names, None) for header in readings):
            return None
    header = max(found, key=lambda each: sum(map(bool, each.names)), default=None)
    return header if header is None or len(header.names) > 1 else replace(header, separator=_NO_SEPARATOR)


def _settled(file: DataFile, header: _Header, index: int, first_line: int) -> _Header:
    """The header, with the table's quoting."""
    if header.line > first_line:
        say(f"{file.name}: the header is on line {header.line}. The lines above it are left out.")
    is_one_column_tsv = header.separator == _NO_SEPARATOR and ".tsv" in file.name.lower()
    if (header.separator == "\t" or is_one_column_tsv) and _has_no_quoting(file, header, index):
        say(f"{file.name} does not quote its cells, so quotation marks are read as text.")
        return replace(header, quoted=False)
    return header


def _find_header(top: list[tuple[int, str]], column: str | None, name: str) -> _Header:
    """The first line that names the column, unless it is a title right above a wider line that does."""
    headers = [_likeliest_reading(number, line, column) for number, line in top]
    for header, below in itertools.zip_longest(headers, headers[1:]):
        is_title = below and matching_columns(below.names, column) and len(below.names) > len(header.names)
        if matching_columns(header.names, column) and not is_title:
            if true_header := _header_above(header, headers):
                raise unclear_column(true_header.names, column, f"{name}, line {true_header.line}")
            return header if len(header.names) > 1 else replace(header, separator=_NO_SEPARATOR)
    shown = next((header for header in headers if sum(map(bool, header.names)) > 1), headers[0])
    raise unclear_column(shown.names, column, f"{name}, line {shown.line}")


def _header_above(found: _Header, lines: list[_Header]) -> _Header | None:
    """A line of names that heads the same table, in which `found` is only a row with a cell such as "text"."""
    shape = (found.separator, found.padded, len(found.names))
    table = [line for line in lines if (line.separator, line.padded, len(line.names)) == shape]
    first = table[0]
    is_unbroken = found.line - first.line == table.index(found) > 0
    are_names = len(first.names) > 1 and all(name.strip()[:1].isalpha() for name in first.names)
    return first if is_unbroken and are_names else None


def _likeliest_reading(number: int, line: str, column: str | None) -> _Header:
    readings = [_as_header(number, line, separator) for separator in _SEPARATORS]
    return max(readings, key=lambda header: (bool(matching_columns(header.names, column)), len(header.names)))


def _as_header(number: int, line: str, separator: str) -> _Header:
    names = next(csv.reader([line[:100_000].rstrip("\n")], delimiter=separator, skipinitialspace=True))
    return _Header(number, names, separator, padded=line.count(separator + " ") == len(names) - 1 > 0)


def _has_no_quoting(file: DataFile, header: _Header, index: int) -> bool:
    """Whether quotation marks are text in this TSV. Some programs quote its cells as in CSV, and others never do."""
    if not any('"' in chunk for chunk in file.chunks()):
        return False
    plain = replace(header, quoted=False)
    try:
        if _looks_unquoted(_numbered_rows(file, plain), index):
            return True
    except Refusal:
        return False
    return not _parses(file, header) and _parses(file, plain)


def _looks_unquoted(rows: Iterator[tuple[int, list[str]]], index: int) -> bool:
    """Whether these rows, which were read as if the table had no quoting, look right that way."""
    has_bare_mark = False  # A program that quotes would have quoted its cell.
    opening: list[bool] | None = None  # the shape of the row in which a quotation began that has not ended yet
    votes = 0  # for: the lines inside such a quotation that look like rows of their own. Against: the others.
    for _, cells in rows:
        shape = [cell.strip().isdigit() for place, cell in enumerate(cells) if place != index]
        if opening:
            votes += 1 if shape == opening else -1
        for cell in cells:
            if '""' in cell and cell != '""':
                return False
            if opening is not None:
                opening = None if cell.endswith('"') else opening
            elif cell.lstrip().startswith('"'):
                opening = shape if cell.count('"') == 1 else None
            elif '"' in cell:
                has_bare_mark = True
    return votes > 0 or (votes == 0 and has_bare_mark)


def _parses(file: DataFile, header: _Header) -> bool:
    try:
        collections.deque(_numbered_rows(file, header), maxlen=0)
    except Refusal:
        return False
    return True


def _numbered_rows(file: DataFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        itertools.islice(file.lines(), header.line, None),
        delimiter=header.separator,
        skipinitialspace=header.padded,
        quoting=csv.QUOTE_MINIMAL if header.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    width = max(index for index, name in enumerate(header.names, 1) if name.strip())
    line = header.line + 1
    try:
        for cells in reader:
            if (len(cells) < width and "".join(cells).strip()) or "".join(cells[len(header.names) :]).strip():
                raise Refusal(
                    f"{file.name}, line {line}: the row has {len(cells)} cells, but the header on line {header.line} "
                    f"has {width}. Put double quotes around text that holds {header.separator!r} or a line break."
                )
            if cells:
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise files.record_too_long(f"{file.name}, line {line}") from error
        raise Refusal(
            f"{file.name}, line {line}: a quoted cell does not end where it should. Close its quotes, and double "
            "each quotation mark inside it."
        ) from error
