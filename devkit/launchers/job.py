"""What a rank knows about the job that it belongs to."""

from dataclasses import dataclass

from backends.base import Backend, Placement
from devkit.launchers.cpu_collectives import CpuCollectives


@dataclass(frozen=True)
class Job:
    backend: Backend
    collective: str
    placement: Placement
    threads: int
    timeout: float
    cpu_collectives: CpuCollectives
    started_at: float  # time.time() when the user's command started
