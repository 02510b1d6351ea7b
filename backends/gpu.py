"""What the backends of NVIDIA's, AMD's and Intel's GPUs share."""

import functools
import warnings
from typing import Any

import torch

from backends.base import Backend


class GpuBackend(Backend):
    pin_memory = True
    compiles_by_default = True
    overlaps_collectives = True

    def add_product(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """`total += left @ right`, as one kernel where the device has one, even for an fp32 sum of 16-bit factors."""
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        elif total.dtype == torch.float32 and _accumulates_in_fp32(total.device, left.dtype):
            torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
        else:
            super().add_product(total, left, right)

    @property
    def _gpu(self) -> Any:
        return self.device_module.get_device_properties(self.device)

    def _usable_gpus(self) -> list[Any]:
        # CUDA's device_count alone asks the management library, which also lists GPUs that CUDA cannot start.
        with warnings.catch_warnings(action="ignore"):  # torch warns that it counted none.
            count = self.device_module.device_count() if self.device_module.is_available() else 0
        return [self.device_module.get_device_properties(index) for index in range(count)]


@functools.cache
def _accumulates_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a trial succeeds. Older versions of torch refuse an fp32 sum, as do ROCm and older GPUs."""
    total, ones = torch.full((16, 16), 2.0**-10, device=device), torch.ones(16, 16, dtype=dtype, device=device)
    try:
        torch.addmm(total, ones, ones, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError):
        return False
    return bool((total == 16 + 2.0**-10).all())  # which 16 bits cannot hold
