"""Wraps hand-written Triton kernels, such as Liger's and a few of torch's: each is launched, and then interpreted."""

import functools
import os

import torch

from null_gpu import bindings, execution


def install(jit):
    launch = jit.JITFunction.run

    @execution.untraced
    def run(self, *args, grid, warmup, **options):
        is_nested = execution.thread.is_inside  # in an operator, whose results the CPU computes
        computes = not (warmup or is_nested)
        compiles = not computes or "NULL_GPU_NO_PTXAS" not in os.environ
        with execution.inside_operator(), torch._C._DisableTorchDispatch():
            compiled = launch(self, *args, grid=grid, warmup=warmup, **options) if compiles else None
            if computes:
                _compute(self, grid, args, options, is_launched=compiles)
        return compiled

    jit.JITFunction.run = run


def _compute(kernel, grid, args, options, *, is_launched):
    from null_gpu import interpreter

    bind = kernel.device_caches[torch.cuda.current_device()][-1]
    given, kinds, _ = bind(*args, **options)
    grid = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
    signature = {name: kind for name, (kind, _) in zip(given, kinds, strict=True)}
    # torch's own kernels wrap the tensors that they only read.
    tensors = {name: getattr(value, "_tensor", value) for name, value in given.items() if hasattr(value, "data_ptr")}
    if not is_launched and all(grid):
        stream, on_device = torch.cuda.current_stream().cuda_stream, all(each.is_cuda for each in tensors.values())
        if not on_device or bindings.launch(stream, kernel.fn.__name__.encode(), *grid):
            raise RuntimeError(f"{kernel.fn.__name__} has a tensor on the host, or too large a grid")
    arguments = given | {name: tensor.data_ptr() for name, tensor in tensors.items()}
    work = functools.partial(interpreter.run_handwritten, kernel.fn, grid, signature, arguments)
    # Nothing says which tensors it writes, so a race with one of its writes is missed.
    execution.execute(kernel.fn.__name__, work, tensors.values(), [])
