"""The ranks that share each batch, and the batch that they are working on."""

import itertools
import weakref
from typing import TYPE_CHECKING, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from devkit.core.seeds import branch_python_and_numpy
from devkit.launchers.job import Job
from devkit.runtime.batch.handed_out import HandedOut, Split
from devkit.runtime.batch.unused_weights import ShardedUnits

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class DataGroup:
    """The data-parallel ranks. Tensor-parallel ranks see the same rows, so each is in a group of its own."""

    active: ClassVar["DataGroup"]  # for layers and losses, which are not handed the Runtime

    def __init__(self, job: Job, seed: int) -> None:
        self.job = job
        self._shared_seed: int | None = seed  # of Python and NumPy, until training begins
        self.models = weakref.WeakKeyDictionary[nn.Module, int]()  # the prepared ones, numbered in turn
        self._numbers = itertools.count()
        self.sharded = ShardedUnits(job)
        self.handed_out = HandedOut(job.placement.world_size)
        self.adds_losses = False  # whether the backward pass under way sums the ranks' losses
        self.use_mesh(None)
        DataGroup.active = self

    def add_model(self, model: nn.Module) -> None:
        self.models[model] = next(self._numbers)
        self.sharded.add(model)

    def weight_names(self) -> dict[int, object]:
        """By id, a name for each of autograd's leaves in the prepared models, which is the same on every rank."""
        names: dict[int, object] = {id(leaf): key for key, leaf in self.sharded.leaves().items()}
        for model, number in self.models.items():
            names |= {
                id(weight): (number, name) for name, weight in model.named_parameters() if id(weight) not in names
            }
        return names

    def use_mesh(self, mesh: "DeviceMesh | None") -> None:
        """Share batches along the axis "dp" of a mesh that also has "tp", or with None among all ranks."""
        self.mesh, self.tp = mesh, mesh["tp"].size() if mesh else 1
        self.process_group = mesh["dp"].get_group() if mesh else None
        self.rank, self.size = self.job.placement.rank // self.tp, self.job.placement.world_size // self.tp
        self.handed_out.ranks = self.size

    @property
    def split(self) -> Split | None:
        return self.handed_out.split

    @property
    def weight(self) -> float:
        return self.split.weight if self.split else 1.0

    @property
    def last_pass(self) -> list[Split]:
        """The batches of the pass over a loader that has just ended."""
        return self.handed_out.last_pass.splits if self.handed_out.last_pass else []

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
