"""The peak of torch's CUDA allocator in real runs on the null H100, beside the estimate of `devkit plan`.

    tests/stacks/cuda/run.sh python -m tests.stacks.memory.table [ROW...]

The device computes no large tensor here, so that 80 GiB take no real memory. The weights are left unset, and where
ranks share them the experts get equal shares of the tokens. The check of the fast paths runs and takes its memory, but
always passes.
"""

import contextlib
import os
import shlex
import sys
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
from transformers import AutoConfig

import devkit
from backends.cuda import CudaBackend
from devkit.config.layout import Layout
from devkit.core.messages import collected
from devkit.data.batches import Feed
from devkit.data.sampling.rows import Windows
from devkit.lm.build import fast_paths, prepare
from devkit.lm.verify.compare import PassResult
from devkit.models.config.architecture import change_config
from devkit.models.config.spec import ModelSpec, resolve_config
from devkit.run.batch_shape import choose_shape
from devkit.run.memory.estimate import estimate_memory
from devkit.run.memory.model_profile import ModelProfile
from tests.support import harness

GIB = 2**30
MOST_UNDER, MOST_OVER = 0.03, 0.10
ENVIRONMENT = {"NULL_GPU_NO_NUMBERS": 1, "NULL_GPU_NO_PTXAS": 1}
_COMMON = "--deferred-init --steps 2 --lr 1e-3 --min-lr 1e-3 --warmup-steps 0"
# Changes to transformers' default configs, which make the first two gemma-2-2b and gpt-oss-20b.
_FAMILIES = {
    "gemma2": {},
    "gpt_oss": {"num_local_experts": 32},
    "phi3": {},
    "olmo2": {},
    "mixtral": {},
    "bamba": {"z_loss_coefficient": 1e-4, "attn_layer_indices": [0, 1]},  # That term makes it keep its own head.
}


def _row(model, seq_len, micro_batch_size, flags="", *, layers=None, ranks=1, batch_size=None):
    depth = f"--model-set num_hidden_layers={layers}" if layers else ""
    shape = f"--seq-len {seq_len} --micro-batch-size {micro_batch_size}"
    return ranks, f"--model {model} {depth} {shape} --batch-size {batch_size or 2 * ranks * micro_batch_size} {flags}"


_LORA, _FSDP, _SELECTIVE = "--pretrained --lora-rank 16", "--dp-mode fsdp", "--activation-checkpointing selective"
QLORA = f"{_LORA} --quantize nf4 --activation-checkpointing"
ROWS = {
    "gpt2": _row("gpt2-124m", 1024, 32),
    "smollm2": _row("smollm2-1.7b", 2048, 8, "--no-compile", layers=4),
    "llama": _row("llama3.2-1b", 2048, 8),
    "qwen3-moe": _row("qwen3-30b-a3b", 4096, 8, layers=2),
    "gemma2": _row("gemma2", 8192, 1, layers=8),
    "gpt-oss": _row("gpt_oss", 4096, 4, "--no-compile", layers=2),
    "eager": _row("llama3.2-1b", 2048, 8, "--no-compile", layers=4),
    "fp16": _row("llama-mini", 2048, 16, "--precision fp16 --no-compile", layers=4),
    "fp32": _row("llama-mini", 2048, 16, "--precision fp32 --no-compile", layers=4),
    "lora": _row("llama3-8b", 2048, 4, _LORA, layers=8),
    "lora-targets": _row("llama3-8b", 2048, 4, f"{_LORA} --lora-targets q_proj v_proj --no-compile", layers=4),
    "nf4": _row("llama3-8b", 2048, 1, QLORA, layers=4, batch_size=1),
    "muon": _row("llama3.2-1b", 2048, 8, "--optimizer muon"),
    "muon-moe": _row("qwen3-30b-a3b", 2048, 1, "--optimizer muon --no-compile", layers=2),
    "fp8": _row("llama3.2-1b", 2048, 8, "--fp8 tensorwise --no-activation-checkpointing", layers=8),
    "checkpointing": _row("llama-mini", 2048, 16, "--activation-checkpointing"),
    "selective": _row("llama-mini", 2048, 16, "--activation-checkpointing selective"),
    "ddp": _row("llama3.2-1b", 2048, 8, "--no-compile", layers=4, ranks=2),
    "fsdp": _row("llama3-8b", 4096, 2, f"{_FSDP} --no-activation-checkpointing", layers=4, ranks=2),
    "tp": _row("llama3.2-1b", 2048, 8, "--tp 2", layers=8, ranks=2),
    "cp": _row("llama3.2-1b", 16384, 2, "--cp 2", layers=8, ranks=2),
    "pp": _row("llama3.2-1b", 2048, 8, "--pp 2", layers=8, ranks=2),
    "ep": _row("qwen3-30b-a3b", 4096, 4, "--ep 2", layers=2, ranks=2),
    # With few tokens, the peak is that of FSDP's buffers.
    "fsdp-short": _row("llama3.2-1b", 512, 1, f"{_FSDP} --no-compile", layers=4, ranks=2),
    "fsdp-lora": _row("llama3-8b", 2048, 2, f"{_FSDP} {_LORA} --no-compile", layers=4, ranks=2),
    "fsdp-moe": _row("qwen3-30b-a3b", 2048, 1, f"{_FSDP} --no-compile", layers=3, ranks=2),
    "hsdp": _row("llama3-8b", 512, 1, "--dp-mode hsdp --dp-shard 2 --no-compile", layers=3, ranks=4),
    "phi3": _row("phi3", 4096, 6, layers=6),
    "olmo2": _row("olmo2", 2048, 12, "--activation-checkpointing selective --no-compile", layers=5),
    "mixtral": _row("mixtral", 4096, 4, "--no-compile", layers=2),
    "gpt-oss-compiled": _row("gpt_oss", 4096, 4, layers=2),
    "own-head": _row("bamba", 2048, 4, "--no-compile", layers=2),
    "pp4": _row("llama3-8b", 2048, 1, "--pp 4 --no-compile", layers=16, ranks=4, batch_size=8),
    "graphs": _row("gpt2-124m", 1024, 8, "--graphs --no-compile"),
    "graphs-compiled": _row("llama3.2-1b", 1024, 4, "--graphs", layers=6),
    "nf4-fsdp": _row("llama3.2-1b", 4096, 1, f"{QLORA} {_FSDP}", layers=4, ranks=2),
    "sharded-optimizer": _row("llama3.2-1b", 2048, 2, "--shard-optimizer --no-compile", layers=4, ranks=2),
    "lora-sinks": _row("gpt_oss", 8192, 1, f"{_LORA} --activation-checkpointing", layers=2),
    "fp8-selective": _row("llama3.2-1b", 2048, 8, "--fp8 tensorwise", layers=8),
    "fp8-rowwise": _row("llama3.2-1b", 2048, 8, f"--fp8 rowwise {_SELECTIVE}", layers=8),
    "fp8-fsdp": _row("llama3-8b", 4096, 4, f"--fp8 tensorwise {_FSDP}", layers=8, ranks=2),
    "fsdp-selective": _row("llama3-8b", 4096, 4, _FSDP, layers=8, ranks=2),
    "fp8-moe": _row("qwen3-30b-a3b", 4096, 8, f"--fp8 tensorwise {_SELECTIVE}", layers=2),
    "tp-moe": _row("qwen3-30b-a3b", 4096, 4, "--tp 2 --no-compile", layers=2, ranks=2),
    "tp-lora": _row("llama3-8b", 2048, 4, f"--tp 2 {_LORA} --no-compile", layers=4, ranks=2),
    "capped": _row("gemma2", 4096, 4, "--no-compile", layers=4),
    "sequence-parallel": _row("llama3-8b", 4096, 4, "--tp 2 --sequence-parallel --no-compile", layers=3, ranks=2),
    "cp-fsdp": _row(
        "smollm2-1.7b", 8192, 4, f"--cp 2 {_FSDP} --activation-checkpointing --no-compile", layers=6, ranks=2
    ),
}


@dataclass(frozen=True)
class Peaks:
    """Bytes, on the rank with the most."""

    start_up: int
    training: int
    reserved: int
    planned: float
    micro_batch_size: int

    @property
    def measured(self):
        return max(self.start_up, self.training)

    @property
    def error(self):
        return self.planned / self.measured - 1


def _with_outcome(owner, name, outcome):
    check = getattr(owner, name)

    def run(*args, **options):
        check(*args, **options)
        return outcome

    return mock.patch.object(owner, name, run)


def _route_evenly(counts, dim, experts, ones, scatter_add=torch.Tensor.scatter_add):
    if counts.dim() == 1 and counts.dtype == torch.long and not torch.compiler.is_compiling():
        return counts + len(experts) // len(counts)
    return scatter_add(counts, dim, experts, ones)


@contextlib.contextmanager
def _without_numbers(settings):
    shares_experts = settings.ep * settings.tp > 1
    with (
        mock.patch.object(prepare, "fill_weights", return_value={}),
        mock.patch.object(prepare, "check_plan_parity"),
        _with_outcome(PassResult, "is_finite", True),
        _with_outcome(fast_paths, "disagreement", None),
        mock.patch.object(torch.Tensor, "scatter_add", _route_evenly) if shares_experts else contextlib.nullcontext(),
    ):
        yield


def _spec(settings):
    if settings.model in _FAMILIES:
        config = change_config(AutoConfig.for_model(settings.model, **_FAMILIES[settings.model]), settings)
    else:
        config = resolve_config(devkit.Settings(model=settings.model, model_set=settings.model_set))
    config.dtype = torch.bfloat16 if settings.pretrained else None
    return ModelSpec(config, None, None, False, config.vocab_size, None)


def _take_peak(rt):
    peak = max(rt.gather(rt.backend.peak_memory()))
    rt.backend.reset_peak_memory()
    return peak


def _train(rt, flags):
    """Two steps and a validation. The optimizer has its moments from the second step on."""
    settings = devkit.parse_settings(shlex.split(f"{_COMMON} {flags}"))
    rt, spec = devkit.Runtime(rt.job, precision=settings.precision), _spec(settings)
    is_chosen = settings.micro_batch_size is None
    settings = choose_shape(settings, spec, rt.world_size, {}, rt=rt, trains_all=True)
    if is_chosen:  # Micro-batches after the second add only time.
        settings = replace(settings, batch_size=min(settings.batch_size, 2 * rt.world_size * settings.micro_batch_size))
    rows = Windows(np.arange(settings.batch_size * settings.seq_len + 1) % 1000, settings.seq_len)
    with _without_numbers(settings), collected():
        model = devkit.prepare_model(rt, spec, settings)
        assert not model.details["speed"]["declined"], model.details["speed"]
        optimizer, start_up, feed = devkit.build_optimizer(model, settings), _take_peak(rt), Feed(rt, settings, 0)
        for batch in feed.training(rows, 1):
            model.forward_backward(batch)
            rt.step(optimizer, clip_norm=1.0, check_finite=False)
        model.validation_loss(feed.validation(rows))
    reserved = max(rt.gather(torch.cuda.max_memory_reserved()))
    # As the command does, with a backend that has no device.
    profile = ModelProfile(spec, settings, CudaBackend(), rt.dtype, settings.seq_len)
    planned = estimate_memory(profile, settings, Layout.of(settings, rt.world_size)).peak
    return Peaks(start_up, _take_peak(rt), reserved, planned, settings.micro_batch_size)


def measure(ranks, flags, **environment):
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(ranks)))
    options = {"backend": "cuda", "env": ENVIRONMENT | environment, "timeout": 1800, "launch_timeout": 1800}
    with mock.patch.dict(os.environ, NULL_GPU_FORK="1"):  # The fork server reads it as it starts.
        return harness.run_ranks(_train, ranks, flags, **options)[0]


def main(names):
    print("| Row | Ranks | Flags | Start-up | Training | Reserved | Plan | Error |\n" + "|---" * 8 + "|")
    errors = []
    for name in names or ROWS:
        ranks, flags = ROWS[name]
        peaks = measure(ranks, flags)
        sizes = " | ".join(
            f"{size / GIB:.2f}" for size in (peaks.start_up, peaks.training, peaks.reserved, peaks.planned)
        )
        print(f"| {name} | {ranks} | {' '.join(flags.split())} | {sizes} | {peaks.error:+.1%} |", flush=True)
        errors.append(peaks.error)
    return 0 if all(-MOST_UNDER <= error <= MOST_OVER for error in errors) else 1


if __name__ == "__main__":
    from tests.stacks.memory import table  # The ranks must find its functions by their module's name.

    sys.exit(table.main(sys.argv[1:]))
