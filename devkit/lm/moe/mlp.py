"""The MLPs of one rank's experts, on rows that are sorted by expert. `counts` says how many rows each expert has."""

from typing import Any

import torch

from devkit.core.shards import local
from devkit.lm.moe.grouped_mm import grouped_linear, weight_gradient
from devkit.models.private import apply_gate


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def converts_stacks(module: Any, dtype: torch.dtype) -> bool:
    """Whether each product first unpacks or casts its whole stack."""
    stacks = [module.devkit_casts.get(name, getattr(module, name, None)) for name in matrix_names(module)]
    return any(stack is None or stack.dtype != dtype for stack in stacks)


def activate(module: Any, inner: torch.Tensor, scales: torch.Tensor | None = None) -> torch.Tensor:
    """The input of the down projection, from the output of the up projection, times any scale of each row."""
    active = apply_gate(module, inner) if module.has_gate else module.act_fn(inner)
    return (active if scales is None else active * scales).to(inner.dtype)


def project(module: Any, name: str, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    products = multiply(module, name, rows, counts)
    if not module.has_bias:
        return products
    bias = local(getattr(module, f"{name}_bias"))
    is_trained = bias.requires_grad and torch.is_grad_enabled()
    bias = bias.to(torch.float32 if is_trained else rows.dtype)  # Its gradient must be summed in fp32.
    repeats = counts.to(bias.device, non_blocking=True)
    return products + bias.repeat_interleave(repeats, 0, output_size=len(rows)).to(rows.dtype)


def multiply(module: Any, name: str, rows: torch.Tensor, counts: torch.Tensor, *, back: bool = False) -> torch.Tensor:
    """The rows times a stack and its adapter. Going `back`, an output's gradient gives the input's."""
    kernel, is_transposed = module.devkit_experts.kernel, module.is_transposed != back
    if hasattr(module, f"{name}_nf4"):  # under --quantize, in the stack's place
        products = getattr(module, f"{name}_nf4")(rows, is_transposed, counts, kernel)
    else:
        weight, cast = local(getattr(module, name)), module.devkit_casts.get(name)
        if is_transposed:
            weight, cast = weight.mT, None if cast is None else cast.mT
        products = grouped_linear(rows, weight, cast, counts, kernel)
    if hasattr(module, f"{name}_lora"):
        products = products + getattr(module, f"{name}_lora")(rows, counts, kernel, back)
    return products


def weight_gradients(
    module: Any, name: str, rows: torch.Tensor, scales: torch.Tensor, grad_output: torch.Tensor, counts: torch.Tensor
) -> dict[str, torch.Tensor]:
    """The gradients of what is trained in a projection, by name. `scales` is each row's factor of the bias."""
    kernel, found = module.devkit_experts.kernel, {}
    if hasattr(module, name) and (weight := getattr(module, name)).requires_grad:
        left, right = (rows, grad_output) if module.is_transposed else (grad_output, rows)
        found[name] = weight_gradient(left, right, local(weight), counts, kernel)
    if module.has_bias and (bias := getattr(module, f"{name}_bias")).requires_grad:  # a matrix with one input
        matrix = local(bias).unsqueeze(2)
        found[f"{name}_bias"] = weight_gradient(grad_output, scales.to(rows.dtype), matrix, counts, kernel).squeeze(2)
    if hasattr(module, f"{name}_lora"):
        of_adapter = getattr(module, f"{name}_lora").weight_gradients(rows, grad_output, counts, kernel)
        found |= {f"{name}_lora.{key}": gradient for key, gradient in of_adapter.items()}
    return found
