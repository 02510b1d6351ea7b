"""Keeps `from devkit.settings import Settings` and its like working, for programs written against release 0.1."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The modules that held a public class or function, or one that those return, and where their content is now.
_MOVED = {
    "devkit.doctor": (),
    "devkit.doctor.conformance": ("devkit.tools.doctor.conformance",),
    "devkit.errors": ("devkit.core.errors",),
    "devkit.flags": ("devkit.config.flags",),
    "devkit.launchers.launch": ("devkit.runtime.launch",),
    "devkit.loader": ("devkit.runtime.loader",),
    "devkit.optimizer": ("devkit.optim.optimizer", "devkit.optim.schedule"),
    "devkit.parallel": (),
    "devkit.parallel.model": ("devkit.lm.model",),
    "devkit.parallel.plans": ("devkit.lm.plans",),
    "devkit.parallel.prepare": ("devkit.lm.prepare",),
    "devkit.recipe": ("devkit.run.recipe",),
    "devkit.settings": ("devkit.config.settings",),
}


class _MovedModules:
    """A finder and loader, as `sys.meta_path` takes them."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=not _MOVED[name]) if name in _MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in _MOVED[module.__name__]:
            names = vars(import_module(home))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})


def answer_old_imports() -> None:
    sys.meta_path.append(_MovedModules())
