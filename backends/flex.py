"""Causal attention on torch's FlexAttention, for documents, windows, soft caps and sinks."""

from typing import Any

import torch
from torch.nn.attention import flex_attention as flex

from backends.attention import AttentionKernel

_BLOCK = 128  # positions, on each side of a block of the mask


class FlexAttention:
    """An `AttentionKernel` that also takes `cap`, `sinks` and a ready-made `block_mask`. It has no dropout.

    Scores become `cap * tanh(scores / cap)`. `sinks` has a score for each query head, which takes a share of the
    softmax but has no value.
    """

    takes_caps_and_sinks = True

    def __init__(self, flash: AttentionKernel | None = None, *, compiled: bool = True) -> None:
        """`flash` gets the calls with no documents, cap or sinks. Unless `compiled`, every score is held."""
        self._flash = flash
        self._attend = torch.compile(_attend, dynamic=False) if compiled else _attend

    def serves(self, queries: int, keys: int, window: int | None, *, is_special: bool) -> bool:
        """Whether such a call needs a block mask. `is_special` says that it has documents, a cap or sinks."""
        return is_special or (self._flash is None and (queries != keys or window is not None))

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
        cap: float | None = None,
        sinks: torch.Tensor | None = None,
        block_mask: flex.BlockMask | None = None,
    ) -> torch.Tensor | None:
        is_special = documents is not None or cap is not None or sinks is not None
        if not self.serves(query.size(2), key.size(2), window, is_special=is_special):
            return (
                None
                if self._flash is None
                else self._flash(query, key, value, window=window, dropout=dropout, scale=scale)
            )
        if dropout:
            return None
        if block_mask is None:
            block_mask = causal_block_mask(query.size(2), key.size(2), window, documents, query.device)
        return self._attend(query, key, value, block_mask, scale, cap, sinks)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    block_mask: flex.BlockMask,
    scale: float | None,
    cap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    options: dict[str, Any] = {"block_mask": block_mask, "scale": scale, "enable_gqa": query.size(1) != key.size(1)}
    if cap is not None:
        options["score_mod"] = lambda score, row, head, q_index, kv_index: cap * torch.tanh(score / cap)
    if sinks is None:
        return _flex_attention(query, key, value, **options)
    if hasattr(flex, "AuxRequest"):  # from torch 2.9
        output, (logsumexp, *_) = _flex_attention(query, key, value, return_aux=flex.AuxRequest(lse=True), **options)
    else:
        output, logsumexp = _flex_attention(query, key, value, return_lse=True, **options)
    assert logsumexp is not None
    # A sink only adds exp(sink) to the softmax's denominator.
    return (output * torch.sigmoid(logsumexp - sinks.float().view(-1, 1)).unsqueeze(-1)).to(output.dtype)


def _flex_attention(*tensors: Any, **options: Any) -> Any:
    if torch.compiler.is_compiling():
        return flex.flex_attention(*tensors, **options)
    # Past its limit of shapes the compiler runs this eagerly, and torch traces `score_mod`'s gradient on the spot.
    # Under activation checkpointing's hooks that trace would read uninitialised memory, so these hooks hide them.
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        return flex.flex_attention(*tensors, **options)


def causal_block_mask(
    queries: int, keys: int, window: int | None, documents: torch.Tensor | None, device: torch.device
) -> flex.BlockMask:
    """The mask of an `AttentionKernel`'s call. torch's `create_block_mask` would test every pair of positions."""
    offset, reach = keys - queries, window or keys

    def mask_mod(row: torch.Tensor, head: torch.Tensor, q_index: torch.Tensor, kv_index: torch.Tensor) -> torch.Tensor:
        distance = q_index + offset - kv_index
        in_window = (distance >= 0) & (distance < reach)
        return in_window if documents is None else in_window & (distance <= documents[row, q_index + offset])

    # Each query sees one run of keys, which ends with its own. The last block of queries may reach beyond the row.
    own = torch.arange(offset, keys + -queries % _BLOCK, device=device)
    behind = own[None] if documents is None else documents[:, own.clamp(max=keys - 1)]
    first = (own - behind.clamp(max=reach - 1)).view(len(behind), 1, -1, _BLOCK)
    own, starts = own.view(-1, _BLOCK), torch.arange(0, keys, _BLOCK, device=device)
    some = (starts + _BLOCK > first.amin(3, keepdim=True)) & (starts <= own[:, -1:])
    full = (starts >= first.amax(3, keepdim=True)) & (starts + _BLOCK - 1 <= own[:, :1]) & (own[:, -1:] < keys)
    tables: dict[str, Any] = {}
    for kind, blocks in (("", some & ~full), ("full_", full)):
        for side, table in (("kv", blocks), ("q", blocks.mT)):
            table = table.to(torch.int32, memory_format=torch.contiguous_format)
            tables[f"{kind}{side}_num_blocks"] = table.sum(3, dtype=torch.int32)
            tables[f"{kind}{side}_indices"] = table.argsort(dim=3, descending=True, stable=True).int()
    return flex.BlockMask(seq_lengths=(queries, keys), BLOCK_SIZE=(_BLOCK, _BLOCK), mask_mod=mask_mod, **tables)
