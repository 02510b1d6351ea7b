"""Agreement among ranks on the CPU, whatever the device."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from devkit.launchers.verdict import Verdict
from devkit.launchers.watchdog import Watchdog

T = TypeVar("T")


class CpuCollectives:
    """Every rank must make the same calls in the same order, from its main thread."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self._world_size = dist.get_world_size()
        self._group = self.new_group() if self._world_size > 1 else None
        self._waits = itertools.count()

    def new_group(self) -> dist.ProcessGroup:
        """Another gloo group over all ranks, for a thread that must not cross the main thread's collectives."""
        return dist.new_group(backend="gloo")

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self._world_size
        if self._group:
            dist.all_gather_object(values, value, self._group)
        return values

    def gather_to_main(self, value: T) -> list[T] | None:
        """Every rank's value on rank 0, and None on the others."""
        values = self.gather(value)
        return values if dist.get_rank() == 0 else None

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self._group:
            dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def barrier(self) -> None:
        self.start_maximum([0])()  # dist.barrier would pick a device.

    def start_maximum(self, numbers: list[int]) -> Callable[[], list[int]]:
        """Start finding each number's maximum over the ranks. The function that is returned waits for them."""
        if not self._group:
            return lambda: numbers
        tensor = torch.tensor(numbers, device="cpu")
        work: Any = dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group, async_op=True)

        def result() -> list[int]:
            work.wait()
            return tensor.tolist()

        return result

    @contextmanager
    def suspend_watchdog(self) -> Iterator[None]:
        """For work of any length. On leaving, waits for all ranks for as long as they are alive.

        A collective inside the block still has its timeout, so share results after it.
        """
        with self.watchdog.suspended():
            yield
            if channel := self.watchdog.channel:
                channel.wait_for_all(f"suspended/{next(self._waits)}")

    def on_abort(self, callback: Callable[[Verdict], None]) -> None:
        """Call this, from another thread, just before this rank is ended in a way that may skip its `finally` blocks.

        It has a few seconds, and cannot use collectives.
        """
        self.watchdog.abort_callbacks.append(callback)
