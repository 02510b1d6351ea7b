"""Refuses, before the first step, a host that could not hold the copy which a save makes."""

from collections.abc import Mapping

import psutil
import torch

from backends import host_memory
from devkit.core.errors import Refusal
from devkit.core.shards import local
from devkit.launchers.cpu_collectives import first_problem
from devkit.loop.checkpoint.staging import block_sizes
from devkit.runtime.runtime import Runtime


def require_host_room(rt: Runtime, held: Mapping[str, torch.Tensor], to_come: Mapping[str, torch.Tensor]) -> None:
    """`held` is this rank's state by name, and `to_come` stands for what the first step adds. All ranks call it."""
    tensors = {**held, **to_come}
    by_rank = rt.job.cpu_collectives.gather_to_main({name: t.numel() * t.itemsize for name, t in tensors.items()})
    # Each tensor is written once, and the ranks share that out evenly.
    whole = rt.broadcast(sum({name: size for sizes in by_rank or () for name, size in sizes.items()}.values()))
    needed, free = whole // rt.world_size, host_memory.free_bytes()
    if rt.backend.pin_memory:  # A piece that spans two blocks is joined in a copy of its own.
        needed = sum(block_sizes(needed)) + max((local(each).nbytes for each in tensors.values()), default=0)
    elif free is not None:
        free += psutil.swap_memory().free
    if rt.backend.shares_host_memory():
        needed += sum(local(each).nbytes for each in to_come.values())
    needed *= rt.job.placement.local_size
    if found := first_problem(rt, (needed, free) if free is not None and needed > free else None):
        rank, (needed, free) = found
        raise Refusal(
            f"A save copies the state to the host's memory. That needs {needed / 2**30:,.2f} GiB more on rank {rank}'s "
            f"host, which has {free / 2**30:,.2f} GiB free, so the first save would end the job. Give the job more "
            "memory, free some, or use more hosts."
        )
