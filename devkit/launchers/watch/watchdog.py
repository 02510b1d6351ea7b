"""Ends every rank of a job when one fails, dies or freezes, and says which."""

import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import NoReturn

import torch.distributed as dist

from backends.base import Placement
from devkit.core.messages import say
from devkit.core.private import collectives_started
from devkit.launchers import signals
from devkit.launchers.exit_reason import ExitReason, exit_now, if_killed, kill_tree
from devkit.launchers.store import Channel, StoreLost, poll
from devkit.launchers.watch import hang_diagnosis, heartbeat
from devkit.launchers.watch.heartbeat import Heartbeat

_STORE_ERRORS = (StoreLost, dist.DistError)
_LOST_CONTACT = re.compile(r"Connection (closed|reset)|Broken pipe|Timed out|gloo/transport|Dist\w+Error|StoreLost")
_UNWIND_SECONDS = 1.0  # for a main thread that has met the same trouble to finish its own clean-up
_ROLL_CALL_SECONDS = 3.0
_CLEAN_UP_SECONDS = 5.0
_DEADLOCK_SECONDS = 25.0  # longer than a rank with an error waits for the others at a vote, before it shows the error
_LINGER_SECONDS = 10.0  # for the store to outlive the ranks that have yet to read the exit reason


class _Stopwatch:
    """How long a value has stayed the same. Time in which this process itself was suspended does not count."""

    def __init__(self, longest_tick: float) -> None:
        self._longest_tick, self._last_tick = longest_tick, time.monotonic()
        self._value: object = None
        self._seconds = 0.0

    def unchanged_for(self, value: object) -> float:
        now = time.monotonic()
        tick, self._last_tick = min(now - self._last_tick, self._longest_tick), now
        self._seconds = self._seconds + tick if value is not None and value == self._value else 0.0
        self._value = value
        return self._seconds


class Watchdog:
    """Each rank posts a heartbeat and watches the next rank's. Rank 0 reads them all when the job stalls."""

    def __init__(self, placement: Placement, channel: Channel | None, timeout: float) -> None:
        self.placement, self.timeout = placement, timeout
        self.channel = channel  # None for a job of one process
        # To a store in rank 0's process. It is the same channel, except while a spawn parent holds the job's store.
        self.channel_to_main = channel
        self.abort_callbacks: list[Callable[[ExitReason], None]] = []
        self.step: int | None = None  # the one under way, where the loop tells
        self.last_step: int | None = None  # under way when the last loop ended
        self.after_failure: Callable[[ExitReason], None] = lambda reason: None  # once it has been shown
        self.cpu_calls = self.batch_norms = 0
        self.collective_times_out = True  # If not, any wait of all ranks may be one that nothing else will end.
        self._has_parent = placement.launcher == "spawn"
        self._interval = min(timeout / 20, max(0.25, placement.world_size / 512))
        # Just short of the timeout, at which NCCL aborts the ranks that wait and the culprit can no longer be named.
        self._limit = timeout - min(timeout / 10, 10 + 3 * self._interval)
        self._main_thread, self._parent = threading.get_ident(), os.getppid()
        self._beats = self._patience = self._vigilance = 0
        self._unwound, self._closed, self._leaving = threading.Event(), threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._watch_ranks, self._watch_store)]

    def start(self) -> None:
        if self.channel:
            for thread in self._threads:
                thread.start()
            if self._has_parent:
                self.channel_to_main = self.channel.to_main()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self._patience += 1
        try:
            yield
        finally:
            self._patience -= 1

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """For collectives inside a suspended block, since some have no timeout of their own."""
        self._vigilance += 1
        try:
            yield
        finally:
            self._vigilance -= 1

    def finish(self) -> None:
        """Stop watching, once every rank has succeeded."""
        if not self.channel or not self.channel_to_main:
            return
        self._closed.set()
        for thread in self._threads:
            thread.join()
        if self._has_parent:
            with suppress(*_STORE_ERRORS):
                self.channel.count("finished", 1)  # Until one rank says so, the parent takes an exit for a failure.
        self._sign_off(self.channel_to_main, self.placement.world_size, holds_store=self.placement.rank == 0)
        self.channel_to_main.close()
        self.channel.close()

    def fail(self, error: BaseException) -> NoReturn:
        """End the job for an error that this rank's main thread has met."""
        self._unwound.set()
        reason = replace(ExitReason.of(error, self.placement.rank), step=self.step or self.last_step)
        if not self.channel:
            reason.show()
            raise reason.as_error() from None
        # A broken collective is mostly the echo of trouble elsewhere.
        text = "".join(traceback.format_exception(error))
        if reason.status == 1 and _LOST_CONTACT.search(text):
            reason = replace(reason, rank=None, is_hardware=True)
            if self.step is not None:
                reason = replace(reason, cause=f"in step {self.step}, {reason.cause}")
            with suppress(*_STORE_ERRORS):
                reason = self._inquire(self.channel, timed_out="Timed out" in text) or reason
        self._end(self.channel, reason)

    def abort(self, reason: ExitReason) -> NoReturn:
        """End the job from any thread, whatever the main thread is doing."""
        if not self.channel:
            self._run_callbacks(reason)
            reason.show()
            exit_now(reason.status)
        self._end(self.channel, reason)

    def _watch_ranks(self) -> None:
        try:
            self._watch_through(self.channel)
        except _STORE_ERRORS:
            if not (self._has_parent and self.channel_to_main is not self.channel and signals.is_listening()):
                self._end_without_store("has died")
            # A run that can save does so first, as on SIGTERM, and watches itself through rank 0 meanwhile.
            self.channel, self._has_parent = self.channel_to_main, False
            if self.placement.rank == 0:
                say("note: the process that spawned the ranks has died, so they save and stop.", stderr=True)
            os.kill(os.getpid(), signal.SIGTERM)
            self._watch_ranks()

    def _watch_through(self, channel: Channel | None) -> None:
        assert channel
        rank, process = self.placement.rank, heartbeat.own_process()
        neighbour = (rank + 1) % self.placement.world_size
        silence, stall, standstill, deadlock = (self._stopwatch() for _ in range(4))
        complaints = 0
        while not self._closed.is_set():
            self._beats += 1
            place, collectives = heartbeat.place_of(self._main_thread), collectives_started()
            collectives["cpu"] = self.cpu_calls
            is_in_collective = heartbeat.is_in_collective(self._main_thread)
            is_watched = not self._patience or self._vigilance or (is_in_collective and not self.collective_times_out)
            position = (place, collectives, self.step) if is_watched else None
            is_waiting = stall.unchanged_for(position) > self._limit
            is_still = standstill.unchanged_for(heartbeat.instructions_of(self._main_thread)) > self._limit
            may_be_collective = not self.collective_times_out or is_in_collective
            is_stuck = is_waiting and is_still and may_be_collective
            own = Heartbeat(self._beats, process, place, collectives, self.step, is_waiting, is_stuck, self.batch_norms)
            channel.write(f"heartbeat/{rank}", asdict(own))
            if is_waiting:
                channel.count("complaints", 1)

            reason, theirs = ExitReason.read(channel), Heartbeat.read(channel, neighbour)
            if not reason and silence.unchanged_for(theirs) > self._limit and theirs:
                reason = hang_diagnosis.diagnose_silence({neighbour: theirs})
            is_crossed = theirs is not None and hang_diagnosis.waits_in_batch_norm(own, theirs)
            if not reason and deadlock.unchanged_for(own.batch_norms if is_crossed else None) > _DEADLOCK_SECONDS:
                reason = hang_diagnosis.diagnose_stall(Heartbeat.read_all(channel), [rank], self.placement.world_size)
            if not reason and rank == 0 and (count := channel.count("complaints")) > complaints:
                complaints, heartbeats = count, Heartbeat.read_all(channel)
                waiting = [other for other, posted in heartbeats.items() if posted.is_waiting]
                reason = hang_diagnosis.diagnose_stall(heartbeats, waiting, self.placement.world_size)
            if reason:
                self._end(channel, reason, _UNWIND_SECONDS)
            self._closed.wait(self._interval)

    def _watch_store(self) -> None:
        """A store in a frozen process blocks its callers for ever, so this thread makes no call to it."""
        silence = self._stopwatch()
        while not self._closed.wait(self._interval):
            if silence.unchanged_for(self._beats) > self._limit and not self._has_parent:
                self._end_without_store("has frozen or cannot be reached")
            if self.placement.launcher == "torchrun" and os.getppid() != self._parent:
                # SIGUSR1 kills torchrun without reaching its workers. They can still save, as on SIGTERM.
                self._parent = os.getppid()
                os.kill(os.getpid(), signal.SIGTERM)

    def _stopwatch(self) -> _Stopwatch:
        return _Stopwatch(longest_tick=1 + 2 * self._interval)

    def _inquire(self, channel: Channel, timed_out: bool) -> ExitReason | None:
        """The first rank to ask holds the roll call, and the others wait for its exit reason."""
        seconds = _ROLL_CALL_SECONDS + 2 * self._interval
        if channel.count("roll calls", 1) == 1:
            return hang_diagnosis.roll_call(channel, seconds, timed_out)
        poll(lambda: ExitReason.read(channel), 2 * seconds, channel.longest_pause)
        return None

    def _end(self, channel: Channel, reason: ExitReason, unwind_seconds: float = 0) -> NoReturn:
        try:
            # The spawn parent prints the exit reason itself, after the last rank's output.
            reason.post(channel, show=not self._has_parent)
            poll(lambda: ExitReason.read(channel), _ROLL_CALL_SECONDS, channel.longest_pause)
            reason = ExitReason.read(channel) or reason
        except _STORE_ERRORS:
            self._end_without_store("has died")
        self._unwound.wait(unwind_seconds)
        self._leaving.acquire()  # Never released: a second thread that gets here waits for the exit.
        self._run_callbacks(reason)
        with suppress(*_STORE_ERRORS):
            for rank in reason.silent_ranks:  # srun would wait for a frozen rank for ever.
                if (last := Heartbeat.read(channel, rank)) and (process := last.local_process()):
                    kill_tree(process)
            holds_store = self.placement.rank == 0 and not self._has_parent
            self._sign_off(channel, self.placement.world_size - len(reason.silent_ranks), holds_store)
        exit_now(reason.status)

    def _end_without_store(self, fate: str) -> NoReturn:
        self._leaving.acquire()
        spawned = self._has_parent
        reason = ExitReason(1, f"the process that spawned the ranks {fate}.")
        if not spawned:
            reason = ExitReason(1, f"rank 0 {fate}. {if_killed()}", is_hardware=True)
        if self.placement.rank == (0 if spawned else 1):
            reason.show()
        elif not spawned:
            time.sleep(_UNWIND_SECONDS)  # for rank 1 to print before the launcher kills it
        self._run_callbacks(reason)
        exit_now(reason.status)

    def _sign_off(self, channel: Channel, expected: int, holds_store: bool) -> None:
        with suppress(*_STORE_ERRORS):  # Rank 0 may be gone before the answer is back.
            channel.count("left", 1)
        if holds_store:
            poll(lambda: channel.count("left") >= expected, _LINGER_SECONDS)

    def _run_callbacks(self, reason: ExitReason) -> None:
        def run() -> None:
            for callback in self.abort_callbacks:
                with suppress(Exception):
                    callback(reason)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(_CLEAN_UP_SECONDS)
        with suppress(OSError):
            self.after_failure(reason)
