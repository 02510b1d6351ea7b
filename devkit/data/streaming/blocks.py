"""The order in which a source's documents are read. It depends on the seed and the data alone.

Each epoch opens the shards in a shuffled order, and keeps some open at a time. A block takes some documents of each.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from devkit.core.errors import Refusal
from devkit.core.messages import collected, say
from devkit.data.formats.columns import Document
from devkit.data.sampling.sampler import shuffled
from devkit.data.streaming import shards as sharding
from devkit.data.streaming.background import in_background, stop_at_exit
from devkit.data.streaming.shards import Shards, size_of

OPEN_SHARDS = 16  # A block has about as many characters as they have bytes.
_LEAST_SHARDS = 2  # the size of a block, in shards, if the files are small
_ROW_COST = 32  # characters. Empty rows take memory too.


@dataclass(frozen=True)
class Position:
    """Where a block begins."""

    seed: str
    epoch: int = 0
    opened: int = 0  # shards of this epoch
    unfinished: tuple[tuple[int, int], ...] = ()  # each open shard, and how many of its documents have been read


class Block(NamedTuple):
    position: Position
    documents: list[Document]  # in the order that they have in the data
    ends_epoch: bool


class _OpenShard:
    def __init__(self, shard: int, read: int, documents: Iterator[Document]) -> None:
        self.shard, self.read, self.has_ended = shard, read, False
        self._documents = itertools.islice(documents, read, None)
        self._ahead: list[Document] = []

    def take(self, size: int) -> tuple[list[Document], list[str]]:
        """Documents of at least this size together, if there are so many, and what was said as they were read."""
        taken: list[Document] = []
        with collected() as notes:
            for document in itertools.chain(self._ahead, self._documents):
                stop_at_exit()
                if size <= 0:
                    self._ahead = [document]
                    break
                taken.append(document)
                size -= size_of(document) + _ROW_COST
            else:
                self.has_ended = True
        self.read += len(taken)
        return taken, list(dict.fromkeys(notes))


def read_blocks(
    shards: Shards, documents: Callable[[int], Iterator[Document]], width: int, position: Position
) -> Iterator[Block]:
    """The blocks from this position on, through all epochs. `width` shards are open, and `documents` reads one."""
    seed, epoch, opened, count = position.seed, position.epoch, position.opened, len(shards)
    if not count:
        raise Refusal(f"{shards.name} holds no text: its files are empty. Check --data and --split.")
    unfinished = [_OpenShard(shard, read, documents(shard)) for shard, read in position.unfinished]
    while True:
        position = Position(seed, epoch, opened, tuple((each.shard, each.read) for each in unfinished))
        taken: dict[int, list[Document]] = {}
        size = 0
        while size < _LEAST_SHARDS * sharding.SHARD and (unfinished or opened < count):
            if more := min(width - len(unfinished), count - opened):
                order = shuffled(f"{seed}/shards", count, epoch * count + opened, more).tolist()
                unfinished += [_OpenShard(shard, 0, documents(shard)) for shard in order]
                opened += more
            takes: list[Callable[[], tuple[list[Document], list[str]]]] = [
                partial(each.take, width * sharding.SHARD // len(unfinished)) for each in unfinished
            ]
            if shards.is_remote:  # all at once. From a disk, more threads would only slow training's down.
                takes = [in_background(take).result for take in takes]
            for each, take in zip(unfinished, takes, strict=True):
                found, notes = take()
                shards.require_unchanged(each.shard)
                taken.setdefault(each.shard, []).extend(found)
                size += sum(map(size_of, found)) + _ROW_COST * len(found)
                for note in notes:
                    say(note)
            unfinished = [each for each in unfinished if not each.has_ended]
        if ends_epoch := opened == count and not unfinished:
            epoch, opened = epoch + 1, 0
        yield Block(position, [each for shard in sorted(taken) for each in taken.pop(shard)], ends_epoch)
