"""Stops all ranks after the same step, on a signal or ahead of a deadline, so that the run can be saved."""

import math
import re
import shutil
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from devkit.core.errors import Failure, Refusal, option
from devkit.core.messages import say
from devkit.launchers import slurm
from devkit.launchers.exit_reason import INTERRUPTED, ExitReason
from devkit.launchers.job import Job
from devkit.launchers.signals import RELAYED_SIGINT, disregard, listening
from devkit.launchers.terminal import tolerant_output

TIME_LIMIT = "the time limit"
# When ranks have different reasons, the later one here wins.
_REASONS = (None, TIME_LIMIT, "SIGPIPE", "SIGUSR1", "SIGHUP", "SIGTERM", "SIGINT")
_LONG_STEP_SECONDS = 0.5  # Beside such a step, waiting for the vote costs nothing.
_FIRST_STEP_SECONDS = 10.0  # how long a signal during start-up waits for a step to save


def parse_time_limit(text: str) -> float:
    """SECONDS, HH:MM:SS, or Slurm's DAYS-HH:MM:SS."""
    seconds = math.nan
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)", text):
        seconds = sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    elif re.fullmatch(r"\d+(\.\d*)?", text):
        seconds = float(text)
    if not seconds > 0:
        fix = "Give seconds above 0, such as 5400, or HH:MM:SS, such as 01:30:00"
        raise Refusal(f"{option('time_limit')} is {text!r}. {fix}.")
    return seconds


class Stopper:
    """A context manager that every rank enters at the start of a run."""

    def __init__(self, job: Job, time_limit: str | None, requeue: bool) -> None:
        self._job, self._requeue = job, requeue
        self._deadline = job.started_at + (math.inf if time_limit is None else parse_time_limit(str(time_limit)))
        flag = option("requeue", True)
        if requeue and not slurm.job_id():
            raise Refusal(f"{flag} puts a Slurm job back in the queue, but this is not one. Drop it, or use sbatch.")
        if requeue and job.placement.rank == 0 and not shutil.which("scontrol"):
            raise Refusal(f"{flag} needs Slurm's scontrol, which is not on the PATH. Add it, or drop {flag}.")
        self._reason: str | None = None  # agreed by all ranks
        self._wish = 0  # this rank's, as an index of _REASONS
        self._hearing = threading.Lock()  # A broken pipe is heard by the thread that prints.
        self._pressed_ctrl_c = False
        self._vote: Callable[[], list[int]] | None = None
        self._steps_are_long = True
        self._steps = 0
        self._has_trained = False
        self._longest_interval = 0.0  # between two votes within this step, where a validation has cut it up
        self._step_began: float | None = None
        self._longest_step = self._longest_save = 0.0
        self._start_up_timer = threading.Timer(_FIRST_STEP_SECONDS, self._abandon_start_up)
        self._start_up_timer.daemon = True
        self._stack = ExitStack()

    def __enter__(self) -> "Stopper":
        # Rank 0 alone watches the clock, so hosts need not agree on the time, and squeue is asked once.
        if self._job.placement.rank != 0:
            self._deadline = math.inf
        elif slurm.job_id():
            try:
                # From here on the clock is monotonic, so that setting the system's time moves no deadline.
                self._deadline = min(self._deadline, (slurm.end_time() or math.inf) - time.time() + time.monotonic())
            except Failure as error:
                fix = f"give {option('time_limit')} to stop ahead of it"
                say(f"note: Slurm's time limit is unknown, so {fix}. {error}", stderr=True)
        self._stack.enter_context(listening(self._hear))
        self._stack.enter_context(tolerant_output(on_broken_pipe=lambda: self._hear(signal.SIGPIPE)))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stack.close()
        self._start_up_timer.cancel()
        if reason := self._reason or _REASONS[self._wish]:  # A signal in the last step has had no vote.
            self._job.earlier_stop.reason, self._job.earlier_stop.deadline = reason, self._deadline
        self._job.cpu_collectives.watchdog.last_step = self._job.cpu_collectives.watchdog.step
        if not (error_type and issubclass(error_type, RuntimeError)):  # A collective's timeout is told with its step.
            self._job.cpu_collectives.watchdog.step = None
        if self._reason:  # The run is saved. A requeue, or a launcher that repeats itself, must not spoil the exit.
            disregard([signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
        if self._vote and error_type is None:
            self._vote()

    def begin_steps(self, first_step: int = 1) -> None:
        """Start-up is over. Without this call the first step is not timed, and a hang names no step."""
        self._job.cpu_collectives.watchdog.step = first_step
        self._step_began = time.monotonic()

    def inherited_reason(self) -> str | None:
        """What stopped an earlier loop, and holds for this one too. All ranks call it together, before any step."""
        if self._reason:  # It has already interrupted something before the first step.
            return self._reason
        earlier = self._job.earlier_stop
        is_out_of_time = self._job.placement.rank == 0 and self._deadline < earlier.deadline + 1
        has_more_time = earlier.reason == TIME_LIMIT and not is_out_of_time
        (reason,) = self._job.cpu_collectives.start_maximum([0 if has_more_time else _REASONS.index(earlier.reason)])()
        self._reason = _REASONS[reason]
        return self._reason

    def record_save(self, seconds: float) -> None:
        self._longest_save = max(self._longest_save, seconds)

    def should_stop(self) -> str | None:
        """Call after each step on every rank. All get the same reason at the same step."""
        if self._reason:
            return self._reason
        seconds = self._time_step()
        if self._vote:
            self._count_vote()
        if not self._reason:
            self._start_vote(long_steps=seconds > _LONG_STEP_SECONDS)
            # After a short step the vote travels during the next one, with that on errors, and no rank waits for it.
            if self._steps_are_long or self._job.placement.world_size == 1:
                self._count_vote()
        return self._reason

    def should_interrupt(self) -> str | None:
        """Call between the batches of a validation, equally often on every rank. All get the same reason.

        It counts as no step. Once it has given a reason, `should_stop` gives the same.
        """
        self._has_trained = True
        self._longest_interval = max(self._longest_interval, self._lap())
        if self._vote:
            self._count_vote()
        if not self._reason:
            self._start_vote(long_steps=self._steps_are_long)
            self._count_vote()
        return self._reason

    def has_to_stop(self) -> bool:
        """Whether this rank has had a signal, or is out of time. It asks no other rank."""
        return bool(self._wish) or self._is_out_of_time()

    def requeue(self) -> None:
        """Call on every rank once the run is safe on disk. Does nothing unless --requeue applies to this stop."""
        if not self._requeue or self._reason in (None, "SIGINT") or self._job.earlier_stop.is_requeued:
            return
        self._job.earlier_stop.is_requeued = True
        self._job.cpu_collectives.barrier()
        if self._job.placement.rank == 0 and not (self._reason == "SIGTERM" and slurm.is_ending()):
            say(f"note: putting Slurm job {slurm.job_id()} back in the queue.", stderr=True)
            try:
                slurm.requeue()
            except Failure as error:
                raise Failure(f"The run is saved, but its job must be submitted again. {error}") from error

    def _lap(self) -> float:
        now = time.monotonic()
        seconds, self._step_began = now - (self._step_began or now), now
        return seconds

    def _time_step(self) -> float:
        seconds, self._longest_interval = max(self._lap(), self._longest_interval), 0.0
        self._steps += 1
        self._has_trained = True
        watchdog = self._job.cpu_collectives.watchdog
        if watchdog.step is not None:
            watchdog.step += 1
        # The first step includes compilation, so it stands for the others only until there is one.
        self._longest_step = seconds if self._steps <= 2 else max(self._longest_step, seconds)
        return seconds

    def _start_vote(self, long_steps: bool) -> None:
        wish = max(self._wish, _REASONS.index(TIME_LIMIT) if self._is_out_of_time() else 0)
        self._vote = self._job.cpu_collectives.postpone_maximum([wish, int(long_steps)])

    def _count_vote(self) -> None:
        assert self._vote
        (reason, long_steps), self._vote = self._vote(), None
        self._reason, self._steps_are_long = _REASONS[reason], bool(long_steps)

    def _is_out_of_time(self) -> bool:
        """Whether it would be too late to decide after the next step."""
        steps = 1 if self._steps_are_long else 2
        # For the exit, and for a save where none has been timed yet.
        reserve = min(max((self._deadline - self._job.started_at) / 20, 3), 120)
        # Two saves, because one in the background may have to finish first.
        step = max(self._longest_step, self._longest_interval)
        return time.monotonic() + 1.25 * (steps * step + 2 * self._longest_save) + reserve > self._deadline

    def _hear(self, number: signal.Signals) -> None:
        # torchrun passes the first Ctrl-C on as it is, and the second as SIGTERM.
        via_torchrun = number == signal.SIGTERM and self._job.placement.launcher == "torchrun"
        if self._pressed_ctrl_c and (number == signal.SIGINT or via_torchrun):
            self._job.cpu_collectives.watchdog.abort(ExitReason(INTERRUPTED, "stopped at once by a second Ctrl-C."))
        self._pressed_ctrl_c |= number == signal.SIGINT
        name = "SIGINT" if number == RELAYED_SIGINT else number.name
        with self._hearing:
            first, self._wish = not self._wish, max(self._wish, _REASONS.index(name))
        if first and name == "SIGINT" and self._job.placement.rank == 0:
            say("note: saving after this step. Press Ctrl-C again to stop at once, without saving.", stderr=True)
        # A job that is to be requeued has to get as far as a step, or it would never come back.
        if first and not self._has_trained and not (self._requeue and name == "SIGUSR1"):
            self._start_up_timer.start()

    def _abandon_start_up(self) -> None:
        if not self._has_trained:
            name = str(_REASONS[self._wish])
            cause = f"stopped by {name} before the first step, so there was nothing to save."
            self._job.cpu_collectives.watchdog.abort(ExitReason(128 + signal.Signals[name], cause))
