"""What a rank knows about the job that it belongs to."""

import math
from dataclasses import dataclass

from backends.base import Backend, Placement
from devkit.launchers.cpu_collectives import CpuCollectives


@dataclass
class EarlierStop:
    """What has stopped a loop of this program, and so stops its later ones."""

    reason: str | None = None
    deadline: float = math.inf  # that loop's
    is_requeued: bool = False


@dataclass(frozen=True)
class Job:
    backend: Backend
    collective: str
    placement: Placement
    threads: int
    timeout: float
    cpu_collectives: CpuCollectives
    started_at: float  # time.monotonic() when the user's command started
    earlier_stop: EarlierStop
    restarts: int  # how often a failure runs the program again
    size_asked_for: int | str  # It stays the same when the job is formed again with other ranks.
