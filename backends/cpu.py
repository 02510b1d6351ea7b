"""cpu+gloo."""

import ctypes
import functools
import os
import platform
import resource
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from backends import host_memory, onednn
from backends.base import Backend, Placement, Precision, Support
from backends.shared_memory import SharedSum

# x86 and Arm. Without them torch converts each number in software, ten times slower than fp32.
_BF16_INSTRUCTIONS = ("amx_bf16", "avx512_bf16", "bf16")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_ROW = 1024  # values that a norm may add in sequence


def _system_field(file: str, *keys: str) -> str:
    with suppress(OSError):
        for line in Path(file).read_text().splitlines():
            key, _, value = line.partition(":")
            if key.strip() in keys:
                return value.strip()
    return ""


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _keep_freed_memory() -> None:
    """Keeps glibc from returning each large tensor to the kernel, whose page faults every step would pay again."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _stop_threads_preempting() -> None:
    """Takes Linux's batch policy, under which a thread that wakes awaits its turn. Later threads inherit it.

    Woken on a busy core, gloo's socket thread displaces the thread whose lock it needs, and spins for a time slice.
    """
    with suppress(OSError, AttributeError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:  # Any other was chosen by the user.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@functools.cache
def _prefers_onednn() -> bool:
    """Whether oneDNN is faster here. The processor decides, not a timing, so that a resumed run rounds as before."""
    is_amd = _system_field("/proc/cpuinfo", "vendor_id") == "AuthenticAMD"
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and onednn.is_available()


def _linear(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    route = onednn.Linear.apply if onednn.accepts(inputs, layer.weight) else torch.nn.functional.linear
    return route(inputs, layer.weight, layer.bias)


def _shortened(values: torch.Tensor) -> torch.Tensor:
    """A few values with the same norm: torch's CPU norm adds in sequence, and loses digits over millions."""
    while (size := values.numel()) > _ROW:
        rest = values.reshape(-1)[size - size % _ROW :] if size % _ROW else None
        rows = values if rest is None else values.reshape(-1)[: -len(rest)]
        norms = torch.linalg.vector_norm(rows.reshape(-1, _ROW), dim=1)
        values = norms if rest is None else torch.cat([norms, torch.linalg.vector_norm(rest).view(1)])
    return values


class CpuBackend(Backend):
    name = "cpu"
    device_type = "cpu"
    collectives = ("gloo",)
    # Ranks forked from one server import torch once between them. macOS libraries do not survive a fork.
    start_method = "forkserver" if sys.platform == "linux" else "spawn"
    chunk_logits = 3 * 2**22
    tile_tokens = 768

    device = torch.device("cpu")

    def device_count(self) -> None:
        return None

    def activate(self, placement: Placement) -> None:
        _keep_freed_memory()
        if placement.world_size > 1:
            _stop_threads_preempting()

    def start_sum(self, gradients: torch.Tensor, *, last: bool) -> torch.futures.Future[torch.Tensor]:
        if self._shared_sum is None:
            return super().start_sum(gradients, last=last)
        is_shared = gradients.dtype == torch.float32
        done = self._shared_sum.add(gradients) if is_shared else super().start_sum(gradients, last=last)
        if last:  # Earlier, a sum would take the cores from the backward pass, or hold the faster rank up.
            self._shared_sum.finish()
        return done

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if self._shared_sum is None:
            super().broadcast(tensor, source)
        else:
            self._shared_sum.broadcast(tensor, source)

    @functools.cached_property
    def _shared_sum(self) -> SharedSum | None:
        return SharedSum.connect() if dist.get_backend() == "gloo" and dist.get_world_size() > 1 else None

    def device_name(self) -> str:
        return _system_field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()

    def precision_support(self, precision: Precision) -> Support:
        if precision == "fp32":
            return super().precision_support(precision)
        features = _system_field("/proc/cpuinfo", "flags", "Features").split()
        if precision == "bf16" and (found := [name for name in _BF16_INSTRUCTIONS if name in features]):
            return Support("native", f"this processor has {found[0]}")
        return Support("emulated", f"this processor has no fast {precision} matrix multiply, so fp32 is faster")

    def fp8_support(self) -> Support:
        return Support("emulated", "a CPU rounds to FP8, then multiplies in higher precision")

    def attends_grouped_heads(self, dtype: torch.dtype) -> bool:
        return TorchVersion(torch.__version__) >= "2.9"  # Earlier ones fall back on the unfused kernel.

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def rng_state(self) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor) -> None:
        torch.set_rng_state(state)

    def matmul(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return onednn.matmul(left, right) if _prefers_onednn() and onednn.accepts(left, right) else left @ right

    def tune_layers(self, model: torch.nn.Module) -> None:
        for layer in model.modules() if _prefers_onednn() else ():
            if type(layer) is torch.nn.Linear:
                vars(layer).setdefault("forward", functools.partial(_linear, layer))

    def squared_norms(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return super().squared_norms([_shortened(tensor) for tensor in tensors])

    def synchronize(self) -> None:
        pass

    def total_memory(self) -> int:
        return host_memory.total_bytes()

    def shares_host_memory(self) -> bool:
        return True

    def free_memory(self) -> int | None:
        return host_memory.free_bytes()

    def peak_memory(self) -> int:
        if kibibytes := _system_field("/proc/self/status", "VmHWM").removesuffix("kB"):
            return int(kibibytes) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def reset_peak_memory(self) -> None:
        if libc := _glibc():
            libc.malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def trace_range(self, name: str) -> AbstractContextManager[object]:
        return torch.profiler.itt.range(name) if torch.profiler.itt.is_available() else nullcontext()
