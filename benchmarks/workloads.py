"""What the speed benchmarks train: the same weights, batches and optimizer settings for every contender."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from devkit.data.sampling.rows import Windows
from devkit.data.sampling.sampler import step_indices
from devkit.models.config.presets import PRESETS

LR, BETAS, WEIGHT_DECAY, CLIP_NORM, SEED = 3e-4, (0.9, 0.95), 0.1, 1.0, 0


@dataclass(frozen=True)
class Workload:
    config: dict[str, Any]  # of a Llama
    rows: int  # sequences per rank and step
    seq_len: int
    warm_up: int  # steps that are not timed. DDP rebuilds its buckets in the second.
    timed: int
    rounds: int = 3

    @property
    def steps(self) -> int:
        return self.warm_up + self.timed

    @property
    def log_every(self) -> int:
        return min(self.warm_up, 10)


def _llama(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": 49152}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "tie_word_embeddings": True}


_SMALL = _llama(256, 768, 4, 4, 2)
WORKLOADS = {
    "small": Workload(_SMALL, rows=4, seq_len=256, warm_up=2, timed=3),
    "smollm2": Workload(_llama(576, 1536, 30, 9, 3), rows=2, seq_len=256, warm_up=2, timed=1),
    "tiny": Workload(PRESETS["tiny"].fields, rows=6, seq_len=64, warm_up=10, timed=60),
    # Memory peaks in the second step, once the optimizer has its state. A busy machine does not change it.
    "small-memory": Workload(_SMALL, rows=8, seq_len=512, warm_up=1, timed=1, rounds=1),
}


@dataclass(frozen=True)
class Task:
    """A workload on this machine."""

    workload: Workload
    folder: Path  # holds the first weights and the tokens
    backend: str
    ranks: int
    threads: int
    precision: str

    @property
    def batch_size(self) -> int:
        return self.workload.rows * self.ranks

    def write_inputs(self) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM, logging

        logging.disable_progress_bar()
        torch.manual_seed(SEED)
        config = LlamaConfig(**self.workload.config, use_cache=False)
        LlamaForCausalLM(config).save_pretrained(self.folder / "weights")
        # Zipf's law, as in text. There is something to learn, so a contender that trains differently shows.
        tokens = np.random.default_rng(SEED).zipf(1.2, 2**20) % config.vocab_size
        tokens.astype(np.uint16).tofile(self.folder / "tokens.bin")

    def load_model(self) -> Any:
        from transformers import LlamaForCausalLM

        return LlamaForCausalLM.from_pretrained(self.folder / "weights", dtype=torch.float32).train()

    def global_batches(self) -> list[dict[str, torch.Tensor]]:
        """The rows that devkit trains on, as arguments of the model. They are read before the clock starts."""
        windows = Windows(np.fromfile(self.folder / "tokens.bin", np.uint16), self.workload.seq_len)
        batches = []
        for step in range(1, self.workload.steps + 1):
            rows = step_indices(SEED, len(windows), self.batch_size, step)
            inputs, targets = map(torch.from_numpy, windows.read(rows))
            batches.append({"input_ids": inputs, "labels": targets, "shift_labels": targets})
        return batches

    def devkit_flags(self, out: Path) -> list[str]:
        flags = self.shared_flags(out) | {"--data": self.folder / "tokens.bin", "--token-dtype": "uint16"}
        return ["--pretrained", "--betas", *map(str, BETAS), *(str(part) for flag in flags.items() for part in flag)]

    def shared_flags(self, out: Path) -> dict[str, object]:
        """Those of pretraining and fine-tuning alike."""
        work = self.workload
        return {
            "--backend": self.backend,
            "--threads": self.threads,
            "--precision": self.precision,
            "--model": self.folder / "weights",
            "--val-fraction": 0,
            "--seq-len": work.seq_len,
            "--batch-size": self.batch_size,
            "--steps": work.steps,
            "--lr": LR,
            "--schedule": "constant",
            "--warmup-steps": 0,
            "--weight-decay": WEIGHT_DECAY,
            "--clip-norm": CLIP_NORM,
            "--seed": SEED,
            "--log-every": work.log_every,
            "--save-every": 0,
            "--out": out,
        }


def trainer_arguments(task: Task, *, is_cpu: bool) -> dict[str, Any]:
    """What transformers' Trainer and TRL's need to train as devkit does."""
    return {
        "output_dir": str(task.folder / "trainer"),
        "use_cpu": is_cpu,
        "bf16": task.precision == "bf16",
        "fp16": task.precision == "fp16",
        "optim": "adamw_torch_fused",
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "adam_beta1": BETAS[0],
        "adam_beta2": BETAS[1],
        "weight_decay": WEIGHT_DECAY,
        "max_grad_norm": CLIP_NORM,
        "seed": SEED,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        # Their defaults for these would only slow them down.
        "gradient_checkpointing": False,
        "ddp_find_unused_parameters": False,
        "logging_nan_inf_filter": False,
    }
