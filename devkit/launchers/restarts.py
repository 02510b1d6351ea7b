"""--restarts: which failures are tried again, on which devices, and under Slurm through its queue."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from devkit.core.errors import Failure
from devkit.core.messages import say
from devkit.launchers import slurm
from devkit.launchers.exit_reason import ExitReason
from devkit.launchers.rank import Request
from devkit.launchers.spawn import spawn_ranks

_FAILURES_OF_A_BAD_DEVICE = 2
_REPEATED = "note: the job has failed twice at the same step, so it is not restarted again."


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
            if _repeats(outcome, earlier):
                say(_REPEATED, stderr=True)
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


def requeuer(restarts: int) -> Callable[[ExitReason], None]:
    """What each surviving rank of a Slurm job calls after a failure. The records are read now, before any can go."""
    return partial(_requeue_after, [ExitReason(**json.loads(path.read_text())) for path in _records()], restarts)


def _requeue_after(earlier: Sequence[ExitReason], restarts: int, reason: ExitReason) -> None:
    """The first rank to leave a record puts the job back in the queue. A job that will not come back leaves none."""
    if not _is_worth_retrying(reason, earlier, restarts):
        if forget_failures() and _repeats(reason, earlier):
            say(_REPEATED, stderr=True)
        return
    try:
        with Path(f"{_prefix()}{slurm.restart_count():04}").open("x") as record:
            json.dump(vars(reason), record)
        say(f"note: restart {len(earlier) + 1} of {restarts}: Slurm job {slurm.job_id()} is requeued.", stderr=True)
        slurm.requeue()
    except FileExistsError:
        pass
    except Failure as error:
        forget_failures()
        say(f"note: the job must be submitted again. {error}", stderr=True)


def forget_failures() -> bool:
    """Remove the job's records. Returns whether this process removed any."""
    has_removed = False
    for path in _records():
        with suppress(FileNotFoundError):
            path.unlink()
            has_removed = True
    return has_removed


def _prefix() -> str:
    """Slurm starts a requeued job in the same folder, perhaps on other hosts."""
    return f".devkit-restarts-{slurm.job_id()}-"


def _records() -> list[Path]:
    return sorted(Path().glob(_prefix() + "*"))


def _is_worth_retrying(reason: ExitReason, earlier: Sequence[ExitReason], restarts: int) -> bool:
    return reason.status == 1 and len(earlier) < restarts and not _repeats(reason, earlier)


def _repeats(reason: ExitReason, earlier: Sequence[ExitReason]) -> bool:
    """Whether it is the last failure again, at the same step, and no hardware is to blame for either."""
    if reason.status != 1 or not earlier:
        return False
    return not (reason.is_hardware or earlier[-1].is_hardware) and reason.step == earlier[-1].step
