"""Documents from CSV or TSV. Every cell is text: nothing is read as a number or as missing."""

import collections
import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats import files
from devkit.data.formats.chat_schemas import shape_of, useful_columns
from devkit.data.formats.columns import Document, matching_columns, unclear_column
from devkit.data.formats.files import DataFile
from devkit.data.formats.records import read_records

_HEADER_WITHIN = 50  # lines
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
    header = _find_header(top, column, file.name)
    if header.line > top[0][0]:
        say(f"{file.name}: the header is on line {header.line}. The lines above it are left out.")
    names = header.names
    used = [*(names[index] for index in matching_columns(names, column)), *useful_columns(names, column)]
    if twice := [name for name in used if len(matching_columns(names, name)) > 1]:
        raise Refusal(f"{file.name}, line {header.line} has more than one column named {twice[0]!r}. Rename one.")
    is_one_column_tsv = header.separator == _NO_SEPARATOR and ".tsv" in file.name.lower()
    if (header.separator == "\t" or is_one_column_tsv) and _has_no_quoting(file, header, names.index(used[0])):
        say(f"{file.name} does not quote its cells, so quotation marks are read as text.")
        header = replace(header, quoted=False)
    records = ((line, dict(zip(names, cells, strict=False))) for line, cells in _numbered_rows(file, header))
    yield from read_records(records, file, column)


def _find_header(top: list[tuple[int, str]], column: str | None, name: str) -> _Header:
    """The first line that names the columns to read, unless it is a title right above a wider line that does."""

    def is_header(line: _Header) -> bool:
        return bool(matching_columns(line.names, column) or (column is None and shape_of(line.names)))

    readings = ([_as_header(number, line, separator) for separator in _SEPARATORS] for number, line in top)
    headers = [max(each, key=lambda header: (is_header(header), len(header.names))) for each in readings]
    for header, below in itertools.zip_longest(headers, headers[1:]):
        is_title = below and is_header(below) and sum(map(bool, below.names)) > sum(map(bool, header.names))
        if is_header(header) and not is_title:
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
