"""Counts the FLOPs and bytes of each operator that torch dispatches, and computes nothing.

Results are allocated but never written, so the system gives them no memory, and a model of any size can be counted.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from devkit.lm.amp.linear import linear_backward

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_scaled_mm"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
_READ_NOTHING = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "rand_like"}
_OVERWRITE = {"copy", "fill", "zero", "bernoulli", "_foreach_copy", "_foreach_zero"}
_GATHERS = {"embedding", "gather", "index", "index_select"}
_SCATTERS = {"index_add", "scatter_add", "index_put", "scatter"}


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: Literal["matmul", "fp8 matmul", "attention", "other"]
    bytes: int  # read from the device's memory, and written to it
    flops: int = 0
    part: str = ""  # of the step


def size_of(tree: Any) -> int:
    """In bytes. A dimension that is only broadcast counts once."""
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return sum(_elements(tensor) * tensor.element_size() for tensor in tensors)


def _elements(tensor: torch.Tensor) -> int:
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)


def unwritten(like: torch.Tensor, device: str = "cpu") -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


class Counter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, head_shape: tuple[int, ...] | None = None) -> None:
        """A micro-batch's work on a tensor of `head_shape` belongs to the head, even where autograd does it."""
        super().__init__()
        self.kernels: list[Kernel] = []
        self._part, self._head_shape = "", head_shape

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        outer, self._part = self._part, name
        try:
            yield
        finally:
            self._part = outer

    def add(self, kernel: Kernel) -> None:
        self.kernels.append(replace(kernel, part=kernel.part or self._part))

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if operator.name() in OPDEFS:  # An operator written in Python is as many kernels as its body launches.
            with self:
                return OPDEFS[operator.name()]._init_fn(*args, **kwargs)
        if operator.name() == "devkit::linear_backward":
            with self:
                return linear_backward(*args, **kwargs)
        if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # Such as `matmul` inside that body, where autograd has not taken it apart.
                return operator.decompose(*args, **kwargs)
        name = operator.overloadpacket.__name__
        if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _NO_KERNEL:
            return operator(*args, **kwargs)
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if name == "_local_scalar_dense":
            return args[0].dtype == torch.bool or 1
        schema = operator._schema
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        changed = [argument.name for argument in schema.arguments if argument.is_write and argument.name in given]
        if changed:
            written = [given[key] for key in changed]
            result = None if not schema.returns else written[0] if len(schema.returns) == 1 else tuple(written)
        else:
            written = result = _result_of(operator, args, kwargs)
        kernel = count_operator(name.removesuffix("_"), given, changed, written)
        touched = [value for value in (*given.values(), result) if isinstance(value, torch.Tensor)]
        is_lookup = name.removesuffix("_") in _GATHERS | _SCATTERS
        if self._part == "passes" and not is_lookup and any(tensor.shape == self._head_shape for tensor in touched):
            kernel = replace(kernel, part="head")
        self.add(kernel)
        return result


def _result_of(operator: Any, args: tuple, kwargs: dict) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: unwritten(tensor, "meta"), (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in operator._schema.arguments):
        kwargs["device"] = torch.device("meta")
    return tree_map_only(torch.Tensor, unwritten, operator(*args, **kwargs))


def count_operator(name: str, given: dict[str, Any], changed: list[str], written: Any) -> Kernel:
    read = {key: value for key, value in given.items() if key != "out"}
    if (name in _OVERWRITE and changed) or name in _READ_NOTHING:
        del read["self"]
    moved = size_of(read) + size_of(written)
    if name in _PRODUCTS:
        tensors = [value for value in read.values() if isinstance(value, torch.Tensor)]
        left, right = tensors[1:3] if "add" in name else tensors[:2]
        kind = "fp8 matmul" if name == "_scaled_mm" else "matmul"
        return Kernel(name, kind, moved, 2 * left.numel() * right.size(-1))
    if name == "_grouped_mm":
        return Kernel(name, "matmul", moved, 2 * given["self"].numel() * given["mat2"].size(-1))
    if "attention" in name:
        return Kernel(name, "attention", moved, _attention_flops(name, given))
    if name in _GATHERS:  # Of the table, only what is fetched is read.
        table = next(iter(read.values()))
        moved += size_of(written) - size_of(table)
    elif name in _SCATTERS and changed:  # Of the total, only what is added to is read and written.
        source = next(given[key] for key in ("source", "src", "values", "index") if key in given)
        moved += 2 * (source.numel() * given["self"].element_size() - size_of(given["self"]))
    elif name == "_fused_adamw" and given.get("grad_scale") is None:  # Only unscaled gradients are written back.
        moved -= size_of(given["grads"])
    return Kernel(name, "other", moved)


def _attention_flops(name: str, given: dict[str, Any]) -> int:
    """Two products over the scores that are not masked by rule, and in the backward pass five."""
    query, key = given["query"], given["key"]
    positions = 1 if name.startswith("_flash_attention") else 2
    queries, keys = query.size(positions), key.size(positions)
    scores = queries * keys
    if given.get("is_causal"):
        window = keys if given.get("window_size_left") is None else given["window_size_left"] + 1
        scores = sum(min(seen, window) for seen in range(keys - queries + 1, keys + 1))
    return (5 if "backward" in name else 2) * 2 * scores * (query.numel() // queries)
