"""What run.json and each manifest say about any run, and what is said when one is resumed."""

import platform
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from devkit.config.policy import policies
from devkit.core.errors import Refusal, option
from devkit.core.fingerprint import sample_region
from devkit.core.messages import say
from devkit.core.urls import shown
from devkit.loop.checkpoint.entries import StateEntries
from devkit.loop.resume import Start
from devkit.runtime.runtime import Runtime
from devkit.runtime.update import count_copies


def describe_job(rt: Runtime, start: Start) -> dict[str, Any]:
    return {
        "world_size": rt.world_size,
        "backend": {
            "name": rt.backend.name,
            "collective": rt.job.collective,
            "device": rt.backend.device_name(),
            "precision": rt.precision,
            "launcher": rt.job.placement.launcher,
            "threads": rt.job.threads,
        },
        "layout": rt.prepared.get("layout"),
        "versions": {
            "devkit": installed("torch-devkit"),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
        },
        "fp8": rt.prepared.get("fp8"),
        "branched_from": start.branched_from,
    }


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_models(rt: Runtime, entries: StateEntries) -> dict[str, Any]:
    """The models' type, size and fingerprint, before any is restored. All ranks call it together."""
    modules = [model for model in entries.models.values() if isinstance(model, nn.Module)]
    weights = list({id(weight): weight for model in modules for weight in model.parameters()}.values())
    samples = [sample_region(weight).to(rt.device) / count_copies(weight) for weight in weights if weight.numel()]
    if samples:
        dist.all_reduce(totals := torch.stack(samples))
    return {
        "type": type(modules[0]).__name__.removeprefix("FSDP") if modules else None,
        "parameters": sum(weight.numel() for weight in weights),
        "fingerprint": [round(value, 8) for value in totals.cpu().double().sum(0).tolist()] if samples else [],
    }


def describe_start(start: Start, run: Mapping[str, Any], record: type) -> Iterator[str]:
    if start.checkpoint is None:
        if start.status:
            yield "The last attempt in this folder ended before its first checkpoint. Starting from step 1."
        return
    verb = "Branching" if start.is_new_branch else "Resuming"
    yield f"{verb} from {shown(start.checkpoint.path)}, after step {start.step}."
    before, now = _environment(start.checkpoint.manifest), _environment(run)
    changes = [f"{name} was {before[name]} and is now {now[name]}" for name in now if before[name] != now[name]]
    if changes := [*changed_settings(start.settings, run["settings"], record).values(), *changes]:
        yield f"Changed since then: {'; '.join(changes)}."


def check_same_batches(start: Start, now: Mapping[str, object]) -> None:
    """Refuse a loader that is not the checkpoint's, except in a branch."""
    before = start.checkpoint.manifest["data"] if start.checkpoint else now
    keys = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    changes = "; ".join(f"{key} was {before.get(key)} and is now {now.get(key)}" for key in keys)
    if changes and start.checkpoint and not start.is_new_branch:
        raise Refusal(
            f"{start.checkpoint.path} cannot be resumed on other batches: the loader's {changes}. Restore that, or "
            f"branch into another folder with {option('resume', shown(start.checkpoint.path))}."
        )
    if changes:
        say(f"This branch has other batches: the loader's {changes}.")


def _environment(run: Mapping[str, Any]) -> dict[str, Any]:
    """What changes the rounding, besides the flags."""
    backend = {f"the {name}": run["backend"][name] for name in ("device", "precision", "collective")}
    return backend | {"the number of ranks": run["world_size"], "torch": run["versions"]["torch"]}


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any], record: type) -> dict[str, str]:
    """For each setting that both have and that differs, a phrase that says how.

    Both are as run.json holds them. `record` is the class that declares their policies.
    """
    unsaid = [name for name, policy in policies(record).items() if policy.at_resume == "unsaid"]
    return {
        name: f"{option(name).removesuffix('=')} was {_show(before[name])} and is now {_show(value)}"
        for name, value in now.items()
        if name not in unsaid and before.get(name, value) != value
    }


def _show(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None or value == []:
        return "not given"
    if isinstance(value, dict):
        return "=".join(str(item) for item in value.values() if item is not None)
    return " ".join(map(_show, value)) if isinstance(value, list) else str(value)
