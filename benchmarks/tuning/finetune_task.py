"""The fine-tuning workloads: the same weights, conversations and optimizer settings for devkit and TRL."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from workloads import BETAS, SEED, WORKLOADS, Task, Workload, trainer_arguments

from devkit.data.formats.conversation import IGNORE

CONVERSATIONS, ANSWER_SHARE = 2000, 0.6
TYPICAL_LENGTH, LENGTH_SPREAD, SHORTEST = 150, 0.6, 24  # of a log-normal law, in tokens


@dataclass(frozen=True)
class Finetuning(Workload):
    lora_rank: int | None = None


_SMOLLM2: dict[str, Any] = {"config": WORKLOADS["smollm2"].config, "rows": 1, "seq_len": 512, "warm_up": 1, "timed": 3}
FINETUNING = {"finetune-lora": Finetuning(**_SMOLLM2, lora_rank=16), "finetune-full": Finetuning(**_SMOLLM2)}


def conversations(work: Workload) -> list[dict[str, list[int]]]:
    """Of one to three exchanges. They are tokenised already, because only training is timed.

    All have the same share of answers, so that a few steps measure the contender and not its luck with the batches.
    """
    draw, made = np.random.default_rng(SEED), []
    for length in draw.lognormal(np.log(TYPICAL_LENGTH), LENGTH_SPREAD, CONVERSATIONS).clip(SHORTEST, work.seq_len):
        ids = draw.zipf(1.2, int(length)) % work.config["vocab_size"]
        exchanges = np.array_split(ids, draw.integers(1, 4))
        is_answer = np.concatenate([np.arange(len(each)) >= (1 - ANSWER_SHARE) * len(each) for each in exchanges])
        made.append({"input_ids": ids.tolist(), "labels": np.where(is_answer, ids, IGNORE).tolist()})
    return made


def write_conversations(task: Task) -> Path:
    path = task.folder / "conversations.jsonl"
    path.write_text("".join(json.dumps(each) + "\n" for each in conversations(task.workload)))
    return path


def devkit_flags(task: Task, out: Path) -> list[str]:
    work: Any = task.workload
    flags = task.shared_flags(out) | {"--data": task.folder / "conversations.jsonl"}
    if work.lora_rank:
        flags |= {"--lora-rank": work.lora_rank, "--lora-alpha": 2 * work.lora_rank}
    return ["--betas", *map(str, BETAS), *(str(part) for flag in flags.items() for part in flag)]


def trl_trainer(task: Task, packing: bool, is_cpu: bool) -> Any:
    """Without packing, a step takes as many conversations as make the same number of tokens on average."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from devkit.models.config.tokenizer import bytes_tokenizer

    work: Any = task.workload
    data = conversations(work)
    per_step = round(work.rows * work.seq_len / np.mean([len(each["input_ids"]) for each in data]))
    arguments = SFTConfig(
        packing=packing,
        max_length=work.seq_len,
        per_device_train_batch_size=work.rows if packing else per_step,
        max_steps=work.steps,
        pad_to_multiple_of=None if is_cpu else "auto",
        logging_strategy="no",
        **trainer_arguments(task, is_cpu=is_cpu),
    )
    lora = None
    if work.lora_rank:
        lora = LoraConfig(r=work.lora_rank, lora_alpha=2 * work.lora_rank, target_modules="all-linear")
    tokenizer = bytes_tokenizer()  # It only names the token that pads.
    tokenizer.pad_token = tokenizer.eos_token
    dataset = Dataset.from_list(data)
    return SFTTrainer(task.load_model(), arguments, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
