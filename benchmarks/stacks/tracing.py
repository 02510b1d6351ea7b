"""Traces a step on the null GPU: its streams and events from its library, and each kernel's cost from torch."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from null_gpu import bindings, execution, operators
from roofline_operators import Kernel, count_operator, size_of

from benchmarks.stacks.peer_memory import peers_holding
from benchmarks.stacks.timeline import PEER_COPY, Collective, Request


@dataclass(frozen=True)
class Trace:
    requests: list[Request]
    host_seconds: float  # of the processor, without the null GPU's own work on each kernel
    peak_bytes: int

    def count(self, kind: str) -> int:
        return sum(request.kind == kind for request in self.requests)

    @property
    def flops(self) -> int:
        return sum(request.what.flops for request in self.requests if request.kind == "kernel")


class _Costs:
    """Notes each kernel's cost in the trace, where the null GPU is about to compute its results."""

    def __init__(self) -> None:
        self.kernels: list[Kernel | Collective] = []
        self.own_seconds, self._is_operator = 0.0, False
        self._compute, self._execute = operators._Kernel._compute, execution.execute

    def operator(self, kernel: Any, given: dict[str, Any], result: Any) -> None:
        began, changed = time.thread_time(), [name for name in kernel.overwritten + kernel.updated if name in given]
        name = kernel.operator.overloadpacket.__name__.removesuffix("_")
        if peers := peers_holding(given.get("src")):
            self._note(Collective(PEER_COPY, peers, size_of(given["src"])))
        else:
            self._note(count_operator(name, given, changed, [given[key] for key in changed] or result))
        self._is_operator = True
        self._compute(kernel, given, result)
        self._is_operator = False
        self.own_seconds += time.thread_time() - began

    def triton(self, name: str, work: Any, reads: Any, writes: Any, updates: Any = ()) -> None:
        if self._is_operator:  # It has been counted.
            return self._execute(name, work, reads, writes, updates)
        began = time.thread_time()
        self._note(Kernel(name, "other", size_of([*reads, *writes, *updates, *updates])))
        self._execute(name, work, reads, writes, updates)
        self.own_seconds += time.thread_time() - began

    def _note(self, kernel: Kernel | Collective) -> None:
        bindings.trace(b"kernel", torch.cuda.current_stream().cuda_stream, b"%d" % len(self.kernels))
        self.kernels.append(kernel)


def trace_step(step: Callable[[], object]) -> Trace:
    costs = _Costs()
    torch.cuda.reset_peak_memory_stats()
    with (
        mock.patch.object(operators._Kernel, "_compute", lambda *args: costs.operator(*args)),
        mock.patch.object(execution, "execute", costs.triton),
    ):
        bindings.start_trace()
        began = time.process_time()
        step()
        seconds = time.process_time() - began - costs.own_seconds
        lines = bindings.stop_trace().decode().splitlines()
    return Trace(list(_requests(lines, costs.kernels)), seconds, torch.cuda.max_memory_allocated())


def _requests(lines: list[str], kernels: list[Kernel | Collective]) -> Iterator[Request]:
    members = {
        group._get_backend(torch.device("cuda"))._comm_ptr(): tuple(dist.get_process_group_ranks(group))
        for group in dist.distributed_c10d._world.pg_names
        if dist.get_backend(group) == "nccl"
    }
    for line in lines:
        kind, subject, *details = line.split()
        if kind == "work" and details[:2] == ["launch", "graph"]:
            raise RuntimeError("A recorded graph hides its kernels from the trace.")
        if kind == "work" and details[0] == "launch":
            yield Request("launch", int(subject))
        elif kind == "kernel":
            what = kernels[int(details[0])]
            yield Request(kind if isinstance(what, Kernel) else "collective", int(subject), what)
        elif kind == "collective" and int(details[2]):
            yield Request(kind, int(subject), Collective(details[0], members.get(int(details[1])), int(details[2])))
        elif kind in ("record", "wait", "host"):
            yield Request(kind, int(subject), *map(int, details))
