"""Maxima over the ranks of one host, through Unix sockets to rank 0.

gloo hands each message to two threads of its own, which costs a millisecond where the ranks keep every core busy.
"""

import os
import select
import socket
import tempfile
import time
from array import array
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

MOST_RANKS = 64  # Rank 0 answers them one by one.
_AWAKE_SECONDS = 0.005  # Most waits are shorter, and a core that has gone to sleep is slow to wake.


class Star:
    def __init__(self, sockets: list[socket.socket], is_hub: bool) -> None:
        self._sockets, self._is_hub = sockets, is_hub

    def maximum(self, numbers: list[int]) -> list[int]:
        own = array("q", numbers).tobytes()
        try:
            if not self._is_hub:
                self._sockets[0].sendall(own)
                return _receive(self._sockets[0], len(own))
            found = list(map(max, numbers, *(_receive(each, len(own)) for each in self._sockets)))
            for each in self._sockets:
                each.sendall(array("q", found).tobytes())
            return found
        except TimeoutError:
            raise TimeoutError("Timed out waiting for another rank") from None

    def close(self) -> None:
        for each in self._sockets:
            each.close()


def connect(
    rank: int, ranks: int, timeout: float, broadcast: Callable[[Any], Any], on_any: Callable[[bool], bool]
) -> Star | None:
    """None unless every rank can reach rank 0's socket. All ranks call it together."""
    with ExitStack() as stack:
        own, path, has_failed = socket.socket(socket.AF_UNIX), None, True
        own.settimeout(timeout)
        if rank == 0:
            with suppress(OSError):  # Only this user can enter the folder.
                own.bind(address := f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='devkit-'))}/star")
                own.listen(ranks)
                path, has_failed = address, False
        if (path := broadcast(path)) and rank:
            has_failed = own.connect_ex(path) != 0
        if on_any(has_failed):
            own.close()
            return None
        if rank:
            return Star([own], is_hub=False)
        with own:
            sockets = [own.accept()[0] for _ in range(ranks - 1)]
    for each in sockets:
        each.settimeout(timeout)
    return Star(sockets, is_hub=True)


def _receive(source: socket.socket, size: int) -> list[int]:
    (readable := select.poll()).register(source, select.POLLIN)
    content, until = b"", time.monotonic() + _AWAKE_SECONDS
    while not readable.poll(0) and time.monotonic() < until:
        os.sched_yield()
    while len(content) < size:
        if not (more := source.recv(size - len(content))):
            raise ConnectionError("Connection closed by another rank")
        content += more
    return array("q", content).tolist()
