"""Which layers LoRA adapts, in peft's terms and on transformers' own model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from devkit.config.settings import ModelOptions
from devkit.core.errors import Refusal, did_you_mean
from devkit.core.extras import require_peft
from devkit.models import hide_torchao
from devkit.models.config.facts import is_router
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

    def peft_config(self, base: str | None = None) -> Any:
        return import_peft().LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base,
            r=self.rank,
            lora_alpha=int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            target_modules=list(self.targets),
            fan_in_fan_out=self.is_transposed,
        )

    def peft_layers(self, template: PreTrainedModel) -> dict[str, Any]:
        """peft's layers by name, once it has adapted this model on the meta device."""
        peft = import_peft()
        try:
            peft.inject_adapter_in_model(self.peft_config(), template, PEFT_NAME, low_cpu_mem_usage=True)
        except ValueError as error:
            raise Refusal(f"peft cannot adapt these layers: {error} Name others with --lora-targets.") from None
        return {
            name: layer for name, layer in template.named_modules() if isinstance(layer, peft.tuners.lora.LoraLayer)
        }


def import_peft() -> ModuleType:
    require_peft()
    hide_torchao("peft.import_utils")
    return import_module("peft")


def choose_layers(template: PreTrainedModel, settings: ModelOptions) -> dict[str, nn.Linear | Conv1D]:
    """The layers that --lora-targets names. As in peft, a target is the end of a layer's name."""
    if not settings.pretrained:
        raise Refusal(
            "--lora-rank freezes the model's weights, which are random without --pretrained. Add --pretrained, or "
            "drop --lora-rank to train from scratch."
        )
    layers = _adaptable_layers(template)
    if not layers:
        raise Refusal(f"{template.config.model_type} has no linear layer in a block for LoRA. Drop --lora-rank.")
    targets = [name.strip() for word in settings.lora_targets for name in word.split(",")] or [ALL_LINEAR]
    for target in targets:
        if target != ALL_LINEAR and not any(_is_named(name, [target]) for name in layers):
            raise _unknown_target(template, target, layers)
    by_default = {name for name in layers if ALL_LINEAR in targets and not _is_named(name, _MISREAD_BY_PEFT)}
    layers = {name: layer for name, layer in layers.items() if name in by_default or _is_named(name, targets)}
    full_rank = max(min(layer.weight.shape) for layer in layers.values())
    if (settings.lora_rank or 0) > max(full_rank, _HARMLESS_RANK):
        raise Refusal(
            f"--lora-rank {settings.lora_rank} only costs memory: no layer that is adapted has a rank above "
            f"{full_rank}. Give at most that, such as 16, or drop --lora-rank to train every weight."
        )
    return layers


def choose_adapters(template: PreTrainedModel, settings: ModelOptions) -> Adapters:
    assert settings.lora_rank
    layers = choose_layers(template, settings)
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
    )


def count_adapter_weights(template: PreTrainedModel, settings: ModelOptions) -> int:
    return (settings.lora_rank or 0) * sum(
        sum(each.weight.shape) for each in choose_layers(template, settings).values()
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


def _adaptable_layers(template: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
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


def _unknown_target(template: PreTrainedModel, target: str, layers: Iterable[str]) -> Refusal:
    known = list(dict.fromkeys(name.rpartition(".")[2] for name in layers))
    choices = f"Choose from {', '.join(known)}"
    if any(_is_named(name, [target]) for name, _ in (*template.named_modules(), *template.named_parameters())):
        return Refusal(
            f"--lora-targets {target} cannot be adapted: LoRA is for the linear layers in the language model's blocks, "
            f"and not for embeddings, the head, routers, stacked experts or shared weights. {choices}, or drop "
            "--lora-rank to train every weight."
        )
    hint = f"{did_you_mean(target, known)} " if any(map(str.isalpha, target)) else ""
    return Refusal(
        f"--lora-targets {target!r} is no layer of this {template.config.model_type} model. {hint}{choices}."
    )
