"""Agreement among ranks on the CPU, whatever the device, at a cost on each rank that does not grow with the job."""

import functools
import hmac
import itertools
import pickle
import secrets
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from devkit.core.errors import Failure
from devkit.launchers import host_star
from devkit.launchers.exit_reason import ExitReason
from devkit.launchers.gloo_tree import Tree
from devkit.launchers.watch.watchdog import Watchdog

T = TypeVar("T")
_SIGNATURE_BYTES = 32


class Ranks(Protocol):
    def gather(self, value: T) -> list[T]: ...


def first_problem(ranks: Ranks, own: T | None) -> tuple[int, T] | None:
    """The lowest rank that has a problem, and that problem. All ranks call it together, and get the same answer."""
    return next(((rank, problem) for rank, problem in enumerate(ranks.gather(own)) if problem is not None), None)


@dataclass
class _Maximum:
    numbers: list[int]
    wait: Callable[[], object] | None = None  # once they have been sent
    found: torch.Tensor | None = None


class CpuCollectives:
    """Every rank must make the same calls in the same order, from one thread.

    What is the same for all ranks travels through a tree. What is one rank's own goes through rank 0's store, where
    no third rank has to pass it on.
    """

    def __init__(self, watchdog: Watchdog, name: str = "main") -> None:
        self.watchdog = watchdog
        self._name, self._rank, self._world_size = name, watchdog.placement.rank, watchdog.placement.world_size
        self._keys = (f"{name}/{number}" for number in itertools.count())
        self._others: list[CpuCollectives] = []
        self._tree: Tree | None = None
        self._postponed: list[_Maximum] = []
        if watchdog.channel and self._world_size > 1:
            store = dist.PrefixStore(f"tree/{name}", watchdog.channel.blocking_store)
            self._tree = Tree(store, self._rank, self._world_size, watchdog.timeout)
        self._secret = self.broadcast(secrets.token_bytes())

    def another(self) -> "CpuCollectives":
        """New collectives, for a thread whose calls must not cross this one's."""
        self._others.append(CpuCollectives(self.watchdog, f"{self._name}.{len(self._others)}"))
        return self._others[-1]

    def close(self) -> None:
        for other in self._others:
            other.close()
        if self._tree:
            self._tree.close()
        if star := vars(self).get("_star"):
            star.close()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. A run of ranks with equal values costs the others no more than one."""
        if not self._tree:
            return [value]
        contents = self.gather_to_main(pickle.dumps(value)) or ()
        runs = self.broadcast([(content, len(list(equal))) for content, equal in itertools.groupby(contents)])
        return [pickle.loads(content) for content, count in runs for _ in range(count)]

    def gather_to_main(self, value: T) -> list[T] | None:
        """Every rank's value on rank 0, and None on the others."""
        if not (channel := self.watchdog.channel_to_main):
            return [value]
        key = next(self._keys)
        channel.send(key, self._seal(value))
        self.barrier()
        return [self._unseal(content) for content in channel.receive(key)] if self._rank == 0 else None

    def scatter(self, values: Sequence[T] | None) -> T:
        """This rank's entry of the values that rank 0 gives. The other ranks give None."""
        if not (channel := self.watchdog.channel_to_main):
            assert values
            return values[0]
        key = next(self._keys)
        for rank, value in enumerate(values or ()):
            channel.send(f"{key}/{rank}", self._seal(value))
        self.barrier()
        return self._unseal(channel.receive(f"{key}/{self._rank}")[0])

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        if not self._tree:
            return value
        self._count_call()
        content = bytearray(pickle.dumps(value) if self._rank == 0 else b"")
        self._tree.broadcast(size := torch.tensor([len(content)], device="cpu"))
        content = content or bytearray(int(size))
        self._tree.broadcast(torch.frombuffer(content, dtype=torch.uint8))
        return value if self._rank == 0 else pickle.loads(content)

    def barrier(self) -> None:
        self.start_maximum([0])()

    def sign_in(self, seconds: float, place: str | None = None) -> bool:
        """A barrier that a rank may give up on. Returns whether all ranks came within that time.

        It goes through the store, so it works while a collective is broken. Only some ranks need call it, if they name
        the `place`.
        """
        channel = self.watchdog.channel  # A frozen rank 0 would hold up a call to its own store past any time limit.
        return channel is None or channel.wait_for_all(place or next(self._keys), seconds)

    def any(self, flag: bool) -> bool:
        return bool(self.start_maximum([int(flag)])()[0])

    def is_same(self, value: object) -> bool:
        """Whether a value has the same `repr` on all ranks."""
        digest = zlib.crc32(repr(value).encode())
        largest, negated_least = self.start_maximum([digest, -digest])()
        return largest == -negated_least

    def maximum(self, numbers: list[int]) -> list[int]:
        """Each number's maximum over the ranks, for a caller that can do nothing until it knows."""
        if not self._star:
            return self.start_maximum(numbers)()
        self._count_call()
        return self._star.maximum(numbers)

    def start_maximum(self, numbers: list[int]) -> Callable[[], list[int]]:
        """Start finding each number's maximum over the ranks. The function that is returned waits for them."""
        result = self.postpone_maximum(numbers)
        self._send_postponed()
        return result

    def postpone_maximum(self, numbers: list[int]) -> Callable[[], list[int]]:
        """Like `start_maximum`, but the numbers travel with the next one's, or else when their result is asked for."""
        if not self._tree:
            return lambda: numbers
        self._postponed.append(maximum := _Maximum(numbers))

        def result() -> list[int]:
            if maximum.wait is None:
                self._send_postponed()
            assert maximum.wait is not None and maximum.found is not None
            maximum.wait()
            return maximum.found.tolist()

        return result

    @contextmanager
    def suspend_watchdog(self) -> Iterator[None]:
        """A block for work of any length. On leaving, waits for all ranks for as long as they are alive.

        A collective inside the block still has its timeout, so share results after it.
        """
        with self.watchdog.suspended():
            yield
            if channel := self.watchdog.channel_to_main:
                channel.wait_for_all(next(self._keys))

    def on_abort(self, callback: Callable[[ExitReason], None]) -> None:
        """Call this, from another thread, just before this rank is ended in a way that may skip its `finally` blocks.

        It has a few seconds, and cannot use collectives.
        """
        self.watchdog.abort_callbacks.append(callback)

    @functools.cached_property
    def _star(self) -> host_star.Star | None:
        if not self._tree or self._world_size > host_star.MOST_RANKS:
            return None
        return host_star.connect(self._rank, self._world_size, self.watchdog.timeout, self.broadcast, self.any)

    def _send_postponed(self) -> None:
        if not self._tree:
            return
        self._count_call()
        maxima, self._postponed = self._postponed, []
        tensor = torch.tensor([number for maximum in maxima for number in maximum.numbers], device="cpu")
        wait = self._tree.start_maximum(tensor)
        for maximum, found in zip(maxima, tensor.split([len(each.numbers) for each in maxima]), strict=True):
            maximum.wait, maximum.found = wait, found

    def _seal(self, value: object) -> bytes:
        """A pickle can run code, and any process that reaches the store's port can write to it."""
        content = pickle.dumps(value)
        return hmac.digest(self._secret, content, "sha256") + content

    def _unseal(self, sealed: bytes) -> Any:
        signature, content = sealed[:_SIGNATURE_BYTES], sealed[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, hmac.digest(self._secret, content, "sha256")):
            raise Failure("A process that is none of this job's ranks has written to its store. Check MASTER_PORT.")
        return pickle.loads(content)

    def _count_call(self) -> None:
        if self._name == "main":  # Another thread's progress says nothing of who holds the main thread up.
            self.watchdog.cpu_calls += 1
