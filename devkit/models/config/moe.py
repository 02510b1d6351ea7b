"""The weight of an MoE's load-balancing loss, and the experts that expert parallelism can share out."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from devkit.models.config.architecture import model_class
from devkit.models.config.facts import experts_per_layer, number, text_config

_SWITCH_WEIGHTS, _DEEPSEEK_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight"), ("aux_loss_alpha",)


def has_deepseek_loss(config: PreTrainedConfig) -> bool:
    """Whether the config names the weight as DeepSeek's do, which mean equations 17 to 20 of arXiv 2412.19437."""
    return bool(number(config, *_DEEPSEEK_WEIGHTS)) and not number(config, *_SWITCH_WEIGHTS)


def expert_problem(config: PreTrainedConfig, ep: int) -> str | None:
    """Why `ep` ranks cannot share this model's experts, if they cannot."""
    if ep == 1:
        return None
    if not (count := experts_per_layer(config)):
        return f"--ep {ep} shares out an MoE's experts, and this {config.model_type} model has none"
    if count % ep:
        return f"--ep {ep} does not divide the model's {count} experts ({count} / {ep} = {count / ep:.4g})"
    return None


def find_experts(model: nn.Module) -> list[Any]:
    """The modules behind transformers' experts interface that hold only stacks: one entry for each expert."""
    return [module for module in model.modules() if _is_stack_of_experts(module)]


def has_experts_interface(module: nn.Module) -> bool:
    """Whether transformers has marked it as taking hidden states, the top-k experts and their routing weights."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "num_experts"))


def _is_stack_of_experts(module: Any) -> bool:
    if not has_experts_interface(module):
        return False
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    if module.has_bias:
        names += [f"{name}_bias" for name in names]
    weights = dict(module.named_parameters())
    if weights.keys() != set(names) or getattr(module, "has_post_expert_norm", False):
        return False
    return all(len(weight) == module.num_experts for weight in weights.values())


def _descends_from_a_family(config: PreTrainedConfig) -> bool:
    """Whether the class is or extends one of transformers' own, which declare their routers."""
    if type(config).__module__.startswith("transformers_modules"):
        return False
    return any(base.__module__.startswith("transformers.models.") for base in (model_class(config) or object).__mro__)


def choose_balance_weight(config: PreTrainedConfig, set_by_user: set[str]) -> tuple[float, list[str]]:
    """The weight of the load-balancing loss, and what to say of it. The config is left fit for inference."""
    text = text_config(config)
    if not experts_per_layer(config):
        return 0.0, []
    if not _descends_from_a_family(config):
        return 0.0, ["note: The experts' load is balanced only as far as the model's own code does that."]
    if "output_router_logits" in set_by_user and not text.output_router_logits:
        return 0.0, []
    if getattr(text, "output_router_logits", False):  # The model would add the loss too, over each micro-batch.
        text.output_router_logits = False
    return max(0.0, float(number(config, *_SWITCH_WEIGHTS) or number(config, *_DEEPSEEK_WEIGHTS))), []
