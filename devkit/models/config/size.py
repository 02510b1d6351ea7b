"""How large a model is, and how much arithmetic a token costs it."""

from contextlib import suppress
from typing import Any

from torch import nn

from devkit.core.errors import Refusal
from devkit.models.config.overrides import apply_overrides

_MOST_LAYERS_BUILT = 192
_FEW_LAYERS = 24  # a multiple of the usual patterns of layers


def shallow_copy(config: Any) -> tuple[Any, float]:
    """A config that is quick to build, and how many times as many layers the real one has.

    Even without memory, thousands of layers take a minute.
    """
    layers = getattr(config.get_text_config(decoder=True), "num_hidden_layers", 0)
    if layers > _MOST_LAYERS_BUILT:
        with suppress(Refusal):
            return apply_overrides(config, [f"num_hidden_layers={_FEW_LAYERS}"]), layers / _FEW_LAYERS
    return config, 1


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def flops_per_token(model: Any, seq_len: int) -> float:
    """Forward and backward, by the usual count: 6 for each weight in a matrix multiply, and attention unmasked."""
    config = model.config.get_text_config()
    experts_used = getattr(config, "num_experts_per_tok", None) or 0
    weights = 0.0
    for name, module in model.named_modules():
        if not isinstance(module, nn.Embedding):
            for weight in module.parameters(recurse=False):
                if weight.dim() == 3 and experts_used and "experts" in name:
                    weights += weight[0].numel() * experts_used
                elif weight.dim() >= 2:
                    weights += weight.numel()
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else None
    widths = map(attention_width, layers or [config] * getattr(config, "num_hidden_layers", 0))
    return 6 * weights + 12 * sum(widths) * seq_len


def attention_width(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 0)
    return heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
