"""--against: the same steps with FP8 and without it, to find out whether FP8 pays on this hardware."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from devkit.config.policy import policies
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.loop.bucket.fetch import fetched
from devkit.loop.checkpoint.folder import read_run
from devkit.loop.report.metrics import Line, read_metrics, series, typical_speed
from devkit.run.naming import folder_of_job
from devkit.runtime.runtime import Runtime

_ALIKE = [name for name, policy in policies(Settings).items() if policy.group == "optimisation"]
_ALIKE += ["seq_len", "eval_batches", "compile", "graphs", "activation_checkpointing"]


def train_both_ways(rt: Runtime, train: Callable[[Runtime, Settings], None], settings: Settings) -> None:
    """Each way is a run of its own, which can stop and resume. The baseline's folder lies inside the FP8 run's."""
    assert settings.against is not None
    baseline_rt = Runtime(rt.job, precision=settings.against, seed=settings.seed)  # Its refusal must come first.
    folder = folder_of_job(settings, rt.job)
    if not _finishes(rt, train, replace(settings, out=str(folder))):
        return
    # What the FP8 run really used: it may have chosen some of these, or been started earlier with other flags.
    used = rt.broadcast(read_run(fetched(folder))["settings"] if rt.is_main else dict[str, Any]())
    if used["fp8"] == "off":
        raise Refusal(
            f"The run in {folder} was trained without FP8, so there is nothing to compare. Give another --out."
        )
    alike: dict[str, Any] = {
        name: tuple(used[name]) if name == "betas" else used[name] for name in _ALIKE if name in used
    }
    baseline_folder = folder / f"against-{settings.against}"
    baseline = replace(settings, **alike, fp8="off", against=None, precision=settings.against, out=str(baseline_folder))
    settings = replace(settings, fp8=used["fp8"])
    say(f"\nThe same steps in {settings.against}:")
    if _finishes(baseline_rt, train, baseline) and rt.is_main:
        say(_compare(rt, settings, [read_metrics(fetched(each)) for each in (folder, baseline_folder)]))


def _finishes(rt: Runtime, train: Callable[[Runtime, Settings], None], settings: Settings) -> bool:
    assert settings.out is not None
    torch.compiler.reset()
    gc.collect()
    rt.backend.reset_peak_memory()
    train(rt, settings)
    return rt.broadcast(rt.is_main and read_run(fetched(settings.out))["status"] == "finished")


def _compare(rt: Runtime, settings: Settings, runs: list[list[Line]]) -> str:
    """A table of the FP8 run's metrics and the baseline's, which come in that order."""
    loss_name = "val_loss" if "val_loss" in runs[0][-1] else "loss"
    losses = [float(lines[-1][loss_name] or "nan") for lines in runs]
    speeds = [typical_speed(lines) for lines in runs]
    peaks = [max(series(lines, "peak_memory_gib")[1]) for lines in runs]
    rows = [f"\n{'':<24}{loss_name:>10}{'tokens/s':>12}{'peak GiB':>10}"]
    for name, loss, speed, peak in zip((f"fp8 {settings.fp8}", settings.against), losses, speeds, peaks, strict=True):
        rows.append(f"{name:<24}{loss:>10.4f}{speed:>12,.0f}{peak:>10.2f}")
    rows.append(
        f"FP8 against {settings.against}: loss gap {losses[0] - losses[1]:+.4f} ({losses[0] / losses[1] - 1:+.2%}), "
        f"speed ratio {speeds[0] / speeds[1]:.2f}x, peak memory {peaks[0] / peaks[1]:.2f}x."
    )
    if rt.backend.fp8_support().level == "emulated":
        rows.append("FP8 is emulated here: the loss gap carries over to hardware with FP8, and the speed does not.")
    return "\n".join(rows)
