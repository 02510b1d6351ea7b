"""One rank's life: take a device and cores, join the others, run the user's function, and leave together."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from backends.base import Backend, Placement
from backends.registry import passed_over, select_backend
from devkit.core.errors import Refusal
from devkit.launchers import cores
from devkit.launchers.channel import LOOPBACK, Channel
from devkit.launchers.cpu_collectives import CpuCollectives
from devkit.launchers.job import Job
from devkit.launchers.placement import launcher_numbers_local_ranks
from devkit.launchers.rendezvous import is_loopback
from devkit.launchers.signals import STOP_SIGNALS, handlers_restored
from devkit.launchers.verdict import note
from devkit.launchers.watchdog import Watchdog


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `launch`."""

    main: Callable[..., object]
    args: tuple[Any, ...]
    make_runtime: Callable[[Job], object]  # the first argument of `main`
    backend: str
    collective: str
    threads: int | None
    timeout: float
    deterministic: bool
    started_at: float

    @property
    def start_timeout(self) -> float:
        """Ranks that are still importing torch are slow, not silent."""
        return max(self.timeout, 60)


def run_rank(request: Request, placement: Placement, channel: Channel | None) -> None:
    watchdog = Watchdog(placement, channel, request.timeout)
    with ExitStack() as stack:
        stack.enter_context(handlers_restored(STOP_SIGNALS))
        stack.enter_context(_default_timeout(request.timeout))
        stack.callback(_destroy_process_groups, dist.is_initialized())
        try:
            watchdog.start()
            job = _start_job(request, placement, watchdog)
            with _successful_exit_ignored():
                request.main(request.make_runtime(job), *request.args)
            watchdog.finish()
        except BaseException as error:
            watchdog.fail(error)


def check_device_count(backend: Backend, ranks: int) -> None:
    count = backend.device_count()
    if count is not None and ranks > count:
        raise Refusal(
            f"{ranks} ranks on this host need a {backend.device_type} device each, but it shows {count}. "
            f"Start at most {count} here, or use --backend cpu."
        )


def _start_job(request: Request, placement: Placement, watchdog: Watchdog) -> Job:
    if dist.is_initialized():
        raise Refusal("torch.distributed is already initialised. Leave init_process_group to devkit.launch.")
    channel = watchdog.channel
    backend = select_backend(request.backend)
    collective = backend.choose_collective(request.collective)
    cpus = cores.allowed_cpus()
    own = {"host": socket.gethostname(), "cpus": hash(tuple(cpus)), "backend": f"{backend.name}+{collective}"}
    roster = _exchange(channel, "roster", own | {"store": _store_ip(channel)})
    _check_one_backend([entry["backend"] for entry in roster])
    if request.backend == "auto" and backend.device_type == "cpu" and placement.rank == 0:
        for line in passed_over():
            note(line)
    neighbours = [rank for rank, entry in enumerate(roster) if entry["host"] == own["host"]]
    index = neighbours.index(placement.rank)
    if placement.launcher != "spawn" and not launcher_numbers_local_ranks():
        placement = replace(placement, local_rank=index, local_size=len(neighbours))

    for name, value in (_gloo_environment(roster) | backend.environment(placement, collective)).items():
        os.environ.setdefault(name, value)
    _take_device(backend, placement, channel)
    masks = [roster[rank]["cpus"] for rank in neighbours]
    share, threads = cores.share_cores(cores.physical_cores(cpus), masks, index, cores.cpu_quota())
    threads = request.threads or cores.requested_threads() or threads
    backend.use_cores(share, threads)
    if request.deterministic:
        backend.make_deterministic()
    store = dist.PrefixStore("torch", channel.another().store) if channel else dist.HashStore()
    with watchdog.suspended():
        backend.init_process_group(collective, placement, store, timedelta(seconds=request.timeout))
        cpu_collectives = CpuCollectives(watchdog)
    return Job(backend, collective, placement, threads, request.timeout, cpu_collectives, request.started_at)


def _exchange(channel: Channel | None, name: str, value: Any) -> list[Any]:
    return channel.exchange(name, value) if channel else [value]


def _check_one_backend(names: list[str]) -> None:
    for rank, name in enumerate(names):
        if name != names[0]:
            raise Refusal(
                f"Rank 0 chose {names[0]}, but rank {rank} chose {name}. Name one with --backend to learn why."
            )


def _take_device(backend: Backend, placement: Placement, channel: Channel | None) -> None:
    count = backend.device_count()
    if count != 1:  # A launcher may show each rank a different single device, which only the ids below reveal.
        check_device_count(backend, placement.local_size)
    backend.activate(placement)
    if count is None:
        return
    devices = _exchange(channel, "devices", [socket.gethostname(), backend.device_id() or _visible_devices(placement)])
    first = devices.index(devices[placement.rank])
    if first != placement.rank and (count == 1 or backend.device_id()):
        raise Refusal(
            f"Ranks {first} and {placement.rank} would share one {backend.device_type} device, and each needs its own. "
            "Start no more ranks on a host than it has devices, or use --backend cpu."
        )
    if count > placement.local_size and placement.rank == 0:
        fix = f"--spawn {count}" if placement.launcher in ("single", "spawn") else f"{count} ranks on each host"
        note(f"{count - placement.local_size} of {count} {backend.device_type} devices are idle. Use {fix} for all.")


def _visible_devices(placement: Placement) -> object:
    """Stands in for a device's id. srun can hide devices through control groups, and leave no trace in a variable."""
    if placement.launcher == "slurm":
        return placement.rank
    return sorted(item for item in os.environ.items() if item[0].endswith(("_VISIBLE_DEVICES", "_AFFINITY_MASK")))


def _store_ip(channel: Channel | None) -> str:
    with suppress(OSError):
        return socket.gethostbyname(channel.address.host) if channel else LOOPBACK
    return LOOPBACK


def _gloo_environment(roster: list[dict[str, Any]]) -> dict[str, str]:
    """gloo listens where the host's name points: needlessly wide on one host, and on Debian often at loopback."""
    remote = [entry["store"] for entry in roster if not is_loopback(entry["store"])]
    own_ip = LOOPBACK
    if remote and len({entry["host"] for entry in roster}) > 1:
        with suppress(OSError):
            if not is_loopback(socket.gethostbyname(socket.gethostname())):
                return {}
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((remote[0], 1))  # This sends nothing. It only makes the kernel choose a route.
            own_ip = probe.getsockname()[0]
    elif len({entry["host"] for entry in roster}) > 1:
        return {}
    interfaces = psutil.net_if_addrs().items()
    names = [name for name, entries in interfaces if own_ip in [entry.address for entry in entries]]
    return {"GLOO_SOCKET_IFNAME": names[0]} if names else {}


@contextmanager
def _default_timeout(seconds: float) -> Iterator[None]:
    """DeviceMesh takes no timeout, and gives its groups torch's defaults."""
    c10d: Any = dist.distributed_c10d
    before = c10d.default_pg_timeout, c10d.default_pg_nccl_timeout
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timedelta(seconds=seconds)
    try:
        yield
    finally:
        c10d.default_pg_timeout, c10d.default_pg_nccl_timeout = before


@contextmanager
def _successful_exit_ignored() -> Iterator[None]:
    try:
        yield
    except SystemExit as request:
        if request.code:
            raise


def _destroy_process_groups(were_the_callers: bool) -> None:
    if dist.is_initialized() and not were_the_callers:
        dist.destroy_process_group()
