"""--restarts: which failures are tried again, on which devices, and under Slurm through its queue."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from devkit.core.errors import Failure
from devkit.core.messages import say
from devkit.launchers import slurm
from devkit.launchers.exit_reason import ExitReason
from devkit.launchers.rank import Request
from devkit.launchers.spawn import spawn_ranks

_FAILURES_OF_A_BAD_DEVICE = 2


def spawn_with_restarts(request: Request, ranks: int, start_method: str, preload: Sequence[str]) -> object:
    """What rank 0's function returned, in the first attempt that succeeds. Each resumes as a new command would."""
    devices, failures = list(range(ranks)), Counter[int]()
    earlier: list[ExitReason] = []
    request = replace(request, first_world_size=ranks)
    while isinstance(outcome := spawn_ranks(request, devices[:ranks], start_method, preload), ExitReason):
        if outcome.status == 2 and len(devices) < request.first_world_size and ranks > 1:
            ranks -= 1  # Only the job knows which numbers of ranks suit its batch and its layout.
            continue
        outcome.show()
        if not _is_worth_retrying(outcome, earlier, request.restarts):
            raise outcome.as_error()
        earlier.append(outcome)
        say(f"note: restart {len(earlier)} of {request.restarts}, from the newest checkpoint.", stderr=True)
        if outcome.rank is not None:
            failures[device := devices[outcome.rank]] += 1
            if failures[device] >= _FAILURES_OF_A_BAD_DEVICE and len(devices) > 1:
                say(f"note: device {device} keeps failing, so the job goes on without it.", stderr=True)
                devices.remove(device)
                ranks = len(devices)
    return outcome


def requeue_after(reason: ExitReason, restarts: int) -> None:
    """Put the Slurm job back in the queue. Every surviving rank calls it, and the first to leave a record does it."""
    try:
        with Path(f"{_prefix()}{slurm.restart_count():04}").open("x") as record:
            json.dump(vars(reason), record)
    except FileExistsError:
        return
    earlier = [ExitReason(**json.loads(path.read_text())) for path in _records()[:-1]]
    try:
        if _is_worth_retrying(reason, earlier, restarts):
            say(f"note: restart {len(earlier) + 1} of {restarts}: Slurm job {slurm.job_id()} is requeued.", stderr=True)
            slurm.requeue()
    except Failure as error:
        say(f"note: the job must be submitted again. {error}", stderr=True)


def forget_failures() -> None:
    for path in _records():
        path.unlink(missing_ok=True)


def _prefix() -> str:
    """Slurm starts a requeued job in the same folder, perhaps on other hosts."""
    return f".devkit-restarts-{slurm.job_id()}-"


def _records() -> list[Path]:
    return sorted(Path().glob(_prefix() + "*"))


def _is_worth_retrying(reason: ExitReason, earlier: Sequence[ExitReason], restarts: int) -> bool:
    if reason.status != 1 or len(earlier) >= restarts:
        return False
    if earlier and not (reason.is_hardware or earlier[-1].is_hardware) and reason.step == earlier[-1].step:
        say("note: the job has failed twice at the same step, so it is not restarted again.", stderr=True)
        return False
    return True
