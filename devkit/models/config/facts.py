"""Facts about a model that families name in different ways. Every other module asks here.

Each function takes a whole config or one of `layer_configs`. Where layers differ, a size is the largest.
"""

from torch import nn
from transformers import PreTrainedConfig

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
TOP_K_FIELDS = ("num_experts_per_tok", "num_experts_per_token", "moe_top_k", "top_k_experts", "moe_topk", "moe_k")


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The language model's part of a config, which for most models is all of it."""
    return config.get_text_config(decoder=True)


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """A config for each layer of the language model."""
    text = text_config(config)
    if getattr(text, "is_heterogeneous", False):
        return list(text.per_layer_config)
    return [text] * getattr(text, "num_hidden_layers", 1)


def number(config: PreTrainedConfig, *names: str) -> float:
    """The value of the first of these fields that holds a number or a list of them, or 0."""
    layers = layer_configs(config) if getattr(text := text_config(config), "is_heterogeneous", False) else [text]
    parts = [part for layer in layers for part in (layer, getattr(layer, "ffn_config", None))]  # DBRX nests its MoE's.
    for name in names:
        found = [getattr(part, name, None) for part in parts]
        values = [value for each in found for value in (each if isinstance(each, list) else [each])]
        if numbers := [value for value in values if isinstance(value, int | float)]:
            return max(numbers)
    return 0


def max_positions(config: PreTrainedConfig) -> int | None:
    """The longest sequence that the model takes, or None if it has no limit."""
    return max(int(number(config, "max_position_embeddings", "max_seq_len")), 0) or None


def attention_heads(config: PreTrainedConfig) -> int:
    """The number of query heads, or 0 for a model without attention."""
    return int(number(config, "num_attention_heads"))


def kv_heads(config: PreTrainedConfig) -> int:
    """The number of key and value heads."""
    return int(number(config, "num_key_value_heads")) or attention_heads(config)


def head_dim(config: PreTrainedConfig) -> int:
    """The width of a query or key head, or 0 for a model without attention."""
    heads = attention_heads(config)
    # With latent attention, `head_dim` is only the rotary part.
    return heads and int(number(config, "qk_head_dim", "head_dim") or number(config, "hidden_size") // heads)


def value_head_dim(config: PreTrainedConfig) -> int:
    """The width of a value head, which is that of a head's output."""
    return int(number(config, "v_head_dim")) or head_dim(config)


def experts_per_layer(config: PreTrainedConfig) -> int:
    """The number of routed experts in an MoE layer, or 0 for a dense model."""
    count = int(number(config, *_EXPERT_COUNTS))
    return count if count > 1 and getattr(text_config(config), "is_moe", True) else 0


def experts_per_token(config: PreTrainedConfig) -> int:
    """The router's top-k, or 0 for a dense model."""
    return int(number(config, *TOP_K_FIELDS))


def expert_matrices(model: nn.Module) -> dict[nn.Parameter, int]:
    """Each weight that stacks a matrix for each of several experts, with their number."""
    found = {}
    for path, module in model.named_modules():
        if "expert" in f"{path} {type(module).__name__}".lower():
            for weight in module.parameters(recurse=False):
                if weight.dim() == 3:
                    found[weight] = len(weight)
                elif weight.dim() == 2 and isinstance(count := getattr(module, "moe_num_experts", None), int):
                    found[weight] = count  # DBRX joins them by their rows.
    return found


def is_router(parent: nn.Module, name: str) -> bool:
    """Whether the child of this name chooses among its parent's experts."""
    return name in ("gate", "router") and hasattr(parent, "experts")
