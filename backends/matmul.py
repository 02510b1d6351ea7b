"""A matrix multiply that adds its product to a sum inside the kernel, even an fp32 sum of 16-bit factors."""

import functools

import torch


def add_product_in_kernel(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> bool:
    """Does `total += left @ right` as one kernel, if the device has one for these formats. Returns whether it did."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.dtype == torch.float32 and _accumulates_in_fp32(total.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        return False
    return True


@functools.cache
def _accumulates_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a trial succeeds. Older versions of torch refuse an fp32 sum, as do ROCm and older GPUs."""
    total, ones = torch.full((16, 16), 2.0**-10, device=device), torch.ones(16, 16, dtype=dtype, device=device)
    try:
        torch.addmm(total, ones, ones, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError):
        return False
    return bool((total == 16 + 2.0**-10).all())  # which 16 bits cannot hold
