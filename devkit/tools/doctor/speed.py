"""Measures each rank's matrix multiply and links. The slowest sets the pace of the whole job."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from devkit.launchers.store import name_ranks
from devkit.runtime.runtime import Runtime
from devkit.tools.doctor.check import Check, Probe
from devkit.tools.doctor.collectives import send_and_receive

SLOW = 0.7  # of the median
_REPEATS = 5
_LONG_ENOUGH = 0.005  # seconds, for the clock and the launch of a kernel not to count
_MESSAGE_BYTES = 2**24


def probes(rt: Runtime) -> dict[str, Probe]:
    if rt.job.placement.shares_device and rt.backend.device_count() is not None:
        return {"speed": lambda: Check("the ranks share a device, so their rates would say nothing", "skipped")}
    found: dict[str, Probe] = {"matmul rate": partial(_matmul_rate, rt)}
    if rt.world_size > 1:
        found |= {"link bandwidth": partial(_link_bandwidth, rt), "all-reduce bandwidth": partial(_bus_bandwidth, rt)}
    return found


def judge_rates(rates: list[float], unit: str) -> Check:
    """The rates' range. A slow rank is only a warning: a busy host looks the same as a bad device."""
    median = statistics.median_high(rates)
    slow = [rank for rank, rate in enumerate(rates) if rate < SLOW * median]
    detail = f"{min(rates):.3g} to {max(rates):.3g} {unit}" if len(rates) > 1 else f"{median:.3g} {unit}"
    if not slow:
        return Check(detail, per_rank=rates)
    advice = "Look for other work on that host, throttling or a bad link"
    return Check(f"{detail}; slow: {name_ranks(slow)}, below {SLOW:.0%} of the median. {advice}", "warning", rates)


def _best_seconds(rt: Runtime, work: Callable[[], object]) -> float:
    def once() -> float:
        rt.backend.synchronize()
        start = time.perf_counter()
        work()
        rt.backend.synchronize()
        return time.perf_counter() - start

    return min(once() for _ in range(_REPEATS))


def _matmul_rate(rt: Runtime) -> Check:
    for size in (256, 512, 1024, 2048, 4096, 8192):
        # Random values: a GPU multiplies zeros with less power, and so at a higher clock.
        matrix = torch.randn(size, size, device=rt.device).to(rt.dtype)
        seconds = rt.gather(_best_seconds(rt, partial(torch.mm, matrix, matrix)))
        if min(seconds) > _LONG_ENOUGH:
            break
    return judge_rates([2 * size**3 / taken / 1e12 for taken in seconds], f"TFLOP/s in {rt.precision}")


def _link_bandwidth(rt: Runtime) -> Check:
    """Each rank's rate on the better link to its two neighbours, so that a bad rank does not mark them too."""
    sent, received = torch.zeros(2, _MESSAGE_BYTES // 4, device=rt.device)
    seconds = []
    for parity in (0, 1):
        rt.barrier()
        peer = rt.rank + (1 if rt.rank % 2 == parity else -1)
        if 0 <= peer < rt.world_size:
            seconds.append(_best_seconds(rt, partial(send_and_receive, rt, sent, peer, received, peer)))
    return judge_rates(rt.gather(_MESSAGE_BYTES / min(seconds) / 1e9), "GB/s each way to a neighbour")


def _bus_bandwidth(rt: Runtime) -> Check:
    tensor = torch.zeros(_MESSAGE_BYTES // 4, device=rt.device)
    seconds = max(rt.gather(_best_seconds(rt, partial(dist.all_reduce, tensor))))
    sent = 2 * _MESSAGE_BYTES * (rt.world_size - 1) / rt.world_size
    return Check(f"{sent / seconds / 1e9:.3g} GB/s through each rank, for {_MESSAGE_BYTES >> 20} MiB")
