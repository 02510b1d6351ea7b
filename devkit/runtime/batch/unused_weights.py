"""Under FSDP, the weights that only some ranks' losses reach, such as the head of a term that a rank leaves out.

FSDP lays a rank's gradients end to end and sums them, so it would add one head's to another's of the same size.
"""

import weakref
import zlib
from typing import Any

import torch
from torch import nn

from devkit.core import private
from devkit.core.errors import Refusal
from devkit.core.shards import is_dtensor
from devkit.launchers.job import Job

Key = tuple[int, int]  # the number of an FSDP unit, and of a weight in it


class ShardedUnits:
    """The FSDP units of the prepared models that train, numbered alike on every rank."""

    def __init__(self, job: Job) -> None:
        self._job, self._units = job, list[weakref.ref[nn.Module]]()

    def add(self, model: nn.Module) -> None:
        if any(weight.requires_grad for weight in model.parameters()):
            self._units += [weakref.ref(module) for module in model.modules() if private.is_fsdp_unit(module)]

    def leaves(self) -> dict[Key, torch.Tensor]:
        """The tensors that they have gathered their weights into, which autograd gives the gradients."""
        units = [(number, unit) for number, reference in enumerate(self._units) if (unit := reference()) is not None]
        return {(number, index): leaf for number, unit in units for index, leaf in private.gathered_weights(unit)}

    def zero_gradients(self, loss: torch.Tensor, *, is_accumulating: bool) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each weight that only other ranks' losses reach, with a gradient of zeros. All ranks call it together."""
        if not self._units:
            return []
        leaves, reached, hosts = self.leaves(), _leaf_ids(loss), self._job.cpu_collectives
        own = [key for key, leaf in leaves.items() if id(leaf) in reached]
        if is_accumulating and not own:  # Under DDP's `no_sync`, ranks may make unequally many passes.
            return []
        digest = zlib.crc32(repr(own).encode())
        if hosts.maximum([digest, -digest]) == [digest, -digest]:
            return []
        everyones = hosts.gather(own)
        if len({frozenset(unit for unit, _ in keys) for keys in everyones}) > 1:
            raise Refusal(
                "Under FSDP every rank's loss must come from the same blocks, and here some ranks leave one out. Make "
                "the same calls on every rank, or leave the heads out of rt.prepare's blocks=, which by default has "
                "the members of each ModuleList."
            )
        return [(leaves[key], _zeros_like(leaves[key])) for key in sorted(set().union(*everyones) - set(own))]


def _leaf_ids(loss: torch.Tensor) -> set[int]:
    waiting: list[Any] = [loss.grad_fn]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
    return {id(leaf) for node in seen if (leaf := getattr(node, "variable", None)) is not None}


def _zeros_like(leaf: torch.Tensor) -> torch.Tensor:
    # The gradient of a weight that was gathered in FP8 is a plain tensor.
    return torch.zeros_like(leaf) if is_dtensor(leaf) else torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device)
