"""Checks that step time and memory grow no faster than the work, at ten times the batch and ten times the steps."""

import sys
from dataclasses import replace
from statistics import median

from measure import Result, add_machine_flags, machine, run_devkit, spread
from workloads import WORKLOADS

from devkit.config.flags import Parser
from devkit.runtime.launch import reported_errors

FACTOR = 10
# Beyond these, growth is more than a shared machine's noise.
TIME_MARGIN, MEMORY_MARGIN = 1.25, 1.05


def main() -> int:
    parser = Parser(description=__doc__)
    add_machine_flags(parser)
    parser.add_argument("--workload", choices=WORKLOADS, default="tiny")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    base = WORKLOADS[flags.workload]
    # Each with the growth in the work of one step.
    cases = {
        "as given": (base, 1),
        f"{FACTOR} x batch": (replace(base, rows=base.rows * FACTOR, timed=max(base.timed // 3, 1)), FACTOR),
        f"{FACTOR} x steps": (replace(base, timed=base.steps * FACTOR - base.warm_up), 1),
    }
    results: dict[str, list[Result]] = {name: [] for name in cases}
    with machine(flags, base) as task:
        task.write_inputs()
        for _ in range(flags.rounds):
            for name, (workload, _) in cases.items():
                results[name].append(run_devkit(replace(task, workload=workload)))

    print("\n| Case | ms a step | Peak GiB a rank | Growth of work | of time | of memory |\n" + "|---" * 6 + "|")
    within = True
    for name, runs in results.items():
        pairs, work = list(zip(runs, results["as given"], strict=True)), cases[name][1]
        times = [run.step_seconds / first.step_seconds for run, first in pairs]
        peaks = [run.peak_gib / first.peak_gib for run, first in pairs]
        figures = f"{median(r.step_seconds for r in runs) * 1e3:.1f} | {median(r.peak_gib for r in runs):.2f}"
        print(f"| {name} | {figures} | {work} | {spread(times, '.2f')} | {spread(peaks, '.2f')} |")
        within &= median(times) <= work * TIME_MARGIN and median(peaks) <= work * MEMORY_MARGIN
    print("\nBoth keep pace with the work." if within else "\nTime or memory GREW FASTER than the work.")
    return 0 if within else 1


if __name__ == "__main__":
    with reported_errors():
        sys.exit(main())
