"""The documents that validate a streamed run. There is a limit to them, so that no corpus makes the start slower."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from devkit.core.messages import say
from devkit.data.formats.columns import Document
from devkit.data.holdout import DEFAULT_VAL_FRACTION
from devkit.data.streaming.shards import Shards, Text, size_of

MOST_HELD_OUT = 1 << 23  # characters or token ids


class Gap(NamedTuple):
    """The documents of a shard that are held out."""

    start: int
    stop: int
    kept: int = 0  # characters or token ids at the start of the first, which train


def first_documents(shards: Shards) -> list[Document]:
    """The documents of --val-data, or of files named for validation, up to the limit."""
    found, is_all = _up_to_limit(itertools.chain.from_iterable(map(shards.documents, range(len(shards)))))
    if not is_all:
        say(f"{shards.name}: under --stream, its first {sum(map(size_of, found)):,} characters or ids validate.")
    return found


def hold_out_end(shards: Shards, fraction: float | None) -> tuple[list[Document], dict[int, Gap]]:
    """The last documents of a source, and where they lie. Of a last shard beyond the limit, the last within it."""
    wanted_bytes = (fraction or DEFAULT_VAL_FRACTION) * shards.size
    read: dict[int, list[Document]] = {}
    size, size_in_bytes, is_all = 0, 0, True
    for shard in reversed(range(len(shards))):
        if size >= MOST_HELD_OUT or (size and size_in_bytes >= wanted_bytes):
            break
        (_, start, stop), (read[shard], is_all) = shards.place(shard), _up_to_limit(shards.documents(shard))
        size, size_in_bytes = size + sum(map(size_of, read[shard])), size_in_bytes + stop - start
    characters_per_byte = max(size / max(1, size_in_bytes), 0 if is_all else 1)
    wanted = min(MOST_HELD_OUT, round(wanted_bytes * characters_per_byte))
    held: list[Document] = []
    gaps: dict[int, Gap] = {}
    for shard, documents in read.items():
        for index, document in reversed(list(enumerate(documents))):
            kept = max(0, size_of(document) - wanted)
            if not isinstance(document, Text | np.ndarray):
                if kept and fraction is None:  # By default a small set keeps all its rows.
                    wanted = 0
                kept = 0
            if wanted <= 0:
                return held[::-1], gaps
            held.append(_sliced(document, slice(kept, None)))
            gaps[shard] = Gap(index, len(documents), kept)
            wanted -= size_of(document)
    return held[::-1], gaps


def training_documents(shards: Shards, gaps: Mapping[int, Gap], shard: int) -> Iterator[Document]:
    gap = gaps.get(shard, Gap(0, 0))
    for index, document in enumerate(shards.documents(shard)):
        if not gap.start <= index < gap.stop:
            yield document
        elif index == gap.start and gap.kept:
            yield _sliced(document, slice(gap.kept))


def _sliced(document: Document, span: slice) -> Document:
    if isinstance(document, Text):
        return Text(document[span])
    return document[span] if isinstance(document, np.ndarray) else document


def _up_to_limit(documents: Iterable[Document]) -> tuple[list[Document], bool]:
    """The first documents, and whether they are all."""
    found, size = list[Document](), 0
    for document in documents:
        if size >= MOST_HELD_OUT:
            return found, False
        found.append(document)
        size += size_of(document)
    return found, True
