"""Tries `import torch` in another process first. It loads vendors' extensions, which can raise, crash or hang."""

import os
import signal
import subprocess
import sys
from importlib import metadata

from devkit.core.errors import Failure

START_SECONDS = 120.0  # the least that imports and the first meeting of the ranks are given
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def make_torch_importable(timeout: float) -> list[str]:
    """Returns the errors that it had to work around. Raises Failure if torch cannot be imported at all."""
    timeout = max(START_SECONDS, timeout)
    if "torch" in sys.modules or not (fault := _import_error(timeout)):
        return []
    packages = sorted({(p.dist.name, p.dist.version) for p in metadata.entry_points(group="torch.backends") if p.dist})
    if packages and os.environ.get(_AUTOLOAD) != "0":
        os.environ[_AUTOLOAD] = "0"
        if not (own_fault := _import_error(timeout)):
            named = " or ".join(f"{name} {version}" for name, version in packages)
            return [
                f"`import torch` loads {named}, and then {fault}. Install the release that was made for this torch, or "
                f"uninstall it. The rest of this report was made without it, under {_AUTOLOAD}=0."
            ]
        fault = own_fault
    raise Failure(f"`import torch` {fault}. Reinstall torch, as https://pytorch.org/get-started/ describes.")


def describe_status(status: int) -> str:
    return str(signal.strsignal(-status)) if status < 0 else f"status {status}"


def _import_error(timeout: float) -> str | None:
    command = [sys.executable, "-P", "-c", "import torch; print('imported')"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return f"hangs: no answer within {timeout:g} s"
    if done.returncode == 0 and b"imported" in done.stdout:
        return None
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    # Of chained exceptions the first is the cause.
    said = [line for line in lines if line.partition(": ")[0].endswith(("Error", "Exception"))][:1] or lines[-1:]
    return f"ends with {describe_status(done.returncode)}" + "".join(f" ({line})" for line in said)
