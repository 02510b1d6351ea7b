"""What a config says about a mixture of experts and the loss that keeps them equally busy, and where they are."""

from typing import Any

from torch import nn

from devkit.models.config.architecture import model_class

_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_SWITCH_WEIGHTS, _DEEPSEEK_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight"), ("aux_loss_alpha",)
_CHOSEN = ("num_experts_per_tok", "moe_top_k", "top_k_experts", "moe_topk", "moe_k")


def _number(config: Any, names: tuple[str, ...]) -> Any:
    text = config.get_text_config(decoder=True)
    for part in (text, getattr(text, "ffn_config", None)):
        for name in names:
            if isinstance(value := getattr(part, name, None), int | float):
                return value
    return 0


def experts_per_layer(config: Any) -> int:
    """0 for a dense model."""
    count = _number(config, _COUNTS)
    return count if count > 1 and getattr(config.get_text_config(decoder=True), "is_moe", True) else 0


def experts_per_token(config: Any) -> int:
    return _number(config, _CHOSEN)


def has_deepseek_loss(config: Any) -> bool:
    """DeepSeek's configs name the weight in their own way, and mean equations 17 to 20 of arXiv 2412.19437."""
    return bool(_number(config, _DEEPSEEK_WEIGHTS)) and not _number(config, _SWITCH_WEIGHTS)


def expert_problem(config: Any, ep: int) -> str | None:
    """Why `ep` ranks cannot share this model's experts, if they cannot."""
    if ep == 1:
        return None
    if not (count := experts_per_layer(config)):
        return f"--ep {ep} shares out a mixture's experts, and this {config.model_type} model has none"
    if count % ep:
        return f"--ep {ep} does not divide the model's {count} experts ({count} / {ep} = {count / ep:.4g})"
    return None


def find_experts(model: nn.Module) -> list[Any]:
    """The modules behind transformers' experts interface that hold only stacks: one entry for each expert."""
    return [module for module in model.modules() if _is_stack_of_experts(module)]


def has_experts_interface(module: nn.Module) -> bool:
    """Whether transformers has marked it as taking hidden states, the chosen experts and their shares."""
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


def _descends_from_a_family(config: Any) -> bool:
    """transformers' own models declare their routers. Code that ships with a model, or a user's class, need not."""
    if type(config).__module__.startswith("transformers_modules"):
        return False
    return any(base.__module__.startswith("transformers.models.") for base in (model_class(config) or object).__mro__)


def choose_balance_weight(config: Any, set_by_user: set[str]) -> tuple[float, list[str]]:
    """The weight of the load-balancing loss, and what to say of it. The config is left fit for inference."""
    text = config.get_text_config(decoder=True)
    if not experts_per_layer(config):
        return 0.0, []
    if not _descends_from_a_family(config):
        return 0.0, ["note: The experts' load is balanced only as far as the model's own code does that."]
    if "output_router_logits" in set_by_user and not text.output_router_logits:
        return 0.0, []
    if getattr(text, "output_router_logits", False):  # The model would add the loss too, over each micro-batch.
        text.output_router_logits = False
    return max(0.0, float(_number(config, _SWITCH_WEIGHTS) or _number(config, _DEEPSEEK_WEIGHTS))), []
