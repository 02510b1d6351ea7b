"""The ranks that share each batch, and the batch that they are working on."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from devkit.core.seeds import branch_python_and_numpy
from devkit.launchers.job import Job

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True, eq=False)
class Split:
    """How one batch is cut: of R ranks, rank r has rows r, r + R, and so on."""

    size: int
    rows: int  # this rank's
    weight: float  # those rows against an even share
    has_filler: bool  # Whether a rank without rows was given a copy of the first. Otherwise its part is empty.
    checksum: int | None = None  # of the whole batch's indices
    so_far: Sequence["Split"] = ()  # the batches of its pass, up to the one at hand


class DataGroup:
    """The data-parallel ranks. Tensor-parallel ranks see the same rows, so each is in a group of its own."""

    active: ClassVar["DataGroup"]  # for layers and losses, which are not handed the Runtime

    def __init__(self, job: Job, seed: int) -> None:
        self.job = job
        self._shared_seed: int | None = seed  # of Python and NumPy, until training begins
        self.models = weakref.WeakSet[nn.Module]()  # the prepared ones
        self.backward_passes = self.samples_read = 0
        self.last_pass: list[Split] = []  # of a loader, until the next batch or backward pass
        self._open: list[Split | None] = []  # innermost last
        self.use_mesh(None)
        DataGroup.active = self

    def use_mesh(self, mesh: "DeviceMesh | None") -> None:
        """Share batches along the axis "dp" of a mesh that also has "tp", or with None among all ranks."""
        self.mesh, self.tp = mesh, mesh["tp"].size() if mesh else 1
        self.process_group = mesh["dp"].get_group() if mesh else None
        self.rank, self.size = self.job.placement.rank // self.tp, self.job.placement.world_size // self.tp

    @property
    def split(self) -> Split | None:
        """That of the loader's batch at hand."""
        return self._open[-1] if self._open else None

    @property
    def weight(self) -> float:
        return self.split.weight if self.split else 1.0

    @contextmanager
    def working_on(self, split: Split | None) -> Iterator[None]:
        self._open.append(split)
        self.last_pass = []
        try:
            yield
        finally:
            self._open.remove(split)

    def begin_training(self) -> None:
        """From here on Python and NumPy draw noise or batches, which must differ between the ranks."""
        if self._shared_seed is not None and self.rank:
            branch_python_and_numpy(self._shared_seed, self.rank)
        self._shared_seed = None

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a contiguous tensor over the group, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor
