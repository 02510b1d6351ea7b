"""What can be learnt without starting a rank: versions, backends, devices, the launcher and the environment."""

import os
import platform
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from typing import Any

import psutil
import torch

from backends.base import Placement
from backends.registry import backend_names, load_backend, select_backend
from devkit.core.errors import Refusal

_PACKAGES = ("torch-devkit", "transformers", "datasets", "torchao")
# Only variables with these prefixes, or a backend's, are shown.
_PREFIXES = ("DEVKIT_", "GLOO_", "KMP_", "LD_PRELOAD", "MKL_", "OMP_", "PYTORCH_", "TORCH_")


def survey(placement: Placement, backend: str, collective: str) -> dict[str, Any]:
    """The report's facts about this host. Its `errors` are failures, and its `warnings` may be intended."""
    warnings, errors = list(_suspect_variables(placement)), []
    prefixes, backends, idle = _PREFIXES, {}, []
    for name in backend_names():
        try:
            backends[name] = found = _describe(name)
        except Exception as error:  # One broken plug-in must not hide the rest.
            reason = str(error) if isinstance(error, Refusal) else f"The {name} backend raised {error!r}."
            backends[name] = {"usable": False, "reason": reason, "collective": None, "devices": [], "versions": {}}
            errors.append(reason)
            continue
        prefixes += found.pop("variable_prefixes")
        warnings += found.pop("warnings")
        errors += found.pop("errors")
        if found.pop("has_idle_gpu"):
            idle.append(name)
    chosen = _choose(backend, collective, errors)
    for name in idle:
        problem = f"This machine has a GPU that the {name} backend cannot use. That backend's entry gives the fix."
        if backend == "auto" and chosen == "cpu+gloo":
            errors.append(f"{problem} To check the CPU alone, use --backend cpu.")
        else:
            warnings.append(problem)
    return {
        "system": platform.platform(),
        "versions": _versions(),
        "launcher": asdict(placement),
        "backends": backends,
        "chosen": chosen,
        "environment": {name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)},
        "warnings": warnings,
        "errors": list(dict.fromkeys(errors)),
    }


def _describe(name: str) -> dict[str, Any]:
    backend = load_backend(name)
    reason = backend.unavailable_reason()
    collective = None if reason else backend.choose_collective("auto")
    found = {"usable": not reason, "reason": reason, "collective": collective, **asdict(backend.diagnose())}
    found["has_idle_gpu"] = bool(reason) and backend.has_hardware()
    if not reason and not found["devices"] and backend.device_type == "cpu":
        memory = psutil.virtual_memory().total / 2**30
        found["devices"] = [f"{backend.device_name()}, {psutil.cpu_count(logical=False)} cores, {memory:.0f} GiB"]
    return found


def _choose(backend: str, collective: str, errors: list[str]) -> str | None:
    try:
        chosen = select_backend(backend)
        return f"{chosen.name}+{chosen.choose_collective(collective)}"
    except Exception as error:
        errors.append(str(error))
        return None


def _versions() -> dict[str, str]:
    installed = {name: found.version for name in _PACKAGES for found in list(metadata.distributions(name=name))[:1]}
    return {"python": platform.python_version(), "torch": str(torch.__version__), **installed}


def _suspect_variables(placement: Placement) -> Iterator[str]:
    env = os.environ
    if placement.launcher == "single":
        if stray := [name for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK") if name in env]:
            yield f"{' and '.join(stray)} will be ignored without the rest of torchrun's variables. Unset it."
        if env.get("SLURM_NTASKS", "1") != "1":
            yield f"Slurm gave this job {env['SLURM_NTASKS']} tasks, but this is one process. Start it with srun."
        if env.get("OMP_NUM_THREADS") == "1":
            yield "OMP_NUM_THREADS=1 keeps each rank to one core. Unset it unless you need that."
    if env.get("TORCH_DISTRIBUTED_DEBUG") == "DETAIL":
        yield "TORCH_DISTRIBUTED_DEBUG=DETAIL adds a barrier to every collective. Unset it unless you need that."
    interfaces = psutil.net_if_addrs()
    for name, value in env.items():
        # A list of prefixes, which `=` makes exact and `^` excludes.
        if name.endswith("_SOCKET_IFNAME") and not value.startswith("^"):
            wanted = tuple(value.removeprefix("=").split(","))
            if not any(interface.startswith(wanted) for interface in interfaces):
                yield f"{name}={value} names no network interface of this host. It has {', '.join(interfaces)}."
