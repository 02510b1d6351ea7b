"""Why a job ends early: one message and one exit status, however many ranks meet the trouble."""

import errno
import os
import re
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from multiprocessing.process import BaseProcess
from typing import NoReturn

import psutil
import torch
import torch.distributed as dist

from devkit.core.errors import DeviceFailure, Failure, Refusal, has_flags, summarise
from devkit.core.messages import say
from devkit.launchers.store import Channel

INTERRUPTED = 128 + signal.SIGINT
# The CPU's allocator, C++, and the libraries that allocate on a device behind torch's back.
_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator: |bad_alloc|out of memory|OUT_OF_(DEVICE|HOST)_MEMORY|ALLOC_FAILED")


class _ExitingRefusal(Refusal, SystemExit):
    """A caller can catch it. If none does, Python exits with its status, and prints nothing more."""


class _ExitingFailure(Failure, SystemExit):
    """The same for a failure."""


def is_interactive() -> bool:
    """Whether this is a notebook or a prompt, which outlives its jobs and has no script for a new process to import."""
    return hasattr(sys, "ps1")


@dataclass(frozen=True)
class ExitReason:
    status: int
    cause: str
    details: str = ""  # a traceback
    silent_ranks: list[int] = field(default_factory=list)  # dead or frozen, so they will not leave by themselves
    step: int | None = None  # the one under way
    rank: int | None = None  # the one at fault, where one is
    is_hardware: bool = False  # a death, a hang or a device's error: the same code need not meet it again

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "ExitReason":
        if isinstance(error, Refusal):
            return cls(2, str(error))
        if isinstance(error, DeviceFailure):
            return cls(1, str(error), rank=error.rank, is_hardware=True)
        if isinstance(error, Failure):
            return cls(1, f"rank {rank} failed: {error}")
        if isinstance(error, KeyboardInterrupt):
            return cls(INTERRUPTED, f"rank {rank} was stopped by Ctrl-C.")
        if shortage := _memory_error_behind(error):
            said = str(shortage).strip().partition("\n")[0].rstrip(".") or type(shortage).__name__
            return cls(1, f"rank {rank} ran out of memory ({said}). {memory_advice()}")
        cause, details = f"rank {rank} failed: {summarise(error)}", "".join(traceback.format_exception(error))
        is_hardware = isinstance(error, dist.DistError | torch.AcceleratorError)
        return cls(1, cause, details, rank=rank, is_hardware=is_hardware)

    def show(self) -> None:
        flush_output()
        say(f"{self.details}error: {self.cause}", stderr=True)

    def as_error(self) -> BaseException:
        """What `launch` raises, once this has been shown. A signal is no Failure, so that it ends a sweep too."""
        if self.status > 128:
            return KeyboardInterrupt() if is_interactive() else SystemExit(self.status)
        if is_interactive():
            return (Refusal if self.status == 2 else Failure)(self.cause)
        error = (_ExitingRefusal if self.status == 2 else _ExitingFailure)(self.cause)
        error.code = self.status
        return error

    def post(self, channel: Channel, show: bool) -> None:
        """Make this the job's exit reason, unless it has one. Print first: a launcher kills all once one rank exits."""
        if channel.count("exit reasons", 1) == 1:
            if show:
                self.show()
            channel.write("exit reason", asdict(self))

    @classmethod
    def read(cls, channel: Channel) -> "ExitReason | None":
        posted = channel.read("exit reason")
        return cls(**posted) if posted else None


def memory_advice() -> str:
    if not has_flags():
        return 'Use smaller batches, or give rt.prepare activation_checkpointing=True or dp_mode="fsdp".'
    return (
        "Lower --micro-batch-size or --seq-len, add --activation-checkpointing, or shard the model over more devices "
        "with --dp-mode fsdp --deferred-init. `devkit plan` finds a layout that fits."
    )


def if_killed() -> str:
    return f"If its host's log shows that the kernel killed it, memory ran out. {memory_advice()}"


def _memory_error_behind(error: BaseException | None) -> BaseException | None:
    """A pipeline stage, for one, wraps whatever its layers raise."""
    while error is not None:
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return error
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            return error
        if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
            return error
        error = error.__cause__
    return None


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def kill_descendants(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        for descendant in process.children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()


def kill_tree(process: psutil.Process) -> None:
    kill_descendants(process)
    with suppress(psutil.Error):
        process.kill()


def kill_child(child: BaseProcess) -> None:
    with suppress(psutil.Error):
        if child.pid and child.exitcode is None:
            kill_tree(psutil.Process(child.pid))


def exit_now(status: int) -> NoReturn:
    """Python's own shutdown would wait for threads that are stuck in a collective."""
    flush_output()
    kill_descendants(psutil.Process())
    os._exit(status)
