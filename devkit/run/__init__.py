"""A language-model job: its choices, its record, its recipe and its exported model."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """Release 0.1 had a module of this name, with `Run` in it."""
    if name != "Run":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("devkit.run.run").Run
