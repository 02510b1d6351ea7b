"""The private names of torch that the backends use. tests/backends/test_private.py names each one."""

from collections.abc import Sequence

import torch


def norms(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Each tensor's Euclidean norm, from a few kernels for all of them."""
    return torch._foreach_norm(list(tensors))


def causal_flash_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, dropout: float, scale: float | None
) -> torch.Tensor:
    """The operator beneath SDPA, on [batch, positions, heads, features]. The last query stands at the last key."""
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=query.size(1),
        max_k=key.size(1),
        dropout_p=dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )
    return output


def has_onednn_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`inputs @ weight.T + bias` by oneDNN, outside autograd."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
