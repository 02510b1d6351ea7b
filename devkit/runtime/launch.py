"""Runs a function on every rank of a job, whoever started the processes."""

import math
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import psutil
import torch.distributed as dist

from backends.base import Placement
from backends.registry import select_backend
from devkit.core.errors import Failure, Refusal
from devkit.launchers.channel import StoreLost
from devkit.launchers.placement import find_placement, torchrun_agent
from devkit.launchers.rank import Request, check_device_count, run_rank
from devkit.launchers.rendezvous import meet
from devkit.launchers.spawn import spawn_ranks
from devkit.launchers.verdict import Verdict
from devkit.launchers.watchdog import Watchdog
from devkit.runtime.runtime import Runtime

__all__ = ["find_placement", "launch", "reported_errors"]

_AGREE_SECONDS = 15.0  # how long a rank with an early error looks for the others before it speaks for itself


def launch(
    main: Callable[..., object],
    *args: Any,
    backend: str = "auto",
    collective: str = "auto",
    precision: str = "auto",
    spawn: int | None = None,
    share_device: bool = False,
    threads: int | None = None,
    timeout: float = 600.0,
    seed: int = 0,
    deterministic: bool = False,
    preload: Sequence[str] = (),
) -> None:
    """Call `main(runtime, *args)` on every rank, and return when all have succeeded.

    The ranks are those that torchrun, srun or mpiexec started, or `spawn` new processes, or else this process alone.
    `preload` names modules to import once for all spawned ranks, where the backend lets them be forked.
    A refusal prints one message and exits with status 2. Any other error on any rank ends all ranks with status 1.
    """
    with reported_errors():
        _check_numbers(spawn=spawn, threads=threads, timeout=timeout)
        placement = find_placement()
        request = Request(
            main=main,
            args=args,
            make_runtime=partial(Runtime, precision=precision, seed=seed),
            backend=backend,
            collective=collective,
            threads=threads,
            timeout=timeout,
            deterministic=deterministic,
            started_at=(torchrun_agent() or psutil.Process()).create_time(),
        )
        if spawn is not None:
            _check_may_spawn(spawn, placement)
        if spawn is not None and spawn > 1:
            chosen = select_backend(backend)
            chosen.choose_collective(collective)
            check_device_count(chosen, spawn)
            spawn_ranks(request, spawn, chosen.start_method, [__name__, *preload])
            return
    try:
        channel = meet(placement, request.start_timeout) if placement.world_size > 1 else None
    except (Refusal, Failure) as error:
        Watchdog(placement, None, timeout).fail(error)
    run_rank(request, placement, channel)


@contextmanager
def reported_errors() -> Iterator[None]:
    """Turn a Refusal or a Failure before `launch` into one message and an exit status, under any launcher."""
    try:
        yield
    except (Refusal, Failure) as error:
        with suppress(Refusal, Failure, StoreLost, dist.DistError):
            if (placement := find_placement()).world_size > 1:
                Watchdog(placement, meet(placement, _AGREE_SECONDS), _AGREE_SECONDS).fail(error)
        verdict = Verdict(2 if isinstance(error, Refusal) else 1, str(error))
        verdict.show()
        raise SystemExit(verdict.status) from None


def _check_numbers(spawn: int | None, threads: int | None, timeout: float) -> None:
    for flag, count in (("--spawn", spawn), ("--threads", threads)):
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise Refusal(f"{flag} is {count!r}. Give a whole number that is at least 1.")
    if not 0 < timeout < math.inf:
        raise Refusal(f"--timeout is {timeout}. Give a number of seconds above 0.")


def _check_may_spawn(spawn: int, placement: Placement) -> None:
    if placement.world_size > 1:
        raise Refusal(
            f"--spawn {spawn} starts ranks itself, but {placement.launcher} has already started "
            f"{placement.world_size}. Drop --spawn, or run the script without the launcher."
        )
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise Refusal('Each new rank imports this script. Call devkit.launch under `if __name__ == "__main__":`.')
