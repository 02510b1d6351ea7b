"""A text file, which is one document."""

import itertools
import re
from collections.abc import Iterator

from devkit.core.errors import Refusal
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
    top = first.lstrip().partition("\n")[0]
    is_json = top.startswith(("{", "[")) and f'"{column}"' in first
    if column and (is_json or column in (name.strip('" ') for name in re.split(r"[,;\t|]", top))):
        raise Refusal(
            f"{file.name} seems to have the column {column!r}, but is named like text. Name it .jsonl or .csv."
        )
    yield itertools.chain([first], chunks)
