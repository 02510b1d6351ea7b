"""Rows sorted by expert, times each expert's own matrix, in the rows' format.

These are operators, so that the compiler sees fixed shapes however the rows are shared out.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from backends.base import Backend, GroupedKernel
from devkit.core.errors import summarise
from devkit.lm.private import grouped_mm

_KERNEL_ALIGNMENT = 16  # bytes, of each row that the grouped kernel reads
_KERNEL_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}  # Either route rounds once.
# The backend's kernel, or None for torch's, by device type and format. An operator's arguments cannot be functions.
_kernels: dict[tuple[str, torch.dtype], GroupedKernel | None] = {}


@torch.library.custom_op("devkit::grouped_linear", mutates_args=())
def grouped_linear(
    rows: torch.Tensor, weight: torch.Tensor, cast: torch.Tensor | None, counts: torch.Tensor, kernel: bool
) -> torch.Tensor:
    """Each row times its expert's matrix in `weight`, [expert, output, input], or in its downcast copy `cast`.

    `counts` says how many rows each expert has. Without the `kernel`, the host reads them and loops.
    """
    matrices = (weight if cast is None else cast).to(rows.dtype).mT
    if kernel and _has_kernel(rows):
        if multiply := _kernels[rows.device.type, rows.dtype]:
            multiply(products := rows.new_empty(len(rows), weight.size(1)), rows, matrices, counts)
            return products
        products = grouped_mm(_aligned(rows.contiguous()), _aligned(matrices), _ends(counts))
        return products[:, : weight.size(1)].contiguous()
    products, sizes = rows.new_empty(len(rows), weight.size(1)), counts.tolist()
    for own, matrix, product in zip(rows.split(sizes), matrices, products.split(sizes), strict=True):
        if len(own):
            torch.mm(own, matrix, out=product)
    return products


@torch.library.custom_op("devkit::grouped_weight_gradient", mutates_args=())
def weight_gradient(
    grad_output: torch.Tensor, rows: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor, kernel: bool
) -> torch.Tensor:
    gradient = torch.empty_like(weight)
    if kernel and _has_kernel(rows):
        if multiply := _kernels[rows.device.type, rows.dtype]:
            multiply(gradient, grad_output.T, rows, counts)
            return gradient
        products = grouped_mm(_aligned(grad_output.contiguous()).T, _aligned(rows.contiguous()), _ends(counts))
        products = products[:, : weight.size(1), : weight.size(2)]
        # Some versions of the kernel leave an idle expert's result unwritten.
        products.masked_fill_((counts == 0).view(-1, 1, 1), 0)
        is_ready = (products.dtype, products.stride()) == (gradient.dtype, gradient.stride())
        return products if is_ready else gradient.copy_(products)
    if rows.dtype == torch.float16:  # A sum over rows can overflow it, and the layout decides which rows those are.
        grad_output, rows = grad_output.float(), rows.float()
    sizes = counts.tolist()
    for own_grad, own_rows, part in zip(grad_output.split(sizes), rows.split(sizes), gradient, strict=True):
        if len(own_rows):
            part.copy_(own_grad.T @ own_rows)
        else:
            part.zero_()
    return gradient


def _has_kernel(rows: torch.Tensor) -> bool:
    """Only the run's own format has had its kernel checked. A probe of the model may run it in another."""
    return len(rows) > 0 and (rows.device.type, rows.dtype) in _kernels


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, padded with zeros in each dimension but the first if the kernel needs that."""
    unit = _KERNEL_ALIGNMENT // tensor.itemsize
    padding = [count for width in reversed(tensor.shape[1:]) for count in (0, -width % unit)]
    return F.pad(tensor, padding) if any(padding) else tensor


def _ends(counts: torch.Tensor) -> torch.Tensor:
    return counts.cumsum(0, dtype=torch.int32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    rows, weight, cast, counts, ctx.kernel = inputs
    ctx.save_for_backward(rows if weight.requires_grad else None, weight, cast, counts)


def _backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    rows, weight, cast, counts = ctx.saved_tensors
    grad_rows = grad_weight = None
    if ctx.needs_input_grad[0]:
        grad_rows = grouped_linear(grad_output, weight.mT, None if cast is None else cast.mT, counts, ctx.kernel)
    if ctx.needs_input_grad[1]:
        grad_weight = weight_gradient(grad_output, rows, weight, counts, ctx.kernel)
    return grad_rows, grad_weight, None, None, None


grouped_linear.register_autograd(_backward, setup_context=_save)
grouped_linear.register_fake(lambda rows, weight, *_: rows.new_empty(rows.size(0), weight.size(1)))
weight_gradient.register_fake(lambda grad_output, rows, weight, *_: torch.empty_like(weight))


class Stack(NamedTuple):
    """The sizes of a rank's stack of experts' matrices."""

    experts: int = 6
    outputs: int = 48
    inputs: int = 72
    is_transposed: bool = False  # whether it is stored as [expert, input, output]


def kernel_problem(backend: Backend, dtype: torch.dtype, stacks: Sequence[Stack] = ()) -> str | None:
    """Take up the backend's grouped kernel, and say how it fails on this device, if it does."""
    try:
        own = _kernels[backend.device.type, dtype] = backend.grouped_kernel(dtype)
        # A backend's own may be compiled for each kind of shape, so it is checked on the model's.
        for stack in dict.fromkeys(stacks) if own and stacks else [Stack()]:
            for name, gap in _gaps(backend.device, dtype, stack).items():
                if not gap <= _KERNEL_TOLERANCES[dtype]:
                    return f"its {name} is off by {gap:.2g} of the plain path's"
    except Exception as error:
        return f"it raises {summarise(error)}"
    return None


def _gaps(device: torch.device, dtype: torch.dtype, stack: Stack) -> dict[str, float]:
    """The kernel's errors against the loop. Some experts are idle, and no count is round."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    # Narrower, but still more than a tile of 128, and with the same remainder by 16.
    outputs, inputs = (min(width, 144 + width % 16) for width in (stack.outputs, stack.inputs))
    busy = torch.tensor([1, 2, -2]).repeat_interleave(torch.tensor([37, 1, 131])) % stack.experts
    counts = busy.bincount(minlength=stack.experts).to(device)
    rows, grad_output = (draw(len(busy), width).to(device, dtype) for width in (inputs, outputs))
    if stack.is_transposed:
        weight = draw(stack.experts, inputs, outputs).to(device).mT
    else:
        weight = draw(stack.experts, outputs, inputs).to(device)

    def results(kernel: bool) -> dict[str, torch.Tensor]:
        gathered = weight.to(dtype if dtype == torch.bfloat16 else weight.dtype)  # as FSDP has them
        return {
            "product": grouped_linear(rows, weight, None, counts, kernel).float(),
            "input's gradient": grouped_linear(grad_output, weight.mT, None, counts, kernel).float(),
            "weight's gradient": weight_gradient(grad_output, rows, weight, counts, kernel),
            "gathered weight's gradient": weight_gradient(grad_output, rows, gathered, counts, kernel).float(),
        }

    fast, plain = results(kernel=True), results(kernel=False)
    return {name: ((fast[name] - each).abs().max() / each.abs().max()).item() for name, each in plain.items()}
