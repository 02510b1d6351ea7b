"""Runs one contender once, in fresh processes that torchrun's own agent starts."""

import gc
import logging
import multiprocessing
import os
import runpy
import shutil
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from peer_loops import PEERS, Meter
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from workloads import Task, Workload

from backends.base import Backend, Placement
from backends.registry import select_backend
from devkit.config.flags import Parser
from devkit.core.errors import Failure
from devkit.launchers.cores import allowed_cpus, physical_cores
from devkit.loop.report.metrics import read_metrics
from devkit.runtime.precision import DTYPES

RECIPE = Path(__file__).resolve().parents[1] / "recipes" / "pretrain.py"
# The same for all, so that every contender starts with the same memory.
_PRELOAD = [
    "devkit.models",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
    "accelerate",
    "lightning_fabric",
]


@dataclass(frozen=True)
class Result:
    step_seconds: float
    tokens_per_s: float
    peak_gib: float  # of the rank with the most
    losses: dict[int, float]  # by step
    flops_per_token: float | None = None


def _prepare_processes(threads: int) -> None:
    loopback = next(name for name, entries in psutil.net_if_addrs().items() if "127.0.0.1" in str(entries))
    os.environ.update(OMP_NUM_THREADS=str(threads), GLOO_SOCKET_IFNAME=loopback)
    multiprocessing.set_forkserver_preload(_PRELOAD)
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)


def on_ranks(task: Task, function: Callable[..., Any], *args: Any) -> list[Any]:
    """What `function(task, *args)` returns on each rank."""
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=task.ranks,
        run_id="bench",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        monitor_interval=0.5,
        start_method=select_backend(task.backend).start_method,
    )
    log = task.folder / "log.txt"
    log.write_text("")
    try:
        results = elastic_launch(config, _rank_main)(log, function, task, *args)
    except ChildFailedError as error:
        raise Failure(f"{log.read_text(errors='replace')[-2000:]}{error}") from None
    return [results[rank] for rank in range(task.ranks)]


def _rank_main(log: Path, function: Callable[..., Any], task: Task, *args: Any) -> Any:
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    gc.freeze()  # A collection in a forked process would copy every page of the imports.
    torch.set_num_threads(task.threads)
    return function(task, *args)


def take_device(task: Task) -> Backend:
    """This rank's device, without the tuning of the host that devkit's CPU backend does for its own runs."""
    backend, rank = select_backend(task.backend), int(os.environ["RANK"])
    if backend.device_type != "cpu":
        place = Placement(launcher="torchrun", rank=rank, world_size=task.ranks, local_rank=rank, local_size=task.ranks)
        for name, value in backend.environment(place, backend.choose_collective("auto")).items():
            os.environ.setdefault(name, value)
        backend.activate(place)
    return backend


def _run_recipe(task: Task, flags: list[str]) -> None:
    sys.argv = [str(RECIPE), *flags]
    runpy.run_path(str(RECIPE), run_name="__main__")


def _run_peer(task: Task, name: str) -> tuple[list[dict[str, float]], int]:
    backend = take_device(task)
    meter = Meter(task, backend)
    PEERS[name][0](task, backend, meter)
    if task.ranks > 1:
        # Without a process group each rank would train alone, and look fast.
        assert dist.get_world_size() == task.ranks
        dist.barrier()
    return meter.lines, backend.peak_memory()


def _result(task: Task, lines: list[dict[str, Any]], peak_gib: float, flops_per_token: float | None = None) -> Result:
    """Every contender is timed alike: by the wall clock, from the last step of the warm-up to the last step."""
    work = task.workload
    times = {line["step"]: line["time"] for line in lines}
    seconds = (times[work.steps] - times[work.warm_up]) / work.timed
    losses = {line["step"]: line["loss"] for line in lines}
    return Result(seconds, task.batch_size * work.seq_len / seconds, peak_gib, losses, flops_per_token)


def run_devkit(task: Task, flags: Sequence[str] = ()) -> Result:
    out = task.folder / "run"
    shutil.rmtree(out, ignore_errors=True)
    on_ranks(task, _run_recipe, [*task.devkit_flags(out), *flags])
    lines = read_metrics(out)
    flops_per_token = lines[-1]["tflops_per_device"] * 1e12 * task.ranks / lines[-1]["tokens_per_s"]
    return _result(task, lines, lines[-1]["peak_memory_gib"], flops_per_token)


def run_peer(task: Task, name: str) -> Result:
    lines_by_rank, peaks = zip(*on_ranks(task, _run_peer, name), strict=True)
    lines = [
        same_step[0] | {"loss": statistics.mean(line["loss"] for line in same_step)}
        for same_step in zip(*lines_by_rank, strict=True)
    ]
    return _result(task, lines, max(peaks) / 2**30)


def _multiply(task: Task, tuned: bool) -> float:
    backend = take_device(task)
    multiply = backend.matmul if tuned else torch.mm
    dist.init_process_group("gloo")
    size = min(1024 * task.threads, 4096) if backend.device_type == "cpu" else 8192
    left, right = torch.randn(2, size, size).to(backend.device, DTYPES[task.precision])
    rates = []
    for _ in range(4):
        dist.barrier()
        start, products = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < 0.4:
            for _ in range(4):
                multiply(left, right)
            backend.synchronize()
            products += 4
        rates.append(products * 2 * size**3 / seconds)
    return max(rates)


def matmul_rates(task: Task) -> dict[str, float]:
    """FLOP/s of large matrix products over all ranks, with all of them busy. The two differ on some processors."""
    routes = {"torch.mm": False, "the backend's matmul": True}
    return {name: sum(on_ranks(task, _multiply, tuned)) for name, tuned in routes.items()}


def add_machine_flags(parser: Parser) -> None:
    parser.add_argument("--backend", default="auto", help="as in the recipes (default: auto)")
    parser.add_argument("--ranks", type=int, help="default: one for each device, or 2 on a CPU")
    parser.add_argument("--threads", type=int, help="per rank (default: its share of the cores)")
    parser.add_argument("--precision", choices=["auto", *DTYPES], help="default: fp32 on a CPU, else auto")


def _describe_device(task: Task) -> tuple[str, str]:
    backend = take_device(task)
    return backend.device_name(), backend.choose_precision(task.precision)


@contextmanager
def machine(flags: Namespace, workload: Workload) -> Iterator[Task]:
    """A task in a temporary folder, with every `auto` settled. It prints what the figures are measured on."""
    backend = select_backend(flags.backend)
    ranks = flags.ranks or backend.device_count() or 2
    threads = flags.threads or max(len(physical_cores(allowed_cpus())) // ranks, 1)
    _prepare_processes(threads)
    with tempfile.TemporaryDirectory(prefix="devkit-bench-") as folder:
        asked = flags.precision or ("fp32" if backend.device_type == "cpu" else "auto")
        task = Task(workload, Path(folder), backend.name, ranks, threads, asked)
        device, precision = on_ranks(task, _describe_device)[0]
        print(f"{backend.name} on {device}: {ranks} ranks, {threads} threads each, {precision}", flush=True)
        yield replace(task, precision=precision)


def spread(values: Sequence[float], form: str) -> str:
    """The median, then the least and the most."""
    middle = format(statistics.median(values), form)
    return f"{middle} ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else middle
