"""devkit's recipes beside a plain DDP loop, the transformers Trainer, Accelerate, Lightning Fabric and TRL.

python benchmarks/peers.py
python benchmarks/peers.py --workload finetune-lora
python benchmarks/peers.py --backend cuda --workload smollm2 --steps 50
"""

import shlex
import sys
from argparse import Namespace
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from statistics import median

from measure import Result, add_machine_flags, machine, matmul_rates, run_devkit, run_peer, spread
from peer_loops import PEERS
from tuning import dpo, finetune
from tuning.finetune_task import FINETUNING
from workloads import WORKLOADS, Task

from devkit.config.flags import Parser
from devkit.core.errors import Failure, Refusal
from devkit.runtime.launch import reported_errors

ALL_WORKLOADS = WORKLOADS | FINETUNING | dpo.DPO
CONTENDERS = ("devkit", *PEERS)
LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 5e-2}

Results = dict[str, list[Result]]


def parse_flags() -> Namespace:
    parser = Parser(description=__doc__.splitlines()[0])
    add_machine_flags(parser)
    parser.add_argument("--workload", nargs="+", choices=ALL_WORKLOADS, default=list(ALL_WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="in pretraining (default: all that apply)")
    parser.add_argument("--rounds", type=int, help="default: 3, and 1 for small-memory")
    parser.add_argument("--steps", type=int, help="timed steps a run (default: few, to suit a slow CPU)")
    parser.add_argument("--devkit-flags", default="", metavar="TEXT", help="such as --devkit-flags='--compile'")
    flags = parser.parse_args()
    needed = [("Fine-tuning", library) for library in ("trl", "peft") if set(flags.workload) - WORKLOADS.keys()]
    if WORKLOADS.keys() & flags.workload:
        needed += [(name, PEERS[name][1]) for name in flags.contenders or PEERS if name in PEERS]
    for name, library in needed:
        if find_spec(library) is None:
            raise Refusal(f"{name} needs {library}. Run `pip install -e '.[bench]'`.")
    return flags


def race(task: Task, contenders: list[str], devkit_flags: list[str]) -> tuple[Results, list[dict[str, float]]]:
    """Each round runs every contender once, and starts with another, so that a drifting machine favours none."""
    results: Results = {name: [] for name in contenders}
    rates = []
    for number in range(task.workload.rounds):
        rates.append(matmul_rates(task))
        first = number * len(contenders) // task.workload.rounds
        for name in contenders[first:] + contenders[:first]:
            if len(results[name]) < number:
                continue
            try:
                result = run_devkit(task, devkit_flags) if name == "devkit" else run_peer(task, name)
            except Failure as error:
                print(f"{name} failed:\n{error}", file=sys.stderr)
                continue
            results[name].append(result)
            print(f"  round {number + 1}, {name}: {result.tokens_per_s:,.0f} tokens/s", file=sys.stderr)
    return {name: runs for name, runs in results.items() if len(runs) == task.workload.rounds}, rates


def loss_gap(runs: list[Result], reference: Result) -> float:
    gaps = [abs(run.losses[step] - loss) for run in runs for step, loss in reference.losses.items()]
    return max(gap if gap >= 0 else float("inf") for gap in gaps)  # max would pass over a NaN


def print_table(results: Results, gaps: dict[str, float]) -> None:
    print("\n| Contender | tokens/s | Peak GiB a rank | Last loss | Largest gap in loss |\n|---|---|---|---|---|")
    for name, runs in results.items():
        speed, memory = spread([r.tokens_per_s for r in runs], ",.0f"), spread([r.peak_gib for r in runs], ".2f")
        print(f"| {name} | {speed} | {memory} | {runs[0].losses[max(runs[0].losses)]:.4f} | {gaps[name]:.0e} |")


def print_ratios(results: Results, rates: list[dict[str, float]], ranks: int) -> None:
    """Each ratio is taken within a round."""
    peers = {name: runs for name, runs in results.items() if name != "devkit"}
    if not (ours := results.get("devkit")):
        return
    print()
    for route in rates[0]:
        limits = [rate[route] for rate in rates]
        shares = [
            run.tokens_per_s * (run.flops_per_token or 0) / limit for run, limit in zip(ours, limits, strict=True)
        ]
        speed = spread([limit / ranks / 1e9 for limit in limits], ",.0f")
        print(f"{route}: {speed} GFLOP/s a rank, of which devkit reaches {spread(shares, '.0%')}")
    if not peers:
        return
    fastest = max(peers, key=lambda name: median(run.tokens_per_s for run in peers[name]))
    leanest = min(peers, key=lambda name: median(run.peak_gib for run in peers[name]))
    comparisons = [("tokens_per_s", "tokens/s against the fastest peer", fastest)]
    if "ddp-default" in peers:
        comparisons.append(("tokens_per_s", "tokens/s against a loop with torch's defaults", "ddp-default"))
    for field, title, name in [*comparisons, ("peak_gib", "peak memory against the leanest peer", leanest)]:
        ratios = [getattr(own, field) / getattr(peer, field) for own, peer in zip(ours, peers[name], strict=True)]
        print(f"devkit's {title}, {name}: {spread(ratios, '.2f')}")


def compare(name: str, task: Task, flags: Namespace) -> bool:
    """Whether every contender ran, and trained the same thing."""
    contenders = flags.contenders or [who for who in CONTENDERS if who != "ddp-default" or name == "small"]
    if task.backend not in ("cpu", "cuda") and "fabric" in contenders:
        contenders = [who for who in contenders if who != "fabric"]
        print(f"Fabric is left out: it has no {task.backend} accelerator.")
    work = task.workload
    print(f"\n## {name}: {work.rows} x {work.seq_len} tokens a rank, {work.rounds} x {work.timed} steps", flush=True)
    task.write_inputs()
    results, rates = race(task, contenders, shlex.split(flags.devkit_flags))
    reference = next(iter(results.values()), [])
    gaps = {who: loss_gap(runs, reference[0]) for who, runs in results.items()}
    print_table(results, gaps)
    print_ratios(results, rates, task.ranks)
    problems = [f"{who} failed" for who in contenders if who not in results]
    problems += [f"{who} trained differently" for who, gap in gaps.items() if gap > LOSS_TOLERANCE[task.precision]]
    print(f"NOT COMPARABLE: {', '.join(problems)}." if problems else "All contenders' losses agree.", flush=True)
    return not problems


def main() -> int:
    flags = parse_flags()
    libraries = filter(find_spec, ("torch", "transformers", "accelerate", "lightning_fabric", "trl", "peft"))
    owners = metadata.packages_distributions()
    print(", ".join(f"{name} {metadata.version(owners[name][0])}" for name in libraries))
    sound = True
    with machine(flags, WORKLOADS["tiny"]) as task:
        for name in flags.workload:
            work = ALL_WORKLOADS[name]
            work = replace(work, rounds=flags.rounds or work.rounds, timed=flags.steps or work.timed)
            if name not in WORKLOADS:
                beside_trl = finetune.compare if name in FINETUNING else dpo.compare
                sound &= beside_trl(name, replace(task, workload=work), shlex.split(flags.devkit_flags))
            else:
                sound &= compare(name, replace(task, workload=work), flags)
    return 0 if sound else 1


if __name__ == "__main__":
    with reported_errors():
        sys.exit(main())
