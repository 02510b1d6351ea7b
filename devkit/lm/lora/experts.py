"""Adapters on routed experts. Each expert has its own A and B, on the rank that holds it."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from devkit.core.shards import local
from devkit.lm.lora.linear import Factor
from devkit.lm.moe.grouped_mm import grouped_linear, weight_gradient


class ExpertAdapter(nn.Module):
    def __init__(self, stack: torch.Tensor, inputs: int, outputs: int, rank: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.lora_A, self.lora_B = _factor(stack, rank, inputs), _factor(stack, outputs, rank)

    def forward(self, rows: torch.Tensor, counts: torch.Tensor, kernel: bool, back: bool = False) -> torch.Tensor:
        """What it adds to the products of rows that are sorted by expert, or going `back`, to their gradient."""
        a, b = local(self.lora_A.weight), local(self.lora_B.weight)
        first, second = (b.mT, a.mT) if back else (a, b)
        low_rank = grouped_linear(rows, first, None, counts, kernel) * self.scale
        return grouped_linear(low_rank, second, None, counts, kernel)

    def weight_gradients(
        self, rows: torch.Tensor, grad_output: torch.Tensor, counts: torch.Tensor, kernel: bool
    ) -> dict[str, torch.Tensor]:
        """Both factors' gradients, by name, for a backward pass that does without autograd."""
        a, b = local(self.lora_A.weight), local(self.lora_B.weight)
        low_rank = grouped_linear(rows, a, None, counts, kernel) * self.scale
        grad_low_rank = grouped_linear(grad_output, b.mT, None, counts, kernel) * self.scale
        return {
            "lora_A.weight": weight_gradient(grad_low_rank, rows, a, counts, kernel),
            "lora_B.weight": weight_gradient(grad_output, low_rank, b, counts, kernel),
        }


def add_adapter_to_experts(experts: Any, key: str, rank: int, scale: float) -> None:
    """Adapt one of the module's stacks. Call it once the experts are laid out."""
    stack = getattr(experts, key)
    outputs, inputs = reversed(stack.shape[1:]) if experts.is_transposed else stack.shape[1:]
    experts.add_module(f"{key}_lora", ExpertAdapter(stack, inputs, outputs, rank, scale))


def _factor(stack: torch.Tensor, rows: int, columns: int) -> Factor:
    factor = Factor(torch.Size((len(local(stack)), rows, columns)), stack.device)
    if isinstance(stack, DTensor):
        part = DTensor.from_local(factor.weight.detach(), stack.device_mesh, stack.placements, run_check=False)
        factor.weight = nn.Parameter(part)
    return factor
