"""What each rank keeps telling the store about itself, and how that shows who holds the job up."""

import socket
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import psutil
import torch.distributed as dist

from devkit.launchers.channel import Channel

_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(dist.__file__).parents[1]), str(Path(__file__).parent))


@dataclass(frozen=True)
class Pulse:
    beat: int
    process: tuple[str, int, float]  # host name, process id and its start time
    place: str  # where the main thread is
    collectives: dict[str, int]  # how many this rank has started, by process group

    @classmethod
    def read(cls, channel: Channel, rank: int) -> "Pulse | None":
        posted = channel.read(f"pulse/{rank}")
        return cls(**posted) if posted else None

    @classmethod
    def read_all(cls, channel: Channel) -> dict[int, "Pulse"]:
        return {rank: pulse for rank in range(channel.world_size) if (pulse := cls.read(channel, rank))}

    def is_ahead_of(self, other: "Pulse") -> bool:
        return any(count > other.collectives.get(group, count) for group, count in self.collectives.items())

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
    frame: FrameType | None = sys._current_frames().get(thread_id)
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        if "site-packages" in frame.f_code.co_filename and not frame.f_code.co_filename.startswith(_LIBRARIES[1:]):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}" if frame else ""


def collectives_started() -> dict[str, int]:
    counts = {}
    names: dict[Any, Any] = dist.distributed_c10d._world.pg_names
    for group, name in list(names.items()):
        with suppress(Exception):  # Not every collective library keeps count.
            counts[name] = group._get_sequence_number_for_group()
    return counts


def find_stragglers(pulses: Mapping[int, Pulse], waiting: int) -> list[int]:
    """The ranks that `waiting` waits for, directly or through others, and that themselves wait for nobody."""
    seen, queue, stragglers = {waiting}, [waiting], []
    for rank in queue:
        behind = {other for other, pulse in pulses.items() if pulses[rank].is_ahead_of(pulse)}
        if not behind and rank != waiting:
            stragglers.append(rank)
        queue.extend(behind - seen)
        seen |= behind
    return sorted(stragglers)
