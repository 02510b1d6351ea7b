"""How ranks that a launcher started find each other: rank 0 holds a store, and the others learn its address."""

import hashlib
import ipaddress
import itertools
import json
import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from backends.base import Placement
from devkit.core.errors import Failure, Refusal
from devkit.launchers.placement import first_host
from devkit.launchers.store import LOOPBACK, Address, Channel, poll, serve

# Each is the same on all ranks of a launch. Together they differ between any two launches.
_LAUNCH_VARIABLES = {
    "slurm": ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    "openmpi": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"),
    "hydra": ("I_MPI_HYDRA_UUID",),
    "pals": ("PALS_APID", "PBS_JOBID"),
}

# A process meets the others once and keeps the store, so that a second launch cannot reach one that is closing.
_addresses: dict[Placement, Address] = {}
_servers: list[dist.TCPStore] = []
_launches = itertools.count()


def meet(placement: Placement, seconds: float) -> Channel:
    """A channel to the store of this process's job. Rank 0 returns at once, without waiting for the others."""
    if placement not in _addresses:
        route = _choose_route(placement, seconds)
        _addresses[placement] = _host(placement, route) if placement.rank == 0 else _find(route, seconds)
    channel = Channel(_addresses[placement], f"launch{next(_launches)}", placement.rank, placement.world_size, seconds)
    if channel.count("met", 1) == placement.world_size:
        _Note(placement).withdraw()
    return channel


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class _Route:
    """A way for rank 0's address to reach the others. This one is for a host and a port that all know already."""

    advice = "Check MASTER_ADDR and MASTER_PORT, and that rank 0 has started."

    def __init__(self, host: str, port: int = 0) -> None:
        self.host, self.port = host, port  # Port 0 leaves the choice to the kernel, so that two jobs never collide.

    def announce(self, port: int, all_met: Callable[[], bool]) -> None:
        pass

    def candidates(self) -> list[Address]:
        return [Address(self.host, self.port)]


class _AgentStore(_Route):
    """A route through torchrun's store. That dies with torchrun and keeps old keys, so it cannot be the job's."""

    advice = "Check that this host can reach any port of rank 0's host."

    def __init__(self, host: str, seconds: float) -> None:
        super().__init__(host)
        timeout = timedelta(seconds=seconds)
        self._store = dist.TCPStore(os.environ["MASTER_ADDR"], _master_port(), timeout=timeout)
        self._ticket = self._store.add("devkit/tickets", 1)

    def announce(self, port: int, all_met: Callable[[], bool]) -> None:
        def answer() -> bool:
            self._store.set("devkit/answer", json.dumps([self._store.add("devkit/tickets", 0), port]))
            return all_met()

        threading.Thread(target=poll, args=(answer,), daemon=True).start()

    def candidates(self) -> list[Address]:
        if not self._store.check(["devkit/answer"]):
            return []
        tickets, port = json.loads(self._store.get("devkit/answer"))
        # An answer from before this rank took its ticket may be that of an earlier attempt.
        return [Address(self.host, port)] if tickets >= self._ticket else []


class _Note(_Route):
    """A route through a small file, since neither srun nor MPI passes an address."""

    advice = "Where the hosts share neither the home nor the working folder, export MASTER_ADDR and MASTER_PORT."

    def __init__(self, placement: Placement, host: str = "", port: int = 0) -> None:
        super().__init__(host, port)
        folders = [os.path.expanduser("~"), os.getcwd(), tempfile.gettempdir()]
        self._paths = [Path(folder, f".devkit-launch-{_launch_id(placement)}") for folder in folders]

    def announce(self, port: int, all_met: Callable[[], bool]) -> None:
        hosts = [self.host] if is_loopback(self.host) else [self.host, socket.gethostname(), *_own_addresses()]
        for path in self._paths:
            with suppress(OSError):
                path.write_text(json.dumps({"version": 1, "hosts": list(filter(None, hosts)), "port": port}))

    def withdraw(self) -> None:
        for path in self._paths:
            with suppress(OSError):
                path.unlink()

    def candidates(self) -> list[Address]:
        for path in self._paths:
            with suppress(OSError, ValueError):
                os.close(os.open(path.parent, os.O_RDONLY))  # NFS remembers a missing file until its folder is opened.
                if path.stat().st_uid == os.getuid():
                    note = json.loads(path.read_text())
                    return [Address(host, note["port"]) for host in note["hosts"]]
        return []


def _launch_id(placement: Placement) -> str:
    marks = [os.environ.get(name, "") for name in _LAUNCH_VARIABLES.get(placement.launcher, ())]
    if placement.launcher == "hydra" and not any(marks):
        marks = _hydra_control_port()
    identity = [placement.launcher, placement.world_size, os.getuid(), marks if any(marks) else sys.argv]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def _hydra_control_port() -> list[str]:
    """MPICH puts no job id in the environment, but tells each host's proxy where mpiexec listens."""
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error, ValueError):
            command = ancestor.cmdline()
            return [command[command.index("--control-port") + 1]]
    return []


def _own_addresses() -> list[str]:
    found = [entry for entries in psutil.net_if_addrs().values() for entry in entries]
    return [entry.address for entry in found if entry.family == socket.AF_INET and not is_loopback(entry.address)]


def _master_port() -> int:
    text = os.environ.get("MASTER_PORT") or "0"
    if not text.isdigit() or int(text) > 65535:
        raise Refusal(f"MASTER_PORT is {text!r}. Set it to a number up to 65535, or unset it.")
    return int(text)


def _choose_route(placement: Placement, seconds: float) -> _Route:
    host = LOOPBACK if placement.local_size == placement.world_size else first_host(placement) or ""
    if placement.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _AgentStore(host, seconds)
    port = _master_port()
    return _Route(host, port) if host and port else _Note(placement, host, port)


def _host(placement: Placement, route: _Route) -> Address:
    try:
        listener = _listen(route)
    except OSError as error:
        raise Refusal(f"Rank 0 cannot listen on port {route.port}: {error}. Change MASTER_PORT, or unset it.") from None
    address = Address(route.host if is_loopback(route.host) else LOOPBACK, listener.getsockname()[1])
    _servers.append(server := serve(listener))
    route.announce(address.port, lambda: server.add("launch0/met", 0) >= placement.world_size)
    return address


def _listen(route: _Route) -> socket.socket:
    if is_loopback(route.host):
        return socket.create_server((route.host, route.port), backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", route.port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN)


def _find(route: _Route, seconds: float) -> Address:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for address in route.candidates():
            with suppress(OSError), socket.create_connection((address.host, address.port), timeout=5):
                return address
        time.sleep(0.1)
    raise Failure(f"Rank 0 was not found within {seconds:g} s. {route.advice}")
