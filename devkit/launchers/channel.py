"""A rank's line to the job's key-value store, which works before, beside and after the collectives."""

import json
import select
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from devkit.core.errors import Failure

LOOPBACK = "127.0.0.1"


class StoreLost(Exception):
    """The process that holds the store has ended."""


@dataclass(frozen=True)
class Address:
    host: str
    port: int


def serve(listener: socket.socket) -> dist.TCPStore:
    """A store on this socket, for as long as the result lives. Left to itself, torch listens on every interface."""
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def poll(condition: Callable[[], object], seconds: float = float("inf")) -> bool:
    """Whether the condition came true in time. Unlike a wait inside torch, this one lets signal handlers run."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(0.2, 0.001 + waited / 10))
    return True


def name_ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"


class Channel:
    """The keys of one launch. Each thread needs a channel of its own: a store's client serves one call at a time."""

    def __init__(self, address: Address, prefix: str, rank: int, world_size: int, timeout: float) -> None:
        self.address, self.prefix, self.rank, self.world_size, self.timeout = address, prefix, rank, world_size, timeout
        # The store never writes to this socket, so it turns readable only when the store is gone. torch's own client
        # finds that out too, but prints a C++ stack trace on every rank.
        try:
            self._lifeline = socket.create_connection((address.host, address.port), timeout)
        except OSError as error:
            raise StoreLost from error
        client = dist.TCPStore(address.host, address.port, timeout=timedelta(seconds=timeout))
        self._store = dist.PrefixStore(prefix, client)

    def another(self) -> "Channel":
        return Channel(self.address, self.prefix, self.rank, self.world_size, self.timeout)

    def close(self) -> None:
        self._lifeline.close()

    @property
    def store(self) -> dist.Store:
        watcher = select.poll()
        watcher.register(self._lifeline, select.POLLIN)
        if watcher.poll(0):
            raise StoreLost
        return self._store

    def write(self, key: str, value: Any) -> None:
        self.store.set(key, json.dumps(value))

    def read(self, key: str) -> Any:
        """The value, or None if nobody has written one."""
        return json.loads(self.store.get(key)) if self.store.check([key]) else None

    def count(self, key: str, add: int = 0) -> int:
        return self.store.add(key, add)

    def wait_for_all(self, name: str) -> None:
        """A barrier with no timeout. Each name serves once."""
        self.count(name, 1)
        poll(lambda: self.count(name) == self.world_size)

    def exchange(self, name: str, value: Any) -> list[Any]:
        """Every rank's value. Each name serves once."""
        keys = [f"{name}/{rank}" for rank in range(self.world_size)]
        self.write(keys[self.rank], value)
        self.count(name, 1)
        if not poll(lambda: self.count(name) >= self.world_size, self.timeout):
            absent = [rank for rank, key in enumerate(keys) if self.read(key) is None]
            raise Failure(
                f"{name_ranks(absent)} of {self.world_size} did not join the job within {self.timeout:g} s. "
                "Check that the launcher started every rank, or raise --timeout."
            )
        return [json.loads(text) for text in self.store.multi_get(keys)]
