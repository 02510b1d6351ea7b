"""Counts one rank's step of large jobs on the null H100, for devkit and for torchtitan, and estimates its time.

    make bench-stacks ARGS="[ROW...] [--only devkit] [--top 10]"

Nothing here runs on a GPU. docs/reference/benchmarks.md has the method.
"""

import multiprocessing
import os
import sys
import tempfile
import traceback
from argparse import ArgumentParser
from collections import Counter
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from roofline import DEVICES, Device

from benchmarks.stacks.contenders import CONTENDERS, Row
from benchmarks.stacks.peer_memory import simulated_peer_memory
from benchmarks.stacks.timeline import estimate
from benchmarks.stacks.tracing import Trace, trace_step

GIB = 2**30
_ENVIRONMENT = {"NULL_GPU_ALONE": "1", "NULL_GPU_NO_NUMBERS": "1", "NULL_GPU_NO_PTXAS": "1"}
# torchtitan's figures are from H100s with 96 GB of slower memory, held to 500 W.
_PUBLISHED_ON = replace(DEVICES["H100"], terabytes_per_s=2.4, gibibytes=95)

_COMPILED, _SELECTIVE = (
    "--compile.enable",
    "--activation-checkpoint.mode selective --activation-checkpoint.selective-ac-option op",
)
_FP8 = "--model.converters quantize.linear.float8 --quantize.linear.float8.filter-fqns output"
_FP8_GATHER = "--quantize.linear.float8.enable-fsdp-float8-all-gather "
_FP8_GATHER += "--quantize.linear.float8.precompute-float8-dynamic-scale-for-fsdp"
_1B = f"--model.flavor race --training.local-batch-size 4 --activation-checkpoint.mode none {_COMPILED}"
_DDP = "--parallelism.data-parallel-replicate-degree 8 --parallelism.data-parallel-shard-degree 1"
_8B, _FSDP = f"--model.flavor 8B {_SELECTIVE} --training.local-batch-size", "--dp-mode fsdp"
_PP = "--parallelism.pipeline-parallel-degree 4 --parallelism.pipeline-parallel-schedule Interleaved1F1B"
_ASYNC_TP = "--parallelism.tensor-parallel-degree 8 --parallelism.enable-async-tensor-parallel"
_EP = f"--model.flavor 30B-A3B {_SELECTIVE} --training.local-batch-size 2 --parallelism.expert-parallel-degree 8"
ROWS = {
    "1b": Row("llama3.2-1b", 1, 16, 2048, "", _1B),
    "1b-fp8": Row("llama3.2-1b", 1, 16, 2048, "--fp8 tensorwise", f"{_1B} {_FP8}"),
    "1b-ddp": Row("llama3.2-1b", 8, 128, 2048, "--dp-mode ddp", f"{_1B} {_DDP}"),
    "1b-ddp-fp8": Row("llama3.2-1b", 8, 128, 2048, "--dp-mode ddp --fp8 tensorwise", f"{_1B} {_DDP} {_FP8}"),
    "8b-fsdp": Row("llama3-8b", 8, 16, 8192, _FSDP, f"{_8B} 2 {_COMPILED}", published=6667),
    "8b-fsdp-fp8": Row(
        "llama3-8b",
        8,
        16,
        8192,
        f"{_FSDP} --fp8 tensorwise",
        f"{_8B} 2 {_COMPILED} {_FP8} {_FP8_GATHER}",
        published=8532,
    ),
    "8b-fsdp-eager": Row("llama3-8b", 8, 16, 8192, f"{_FSDP} --no-compile", f"{_8B} 2", published=5762),
    "8b-tp": Row("llama3-8b", 64, 96, 8192, f"{_FSDP} --tp 8", f"{_8B} 12 {_COMPILED} {_ASYNC_TP}", published=4809),
    "8b-pp": Row("llama3-8b", 32, 64, 8192, f"{_FSDP} --pp 4", f"{_8B} 8 {_COMPILED} {_PP}", pp=4),
    "30b-ep": Row("qwen3-30b-a3b", 32, 64, 4096, f"{_FSDP} --ep 8", f"{_EP} {_COMPILED}"),
}


def _run(contender: str, row: Row, folder: Path, parent: Connection) -> None:
    torch.cuda._is_in_bad_fork = lambda: False  # Unlike a real driver, the null GPU survives a fork.
    with open(folder / "output", "w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if contender == "torchtitan":  # Its published configurations are for that much memory.
        os.environ["NULL_GPU_MEMORY_MIB"] = str(_PUBLISHED_ON.gibibytes * 1024)
    try:
        with simulated_peer_memory(), CONTENDERS[contender](row, folder) as trainer:
            for _ in range(2):  # The first compiles, and in the second DDP lays its buckets out anew.
                trainer.step()
            trace = trace_step(trainer.step)
        parent.send((trace, trainer.choices, trainer.stage_passes))
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # There are no peers to take leave of.


def measure(contender: str, row: Row) -> tuple[Trace, str, int] | None:
    """In a process of its own. If that fails, its output is shown."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="devkit-bench-stacks-") as folder:
        child = multiprocessing.get_context("fork").Process(target=_run, args=(contender, row, Path(folder), sender))
        child.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(1800) else None
        except EOFError:
            print(Path(folder, "output").read_text()[-4000:], file=sys.stderr)
            return None
        finally:
            child.kill()
            child.join()


def _tokens_a_second(row: Row, trace: Trace, stage_passes: int, gpu: Device) -> float:
    # The trace's messages arrive at once, so add the time in which a pipeline fills and drains.
    seconds = estimate(trace.requests, gpu.seconds).seconds * (1 + (row.pp - 1) / stage_passes)
    return row.batch_size * row.seq_len / row.gpus / seconds


def _worst_counts(traces: list[Trace], gpu: Device) -> str:
    """The cells from TFLOP to exposed GB, each from the pipeline's stage that has most."""

    def counts(trace: Trace) -> tuple[float, ...]:
        exposed = estimate(trace.requests, gpu.seconds).exposed_bytes
        launches, waits = trace.count("launch"), trace.count("host")
        return trace.flops / 1e12, launches, waits, trace.host_seconds, trace.peak_bytes / GIB, exposed / 1e9

    return "{:.0f} | {:,} | {} | {:.1f} | {:.1f} | {:.1f}".format(*map(max, zip(*map(counts, traces), strict=True)))


def _largest_costs(trace: Trace, gpu: Device, top: int) -> str:
    seconds, numbers = Counter(), Counter()
    for request in trace.requests:
        if request.kind in ("kernel", "collective"):
            what = request.what
            seconds[what.name] += gpu.seconds(what) if request.kind == "kernel" else what.seconds
            numbers[what.name] += 1
    return "\n".join(
        f"{spent * 1e3:10.1f} ms {numbers[name]:6} x {name[:100]}" for name, spent in seconds.most_common(top)
    )


def main() -> int:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--only", choices=CONTENDERS)
    parser.add_argument("--top", type=int, default=0, help="how many of the costliest kernels and collectives to list")
    parser.add_argument("--flags", default="", help="more flags for devkit, as in --flags=--shard-optimizer")
    own, gpu = parser.parse_args(), DEVICES["H100"]
    if unknown := set(own.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    os.environ.update(_ENVIRONMENT)
    columns = "Row | Trainer | Rows | TFLOP | Launches | Host waits | Host s | Peak GiB | Exposed GB | Est. tokens/s"
    print(f"| {columns} |\n" + "|---" * 10 + "|", flush=True)
    checks, has_failed = [], False
    for name in own.rows or ROWS:
        row = replace(ROWS[name], devkit=f"{ROWS[name].devkit} {own.flags}")
        for contender in [own.only] if own.only else CONTENDERS:
            results = [result for stage in row.each_stage() if (result := measure(contender, stage))]
            if len(results) < row.pp:
                has_failed = True
                print(f"| {name} | {contender} | failed |", flush=True)
                continue
            traces, (_, choices, stage_passes) = [trace for trace, *_ in results], results[0]
            trace = max(traces, key=lambda each: estimate(each.requests, gpu.seconds).seconds)
            speed = _tokens_a_second(row, trace, stage_passes, gpu)
            print(f"| {name} | {contender} | {choices} | {_worst_counts(traces, gpu)} | {speed:,.0f} |", flush=True)
            if own.top:
                print(_largest_costs(trace, gpu, own.top), flush=True)
            if contender == "torchtitan" and row.published:
                speed = _tokens_a_second(row, trace, stage_passes, _PUBLISHED_ON)
                checks.append(
                    f"{name}: with the memory of torchtitan's own H100s the rule gives {speed:,.0f} tokens/s, "
                    f"{speed / row.published - 1:+.0%} against the published {row.published:,}."
                )
    print("", *checks, sep="\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
