"""LoRA on a model that is laid out already.

peft makes the adapters, on transformers' own model. Its layers would wrap ours, and so hide them from tensor
parallelism, FP8 and mixed precision. Instead each layer stays as it is, and a hook adds its adapter's product.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.seeds import derive_seed
from devkit.core.shards import local, local_region, shard_count
from devkit.lm.lora.experts import add_adapter_to_experts
from devkit.lm.lora.linear import Factor, add_adapter_to
from devkit.lm.lora.token_rows import TokenRows, add_token_rows
from devkit.lm.plans.plan import from_transformers
from devkit.models.config.facts import expert_matrices, experts_per_token
from devkit.models.config.size import flops_per_token
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.adapters import PEFT_NAME, choose_adapters, factors_of, vocabulary_weights
from devkit.models.weights.build import template_of
from devkit.models.weights.init import Weights
from devkit.runtime.runtime import Runtime

Slot = tuple[nn.Module, str]  # a weight, by the module that holds it: FSDP replaces the weight itself


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight")) or ".token_rows." in name


class Lora:
    """A run's adapters. `attach` comes after tensor parallelism and before FSDP, and `initialise` after both."""

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        template, saved = template_of(spec), spec.saved_adapter
        settings = replace(settings, lora_targets=spec.stored_targets or settings.lora_targets)
        self._adapters = saved.adapters if saved else choose_adapters(template, settings)
        self._spec, self._seed = spec, settings.seed
        self._may_overwrite = settings.activation_checkpointing != "selective"
        self._quantize, self._has_experts = settings.quantize, bool(expert_matrices(template))
        tables, frozen_flops = vocabulary_weights(template), flops_per_token(template, 0)
        self._layers = self._adapters.peft_layers(template)
        self._attached: dict[str, Any] = {}
        factors = [factor for layer in self._layers.values() for factor in factors_of(layer)]
        top_k = experts_per_token(spec.config)
        used = sum(factor.numel() * (top_k / len(factor) if factor.dim() == 3 else 1) for factor in factors)
        self.flops_change = 6 * used - frozen_flops / 3  # A frozen matrix takes two of a trained one's three products.
        rows = sum(len(spec.token_ids) * table.size(1) for table in tables if table.dim() == 2)
        of_tokens = sum(table.numel() for table in tables) if spec.trains_whole_vocabulary else rows
        self._trained = sum(factor.numel() for factor in factors) + of_tokens

    @property
    def record(self) -> dict[str, Any]:
        """What run.json and the checkpoints store, with all that an export needs to read the base model again."""
        return self._spec.base_record | {
            "adapters": asdict(self._adapters),
            "trained_parameters": self._trained,
            "token_rows": [list(ids) for ids in self._spec.token_rows],
            "whole_vocabulary": self._spec.trains_whole_vocabulary,
            "quantize": self._quantize,
            "saved_adapter": self._spec.saved_adapter and self._spec.saved_adapter.digest,
        }

    def add_token_rows(self, rt: Runtime, model: PreTrainedModel) -> None:
        """Call it on the whole model, before its ties are read."""
        if self._spec.token_rows:
            add_token_rows(model, self._spec, rt.device)

    def attach(self, rt: Runtime, model: PreTrainedModel, summed: Sequence[Slot]) -> list[Slot]:
        """Freeze the model, and adapt the layers that this rank holds.

        `summed` are the weights of whose gradient each tensor-parallel rank makes a part. Returns such adapters.
        """
        model.requires_grad_(False)
        for weight in self._token_weights(model):
            weight.requires_grad_(True)
        modules, partial_layers, slots = dict(model.named_modules()), {module for module, _ in summed}, []
        owners = {name: name.rpartition(".")[0] if name in self._adapters.experts else name for name in self._layers}
        self._attached = {name: modules[owner] for name, owner in owners.items() if owner in modules}
        if not all(rt.gather(bool(self._attached))):
            raise Refusal("A stage of --pp has no layer to adapt. Name some of every block in --lora-targets.")
        for name, owner in self._attached.items():
            peft_layer, device = self._layers[name], next(owner.parameters()).device
            (down, up), scale = factors_of(peft_layer), peft_layer.scaling[PEFT_NAME]
            if name in self._adapters.experts:
                add_adapter_to_experts(owner, name.rpartition(".")[2], down.size(1), scale)
                continue
            owner.add_module("lora_A", Factor(down.shape, device))
            owner.add_module("lora_B", Factor(up.shape, device))
            parts = {modules[part]: rows for part, rows in self._parts(name).items()}
            for layer, rows in parts.items():
                add_adapter_to(layer, owner.lora_A, owner.lora_B, rows, scale, self._may_overwrite)
            if any(shard_count(layer.weight) > 1 or layer in partial_layers for layer in parts):
                slots += [(owner.lora_A, "weight"), (owner.lora_B, "weight")]
        say(self._describe())
        return slots

    @torch.no_grad()
    def initialise(self, model: PreTrainedModel, tensors: Mapping[str, torch.Tensor]) -> None:
        """Write this rank's part of the first values. `tensors` are the model's, a tied one under its first name."""
        groups = [list(module) for module in model.modules() if isinstance(module, TokenRows)]
        for offsets in itertools.chain.from_iterable(groups):
            local(offsets).zero_()
        saved = self._spec.saved_adapter
        for name, first in saved.first_values(self._spec) if saved and saved.weights else self._fresh_factors():
            if name in tensors:
                local(tensors[name]).copy_(first[local_region(tensors[name])])
        if self._spec.starts_training_tokens:
            for weight in [group[-1] for group in groups] or self._token_weights(model):
                vars(weight)["devkit_is_new"] = True  # A resume then does not look for it in the checkpoint.

    def _fresh_factors(self) -> Weights:
        """peft's first values for this rank's layers. Each layer has a seed of its own."""
        for name in self._attached:
            peft_layer = self._layers[name]
            made = [factor.to_empty(device="cpu") for factor in (peft_layer.lora_A, peft_layer.lora_B)]
            torch.default_generator.manual_seed(derive_seed(self._seed, "lora", name))
            peft_layer.reset_lora_parameters(PEFT_NAME, True)
            yield from zip(self._adapters.factor_names(name), factors_of(peft_layer), strict=True)
            for factor in made:
                factor.to_empty(device="meta")

    def _token_weights(self, model: PreTrainedModel) -> list[nn.Parameter]:
        """What is trained of the embedding and the head."""
        if self._spec.trains_whole_vocabulary:
            return list(vocabulary_weights(model))
        return [weight for module in model.modules() if isinstance(module, TokenRows) for weight in module]

    def _parts(self, name: str) -> dict[str, list[int]]:
        """Our layers for one of transformers', each with its output features. GPT-2's qkv is three of ours."""
        peft_layer = self._layers[name]
        numbers = torch.arange(peft_layer.out_features).unsqueeze(1)
        weight = numbers.T if peft_layer.fan_in_fan_out else numbers
        parts = from_transformers(self._spec.config, {f"{name}.weight": weight})
        return {part.removesuffix(".weight"): rows.flatten().tolist() for part, rows in parts.items()}

    def _describe(self) -> str:
        adapters = self._adapters
        kinds = dict.fromkeys(".".join(name.split(".")[-1 - (name in adapters.experts) :]) for name in self._layers)
        text = (
            f"lora: rank {adapters.rank}, alpha {adapters.alpha:g}, on {len(self._layers)} layers "
            f"({', '.join(kinds)}); {self._trained:,} parameters are trained"
        )
        if self._spec.trains_whole_vocabulary:
            text += ", with the whole embedding and head, because they have new tokens to learn"
        elif ids := self._spec.token_ids:
            names = ids[:6] if self._spec.tokenizer is None else self._spec.tokenizer.convert_ids_to_tokens(ids[:6])
            listed = ", ".join(map(str, names)) + ", ..." * (len(ids) > 6)
            count = "token" if len(ids) == 1 else f"{len(ids)} tokens"
            text += f", with rows for the {count} that the base model never learned ({listed})"
        if self._spec.starts_training_tokens and self._spec.stored_targets:
            text += ", not all of which this run has trained so far"
        if self._has_experts:
            text += f"; the {'routers' if adapters.experts else 'experts and their routers'} stay frozen"
        return text + ("; the blocks' frozen matrices are in NF4" if self._quantize else "")
