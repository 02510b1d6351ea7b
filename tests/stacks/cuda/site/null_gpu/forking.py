"""NULL_GPU_FORK=1: ranks are forked as on the CPU, which saves each its imports. No real driver would survive that."""

import os

import torch


def install(cuda_backend):
    if "NULL_GPU_FORK" in os.environ:
        cuda_backend.CudaBackend.start_method = "forkserver"
        torch.cuda._is_in_bad_fork = lambda: False
