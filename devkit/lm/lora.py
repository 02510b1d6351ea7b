"""LoRA on a model that is laid out already.

peft makes the adapters, on transformers' own model. Its layers would wrap ours, and so hide them from tensor
parallelism, FP8 and mixed precision. Instead each layer stays as it is, and a hook adds its adapter's product.

Tensor parallelism does not cut an adapter. Each rank multiplies by the features that it holds of the layer, which
needs no collective in the passes, and the ranks sum the small gradients once a step.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.seeds import derive_seed
from devkit.core.shards import local, local_region, shard_count
from devkit.lm.plans import from_transformers
from devkit.models.adapters import PEFT_NAME, choose_adapters, count_adapter_weights, vocabulary_weights
from devkit.models.build import template_of
from devkit.models.hub import lasting_name
from devkit.models.size import flops_per_token
from devkit.models.spec import ModelSpec
from devkit.runtime.runtime import Runtime

Spans = tuple[tuple[int, int], ...]
Slot = tuple[nn.Module, str]  # a weight, by the module that holds it: FSDP replaces the weight itself


class Factor(nn.Module):
    """One of an adapter's two matrices. Not an nn.Linear, which other code would take for a layer to call."""

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape, dtype=torch.float32, device=device))


@dataclass(frozen=True, kw_only=True)
class _Share:
    """The part of an adapter that belongs to one linear layer on this rank."""

    down: Factor
    up: Factor
    scale: float
    rows: Spans | None  # of `up`; None for all
    columns: Spans | None  # of `down`


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


class Lora:
    """A run's adapters. `attach` comes after tensor parallelism and before FSDP, and `initialise` after both."""

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        template = template_of(spec)
        self._adapters = choose_adapters(template, settings)
        self._spec, self._seed = spec, settings.seed
        count = count_adapter_weights(template, settings)
        # A frozen matrix takes two of a trained one's three products.
        self.flops_change = 6 * count - flops_per_token(template, 0) / 3
        self._trained = count + sum(each.numel() for each in vocabulary_weights(template) if spec.grown_from)
        self._has_experts = any(each.dim() == 3 and "expert" in name for name, each in template.named_parameters())
        self._layers = self._adapters.peft_layers(template)
        self._attached: dict[str, Any] = {}

    @property
    def record(self) -> dict[str, Any]:
        """For run.json and the checkpoints, with all that an export needs to read the base model again."""
        spec = self._spec
        return {
            "adapters": asdict(self._adapters),
            "trained_parameters": self._trained,
            "base": lasting_name(str(spec.source)),
            "quantisation": spec.quantisation,
            "grown_from": spec.grown_from,
        }

    def attach(self, rt: Runtime, model: Any, summed: Sequence[Slot]) -> list[Slot]:
        """Freeze the model, and adapt the layers that this rank holds.

        `summed` are the weights of whose gradient each tensor-parallel rank makes a part. Returns such adapters.
        """
        model.requires_grad_(False)
        for weight in vocabulary_weights(model) if self._spec.grown_from else ():
            weight.requires_grad_(True)
        modules, partial_layers, slots = dict(model.named_modules()), {module for module, _ in summed}, []
        self._attached = {name: modules[name] for name in self._layers if name in modules}
        if not all(rt.gather(bool(self._attached))):
            raise Refusal("A stage of --pp has no layer to adapt. Name some of every block in --lora-targets.")
        for name, owner in self._attached.items():
            peft_layer, device = self._layers[name], next(owner.parameters()).device
            owner.add_module("lora_A", Factor(peft_layer.lora_A[PEFT_NAME].weight.shape, device))
            owner.add_module("lora_B", Factor(peft_layer.lora_B[PEFT_NAME].weight.shape, device))
            parts = {modules[part]: rows for part, rows in self._parts(name).items()}
            for layer, rows in parts.items():
                _hook(layer, owner, rows, peft_layer.scaling[PEFT_NAME])
            if any(shard_count(layer.weight) > 1 or layer in partial_layers for layer in parts):
                slots += [(owner.lora_A, "weight"), (owner.lora_B, "weight")]
        rt.print(self._describe())
        return slots

    @torch.no_grad()
    def initialise(self) -> None:
        """peft's first values. Each layer has a seed of its own, and a rank keeps its part of the whole."""
        for name, owner in self._attached.items():
            peft_layer = self._layers[name]
            made = [factor[PEFT_NAME].to_empty(device="cpu") for factor in (peft_layer.lora_A, peft_layer.lora_B)]
            torch.default_generator.manual_seed(derive_seed(self._seed, "lora", name))
            peft_layer.reset_lora_parameters(PEFT_NAME, True)
            for factor, first in zip((owner.lora_A, owner.lora_B), made, strict=True):
                local(factor.weight).copy_(first.weight[local_region(factor.weight)])
                first.to_empty(device="meta")

    def _parts(self, name: str) -> dict[str, list[int]]:
        """Our layers for one of transformers', each with its output features. GPT-2's qkv is three of ours."""
        peft_layer = self._layers[name]
        numbers = torch.arange(peft_layer.out_features).unsqueeze(1)
        weight = numbers.T if peft_layer.fan_in_fan_out else numbers
        parts = from_transformers(self._spec.config, {f"{name}.weight": weight})
        return {part.removesuffix(".weight"): rows.flatten().tolist() for part, rows in parts.items()}

    def _describe(self) -> str:
        adapters, kinds = self._adapters, dict.fromkeys(name.rpartition(".")[2] for name in self._layers)
        text = (
            f"lora: rank {adapters.rank}, alpha {adapters.alpha:g}, on {len(self._layers)} layers "
            f"({', '.join(kinds)}); {self._trained:,} parameters are trained"
        )
        if self._spec.grown_from:
            text += ", with the whole embedding and head, because they have new tokens to learn"
        return text + ("; the experts and their routers stay frozen" if self._has_experts else "")


def _hook(layer: Any, owner: Any, features: list[int], scale: float) -> None:
    """`features` are the rows of the adapter's `lora_B` that belong to the whole of this layer."""
    rows, columns = features, list(range(owner.lora_A.weight.size(1)))
    if shard_count(layer.weight) > 1:
        held_rows, held_columns = local_region(layer.weight)
        rows, columns = rows[held_rows], columns[held_columns]
    vars(layer)["devkit_adapter"] = _Share(
        down=owner.lora_A,
        up=owner.lora_B,
        scale=scale,
        rows=_as_spans(rows, owner.lora_B.weight.size(0)),
        columns=_as_spans(columns, owner.lora_A.weight.size(1)),
    )
    layer.register_forward_hook(_add_adapter, prepend=True)  # before tensor parallelism sums the ranks' outputs


def _as_spans(indices: list[int], size: int) -> Spans | None:
    spans: list[tuple[int, int]] = []
    for index in indices:
        start = spans.pop()[0] if spans and spans[-1][1] == index else index
        spans.append((start, index + 1))
    return None if spans == [(0, size)] else tuple(spans)


def _taken(weight: torch.Tensor, spans: Spans | None, dim: int) -> torch.Tensor:
    if spans is None:
        return weight
    return torch.cat([weight.narrow(dim, start, stop - start) for start, stop in spans], dim)


def _add_adapter(layer: Any, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
    share, inputs = layer.devkit_adapter, args[0]
    if not isinstance(output, DTensor):
        return output + _product(share, inputs, output.dtype)
    if share.columns is None:
        product, cut = _product(share, inputs.to_local(grad_placements=[Partial()]), output.dtype), Shard(-1)
    else:
        product, cut = _product(share, inputs.to_local(), output.dtype), Partial()  # type: ignore[assignment]
    return output + DTensor.from_local(product, output.device_mesh, [cut], run_check=False)


def _product(share: _Share, inputs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    down, up = _taken(share.down.weight, share.columns, 1), _taken(share.up.weight, share.rows, 0)
    inner = torch.float32 if dtype == torch.float16 else dtype  # No weight's gradient is ever held in fp16.
    with torch.autocast(inputs.device.type, enabled=False):
        narrow = inputs.to(inner) @ down.to(inner).T
        return ((narrow * share.scale) @ up.to(inner).T).to(dtype)
