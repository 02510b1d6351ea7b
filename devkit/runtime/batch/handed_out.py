"""The batches that loaders have handed out. Ranks are weighted by them, so it must be plain which a number is of."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType

import numpy as np
import torch

from devkit.core.errors import Refusal
from devkit.core.private import map_leaves, map_tensors
from devkit.runtime.batch.stack import running_functions

_EVEN = "give each loader drop_last=True and a batch_size that the number of ranks divides"
_TWO_LOADERS = (
    "Batches of two loaders are in use, and the ranks have other shares of one than of the other, so a mean over "
    f"samples cannot be weighted. Call rt.backward and rt.mean for each batch's loss with count=len(x), or {_EVEN}."
)
_KEPT = (
    "The program keeps batches of rt.loader for later, as list(), itertools.cycle and a prefetcher do, and the ranks "
    f"have unequal shares of one, which then cannot be weighted. Use each batch as the loader yields it, or {_EVEN}."
)
_TWO_PASSES = (
    "Several passes over rt.loader have ended, of which the ranks had different shares, and a number does not show "
    "which it is of. Take rt.mean after each pass, or give it count=."
)
_FILLER = (
    "A batch of rt.loader had fewer rows than there are ranks, so some ranks were given a filler row, which this total "
    "may include. Add up inside the loop from its first batch on, as in `seen += rt.sum(len(x))`, count the result of "
    "rt.gather_rows, or give the loader drop_last=True. For a later validation's total, validate in a function."
)


def _are_alive(tensors: Sequence[weakref.ref[torch.Tensor]]) -> bool:
    return bool(tensors) and all(reference() is not None for reference in tensors)


@dataclass
class Habit:
    """What the program does with a loader's batches."""

    sums: bool = False  # whether it calls rt.sum while it trains on them


@dataclass(eq=False)
class Pass:
    habit: Habit
    splits: list["Split"] = field(default_factory=list)  # up to the one at hand. A Loop's batches are not listed.
    functions: set[CodeType] = field(default_factory=running_functions)  # that were running when it began
    reduced_in: set[CodeType] | None = None  # those running when the ranks first put any of its numbers together
    has_trained: bool = False
    is_read_ahead: bool = False  # whether its first batch waited for a backward pass until another had come
    _tensors: list[list[weakref.ref[torch.Tensor]]] = field(default_factory=list)

    def watch(self, batch: object) -> None:
        """Only its first two batches and its last, which is enough to tell that all are kept."""
        self._tensors[2:] = [references := list[weakref.ref[torch.Tensor]]()]
        plain = map_leaves(lambda leaf: dict(leaf) if isinstance(leaf, Mapping) else leaf, batch)
        map_tensors(lambda tensor: references.append(weakref.ref(tensor)), plain)

    @property
    def is_kept(self) -> bool:
        return all(map(_are_alive, self._tensors[-1:] if self.is_read_ahead else self._tensors))

    @property
    def is_reduced(self) -> bool:
        return self.reduced_in is not None

    @property
    def is_done_with(self) -> bool:
        """Whether a function has made this pass, put its numbers together, and returned."""
        return bool(self.reduced_in and self.reduced_in & self.functions - running_functions())

    def note_backward(self) -> None:
        self.is_read_ahead |= not self.has_trained and len(self._tensors) > 1 and _are_alive(self._tensors[0])
        self.has_trained = True

    def is_apart_from(self, earlier: "Pass") -> bool:
        """Whether the caller is in a function that made this pass, and was not running during that one."""
        return bool(running_functions() & self.functions - earlier.functions)


@dataclass(frozen=True, eq=False)
class Split:
    """How one batch is cut: of R ranks, rank r has rows r, r + R, and so on."""

    size: int
    rows: int  # this rank's
    weight: float  # those rows against an even share
    is_filled: bool  # Whether the ranks without rows have a copy of the first. Otherwise their parts are empty.
    checksum: int | None  # of the whole batch's indices
    of: Pass
    with_gradients: bool = field(default_factory=torch.is_grad_enabled)

    @property
    def has_filler(self) -> bool:
        return self.is_filled and not self.rows


class HandedOut:
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.last_pass: Pass | None = None  # until the next batch or backward pass
        self._open: list[Split | None] = []  # innermost last
        self._at_hand: list[Split] = []  # those of them that came together, with no backward pass in between
        self._is_trained_on = False
        self._unreduced: list[Pass] = []  # whole passes since the last backward pass
        self._trained: list[Split] = []  # the batches of the last pass that trained
        self._uneven: list[Pass] = []  # that have ended, and whose batches are still alive
        self._filled: Pass | None = None  # the last with a filler row
        self._validation: dict[Pass, list[Split]] | None = None

    @property
    def split(self) -> Split | None:
        """That of the loader's batch at hand."""
        return self._open[-1] if self._open else None

    @property
    def has_uneven_batch(self) -> bool:
        return any(map(self._cut, self._at_hand))

    @contextmanager
    def working_on(self, split: Split) -> Iterator[None]:
        self._at_hand = [split] if self._is_trained_on else [*self._at_hand, split]
        self.last_pass, self._is_trained_on = None, False
        self._filled = split.of if split.is_filled else self._filled
        self._open.append(split)
        if self._validation is not None:
            self._validation.setdefault(split.of, []).append(split)
        try:
            yield
        finally:
            self._open.remove(split)
            self._at_hand = [each for each in self._at_hand if each is not split]

    @contextmanager
    def validating(self) -> Iterator[dict[Pass, list[Split]]]:
        """A block apart from the training's batches, with the batches that each pass hands out in it."""
        before = self._at_hand, self._filled, self.last_pass
        self._at_hand, self._unreduced, self._validation, self.last_pass = [], [], {}, None
        self._open.append(None)
        try:
            yield self._validation
        finally:
            self._open.remove(None)
            self._at_hand, self._filled, self.last_pass = before
            self._unreduced, self._validation = [], None

    def end_pass(self, ended: Pass, is_whole: bool) -> None:
        self.last_pass = ended if ended.splits else None
        if ended.has_trained:
            self._trained = ended.splits
        elif is_whole:
            self._unreduced = [each for each in (*self._unreduced[-7:], ended) if not each.is_reduced]
        if any(map(self._cut, ended.splits)):
            self._uneven = [each for each in (*self._uneven, ended) if each.is_kept]

    def note_backward(self) -> None:
        self.last_pass, self._is_trained_on, self._unreduced = None, True, []
        for split in filter(None, self._open):
            split.of.note_backward()

    def note_reduction(self) -> None:
        for each in [self.last_pass] if self.last_pass else [split.of for split in self._at_hand]:
            each.reduced_in = each.reduced_in if each.is_reduced else running_functions()

    def check_backward(self, is_by_samples: Callable[[], bool]) -> None:
        """Refuse a loss that may be of another batch than the one at hand, where that would matter."""
        kept = self._kept()
        if kept or len(set(map(self._cut, self._at_hand))) > 1:
            if any(split.size < self.ranks for split in (*kept, *self._at_hand)):
                cause = "A batch of rt.loader has fewer rows than there are ranks, and is used beside another, or again"
                raise Refusal(f"{cause}. Give the loader drop_last=True.")
            if is_by_samples():
                raise Refusal(_KEPT if kept else _TWO_LOADERS)

    def check_sum(self) -> None:
        """Refuse a total that may include a filler row. The loader at hand will give none from now on."""
        self.note_reduction()
        for split in () if self.last_pass else self._at_hand:
            split.of.habit.sums |= split.with_gradients
        if not (filled := self._filled):
            return
        if self.last_pass:
            is_of_other_rows = self.last_pass.is_apart_from(filled)
        else:
            is_of_other_rows = bool(self._open) and not (self.split and self.split.of.habit is filled.habit)
        if not is_of_other_rows:
            raise Refusal(_FILLER)

    def problem_of_mean(self, has_count: bool) -> str | None:
        """Why the ranks' weights in a mean are not known, if they are not."""
        if last := self.last_pass:
            others = [
                each for each in self._unreduced if not (has_count or each.is_reduced or last.is_apart_from(each))
            ]
            passes = [each.splits for each in (*others, last)]
            if not (has_count or last.has_trained) and last.is_done_with:  # The number may then be the training's.
                passes.append([self.split] if self.split else self._trained)
            return self.problem_of_passes(list(filter(None, passes)))
        if has_count:
            return None
        alike = [each for each in self._at_hand if self.split and each.with_gradients == self.split.with_gradients]
        return _TWO_LOADERS if len(set(map(self._cut, alike))) > 1 else self.problem_of_passes([])

    def problem_of_passes(self, passes: Sequence[Sequence[Split]]) -> str | None:
        """The same for a number that is of one of these passes. With none, it may be of batches that were kept."""
        if not passes:
            return _KEPT if self._kept() else None
        if any(split.is_filled for each in passes for split in each):
            return _FILLER
        first, *others = map(self._shares, passes)
        return None if all(np.allclose(first, each, rtol=1e-9, atol=0) for each in others) else _TWO_PASSES

    def _cut(self, split: Split) -> int:
        """Equal for batches of which the ranks have the same shares, and 0 if those are even."""
        return split.size if split.size % self.ranks else 0

    def _shares(self, splits: Sequence[Split]) -> np.ndarray:
        sizes, ranks = Counter(split.size for split in splits), np.arange(self.ranks)
        rows = np.sum([count * ((size - ranks - 1) // self.ranks + 1) for size, count in sizes.items()], axis=0)
        return rows / rows.sum()

    def _kept(self) -> list[Split]:
        """The uneven batches of ended passes that the program holds whole."""
        self._uneven = [each for each in self._uneven if each.is_kept]
        # A single batch outlives any loop, in the loop's variables.
        kept = [each for each in self._uneven if each.splits[1:] or each.has_trained or not self._open]
        kept += [split.of for split in self._open if split and split.of.is_read_ahead]
        return [split for each in kept for split in each.splits if self._cut(split)]
