"""Wraps the one CUDA operator of bitsandbytes that devkit calls, as torch's own are wrapped."""

import torch

from null_gpu.operators import wrap


def install(cuda_operators):
    wrap(torch.ops.bitsandbytes.dequantize_4bit.default)
