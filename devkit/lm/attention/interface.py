"""Causal attention for planned architectures, on the backend's kernel or SDPA, over a sequence that ranks may share.

No mask function is registered beside it, so transformers builds no mask, and never asks the device about one.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, PretrainedConfig, PreTrainedModel

from backends.attention import AttentionKernel
from backends.base import Backend
from devkit.core.errors import Refusal
from devkit.core.seeds import branch_random_state
from devkit.lm.all_to_all import all_to_all
from devkit.lm.attention.sdpa import attention_by_document, attention_by_scores, plain_attention
from devkit.lm.private import set_attention_implementation
from devkit.models.config.facts import head_dim

_NAME = "devkit"
_UNSUPPORTED = ("position_bias", "indices")
Options = dict[str, Any]  # the keywords of an `AttentionKernel`, and for some families `cap` and `sinks`


def _no_branch() -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class AttentionContext:
    """How the ranks share one attention layer's work."""

    backend: Backend
    groups_heads: bool  # asked of the backend beforehand: the compiler may not be able to trace its answer
    kernel: AttentionKernel | None = None  # the backend's, from `choose_kernel`; None is the plain path
    cp_group: dist.ProcessGroup | None = None
    cp_size: int = 1
    cp_rank: int = 0
    # Gives a number for this rank, while ranks hold different heads but draw the same random numbers.
    dropout_branch: Callable[[], int | None] = _no_branch


def choose_kernel(backend: Backend, dtype: torch.dtype, config: PretrainedConfig) -> AttentionKernel | None:
    """The backend's fastest attention for this model's heads, or None if that is plain SDPA."""
    width = head_dim(config)
    return backend.attention_kernel(dtype, width) if width else None


def calls_the_interface(module: nn.Module) -> bool:
    """Whether this is an attention layer that lets its function be chosen."""
    methods = (inspect.unwrap(vars(kind)["forward"]) for kind in type(module).__mro__ if "forward" in vars(kind))
    return any("ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names for method in methods)


def can_share_attention(model: PreTrainedModel) -> bool:
    return model.is_backend_compatible() or any(map(calls_the_interface, model.modules()))


def use_shared_attention(model: PreTrainedModel, context: AttentionContext) -> None:
    """Route the model's attention through ours. A model that computes its own, or has none, is left as it is."""
    if not can_share_attention(model):
        return
    AttentionInterface.register(_NAME, _attention)
    if "devkit_own_attention" not in vars(model):
        vars(model)["devkit_own_attention"] = set_attention_implementation(model.config, _NAME)
    for module in model.modules():
        module.devkit_attention = context


def switch_attention(model: PreTrainedModel, *, on: bool) -> None:
    """Choose between our attention and the model's own, which honours the padding mask of a user's own call."""
    if "devkit_own_attention" in vars(model):
        set_attention_implementation(model.config, _NAME if on else vars(model)["devkit_own_attention"])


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
    """Attention for transformers: from [batch, heads, positions, features] to [batch, positions, heads, features]."""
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
    options: Options = {"window": sliding_window, "dropout": dropout, "scale": scaling, "documents": documents}
    if extras.get("softcap") is not None or sinks is not None:
        options.update(cap=extras.get("softcap"), sinks=sinks)
    if extras.get("devkit_block_masks"):
        options["block_masks"] = extras["devkit_block_masks"]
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
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, context: AttentionContext, options: Options
) -> torch.Tensor:
    """Ulysses attention: exchange some positions of all heads for all positions of some heads, and back."""
    copies = context.cp_size // math.gcd(key.size(1), context.cp_size)
    if copies > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    query, key, value = (_exchange(part, context, cut=1, join=2) for part in (query, key, value))
    if options.get("sinks") is not None:
        options["sinks"] = options["sinks"].chunk(context.cp_size)[context.cp_rank]
    return _exchange(_attend(query, key, value, context, options), context, cut=2, join=1)


def _attend_by_positions(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, context: AttentionContext, options: Options
) -> torch.Tensor:
    """Attention of some queries to all ranks' keys and values, for heads that do not divide.

    Later queries see more keys. For equal work, each rank swaps the second half of its own with the opposite rank's.
    """
    (kept, own_keys), (swapped, their_keys) = balanced_shapes(query.size(2), context)
    key, value = _exchange(torch.cat([key, value] * context.cp_size, 1), context, cut=1, join=2).chunk(2, 1)
    own, theirs = query.split([kept, swapped], 2)
    if kept:
        own = _attend(own, key[:, :, :own_keys], value[:, :, :own_keys], context, dict(options))
    theirs = _attend(_swap(theirs, context), key[:, :, :their_keys], value[:, :, :their_keys], context, options)
    return torch.cat([own, _swap(theirs, context)], 2)


def balanced_shapes(length: int, context: AttentionContext) -> list[tuple[int, int]]:
    """The queries and keys of a rank's two calls, where the heads do not divide. Each rank has `length` positions."""
    kept = length // 2
    return [(kept, context.cp_rank * length + kept), (length - kept, (context.cp_size - context.cp_rank) * length)]


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, context: AttentionContext, options: Options
) -> torch.Tensor:
    """One rank's attention, with the queries at the last of the keys' positions."""
    if options["window"] is not None and options["window"] >= key.size(2):
        options["window"] = None
    if options["documents"] is not None:
        options["documents"] = options["documents"][:, : key.size(2)]
    branches = options["dropout"] and context.dropout_branch() is not None
    return (_with_own_dropout if branches else _by_the_fastest_route)(context, query, key, value, **options)


def _by_the_fastest_route(context: AttentionContext, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
    is_served = "sinks" not in options or getattr(context.kernel, "takes_caps_and_sinks", False)
    kernel: Callable[..., torch.Tensor | None] | None = context.kernel if is_served else None
    mask = options.pop("block_masks", {}).get((tensors[0].size(2), tensors[1].size(2), options["window"]))
    ready: Options = {} if mask is None else {"block_mask": mask}
    output = None if kernel is None else kernel(*tensors, **options, **ready)
    if output is None and "sinks" in options:
        return attention_by_scores(*tensors, **options)
    # An accelerator would have to tell the host where the documents end, and a graph would keep those lengths.
    is_eager_cpu = not (torch.compiler.is_compiling() or context.backend.is_accelerator)
    if output is None and is_eager_cpu and options["documents"] is not None:
        output = attention_by_document(*tensors, **options, groups_heads=context.groups_heads)
    return plain_attention(*tensors, **options, groups_heads=context.groups_heads) if output is None else output


@torch.compiler.disable
def _with_own_dropout(context: AttentionContext, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
    common_seed = branch_random_state(context.backend, context.dropout_branch() or 0)
    output = _by_the_fastest_route(context, *tensors, **options)
    context.backend.seed(common_seed)
    return output


def _exchange(tensor: torch.Tensor, context: AttentionContext, *, cut: int, join: int) -> torch.Tensor:
    """Send each rank its part along `cut`, and join what arrives along `join`."""
    parts = tensor.unflatten(cut, (context.cp_size, -1)).movedim(cut, 0)
    return all_to_all(parts, context.cp_group).movedim(0, join).flatten(join, join + 1)


def _swap(tensor: torch.Tensor, context: AttentionContext) -> torch.Tensor:
    """The opposite rank's tensor, for this one's: the first rank swaps with the last, and so on."""
    splits = [len(tensor) * (rank == context.cp_size - 1 - context.cp_rank) for rank in range(context.cp_size)]
    return all_to_all(tensor, context.cp_group, splits, splits)
