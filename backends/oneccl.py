"""The environment of oneCCL, the library beneath both xccl and legacy ccl."""

import os
from importlib.util import find_spec

import torch
from torch.torch_version import TorchVersion

from backends.base import Placement

_PROCESS_LAUNCHERS = {"torchrun": "torchrun", "hydra": "hydra", "pals": "pmix"}  # For any other it is "none".
_WITHOUT_MPI = ("single", "spawn", "torchrun")


def environment(placement: Placement, collective: str) -> dict[str, str]:
    # Under hydra the mpi transport crashes with MPICH, and with Intel MPI a finished job can exit with 255.
    # The transport is always named: left unset, a PMI_RANK inherited from srun or mpiexec would select MPI.
    variables = {
        "CCL_ATL_TRANSPORT": "mpi" if placement.launcher == "pals" else "ofi",
        "CCL_PROCESS_LAUNCHER": _PROCESS_LAUNCHERS.get(placement.launcher, "none"),
    }
    if placement.launcher == "pals":
        variables["FI_MR_CACHE_MONITOR"] = "userfaultfd"
        if find_spec("mpi4py"):  # In this mode oneCCL calls an MPI that something else must have started.
            variables["CCL_KVS_MODE"] = "mpi"
    if placement.launcher not in _PROCESS_LAUNCHERS or os.environ.get("CCL_PROCESS_LAUNCHER") == "none":
        rank, size = str(placement.local_rank), str(placement.local_size)
        variables |= {"CCL_LOCAL_RANK": rank, "CCL_LOCAL_SIZE": size}
        if collective == "ccl":  # It overwrites those two from torchrun's names, or else with the global rank.
            variables |= {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size}
    if collective == "xccl" and TorchVersion(torch.__version__) < "2.9":
        variables |= {"CCL_SEND": "direct", "CCL_RECV": "direct"}  # With its default algorithm a send can hang.
    if cpus := _worker_cpus(placement.local_size):
        variables["CCL_WORKER_AFFINITY"] = ",".join(map(str, cpus))
    return variables


def corrections(placement: Placement) -> dict[str, str]:
    """Replacements for what a cluster's module exports for its own mpiexec, where it cannot work."""
    corrected = {}
    usable = {"none", own := _PROCESS_LAUNCHERS.get(placement.launcher, "none")}
    if placement.launcher not in _WITHOUT_MPI:
        marks = {"pmix": "PMIX_RANK", "hydra": "MPI_LOCALRANKID"}  # srun, for one, can speak PMIx.
        usable |= {launcher for launcher, variable in marks.items() if variable in os.environ}
    if os.environ.get("CCL_PROCESS_LAUNCHER", own) not in usable:
        corrected["CCL_PROCESS_LAUNCHER"] = own
    if placement.launcher in (*_WITHOUT_MPI, "hydra"):
        for name, without_mpi in (("CCL_ATL_TRANSPORT", "ofi"), ("CCL_KVS_MODE", "pmi")):
            if os.environ.get(name) == "mpi":
                corrected[name] = without_mpi
    return corrected


def _worker_cpus(local_size: int) -> list[int]:
    """The CPUs for oneCCL's threads, where a cpuset forbids the machine's last ones, which it would take and fail.

    Each rank picks its own entries from a list for the whole host, so ranks with the same CPUs get different ones.
    """
    if not hasattr(os, "sched_getaffinity") or "I_MPI_PIN_INFO" in os.environ:  # It follows Intel MPI's pinning.
        return []
    workers = os.environ.get("CCL_WORKER_COUNT", "")
    count = local_size * (int(workers) if workers.isdigit() else 1)
    allowed, online = sorted(os.sched_getaffinity(0), reverse=True), os.cpu_count() or 1
    if set(range(max(0, online - count), online)) <= set(allowed):
        return []
    return [allowed[index % len(allowed)] for index in range(count)]
