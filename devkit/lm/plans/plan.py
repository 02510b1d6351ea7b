"""All that is particular to a family of models: the layers that parallelism cuts, and its quirks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from devkit.core.errors import Refusal
from devkit.lm.plans import gpt2

Weights = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Conversion:
    """The mapping to other layers than transformers gives a family, for training. Checkpoints hold ours."""

    rebuild: Callable[[PreTrainedModel], None]  # changes a model in place
    from_transformers: Callable[[Weights], dict[str, torch.Tensor]]
    to_transformers: Callable[[Weights], dict[str, torch.Tensor]]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Module names in a transformers model whose attention is causal, with or without a sliding window.

    The defaults describe Llama. `columns` and `rows` are linear layers, named from within a block: the first kind is
    cut by output feature, and feeds the second, which is cut by input feature. A block may lack some of them. `fused`
    are the columns whose output is several parts, one after the other: queries, keys and values, or gate and up.

    `decoder` is the module whose `last_hidden_state` goes straight to the head. Without it the whole model is called,
    and left when it reaches the head.

    `first_stage` and `last_stage` are the modules outside the blocks that --pp gives to those stages, beside the
    embeddings, the final norm and the head.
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
    decoder: str | None = None
    conversion: Conversion | None = None
    fused: tuple[str, ...] = ()
    first_stage: tuple[str, ...] = ()
    last_stage: tuple[str, ...] = ()

    def blocks_of(self, model: nn.Module) -> list[nn.Module]:
        return list(cast(nn.ModuleList, model.get_submodule(self.blocks)))

    def within(self, block: nn.Module) -> "Plan":
        """The plan with only the layers that this block has. An MoE's first blocks, for one, may be dense."""
        names = {name for name, _ in block.named_modules()}
        columns, rows, fused = (
            tuple(name for name in named if name in names) for named in (self.columns, self.rows, self.fused)
        )
        return replace(self, columns=columns, rows=rows, fused=fused)


_WRITTEN = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], Plan(decoder="model")),
    "gpt2": Plan(
        blocks="transformer.h",
        final_norm="transformer.ln_f",
        columns=("attn.c_attn.query", "attn.c_attn.key", "attn.c_attn.value", "mlp.c_fc"),
        rows=("attn.c_proj", "mlp.c_proj"),
        decoder="transformer",
        conversion=Conversion(gpt2.use_linear_layers, gpt2.from_transformers, gpt2.to_transformers),
    ),
}
_PLANS = dict(_WRITTEN)


def register_plan(model_type: str, plan: Plan) -> None:
    """Use this plan, and derive none, for models whose config has this `model_type`. Call it on every rank."""
    if plan.conversion is None and model_type in _PLANS:  # A family's stored names do not change with its plan.
        plan = replace(plan, conversion=_PLANS[model_type].conversion)
    _PLANS[model_type] = plan


def find_plan(config: PretrainedConfig) -> Plan | None:
    """The family's written or registered plan, which every layout uses. `choose_plan` may derive one for others."""
    return _PLANS.get(config.model_type)


def is_built_in(plan: Plan | None) -> bool:
    return any(plan is written for written in _WRITTEN.values())


def check_plan(model: PreTrainedModel, plan: Plan) -> None:
    names = {name for name, _ in model.named_modules()}
    outside = (plan.blocks, plan.final_norm, plan.decoder or "", *plan.first_stage, *plan.last_stage)
    missing = [name for name in outside if name not in names]
    if not missing:
        inside = {name for block in plan.blocks_of(model) for name, _ in block.named_modules()}
        missing = [f"{plan.blocks}.0.{name}" for name in (*plan.columns, *plan.rows, *plan.fused) if name not in inside]
    if missing:
        raise Refusal(f"The plan for {model.config.model_type} names {missing[0]}, which the model lacks. Correct it.")


def rebuild_layers(model: PreTrainedModel) -> None:
    """Give a transformers model the layers that devkit trains and stores. Most families keep their own."""
    _conversion(model.config).rebuild(model)


def from_transformers(config: PretrainedConfig, weights: Weights) -> dict[str, torch.Tensor]:
    """transformers' weights, under the names and in the shapes that devkit trains."""
    return _conversion(config).from_transformers(weights)


def to_transformers(config: PretrainedConfig, weights: Weights) -> dict[str, torch.Tensor]:
    """The reverse of `from_transformers`."""
    return _conversion(config).to_transformers(weights)


def _conversion(config: PretrainedConfig) -> Conversion:
    return (find_plan(config) or Plan()).conversion or Conversion(lambda model: None, dict, dict)
