"""Fused kernels for causal attention that torch's SDPA has no argument for."""

import functools
from typing import Any, Protocol

import torch

from backends import private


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
    if query.size(2) == key.size(2) and window is None:
        # SDPA knows where cuDNN's kernel is faster still, as it is on an H100.
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=query.size(1) != key.size(1)
        )
    # SDPA has no window, and would align the first query with the first key.
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return private.causal_flash_attention(query, key, value, window, dropout, scale).transpose(1, 2)


@functools.cache
def flash_or_flex_attention(*, allows_dropout: bool, allows_documents: bool) -> AttentionKernel:
    """FlashAttention, and for documents FlexAttention, which skips the blocks between them."""
    flex = compiled_flex_attention()

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor | None:
        if options.get("documents") is not None:
            return flex(query, key, value, **options) if allows_documents else None
        return flash_attention(query, key, value, **options) if allows_dropout or not options["dropout"] else None

    return attend


@functools.cache
def compiled_flex_attention() -> AttentionKernel:
    """FlexAttention as a fused kernel. In eager mode it would hold every score."""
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
    offset, reach = keys - queries, window or keys

    def mask_mod(row: torch.Tensor, head: torch.Tensor, q_index: torch.Tensor, kv_index: torch.Tensor) -> torch.Tensor:
        distance = q_index + offset - kv_index
        in_window = (distance >= 0) & (distance < reach)
        return in_window if documents is None else in_window & (distance <= documents[row, q_index + offset])

    blocks = flex.create_block_mask(
        mask_mod, None if documents is None else len(documents), None, queries, keys, device=query.device
    )
    return flex.flex_attention(
        query, key, value, block_mask=blocks, scale=scale, enable_gqa=query.size(1) != key.size(1)
    )
