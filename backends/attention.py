"""Fused kernels for causal attention that torch's SDPA has no argument for."""

import functools
from typing import Any, Protocol

import torch


class AttentionKernel(Protocol):
    """Differentiable causal attention that torch.compile can trace, in memory that is linear in the sequence.

    Tensors are [batch, heads, positions, features]. Keys and values may have fewer heads than the queries, and more
    positions: the queries stand at the last of them. A query sees `window` positions, its own included, or with None
    all that come before it. `scale` multiplies the scores; None means 1 / sqrt(features).
    `documents`, of shape [batch, keys], has each key's position in its document: a query sees no earlier document.
    A kernel returns None for a call that it does not serve, and SDPA takes that one.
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
        documents: torch.Tensor | None = None,
    ) -> torch.Tensor | None: ...


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    window: int | None,
    dropout: float,
    scale: float | None,
    documents: torch.Tensor | None = None,
) -> torch.Tensor | None:
    """torch's own FlashAttention on CUDA, which skips the blocks outside the window."""
    if documents is not None:  # Its packed form needs the number of documents on the host, and a shape for each.
        return None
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


@functools.cache
def flash_or_flex_attention() -> AttentionKernel:
    """FlexAttention serves documents, and skips the blocks between them."""
    flex = compiled_flex_attention()

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor | None:
        return (flash_attention if options.get("documents") is None else flex)(query, key, value, **options)

    return attend


@functools.cache
def compiled_flex_attention() -> AttentionKernel:
    """Only the compiler makes a kernel of FlexAttention. Left to eager code, it would hold every score."""
    return torch.compile(flex_attention, dynamic=False)


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    window: int | None,
    dropout: float,
    scale: float | None,
    documents: torch.Tensor | None = None,
) -> torch.Tensor | None:
    """torch's FlexAttention, for the calls that would give SDPA a mask. It has no dropout."""
    from torch.nn.attention import flex_attention as flex

    queries, keys = query.size(2), key.size(2)
    if dropout or (queries == keys and window is None and documents is None):
        return None
    ahead, reach = keys - queries, window or keys

    def is_seen(row: torch.Tensor, head: torch.Tensor, of_query: torch.Tensor, of_key: torch.Tensor) -> torch.Tensor:
        behind = of_query + ahead - of_key
        in_window = (behind >= 0) & (behind < reach)
        return in_window if documents is None else in_window & (behind <= documents[row, of_query + ahead])

    blocks = flex.create_block_mask(
        is_seen, None if documents is None else len(documents), None, queries, keys, device=query.device
    )
    return flex.flex_attention(
        query, key, value, block_mask=blocks, scale=scale, enable_gqa=query.size(1) != key.size(1)
    )
