"""Ends every rank of a job when one fails, dies or freezes, and says which."""

import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import NoReturn

import torch.distributed as dist

from backends.base import Placement
from devkit.launchers.channel import Channel, StoreLost, name_ranks, poll
from devkit.launchers.pulse import Pulse, collectives_started, find_stragglers, own_process, place_of
from devkit.launchers.verdict import Verdict, exit_now, kill_tree

_STORE_ERRORS = (StoreLost, dist.DistError)
_LOST_CONTACT = re.compile(r"Connection (closed|reset)|Broken pipe|Timed out|gloo/transport|Dist\w+Error")
_UNWIND_SECONDS = 1.0  # for a main thread that has met the same trouble to finish its own clean-up
_ROLL_CALL_SECONDS = 3.0
_CLEAN_UP_SECONDS = 5.0
_LINGER_SECONDS = 10.0  # for the store to outlive the ranks that have yet to read the verdict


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
    """Each rank posts a pulse and watches the next rank's, so the store's load grows only linearly with the job."""

    def __init__(self, placement: Placement, channel: Channel | None, timeout: float) -> None:
        self.channel = channel  # None for a job of one rank
        self.abort_callbacks: list[Callable[[Verdict], None]] = []
        self.step: int | None = None  # the one under way, where the loop tells
        self._placement = placement
        self._interval = min(timeout / 20, max(0.25, placement.world_size / 512))
        # Just short of the timeout, at which NCCL aborts the ranks that wait and the culprit can no longer be named.
        self._limit = timeout - min(timeout / 10, 10)
        self._main_thread, self._parent = threading.get_ident(), os.getppid()
        self._beats = self._patience = 0
        self._unwound, self._closed, self._leaving = threading.Event(), threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._watch_ranks, self._watch_store)]

    def start(self) -> None:
        if self.channel:
            self._own_channel = self.channel.another()
            for thread in self._threads:
                thread.start()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self._patience += 1
        try:
            yield
        finally:
            self._patience -= 1

    def finish(self) -> None:
        """Wait until every rank has succeeded."""
        if not self.channel:
            return
        with self.suspended():
            self.channel.wait_for_all("finished")
        self._closed.set()
        for thread in self._threads:
            thread.join()
        self._own_channel.close()
        self._sign_off(self.channel, self._placement.world_size)
        self.channel.close()

    def fail(self, error: BaseException) -> NoReturn:
        """End the job for an error that this rank's main thread has met."""
        self._unwound.set()
        verdict = Verdict.of(error, self._placement.rank)
        if not self.channel:
            verdict.show()
            raise SystemExit(verdict.status) from None
        # A broken collective is mostly the echo of trouble elsewhere.
        text = "".join(traceback.format_exception(error))
        if verdict.status == 1 and _LOST_CONTACT.search(text):
            with suppress(*_STORE_ERRORS):
                verdict = self._roll_call(self.channel, timed_out="Timed out" in text) or verdict
        self._end(self.channel, verdict)

    def abort(self, verdict: Verdict) -> NoReturn:
        """End the job from any thread, whatever the main thread is doing."""
        if not self.channel:
            self._run_callbacks(verdict)
            verdict.show()
            exit_now(verdict.status)
        try:
            channel = self.channel.another()
        except _STORE_ERRORS:
            self._end_without_store("has died")
        self._end(channel, verdict)

    def _watch_ranks(self) -> None:
        channel, process = self._own_channel, own_process()
        neighbour = (self._placement.rank + 1) % self._placement.world_size
        silence, stall = self._stopwatch(), self._stopwatch()
        try:
            while not self._closed.is_set():
                self._beats += 1
                own = Pulse(self._beats, process, place_of(self._main_thread), collectives_started())
                channel.write(f"pulse/{self._placement.rank}", asdict(own))
                verdict = Verdict.read(channel)
                if not verdict and silence.unchanged_for(pulse := Pulse.read(channel, neighbour)) > self._limit:
                    verdict = self._blame_silent({neighbour: pulse} if pulse else {})
                position = None if self._patience else (own.place, own.collectives)
                if not verdict and stall.unchanged_for(position) > self._limit:
                    verdict = self._blame_stragglers(channel)
                if verdict:
                    self._end(channel, verdict, _UNWIND_SECONDS)
                self._closed.wait(self._interval)
        except _STORE_ERRORS:
            self._end_without_store("has died")

    def _watch_store(self) -> None:
        """A store in a frozen process blocks its callers for ever, so this thread makes no call to it."""
        silence = self._stopwatch()
        while not self._closed.wait(self._interval):
            if silence.unchanged_for(self._beats) > self._limit and self._placement.launcher != "spawn":
                self._end_without_store("has frozen or cannot be reached")
            if self._placement.launcher == "torchrun" and os.getppid() != self._parent:
                # SIGUSR1 kills torchrun without reaching its workers. They can still save, as on SIGTERM.
                self._parent = os.getppid()
                os.kill(os.getpid(), signal.SIGTERM)

    def _stopwatch(self) -> _Stopwatch:
        return _Stopwatch(longest_tick=1 + 2 * self._interval)

    def _blame_silent(self, pulses: dict[int, Pulse]) -> Verdict:
        hosts = ", ".join(sorted({pulse.process[0] for pulse in pulses.values()})[:8])
        cause = f"{name_ranks(sorted(pulses))} (on {hosts}) stopped answering: dead, frozen or cut off."
        return Verdict(1, cause, silent_ranks=sorted(pulses))

    def _blame_stragglers(self, channel: Channel) -> Verdict | None:
        pulses = Pulse.read_all(channel)
        if not (ranks := find_stragglers(pulses, self._placement.rank)):
            return None
        where = pulses[ranks[0]].place
        return Verdict(
            1, f"{name_ranks(ranks)} kept the others waiting, at {where}. If it is only slow, raise --timeout."
        )

    def _roll_call(self, channel: Channel, timed_out: bool) -> Verdict | None:
        silent = Pulse.read_all(channel)

        def all_answered() -> bool:
            for rank in [rank for rank, pulse in silent.items() if Pulse.read(channel, rank) != pulse]:
                del silent[rank]
            return not silent

        # A rank that was alive a moment ago may have a pulse on its way, so the wait counts from here.
        poll(lambda: Verdict.read(channel) or all_answered(), _ROLL_CALL_SECONDS + 2 * self._interval)
        if silent:
            return self._blame_silent(silent)
        return self._blame_stragglers(channel) if timed_out else None

    def _end(self, channel: Channel, verdict: Verdict, unwind_seconds: float = 0) -> NoReturn:
        try:
            # The spawn parent prints the verdict itself, after the last rank's output.
            verdict.post(channel, show=self._placement.launcher != "spawn")
            poll(lambda: Verdict.read(channel), _ROLL_CALL_SECONDS)
            verdict = Verdict.read(channel) or verdict
        except _STORE_ERRORS:
            self._end_without_store("has died")
        self._unwound.wait(unwind_seconds)
        self._leaving.acquire()  # Never released: a second thread that gets here waits for the exit.
        self._run_callbacks(verdict)
        with suppress(*_STORE_ERRORS):
            for rank in verdict.silent_ranks:  # srun would wait for a frozen rank for ever.
                if (pulse := Pulse.read(channel, rank)) and (process := pulse.local_process()):
                    kill_tree(process)
            self._sign_off(channel, self._placement.world_size - len(verdict.silent_ranks))
        exit_now(verdict.status)

    def _end_without_store(self, fate: str) -> NoReturn:
        self._leaving.acquire()
        spawned = self._placement.launcher == "spawn"
        verdict = Verdict(1, f"{'the process that spawned the ranks' if spawned else 'rank 0'} {fate}.")
        if self._placement.rank == (0 if spawned else 1):
            verdict.show()
        elif not spawned:
            time.sleep(_UNWIND_SECONDS)  # for rank 1 to print before the launcher kills it
        self._run_callbacks(verdict)
        exit_now(verdict.status)

    def _sign_off(self, channel: Channel, expected: int) -> None:
        channel.count("left", 1)
        if self._placement.rank == 0 and self._placement.launcher != "spawn":
            poll(lambda: channel.count("left") >= expected, _LINGER_SECONDS)

    def _run_callbacks(self, verdict: Verdict) -> None:
        def run() -> None:
            for callback in self.abort_callbacks:
                with suppress(Exception):
                    callback(verdict)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(_CLEAN_UP_SECONDS)
