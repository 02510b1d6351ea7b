"""CUDA's FlashAttention operators on the CPU, so that torch's own autograd and compiler rules for them run for real."""

import functools

import torch


@functools.cache
def install_flash_attention():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    return library  # The cache keeps it, and so its kernels, alive.


def _weights(query, key, seed, dropout, is_causal, scale=None, window_size_left=None, window_size_right=None):
    """Each query's probabilities, and what dropout multiplies them by. The last query stands at the last key."""
    queries, keys = query.size(2), key.size(2)
    behind = torch.arange(keys - queries, keys).unsqueeze(1) - torch.arange(keys)
    hidden = torch.zeros_like(behind, dtype=torch.bool)
    if window_size_left is not None and window_size_left >= 0:
        hidden |= behind > window_size_left
    if is_causal or (window_size_right is not None and window_size_right >= 0):
        hidden |= -behind > (0 if is_causal else window_size_right)
    scores = (query @ key.mT * (scale or query.size(3) ** -0.5)).masked_fill(hidden, -torch.inf)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed))
    return scores.softmax(3), (draws >= dropout) / (1 - dropout), scores.logsumexp(3)


def _by_heads(heads, *tensors):
    assert all(tensor.stride(3) == 1 for tensor in tensors), "the features must be contiguous"
    return [tensor.float().repeat_interleave(heads // tensor.size(2), 2).transpose(1, 2) for tensor in tensors]


def _forward(query, key, value, starts, key_starts, queries, keys, dropout, is_causal, debug, **options):
    assert query.dtype == key.dtype == value.dtype and starts is key_starts is None
    seed = int(torch.randint(2**62, ())) if dropout else 0
    q, k, v = _by_heads(query.size(2), query, key, value)
    weights, kept, logsumexp = _weights(q, k, seed, dropout, is_causal, **options)
    output = torch.empty_like(query).copy_((weights * kept @ v).transpose(1, 2))
    state = torch.tensor([seed, 0]).view(torch.uint64)
    return output, logsumexp.contiguous(), state, torch.empty((), dtype=torch.uint64), query.new_empty(0)


def _backward(
    errors, query, key, value, output, logsumexp, _, __, ___, ____, dropout, is_causal, state, unused, **options
):
    q, k, v, errors = _by_heads(query.size(2), query, key, value, errors.contiguous())
    weights, kept, _ = _weights(q, k, int(state.view(torch.int64)[0]), dropout, is_causal, **options)
    of_weights = errors @ v.mT * kept
    of_scores = weights * (of_weights - (weights * of_weights).sum(3, keepdim=True))
    of_scores *= options.get("scale") or q.size(3) ** -0.5
    gradients = of_scores @ k, of_scores.mT @ q, (weights * kept).mT @ errors
    return tuple(
        torch.empty_like(like).copy_(gradient.unflatten(1, (like.size(2), -1)).sum(2).transpose(1, 2))
        for like, gradient in zip((query, key, value), gradients, strict=True)
    )
