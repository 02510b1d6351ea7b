"""Proves devkit on this machine's GPU: the doctor, the hardware tests, and a race against its peers, in one report.

It needs no network, and ends by its own deadline. What there was no time for is reported as that.
"""

import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path

import psutil
from race import WARM_UP, Standing, end_tree, race, table
from race_contenders import CONTENDERS, Entry, Workload

from backends.base import Backend, Placement
from backends.registry import select_backend
from devkit.config.flags import Parser
from devkit.core import durable
from devkit.core.errors import Refusal
from devkit.core.quiet import silence_libraries
from devkit.runtime.launch import reported_errors

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = (Workload("llama3.2-1b", 16, 2048, timed=6), Workload("gpt2-124m", 64, 1024, timed=16))
_TOY_LLAMA = ("hidden_size=32", "intermediate_size=96", "num_attention_heads=2", "num_key_value_heads=1")
_TOY_LR = 1e-2  # At the usual rate, their loss falls by less than it varies between batches.
TOYS = (
    Workload("llama3.2-1b", 4, 16, 8, (*_TOY_LLAMA, "head_dim=16", "num_hidden_layers=1", "vocab_size=64"), _TOY_LR),
    Workload("gpt2-124m", 4, 16, 8, ("n_embd=32", "n_head=2", "n_layer=1", "vocab_size=64"), _TOY_LR),
)
PARTS = ("doctor", "tests", "race")
_CHECKS_SHARE = 0.35  # of the time, at most, when there is a race too
_TURN_SHARE = 0.25  # of the time, at most, so that a contender that hangs does not take the others'
_ENDING_SECONDS = 15.0
_INCOMPLETE = 3  # an exit status
_PACKAGES = ("torch", "transformers", "torchao", "torchtitan", "liger-kernel")


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = Parser("benchmarks/gpu.py", description=__doc__)
    parser.add_argument("--backend", default="auto", help="as in the recipes (default: auto)")
    parser.add_argument("--minutes", type=float, default=8.0, help="the deadline (default: 8)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument("--rounds", type=int, default=3, help="of the race, as far as the time allows (default: 3)")
    parser.add_argument("--toy", action="store_true", help="minute models and two ranks, to try the benchmark itself")
    parser.add_argument("--no-compile", action="store_true", help="no contender compiles; for the same purpose")
    parser.add_argument("--report", type=Path, default=Path("runs/bench-gpu.md"), help="default: runs/bench-gpu.md")
    return parser.parse_args(argv)


def _check_commands(backend: Backend, flags: Namespace) -> Iterator[tuple[str, list[str]]]:
    parts, patience = flags.parts, max(120, round(flags.minutes * 60 * _TURN_SHARE))
    if "doctor" in parts:
        devices = backend.device_count() or 1
        shares = devices < 4 and backend.sharing_obstacle(backend.choose_collective("auto")) is None
        ranks = ["--share-device", "--spawn", "2" if flags.toy else "4"] if shares else ["--spawn", str(devices)]
        # Not its speed checks: the tests run beside it.
        checks = ["--checks", "device", "collectives", "training", "resume", "tuned"]
        yield "Doctor", ["devkit", "doctor", "--backend", backend.name, "--timeout", str(patience), *ranks, *checks]
    if "tests" in parts:
        chosen = ["-k", "not doctor"] if "doctor" in parts else []
        yield "Hardware tests", ["pytest", "tests/backends/test_hardware.py", "-v", "-rs", "--tb=short", *chosen]


def run_checks(commands: dict[str, list[str]], deadline: float) -> dict[str, tuple[str, str]]:
    """The outcome and the output of each `python -m COMMAND`. They run side by side, since they need little memory."""
    started, results = {}, {}
    with ExitStack() as stack:
        for name, command in commands.items():
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = subprocess.Popen([sys.executable, "-u", "-m", *command], cwd=ROOT, stdout=log, stderr=log)
            stack.callback(_end, process)
            started[name] = process, log
        for name, (process, log) in started.items():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            status = process.poll()
            _end(process)
            log.seek(0)
            output = log.read().strip()
            if status or "FAILED" in output:
                results[name] = "failed", output
            else:
                results[name] = "out of time, with no failure so far" if status is None else "nothing failed", output
    return results


def _end(process: subprocess.Popen) -> None:
    if process.poll() is None:
        end_tree(process.pid)
        process.wait()


def _entries(flags: Namespace, backend: Backend) -> list[Entry]:
    """bf16 first, in case the time runs out."""
    tokens = 32 if flags.toy else 16384 if (backend.total_memory() or 0) > 70 * 2**30 else 4096
    common = {"backend": backend.name, "compile": not flags.no_compile}
    return [
        Entry(contender, work, fp8, micro_rows=tokens // work.seq_len, **common)
        for fp8 in (False, True)
        for work in (TOYS if flags.toy else WORKLOADS)
        for contender in CONTENDERS
    ]


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _race_section(standings: dict[Entry, Standing]) -> Iterator[str]:
    yield from ("## Race", "", *table(standings), "")
    for work, rows in {entry.workload: entry.micro_rows for entry in standings}.items():
        yield (
            f"- {' '.join([work.preset, *work.model_set])}: {work.timed} timed steps of {work.rows} x {work.seq_len} "
            f"tokens, after {WARM_UP} more. The peers take {rows} rows at a time, and devkit chooses."
        )
    for entry, standing in standings.items():
        if standing.log:
            title = f"### {entry.contender}, {entry.workload.preset}, {'FP8' if entry.fp8 else 'bf16'}"
            yield from ("", title, "", "```", standing.log, "```")


def main(argv: Sequence[str] | None = None) -> int:
    began = time.monotonic() - (time.time() - psutil.Process().create_time())  # The imports count too.
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled")
    silence_libraries()
    with reported_errors():
        flags = _parse(argv)
        backend = select_backend(flags.backend)
        if backend.device_type == "cpu" and not flags.toy:
            raise Refusal("There is no GPU to measure. `devkit doctor` says why; --toy tries the benchmark on the CPU.")
        flags.report.parent.mkdir(parents=True, exist_ok=True)
    backend.activate(Placement())
    seconds = flags.minutes * 60 - _ENDING_SECONDS
    commands = dict(_check_commands(backend, flags))
    print(
        f"Running {', '.join(flags.parts)} on {backend.device_name()}, for at most {flags.minutes:g} minutes.",
        flush=True,
    )
    checks = run_checks(commands, began + seconds * (_CHECKS_SHARE if "race" in flags.parts else 1))
    entries = _entries(flags, backend) if "race" in flags.parts else []
    standings = race(entries, backend, flags.rounds, began + seconds, flags.minutes * 60 * _TURN_SHARE)

    lines = [f"# devkit on {backend.device_name()}", ""]
    lines += [f"{time.strftime('%Y-%m-%d')}, {backend.name}, {', '.join(map(_version, _PACKAGES))}.", ""]
    if flags.toy or flags.no_compile:
        lines += ["A trial of the benchmark itself (--toy or --no-compile). Its speeds mean nothing.", ""]
    lines += [f"- {name}: {outcome}." for name, (outcome, _) in checks.items()]
    lines += [f"- It took {time.monotonic() - began:.0f} s.", ""]
    if standings:
        lines += [*_race_section(standings), ""]
    print("\n".join(lines))
    for name, (_, output) in checks.items():
        lines += [f"## {name}", "", "```", output, "```", ""]
    durable.write_text(flags.report, "\n".join(lines))
    print(f"The whole report is in {flags.report}.")
    ours = [standing for entry, standing in standings.items() if entry.contender == "devkit"]
    outcomes = [*(outcome for outcome, _ in checks.values()), *(standing.problem or "" for standing in ours)]
    measured_nothing = ours and not any(standing.laps for standing in ours)
    if measured_nothing or any(outcome.startswith("failed") for outcome in outcomes):
        return 1
    if any(outcome.startswith("out of time") for outcome in outcomes):  # A hang near the deadline looks the same.
        print("Not all of devkit's checks and entries were reached. Give more --minutes.")
        return _INCOMPLETE
    return 0


if __name__ == "__main__":
    sys.exit(main())
