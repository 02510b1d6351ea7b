"""The `ccl` collective: two packages that Intel ended at torch 2.8, when torch gained xccl."""

from importlib import import_module, metadata

import torch
import torch.distributed as dist

from backends.refusal import Refusal

LAST_TORCH = "2.8"
# Distribution and module, in the order that they must be imported.
PACKAGES = {
    "intel-extension-for-pytorch": "intel_extension_for_pytorch",
    "oneccl-bind-pt": "oneccl_bindings_for_pytorch",
}


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def installed_versions() -> dict[str, str]:
    """The packages' versions, from their metadata: imported beside another torch, they crash the interpreter."""
    return {name: found.version for name in PACKAGES for found in list(metadata.distributions(name=name))[:1]}


def mismatches() -> list[str]:
    series = _series(torch.__version__)
    fix = f"Install its version {LAST_TORCH}" if series == LAST_TORCH else f"It ended at torch {LAST_TORCH}"
    return [
        f"{name} {version} was built for torch {_series(version)} and crashes on import beside torch "
        f"{torch.__version__}. {fix}; without --collective ccl you can `pip uninstall {name}`."
        for name, version in installed_versions().items()
        if _series(version) != series
    ]


def unavailable_reason() -> str | None:
    if mismatched := mismatches():
        return " ".join(mismatched)
    if _series(torch.__version__) != LAST_TORCH:
        return f"Intel ended ccl at torch {LAST_TORCH}, and this is torch {torch.__version__}."
    if missing := [name for name in PACKAGES if name not in installed_versions()]:
        return (
            f"ccl needs {' and '.join(missing)} {LAST_TORCH}. Install the XPU builds from Intel's index, "
            "as https://github.com/intel/torch-ccl describes."
        )
    return None


def register() -> None:
    """Make `ccl` known to torch.distributed."""
    if reason := unavailable_reason():
        raise Refusal(reason)
    for name, module in PACKAGES.items():
        try:
            import_module(module)
        except (ImportError, OSError) as error:
            raise Refusal(f"{name} is installed but does not load: {error}. Reinstall its XPU build.") from error


class Sums:
    """A step's sums of gradients. ccl's own future completes when a sum is queued: only `wait` waits for the result."""

    def __init__(self) -> None:
        self._pending: list[tuple[dist.Work, torch.Tensor, torch.futures.Future[torch.Tensor]]] = []

    def start(self, gradients: torch.Tensor, *, last: bool) -> torch.futures.Future[torch.Tensor]:
        summed: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        work = dist.all_reduce(gradients, async_op=True)
        assert work is not None
        self._pending.append((work, gradients, summed))
        if last:  # Waiting blocks the host, so any earlier it would keep the backward pass from overlapping the sums.
            pending, self._pending = self._pending, []
            for work, tensor, future in pending:
                work.wait()
                future.set_result(tensor)
        return summed
