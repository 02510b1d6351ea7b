"""Which layers LoRA adapts, in peft's terms and on transformers' own model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from devkit.config.settings import ModelOptions
from devkit.core.errors import Refusal, did_you_mean
from devkit.core.extras import require_extra
from devkit.models import hide_torchao
from devkit.models.config.facts import is_router
from devkit.models.config.moe import find_experts
from devkit.runtime.blocks import find_blocks
from devkit.runtime.ties import tied_names

ALL_LINEAR = "all-linear"  # peft's word for the default
PEFT_NAME = "default"  # of the one adapter in each of peft's layers
# Inkling's. peft applies transformers' renaming of stored weights to their adapters, and then does not find them.
_MISREAD_BY_PEFT = ("sconv.weight_proj", "convolution.weight_proj")
_HARMLESS_RANK = 1024  # so that a real model's command can be tried on a minute one


@dataclass(frozen=True, kw_only=True)
class Adapters:
    """What peft needs to make a run's adapters again. The run stores it."""

    rank: int
    alpha: float
    targets: tuple[str, ...]  # peft's `target_modules`
    is_transposed: bool  # GPT-2's Conv1D stores its weight by input feature
    experts: tuple[str, ...] = ()  # peft's `target_parameters`: stacks of routed experts, in the model's order
    # Of the layers and stacks that have their own in an adapter that peft has made, by their whole names.
    ranks: Mapping[str, int] = field(default_factory=dict)
    alphas: Mapping[str, float] = field(default_factory=dict)

    def peft_config(self, base: str | None = None) -> Any:
        return import_peft().LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base,
            r=self.rank,
            lora_alpha=int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            target_modules=list(self.targets),
            target_parameters=list(self.experts) or None,
            rank_pattern=dict(self.ranks),
            alpha_pattern=dict(self.alphas),
            fan_in_fan_out=self.is_transposed,
        )

    def peft_layers(self, template: PreTrainedModel) -> dict[str, Any]:
        """peft's layers, once it has adapted this model on the meta device. See `inject_adapters`."""
        try:
            return inject_adapters(self.peft_config(), template)
        except ValueError as error:
            raise Refusal(f"peft cannot adapt these layers: {error} Name others with --lora-targets.") from None

    def to_peft(self, trained: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """A run's weights under peft's names and in its shapes. It wraps the experts once more for each stack."""
        weights = dict(trained)
        for place, stack in enumerate(self.experts):
            owner = stack.rpartition(".")[0]
            wrapper = owner + ".base_layer" * sum(name.startswith(f"{owner}.") for name in self.experts[place + 1 :])
            down, up = map(weights.pop, self.factor_names(stack))
            weights[f"{wrapper}.lora_A.weight"] = down.flatten(0, 1)
            weights[f"{wrapper}.lora_B.weight"] = up.permute(1, 2, 0).flatten(1).contiguous()
        return weights

    def factor_names(self, adapted: str) -> tuple[str, str]:
        """What a run calls A and B of a layer or a stack of experts."""
        if adapted in self.experts:
            owner, _, key = adapted.rpartition(".")
            adapted = f"{owner}.{key}_lora"
        return f"{adapted}.lora_A.weight", f"{adapted}.lora_B.weight"


def inject_adapters(config: Any, template: PreTrainedModel) -> dict[str, Any]:
    """Have peft adapt a model on the meta device. Returns its layers, by the layer or the weight that each adapts."""
    peft, layers = import_peft(), {}
    peft.inject_adapter_in_model(config, template, PEFT_NAME, low_cpu_mem_usage=True)
    for name, layer in template.named_modules():
        if isinstance(layer, peft.tuners.lora.ParamWrapper):
            layers[f"{name.replace('.base_layer', '')}.{layer.parameter_name}"] = layer
        elif isinstance(layer, peft.tuners.lora.LoraLayer):
            layers[name] = layer
    return layers


def factors_of(peft_layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A and B. peft joins the experts' into two matrices, and here each expert has its own entry in a stack."""
    down, up = (factor[PEFT_NAME].weight.detach() for factor in (peft_layer.lora_A, peft_layer.lora_B))
    if (experts := getattr(peft_layer, "num_experts", None)) is None:
        return down, up
    return down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1)


def import_peft() -> ModuleType:
    require_extra("lora", "peft", "LoRA")
    hide_torchao("peft.import_utils")
    return import_module("peft")


def choose_matrices(template: PreTrainedModel, settings: ModelOptions) -> dict[str, torch.Size]:
    """The shape of each linear layer and each stack of routed experts that --lora-targets names.

    As in peft, a target is the end of a name.
    """
    if not settings.pretrained:
        raise Refusal(
            "--lora-rank freezes the model's weights, which are random without --pretrained. Add --pretrained, or "
            "drop --lora-rank to train from scratch."
        )
    layers, stacks = adaptable_layers(template), adaptable_experts(template)
    if not layers:
        raise Refusal(f"{template.config.model_type} has no linear layer in a block for LoRA. Drop --lora-rank.")
    chosen = set()
    for target in [name.strip() for word in settings.lora_targets for name in word.split(",")] or [ALL_LINEAR]:
        if target == ALL_LINEAR:
            chosen |= {name for name in layers if not _is_named(name, _MISREAD_BY_PEFT)}
            continue
        # Where dense layers have a down_proj too, that name means them alone.
        named = [name for name in layers if _is_named(name, [target])] or [
            name for name in stacks if _is_named(name, [target]) or _is_named(name.rpartition(".")[0], [target])
        ]
        if not named:
            raise _unknown_target(template, target, layers, stacks)
        chosen.update(named)
    shapes = {name: layer.weight.shape for name, layer in layers.items() if name in chosen}
    shapes |= {name: template.get_parameter(name).shape for name in stacks if name in chosen}
    full_rank = max(min(shape[-2:]) for shape in shapes.values())
    if (settings.lora_rank or 0) > max(full_rank, _HARMLESS_RANK):
        raise Refusal(
            f"--lora-rank {settings.lora_rank} only costs memory: no layer that is adapted has a rank above "
            f"{full_rank}. Give at most that, such as 16, or drop --lora-rank to train every weight."
        )
    return shapes


def choose_adapters(template: PreTrainedModel, settings: ModelOptions) -> Adapters:
    assert settings.lora_rank
    shapes = choose_matrices(template, settings)
    layers = {name: template.get_submodule(name) for name, shape in shapes.items() if len(shape) == 2}
    targets = sorted({name.rpartition(".")[2] for name in layers})
    # peft would also take a vision tower's q_proj, or the experts' down_proj, for one of these.
    others = [name for name, _ in (*template.named_modules(), *template.named_parameters()) if name not in layers]
    if any(_is_named(name, targets) for name in others):
        targets = list(layers)
    return Adapters(
        rank=settings.lora_rank,
        alpha=settings.lora_alpha or 2 * settings.lora_rank,
        targets=tuple(targets),
        is_transposed=any(isinstance(layer, Conv1D) for layer in layers.values()),
        experts=tuple(name for name in shapes if name not in layers),
    )


def vocabulary_layers(model: PreTrainedModel) -> dict[str, Any]:
    """The embedding and then the head, by name."""
    names = {module: name for name, module in model.named_modules()}
    return {names[layer]: layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer}


def vocabulary_weights(model: PreTrainedModel) -> set[nn.Parameter]:
    """The weights with a row for each token."""
    return {weight for layer in vocabulary_layers(model).values() for weight in layer.parameters()}


def _is_named(name: str, targets: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)


def adaptable_layers(template: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """The linear layers that the language model's blocks call, by name."""
    shared = {name for names in tied_names(template) for name in names}  # Two adapters cannot merge into one weight.
    layers = {}
    for prefix, block in find_blocks(template).items():
        for path, parent in block.named_modules(prefix=prefix):
            for name, layer in parent.named_children():
                if not isinstance(layer, nn.Linear | Conv1D) or not layer.weight.requires_grad:
                    continue
                # A state-space mixer hands these weights to its kernel, and does not call the layers.
                is_read_directly = name in ("out_proj", "dt_proj") and hasattr(parent, "conv1d")
                if not (is_read_directly or is_router(parent, name) or f"{path}.{name}.weight" in shared):
                    layers[f"{path}.{name}"] = layer
    return layers


def adaptable_experts(template: PreTrainedModel) -> list[str]:
    """The names of the weights that stack a matrix for each routed expert, and that devkit multiplies by itself."""
    stacks = {weight for module in find_experts(template) for weight in module.parameters() if weight.dim() == 3}
    return [name for name, weight in template.named_parameters() if weight in stacks and weight.requires_grad]


def _unknown_target(template: PreTrainedModel, target: str, layers: Iterable[str], stacks: Iterable[str]) -> Refusal:
    known = list(dict.fromkeys([*(name.split(".")[-1] for name in layers), *(name.split(".")[-2] for name in stacks)]))
    choices = f"Choose from {', '.join(known)}"
    if any(_is_named(name, [target]) for name, _ in (*template.named_modules(), *template.named_parameters())):
        return Refusal(
            f"--lora-targets {target} cannot be adapted: LoRA is for the linear layers in the language model's blocks "
            "and the experts behind transformers' interface, and not for embeddings, the head, routers or shared "
            f"weights. {choices}, or drop --lora-rank to train every weight."
        )
    hint = f"{did_you_mean(target, known)} " if any(map(str.isalpha, target)) else ""
    return Refusal(
        f"--lora-targets {target!r} is no layer of this {template.config.model_type} model. {hint}{choices}."
    )
