"""Shares a host's cores out among its ranks."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from backends.host_memory import control_groups
from devkit.launchers.placement import torchrun_agent


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(psutil.cpu_count(logical=False) or 1))


def physical_cores(cpus: Sequence[int]) -> list[list[int]]:
    """The CPUs grouped by the core that they are hyperthreads of. A second thread on a core only slows a matmul."""
    cores: dict[str, list[int]] = {}
    for cpu in cpus:
        siblings = str(cpu)
        with suppress(OSError):
            siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        cores.setdefault(siblings, []).append(cpu)
    return list(cores.values())


def cpu_quota() -> float:
    """How many cores' worth of time this process's control groups allow, as in `docker run --cpus`."""
    return min(map(_quota_of, control_groups("cpu")), default=math.inf)


def _quota_of(group: Path) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, then v1
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
            return quota / period if quota > 0 else math.inf
    return math.inf


def share_cores(
    cores: Sequence[Sequence[int]], masks: Sequence[object], index: int, quota: float
) -> tuple[list[int], int]:
    """The CPUs and the thread count of the host's rank `index`, whose affinity mask allows it `cores`.

    Ranks with the same mask divide it, so a rank that its launcher has bound keeps what it was given.
    """
    sharers = [other for other, mask in enumerate(masks) if mask == masks[index]]
    each, position = len(cores) // len(sharers), sharers.index(index)
    cpus = sorted(cpu for core in cores[position * each : (position + 1) * each] for cpu in core)
    return cpus, max(1, int(min(each, quota / len(masks))))


def requested_threads() -> int | None:
    """The user's OMP_NUM_THREADS. torchrun sets it to 1 when it is missing, which would leave most cores idle."""
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if not first.isdigit() or int(first) == 0:
        return None
    with suppress(psutil.Error):
        # This is the environment that torchrun started with, whatever it has set since.
        if first == "1" and (agent := torchrun_agent()) and "OMP_NUM_THREADS" not in agent.environ():
            return None
    return int(first)
