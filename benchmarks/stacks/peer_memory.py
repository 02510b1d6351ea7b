"""A stand-in for torch's symmetric memory, through which torchtitan's async TP copies its peers' tensors."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

_PEERS: dict[int, tuple[int, ...]] = {}  # a group's ranks, by the address of what stands for its peers' memory


class _Workspace:
    def __init__(self, group: dist.ProcessGroup, size: int) -> None:
        self.rank, self.world_size, self.size = group.rank(), group.size(), size
        self._own, self._peers = (torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(2))
        _PEERS[self._peers.data_ptr()] = tuple(dist.get_process_group_ranks(group))

    def get_buffer(self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0) -> torch.Tensor:
        values = (self._own if rank == self.rank else self._peers).view(dtype)
        return values[storage_offset : storage_offset + math.prod(sizes)].view(sizes)

    def barrier(self, channel: int = 0) -> None:
        torch.cuda._sleep(0)  # It is a launch. The peers are never late.


def peers_holding(tensor: object) -> tuple[int, ...] | None:
    """The ranks of the group, if the tensor lies in the memory of a peer."""
    return _PEERS.get(tensor.untyped_storage().data_ptr()) if isinstance(tensor, torch.Tensor) else None


@contextlib.contextmanager
def simulated_peer_memory() -> Iterator[None]:
    workspaces: dict[str, _Workspace] = {}

    def workspace(name: str, min_size: int) -> _Workspace:
        if name not in workspaces or workspaces[name].size < min_size:
            _PEERS.clear()
            workspaces[name] = _Workspace(dist.distributed_c10d._resolve_process_group(name), min_size)
        return workspaces[name]

    with mock.patch.multiple(
        _symmetric_memory,
        get_symm_mem_workspace=workspace,
        is_symm_mem_enabled_for_group=lambda name: True,
        _should_use_multimem_all_gather_matmul=lambda *args: False,  # It is for at most 2,048 tokens.
    ):
        yield
