"""The rows of a streamed source. Rank 0 reads each block ahead of training, and sends it to the others."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from devkit.core.bucket import Unreachable
from devkit.core.errors import Failure, Refusal, summarise
from devkit.core.messages import say
from devkit.data.formats.conversation import text_and_conversations
from devkit.data.holdout import RowShape, conversation_rows
from devkit.data.sampling.conversation_rows import Conversations
from devkit.data.sampling.mix import Concatenated
from devkit.data.sampling.rows import ENDLESS, AllWindows, Rows
from devkit.data.sampling.sampler import shuffled
from devkit.data.sources.notes import count
from devkit.data.store.cache import MOST_NOTES
from devkit.data.store.stream import Stream
from devkit.data.streaming.background import in_background
from devkit.data.streaming.blocks import Position
from devkit.data.streaming.source import Source, TokenBlock
from devkit.runtime.runtime import Runtime

T = TypeVar("T")
_LONGEST_WAIT = 3600  # seconds, after which a read counts as hung
_WAIT_WHEN_STOPPING = 10  # seconds, after which a job that has to stop saves without the block that it waits for


def on_main(rt: Runtime, work: Callable[[], T], has_trained: bool = False) -> T:
    """Rank 0's result or error, on every rank. They wait outside any collective, so `work` may take any time.

    Once a run `has_trained`, an outage is a failure, which --restarts tries again, and not a refusal.
    """
    result = cause = None
    problem: Exception | None = None
    with rt.suspend_watchdog():
        try:
            result = work() if rt.is_main else None
        except (Refusal, Failure) as error:
            is_outage = has_trained and isinstance(error, Unreachable) and "PermissionError" not in error.reason
            problem = (Failure if is_outage or isinstance(error, Failure) else Refusal)(str(error))
        except Exception as error:
            problem, cause = RuntimeError(f"The data cannot be read: {summarise(error)}"), error
    result, problem = rt.broadcast((result, problem))
    if problem:
        raise problem from cause
    return result  # type: ignore[return-value]


def position_of(bookmark: Mapping[str, Any]) -> Position:
    stored = bookmark["position"]
    return Position(**stored | {"unfinished": tuple(map(tuple, stored["unfinished"]))})


class _Loaded(NamedTuple):
    block: TokenBlock
    rows: Rows
    start: int  # the number of its first row

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)


class StreamedRows(Concatenated):
    """Rows are numbered from block to block, through all epochs. Only those of the latest `order` can be read."""

    def __init__(
        self,
        source: Source,
        blocks: Iterator[TokenBlock],
        first: TokenBlock,
        shape: RowShape,
        bookmark: Mapping[str, Any],
    ) -> None:
        """`first` was taken from `blocks`. The `bookmark` is an earlier launch's of it, or has a `revision` alone."""
        self.name, self._identity, self._shape = source.shards.name, source.identity, shape
        self._reader: _Reader | None = _Reader(source, blocks)
        self._said: set[str] = set()
        self._loaded: deque[_Loaded] = deque()
        self._add(first, bookmark.get("row", 0))
        self._sample, self.revision = self._loaded[0].rows, bookmark["revision"]
        if not len(self.sample):
            raise Refusal(
                f"The first block of {self.name} has no answer within --seq-len. Raise it, or give other data."
            )
        self.seq_len, self.is_packed = shape.seq_len, self.sample.is_packed
        # The first block stands for all. A resume keeps its figure, from which a data mix's order follows.
        self._form = [shape.seq_len, self.is_packed, shape.train_on]
        measured = self.sample.coverage()[0] / len(self.sample)
        self._targets = bookmark["targets"] if bookmark.get("form") == self._form else measured
        self._has_conversations = first.stream.answers is not None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}

    def __len__(self) -> int:
        return ENDLESS

    def connect(self, rt: Runtime, has_to_stop: Callable[[], bool]) -> None:
        self._rt, self._has_to_stop = rt, has_to_stop

    @property
    def sample(self) -> Rows:
        return self._sample

    def coverage(self) -> tuple[int, int]:
        return (round(self._targets * ENDLESS),) * 2

    def order(self, seed: int | str, start: int, count: int) -> np.ndarray:
        """All ranks call it together, and go on from call to call."""
        if str(seed) != self._loaded[0].block.position.seed or start < self._loaded[0].start:
            self._loaded.clear()  # A branch with new data has a shuffle of its own.
            self._add(self._receive(Position(str(seed))), 0)
        while self._loaded[-1].stop < start + count:
            self._add(self._receive(), self._loaded[-1].stop)
            self._drop_before(start)
        self._drop_before(start)
        if self._reader:
            self._reader.read_ahead(math.ceil(count / max(1, len(self._loaded[0].rows), len(self._loaded[-1].rows))))
        self._number([each.rows for each in self._loaded], self._loaded[0].start)
        parts = []
        for _, rows, first in self._loaded:
            skipped, stop = max(0, start - first), min(len(rows), start + count - first)
            if skipped < stop:
                parts.append(first + shuffled(f"{seed}/rows/{first}", len(rows), skipped, stop - skipped))
        return np.concatenate(parts)

    def bookmarks(self) -> dict[str, Any]:
        block, _, row = self._loaded[0]
        place = {"position": asdict(block.position), "row": row, "digest": block.stream.digest}
        return {self._identity: place | {"revision": self.revision, "form": self._form, "targets": self._targets}}

    def _receive(self, anew_from: Position | None = None) -> TokenBlock:
        def take() -> TokenBlock:
            assert self._reader
            return self._reader.take(anew_from, self._has_to_stop)

        block = on_main(self._rt, take, has_trained=True)
        if (block.stream.answers is not None) != self._has_conversations:
            raise text_and_conversations(self.name)
        return block

    def _add(self, block: TokenBlock, start: int) -> None:
        rows = rows_of(block.stream, self._shape)
        if self._loaded and block.position.epoch > (epoch := self._loaded[-1].block.position.epoch):
            say(f"{self.name}: epoch {epoch + 1} ends after row {start:,}.")
        new = {re.sub(r"[\d,]+", "", note): note for note in block.notes}  # Each block says the same, in other numbers.
        for kind in [kind for kind in new if kind not in self._said][:MOST_NOTES]:
            self._said.add(kind)
            say(new[kind])
        if isinstance(rows, Conversations) and (cut := rows.cut + rows.lost_to_cut):
            say(
                f"warning: {self.name}: --seq-len {rows.seq_len} cuts the answers of {count(cut, 'conversation')} of "
                f"the next {block.stream.length:,}. The longest has {int(np.diff(rows.bounds).max()):,} tokens."
            )
        self._loaded.append(_Loaded(block, rows, start))

    def _drop_before(self, row: int) -> None:
        while len(self._loaded) > 1 and self._loaded[0].stop <= row:
            self._loaded.popleft()


def rows_of(stream: Stream, shape: RowShape) -> Rows:
    if stream.answers is not None:
        return conversation_rows(stream, shape, 0, stream.length)
    if stream.bounds is None:  # The last row is short, so that no token is left over.
        return AllWindows(stream.tokens, shape.seq_len, starts=stream.starts)
    return stream.rows(shape.seq_len, 0, stream.length)


def _next_after(earlier: list[Future[TokenBlock]], blocks: Iterator[TokenBlock]) -> TokenBlock:
    wait(earlier)
    return next(blocks)


class _Reader:
    def __init__(self, source: Source, blocks: Iterator[TokenBlock]) -> None:
        self._source, self._blocks = source, blocks
        self._ahead: deque[Future[TokenBlock]] = deque()

    def read_ahead(self, blocks: int) -> None:
        while len(self._ahead) < blocks:
            self._ahead.append(in_background(partial(_next_after, list(self._ahead)[-1:], self._blocks)))

    def take(self, anew_from: Position | None, has_to_stop: Callable[[], bool]) -> TokenBlock:
        if anew_from:
            self._blocks, self._ahead = self._source.blocks(anew_from), deque()
        self.read_ahead(1)
        name, waited = self._source.shards.name, 0
        while not wait([self._ahead[0]], _WAIT_WHEN_STOPPING).done:
            waited += _WAIT_WHEN_STOPPING
            if has_to_stop():
                raise Failure(f"The job has to stop, and is still waiting to read {name}.")
            if waited >= _LONGEST_WAIT:
                raise Failure(f"The next block of {name} has not come in {waited:,} s. Check its disk or its server.")
            if waited % 60 == 0:
                say(f"note: training has waited {waited:,} s for the next block of {name}.")
        return self._ahead.popleft().result()
