"""What each rank keeps telling the store about itself."""

import gc
import socket
import sys
import sysconfig
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import psutil
import torch.distributed as dist

from devkit.launchers.store import Channel

_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(dist.__file__).parents[1]), str(Path(__file__).parent))


@dataclass(frozen=True)
class Pulse:
    beat: int
    process: tuple[str, int, float]  # host name, process id and its start time
    place: str  # where the main thread is
    collectives: dict[str, int]  # how many this rank has started, by process group
    step: int | None = None
    is_waiting: bool = False  # whether it has been in one place, with no new collective, for almost the timeout
    is_stuck: bool = False  # and has run no Python either, where nothing else would end the wait

    @classmethod
    def read(cls, channel: Channel, rank: int) -> "Pulse | None":
        posted = channel.read(f"pulse/{rank}")
        return cls(**posted) if posted else None

    @classmethod
    def read_all(cls, channel: Channel) -> dict[int, "Pulse"]:
        return {rank: cls(**posted) for rank, posted in channel.read_each("pulse").items()}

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
    frame: FrameType | None = _current_frames().get(thread_id)
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        if "site-packages" in frame.f_code.co_filename and not frame.f_code.co_filename.startswith(_LIBRARIES[1:]):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}" if frame else ""


def instructions_of(thread_id: int) -> list[tuple[int, int]]:
    """Where exactly the thread is, and those of torch's own that run a backward pass. A compiler at work moves it."""
    others = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
    # The frames include this one. In a local they would form a cycle, and keep the other threads' tensors alive.
    return sorted(
        (id(frame.f_code), frame.f_lasti)
        for own, frame in _current_frames().items()
        if own == thread_id or own not in others
    )


def is_in_collective(thread_id: int) -> bool:
    frame = _current_frames().get(thread_id)
    return frame is not None and frame.f_code.co_filename == dist.distributed_c10d.__file__


def collectives_started() -> dict[str, int]:
    counts = {}
    names: dict[Any, Any] = dist.distributed_c10d._world.pg_names
    for group, name in list(names.items()):
        with suppress(Exception):  # Not every collective library keeps count.
            counts[name] = group._get_sequence_number_for_group()
    return counts


def _current_frames() -> dict[int, FrameType]:
    """Before Python 3.11.9, a garbage collection that starts inside this call can freeze every thread."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()
