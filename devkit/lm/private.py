"""The private names of torch and transformers that this layer needs. tests/lm/test_private.py names each."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.exc import TorchDynamoException as CompileError
from torch._inductor.inductor_prims import force_stride_order
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PretrainedConfig

__all__ = ["CompileError", "tree_leaves", "tree_map_only"]


def module_hook_count(module: nn.Module) -> int:
    return len(module._forward_hooks) + len(module._forward_pre_hooks) + len(module._backward_hooks)


def gradient_hook_count(tensor: torch.Tensor) -> int:
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """All that are called for it or for its own weights' gradients, those of every module included."""
    every = nn.modules.module
    tables: list[Any] = [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks]
    tables += [module._backward_hooks, every._global_forward_pre_hooks, every._global_forward_hooks]
    tables += [every._global_backward_pre_hooks, every._global_backward_hooks]
    for weight in module.parameters(recurse=False):
        tables += [weight._backward_hooks, weight._post_accumulate_grad_hooks]
    return [hook for table in tables if table for hook in table.values()]


def strip_module(module: nn.Module) -> None:
    """Remove its weights, buffers, children and forward hooks."""
    for table in (
        module._parameters,
        module._buffers,
        module._modules,
        module._forward_pre_hooks,
        module._forward_hooks,
    ):
        table.clear()


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def grouped_mm(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return torch._grouped_mm(left, right, ends)


def scaled_mm(
    left: torch.Tensor,
    right: torch.Tensor,
    left_factor: torch.Tensor,
    right_factor: torch.Tensor,
    dtype: torch.dtype,
    *,
    fast: bool,
) -> torch.Tensor:
    """The product of FP8 matrices, of which `right` is stored by columns. `fast` accumulates with fewer bits."""
    return torch._scaled_mm(left, right, left_factor, right_factor, out_dtype=dtype, use_fast_accum=fast)


def group_named(name: Any) -> dist.ProcessGroup:
    """An operator's arguments cannot hold the group itself."""
    return dist.distributed_c10d._resolve_process_group(name)


def stored(matrix: torch.Tensor) -> torch.Tensor:
    """The same values. Compiled code writes them to memory, and keeps them if the backward pass needs them."""
    return force_stride_order(matrix, [matrix.size(1), 1]) if torch.compiler.is_compiling() else matrix


def fp8_master_and_scale(shard: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """What is inside torchao's wrapper around a shard that FSDP gathers in FP8."""
    return shard._tensor, shard._precomputed_scale


def fp8_values_and_scale(gathered: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """What is inside the weight that such a gather gives."""
    return gathered._data, gathered._scale


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def mark_rows_dynamic(tensor: torch.Tensor) -> torch.Tensor:
    """Have the compiler make one graph for any number of this tensor's rows, from 2 up."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def recompile_limit(limit: int) -> AbstractContextManager[None]:
    return torch._dynamo.config.patch(recompile_limit=limit)


def set_attention_implementation(config: PretrainedConfig, name: str) -> str:
    """Returns the one before. Unlike the model's public setter, it reaches families that declare no support."""
    before, config._attn_implementation = config._attn_implementation, name
    return before


def replace_call(module: nn.Module, call: Callable[..., Any]) -> Callable[[], object]:
    """Have `call` stand in for the module's forward pass and its hooks. Returns the function that undoes that."""
    before, vars(module)["_compiled_call_impl"] = module._compiled_call_impl, call  # Nothing goes before it.
    return lambda: vars(module).update(_compiled_call_impl=before)
