"""Documents from Parquet, Arrow and the tables of the datasets library."""

import io
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from devkit.core.errors import Refusal
from devkit.data.formats import files
from devkit.data.formats.chat_schemas import holds_conversations, read_row, useful_columns
from devkit.data.formats.columns import IDS, MASK, Document, choose_column, note_labels, token_row, wants_ids
from devkit.data.formats.conversation import Reading
from devkit.data.formats.files import DataFile
from devkit.data.formats.messages import MEDIA
from devkit.data.formats.pairs import pair_columns, read_pair

BATCH_ROWS = 256
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.null())


@dataclass(frozen=True)
class Table:
    place: str
    schema: pa.Schema
    batches: Callable[[list[str]], Iterable[pa.RecordBatch]]  # from its first row, with at least these columns
    rows_before: int = 0


def read(file: DataFile, column: str | None) -> Iterator[Document]:
    with _seekable(file) as stream:
        magic = stream.read(6)
        if magic.startswith(b"PAR1"):
            table = _parquet(_open_parquet(stream), file.name)
        else:
            table = _ipc(stream, file.name, magic == b"ARROW1")
        yield from read_table(table, column, file.reading)


def read_row_groups(file: DataFile, column: str | None, start: int, stop: int) -> Iterator[Document]:
    """The documents of a Parquet file's row groups that begin within these bytes."""
    with file.open() as stream:
        parquet = _open_parquet(stream)
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        own = [index for index, each in enumerate(groups) if start <= each.column(0).data_page_offset < stop]
        if own:
            table = _parquet(parquet, file.name, own, sum(each.num_rows for each in groups[: own[0]]))
            yield from read_table(table, column, file.reading)


def _open_parquet(stream: IO[bytes]) -> pq.ParquetFile:
    # Without a buffer size, pyarrow holds a whole row group, which may be the whole file.
    return pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def _parquet(file: pq.ParquetFile, name: str, groups: list[int] | None = None, rows_before: int = 0) -> Table:
    batches = partial(file.iter_batches, BATCH_ROWS, groups, use_threads=False)
    return Table(name, file.schema_arrow, lambda names: batches(columns=names), rows_before)


def _ipc(stream: IO[bytes], name: str, has_footer: bool) -> Table:
    def from_the_start() -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
        stream.seek(0)
        return pa.ipc.open_file(stream) if has_footer else pa.ipc.open_stream(stream)

    def batches(columns: list[str]) -> Iterable[pa.RecordBatch]:
        reader = from_the_start()
        return map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader

    return Table(name, from_the_start().schema, batches)


def read_table(table: Table, wanted: str | None, reading: Reading) -> Iterator[Document]:
    names = table.schema.names
    if reading == "pairs":
        columns = pair_columns(names)
        for row, cells in enumerate(_rows(table, columns, _cells), table.rows_before + 1):
            yield read_pair(dict(zip(columns, cells, strict=True)), f"{table.place}, row {row}")
        return
    if columns := useful_columns(names, wanted):
        rows = _rows(table, columns, _cells)
        records = (dict(zip(columns, row, strict=True)) for row in rows)
        sample = list(itertools.islice(records, BATCH_ROWS))
        if holds_conversations(sample, names, wanted, reading, table.place):
            for row, record in enumerate(itertools.chain(sample, records), table.rows_before + 1):
                yield read_row(record, wanted, f"{table.place}, row {row}", reading)
            return
    yield from _documents(table, wanted)


def _rows(
    table: Table, columns: list[str], convert: Callable[[str, pa.Array], Iterable[Any]]
) -> Iterator[tuple[Any, ...]]:
    for batch in table.batches(columns):
        for name in columns:
            batch.column(name).validate(full=True)  # Damaged offsets would otherwise be followed.
        for start in range(0, len(batch), BATCH_ROWS):
            yield from zip(
                *(convert(name, batch.column(name).slice(start, BATCH_ROWS)) for name in columns), strict=True
            )


def _cells(name: str, cells: pa.Array) -> list[Any]:
    if name.lower() in MEDIA:  # It only matters whether there are any.
        return [bool(cell) or None for cell in cells.to_pylist()]
    return [_as_in_json(cell, cells.type) for cell in cells.to_pylist()]


def _as_in_json(value: Any, kind: pa.DataType) -> Any:
    """The cell as JSON would have it, without the nulls that a struct has for the fields of other rows."""
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _as_in_json(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and pa.types.is_map(kind):
        return {key: _as_in_json(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and not pa.types.is_integer(kind.value_type):
        return [_as_in_json(item, kind.value_type) for item in value]
    return value


def _documents(table: Table, wanted: str | None) -> Iterator[Document]:
    """The text of each row, or else its token ids. Python sees no other column, and no single id."""
    names, place = table.schema.names, table.place
    if wants_ids(names, wanted) and _holds_ids(table.schema.field(IDS).type):
        wanted = IDS
    field = table.schema.field(choose_column(names, wanted, place))
    if has_ids := _holds_ids(field.type):
        note_labels(names, place)
    elif (field.type.value_type if pa.types.is_dictionary(field.type) else field.type) not in _TEXT_TYPES:
        raise Refusal(
            f"{place}: column {field.name!r} holds {field.type}, not text. The columns are: "
            f"{', '.join(map(repr, names))}. Name one that holds text with --text-column."
        )
    columns = [field.name, MASK] if has_ids and field.name != MASK and MASK in names else [field.name]
    rows = _rows(table, columns, _arrays if has_ids else _texts)
    for row, (cell, *mask) in enumerate(rows, table.rows_before + 1):
        if isinstance(cell, str) and len(cell) > files.RECORD_LIMIT:
            raise files.record_too_long(f"{place}, row {row}")
        yield (
            token_row(cell, mask[0] if mask else None, f"{place}, row {row}") if isinstance(cell, np.ndarray) else cell
        )


def _holds_ids(kind: pa.DataType) -> bool:
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and pa.types.is_integer(kind.value_type)


def _arrays(name: str, cells: pa.Array) -> list[np.ndarray | None]:
    return [cell.values.to_numpy(zero_copy_only=False) if cell.is_valid else None for cell in cells]


def _texts(name: str, cells: pa.Array) -> list[str | None]:
    return cells.cast(pa.large_string()).to_pylist()


@contextmanager
def _seekable(file: DataFile) -> Iterator[IO[bytes]]:
    with file.open() as stream:
        if isinstance(stream, io.BufferedReader):
            yield stream
            return
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(stream, unpacked)
            unpacked.seek(0)
            yield unpacked
