"""What rank 0 works out from what each rank says of itself. Each of the others is told only what concerns it."""

import socket
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import psutil

from devkit.core.errors import Refusal, option
from devkit.launchers.rendezvous import is_loopback
from devkit.launchers.store import LOOPBACK, Channel


@dataclass(frozen=True)
class _RankInfo:
    host: str
    mask: int  # the same for ranks that may use the same CPUs
    backend: str
    store_ip: str


@dataclass(frozen=True)
class HostTopology:
    index: int  # of this rank among its host's
    masks: list[int]  # of the host's ranks
    spans_hosts: bool
    store_ip: str | None  # as another host reaches it

    def gloo_environment(self) -> dict[str, str]:
        """gloo listens where the host's name points: needlessly wide on one host, and on Debian often at loopback."""
        own_ip = LOOPBACK
        if self.spans_hosts:
            if self.store_ip is None or not is_loopback(_ip_of(socket.gethostname())):
                return {}
            with socket.socket(type=socket.SOCK_DGRAM) as probe:
                probe.connect((self.store_ip, 1))  # This sends nothing. It only makes the kernel choose a route.
                own_ip = probe.getsockname()[0]
        interfaces = psutil.net_if_addrs().items()
        names = [name for name, entries in interfaces if own_ip in [entry.address for entry in entries]]
        return {"GLOO_SOCKET_IFNAME": names[0]} if names else {}


def find_topology(channel: Channel | None, cpus: list[int], backend: str) -> HostTopology:
    """This rank's place on its host. Every rank calls it, and all must have chosen the same backend."""
    store_ip = _ip_of(channel.address.host) if channel else LOOPBACK
    own = asdict(_RankInfo(socket.gethostname(), hash(tuple(cpus)), backend, store_ip))
    return HostTopology(**channel.consult("topology", own, _topologies) if channel else _topologies([own])[0])


def first_rank_on_device(channel: Channel | None, device: str) -> int:
    """The lowest rank that gives the same name for a device of this host. Every rank calls it."""
    return channel.consult("devices", f"{socket.gethostname()} {device}", _first_ranks) if channel else 0


def _topologies(introductions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    ranks = [_RankInfo(**entry) for entry in introductions]
    masks: dict[str, list[int]] = defaultdict(list)
    indices = []
    for rank, entry in enumerate(ranks):
        if entry.backend != ranks[0].backend:
            raise Refusal(
                f"Rank 0 chose {ranks[0].backend}, but rank {rank} chose {entry.backend}. "
                f"Name one with {option('backend')} to learn why."
            )
        indices.append(len(masks[entry.host]))
        masks[entry.host].append(entry.mask)
    store_ip = next((entry.store_ip for entry in ranks if not is_loopback(entry.store_ip)), None)
    return [
        asdict(HostTopology(index, masks[entry.host], len(masks) > 1, store_ip))
        for index, entry in zip(indices, ranks, strict=True)
    ]


def _first_ranks(devices: list[str]) -> list[int]:
    first: dict[str, int] = {}
    return [first.setdefault(device, rank) for rank, device in enumerate(devices)]


def _ip_of(host: str) -> str:
    with suppress(OSError):
        return socket.gethostbyname(host)
    return LOOPBACK
