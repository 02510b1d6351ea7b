"""Causal attention on torch's SDPA alone, which every device has."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from backends.attention import masked_sdpa

_MASKED_QUERIES = 2048  # queries that share a mask
_MOST_SCORES = 2**25  # of a row, that are held at once. The backward pass has several fp32 copies of them.
_MASK_ALIGNMENT = 16  # Fused kernels read a mask in vectors, and copy or refuse one whose rows start elsewhere.
_SHORTEST_DOCUMENTS = 32  # on average. For shorter ones a call each costs more than the mask.


def plain_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    window: int | None,
    dropout: float,
    scale: float | None,
    documents: torch.Tensor | None = None,
    groups_heads: bool = False,
) -> torch.Tensor:
    """The plain `AttentionKernel`. `groups_heads` says that the device's fused SDPA has grouped-query attention."""
    needs_mask = query.size(2) != key.size(2) or window is not None or documents is not None
    groups = query.size(1) // key.size(1)
    if groups > 1 and (needs_mask or not groups_heads):
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    if documents is not None:
        return _attend_within_documents(query, key, value, documents, window, dropout, scale)
    if needs_mask:
        return _attend_with_masks(query, key, value, window or key.size(2), dropout, scale)
    return F.scaled_dot_product_attention(
        query, key, value, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=groups > 1
    )


def attention_by_document(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *, documents: torch.Tensor, **options: Any
) -> torch.Tensor | None:
    """A causal call for each document, without the scores that a mask would discard. None where it gains nothing."""
    starts = [(positions == 0).nonzero().flatten().tolist() for positions in documents]
    is_whole = query.size(2) == key.size(2) and all(row[:1] == [0] for row in starts)
    if not is_whole or sum(map(len, starts)) * _SHORTEST_DOCUMENTS > documents.numel():
        return None
    outputs = []
    for row_starts, *row in zip(starts, query.split(1), key.split(1), value.split(1), strict=True):
        lengths = [stop - start for start, stop in zip(row_starts, [*row_starts[1:], key.size(2)], strict=True)]
        for parts in zip(*(tensor.split(lengths, 2) for tensor in row), strict=True):
            outputs.append(plain_attention(*parts, **options).transpose(1, 2))
    return torch.cat(outputs, 1).view(len(query), query.size(2), query.size(1), -1).transpose(1, 2)


def _attend_with_masks(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int, dropout: float, scale: float | None
) -> torch.Tensor:
    """Masked attention for a chunk of queries at a time, with only the keys that it sees.

    The backward pass keeps each chunk's mask, and together they would grow as the square. So all are views of one.
    """
    chunk, start = min(_MASKED_QUERIES, query.size(2)), key.size(2) - query.size(2)
    reach = _rounded_up(window - 1)  # the mask's columns before its first query's own
    band = torch.ones(chunk, reach + _rounded_up(chunk), dtype=torch.bool, device=query.device)
    band = band.tril(reach).triu(reach - window + 1)
    # SDPA would turn a boolean mask into this, anew for each chunk.
    masks = torch.zeros_like(band, dtype=query.dtype).masked_fill(~band, -torch.inf)
    outputs = []
    for part in query.split(chunk, 2):
        first, stop = max(0, start - reach), start + part.size(2)
        offset = reach - (start - first)
        mask = masks[: part.size(2), offset : offset + stop - first]
        if offset % _MASK_ALIGNMENT:
            mask = mask.clone()
        seen = key[:, :, first:stop], value[:, :, first:stop]
        outputs.append(masked_sdpa(part, *seen, mask, dropout, scale))
        start = stop
    return torch.cat(outputs, 2)


def _attend_within_documents(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    documents: torch.Tensor,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> torch.Tensor:
    """Attention with a document mask for each chunk of queries. The backward pass remakes them, so none is kept."""

    def attend(part: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, reach: torch.Tensor) -> torch.Tensor:
        return masked_sdpa(part, keys, values, _visible(keys, reach), dropout, scale)

    return _in_chunks(attend, query, key, value, documents, window, dropout, _MASKED_QUERIES // 2, keeps_one=True)


def attention_by_scores(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    window: int | None,
    dropout: float,
    scale: float | None,
    documents: torch.Tensor | None,
    cap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Attention with what SDPA lacks: a soft cap on the scores, and for each head a sink, a score with no value.

    It takes a chunk of queries at a time. The backward pass makes their scores again, so that none is kept.
    """
    factor = query.size(-1) ** -0.5 if scale is None else scale

    def attend(part: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, reach: torch.Tensor) -> torch.Tensor:
        # A KV head's queries go through one multiply, so that it is not copied for each.
        grouped = part.reshape(len(part), keys.size(1), -1, part.size(3))
        scores = (grouped @ keys.mT).view(*part.shape[:3], -1).float() * factor
        if cap is not None:
            scores = torch.tanh(scores / cap) * cap
        scores = scores.masked_fill(~_visible(keys, reach), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*part.shape[:3], 1)], -1)
        shares = F.dropout(scores.softmax(-1)[..., : keys.size(2)], dropout).to(values.dtype)
        return (shares.reshape(*grouped.shape[:3], -1) @ values).view(*part.shape[:3], -1)

    if documents is None:
        documents = torch.arange(key.size(2), device=key.device).unsqueeze(0)
    chunk = min(_MASKED_QUERIES // 4, max(_MOST_SCORES // (query.size(1) * key.size(2)), 16))
    return _in_chunks(attend, query, key, value, documents, window, dropout, chunk, keeps_one=False)


def _visible(keys: torch.Tensor, reach: torch.Tensor) -> torch.Tensor:
    """The mask of the keys that the last queries see, each as far back as its `reach`."""
    places = torch.arange(keys.size(2), device=keys.device)
    own = places[-reach.size(1) :, None]
    return (places <= own) & (places >= own - reach[:, None, :, None])


def _in_chunks(
    attend: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    documents: torch.Tensor,
    window: int | None,
    dropout: float,
    chunk: int,
    *,
    keeps_one: bool,
) -> torch.Tensor:
    """`attend` on chunks of queries, each checkpointed. With `keeps_one`, a row of a single chunk is not."""
    reach = documents if window is None else documents.clamp(max=window - 1)  # how far back each position sees
    start, outputs = key.size(2) - query.size(2), []
    for part in query.split(chunk, 2):
        first, stop = 0 if window is None else max(0, start - _rounded_up(window - 1)), start + part.size(2)
        arguments = (part, key[:, :, first:stop], value[:, :, first:stop], reach[:, start:stop])
        if (keeps_one and key.size(2) <= chunk) or not torch.is_grad_enabled():
            outputs.append(attend(*arguments))
        else:
            outputs.append(checkpoint(attend, *arguments, use_reentrant=False, preserve_rng_state=dropout > 0))
        start = stop
    return torch.cat(outputs, 2)


def _rounded_up(size: int) -> int:
    return size + -size % _MASK_ALIGNMENT
