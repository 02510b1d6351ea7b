"""Rows sorted by expert, times each expert's own matrix, in the rows' format.

These are operators, so that the compiler sees fixed shapes however the rows are shared out.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from backends.base import Backend, GroupedKernel
from devkit.core.errors import summarise
from devkit.lm.private import grouped_mm

_KERNEL_ALIGNMENT = 16  # bytes, of each row that the grouped kernel reads
_KERNEL_TOLERANCE = 2e-2  # Either route rounds its result to bf16 once.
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


def kernel_problem(backend: Backend, dtype: torch.dtype) -> str | None:
    """Take up the backend's grouped kernel, and say how it fails, if it does. Some experts idle; no count is round."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    counts = torch.tensor([0, 37, 1, 0, 131, 0]).to(backend.device)
    rows, grad_output = (draw(169, width).to(backend.device, dtype) for width in (72, 48))
    weight = draw(6, 48, 72).to(backend.device)

    def results(kernel: bool) -> list[torch.Tensor]:
        return [
            grouped_linear(rows, weight, None, counts, kernel).float(),
            grouped_linear(grad_output, weight.mT, None, counts, kernel).float(),
            weight_gradient(grad_output, rows, weight, counts, kernel),
        ]

    try:
        _kernels[backend.device.type, dtype] = backend.grouped_kernel(dtype)
        found = results(kernel=True)
    except Exception as error:
        return f"it raises {summarise(error)}"
    for name, fast, plain in zip(
        ("product", "input's gradient", "weight's gradient"), found, results(False), strict=True
    ):
        gap = ((fast - plain).abs().max() / plain.abs().max()).item()
        if not gap <= _KERNEL_TOLERANCE:
            return f"its {name} is off by {gap:.2g} of the plain path's"
    return None
