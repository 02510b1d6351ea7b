"""Checks that each layout that these ranks allow trains as plain PyTorch does on the CPU."""

import contextlib
import functools
import io
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoConfig

from devkit.config.settings import Settings
from devkit.data.batches import Feed
from devkit.data.sampling.rows import Windows
from devkit.data.sampling.sampler import step_indices
from devkit.lm.build.prepare import prepare_model
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.build import whole_model
from devkit.optim.optimizer import build_optimizer
from devkit.run.batch_shape import choose_shape
from devkit.runtime.runtime import Runtime
from devkit.tools.doctor.check import Check, Probe

_STEPS, _SEQ_LEN, _VOCABULARY, _LR = 3, 48, 257, 1e-3
# Relative, for the loss and the gradient norm. A wrong collective or a lost gradient moves them far more.
_TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 2e-2, "fp8": 1e-1}
_WIDTHS = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 3}
_HEADS = {"num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 16}
_CONFIG = AutoConfig.for_model(
    "llama", **_WIDTHS, **_HEADS, vocab_size=_VOCABULARY, tie_word_embeddings=True, initializer_range=0.05
)
_SPEC = ModelSpec(_CONFIG, None, None, False, _VOCABULARY, None)
# Every token takes all the experts, so that rounding cannot send one elsewhere. Their shares still differ.
_MOE_CONFIG = AutoConfig.for_model(
    "mixtral",
    **_WIDTHS | _HEADS | {"intermediate_size": 32, "num_local_experts": 6, "num_experts_per_tok": 6},
    vocab_size=_VOCABULARY,
    initializer_range=0.05,
)
_ROWS = Windows(np.arange(20_000) ** 2 // 7 % _VOCABULARY, _SEQ_LEN)


def probes(rt: Runtime) -> dict[str, Probe]:
    ranks = rt.world_size
    cases: dict[str, dict[str, Any]] = {"ddp": {}}
    if ranks > 1:
        cases["fsdp"] = {"dp_mode": "fsdp", "deferred_init": True}
    if size := next((size for size in (2, 3) if ranks % size == 0), None):
        cases |= {f"{axis} {size}": {axis: size} for axis in ("tp", "cp", "pp", "ep")}
        if ranks > size:
            cases["hsdp"] = {"dp_mode": "hsdp", "dp_shard": size}
    if ranks % 4 == 0:
        cases |= {f"fsdp x tp 2 x {axis} 2": {"dp_mode": "fsdp", "tp": 2, axis: 2} for axis in ("cp", "pp")}
        cases["fsdp x ep 2"] = {"dp_mode": "fsdp", "ep": 2, "deferred_init": True}
    if rt.precision != "fp32":  # fp32 shows the smallest faults, but a device has other kernels for its own format.
        cases |= {f"{name} in {rt.precision}": case | {"precision": rt.precision} for name, case in cases.items()}
    if rt.backend.fp8_support().level == "native" and find_spec("torchao"):
        cases["fp8"] = {"precision": rt.precision, "dp_mode": "fsdp", "fp8": "tensorwise"}
    settings = {name: replace(trial_settings(rt), **case) for name, case in cases.items()}
    return {f"training, {name}": functools.partial(check_training, rt, each) for name, each in settings.items()}


def trial_settings(rt: Runtime) -> Settings:
    """The settings of a short fp32 run. It is eager: compiling for every layout would take many minutes."""
    schedule: dict[str, Any] = {"steps": _STEPS, "lr": _LR, "min_lr": _LR, "warmup_steps": 0, "weight_decay": 0.0}
    shape: dict[str, Any] = {"seq_len": _SEQ_LEN, "batch_size": 2 * rt.world_size}
    return Settings(precision="fp32", compile=False, graphs=False, **shape, **schedule)


def check_training(rt: Runtime, settings: Settings) -> Check:
    spec = _spec(is_moe := settings.ep > 1)
    settings = choose_shape(settings, spec, rt.world_size, {})
    found, declined = _train(Runtime(rt.job, precision=settings.precision), spec, settings)
    with rt.suspend_watchdog():
        expected = _train_plainly(2 * rt.world_size, is_moe) if rt.is_main else torch.empty(0)
    gaps = (found / rt.broadcast(expected) - 1).abs().nan_to_num(torch.inf)
    tolerance = _TOLERANCES[settings.precision if settings.fp8 == "off" else "fp8"]
    if wrong := (gaps > tolerance).nonzero().tolist():
        step, column = wrong[0]
        what = f"the {('loss', 'gradient norm')[column]} of step {step + 1}"
        return Check(f"{what} is off by {gaps[step, column]:.1e} of the CPU's, beyond {tolerance:.0e}", "failed")
    if declined:  # The numbers are the plain path's, and say nothing of the kernels that it stood in for.
        causes = "; ".join(f"without {path}, because {problem}" for path, problem in declined.items())
        return Check(f"it trains rightly only {causes}", "failed" if rt.backend.is_accelerator else "warning")
    return Check(f"{_STEPS} steps within {gaps.max():.0e} of plain PyTorch on the CPU")


def _spec(is_moe: bool) -> ModelSpec:
    return replace(_SPEC, config=_MOE_CONFIG) if is_moe else _SPEC


def _train(rt: Runtime, spec: ModelSpec, settings: Settings) -> tuple[torch.Tensor, dict[str, str]]:
    """Each step's loss and gradient norm, and the problem of each fast path that failed its check."""
    with contextlib.redirect_stdout(io.StringIO()):
        model = prepare_model(rt, spec, settings)
    if rt.scaler:  # low enough for no step to be skipped
        rt.scaler.load_state_dict({"scale": 2.0**10, "clean_steps": 0})
    optimizer, numbers = build_optimizer(model, settings), []
    for batch in Feed(rt, settings).training(_ROWS, 1):
        loss = rt.sum(model.forward_backward(batch))
        numbers.append([loss.item(), rt.step(optimizer, check_finite=False).item()])
    return torch.tensor(numbers), model.details["speed"]["declined"]


@functools.cache
def _train_plainly(batch_size: int, is_moe: bool) -> torch.Tensor:
    model = whole_model(_spec(is_moe), pretrained=False, seed=0)
    optimizer, numbers = torch.optim.AdamW(model.parameters(), _LR, (0.9, 0.95), weight_decay=0.0), []
    for step in range(1, _STEPS + 1):
        inputs, targets = map(torch.from_numpy, _ROWS.read(step_indices(0, len(_ROWS), batch_size, step)))
        loss = F.cross_entropy(model(input_ids=inputs).logits.flatten(0, 1), targets.flatten())
        loss.backward()
        numbers.append([loss.item(), torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm().item()])
        optimizer.step()
        optimizer.zero_grad()
    return torch.tensor(numbers)
