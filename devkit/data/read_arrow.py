"""Documents from Parquet, Arrow and the tables of the datasets library."""

import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from devkit.core.errors import Refusal
from devkit.data import files
from devkit.data.columns import choose_column
from devkit.data.files import DataFile

BATCH_ROWS = 256
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.null())


def read_parquet(file: DataFile, column: str | None) -> Iterator[str | None]:
    with _seekable(file) as stream:
        # Without a buffer size, pyarrow holds a whole row group, which may be the whole file.
        table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        name = text_column(table.schema_arrow, column, file.name)
        yield from texts(table.iter_batches(BATCH_ROWS, columns=[name], use_threads=False), name, file.name)


def read_arrow(file: DataFile, column: str | None) -> Iterator[str | None]:
    with _seekable(file) as stream:
        has_footer = stream.read(6) == b"ARROW1"
        stream.seek(0)
        reader = pa.ipc.open_file(stream) if has_footer else pa.ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader
        yield from texts(batches, text_column(reader.schema, column, file.name), file.name)


def text_column(schema: pa.Schema, wanted: str | None, place: str) -> str:
    field = schema.field(choose_column(schema.names, wanted, place))
    if (field.type.value_type if pa.types.is_dictionary(field.type) else field.type) not in _TEXT_TYPES:
        raise Refusal(
            f"{place}: column {field.name!r} holds {field.type}, not text. The columns are: "
            f"{', '.join(map(repr, schema.names))}. Name one that holds text with --text-column."
        )
    return field.name


def texts(batches: Iterable[Any], column: str, place: str) -> Iterator[str | None]:
    row = 0
    for batch in batches:
        cells = batch.column(column)
        cells.validate(full=True)  # damaged offsets would otherwise be followed
        for start in range(0, len(cells), BATCH_ROWS):
            for text in cells.slice(start, BATCH_ROWS).cast(pa.large_string()).to_pylist():
                row += 1
                if text and len(text) > files.RECORD_LIMIT:
                    raise files.record_too_long(f"{place}, row {row}")
                yield text


@contextmanager
def _seekable(file: DataFile) -> Iterator[Any]:
    with file.open() as stream:
        if isinstance(stream, io.BufferedReader):
            yield stream
            return
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(stream, unpacked)
            unpacked.seek(0)
            yield unpacked
