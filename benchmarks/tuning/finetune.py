"""`devkit finetune` beside TRL's SFTTrainer, with and without its packing. peers.py runs it."""

import json
import runpy
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from statistics import mean, median
from typing import Any

import torch
from measure import RECIPE, on_ranks, spread, take_device
from tuning.finetune_task import devkit_flags, trl_trainer, write_conversations
from workloads import Task

from devkit.core.errors import Failure
from devkit.data.formats.conversation import IGNORE
from devkit.loop.report.metrics import read_metrics
from devkit.models.weights.adapters import import_peft

CONTENDERS = ("devkit", "trl-packed", "trl-padded")
# The contenders fill their batches differently, so their losses agree only as far as two samples of the data do.
LOSS_TOLERANCE = 0.1


@dataclass(frozen=True)
class Result:
    answers_per_s: float
    answers_per_step: float
    peak_gib: float  # of the rank with the most
    last_loss: float
    trained: int  # parameters


def _import_both() -> None:
    """So that the contenders start with the same memory."""
    import_peft()
    import_module("trl.trainer.sft_trainer")


def _run_recipe(task: Task, flags: list[str]) -> None:
    _import_both()
    sys.argv = [str(RECIPE.with_name("finetune.py")), *flags]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _run_trl(task: Task, packing: bool) -> tuple[list[dict[str, float]], int, int]:
    _import_both()
    from transformers import TrainerCallback

    backend = take_device(task)
    trainer, lines = trl_trainer(task, packing, backend.device_type == "cpu"), []
    training_step, seen = trainer.training_step, {"tokens": 0}

    def counted_step(model: Any, inputs: dict[str, torch.Tensor], *args: Any) -> torch.Tensor:
        seen["tokens"] = seen["tokens"] + (inputs["labels"][:, 1:] != IGNORE).sum()
        seen["loss"] = training_step(model, inputs, *args)
        return seen["loss"]

    class AfterEachStep(TrainerCallback):
        def on_step_end(self, arguments: Any, state: Any, *args: Any, **options: Any) -> None:
            if state.global_step in (task.workload.warm_up, task.workload.steps):
                numbers = {name: float(value) for name, value in seen.items()}  # This waits for the device.
                lines.append(numbers | {"step": state.global_step, "time": time.time()})

    trainer.training_step = counted_step
    trainer.add_callback(AfterEachStep())
    trainer.train()
    assert trainer.accelerator.num_processes == task.ranks  # Alone, each rank would look fast.
    trainer.accelerator.wait_for_everyone()
    return lines, backend.peak_memory(), sum(each.numel() for each in trainer.model.parameters() if each.requires_grad)


def _result(task: Task, lines: Sequence[dict[str, Any]], peak_gib: float, trained: int) -> Result:
    by_step = {line["step"]: line for line in lines}
    first, last = by_step[task.workload.warm_up], by_step[task.workload.steps]
    answers, seconds = last["tokens"] - first["tokens"], last["time"] - first["time"]
    return Result(answers / seconds, answers / task.workload.timed, peak_gib, last["loss"], trained)


def run_devkit(task: Task, flags: Sequence[str]) -> Result:
    out = task.folder / "run"
    shutil.rmtree(out, ignore_errors=True)
    on_ranks(task, _run_recipe, [*devkit_flags(task, out), *flags])
    lines, model = read_metrics(out), json.loads((out / "run.json").read_bytes())["model"]
    trained = model["lora"]["trained_parameters"] if "lora" in model else model["parameters"]
    return _result(task, lines, lines[-1]["peak_memory_gib"], trained)


def run_trl(task: Task, packing: bool) -> Result:
    lines_by_rank, peaks, trained = zip(*on_ranks(task, _run_trl, packing), strict=True)
    lines = [
        same[0] | {"tokens": sum(line["tokens"] for line in same), "loss": mean(line["loss"] for line in same)}
        for same in zip(*lines_by_rank, strict=True)
    ]
    return _result(task, lines, max(peaks) / 2**30, trained[0])


def race(task: Task, flags: Sequence[str]) -> dict[str, list[Result]]:
    """Each round starts with another contender, so that a drifting machine favours none."""
    results: dict[str, list[Result]] = {name: [] for name in CONTENDERS}
    for number in range(task.workload.rounds):
        first = number % len(CONTENDERS)
        for name in CONTENDERS[first:] + CONTENDERS[:first]:
            result = run_devkit(task, flags) if name == "devkit" else run_trl(task, name == "trl-packed")
            results[name].append(result)
            print(f"  round {number + 1}, {name}: {result.answers_per_s:,.1f} answer tokens/s", file=sys.stderr)
    return results


def print_results(results: dict[str, list[Result]]) -> None:
    print(
        "\n| Contender | Answer tokens/s | Answer tokens a step | Peak GiB a rank | Last loss |\n|---|---|---|---|---|"
    )
    for name, runs in results.items():
        speed, memory = spread([r.answers_per_s for r in runs], ",.0f"), spread([r.peak_gib for r in runs], ".2f")
        print(f"| {name} | {speed} | {runs[0].answers_per_step:,.0f} | {memory} | {runs[0].last_loss:.2f} |")
    better = max(CONTENDERS[1:], key=lambda name: median(run.answers_per_s for run in results[name]))
    print()
    for field, title in (("answers_per_s", "answer tokens/s"), ("peak_gib", "peak memory")):
        pairs = zip(results["devkit"], results[better], strict=True)
        ratios = [getattr(own, field) / getattr(peer, field) for own, peer in pairs]
        print(f"devkit's {title} against TRL's faster setting, {better}: {spread(ratios, '.2f')}")


def compare(name: str, task: Task, flags: Sequence[str]) -> bool:
    """Whether every contender ran, and trained the same weights alike."""
    work = task.workload
    print(f"\n## {name}: {work.rows} x {work.seq_len} tokens a rank, {work.rounds} x {work.timed} steps", flush=True)
    task.write_inputs()
    write_conversations(task)
    try:
        results = race(task, flags)
    except Failure as error:
        print(f"{error}\nNOT COMPARABLE: a contender failed.")
        return False
    print_results(results)
    own = results["devkit"][0]
    unlike = [
        who
        for who, (run, *_) in results.items()
        if run.trained != own.trained or not abs(run.last_loss / own.last_loss - 1) <= LOSS_TOLERANCE
    ]
    print(f"NOT COMPARABLE: {', '.join(unlike)} trained differently." if unlike else "All trained alike.", flush=True)
    return not unlike
