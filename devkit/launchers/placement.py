"""Reads from the environment who started this process, and which rank it is."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from backends.base import Placement
from devkit.core.errors import Refusal
from devkit.launchers import slurm


@dataclass(frozen=True)
class _Family:
    """The names under which one launcher passes the four numbers."""

    launcher: str
    rank: str
    world_size: str
    local_rank: str
    local_size: str


_TORCHRUN = _Family("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = _Family("openmpi", *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))
_PALS = _Family("pals", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")
_HYDRA = _Family("hydra", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_SLURM = _Family("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")


def _has(*names: str) -> bool:
    return all(os.environ.get(name) for name in names)


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except (KeyError, ValueError):
        found = repr(os.environ[name]) if name in os.environ else "not set"
        raise Refusal(f"The launcher's variable {name} is {found}. Set it to a whole number.") from None


def _find_family() -> _Family | None:
    """The innermost launcher: torchrun may run inside mpiexec, and either inside srun."""
    if _has(_TORCHRUN.rank, _TORCHRUN.world_size):
        return _TORCHRUN
    if _has(_OPEN_MPI.rank):
        return _OPEN_MPI
    # sbatch sets SLURM_PROCID for its one process too.
    has_step = _has(_SLURM.rank, _SLURM.world_size)
    in_step = has_step and not slurm.is_typed_into_shell()
    # On a Cray, srun sets most of PALS's variables as well. PALS's own mpiexec never runs in a step of several tasks.
    is_one_of_several = in_step and os.environ[_SLURM.world_size] != "1"
    by_crays_srun = has_step and (is_one_of_several or not _has(_PALS.local_size))
    if _has(_PALS.rank) and not by_crays_srun:
        return _PALS
    # srun's own PMI plug-in sets PMI_RANK as well, but no local rank.
    if _has(_HYDRA.rank) and (_has(_HYDRA.local_rank) or not has_step):
        return _HYDRA
    return _SLURM if in_step else None


def _pbs_hosts() -> list[str]:
    with suppress(KeyError, OSError):
        return list(dict.fromkeys(Path(os.environ["PBS_NODEFILE"]).read_text().split()))
    return []


def _world_size(family: _Family) -> int:
    if family is not _PALS or _has(family.world_size):
        return _number(family.world_size)
    if _has("WORLD_SIZE"):
        return _number("WORLD_SIZE")
    if not (hosts := _pbs_hosts()):
        raise Refusal("PALS does not say how many ranks it started, and PBS_NODEFILE lists no host. Export WORLD_SIZE.")
    return len(hosts) * _number(family.local_size)


def _local_size(family: _Family) -> int:
    if family is not _SLURM:
        return _number(family.local_size)
    return slurm.tasks_on_node(os.environ[family.local_size], _number("SLURM_NODEID"))


def launcher_numbers_local_ranks() -> bool:
    """Where it does not, the ranks compare host names once they have met."""
    family = _find_family()
    return family is None or _has(family.local_rank, family.local_size)


def find_placement() -> Placement:
    """This process's place in its job, as its launcher tells it."""
    if (family := _find_family()) is None:
        return Placement()
    rank, world_size = _number(family.rank), _world_size(family)
    local_rank, local_size = 0, 1
    if launcher_numbers_local_ranks():
        local_rank, local_size = _number(family.local_rank), _local_size(family)
    if not (0 <= rank < world_size and 0 <= local_rank < local_size <= world_size):
        raise Refusal(
            f"The variables of {family.launcher} make this process rank {rank} of {world_size}, and rank {local_rank} "
            f"of {local_size} on its host. Correct {family.rank} and {family.world_size}, or unset them."
        )
    return Placement(
        launcher=family.launcher, rank=rank, world_size=world_size, local_rank=local_rank, local_size=local_size
    )


def first_host(placement: Placement) -> str | None:
    """Where rank 0 runs, if the user or the scheduler says."""
    if _has("MASTER_ADDR"):
        return os.environ["MASTER_ADDR"]
    if placement.launcher == "slurm" and _has("SLURM_STEP_NODELIST"):
        return slurm.node_address(slurm.first_node(os.environ["SLURM_STEP_NODELIST"]))
    return next(iter(_pbs_hosts()), None)


def elastic_size() -> str | None:
    """torchrun's `--nnodes MIN:MAX` with the ranks on each, if it may form the job again with other hosts."""
    if not (agent := torchrun_agent()):
        return None
    given = re.search(r" --nnodes[= ](\S+)", " ".join(agent.cmdline()))
    fewest, _, most = (given[1] if given else os.environ.get("PET_NNODES", "")).partition(":")
    return f"{fewest}:{most} x {os.environ['LOCAL_WORLD_SIZE']}" if most not in ("", fewest) else None


def torchrun_agent() -> psutil.Process | None:
    """The torchrun process that started this one."""
    return psutil.Process().parent() if _has("TORCHELASTIC_RUN_ID") else None
