"""Sums and broadcasts among the ranks of one Linux host in shared memory. gloo would send every byte through TCP."""

import mmap
import os
import uuid
from contextlib import suppress

import torch
import torch.distributed as dist

_AREA_VALUES = 2**22  # over all ranks. It stays in the cache, and adds little to a rank's memory.


class SharedSum:
    """An all-reduce in shared memory. Every rank calls `connect`, then adds tensors of equal sizes in one order."""

    def __init__(self, slots: torch.Tensor, rest: torch.Tensor) -> None:
        self._slots, self._result = slots, rest[0]
        self._round_values = len(self._result)
        self._pending: list[tuple[torch.Tensor, torch.futures.Future[torch.Tensor]]] = []

    @staticmethod
    def connect() -> "SharedSum | None":
        """This rank's end, or None unless every rank can map rank 0's memory."""
        ranks, name, area = dist.get_world_size(), f"devkit-{uuid.uuid4().hex}", None
        kind, rows = (_PairSum, 4) if ranks == 2 else (SharedSum, ranks + 1)
        size = _AREA_VALUES // ranks * rows * torch.float32.itemsize
        own = None
        # A file with no name is freed however the job ends, and is not limited by a container's /dev/shm.
        with suppress(OSError, AttributeError):
            own = os.memfd_create(name)
            os.ftruncate(own, size)
        offer = [f"/proc/{os.getpid()}/fd/{own}", name]
        dist.broadcast_object_list(offer, 0)
        path, name = offer
        with suppress(OSError, ValueError):
            if name in os.readlink(path):  # On another host that path is some other process's file.
                with open(path, "r+b") as file:
                    area = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.float32).view(rows, -1)
        dist.all_reduce(failures := torch.tensor([int(area is None)]))
        if own is not None:
            os.close(own)
        return None if area is None or failures.item() else kind(area[:ranks], area[ranks:])

    def add(self, tensor: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
        """Queues a tensor, which `finish` sums in place."""
        self._pending.append((tensor, torch.futures.Future()))
        return self._pending[-1][1]

    def finish(self) -> None:
        pending, self._pending = self._pending, []
        # Small pieces share a round, since waiting for the other ranks costs more than adding them.
        pieces: list[torch.Tensor] = []
        for piece in (piece for tensor, _ in pending for piece in tensor.view(-1).split(self._round_values)):
            if sum(map(len, pieces)) + len(piece) > self._round_values:
                self._sum(pieces)
                pieces = []
            pieces.append(piece)
        if pieces:
            self._sum(pieces)
        for tensor, done in pending:
            done.set_result(tensor)

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        # Through the slots, because a slower rank may still be reading the last sum's result.
        area, is_source = self._slots.view(-1).view(torch.uint8), dist.get_rank() == source
        for piece in tensor.view(-1).view(torch.uint8).split(len(area)):
            if is_source:
                area[: len(piece)].copy_(piece)
            _wait_for_all()
            if not is_source:
                piece.copy_(area[: len(piece)])
            _wait_for_all()

    def _sum(self, pieces: list[torch.Tensor]) -> None:
        rank, ranks, sizes = dist.get_rank(), len(self._slots), list(map(len, pieces))
        count = sum(sizes)
        mine = slice(count * rank // ranks, count * (rank + 1) // ranks)
        torch.cat(pieces, out=self._slots[rank, :count])
        _wait_for_all()
        total = torch.add(self._slots[0, mine], self._slots[1, mine], out=self._result[mine])
        for slot in self._slots[2:]:
            total.add_(slot[mine])
        _wait_for_all()
        for piece, result in zip(pieces, self._result[:count].split(sizes), strict=True):
            piece.copy_(result)


class _PairSum(SharedSum):
    """The sum for two ranks: each adds the other's values to its own, with one wait a round and less copying."""

    def __init__(self, slots: torch.Tensor, rest: torch.Tensor) -> None:
        super().__init__(slots, rest)
        # Rounds take turns between two pairs of slots, because the slower rank may still be reading the last one's.
        self._next, self._last = rest.view(2, 2, -1)
        self._round_values = self._next.size(1)

    def _sum(self, pieces: list[torch.Tensor]) -> None:
        rank, sizes = dist.get_rank(), list(map(len, pieces))
        slots = self._next[:, : sum(sizes)]
        torch.cat(pieces, out=slots[rank])
        _wait_for_all()
        self._next, self._last = self._last, self._next
        for piece, others in zip(pieces, slots[1 - rank].split(sizes), strict=True):
            piece.add_(others)


def _wait_for_all() -> None:
    # Through gloo, which brings the timeout and notices a rank that has died.
    dist.all_reduce(torch.zeros(1))
