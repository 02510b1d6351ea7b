"""Refuses unequal numbers of backward passes, where the ranks would wait for each other in different collectives."""

from enum import IntEnum, auto

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from devkit.core.errors import Refusal
from devkit.runtime.batch.group import DataGroup
from devkit.runtime.batch.handed_out import Split

_UNEQUAL_PASSES = (
    "Some ranks begin another pass where others go on, so they would wait for each other. Call rt.backward and rt.step "
    "equally often on every rank: cut a batch by number, as x.tensor_split(4) does, and not by size."
)


class Turn(IntEnum):
    PASS = auto()
    REDUCTION = auto()
    UPDATE = auto()


class Turns:
    """From a backward pass up to the next pass or update, the hosts compare what each is about to do."""

    def __init__(self, group: DataGroup) -> None:
        self._group = group
        self._is_open = False
        self._batch: Split | None = None  # of the last pass
        self._cuts_batches = False  # whether one has ever had several passes

    def end_pass(self, *, is_plain_mean: bool) -> None:
        """The usual step is spared the vote: one pass for a plain mean, over equal parts of a loader's batch."""
        split, ranks = self._group.split, self._group.size
        self._cuts_batches |= split is not None and split is self._batch
        is_usual = is_plain_mean and not self._cuts_batches and split is not None and split.size % ranks == 0
        self._batch, self._is_open = split, ranks > 1 and not is_usual

    def take(self, turn: Turn) -> None:
        if not self._is_open:
            return
        largest, negated_least = self._group.job.cpu_collectives.maximum([turn, -turn])
        self._is_open = largest == -negated_least == Turn.REDUCTION
        if largest != -negated_least:
            raise Refusal(_UNEQUAL_PASSES)

    def note_forward(self, model: nn.Module) -> None:
        """FSDP's gathers and DDP's broadcast of buffers come before `rt.backward` does."""
        if torch.compiler.is_compiling():
            return
        # One rank alone may evaluate a replica.
        if not isinstance(model, DistributedDataParallel) or torch.is_grad_enabled():
            self.take(Turn.PASS)
