"""A rank's line to the job's key-value store, which works before, beside and after the collectives."""

import functools
import io
import json
import resource
import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from devkit.core.errors import Failure, Refusal, option

LOOPBACK = "127.0.0.1"
_PART_BYTES = 2**22  # The store takes at most 8 MiB in one request.
_PART_HEADER = struct.Struct("!II")  # the sender, and the part's size
# Open files, which a large job outgrows in the process that holds its store.
_FEWEST_FOR_EACH_RANK = 3  # its connections to the store
_FEWEST_FOR_EACH_SPAWNED_RANK = 5  # and the two pipes through which its parent watches it
_AMPLE_FOR_EACH_RANK = 16  # On the CPU, each gloo group of the layout takes one more on every rank.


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


def raise_file_limit(ranks: int) -> None:
    """Allow enough open files for the ranks, and no more: some programs walk through every possible descriptor."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1024 + _AMPLE_FOR_EACH_RANK * ranks
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS allows less than it says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def require_files_for_store(ranks: int, *, spawned: bool) -> None:
    raise_file_limit(ranks)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 64 + ranks * (_FEWEST_FOR_EACH_SPAWNED_RANK if spawned else _FEWEST_FOR_EACH_RANK)
    if limit != resource.RLIM_INFINITY and limit < needed:
        raise Refusal(
            f"{ranks:,} ranks need {needed:,} open files in one process, but the limit is {limit:,} (`ulimit -Hn`). "
            "Have it raised, or start fewer ranks."
        )


def poll(condition: Callable[[], object], seconds: float = float("inf"), longest_pause: float = 0.2) -> bool:
    """Whether the condition came true in time. Unlike a wait inside torch, this one lets signal handlers run."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(longest_pause, 0.001 + waited / 10))
    return True


def name_ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"


class Channel:
    """The keys of one launch. Threads may share a channel, because none of its calls waits for another rank."""

    def __init__(
        self,
        address: Address,
        prefix: str,
        rank: int,
        world_size: int,
        timeout: float,
        server: dist.TCPStore | None = None,
    ) -> None:
        self._server = server  # It lives as long as this channel.
        self.address, self.prefix, self.rank, self.world_size, self.timeout = address, prefix, rank, world_size, timeout
        # The store never writes to this socket, so it turns readable only when the store is gone. torch's own client
        # finds that out too, but prints a C++ stack trace on every rank.
        try:
            self._lifeline = socket.create_connection((address.host, address.port), timeout)
        except OSError as error:
            raise StoreLost from error
        self._store = self._connect()
        self.longest_pause = max(0.2, world_size / 2048)  # between two questions, so that all together ask no faster

    def _connect(self) -> dist.Store:
        client = dist.TCPStore(self.address.host, self.address.port, timeout=timedelta(seconds=self.timeout))
        return dist.PrefixStore(self.prefix, client)

    @functools.cached_property
    def blocking_store(self) -> dist.Store:
        """A connection for process groups. They wait inside the store, and a connection serves one call at a time."""
        return self._connect()

    def to_main(self) -> "Channel":
        """A channel to a new store in rank 0's process. Every rank calls it, once."""
        server = None
        if self.rank == 0:
            listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
            port = listener.getsockname()[1]
            server = serve(listener)
            self.write("main's port", port)
        # Until rank 0 has posted a heartbeat, no watchdog can tell that it is stuck.
        if not poll(lambda: self.read("main's port"), self.timeout, self.longest_pause):
            raise self._absence([0])
        address = Address(LOOPBACK, self.read("main's port"))
        return Channel(address, self.prefix, self.rank, self.world_size, self.timeout, server)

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

    def read_each(self, name: str) -> dict[int, Any]:
        """What the ranks have written under `name`/RANK."""
        keys = {rank: f"{name}/{rank}" for rank in range(self.world_size)}
        if not self.store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self.store.check([key])}
        texts = self.store.multi_get(list(keys.values())) if keys else []
        return {rank: json.loads(text) for rank, text in zip(keys, texts, strict=True)}

    def send(self, key: str, content: bytes) -> None:
        """Leave bytes, however many, for `receive`. Several ranks may use one key."""
        for start in range(0, len(content), _PART_BYTES):
            part = content[start : start + _PART_BYTES]
            self.store.append(key, _PART_HEADER.pack(self.rank, len(part)) + part)  # type: ignore[attr-defined]
        self.store.check([key])  # The store does not answer an append, so only this shows that it has arrived.

    def receive(self, key: str) -> list[bytes]:
        """Take what has been sent, in the order of the senders' ranks."""
        stream = io.BytesIO(self.store.get(key))
        self.store.delete_key(key)
        parts: dict[int, list[bytes]] = {}
        while header := stream.read(_PART_HEADER.size):
            rank, size = _PART_HEADER.unpack(header)
            parts.setdefault(rank, []).append(stream.read(size))
        return [b"".join(parts[rank]) for rank in sorted(parts)]

    def count(self, key: str, add: int = 0) -> int:
        return self.store.add(key, add)

    def wait_for_all(self, name: str, seconds: float = float("inf")) -> bool:
        """A barrier that returns whether all ranks came within that time. Each name serves once."""
        self.count(name, 1)
        return poll(lambda: self.count(name) >= self.world_size, seconds, self.longest_pause)

    def consult(self, name: str, question: Any, answer: Callable[[list[Any]], list[Any]]) -> Any:
        """Rank 0 answers all ranks' questions at once, and each reads its own answer. Each name serves once."""
        self.write(f"{name}/questions/{self.rank}", question)
        self.count(name, 1)
        if self.rank == 0:
            poll(lambda: self.count(name) >= self.world_size, self.timeout)
            questions = self.read_each(f"{name}/questions")
            if absent := [rank for rank in range(self.world_size) if rank not in questions]:
                raise self._absence(absent)
            for rank, reply in enumerate(answer(list(questions.values()))):
                self.write(f"{name}/answers/{rank}", reply)
        key = f"{name}/answers/{self.rank}"
        # Twice as long, for rank 0 may have started later, and only it can tell who is missing.
        if not poll(lambda: self.store.check([key]), 2 * self.timeout, self.longest_pause):
            raise self._absence([0])
        return self.read(key)

    def _absence(self, ranks: list[int]) -> Failure:
        return Failure(
            f"{name_ranks(ranks)} of {self.world_size} did not join the job within {self.timeout:g} s. "
            f"Check that the launcher started every rank, or raise {option('timeout')}."
        )
