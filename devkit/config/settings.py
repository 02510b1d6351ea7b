"""Every setting of a language model's run. Each field is a flag and a key of the --config file."""

import os
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, ClassVar, Literal

from devkit.config.mix import MixSource, parse_mix, refuse_urls
from devkit.config.options import LoopOptions, OptimizerOptions, Options, PrepareOptions
from devkit.config.policy import flag_name, setting
from devkit.core.errors import Refusal

MOST_ROWS = 2**20

_model = partial(setting, group="model")
_data = partial(setting, group="data")
_optimisation = partial(setting, group="optimisation")
_optimizer = partial(setting, group="optimisation", in_compare="optimizer")
_speed = partial(setting, group="speed")
_layout = partial(setting, group="layout")
_run = partial(setting, group="run", names_run=False)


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
class ModelOptions(Options):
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
        "the layers to adapt, such as q_proj or experts (default: all-linear, every linear one in a block)",
        metavar="NAME",
        at_resume="fixed",
    )
    adapter: str | None = _model(
        None, "go on from this peft adapter; given as --model, it names its base model itself", metavar="FOLDER"
    )
    quantize: Literal["nf4"] | None = _model(None, "hold the matrices that LoRA freezes in 4 bits", at_resume="fixed")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("model", "tokenizer"):
            refuse_urls(flag_name(name), getattr(self, name))
        brings_rank = self.adapter or os.path.isfile(os.path.expanduser(f"{self.model}/adapter_config.json"))
        if self.lora_rank is None and not brings_rank and (self.lora_alpha is not None or self.lora_targets):
            raise Refusal("--lora-alpha and --lora-targets describe adapters, but LoRA is off. Add --lora-rank 16.")
        if self.lora_alpha == 0:
            raise Refusal("--lora-alpha is 0, so the adapters would do nothing. Give a number above 0.")


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    data: str | tuple[str, ...] | None = _data(
        None, "one source or several (default: Python's standard library)", metavar="PATH|URL|HUB_ID"
    )
    mix: tuple[MixSource, ...] = _data(
        (), "several sources, each with its share of the tokens", metavar="SOURCE=WEIGHT", parse=parse_mix
    )
    stream: bool = _data(False, "read and tokenise the data during training, a block at a time", at_resume="fixed")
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
        None, "separate data for validation", metavar="PATH|URL|HUB_ID", in_compare="validation"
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
        None,
        "tokens per sequence (default: 256, 64 for tiny, or what conversations need)",
        least=1,
        most=2**27,
        at_resume="fixed",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("data", "val_data", "chat_template"):
            value = getattr(self, name)
            refuse_urls(
                flag_name(name),
                *(value if isinstance(value, tuple | list) else [value]),
                but_buckets=name != "chat_template",
            )
        if self.mix and self.data is not None:
            raise Refusal("--data and --mix both name the data. Give one of them.")
        if self.val_fraction is not None and self.val_fraction >= 1:
            raise Refusal(f"--val-fraction {self.val_fraction} leaves nothing to train on. Give a number below 1.")


@dataclass(frozen=True, kw_only=True)
class Settings(LoopOptions, DataOptions, ModelOptions, PrepareOptions, OptimizerOptions):
    """What the user asked for. None means "choose for me": the run fills it in and prints its choice.

    A recipe adds flags of its own as the fields of a subclass.
    """

    # What the automatic choices start from. A subclass may change them for its job.
    usual_batch_size: ClassVar[int] = 12
    usual_lr_factor: ClassVar[float] = 1.0
    least_warmup_steps: ClassVar[int] = 100  # With fewer the loss spikes, and where a run ends up is left to rounding.

    batch_size: int | None = _optimisation(
        None,
        "sequences per step over all ranks (default: 12, 4 in finetune and 8 in dpo, rounded up to suit them)",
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
    tokens: int | None = _optimisation(
        None,
        "tokens to train on, such as 10B, instead of --steps",
        least=1,
        most=10**18,
        names_run=False,
        parse=_parse_tokens,
    )
    z_loss: float = _optimizer(0.0, "add X times the square of each token's log-partition to its loss", least=0)
    router_bias_rate: float = _optimizer(
        1e-3, "how far a step moves the bias that balances an MoE's experts, if its router has one", least=0
    )
    against: Literal["bf16", "fp32"] | None = _speed(None, "also train without FP8, and compare the two")
    graphs: bool | None = _speed(None, "record a micro-batch and replay it (default: where launches dominate)")
    pp_schedule: Literal["auto", "1f1b", "1f1b-even", "interleaved", "zero-bubble"] = _layout(
        "auto", "the order of a pipeline's passes; auto takes the faster of 1f1b and interleaved"
    )
    loss_parallel: bool = _layout(True, "keep the logits sharded under --tp")
    sequence_parallel: bool | None = _layout(
        None, "shard the norms and residuals by position under --tp (default: where valid)", former_defaults=(False,)
    )
    deferred_init: bool = _layout(False, "make the weights after sharding, so a rank holds only a few blocks whole")
    new_data: bool = _run(False, "let a branch change its data, sequence length and batch size", at_resume="unsaid")
    eval_batches: int = _run(200, "most batches per validation; 0 for all", least=0, in_compare="validation")

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths = [flag_name(name) for name in ("steps", "epochs", "tokens") if getattr(self, name) is not None]
        if len(lengths) > 1:
            raise Refusal(f"{lengths[0]} and {lengths[1]} both set the length of the run. Give one of them.")
        if self.quantize and self.fp8 != "off":
            raise Refusal("--quantize and --fp8 each give the blocks' matrices a format. Give one of them.")
        if self.against is not None and self.fp8 == "off":
            raise Refusal("--against compares FP8 with a baseline, but FP8 is off. Add --fp8 tensorwise.")


@dataclass(frozen=True)
class BatchShape:
    """A run's batches, once every automatic choice is made."""

    seq_len: int
    batch_size: int
    micro_batch_size: int

    @classmethod
    def of(cls, settings: Settings) -> "BatchShape":
        if not (settings.seq_len and settings.batch_size and settings.micro_batch_size):
            raise ValueError("The batch is not filled in. Pass `run.settings`, not the settings that Run was given.")
        return cls(settings.seq_len, settings.batch_size, settings.micro_batch_size)
