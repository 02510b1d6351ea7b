"""Cuts each global batch among the ranks, and reads ahead of training."""

import math
import time
import zlib
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from devkit.config.layout import Layout
from devkit.config.settings import BatchShape, Settings
from devkit.data.formats.conversation import IGNORE
from devkit.data.sampling.rows import Rows
from devkit.data.tokenize.special import start_tokens
from devkit.runtime.runtime import Runtime

_READ_AHEAD_TOKENS = 2**15  # Small batches are read several at a time: each hand-over between threads costs a wait.


@dataclass(kw_only=True)
class Batch:
    """This rank's part of one step's batch. A recipe may change or replace its targets and weights."""

    step: int
    inputs: torch.Tensor  # [micro-batch, row, position]
    targets: torch.Tensor  # the same shape; -100 where nothing is predicted
    tokens: int  # the targets that count, over all ranks
    # Under --document-attention, each input's position in its document. It covers whole rows, also under --cp.
    documents: torch.Tensor | None = None
    weights: torch.Tensor | None = None  # Each multiplies a target's loss. A run's batches come with ones.
    rows: np.ndarray | None = None  # [micro-batch, row]: each one's number in the data, or -1 if it only fills up
    checksum: int = 0  # summed over the ranks, modulo 2**32, it identifies the global batch
    waited: float = 0.0  # seconds that training waited for it
    bookmarks: dict[str, Any] | None = None  # under --stream, where a resume after this step begins to read


class Feed:
    """This rank's batches. --document-attention needs the id that ends a document, and any tokenizer."""

    def __init__(
        self,
        rt: Runtime,
        settings: Settings,
        end_of_text: int | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        self._end_of_text = end_of_text
        self._bos_is_eos = (
            settings.document_attention and tokenizer is not None and start_tokens(tokenizer)[:1] == [end_of_text]
        )
        shape = BatchShape.of(settings)
        self._rt, self._settings = rt, settings
        self._layout = Layout.of(settings, rt.world_size)
        self._at = self._layout.coordinates(rt.rank)
        self._batch_size, self._micro_batch_size = shape.batch_size, shape.micro_batch_size

    def training(
        self, rows: Rows, first_step: int, origin: int = 0, rows_done: int | None = None
    ) -> Generator[Batch, None, None]:
        """The batches up to the last step. A branch whose data or batch size changed after step `origin` says so.

        It goes on after `rows_done` rows of the usual order. Without that it begins a shuffle of its own, so that it
        does not repeat the batches that its trunk began with.
        """
        steps = range(first_step, (self._settings.steps or 0) + 1)
        together = max(1, _READ_AHEAD_TOKENS // (self._batch_size * rows.seq_len))

        def read(some: range, indices: np.ndarray, bookmarks: dict[str, Any]) -> list[Batch]:
            batches = map(partial(self._batch, rows), some, np.split(indices, len(some)))
            return [replace(batch, bookmarks=bookmarks) for batch in batches]

        def start_reading(some: range) -> Future[list[Batch]]:
            # The order is found in this thread, because for streamed rows the ranks do that together.
            return reader.submit(read, some, self._order(rows, some[0], len(some), origin, rows_done), rows.bookmarks())

        with ThreadPoolExecutor(1, "devkit-data") as reader:
            for start in range(0, len(steps), together):
                asked_at = time.perf_counter()
                if not start:
                    upcoming = start_reading(steps[:together])
                batches = upcoming.result()
                if following := steps[start + together : start + 2 * together]:
                    upcoming = start_reading(following)
                for batch in batches:
                    yield self._to_device(batch, asked_at)
                    asked_at = time.perf_counter()

    def training_rows(self, rows: Rows, first_step: int, origin: int = 0, rows_done: int | None = None) -> np.ndarray:
        """The rows that `training` will read, each once."""
        is_read, stop = np.zeros(len(rows), bool), (self._settings.steps or 0) + 1
        together = math.ceil(len(rows) / self._batch_size)
        for step in range(first_step, stop, together):
            is_read[self._order(rows, step, min(together, stop - step), origin, rows_done)] = True
            if is_read.all():
                break
        return np.flatnonzero(is_read)

    def validation_rows(self, rows: Rows) -> np.ndarray:
        return np.arange(min(len(rows), self._settings.eval_batches * self._batch_size or len(rows)))

    def validation(self, rows: Rows, chosen: np.ndarray | None = None) -> Iterator[Batch]:
        """The first or the `chosen` rows, in whole micro-batches: the last is filled up with ignored targets."""
        chosen = self.validation_rows(rows) if chosen is None else chosen
        for start in range(0, len(chosen), self._batch_size):
            indices = chosen[start : start + self._batch_size]
            unit = self._layout.dp * self._micro_batch_size
            filled = np.resize(indices, math.ceil(len(indices) / unit) * unit)
            yield self._to_device(self._batch(rows, 0, filled, len(indices)), time.perf_counter())

    def _order(self, rows: Rows, step: int, steps: int, origin: int, rows_done: int | None) -> np.ndarray:
        """The rows of so many steps, from this one on."""
        seed = f"{self._settings.seed}@{origin}" if origin and rows_done is None else self._settings.seed
        return rows.order(seed, (rows_done or 0) + (step - origin - 1) * self._batch_size, steps * self._batch_size)

    def _batch(self, rows: Rows, step: int, indices: np.ndarray, count: int | None = None) -> Batch:
        """This rank's part of the rows. Those after the first `count` only fill up. Validation's `step` is 0."""
        mine, counted = self._my_rows(len(indices)), indices[:count]
        inputs, targets = rows.read(indices[mine])
        checksum = 0
        if step and self._at.pp == self._at.cp == self._at.tp == 0:
            checksum = sum(zlib.crc32(row.tobytes(), int(place)) for place, row in zip(mine, targets, strict=True))
        return Batch(
            step=step,
            inputs=self._cut(inputs),
            targets=self._cut(np.where(mine[:, None] < len(counted), targets, IGNORE)),
            tokens=rows.count_targets(counted),
            documents=self._documents(rows, indices[mine], inputs),
            rows=np.where(mine < len(counted), indices[mine], -1).reshape(-1, self._micro_batch_size),
            checksum=checksum,
        )

    def _documents(self, rows: Rows, indices: np.ndarray, inputs: np.ndarray) -> torch.Tensor | None:
        if not self._settings.document_attention:
            assert not rows.is_packed, "Packed conversations would see each other."
            return None
        positions = self._positions_in_documents(inputs)
        rows.mark_documents(indices, positions)
        return torch.from_numpy(positions.reshape(-1, self._micro_batch_size, inputs.shape[1]))

    def _positions_in_documents(self, inputs: np.ndarray) -> np.ndarray:
        ends = inputs == self._end_of_text
        if self._bos_is_eos:  # It is a BOS where text follows it, and it comes after an EOS or begins the row.
            after_end = np.pad(ends[:, :-1], ((0, 0), (1, 0)), constant_values=True)
            ends &= ~after_end | np.roll(ends, -1, axis=1)
        places = np.arange(inputs.shape[1])
        return places - np.maximum.accumulate(places * np.roll(ends, 1, axis=1), axis=1)

    def _my_rows(self, count: int) -> np.ndarray:
        each = count // self._layout.dp
        return np.arange(self._at.dp * each, (self._at.dp + 1) * each)

    def _cut(self, tokens: np.ndarray) -> torch.Tensor:
        # Targets are shifted already, so a context-parallel rank needs nothing from its neighbour's positions.
        positions = np.split(tokens, self._layout.cp, axis=1)[self._at.cp]
        return torch.from_numpy(np.ascontiguousarray(positions).reshape(-1, self._micro_batch_size, positions.shape[1]))

    def _to_device(self, batch: Batch, asked_at: float) -> Batch:
        def move(tensor: torch.Tensor) -> torch.Tensor:
            # Pinned here and not by the reader: a new thread would open a context on the first GPU.
            pinned = tensor.pin_memory() if self._rt.backend.pin_memory else tensor
            return pinned.to(self._rt.device, non_blocking=True)

        inputs, targets = move(batch.inputs), move(batch.targets)
        documents = None if batch.documents is None else move(batch.documents)
        weights, waited = torch.ones(targets.shape, device=self._rt.device), time.perf_counter() - asked_at
        return replace(batch, inputs=inputs, targets=targets, documents=documents, weights=weights, waited=waited)
