"""Maxima and broadcasts over a tree of small gloo groups. One group of all ranks would join each to every other."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

CHILDREN = 3  # of each rank, so that 4,096 ranks are 8 levels deep


class Tree:
    """A family is a rank and its children. Each rank is in two at most: its parent's, and its own."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout: float) -> None:
        def join(parent: int) -> Any:
            members = [parent, *range(CHILDREN * parent + 1, min(CHILDREN * (parent + 1) + 1, world_size))]
            own_keys = dist.PrefixStore(str(parent), store)
            return dist.ProcessGroupGloo(own_keys, members.index(rank), len(members), timedelta(seconds=timeout))

        self._rank, self._is_one_family = rank, world_size <= CHILDREN + 1
        self._parents: Any = join((rank - 1) // CHILDREN) if rank else None
        self._own: Any = join(rank) if CHILDREN * rank + 1 < world_size else None
        self._relay = ThreadPoolExecutor(1, "devkit-tree")
        self._last_relayed: Future[None] | None = None

    def start_maximum(self, tensor: torch.Tensor) -> Callable[[], object]:
        """In place. The function that is returned waits for the result."""
        if self._is_one_family:
            return (self._parents or self._own).allreduce([tensor], dist.ReduceOp.MAX).wait
        # A thread passes the numbers on, so that no rank waits for its children before it trains on.
        self._last_relayed = self._relay.submit(self._maximum, tensor)
        return self._last_relayed.result

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Rank 0's, in place."""
        if self._last_relayed:
            self._last_relayed.result()  # A group's operations must start in the same order on all its ranks.
        for family in (self._parents, self._own):
            _from_parent(family, tensor)

    def close(self) -> None:
        self._relay.shutdown()
        self._parents = self._own = None

    def _maximum(self, tensor: torch.Tensor) -> None:
        for family in (self._own, self._parents):
            if family:
                family.allreduce([tensor], dist.ReduceOp.MAX).wait()
        # Rank 0's family now knows the answer, and hands it down.
        if self._rank > CHILDREN:
            _from_parent(self._parents, tensor)
        if self._rank > 0:
            _from_parent(self._own, tensor)


def _from_parent(family: Any, tensor: torch.Tensor) -> None:
    if family:
        family.broadcast(tensor, root=0).wait()
