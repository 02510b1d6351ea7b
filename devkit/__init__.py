"""Train language models with one script on NVIDIA, Intel and CPU. `__all__` is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from backends.base import Backend, Diagnosis, Placement, Support
    from devkit.doctor.conformance import check_conformance
    from devkit.errors import Failure, Refusal
    from devkit.flags import parse_settings
    from devkit.launchers.launch import launch
    from devkit.optimizer import build_optimizer, set_learning_rate
    from devkit.parallel.plans import Plan, register_plan
    from devkit.parallel.prepare import prepare_model
    from devkit.recipe import launch_recipe
    from devkit.run import Run
    from devkit.runtime import Runtime
    from devkit.settings import Settings

__all__ = [
    "Backend",
    "Diagnosis",
    "Failure",
    "Placement",
    "Plan",
    "Refusal",
    "Run",
    "Runtime",
    "Settings",
    "Support",
    "build_optimizer",
    "check_conformance",
    "launch",
    "launch_recipe",
    "parse_settings",
    "prepare_model",
    "register_plan",
    "set_learning_rate",
]

# Imported on first use: --help needs no torch, and a loop of your own needs no transformers.
_HOMES = {
    "backends.base": ("Backend", "Diagnosis", "Placement", "Support"),
    "devkit.doctor.conformance": ("check_conformance",),
    "devkit.errors": ("Failure", "Refusal"),
    "devkit.flags": ("parse_settings",),
    "devkit.launchers.launch": ("launch",),
    "devkit.optimizer": ("build_optimizer", "set_learning_rate"),
    "devkit.parallel.plans": ("Plan", "register_plan"),
    "devkit.parallel.prepare": ("prepare_model",),
    "devkit.recipe": ("launch_recipe",),
    "devkit.run": ("Run",),
    "devkit.runtime": ("Runtime",),
    "devkit.settings": ("Settings",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'devkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
