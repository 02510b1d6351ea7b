"""Train models with one script on NVIDIA, Intel and CPU. `__all__` is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from devkit.core.imports import collector_paused

if TYPE_CHECKING:
    from backends.base import Backend as Backend
    from backends.base import Diagnosis as Diagnosis
    from backends.base import Placement as Placement
    from backends.base import Support as Support
    from devkit.config.flags import parse_settings as parse_settings
    from devkit.config.policy import setting as setting
    from devkit.config.settings import Settings as Settings
    from devkit.core.errors import Failure as Failure
    from devkit.core.errors import Refusal as Refusal
    from devkit.lm.build.prepare import prepare_model as prepare_model
    from devkit.lm.plans.plan import Plan as Plan
    from devkit.lm.plans.plan import register_plan as register_plan
    from devkit.loop.loop import Loop as Loop
    from devkit.loop.run_folder import RunFolder as RunFolder
    from devkit.optim.optimizer import build_optimizer as build_optimizer
    from devkit.optim.schedule import set_learning_rate as set_learning_rate
    from devkit.run.recipe import launch_recipe as launch_recipe
    from devkit.run.run import Run as Run
    from devkit.runtime.launch import launch as launch
    from devkit.runtime.runtime import Runtime as Runtime
    from devkit.tools.doctor.conformance import check_conformance as check_conformance

# Imported on first use: --help needs no torch, and a loop of your own needs no transformers.
_HOMES = {
    "backends.base": ("Backend", "Diagnosis", "Placement", "Support"),
    "devkit.tools.doctor.conformance": ("check_conformance",),
    "devkit.core.errors": ("Failure", "Refusal"),
    "devkit.config.flags": ("parse_settings",),
    "devkit.runtime.launch": ("launch",),
    "devkit.loop.loop": ("Loop",),
    "devkit.loop.run_folder": ("RunFolder",),
    "devkit.optim.optimizer": ("build_optimizer",),
    "devkit.optim.schedule": ("set_learning_rate",),
    "devkit.lm.plans.plan": ("Plan", "register_plan"),
    "devkit.lm.build.prepare": ("prepare_model",),
    "devkit.run.recipe": ("launch_recipe",),
    "devkit.run.run": ("Run",),
    "devkit.runtime.runtime": ("Runtime",),
    "devkit.config.policy": ("setting",),
    "devkit.config.settings": ("Settings",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            with collector_paused():
                return getattr(import_module(module), name)
    raise AttributeError(f"module 'devkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
