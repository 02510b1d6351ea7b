"""One source's blocks as tokens. Only rank 0 has this."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from devkit.core import durable
from devkit.core.errors import Refusal
from devkit.core.messages import collected
from devkit.core.urls import cache_folder
from devkit.data.contents import Contents, Part
from devkit.data.formats.columns import Document
from devkit.data.leak_check import without
from devkit.data.sources.files import SourceShard
from devkit.data.store.cache import encode_shard, erase_drafts, unwritable
from devkit.data.store.cache_entry import Entry, write_tokens
from devkit.data.store.stream import Stream, StreamLoader
from devkit.data.store.tokens import TokenFiles, TokensInMemory
from devkit.data.streaming.blocks import Position, read_blocks
from devkit.data.streaming.held_out import Gap, training_documents
from devkit.data.streaming.shards import Shards, Text


class Tokenised(NamedTuple):
    stream: Stream  # in memory, so that it can be sent to the other ranks
    contents: Contents


class TokenBlock(NamedTuple):
    position: Position
    stream: Stream
    notes: list[str]
    whole: Contents | None  # what it holds, if that is all of the source


@dataclass(frozen=True)
class Source:
    index: int  # in a data mix, whose sources may have files of the same names and sizes
    shards: Shards
    gaps: dict[int, Gap]
    width: int  # open shards
    loader: StreamLoader
    held_out: Contents  # of all sources and of any trunk. No copy of it is trained on.

    def blocks(self, position: Position) -> Iterator[TokenBlock]:
        """The blocks that have any tokens, from this position on."""
        name, last_epoch = self.shards.name, position.epoch
        blocks = read_blocks(self.shards, partial(training_documents, self.shards, self.gaps), self.width, position)
        while True:
            with collected() as notes:
                position, documents, ends_epoch = next(blocks)
                is_whole = ends_epoch and position == Position(position.seed)
                found = tokenise(name, documents, self.loader, self.held_out, is_whole)
            del documents
            if found:
                last_epoch = position.epoch + 1
                yield TokenBlock(
                    position, found.stream, list(dict.fromkeys(notes)), found.contents if is_whole else None
                )
            elif ends_epoch and position.epoch >= last_epoch:
                raise Refusal(
                    f"{name} has nothing to train on: its documents are empty, or are validation data. Check --data, "
                    "--split, --text-column and --val-fraction."
                )

    @property
    def identity(self) -> str:
        """What decides the blocks and can be known without reading them, wherever the files lie."""
        options = self.loader.options
        files = [(file.name, file.size) for file in self.shards.files]
        reading = [options.encoding, options.special_tokens, options.token_dtype, options.packing]
        return hashlib.sha256(
            repr([self.index, files, self.shards.column, reading, self.gaps, self.width]).encode()
        ).hexdigest()


def tokenise(
    name: str, documents: Sequence[Document], loader: StreamLoader, but: Contents, lists: bool = True
) -> Tokenised | None:
    """The documents without copies of `but`, or None if nothing is left. Their contents are empty unless it `lists`."""
    with _entry(name, documents, loader) as whole:
        if whole and (stream := _in_memory(rest := without(whole, but))):
            return Tokenised(stream, Contents.of([Part(rest)] if lists else []))
    return None


@contextmanager
def _entry(name: str, documents: Sequence[Document], loader: StreamLoader) -> Iterator[Stream | None]:
    """The documents as an entry of the token cache that lasts for this block, and has had an entry's checks."""
    shard = SourceShard(name, None, lambda: (iter([each]) if isinstance(each, Text) else each for each in documents))
    chunks = list(encode_shard(shard, loader.encoder, loader.chats))  # first, so that a kill seldom leaves files
    root = cache_folder() / "stream"
    try:
        root.mkdir(parents=True, exist_ok=True)
        erase_drafts(root)
        with tempfile.TemporaryDirectory(prefix=durable.PARTIAL, dir=root, ignore_cleanup_errors=True) as folder:
            manifest = write_tokens(Path(folder), name, chunks, lambda tokens: None)
            chunks.clear()
            yield loader.open(name, [Entry(Path(folder), manifest, name)]) if manifest.documents else None
    except OSError as error:
        raise unwritable(root, error) from error


def _in_memory(stream: Stream) -> Stream | None:
    if len(stream.tokens) < 2:
        return None
    pieces = [tokens for _, tokens in stream.tokens.pieces(0, len(stream.tokens))]
    file = TokensInMemory(np.concatenate(pieces), stream.name)
    return replace(stream, tokens=TokenFiles.of([file], stream.tokens.vocab_size), hashes={})
