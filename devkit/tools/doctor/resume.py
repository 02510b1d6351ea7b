"""Checks that a run that is saved, stopped and resumed goes on as if it had never stopped."""

import contextlib
import io
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from devkit.config.settings import Settings
from devkit.lm.build.prepare import prepare_model
from devkit.optim.optimizer import build_optimizer
from devkit.run.run import Run
from devkit.runtime.runtime import Runtime
from devkit.tools.doctor.check import Check, Probe, difference, outcome_of
from devkit.tools.doctor.training import trial_settings

_STEPS, _STOP = 4, 2
_TOLERANCE = 1e-4  # Kernels need not repeat bit for bit. A lost moment of AdamW moves the numbers a hundred times more.
_MODEL = ("hidden_size=32", "intermediate_size=64", "num_hidden_layers=2")


def probes(rt: Runtime) -> dict[str, Probe]:
    return {"save and resume": partial(_check, rt)}


def _check(rt: Runtime) -> Check:
    # Hosts do not share their temporary folders. The one that a job starts in, they usually do.
    parent = None if rt.job.placement.local_size == rt.world_size else Path.cwd()
    folder = Path(rt.broadcast(_make_folder(parent, rt.world_size) if rt.is_main else None) or "")
    if folder == Path():
        return Check("no folder can be made here. Start the doctor in one that all hosts can write to", "skipped")
    data = {"data": str(folder / "tokens.bin"), "token_dtype": "uint16", "val_fraction": 0.0}
    settings = replace(trial_settings(rt), **data, model_set=_MODEL, steps=_STEPS, lr=1e-2)  # type: ignore[arg-type]
    stopped, exact = replace(settings, out=str(folder / "stopped")), Runtime(rt.job, precision="fp32")
    try:
        expected = _train(exact, replace(settings, out=str(folder / "whole")), _STEPS)
        before = _train(exact, replace(stopped, dp_mode="fsdp"), _STOP)
        after = _train(exact, stopped, _STEPS)
        rt.barrier()
    finally:
        if rt.is_main:
            shutil.rmtree(folder, ignore_errors=True)
    problem = difference("losses and gradient norms", torch.tensor(before + after), torch.tensor(expected), _TOLERANCE)
    return outcome_of([problem], f"saved under fsdp at step {_STOP}, resumed under ddp, and exported")


def _make_folder(parent: Path | None, ranks: int) -> str | None:
    try:
        folder = tempfile.mkdtemp(prefix="devkit-doctor-", dir=parent)
    except OSError:
        return None
    (np.arange(1000 * ranks) ** 2 // 7 % 257).astype(np.uint16).tofile(Path(folder, "tokens.bin"))
    return folder


def _train(rt: Runtime, settings: Settings, last_step: int) -> list[list[float]]:
    """Each step's loss and gradient norm."""
    numbers = []
    with contextlib.redirect_stdout(io.StringIO()), Run(rt, settings) as run:
        model = prepare_model(rt, run.spec, run.settings)
        optimizer = build_optimizer(model, run.settings)
        for batch in run.batches(model, optimizer):
            loss, norm = model.forward_backward(batch), rt.step(optimizer, check_finite=False)
            numbers.append([rt.sum(loss).item(), norm.item()])
            run.report(loss=loss, grad_norm=norm, lr=optimizer.param_groups[0]["lr"])
            if batch.step == last_step:
                break
    return numbers
