"""Wraps hand-written Triton kernels, such as Liger's and a few of torch's: each is launched, and then interpreted."""

import functools

import torch

from null_gpu import execution


def install(jit):
    launch = jit.JITFunction.run

    @execution.untraced
    def run(self, *args, grid, warmup, **options):
        is_nested = execution.thread.is_inside  # in an operator, whose results the CPU computes
        with execution.inside_operator(), torch._C._DisableTorchDispatch():
            compiled = launch(self, *args, grid=grid, warmup=warmup, **options)
            if not (warmup or is_nested):
                _compute(self, grid, args, options)
        return compiled

    jit.JITFunction.run = run


def _compute(kernel, grid, args, options):
    from null_gpu import interpreter

    bind = kernel.device_caches[torch.cuda.current_device()][-1]
    given, kinds, _ = bind(*args, **options)
    grid = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
    signature = {name: kind for name, (kind, _) in zip(given, kinds, strict=True)}
    # torch's own kernels wrap the tensors that they only read.
    tensors = {name: getattr(value, "_tensor", value) for name, value in given.items() if hasattr(value, "data_ptr")}
    arguments = given | {name: tensor.data_ptr() for name, tensor in tensors.items()}
    work = functools.partial(interpreter.run_handwritten, kernel.fn, grid, signature, arguments)
    # Nothing says which tensors it writes, so a race with one of its writes is missed.
    execution.execute(kernel.fn.__name__, work, tensors.values(), [])
