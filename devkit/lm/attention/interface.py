"""Causal attention for planned architectures, on the backend's kernel or SDPA, over a sequence that ranks may share.

No mask function is registered beside it, so transformers builds no mask, and never asks the device about one.
"""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, PretrainedConfig

from backends.attention import AttentionKernel
from backends.base import Backend
from devkit.core.errors import Refusal
from devkit.core.seeds import branch_random_state
from devkit.lm.attention.sdpa import attention_by_document, attention_by_scores, plain_attention

_NAME = "devkit"
_UNSUPPORTED = ("position_bias", "indices")


@dataclass(frozen=True, kw_only=True)
class AttentionContext:
    """How the ranks share one attention layer's work."""

    backend: Backend
    groups_heads: bool  # asked of the backend beforehand: the compiler may not be able to trace its answer
    kernel: AttentionKernel | None = None  # the backend's, from `choose_kernel`; None is the plain path
    cp_group: dist.ProcessGroup | None = None
    cp_size: int = 1
    cp_rank: int = 0
    dropout_branch: int | None = None  # set where ranks hold different heads but draw the same random numbers


@dataclass(frozen=True, kw_only=True)
class _Options:
    """What a layer asks of its attention."""

    dropout: float
    scale: float | None
    window: int | None
    documents: torch.Tensor | None
    cap: float | None
    sinks: torch.Tensor | None  # one for each query head


def choose_kernel(backend: Backend, dtype: torch.dtype, config: PretrainedConfig) -> AttentionKernel | None:
    """The backend's fastest attention for this model's heads, or None if that is plain SDPA."""
    text = config.get_text_config(decoder=True)
    layers = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]
    if not getattr(layers[0], "num_attention_heads", None):
        return None
    return backend.attention_kernel(dtype, max(map(_head_width, layers)))


def _head_width(config: Any) -> int:
    width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    return width or config.hidden_size // config.num_attention_heads


def calls_the_interface(module: nn.Module) -> bool:
    """Whether this is an attention layer that lets its function be chosen."""
    methods = (inspect.unwrap(vars(kind)["forward"]) for kind in type(module).__mro__ if "forward" in vars(kind))
    return any("ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names for method in methods)


def can_share_attention(model: Any) -> bool:
    return model._supports_attention_backend or any(map(calls_the_interface, model.modules()))


def use_shared_attention(model: Any, context: AttentionContext) -> None:
    """A model that computes its attention by itself, or has none, is left as it is."""
    if not can_share_attention(model):
        return
    AttentionInterface.register(_NAME, _attention)
    model.config._attn_implementation = _NAME
    for module in model.modules():
        module.devkit_attention = context


def as_mask(documents: torch.Tensor) -> torch.Tensor:
    """Each token's position in its document, as the argument that every model hands to its attention.

    transformers takes a mask of four dimensions as ready made, and passes it on untouched.
    """
    return documents.to(torch.int32)[:, None, None]


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,  # Some families pass it by this name.
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, positions, features], and returns [batch, positions, heads, features]."""
    mask, documents = attention_mask, None
    if mask is not None and mask.dtype == torch.int32 and mask.shape[1:3] == (1, 1):  # from `as_mask`
        documents, mask = mask[:, 0, 0], None
    if mask is not None or extras.get("is_causal") is False or any(extras.get(x) is not None for x in _UNSUPPORTED):
        raise Refusal(
            f"{type(module).__name__} needs more than causal attention with a window, a cap and sinks, so a plan "
            "cannot describe it. Train it without a plan, with --dp-mode fsdp to save memory."
        )
    context: Any = module.devkit_attention
    # Rotary embeddings promote to fp32 under autocast. SDPA would cast down anyway, so do it before any exchange.
    query, key = query.to(value.dtype), key.to(value.dtype)
    sinks = extras.get("s_aux")
    if sinks is not None and len(sinks) != query.size(1):  # --tp has cut the heads.
        heads: Any = module.devkit_heads
        sinks = sinks[heads[0] : heads[1]]
    width = value.size(3)
    if width != query.size(3):  # Latent attention. Fused kernels take one width, and zeros change no product.
        scaling = query.size(3) ** -0.5 if scaling is None else scaling
        widest = max(width, query.size(3))
        query, key, value = (F.pad(part, (0, widest - part.size(3))) for part in (query, key, value))
    options = _Options(
        dropout=dropout,
        scale=scaling,
        window=sliding_window,
        documents=documents,
        cap=extras.get("softcap"),
        sinks=sinks,
    )
    if context.cp_size == 1:
        output = _attend(query, key, value, context, options)
    elif query.size(1) % context.cp_size == 0:
        output = _attend_by_heads(query, key, value, context, options)
    else:
        output = _attend_by_positions(query, key, value, context, options)
    if output.size(3) != width:
        output = output[..., :width]
    return output.transpose(1, 2).contiguous(), None


def _attend_by_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, context: AttentionContext, options: _Options
) -> torch.Tensor:
    """Ulysses: trade some positions of all heads for all positions of some heads, and back."""
    copies = context.cp_size // math.gcd(key.size(1), context.cp_size)
    if copies > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    query, key, value = (_exchange(part, context, cut=1, join=2) for part in (query, key, value))
    if options.sinks is not None:
        options = replace(options, sinks=options.sinks.chunk(context.cp_size)[context.cp_rank])
    return _exchange(_attend(query, key, value, context, options), context, cut=2, join=1)


def _attend_by_positions(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, context: AttentionContext, options: _Options
) -> torch.Tensor:
    """Where heads do not divide, each rank keeps its queries and gathers everyone's keys and values."""
    seen = (context.cp_rank + 1) * query.size(2)
    both = _exchange(torch.cat([key, value] * context.cp_size, 1), context, cut=1, join=2)
    key, value = both[:, :, :seen].chunk(2, 1)
    return _attend(query, key, value, context, options)


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, context: AttentionContext, options: _Options
) -> torch.Tensor:
    """The queries stand at the last of the keys' positions."""
    window, documents = options.window, options.documents
    if window is not None and window >= key.size(2):
        window = None
    if documents is not None:
        documents = documents[:, : key.size(2)]
    arguments: dict[str, Any] = {
        "window": window,
        "dropout": options.dropout,
        "scale": options.scale,
        "documents": documents,
    }
    if options.cap is not None or options.sinks is not None:
        arguments.update(cap=options.cap, sinks=options.sinks)
    attend = _with_own_dropout if options.dropout and context.dropout_branch is not None else _by_the_fastest_route
    return attend(context, query, key, value, **arguments)


def _by_the_fastest_route(context: AttentionContext, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
    if "sinks" in options:
        return attention_by_scores(*tensors, **options)
    output = None if context.kernel is None else context.kernel(*tensors, **options)
    # An accelerator would have to tell the host where the documents end, and a graph would keep those lengths.
    is_eager_cpu = tensors[0].is_cpu and not (torch.compiler.is_compiling() or context.backend.compiles_by_default)
    if output is None and is_eager_cpu and options["documents"] is not None:
        output = attention_by_document(*tensors, **options, groups_heads=context.groups_heads)
    return plain_attention(*tensors, **options, groups_heads=context.groups_heads) if output is None else output


@torch.compiler.disable
def _with_own_dropout(context: AttentionContext, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
    common_seed = branch_random_state(context.backend, context.dropout_branch or 0)
    output = _by_the_fastest_route(context, *tensors, **options)
    context.backend.seed(common_seed)
    return output


def _exchange(tensor: torch.Tensor, context: AttentionContext, *, cut: int, join: int) -> torch.Tensor:
    """Send each rank its part along `cut`, and join what arrives along `join`."""
    parts = tensor.unflatten(cut, (context.cp_size, -1)).movedim(cut, 0)
    return _AllToAll.apply(parts, context.cp_group).movedim(0, join).flatten(join, join + 1)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        return _all_to_all(parts, group)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _all_to_all(gradients, ctx.group), None


def _all_to_all(parts: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    parts = parts.contiguous()
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=group)
    # torch 2.11's compiler drops, in silence, the gradient of a result that was written in place.
    return received.clone() if torch.compiler.is_compiling() else received
