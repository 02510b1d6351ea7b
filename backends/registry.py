"""Finds a backend by name, among the built-in ones and those that other packages register."""

from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points

from backends.base import Backend
from backends.refusal import Refusal, did_you_mean, option

ENTRY_POINT_GROUP = "devkit.backends"
_ACCELERATORS = {"cuda": "backends.cuda:CudaBackend", "xpu": "backends.xpu:XpuBackend"}
_FALLBACK = {"cpu": "backends.cpu:CpuBackend"}


def _targets() -> dict[str, str]:
    built_in = _ACCELERATORS | _FALLBACK
    plug_ins = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    return _ACCELERATORS | {name: plug_ins[name] for name in sorted(plug_ins) if name not in built_in} | _FALLBACK


def backend_names() -> list[str]:
    """Every backend's name, in the order that `auto` tries them."""
    return list(_targets())


def load_backend(name: str) -> Backend:
    """The backend of this name, whether or not it can run here."""
    targets = _targets()
    if name not in targets:
        raise Refusal(
            f"There is no backend {name!r}. {did_you_mean(name, targets)} The choices are auto, {', '.join(targets)}."
        )
    try:
        backend = EntryPoint(name, targets[name], ENTRY_POINT_GROUP).load()()
    except Exception as error:
        raise Refusal(
            f"The {name} backend ({targets[name]}) failed to load: {error!r}. Reinstall the package that provides it."
        ) from error
    if not isinstance(backend, Backend):
        raise Refusal(f"The {name} backend ({targets[name]}) is not a subclass of devkit.Backend. Tell its author.")
    return backend


def select_backend(name: str = "auto") -> Backend:
    """A backend that can run here: the one named, or for `auto` the first accelerator and else the CPU."""
    if name == "auto":
        for each in backend_names():
            with suppress(Refusal):
                if (backend := select_backend(each)).device_type != "cpu":
                    return backend
        name = "cpu"
    backend = load_backend(name)
    if reason := backend.unavailable_reason():
        raise Refusal(f"{option('backend', name)} cannot run here. {reason}")
    return backend


def passed_over() -> list[str]:
    """Why `auto` fell to the CPU, for each accelerator that the machine has or whose backend is broken."""
    notes = []
    for name in backend_names():
        try:
            backend = load_backend(name)
        except Refusal as refusal:
            notes.append(str(refusal))
            continue
        if backend.has_hardware() and (reason := backend.unavailable_reason()):
            notes.append(f"This machine has a GPU that the {name} backend cannot use, so the CPU trains. {reason}")
    return notes
