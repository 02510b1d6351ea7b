"""Estimates a step's time from a trace of its streams and events, by one rule for every trainer.

A trace is a list of what the host asked for, in order. Each stream does its work in that order, but not before the host
has asked for it, nor before the events that it waits for. docs/reference/benchmarks.md has the rule's limits.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from roofline_operators import Kernel

HOST_SECONDS = 10e-6  # for each launch
COLLECTIVE_SECONDS = 20e-6  # besides its bytes
GPUS_A_HOST = 8
# Bytes a second that a GPU can send: 80% of NVLink's 450 GB/s, and of its own 400 Gb/s network card.
WITHIN_A_HOST, BETWEEN_HOSTS = 360e9, 40e9
PEER_COPY = "copy from a peer"


@dataclass(frozen=True)
class Collective:
    name: str
    ranks: tuple[int, ...] | None  # None for two ranks on different hosts
    bytes: float  # that this rank sends, or receives if that is more

    @property
    def seconds(self) -> float:
        hosts = len({rank // GPUS_A_HOST for rank in self.ranks}) if self.ranks else 2
        # A ring leaves a host through the cards of all its members there.
        cards = len(self.ranks) // hosts if self.ranks and self.name not in ("send", "all_to_all") else 1
        return COLLECTIVE_SECONDS + self.bytes / (
            WITHIN_A_HOST if hosts == 1 else min(WITHIN_A_HOST, cards * BETWEEN_HOSTS)
        )


@dataclass(frozen=True)
class Request:
    """`subject` is a stream, except that the host may also wait for an event, or with 0 for the whole device."""

    kind: Literal["launch", "kernel", "collective", "record", "wait", "host"]
    subject: int
    what: Kernel | Collective | int | None = None  # For `record` and `wait` it is the event.


@dataclass(frozen=True)
class Estimate:
    seconds: float
    exposed_bytes: float  # of collectives, for the share of their time in which no kernel runs


def estimate(step: Sequence[Request], kernel_seconds: Callable[[Kernel], float]) -> Estimate:
    """Of a step that follows one like it, so that the host has the lead that it would have in a long run."""
    host, ends = 0.0, []
    done: dict[int | str, float] = defaultdict(float)  # when each stream, event and shared unit is
    kernels, collectives = [], []
    for _ in range(2):
        collectives.clear()
        for request in step:
            kind, subject, what = request.kind, request.subject, request.what
            unit = _shared_unit(what) or subject
            start = max(host, done[subject], done[unit])
            if kind == "launch":
                host += HOST_SECONDS
            elif kind == "kernel":
                done[subject] = done[unit] = start + kernel_seconds(what)
                kernels.append((start, done[subject]))
            elif kind == "collective":
                host += HOST_SECONDS
                done[subject] = done[unit] = start + what.seconds
                collectives.append((start, done[subject], what.bytes))
            elif kind == "record":
                done[what] = start
            elif kind == "wait":
                done[subject] = max(done[subject], done[what])
            else:
                host = start if subject else max(host, *done.values())
        ends.append(max(host, *done.values()))
    busy = _time_covered(kernels)
    exposed = sum(size * (1 - (busy(end) - busy(start)) / (end - start)) for start, end, size in collectives)
    return Estimate(ends[1] - ends[0], exposed)


def _shared_unit(what: object) -> str | None:
    """What work takes the whole of, so that the same on another stream must wait its turn."""
    if isinstance(what, Kernel) and "matmul" in what.kind:
        return "matrix units"
    return "links" if isinstance(what, Collective) and what.name == PEER_COPY else None


def _time_covered(spans: list[tuple[float, float]]) -> Callable[[float], float]:
    """A function that says for how long, up to a moment, at least one of the spans has lasted."""
    moments, covered = [0.0], [0.0]
    for start, end in sorted(spans):
        if end > (start := max(start, moments[-1])):
            moments += [start, end]
            covered += [covered[-1], covered[-1] + end - start]
    return lambda moment: float(np.interp(moment, moments, covered))
