"""Wraps Inductor's kernels: Triton and ptxas compile each one, it is launched, and then its source is interpreted."""

import copy
import functools
import os

import torch

from null_gpu import bindings, execution

_LARGEST_BLOCK = 2**18  # elements
_ALWAYS_MASKED = {"XBLOCK": 4096, "YBLOCK": 1024}  # Inductor drops a mask only where the size is a multiple of this.


def install(heuristics):
    tuner = heuristics.CachingAutotuner
    precompile, launch = tuner.precompile, tuner.run

    def compile_first_config(self, *args, **options):
        self.configs = self.configs and self.configs[:1]  # There are no timings to choose by.
        if _has_binary(self):
            precompile(self, *args, **options)

    @execution.untraced
    def run(self, *args, stream, **options):
        with execution.inside_operator(), torch._C._DisableTorchDispatch():
            if _has_binary(self):
                launch(self, *args, stream=stream, **options)
            else:
                _launch_uncompiled(self, args, stream)
            _compute(self, args)

    tuner.precompile, tuner.run, tuner.bench = compile_first_config, run, lambda *_, **__: 1.0


def _has_binary(kernel):
    """Whether it is to be compiled, or comes compiled from Inductor's cache."""
    return "NULL_GPU_NO_PTXAS" not in os.environ or kernel.compile_results


def _launch_uncompiled(kernel, args, stream):
    _, grid = kernel._interpret_args_grid(args, kernel.configs[0])
    on_host = any(isinstance(value, torch.Tensor) and not value.is_cuda for value in args)
    if on_host or (all(grid) and bindings.launch(stream, kernel.fn.__name__.encode(), *grid)):
        raise RuntimeError(f"{kernel.fn.__name__} has a tensor on the host, or too large a grid")


def _compute(kernel, args):
    from null_gpu import interpreter

    names = [parameter.name for parameter in kernel.fn.params if not parameter.is_constexpr]
    given = dict(zip(names, args, strict=False))
    config = _with_large_blocks(kernel.launchers[0].config if kernel.launchers else kernel.configs[0], given)
    _, grid = kernel._interpret_args_grid(args, config)
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    arguments = kernel.triton_meta["constants"] | config.kwargs | given
    arguments |= {name: tensor.data_ptr() for name, tensor in tensors.items()}
    path, name = kernel.filename or kernel.fn.file_name, kernel.fn.__name__
    work = functools.partial(interpreter.run, path, name, grid, kernel.triton_meta["signature"], arguments)
    writes = [tensors.pop(key) for key in list(tensors) if key.startswith(("out_ptr", "in_out_ptr"))]
    updates = [tensors.pop(key) for key in list(tensors) if key in kernel.mutated_arg_names]
    execution.execute(name, work, tensors.values(), writes, updates)


def _with_large_blocks(config, given):
    """The interpreter pays for each program of the grid, so a plain kernel gets few and large ones."""
    if "xnumel" not in given or not set(config.kwargs) <= {*_ALWAYS_MASKED, "R0_BLOCK"}:
        return config
    config = copy.copy(config)
    config.kwargs = blocks = dict(config.kwargs)
    room = _LARGEST_BLOCK // blocks.get("R0_BLOCK", _power_of_two(given.get("r0_numel", 1)))
    for name in [name for name in _ALWAYS_MASKED if name in blocks]:
        size = given[f"{name[0].lower()}numel"]
        largest = max(min(_power_of_two(size), _ALWAYS_MASKED[name]), size & -size)
        blocks[name] = max(1, min(largest, room))
        room //= blocks[name]
    return config


def _power_of_two(size):
    return 1 << max(size - 1, 0).bit_length()
