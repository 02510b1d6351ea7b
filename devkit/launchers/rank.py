"""One rank's life: take a device and cores, join the others, run the user's function, and leave together."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any
from unittest import mock

import torch.distributed as dist

from backends.base import Backend, Placement
from backends.registry import passed_over, select_backend
from devkit.core.errors import Refusal, has_flags, option, using_flags
from devkit.core.messages import say
from devkit.launchers import cores, results
from devkit.launchers.cpu_collectives import CpuCollectives
from devkit.launchers.exit_reason import ExitReason
from devkit.launchers.job import EarlierStop, Job
from devkit.launchers.placement import elastic_size, launcher_numbers_local_ranks
from devkit.launchers.signals import STOP_SIGNALS, handlers_restored
from devkit.launchers.store import Channel, raise_file_limit
from devkit.launchers.topology import find_topology, first_rank_on_device
from devkit.launchers.watch.watchdog import Watchdog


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
    share_device: bool = False
    restarts: int = 0
    after_failure: Callable[[ExitReason], None] | None = None
    device: int | None = None  # of this rank, where it is not its local rank
    first_world_size: int = 0  # of a job that a restart may have made smaller
    earlier_stop: EarlierStop = field(default_factory=EarlierStop)
    has_flags: bool = field(default_factory=has_flags)

    @property
    def start_timeout(self) -> float:
        """Ranks that are still importing torch are slow, not silent."""
        return max(self.timeout, 60)


def run_rank(request: Request, placement: Placement, channel: Channel | None) -> object:
    """What rank 0's function returned. Of several spawned ranks only rank 0 has that, packed for its parent."""
    raise_file_limit(placement.world_size)
    watchdog = Watchdog(placement, channel, request.timeout)
    watchdog.after_failure = request.after_failure or watchdog.after_failure
    with ExitStack() as stack:
        stack.enter_context(using_flags(request.has_flags))
        stack.enter_context(handlers_restored(STOP_SIGNALS))
        for default in ("default_pg_timeout", "default_pg_nccl_timeout"):  # DeviceMesh takes no other timeout.
            stack.enter_context(mock.patch.object(dist.distributed_c10d, default, timedelta(seconds=request.timeout)))
        stack.callback(_destroy_process_groups, dist.is_initialized())
        try:
            watchdog.start()
            job = _start_job(request, placement, watchdog)
            try:
                result = request.main(request.make_runtime(job), *request.args)
            except SystemExit as stop:
                if stop.code:
                    raise
                result = None
            if channel:
                result = _wait_for_result(job, channel, result)
            watchdog.finish()
            job.cpu_collectives.close()
        except BaseException as error:
            watchdog.fail(error)
    return result


def _wait_for_result(job: Job, channel: Channel, own: object) -> object:
    """Wait until every rank has succeeded. A result travels only if there is one, and a rank that needs it."""
    hosts, is_spawned = job.cpu_collectives, job.placement.launcher == "spawn"
    with hosts.suspend_watchdog():
        packed = results.pack(own) if job.placement.rank == 0 else None
        if packed and not is_spawned:
            channel.count("results", 1)
    if is_spawned:
        return packed
    return results.unpack(hosts.broadcast(packed)) if channel.count("results") else None


def check_device_count(backend: Backend, ranks: int) -> None:
    count = backend.device_count()
    if count is not None and ranks > count:
        raise Refusal(
            f"{ranks} ranks on this host need a {backend.device_type} device each, but it shows {count}. "
            f"Start at most {count} here, {_other_fixes(backend)}."
        )


def check_may_share(backend: Backend, collective: str) -> None:
    if obstacle := backend.sharing_obstacle(collective):
        fix = f"Drop it, or rehearse the layout with {option('backend', 'cpu')}"
        raise Refusal(f"{option('share_device', True)} cannot run here: {obstacle}. {fix}.")


def _other_fixes(backend: Backend) -> str:
    if all(backend.sharing_obstacle(collective) for collective in backend.collectives):
        return f"or use {option('backend', 'cpu')}: the {backend.name} backend has no {option('share_device', True)}"
    return f"or rehearse the layout with {option('share_device', True)} or {option('backend', 'cpu')}"


def _start_job(request: Request, placement: Placement, watchdog: Watchdog) -> Job:
    if dist.is_initialized():
        raise Refusal("torch.distributed is already initialised. Leave init_process_group to devkit.launch.")
    channel = watchdog.channel
    backend = select_backend(request.backend)
    collective = backend.choose_collective(request.collective)
    cpus = cores.allowed_cpus()
    topology = find_topology(channel, cpus, f"{backend.name}+{collective}")
    if request.backend == "auto" and backend.device_type == "cpu" and placement.rank == 0:
        for line in passed_over():
            say(f"note: {line}", stderr=True)
    if placement.launcher != "spawn" and not launcher_numbers_local_ranks():
        placement = replace(placement, local_rank=topology.index, local_size=len(topology.masks))
    if request.share_device and placement.world_size > 1:
        check_may_share(backend, collective)
        placement = replace(placement, shares_device=True)

    _correct_environment(backend.corrected_environment(placement, collective), placement)
    for name, value in (topology.gloo_environment() | backend.environment(placement, collective)).items():
        os.environ.setdefault(name, value)
    _take_device(backend, placement, channel, request.device)
    share, threads = cores.share_cores(cores.physical_cores(cpus), topology.masks, topology.index, cores.cpu_quota())
    threads = request.threads or cores.requested_threads() or threads
    backend.use_cores(share, threads)
    if request.deterministic:
        backend.make_deterministic()
    store = dist.PrefixStore("torch", channel.blocking_store) if channel else dist.HashStore()
    watchdog.collective_times_out = backend.enforces_timeout(collective)
    with watchdog.suspended():
        backend.init_process_group(collective, placement, store, timedelta(seconds=request.timeout))
        cpu_collectives = CpuCollectives(watchdog)
        # A CPU's sums round by the number of its threads, and replicas must stay equal bit for bit.
        if backend.device_type == "cpu" and (fewest := -cpu_collectives.start_maximum([-threads])()[0]) < threads:
            backend.use_cores(share, threads := fewest)
    return Job(
        backend=backend,
        collective=collective,
        placement=placement,
        threads=threads,
        timeout=request.timeout,
        cpu_collectives=cpu_collectives,
        started_at=request.started_at,
        earlier_stop=request.earlier_stop,
        restarts=request.restarts,
        size_asked_for=elastic_size() or request.first_world_size or placement.world_size,
    )


def _correct_environment(corrections: dict[str, str], placement: Placement) -> None:
    for name, value in corrections.items():
        if placement.rank == 0 and os.environ.get(name, value) != value:
            cause = f"{name}={os.environ[name]} cannot work in this job ({placement.launcher})"
            say(f"note: {cause}, so it is set to {value}.", stderr=True)
        os.environ[name] = value


def _take_device(backend: Backend, placement: Placement, channel: Channel | None, device: int | None) -> None:
    count = backend.device_count()
    # A launcher may show each rank a different single device, which only the ids below reveal.
    if count != 1 and not placement.shares_device:
        check_device_count(backend, placement.local_size)
    backend.activate(placement if device is None else replace(placement, local_rank=device))
    if count is None:
        return
    if not placement.shares_device:
        first = first_rank_on_device(channel, backend.device_id() or _visible_devices(placement))
        if first != placement.rank and (count == 1 or backend.device_id()):
            raise Refusal(
                f"Ranks {first} and {placement.rank} would share one {backend.device_type} device, and each needs its "
                f"own. Start no more ranks on a host than it has devices, {_other_fixes(backend)}."
            )
    if count > placement.local_size and placement.rank == 0:
        fix = option("spawn", count) if placement.launcher in ("single", "spawn") else f"{count} ranks on each host"
        idle = f"{count - placement.local_size} of {count} {backend.device_type} devices are idle"
        say(f"note: {idle}. Use {fix} for all.", stderr=True)


def _visible_devices(placement: Placement) -> str:
    """Stands in for a device's id. srun can hide devices through control groups, and leave no trace in a variable."""
    if placement.launcher == "slurm":
        return str(placement.rank)
    return str(sorted(item for item in os.environ.items() if item[0].endswith(("_VISIBLE_DEVICES", "_AFFINITY_MASK"))))


def _destroy_process_groups(were_the_callers: bool) -> None:
    if dist.is_initialized() and not were_the_callers:
        dist.destroy_process_group()
