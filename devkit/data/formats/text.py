"""A text file, which is one document."""

import itertools
import re
from collections.abc import Iterator

from devkit.core.messages import say
from devkit.data.formats.columns import Document
from devkit.data.formats.files import DataFile

_CHECKSUM_LIST = re.compile(r"(([0-9a-fA-F]{32,128} [ *]\S.*|(MD5|SHA\d+) \(.+\) = [0-9a-f]{32,128})(\n+|\Z))+")


def read(file: DataFile, column: str | None) -> Iterator[Document]:
    chunks = file.chunks()
    first = next(chunks, "")
    if _CHECKSUM_LIST.fullmatch(first.rpartition("\n")[0] or first):
        say(f"{file.name} is a list of checksums, and is left out.")
        return
    if column:
        say(f"warning: {file.name} is read as plain text, without --text-column. Name a table .csv, .tsv or .jsonl.")
    yield itertools.chain([first], chunks)
