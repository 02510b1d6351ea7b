"""The private names of torch that MoE layers and LoRA need. tests/lm/test_moe_private.py names each."""

import torch


def grouped_mm(left: torch.Tensor, right: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """A product for each group of `counts` rows, in one kernel."""
    return torch._grouped_mm(left, right, counts.cumsum(0, dtype=torch.int32))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()
