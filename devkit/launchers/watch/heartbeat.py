"""What each rank keeps telling the store about itself."""

import gc
import socket
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import psutil
import torch.distributed as dist

from devkit.launchers.store import Channel

_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(dist.__file__).parents[1]), str(Path(__file__).parents[1]))


@dataclass(frozen=True)
class Heartbeat:
    beat: int
    process: tuple[str, int, float]  # host name, process id and its start time
    place: str  # where the main thread is
    collectives: dict[str, int]  # how many this rank has started, by process group
    step: int | None = None
    is_waiting: bool = False  # whether it has been in one place, with no new collective, for almost the timeout
    is_stuck: bool = False  # and has run no Python either, where nothing else would end the wait
    batch_norms: int = 0  # how often it has asked for the other ranks' batch statistics

    @classmethod
    def read(cls, channel: Channel, rank: int) -> "Heartbeat | None":
        posted = channel.read(f"heartbeat/{rank}")
        return cls(**posted) if posted else None

    @classmethod
    def read_all(cls, channel: Channel) -> dict[int, "Heartbeat"]:
        return {rank: cls(**posted) for rank, posted in channel.read_each("heartbeat").items()}

    @property
    def whereabouts(self) -> str:
        return f"at {self.place}" if self.step is None else f"in step {self.step}, at {self.place}"

    def local_process(self) -> psutil.Process | None:
        """The rank's process, if it is on this host."""
        host, pid, start_time = self.process
        with suppress(psutil.Error):
            if host == socket.gethostname() and (process := psutil.Process(pid)).create_time() == start_time:
                return process
        return None


def own_process() -> tuple[str, int, float]:
    process = psutil.Process()
    return socket.gethostname(), process.pid, process.create_time()


def place_of(thread_id: int) -> str:
    """The innermost line of the thread that is not torch's, Python's or this package's."""
    with _stacks() as frames:
        frame: FrameType | None = frames.get(thread_id)
        while frame and frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
            if "site-packages" in frame.f_code.co_filename and not frame.f_code.co_filename.startswith(_LIBRARIES[1:]):
                break
            frame = frame.f_back
        return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}" if frame else ""


def instructions_of(thread_id: int) -> list[tuple[int, int]]:
    """Where exactly the thread is, and those of torch's own that run a backward pass. A compiler at work moves it."""
    others = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
    with _stacks() as frames:
        watched = [own for own in frames if own == thread_id or own not in others]
        return sorted((id(frames[own].f_code), frames[own].f_lasti) for own in watched)


def is_in_collective(thread_id: int) -> bool:
    with _stacks() as frames:
        return thread_id in frames and frames[thread_id].f_code.co_filename == dist.distributed_c10d.__file__


@contextmanager
def _stacks() -> Iterator[dict[int, FrameType]]:
    """Each thread's innermost frame, with the garbage collector off while the block reads them.

    In Python 3.11 making a frame object can start a collection. That can freeze every thread, or let another run on
    and free the frame that is being read.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    frames = sys._current_frames()
    try:
        yield frames
    finally:
        frames.clear()  # They include this thread's. The cycle would keep the other threads' tensors alive.
        if was_enabled:
            gc.enable()
