"""How large a model is, and how much arithmetic a token costs it."""

from contextlib import suppress

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from devkit.core.errors import Refusal
from devkit.models.config import facts
from devkit.models.config.overrides import apply_overrides

_MOST_LAYERS_BUILT = 192
_FEW_LAYERS = 24  # a multiple of the usual patterns of layers


def shallow_copy(config: PreTrainedConfig) -> tuple[PreTrainedConfig, float]:
    """A config that is quick to build, and how many times as many layers the real one has.

    Even without memory, thousands of layers take a minute.
    """
    layers = len(facts.layer_configs(config))
    if layers > _MOST_LAYERS_BUILT:
        with suppress(Refusal):
            return apply_overrides(config, [f"num_hidden_layers={_FEW_LAYERS}"]), layers / _FEW_LAYERS
    return config, 1


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def flops_per_token(model: PreTrainedModel, seq_len: int) -> float:
    """The FLOPs of a token's two passes: 6 for each weight that multiplies it, and attention unmasked."""
    experts, top_k, weights = facts.expert_matrices(model), facts.experts_per_token(model.config), 0.0
    for name, module in model.named_modules():
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            if weight in experts and top_k and "shared" not in name:
                weights += weight.numel() * top_k / experts[weight]
            elif weight.dim() >= 2:
                weights += weight.numel()
    return 6 * weights + 12 * sum(map(attention_width, facts.layer_configs(model.config))) * seq_len


def head_cost(model: PreTrainedModel, seq_len: int) -> float:
    """The head's FLOPs as a multiple of the mean block's. Causal attention skips half of the scores."""
    head = 6 * model.get_output_embeddings().weight.numel()
    return head * len(facts.layer_configs(model.config)) / (flops_per_token(model, seq_len // 2) - head)


def attention_width(config: PreTrainedConfig) -> int:
    """The features of all heads together: the mean of the scores' product and the values'."""
    return facts.attention_heads(config) * (facts.head_dim(config) + facts.value_head_dim(config)) // 2
