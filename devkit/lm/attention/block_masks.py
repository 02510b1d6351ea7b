"""FlexAttention's block masks, made once for a micro-batch and not in each layer."""

import functools
import inspect

import torch
from torch import nn
from torch.nn.attention.flex_attention import BlockMask

from backends.flex import FlexAttention, causal_block_mask
from devkit.lm.attention.interface import balanced_shapes
from devkit.models.config.facts import attention_heads, layer_configs, number

Shape = tuple[int, int, int | None]  # queries, keys and window


class BlockMasks:
    """The masks that a model's layers will ask for, by its config. A layer that finds none makes its own."""

    def __init__(self, model: nn.Module, tp: int) -> None:
        config = vars(model)["config"]
        self._model, self._heads = model, attention_heads(config) // tp
        self._windows: set[int | None] = {int(number(config, "sliding_window")) or None}
        if "full_attention" in (getattr(layer_configs(config)[0], "layer_types", None) or ()):
            self._windows.add(None)
        has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
        self._changes_scores = has_sinks or bool(number(config, "attn_logit_softcapping"))
        self._is_passed_on = any(
            each.kind is each.VAR_KEYWORD for each in inspect.signature(model.forward).parameters.values()
        )
        self._without_documents = functools.cache(causal_block_mask)

    def of(self, tokens: torch.Tensor, documents: torch.Tensor | None) -> dict[Shape, BlockMask]:
        """The masks for this rank's `tokens`. `documents` covers the whole rows."""
        context = vars(self._model).get("devkit_attention")
        if not (self._is_passed_on and context and isinstance(context.kernel, FlexAttention)):
            return {}
        shapes = [(tokens.size(1) * context.cp_size,) * 2]  # The ranks exchange heads, and attend over whole rows.
        if self._heads % context.cp_size:
            shapes = balanced_shapes(tokens.size(1), context)
        make = self._without_documents if documents is None else causal_block_mask
        is_special = documents is not None or self._changes_scores
        return {
            (queries, keys, window): make(
                queries, keys, window, None if documents is None else documents[:, :keys].int(), tokens.device
            )
            for queries, keys in shapes
            for window in {each if each and each < keys else None for each in self._windows}
            if queries and context.kernel.serves(queries, keys, window, is_special=is_special)
        }
