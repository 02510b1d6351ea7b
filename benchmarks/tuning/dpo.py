"""`devkit dpo` beside TRL's DPOTrainer, over one epoch of the same pairs. peers.py runs it."""

import json
import math
import runpy
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from statistics import NormalDist, median
from typing import Any

import numpy as np
from measure import RECIPE, on_ranks, spread, take_device
from tuning.finetune_task import ANSWER_SHARE, LENGTH_SPREAD, Finetuning
from workloads import BETAS, SEED, WORKLOADS, Task, trainer_arguments

import devkit
from devkit.core.errors import Failure
from devkit.loop.report.metrics import read_metrics
from devkit.models.weights.adapters import import_peft

TYPICAL_LENGTH = 100  # of a prompt with one answer, in tokens
PAIRS_A_STEP = 2  # on a rank. `timed` is the steps that TRL takes. devkit takes as many as its packed rows make.
_SMOLLM2: dict[str, Any] = {"config": WORKLOADS["smollm2"].config, "rows": 1, "seq_len": 0, "warm_up": 0, "timed": 4}
DPO = {"dpo-lora": Finetuning(**_SMOLLM2, lora_rank=16), "dpo-full": Finetuning(**_SMOLLM2)}
# The pairs in one of TRL's passes. A single one has the least padding, which is what a CPU gains from.
TRL_SETTINGS = {"trl-one-pair": 1, "trl-batched": PAIRS_A_STEP}
CONTENDERS = ("devkit", *TRL_SETTINGS)


@dataclass(frozen=True)
class Result:
    pairs_per_s: float  # from the start of the reference's pass to the end of the last step
    peak_gib: float  # of the rank with the most
    first_loss: float
    trained: int  # parameters


def pairs(task: Task) -> list[dict[str, str]]:
    """Of made-up words. The lengths are evenly spaced quantiles of a log-normal law, so that a few show its tail."""
    draw, count = np.random.default_rng(SEED), task.workload.timed * PAIRS_A_STEP * task.ranks
    lengths = TYPICAL_LENGTH * np.exp([NormalDist(0, LENGTH_SPREAD).inv_cdf((at + 0.5) / count) for at in range(count)])

    def texts(share: float) -> list[str]:
        words = (draw.zipf(1.2, round(share * length)) for length in draw.permutation(lengths))
        return ["".join(f" w{1 + word % (task.workload.config['vocab_size'] - 1)}" for word in each) for each in words]

    columns = {"prompt": texts(1 - ANSWER_SHARE), "chosen": texts(ANSWER_SHARE), "rejected": texts(ANSWER_SHARE)}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def write_inputs(task: Task) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    task.write_inputs()
    words = ["<end>", *(f"w{number}" for number in range(1, task.workload.config["vocab_size"]))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<end>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    tokenizer.save_pretrained(task.folder / "weights")
    (task.folder / "pairs.jsonl").write_text("".join(json.dumps(each) + "\n" for each in pairs(task)))


def _import_both() -> None:
    """So that the contenders start with the same memory."""
    import_peft()
    import_module("trl.trainer.dpo_trainer")


def _run_recipe(task: Task, flags: list[str]) -> float:
    """Returns when the reference's pass began."""
    _import_both()
    preferences, began = devkit.Run.preferences, []

    def timed(*args: Any) -> Any:
        began.append(time.time())
        return preferences(*args)

    devkit.Run.preferences = timed
    sys.argv = [str(RECIPE.with_name("dpo.py")), *flags]
    runpy.run_path(sys.argv[0], run_name="__main__")
    return began[0]


def run_devkit(task: Task, extra: Sequence[str]) -> Result:
    work: Any = task.workload
    shutil.rmtree(out := task.folder / "run", ignore_errors=True)
    flags = task.shared_flags(out) | {"--data": task.folder / "pairs.jsonl", "--log-every": 1}
    del flags["--steps"], flags["--seq-len"]  # One epoch, in rows that hold the longest pair, as by default.
    if work.lora_rank:
        flags |= {"--lora-rank": work.lora_rank}
    words = ["--betas", *BETAS, *(part for flag in flags.items() for part in flag), *extra]
    began = min(on_ranks(task, _run_recipe, list(map(str, words))))
    lines, model = read_metrics(out), json.loads((out / "run.json").read_bytes())["model"]
    trained = model["lora"]["trained_parameters"] if "lora" in model else model["parameters"]
    assert sum(line["pairs"] for line in lines) >= len(pairs(task))  # Any that fill the last step up do not count.
    return Result(
        len(pairs(task)) / (lines[-1]["time"] - began), lines[-1]["peak_memory_gib"], lines[0]["loss"], trained
    )


def _run_trl(task: Task, pairs_a_pass: int) -> tuple[float, int, float, int]:
    _import_both()
    from datasets import load_from_disk
    from peft import LoraConfig
    from transformers import AutoTokenizer, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    backend, work, times = take_device(task), task.workload, {}
    arguments = DPOConfig(
        precompute_ref_log_probs=True,  # The same passes as with a reference model, in less memory.
        per_device_train_batch_size=pairs_a_pass,
        gradient_accumulation_steps=PAIRS_A_STEP // pairs_a_pass,
        num_train_epochs=1,
        pad_to_multiple_of=None if backend.device_type == "cpu" else "auto",
        logging_first_step=True,
        **trainer_arguments(task, is_cpu=backend.device_type == "cpu"),
    )

    class Timed(DPOTrainer):
        def _precompute_ref_logps(self, *args: Any) -> Any:
            began = time.time()
            scored = super()._precompute_ref_logps(*args)
            times["reference"] = time.time() - began
            return scored

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **options: Any) -> None:
            times.setdefault("first", time.time())

        def on_step_end(self, *args: Any, **options: Any) -> None:
            backend.synchronize()
            times["last"] = time.time()

    rank = getattr(work, "lora_rank", None)
    trainer = Timed(
        task.load_model(),
        args=arguments,
        train_dataset=load_from_disk(task.folder / "dataset"),
        processing_class=AutoTokenizer.from_pretrained(task.folder / "weights"),
        peft_config=LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None,
        callbacks=[Clock()],
    )
    trainer.train()
    assert trainer.accelerator.num_processes == task.ranks  # Alone, each rank would look fast.
    trainer.accelerator.wait_for_everyone()
    trained = sum(each.numel() for each in trainer.model.parameters() if each.requires_grad)
    seconds = times["reference"] + times["last"] - times["first"]
    return seconds, backend.peak_memory(), trainer.state.log_history[0]["loss"], trained


def run_trl(task: Task, pairs_a_pass: int) -> Result:
    from datasets import Dataset, disable_progress_bars

    # TRL's ranks share the reference's scores through the dataset's folder, where a later round would find them.
    disable_progress_bars()
    shutil.rmtree(task.folder / "dataset", ignore_errors=True)
    Dataset.from_list(pairs(task)).save_to_disk(task.folder / "dataset")
    seconds, peaks, losses, trained = zip(*on_ranks(task, _run_trl, pairs_a_pass), strict=True)
    return Result(len(pairs(task)) / max(seconds), max(peaks) / 2**30, losses[0], trained[0])


def race(task: Task, flags: Sequence[str]) -> dict[str, list[Result]]:
    """Each round starts with another contender, so that a drifting machine favours none."""
    results: dict[str, list[Result]] = {name: [] for name in CONTENDERS}
    for number in range(task.workload.rounds):
        first = number % len(CONTENDERS)
        for name in CONTENDERS[first:] + CONTENDERS[:first]:
            results[name].append(run_devkit(task, flags) if name == "devkit" else run_trl(task, TRL_SETTINGS[name]))
            print(f"  round {number + 1}, {name}: {results[name][-1].pairs_per_s:.3f} pairs/s", file=sys.stderr)
    return results


def compare(name: str, task: Task, flags: Sequence[str]) -> bool:
    """Whether every contender ran, and trained the same weights from a first loss of ln 2."""
    print(f"\n## {name}: {task.workload.rounds} x one epoch of {len(pairs(task))} pairs", flush=True)
    write_inputs(task)
    try:
        results = race(task, flags)
    except Failure as error:
        print(f"{error}\nNOT COMPARABLE: a contender failed.")
        return False
    print("\n| Contender | Pairs/s | Peak GiB a rank |\n|---|---|---|")
    for who, runs in results.items():
        print(
            f"| {who} | {spread([r.pairs_per_s for r in runs], '.3f')} | {spread([r.peak_gib for r in runs], '.2f')} |"
        )
    better = max(TRL_SETTINGS, key=lambda who: median(run.pairs_per_s for run in results[who]))
    print()
    for field, title in (("pairs_per_s", "pairs/s"), ("peak_gib", "peak memory")):
        both = zip(results["devkit"], results[better], strict=True)
        ratios = [getattr(own, field) / getattr(peer, field) for own, peer in both]
        print(f"devkit's {title} against TRL's faster setting, {better}: {spread(ratios, '.2f')}")
    unlike = [
        who
        for who, (run, *_) in results.items()
        if run.trained != results["devkit"][0].trained or not abs(run.first_loss - math.log(2)) < 0.05
    ]
    print(f"NOT COMPARABLE: {', '.join(unlike)} trained differently." if unlike else "All trained alike.", flush=True)
    return not unlike
