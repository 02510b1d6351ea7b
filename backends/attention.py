"""Fused kernels for causal attention, where torch's SDPA has no argument for them or would choose a faulty one."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from backends import private

_MASKED_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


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


def masked_sdpa(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, dropout: float, scale: float | None
) -> torch.Tensor:
    """SDPA without cuDNN, whose backward pass with a mask can give NaN at lengths of 64 modulo 128 (pytorch#196678)."""
    with sdpa_kernel(_MASKED_KERNELS):
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout, scale=scale)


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
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=query.size(1) != key.size(1)
        )
    # SDPA has no window, and would align the first query with the first key.
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return private.causal_flash_attention(query, key, value, window, dropout, scale).transpose(1, 2)


def flash_attention_without_dropout(*tensors: torch.Tensor, **options: Any) -> torch.Tensor | None:
    return None if options["dropout"] else flash_attention(*tensors, **options)
