"""Checks that compiling, graphs and FP8 work here, and train as plain PyTorch does on the CPU."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.runtime.runtime import Runtime
from devkit.tools.doctor.check import Check, Probe
from devkit.tools.doctor.training import check_training, trial_settings


def probes(rt: Runtime) -> dict[str, Probe]:
    plain = replace(trial_settings(rt), precision=rt.precision)
    found: dict[str, Probe] = {"compile": partial(_check, rt, replace(plain, compile=True))}
    if rt.backend.is_accelerator and rt.world_size > 1:
        sharded = replace(plain, compile=True, dp_mode="fsdp", tp=2 if rt.world_size % 4 == 0 else 1)
        found["compile, fsdp x tp 2" if sharded.tp > 1 else "compile, fsdp"] = partial(_check, rt, sharded)
    return found | {"graphs": partial(_check_graphs, rt, plain), "fp8": partial(_check_fp8, rt, plain)}


def _check(rt: Runtime, settings: Settings) -> Check:
    torch.compiler.reset()  # Each case would count towards the compiler's limit on a function's graphs.
    try:
        return check_training(rt, settings)
    except Refusal as refusal:  # A run makes this check too, and refuses a path that was asked for and fails it.
        # Where the path is not the default, as on a CPU without a C++ compiler, no ordinary run is in danger.
        return Check(str(refusal), "failed" if rt.backend.compiles_by_default else "warning")


def _check_graphs(rt: Runtime, plain: Settings) -> Check:
    if obstacle := rt.backend.graph_obstacle():
        return Check(obstacle, "skipped")
    return _check(rt, replace(plain, graphs=True, compile=rt.backend.compiles_by_default))


def _check_fp8(rt: Runtime, plain: Settings) -> Check:
    support = rt.backend.fp8_support()
    if support.level == "unavailable":
        return Check(support.reason, "skipped")
    if not find_spec("torchao"):
        return Check("torchao is not installed", "skipped")
    outcome = _check(rt, replace(plain, fp8="tensorwise", compile=support.level == "native"))
    return replace(outcome, detail=f"{support.level}: {outcome.detail}")
