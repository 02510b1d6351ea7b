"""The settings that serve any model, in small records. Each layer takes the one that it needs.

Each field is a flag, and an argument of the same name to `launch`, `Runtime.prepare` or `Loop`.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

from devkit.config.policy import policies, setting
from devkit.core.errors import Refusal, option
from devkit.core.urls import checked_place

MOST_RANKS = 2**20
MOST_SPAWNED = 1024
MOST_STEPS = 10**12
MOST_SECONDS = 10**9
LARGEST_SEED = 2**64 - 1  # torch's own limit

_where = partial(setting, group="where")
_optimisation = partial(setting, group="optimisation")
_optimizer = partial(setting, group="optimisation", in_compare="optimizer")
_speed = partial(setting, group="speed")
_layout = partial(setting, group="layout")
_ranks = partial(setting, group="layout", least=1, most=MOST_RANKS)
_run = partial(setting, group="run", names_run=False)  # how a run is watched, and not which run it is


@dataclass(frozen=True, kw_only=True)
class Options:
    """A record of settings, each held to the limits of its policy. None means "choose for me"."""

    def __post_init__(self) -> None:
        settings_class: type = type(self)
        for name, policy in policies(settings_class).items():
            value = getattr(self, name)
            if value is not None and policy.least is not None and not policy.least <= value < math.inf:
                raise Refusal(f"{option(name)} is {value}. Give a number that is at least {policy.least}.")
            if value is not None and policy.most is not None and value > policy.most:
                raise Refusal(f"{option(name)} is {value}, beyond its limit. Give at most {policy.most:,}.")


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(Options):
    backend: str = _where("auto", "auto, cuda, xpu, cpu or an installed plug-in", metavar="NAME")
    collective: str = _where("auto", "auto, nccl, xccl, ccl or gloo", metavar="NAME")
    spawn: int | None = _where(
        None, "start N ranks on this machine", least=1, most=MOST_SPAWNED, names_run=False, at_resume="unsaid"
    )
    restarts: int = _where(
        0, "how often to start a failed or hung job again from its newest checkpoint", least=0, names_run=False
    )
    share_device: bool = _where(False, "let a host's ranks share its devices, to rehearse a layout", names_run=False)
    threads: int | None = _where(
        None, "threads per rank (default: its share of the cores)", least=1, most=4096, names_run=False
    )
    timeout: float = _where(
        600.0, "how long to wait for a silent rank", least=1, most=MOST_SECONDS, metavar="SECONDS", names_run=False
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _speed("auto", "the compute format")
    seed: int = _optimisation(
        0, "decides the weights, the batches and dropout", least=0, most=LARGEST_SEED, at_resume="fixed"
    )
    deterministic: bool = _optimisation(False, "use only kernels that repeat bit for bit")


@dataclass(frozen=True, kw_only=True)
class LayoutOptions(Options):
    dp: int | None = _ranks(None, "data-parallel ranks (default: the ranks left over)")
    dp_mode: Literal["ddp", "fsdp", "hsdp"] = _layout("ddp", "replicate the model, shard it, or both")
    dp_shard: int | None = _ranks(None, "data-parallel ranks that share one copy under hsdp")
    tp: int = _ranks(1, "tensor-parallel ranks")
    cp: int = _ranks(1, "context-parallel ranks")
    pp: int = _ranks(1, "pipeline stages")
    ep: int = _ranks(1, "data-parallel ranks that share out an MoE model's experts")
    shard_optimizer: bool | None = _layout(
        None, "under ddp, share AdamW's state and work among the replicas (default: if a device's memory is short)"
    )


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(LayoutOptions):
    fp8: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp", "off"] = _speed(
        "off", "how FP8 linear layers are scaled"
    )
    compile: bool | None = _speed(
        None, "compile with torch.compile (default: on accelerators)", former_defaults=(False,)
    )
    activation_checkpointing: bool | Literal["selective"] | None = _speed(
        None,
        "recompute each block's activations to save memory; selective keeps matrix multiplies and attention "
        "(default: selective for compiled blocks under FSDP, --pp or --fp8 tensorwise)",
        former_defaults=(False,),
    )


@dataclass(frozen=True, kw_only=True)
class RunLength(Options):
    steps: int | None = _optimisation(
        None, "optimizer steps (default: 1000)", least=1, most=MOST_STEPS, names_run=False
    )
    epochs: float | None = _optimisation(
        None, "passes over the data, instead of --steps", least=0, most=10**6, names_run=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs == 0:
            raise Refusal(f"{option('epochs')} is 0, so there is nothing to train. Give a number above 0.")


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(LayoutOptions, RunLength, LaunchOptions):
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decay_steps is not None and self.schedule != "wsd":
            raise Refusal(f"--decay-steps does not apply to --schedule {self.schedule}. Add --schedule wsd.")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise Refusal(f"--betas is {self.betas[0]} {self.betas[1]}. Give two numbers from 0 to below 1.")
        if self.lr is not None and self.min_lr is not None and self.min_lr > self.lr:
            raise Refusal(f"--min-lr {self.min_lr} is above the peak rate {self.lr}. Lower it, or raise --lr.")


@dataclass(frozen=True, kw_only=True)
class LoopOptions(RunLength):
    out: str | None = _run(
        None,
        "the run's folder, or an s3:// or gs:// URL (default: named after the command)",
        metavar="FOLDER",
        at_resume="unsaid",
        in_compare="unlisted",
    )
    resume: str = _run(
        "auto", "where to continue from", metavar="auto|never|CHECKPOINT", at_resume="unsaid", in_compare="unlisted"
    )
    save_every: int = _run(500, "steps between checkpoints; 0 for only at the end", least=0)
    keep: int | None = _run(None, "checkpoints to keep; 0 for all (default: 3)", least=0)
    save_minutes: float = _run(30.0, "also save when this long has passed since the last; 0 for never", least=0)
    keep_best: str | None = _run(
        None, "also keep the checkpoint whose validation gave the lowest METRIC, such as val_loss", metavar="METRIC"
    )
    eval_every: int = _run(500, "steps between validations; 0 for only at the end", least=0)
    log_every: int = _run(10, "steps between log lines", least=1)
    tracker: tuple[Literal["tensorboard", "wandb", "csv"], ...] = _run((), "also send the metrics here")
    time_limit: str | None = _run(None, "save and stop within this time", metavar="SECONDS|HH:MM:SS")
    requeue: bool = _run(False, "put the Slurm job back in the queue when it stops early")
    on_nonfinite: Literal["stop", "skip"] = _run("stop", "what a NaN or infinite step does")
    on_spike: Literal["ignore", "warn", "skip"] = _run(
        "warn", "what a step does whose gradient norm is far above the recent ones"
    )
    profile_steps: str | None = _speed(None, "write a profiler trace of steps A to B", metavar="A:B", names_run=False)
    peak_tflops: float | None = _speed(
        None, "one device's peak, for MFU on an unknown device", least=0, names_run=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for place in (self.out, self.resume):
            checked_place(place or "")
