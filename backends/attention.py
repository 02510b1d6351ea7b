"""Fused kernels for causal attention that torch's SDPA has no argument for."""

from typing import Protocol

import torch


class AttentionKernel(Protocol):
    """Differentiable causal attention that torch.compile can trace, in memory that is linear in the sequence.

    Tensors are [batch, heads, positions, features]. Keys and values may have fewer heads than the queries, and more
    positions: the queries stand at the last of them. A query sees `window` positions, its own included, or with None
    all that come before it. `scale` multiplies the scores; None means 1 / sqrt(features).
    """

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *,
        window: int | None,
        dropout: float,
        scale: float | None,
    ) -> torch.Tensor: ...


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> torch.Tensor:
    """torch's own FlashAttention on CUDA, which skips the blocks outside the window."""
    queries, keys = query.size(2), key.size(2)
    if queries == keys and window is None:
        # SDPA knows where cuDNN's kernel is faster still, as it is on an H100.
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=query.size(1) != key.size(1)
        )
    # The operator beneath SDPA. It aligns the last query with the last key, where SDPA aligns the first ones.
    output, *_ = torch.ops.aten._flash_attention_forward(
        *(part.transpose(1, 2) for part in (query, key, value)),
        None,  # where each packed sequence starts, among the queries
        None,  # and among the keys
        queries,
        keys,
        dropout,
        True,  # causal
        False,  # whether to return the dropout mask
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )
    return output.transpose(1, 2)
