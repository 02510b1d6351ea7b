"""Every setting of a training run. Each field is a flag and a key of the --config file."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, ClassVar, Literal

from devkit.config.mix import MixSource, parse_mix
from devkit.config.policy import flag_name, policies, setting
from devkit.core.errors import Refusal

MOST_RANKS = 2**20
MOST_SPAWNED = 1024
MOST_ROWS = 2**20
MOST_STEPS = 10**12
MOST_SECONDS = 10**9
LARGEST_SEED = 2**64 - 1  # torch's own limit

_where = partial(setting, group="where")
_model = partial(setting, group="model")
_data = partial(setting, group="data")
_optimisation = partial(setting, group="optimisation")
_optimizer = partial(setting, group="optimisation", in_compare="optimizer")
_speed = partial(setting, group="speed")
_layout = partial(setting, group="layout")
_ranks = partial(setting, group="layout", least=1, most=MOST_RANKS)
_run = partial(setting, group="run", names_run=False)  # how a run is watched, and not which run it is


def _parse_tokens(value: Any) -> int:
    powers = {"": 0, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}
    match = re.fullmatch(r"(\d+\.?\d*(?:E\+?\d\d?)?) ?([KMBGT]?)", str(value).upper().replace("_", ""))
    if not match:
        raise Refusal(f"--tokens is {value!r}. Give a number, with K, M, B or T for a large one, such as 2.5B.")
    return int(Decimal(match[1]).scaleb(powers[match[2]]))


def first_given(*choices: Any) -> Any:
    """The first that is not None."""
    return next((choice for choice in choices if choice is not None), None)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user asked for. None means "choose for me": the run fills it in and prints its choice.

    A recipe adds flags of its own as the fields of a subclass.
    """

    # What the automatic choices start from. A subclass may change them for its job.
    usual_batch_size: ClassVar[int] = 12
    least_warmup_steps: ClassVar[int] = 100  # With fewer the loss spikes, and where a run ends up is left to rounding.

    backend: str = _where("auto", "auto, cuda, xpu, cpu or an installed plug-in", metavar="NAME")
    collective: str = _where("auto", "auto, nccl, xccl, ccl or gloo", metavar="NAME")
    spawn: int | None = _where(
        None, "start N ranks on this machine", least=1, most=MOST_SPAWNED, names_run=False, at_resume="unsaid"
    )
    share_device: bool = _where(False, "let a host's ranks share its devices, to rehearse a layout", names_run=False)
    threads: int | None = _where(
        None, "threads per rank (default: its share of the cores)", least=1, most=4096, names_run=False
    )
    timeout: float = _where(
        600.0, "how long to wait for a silent rank", least=1, most=MOST_SECONDS, metavar="SECONDS", names_run=False
    )

    model: str = _model("tiny", "the architecture to train", metavar="PRESET|HUB_ID|FOLDER")
    pretrained: bool = _model(False, "start from the model's weights, not from fresh ones", at_resume="fixed")
    model_set: tuple[str, ...] = _model((), "change fields of the model's config", metavar="KEY=VALUE")
    tokenizer: str | None = _model(None, "default: the model's own", metavar="bytes|HUB_ID|FOLDER")
    trust_remote_code: bool = _model(False, "let a model or tokenizer run the code that it ships")
    lora_rank: int | None = _model(
        None, "freeze the model, and train LoRA adapters of this rank", least=1, most=2**16, at_resume="fixed"
    )
    lora_alpha: float | None = _model(
        None, "scale the adapters by X / rank (default: twice the rank)", least=0, at_resume="fixed"
    )
    lora_targets: tuple[str, ...] = _model(
        (),
        "the layers to adapt, such as q_proj (default: every linear one in a block)",
        metavar="NAME",
        at_resume="fixed",
    )

    data: str | tuple[str, ...] | None = _data(
        None, "one source or several (default: Python's standard library)", metavar="PATH|HUB_ID"
    )
    mix: tuple[MixSource, ...] = _data(
        (), "several sources, each with its share of the tokens", metavar="SOURCE=WEIGHT", parse=parse_mix
    )
    data_config: str | None = _data(None, "the configuration of a Hub dataset", metavar="NAME")
    split: str | None = _data(None, "the split to train on, such as 'train[:1%]'", metavar="SPLIT")
    text_column: str | None = _data(None, "the column that holds the text", metavar="NAME")
    encoding: str | None = _data(None, "of text files (default: UTF-8, or as marked)", metavar="NAME")
    special_tokens: bool = _data(False, "read a special token's spelling in the text as that token")
    chat_template: str | None = _data(
        None, "how conversations are rendered (default: by the tokenizer's own)", metavar="FILE|HUB_ID|FOLDER"
    )
    train_on: Literal["answers", "all"] = _data("answers", "the tokens of a conversation that the loss falls on")
    val_data: str | tuple[str, ...] | None = _data(
        None, "separate data for validation", metavar="PATH|HUB_ID", in_compare="validation"
    )
    val_fraction: float | None = _data(
        None, "validate on the last F of the data; 0 for none (default: 0.01)", least=0, in_compare="validation"
    )
    packing: bool = _data(
        True, "join documents into one stream, instead of one padded document a row", at_resume="fixed"
    )
    document_attention: bool = _data(False, "keep packed documents from seeing each other, and restart their positions")
    token_dtype: Literal["uint16", "uint32"] | None = _data(None, "the width of raw .bin tokens")
    seq_len: int | None = _data(
        None, "tokens per sequence (default: 64 for tiny, else 256)", least=1, most=2**27, at_resume="fixed"
    )

    batch_size: int | None = _optimisation(
        None,
        "sequences per step over all ranks (default: 12, or 4 in finetune, rounded up to suit them)",
        least=1,
        most=MOST_ROWS,
        at_resume="fixed",
    )
    micro_batch_size: int | None = _optimisation(
        None,
        "sequences per forward pass on a rank (default: as many as the device's memory suits)",
        least=1,
        most=MOST_ROWS,
    )
    steps: int | None = _optimisation(
        None, "optimizer steps (default: 1000)", least=1, most=MOST_STEPS, names_run=False
    )
    epochs: float | None = _optimisation(
        None, "passes over the data, instead of --steps", least=0, most=10**6, names_run=False
    )
    tokens: int | None = _optimisation(
        None,
        "tokens to train on, such as 10B, instead of --steps",
        least=1,
        most=10**18,
        names_run=False,
        parse=_parse_tokens,
    )
    optimizer: Literal["adamw", "muon"] = _optimizer(
        "adamw", "muon: for the blocks' matrices, with AdamW for the rest", at_resume="fixed"
    )
    lr: float | None = _optimizer(
        None, "peak learning rate (default: 0.25 / width; a tenth of it with --pretrained)", least=0
    )
    min_lr: float | None = _optimisation(None, "final learning rate (default: --lr / 10)", least=0)
    warmup_steps: int | None = _optimizer(
        None, "default: a tenth of the steps, from 100 to 2,000", least=0, most=MOST_STEPS
    )
    schedule: Literal["cosine", "linear", "constant", "wsd"] = _optimizer(
        "cosine", "after the warm-up; wsd holds the rate, and lowers it in a line at the end"
    )
    decay_steps: int | None = _optimisation(
        None, "the last steps, over which wsd lowers the rate (default: a fifth)", least=0, most=MOST_STEPS
    )
    weight_decay: float = _optimizer(0.1, "on matrices only", least=0)
    betas: tuple[float, float] = _optimizer((0.9, 0.95), "of AdamW")
    clip_norm: float = _optimizer(1.0, "largest gradient norm; 0 for no clipping", least=0)
    z_loss: float = _optimizer(0.0, "add X times the square of each token's log-partition to its loss", least=0)
    router_bias_rate: float = _optimizer(
        1e-3, "how far a step moves the bias that balances a mixture's experts, if its router has one", least=0
    )
    seed: int = _optimisation(
        0, "decides the weights, the batches and dropout", least=0, most=LARGEST_SEED, at_resume="fixed"
    )
    deterministic: bool = _optimisation(False, "use only kernels that repeat bit for bit")

    precision: Literal["auto", "fp32", "bf16", "fp16"] = _speed("auto", "the compute format")
    fp8: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp", "off"] = _speed(
        "off", "how FP8 linear layers are scaled"
    )
    against: Literal["bf16", "fp32"] | None = _speed(None, "also train without FP8, and compare the two")
    compile: bool | None = _speed(
        None, "compile with torch.compile (default: on accelerators)", former_defaults=(False,)
    )
    graphs: bool | None = _speed(None, "record a micro-batch and replay it (default: where launches dominate)")
    activation_checkpointing: bool | Literal["selective"] = _speed(
        False, "recompute each block's activations to save memory; selective keeps matrix multiplies and attention"
    )
    profile_steps: str | None = _speed(None, "write a profiler trace of steps A to B", metavar="A:B", names_run=False)
    peak_tflops: float | None = _speed(
        None, "one device's peak, for MFU on an unknown device", least=0, names_run=False
    )

    dp: int | None = _ranks(None, "data-parallel ranks (default: the ranks left over)")
    dp_mode: Literal["ddp", "fsdp", "hsdp"] = _layout("ddp", "replicate the model, shard it, or both")
    dp_shard: int | None = _ranks(None, "data-parallel ranks that share one copy under hsdp")
    tp: int = _ranks(1, "tensor-parallel ranks")
    cp: int = _ranks(1, "context-parallel ranks")
    pp: int = _ranks(1, "pipeline stages")
    ep: int = _ranks(1, "data-parallel ranks that share out a mixture's experts")
    loss_parallel: bool = _layout(True, "keep the logits sharded under --tp")
    sequence_parallel: bool = _layout(False, "shard the norms and residuals by position under --tp")
    deferred_init: bool = _layout(False, "make the weights after sharding, so a rank holds only a few blocks whole")

    out: str | None = _run(
        None,
        "the run's folder (default: named after the command)",
        metavar="FOLDER",
        at_resume="unsaid",
        in_compare="unlisted",
    )
    resume: str = _run(
        "auto", "where to continue from", metavar="auto|never|CHECKPOINT", at_resume="unsaid", in_compare="unlisted"
    )
    new_data: bool = _run(False, "let a branch change its data, sequence length and batch size", at_resume="unsaid")
    save_every: int = _run(500, "steps between checkpoints; 0 for only at the end", least=0)
    keep: int | None = _run(None, "checkpoints to keep; 0 for all (default: 3)", least=0)
    eval_every: int = _run(500, "steps between validations; 0 for only at the end", least=0)
    eval_batches: int = _run(200, "most batches per validation; 0 for all", least=0, in_compare="validation")
    log_every: int = _run(10, "steps between log lines", least=1)
    tracker: tuple[Literal["tensorboard", "wandb", "csv"], ...] = _run((), "also send the metrics here")
    time_limit: str | None = _run(None, "save and stop within this time", metavar="SECONDS|HH:MM:SS")
    requeue: bool = _run(False, "put the Slurm job back in the queue when it stops early")
    on_nonfinite: Literal["stop", "skip"] = _run("stop", "what a NaN or infinite step does")
    on_spike: Literal["ignore", "warn", "skip"] = _run(
        "warn", "what a step does whose gradient norm is far above the recent ones"
    )

    def __post_init__(self) -> None:
        settings_class: type = type(self)
        for name, policy in policies(settings_class).items():
            value = getattr(self, name)
            if value is not None and policy.least is not None and not policy.least <= value < math.inf:
                raise Refusal(f"{flag_name(name)} is {value}. Give a number that is at least {policy.least}.")
            if value is not None and policy.most is not None and value > policy.most:
                raise Refusal(f"{flag_name(name)} is {value}, beyond its limit. Give at most {policy.most:,}.")
        lengths = [flag_name(name) for name in ("steps", "epochs", "tokens") if getattr(self, name) is not None]
        if len(lengths) > 1:
            raise Refusal(f"{lengths[0]} and {lengths[1]} both set the length of the run. Give one of them.")
        if self.mix and self.data is not None:
            raise Refusal("--data and --mix both name the data. Give one of them.")
        if self.decay_steps is not None and self.schedule != "wsd":
            raise Refusal(f"--decay-steps does not apply to --schedule {self.schedule}. Add --schedule wsd.")
        if self.against is not None and self.fp8 == "off":
            raise Refusal("--against compares FP8 with a baseline, but FP8 is off. Add --fp8 tensorwise.")
        if self.lora_rank is None and (self.lora_alpha is not None or self.lora_targets):
            raise Refusal("--lora-alpha and --lora-targets describe adapters, but LoRA is off. Add --lora-rank 16.")
        if self.lora_alpha == 0:
            raise Refusal("--lora-alpha is 0, so the adapters would do nothing. Give a number above 0.")
        if self.epochs == 0:
            raise Refusal("--epochs is 0, so there is nothing to train. Give a number above 0.")
        if self.val_fraction is not None and self.val_fraction >= 1:
            raise Refusal(f"--val-fraction {self.val_fraction} leaves nothing to train on. Give a number below 1.")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise Refusal(f"--betas is {self.betas[0]} {self.betas[1]}. Give two numbers from 0 to below 1.")
        if self.lr is not None and self.min_lr is not None and self.min_lr > self.lr:
            raise Refusal(f"--min-lr {self.min_lr} is above the peak rate {self.lr}. Lower it, or raise --lr.")
