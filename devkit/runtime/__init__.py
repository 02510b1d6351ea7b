"""The device layer: a rank's Runtime, and sharding, compile and FP8 for any nn.Module."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """Release 0.1 had a module of this name, with `Runtime` in it."""
    if name != "Runtime":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("devkit.runtime.runtime").Runtime
