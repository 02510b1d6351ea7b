"""Starts ranks on this machine, passes signals on to them, and leaves none behind."""

import gc
import importlib
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import cloudpickle
import torch.multiprocessing

from backends.base import Placement
from devkit.core.errors import Refusal, summarise
from devkit.core.imports import collector_paused
from devkit.launchers import results
from devkit.launchers.exit_reason import INTERRUPTED, ExitReason, exit_now, is_interactive, kill_child, memory_advice
from devkit.launchers.job import EarlierStop
from devkit.launchers.rank import Request, run_rank
from devkit.launchers.signals import RELAYED_SIGINT, STOP_SIGNALS, listening
from devkit.launchers.store import LOOPBACK, Address, Channel, StoreLost, serve

_LEAVE_SECONDS = 8.0  # for ranks to read an exit reason and clean up, before they are killed


def spawn_ranks(request: Request, devices: Sequence[int], start_method: str, preload: Sequence[str]) -> object:
    """What rank 0's function returned, or the job's `ExitReason`. There is a rank for each of these devices."""
    ranks = len(devices)
    context = _context(start_method, [__name__, *preload])
    if context.get_start_method() != "fork" and (is_interactive() or not _is_importable(request.main)):
        request = replace(request, main=_ByValue(request.main, request.args), args=())
    reader, writer = context.Pipe(duplex=False)
    listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    address = Address(*listener.getsockname())
    inherited = listener if context.get_start_method() == "fork" else None
    processes: list[BaseProcess] = []
    try:
        with _starting():
            for rank in range(ranks):
                placement = Placement(launcher="spawn", rank=rank, world_size=ranks, local_rank=rank, local_size=ranks)
                arguments = (
                    replace(request, device=devices[rank]),
                    placement,
                    address,
                    dict(os.environ),
                    inherited,
                    writer if rank == 0 else None,
                )
                process = context.Process(target=_rank_main, args=arguments, name=f"rank {rank}")
                process.start()
                processes.append(process)
        server = serve(listener)  # Its thread must not start before the last fork.
        writer.close()
        supervisor = _Supervisor(processes, Channel(address, "spawn", -1, ranks, request.start_timeout), reader)
        reason = supervisor.wait()
        del server
    finally:
        listener.close()
        reader.close()
        for process in processes:
            kill_child(process)
        for process in processes:
            process.join()
    if reason:
        # A job that was told to stop must not be restarted, however it ended.
        was_stopped = supervisor.signals and request.restarts and reason.status == 1
        return replace(reason, status=128 + supervisor.signals[0]) if was_stopped else reason
    packed, stop = supervisor.outcome
    vars(request.earlier_stop).update(vars(stop))
    return results.unpack(packed)


def _is_importable(function: object) -> bool:
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


class _ByValue:
    """A call that carries its code, for a function from a notebook's cell or from inside another function."""

    def __init__(self, main: Callable[..., object], args: tuple[Any, ...]) -> None:
        try:
            self._pickled = cloudpickle.dumps((main, args))
        except Exception as error:
            raise Refusal(
                f"{main!r} cannot be sent to new processes ({summarise(error)}). Make that object inside the function."
            ) from error

    def __call__(self, runtime: object) -> object:
        main, args = pickle.loads(self._pickled)
        return main(runtime, *args)


def _context(start_method: str, preload: list[str]) -> Any:
    """Where a backend allows a fork server, forking this very process is faster still: it has torch imported."""
    if start_method == "forkserver" and _is_safe_to_fork():
        with collector_paused():
            for module in preload:
                importlib.import_module(module)
        return torch.multiprocessing.get_context("fork")
    context = torch.multiprocessing.get_context(start_method)
    context.set_forkserver_preload(preload)
    with _starting():  # It would otherwise start later, and unblock signals as it does.
        resource_tracker.ensure_running()
    return context


def _is_safe_to_fork() -> bool:
    """Whether this is the only thread. A child would wait for ever for an OpenMP pool or a GPU driver that it lacks."""
    if (child := os.fork()) == 0:  # OpenBLAS, which numpy loads, ends its idle threads at a fork.
        os._exit(0)
    os.waitpid(child, 0)
    with suppress(OSError):
        names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
        return sum(not name.startswith("jemalloc") for name in names) == 1  # pyarrow's allocator survives a fork.
    return False


@contextmanager
def _starting() -> Iterator[None]:
    """Children begin with the stop signals blocked. A fork server never unblocks them, so it outlives its ranks."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    gc.freeze()  # A collection in a forked rank would copy every page of the imports.
    try:
        yield
    finally:
        gc.unfreeze()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _rank_main(
    request: Request,
    placement: Placement,
    address: Address,
    environment: dict[str, str],
    listener: socket.socket | None,
    to_parent: connection.Connection | None,
) -> None:
    if listener:
        listener.close()
    os.environ.clear()  # A fork server's may be that of an earlier launch.
    os.environ.update(environment)
    _interrupt_once()
    try:
        channel = Channel(address, "spawn", placement.rank, placement.world_size, request.start_timeout)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    except (StoreLost, KeyboardInterrupt):
        exit_now(1)
    packed = run_rank(request, placement, channel)
    if to_parent:
        to_parent.send((packed, request.earlier_stop))


def _interrupt_once() -> None:
    def interrupt(*_: object) -> None:
        for number in (signal.SIGINT, RELAYED_SIGINT):
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(RELAYED_SIGINT, interrupt)


class _Supervisor:
    def __init__(self, processes: list[BaseProcess], channel: Channel, from_main: connection.Connection) -> None:
        self.outcome: tuple[bytes | None, EarlierStop] = None, EarlierStop()  # what rank 0 sends as it ends
        self._processes, self._channel, self._from_main = processes, channel, from_main
        self.signals: list[signal.Signals] = []

    def wait(self) -> ExitReason | None:
        """The job's exit reason, if it has one, once every rank has ended or has had its time to."""
        reason, deadline = None, float("inf")
        with listening(self._relay):
            while True:
                running = [process.sentinel for process in self._processes if process.exitcode is None]
                with suppress(EOFError, OSError):  # Rank 0 has ended, and its exit status says how.
                    if self._from_main.poll():
                        self.outcome = self._from_main.recv()
                if not reason and (reason := self._find_exit_reason()):
                    deadline = time.monotonic() + (2 if reason.status == INTERRUPTED else _LEAVE_SECONDS)
                    for rank in reason.silent_ranks:
                        kill_child(self._processes[rank])
                if not running or time.monotonic() > deadline:
                    self._channel.close()
                    return reason
                connection.wait(running, timeout=0.1)

    def _relay(self, number: signal.Signals) -> None:
        self.signals.append(number)
        for process in self._processes:
            with suppress(ProcessLookupError):
                if process.pid and not connection.wait([process.sentinel], timeout=0):
                    os.kill(process.pid, RELAYED_SIGINT if number == signal.SIGINT else number)

    def _find_exit_reason(self) -> ExitReason | None:
        if self.signals.count(signal.SIGINT) > 1:
            ExitReason(INTERRUPTED, "stopped at once by a second Ctrl-C.").post(self._channel, show=False)
        for rank, process in enumerate(self._processes):
            code = process.exitcode
            if code or (code == 0 and self._channel.count("finished") == 0):
                own = self._death(rank, code)
                own.post(self._channel, show=False)
                return ExitReason.read(self._channel) or own
        return ExitReason.read(self._channel)

    def _death(self, rank: int, code: int) -> ExitReason:
        if code >= 0:
            return ExitReason(1, f"rank {rank} exited with status {code} before its work was done.", rank=rank)
        name = next((number.name for number in signal.Signals if number == -code), f"signal {-code}")
        if -code in self.signals:
            return ExitReason(128 - code, f"the job was stopped by {name}.")
        hint = f" The kernel does that when memory runs out. {memory_advice()}" if -code == signal.SIGKILL else ""
        return ExitReason(1, f"rank {rank} was killed by {name}.{hint}", rank=rank, is_hardware=True)
