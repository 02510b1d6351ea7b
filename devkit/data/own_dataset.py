"""A recipe's own dataset of token ids, in place of --data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import xxhash

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.contents import Contents, Split
from devkit.data.corpus import Corpus, FitToConversations, find_end_of_text
from devkit.data.formats.conversation import IGNORE
from devkit.data.sampling.rows import Rows
from devkit.data.sources.notes import count
from devkit.models.config.spec import ModelSpec
from devkit.runtime.runtime import Runtime


class Dataset(Protocol):
    """Each item is token ids, or a dict with `input_ids` and perhaps `labels` and `attention_mask`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class _Items(Rows):
    """One item a row, so that `batch.rows` are the dataset's indices. All are read here, to check and hash them."""

    def __init__(self, dataset: Dataset, name: str, vocabulary: int) -> None:
        self._dataset, self.name, self._vocabulary = dataset, name, vocabulary
        self.lengths, self.targets = np.zeros((2, len(dataset)), np.int64)
        self.hashes, self.has_token = np.zeros(len(dataset), np.uint64), np.zeros(vocabulary, bool)
        self.contents = np.zeros(len(dataset), np.uint64)  # hashes of the ids alone, by which a copy is known
        for index in range(len(dataset)):
            item = self._item(index)
            self.lengths[index], self.targets[index] = item.shape[1] - 1, (item[1, 1:] != IGNORE).sum()
            self.hashes[index], self.has_token[item[0]] = xxhash.xxh3_64_intdigest(item.tobytes()), True
            self.contents[index] = xxhash.xxh3_64_intdigest(item[0].astype("<u4").data)

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.hashes[self.targets > 0].tobytes())

    def used(self) -> Contents:
        return Contents(np.unique(self.contents[self.targets > 0]))

    def leave_out(self, other: Contents, what: str) -> None:
        """Take their targets from the copies of what is on the other side. They keep their rows, and so the indices."""
        if (is_copy := other.has(self.contents) & (self.targets > 0)).any():
            say(f"{self.name}: left out {count(int(is_copy.sum()), 'item')}, for copying {what}.")
            self.targets[is_copy] = 0

    def coverage(self) -> tuple[int, int]:
        return int(self.targets.sum()), int(self.targets.sum())

    def count_targets(self, indices: np.ndarray) -> int:
        return int(self.targets[indices].sum())

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.zeros((len(indices), self.seq_len), np.int64)
        targets = np.full_like(inputs, IGNORE)
        for row, index in enumerate(indices.tolist()):
            if xxhash.xxh3_64_intdigest((item := self._item(index)).tobytes()) != self.hashes[index]:
                raise Refusal(
                    f"{self.name}[{index}] has changed since it was first read. Give the same item each time."
                )
            inputs[row, : self.lengths[index]] = item[0, :-1]
            targets[row, : self.lengths[index]] = item[1, 1:] if self.targets[index] else IGNORE
        return inputs, targets

    def _item(self, index: int) -> np.ndarray:
        """The ids and their labels, without padding."""
        item = self._dataset[index]
        item = item if isinstance(item, Mapping) else {"input_ids": item}
        ids = np.asarray(item.get("input_ids", ()))
        labels, mask = np.asarray(item.get("labels", ids)), np.asarray(item.get("attention_mask", np.ones(ids.shape)))
        are_ids = (
            ids.ndim == 1
            and ids.shape == labels.shape == mask.shape
            and {ids.dtype.kind, labels.dtype.kind} <= {"i", "u"}
        )
        if not are_ids or not mask.any():
            raise Refusal(
                f"{self.name}[{index}] is not a row of token ids. Give a list of them, or a dict with 'input_ids' and "
                "perhaps 'labels' of the same length."
            )
        both = np.stack([ids.astype(np.int64), labels.astype(np.int64)])[:, mask != 0]
        used = np.append(both[0], both[1][both[1] != IGNORE])
        if len(wrong := used[(used < 0) | (used >= self._vocabulary)]):
            raise Refusal(
                f"{self.name}[{index}] has the id {wrong[0]}, but the model's go from 0 to {self._vocabulary - 1}. "
                "Use the model's tokenizer."
            )
        return both


@dataclass(frozen=True)
class _OwnCorpus(Corpus):
    train: _Items
    validation: _Items | None

    @cached_property
    def validation_fingerprint(self) -> str:
        return self.validation.fingerprint if self.validation else ""

    def token_ids(self) -> np.ndarray:
        return np.flatnonzero(self.train.has_token)


def own_corpus(
    rt: Runtime,
    dataset: Dataset,
    val_dataset: Dataset | None,
    settings: Settings,
    spec: ModelSpec,
    fit: FitToConversations,
    trunk: Split | None,
) -> Corpus:
    """The rows of a recipe's datasets, which are the same on every rank. A branch keeps its `trunk`'s split."""
    with rt.suspend_watchdog():
        train = _Items(dataset, "dataset", spec.vocab_size)
        validation = None if val_dataset is None else _Items(val_dataset, "val_dataset", spec.vocab_size)
    if len(set(rt.gather((train.fingerprint, validation.fingerprint if validation else None)))) > 1:
        raise Refusal("The ranks were given different datasets. Make the same one on each, with a fixed seed.")
    if trunk:
        train.leave_out(trunk.held_out, "what the trunk held out")
    if validation:
        validation.leave_out(train.used().joined(trunk.trained) if trunk else train.used(), "training data")
    sets = [train] if validation is None else [train, validation]
    seq_len = fit(replace(settings, packing=False), max(int(rows.lengths.max(initial=0)) for rows in sets)).seq_len
    assert seq_len is not None
    for rows in sets:
        rows.seq_len = seq_len
        if not rows.targets.any():
            raise Refusal(f"{rows.name} has no token to predict. Give items of two tokens or more, with some labels.")
        if (longest := rows.lengths.max()) > seq_len:
            raise Refusal(
                f"{rows.name}[{rows.lengths.argmax()}] needs a row of {longest} tokens, but --seq-len is {seq_len}. "
                "Raise that, or shorten the item."
            )
    summary = (
        f"the recipe's dataset: {count(len(train), 'row')} of {seq_len} for training and "
        f"{f'{len(validation):,}' if validation else 'none'} for validation; "
        f"{train.coverage()[0]:,} tokens are trained on"
    )
    end = find_end_of_text(spec, is_needed=settings.document_attention)
    split = Split(validation.used() if validation else Contents(), train.used())
    return _OwnCorpus(train, validation, train.fingerprint, summary, end_of_text=end, split=lambda: split)
