"""Runs a function on every rank of a job, whoever started the processes."""

import multiprocessing
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import psutil
import torch.distributed as dist

from backends.base import Placement
from backends.registry import select_backend
from devkit.config.options import LaunchOptions
from devkit.config.values import checked
from devkit.core.errors import Failure, Refusal, option
from devkit.launchers import slurm
from devkit.launchers.exit_reason import ExitReason, is_interactive
from devkit.launchers.job import EarlierStop
from devkit.launchers.placement import find_placement, torchrun_agent
from devkit.launchers.rank import Request, check_device_count, check_may_share, run_rank
from devkit.launchers.rendezvous import meet
from devkit.launchers.restarts import forget_failures, requeuer, spawn_with_restarts
from devkit.launchers.store import StoreLost, raise_file_limit, require_files_for_store
from devkit.launchers.watch.watchdog import Watchdog
from devkit.runtime.runtime import Runtime

_AGREE_SECONDS = 15.0  # how long a rank with an early error looks for the others before it speaks for itself
_LONGEST_TIMEOUT = 2e6  # 23 days. Sockets and collectives count milliseconds in 31 bits.
_earlier_stop = EarlierStop()  # of all this process's launches: a signal ends a sweep, and not only its trial


def launch(
    main: Callable[..., object],
    *args: Any,
    backend: str = "auto",
    collective: str = "auto",
    precision: str = "auto",
    spawn: int | None = None,
    restarts: int = 0,
    share_device: bool = False,
    threads: int | None = None,
    timeout: float = 600.0,
    seed: int = 0,
    deterministic: bool = False,
    preload: Sequence[str] = (),
) -> Any:
    """Call `main(runtime, *args)` on every rank. Returns rank 0's result, once all have succeeded.

    The ranks are those that torchrun, srun or mpiexec started, or `spawn` new processes, or else this process alone.
    With `share_device` a host's ranks may outnumber its devices, to rehearse a layout.
    `restarts` is how often `main` is run again after a failure, to resume from its newest checkpoint.
    `preload` names modules to import once for all spawned ranks, where the backend lets them be forked.
    An error on any rank ends all ranks, is printed once, and is raised here as a `Refusal` or a `Failure`.
    If the caller does not catch that, the script exits with status 2 or 1.
    """
    with reported_errors():
        asked = checked(LaunchOptions, spawn=spawn, restarts=restarts, threads=threads, timeout=timeout, seed=seed)
        spawn, restarts, timeout = asked.spawn, asked.restarts, min(asked.timeout, _LONGEST_TIMEOUT)
        placement = find_placement()
        request = Request(
            main=main,
            args=args,
            make_runtime=partial(Runtime, precision=precision, seed=asked.seed),
            backend=backend,
            collective=collective,
            threads=asked.threads,
            timeout=timeout,
            deterministic=deterministic,
            share_device=share_device,
            restarts=restarts,
            started_at=time.monotonic() if is_interactive() else _command_started_at(),
            earlier_stop=EarlierStop() if is_interactive() else _earlier_stop,
        )
        if restarts and placement.world_size == 1:
            spawn = spawn or 1  # Some process has to outlive the failure.
        elif restarts:
            _check_may_requeue(placement)
            request = replace(request, after_failure=requeuer(restarts))
        if spawn is not None:
            _check_may_spawn(spawn, placement)
        if spawn is not None and (spawn > 1 or restarts):
            chosen = select_backend(backend)
            chosen_collective = chosen.choose_collective(collective)
            if share_device:
                check_may_share(chosen, chosen_collective)
            else:
                check_device_count(chosen, spawn)
            require_files_for_store(spawn, spawned=True)
            return spawn_with_restarts(request, spawn, chosen.start_method, [__name__, *preload])
    try:
        if placement.rank == 0 and placement.world_size > 1:
            require_files_for_store(placement.world_size, spawned=False)
        channel = meet(placement, request.start_timeout) if placement.world_size > 1 else None
    except (Refusal, Failure) as error:
        Watchdog(placement, None, timeout).fail(error)
    result = run_rank(request, placement, channel)
    if restarts and placement.rank == 0:
        forget_failures()
    return result


@cache
def _command_started_at() -> float:
    """On the monotonic clock."""
    return time.monotonic() - time.time() + (torchrun_agent() or psutil.Process()).create_time()


@contextmanager
def reported_errors() -> Iterator[None]:
    """Turn a Refusal or a Failure before `launch` into one message and an exit status, under any launcher."""
    try:
        yield
    except (Refusal, Failure) as error:
        if isinstance(error, SystemExit) or is_interactive():  # It has been shown, or the prompt will show it.
            raise
        with suppress(Refusal, Failure, StoreLost, dist.DistError):
            if (placement := find_placement()).world_size > 1:
                raise_file_limit(placement.world_size)
                Watchdog(placement, meet(placement, _AGREE_SECONDS), _AGREE_SECONDS).fail(error)
        reason = ExitReason(2 if isinstance(error, Refusal) else 1, str(error))
        reason.show()
        raise reason.as_error() from None


def _check_may_requeue(placement: Placement) -> None:
    if not (slurm.job_id() and shutil.which("scontrol")):
        instead = "give torchrun --max-restarts" if placement.launcher == "torchrun" else f"use {option('spawn')}"
        raise Refusal(
            f"{option('restarts')} cannot start the ranks of {placement.launcher} again, outside a Slurm job that has "
            f"scontrol. Drop it, or {instead}."
        )


def _check_may_spawn(spawn: int, placement: Placement) -> None:
    if placement.world_size > 1:
        raise Refusal(
            f"{option('spawn', spawn)} starts ranks itself, but {placement.launcher} has already started "
            f"{placement.world_size}. Drop {option('spawn')}, or run the script without the launcher."
        )
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise Refusal('Each new rank imports this script. Call devkit.launch under `if __name__ == "__main__":`.')
