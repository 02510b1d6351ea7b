"""fp32 matrix products through oneDNN. torch gives them to MKL, which leaves AVX-512 unused on AMD processors."""

from typing import Any

import torch

from backends.private import has_onednn_linear, onednn_linear

is_available = has_onednn_linear


def accepts(*tensors: torch.Tensor) -> bool:
    """Whether these are plain fp32 tensors, outside autocast and the compiler."""
    plain = all(
        type(t) in (torch.Tensor, torch.nn.Parameter) and t.dtype == torch.float32 and t.numel() for t in tensors
    )
    return plain and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()


def matmul(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    # For any other strides oneDNN falls back on a kernel that is a thousand times slower.
    right = right if right.T.is_contiguous() else right.contiguous()
    return onednn_linear(left, right.T, bias)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        return matmul(inputs, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows = grad_output.reshape(-1, grad_output.size(-1))
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            matmul(grad_output, weight) if needs_inputs else None,
            matmul(rows.T, inputs.reshape(len(rows), -1)) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )
