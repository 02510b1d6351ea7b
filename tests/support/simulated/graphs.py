"""CUDA graphs' rules on the CPU: a replay runs the recorded kernels on the recorded memory, and none of the Python."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

_WAITS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def refuse_while_recording(what):
    if any(isinstance(mode, _Recorder) for mode in _get_current_dispatch_mode_stack()):
        raise RuntimeError(f"{what} is not permitted while a graph is being captured")


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.launches = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # Indexing has a shape that depends on the data only when the index is a mask.
        is_gather = operator is torch.ops.aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])
        if any(tag in operator.tags for tag in _WAITS) and not is_gather:
            raise RuntimeError(f"{operator} waits for the device, which is not permitted while a graph is captured")
        if operator.is_view or torch.Tag.inplace_view in operator.tags or operator.namespace == "profiler":
            return operator(*args, **kwargs or {})
        return self.record(operator, args, kwargs or {})

    def record(self, kernel, args, kwargs):
        kept = _aliases((args, kwargs))
        result = kernel(*args, **kwargs)
        self.launches.append((kernel, *kept, _aliases(result)))
        return result


def _aliases(tree):
    """The same memory, whatever becomes of the tensors that point at it now."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, tree)


def capture(work):
    from torch._inductor.output_code import CompiledFxGraph

    recorder, run_compiled = _Recorder(), CompiledFxGraph.__call__

    def record_compiled(graph, inputs):
        with _disable_current_modes():
            return recorder.record(lambda *given: run_compiled(graph, list(given)), tuple(inputs), {})

    work()
    with recorder, mock.patch.object(CompiledFxGraph, "__call__", record_compiled):
        result = work()

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay():
        for kernel, args, kwargs, recorded in recorder.launches:
            for old, new in zip(tree_leaves(recorded), tree_leaves(kernel(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.untyped_storage().copy_(new.untyped_storage())
        return result

    return replay
