"""The table of data formats. To add one, write a module here with `read(file, column)`, and list its extensions."""

import importlib
import os
import re
from collections.abc import Iterator

from devkit.data.formats.columns import Document
from devkit.data.formats.files import DataFile

# Each extension's module, which is imported when it is first needed. Raw tokens and archives have no documents to read.
FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ".raw"], "text"),
    **dict.fromkeys([".json", ".jsonl", ".jsonlines", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
    **dict.fromkeys([".parquet", ".pq", ".arrow", ".feather", ".ipc"], "arrow"),
    **dict.fromkeys([".bin", ".npy"], "tokens"),
    ".zip": "zip",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4)$")


def format_of(name: str) -> str | None:
    return FORMATS.get(os.path.splitext(uncompressed(name))[1])


def uncompressed(name: str) -> str:
    """The name in lower case, without an ending such as .gz."""
    return _COMPRESSED.sub("", name.lower())


def read_file(file: DataFile, column: str | None) -> Iterator[Document]:
    """The file's documents. A file of unknown format is text."""
    return importlib.import_module(f"{__package__}.{format_of(file.name) or 'text'}").read(file, column)
