"""What a config says about a mixture of experts and the loss that keeps its experts equally busy."""

from typing import Any

from devkit.models.architecture import model_class

_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
_CHOSEN = ("num_experts_per_tok", "moe_top_k", "top_k_experts")


def _number(config: Any, names: tuple[str, ...]) -> Any:
    text = config.get_text_config(decoder=True)
    for part in (text, getattr(text, "ffn_config", None)):
        for name in names:
            if isinstance(value := getattr(part, name, None), int | float):
                return value
    return 0


def experts_per_token(config: Any) -> int:
    return _number(config, _CHOSEN)


def _descends_from_a_family(config: Any) -> bool:
    """transformers' own models declare their routers. Code that ships with a model, or a user's class, need not."""
    if type(config).__module__.startswith("transformers_modules"):
        return False
    return any(base.__module__.startswith("transformers.models.") for base in (model_class(config) or object).__mro__)


def choose_balance_weight(config: Any, set_by_user: set[str]) -> tuple[float, list[str]]:
    """The weight of the load-balancing loss, and what to say of it. The config is left fit for inference."""
    text = config.get_text_config(decoder=True)
    if _number(config, _COUNTS) < 2 or not getattr(text, "is_moe", True):
        return 0.0, []
    weight = float(_number(config, _WEIGHTS))
    if not _descends_from_a_family(config):
        return 0.0, ["note: The experts' load is balanced only as far as the model's own code does that."]
    if "output_router_logits" in set_by_user and not text.output_router_logits:
        return 0.0, ["warning: The experts' load is not balanced, because of --model-set output_router_logits=false."]
    if getattr(text, "output_router_logits", False):  # The model would add the loss too, over each micro-batch.
        text.output_router_logits = False
    if weight <= 0:
        return 0.0, ["warning: The experts' load is not balanced: the config gives the router's loss no weight."]
    return weight, [f"note: The experts' load is balanced within each sequence, by a loss of weight {weight:g}."]
