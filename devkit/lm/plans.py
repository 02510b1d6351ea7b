"""Where an architecture keeps the layers that tensor, context and pipeline parallelism cut."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Module names in a transformers model whose attention is causal, with or without a sliding window.

    The defaults describe Llama. `columns` and `rows` are linear layers, named from within a block: the first kind is
    cut by output feature, and feeds the second, which is cut by input feature.
    """

    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    columns: tuple[str, ...] = (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    )
    rows: tuple[str, ...] = ("self_attn.o_proj", "mlp.down_proj")


_PLANS = {
    "llama": Plan(),
    "mistral": Plan(),
    "qwen2": Plan(),
    "qwen3": Plan(),
    "gpt2": Plan(
        blocks="transformer.h",
        final_norm="transformer.ln_f",
        columns=("attn.c_attn.query", "attn.c_attn.key", "attn.c_attn.value", "mlp.c_fc"),
        rows=("attn.c_proj", "mlp.c_proj"),
    ),
}


def register_plan(model_type: str, plan: Plan) -> None:
    """Let models whose config has this `model_type` use --tp, --cp and --pp. Call it on every rank."""
    _PLANS[model_type] = plan


def find_plan(config: Any) -> Plan | None:
    return _PLANS.get(config.model_type)


def planned_model_types() -> list[str]:
    return sorted(_PLANS)
