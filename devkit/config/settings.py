"""Every setting of a training run. Each field is a flag and a key of the --config file."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from devkit.core.errors import Refusal


def _setting(group: str, default: Any, text: str, *, least: float | None = None, metavar: str | None = None) -> Any:
    return field(default=default, metadata={"group": group, "help": text, "least": least, "metavar": metavar})


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user asked for. None means "choose for me": the run fills it in and prints its choice."""

    backend: str = _setting("where", "auto", "auto, cuda, xpu, cpu or an installed plug-in", metavar="NAME")
    collective: str = _setting("where", "auto", "auto, nccl, xccl, ccl or gloo", metavar="NAME")
    spawn: int | None = _setting("where", None, "start N ranks on this machine", least=1)
    threads: int | None = _setting("where", None, "threads per rank (default: its share of the cores)", least=1)
    timeout: float = _setting("where", 600.0, "how long to wait for a silent rank", least=1, metavar="SECONDS")

    model: str = _setting("model", "tiny", "the architecture to train", metavar="PRESET|HUB_ID|FOLDER")
    pretrained: bool = _setting("model", False, "start from the model's weights, not from fresh ones")
    model_set: tuple[str, ...] = _setting("model", (), "change fields of the model's config", metavar="KEY=VALUE")
    tokenizer: str | None = _setting("model", None, "default: the model's own", metavar="bytes|HUB_ID|FOLDER")
    trust_remote_code: bool = _setting("model", False, "let a model or tokenizer run the code that it ships")

    data: str | None = _setting("data", None, "default: Python's standard library", metavar="PATH|HUB_ID")
    data_config: str | None = _setting("data", None, "the configuration of a Hub dataset", metavar="NAME")
    split: str | None = _setting("data", None, "the split to train on, such as 'train[:1%]'", metavar="SPLIT")
    text_column: str | None = _setting("data", None, "the column that holds the text", metavar="NAME")
    encoding: str | None = _setting("data", None, "of text files (default: UTF-8, or as marked)", metavar="NAME")
    val_data: str | None = _setting("data", None, "separate data for validation", metavar="PATH|HUB_ID")
    val_fraction: float | None = _setting(
        "data", None, "validate on the last F of the data; 0 for none (default: 0.01)", least=0
    )
    packing: bool = _setting("data", True, "join documents into one stream, instead of one padded document a row")
    token_dtype: Literal["uint16", "uint32"] | None = _setting("data", None, "the width of raw .bin tokens")
    seq_len: int | None = _setting("data", None, "tokens per sequence (default: 64 for tiny, else 256)", least=1)

    batch_size: int | None = _setting(
        "optimisation", None, "sequences per step over all ranks (default: 12, rounded up to suit them)", least=1
    )
    micro_batch_size: int | None = _setting(
        "optimisation", None, "sequences per forward pass on a rank (default: up to 8,192 tokens)", least=1
    )
    steps: int | None = _setting("optimisation", None, "optimizer steps (default: 1000)", least=1)
    epochs: float | None = _setting("optimisation", None, "passes over the data, instead of --steps", least=0)
    lr: float | None = _setting(
        "optimisation", None, "peak learning rate (default: 0.25 / width; a tenth of it with --pretrained)", least=0
    )
    min_lr: float | None = _setting("optimisation", None, "final learning rate (default: --lr / 10)", least=0)
    warmup_steps: int | None = _setting(
        "optimisation", None, "default: a tenth of the steps, from 100 to 2,000", least=0
    )
    schedule: Literal["cosine", "linear", "constant"] = _setting("optimisation", "cosine", "after the warm-up")
    weight_decay: float = _setting("optimisation", 0.1, "on matrices only", least=0)
    betas: tuple[float, float] = _setting("optimisation", (0.9, 0.95), "of AdamW")
    clip_norm: float = _setting("optimisation", 1.0, "largest gradient norm; 0 for no clipping", least=0)
    seed: int = _setting("optimisation", 0, "decides the weights, the batches and dropout", least=0)
    deterministic: bool = _setting("optimisation", False, "use only kernels that repeat bit for bit")

    precision: Literal["auto", "fp32", "bf16", "fp16"] = _setting("speed", "auto", "the compute format")
    fp8: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp", "off"] = _setting(
        "speed", "off", "how FP8 linear layers are scaled"
    )
    against: Literal["bf16", "fp32"] | None = _setting("speed", None, "also train without FP8, and compare the two")
    compile: bool = _setting("speed", False, "compile each block with torch.compile")
    activation_checkpointing: bool = _setting("speed", False, "recompute each block's activations to save memory")
    profile_steps: str | None = _setting("speed", None, "write a profiler trace of steps A to B", metavar="A:B")
    peak_tflops: float | None = _setting("speed", None, "one device's peak, for MFU on an unknown device", least=0)

    dp: int | None = _setting("layout", None, "data-parallel ranks (default: the ranks left over)", least=1)
    dp_mode: Literal["ddp", "fsdp", "hsdp"] = _setting("layout", "ddp", "replicate the model, shard it, or both")
    dp_shard: int | None = _setting("layout", None, "data-parallel ranks that share one copy under hsdp", least=1)
    tp: int = _setting("layout", 1, "tensor-parallel ranks", least=1)
    cp: int = _setting("layout", 1, "context-parallel ranks", least=1)
    pp: int = _setting("layout", 1, "pipeline stages", least=1)
    loss_parallel: bool = _setting("layout", True, "keep the logits sharded under --tp")
    sequence_parallel: bool = _setting("layout", False, "shard the norms and residuals by position under --tp")
    deferred_init: bool = _setting("layout", False, "make the weights after sharding, so no rank holds them all")

    out: str | None = _setting("run", None, "the run's folder (default: named after the command)", metavar="FOLDER")
    resume: str = _setting("run", "auto", "where to continue from", metavar="auto|never|CHECKPOINT")
    save_every: int = _setting("run", 500, "steps between checkpoints; 0 for only at the end", least=0)
    keep: int | None = _setting("run", None, "checkpoints to keep; 0 for all (default: 3)", least=0)
    eval_every: int = _setting("run", 500, "steps between validations; 0 for only at the end", least=0)
    eval_batches: int = _setting("run", 200, "most batches per validation; 0 for all", least=0)
    log_every: int = _setting("run", 10, "steps between log lines", least=1)
    tracker: tuple[Literal["tensorboard", "wandb", "csv"], ...] = _setting("run", (), "also send the metrics here")
    time_limit: str | None = _setting("run", None, "save and stop within this time", metavar="SECONDS|HH:MM:SS")
    requeue: bool = _setting("run", False, "put the Slurm job back in the queue when it stops early")
    on_nonfinite: Literal["stop", "skip"] = _setting("run", "stop", "what a NaN or infinite step does")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, least = getattr(self, setting.name), setting.metadata.get("least")
            if value is not None and least is not None and not (math.isfinite(value) and value >= least):
                raise Refusal(f"{flag_name(setting.name)} is {value}. Give a number that is at least {least}.")
        if self.steps is not None and self.epochs is not None:
            raise Refusal("--steps and --epochs both set the length of the run. Give one of them.")
        if self.against is not None and self.fp8 == "off":
            raise Refusal("--against compares FP8 with a baseline, but FP8 is off. Add --fp8 tensorwise.")
        if self.epochs == 0:
            raise Refusal("--epochs is 0, so there is nothing to train. Give a number above 0.")
        if self.val_fraction is not None and self.val_fraction >= 1:
            raise Refusal(f"--val-fraction {self.val_fraction} leaves nothing to train on. Give a number below 1.")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise Refusal(f"--betas is {self.betas[0]} {self.betas[1]}. Give two numbers from 0 to below 1.")
        if self.lr is not None and self.min_lr is not None and self.min_lr > self.lr:
            raise Refusal(f"--min-lr {self.min_lr} is above the peak rate {self.lr}. Lower it, or raise --lr.")
