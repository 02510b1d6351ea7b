"""Replaces a model's frozen matrices with packed ones, before any has a value."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from devkit.core.shards import local
from devkit.lm.nf4.packed import PackedWeight
from devkit.lm.plans.plan import rebuild_layers
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.build import template_of
from devkit.models.weights.nf4 import quantised_weights


def packed_names(spec: ModelSpec) -> set[str]:
    """The weights that --quantize packs, under the names that devkit trains."""
    rebuild_layers(template := template_of(spec))
    return set(quantised_weights(template))


def pack_weights(model: nn.Module, spec: ModelSpec) -> None:
    """Call it on the meta device, after tensor parallelism and LoRA, and before FSDP."""
    names = packed_names(spec)
    for name, weight in list(model.named_parameters()):
        if name in names:
            path, _, key = name.rpartition(".")
            owner = model.get_submodule(path)
            delattr(owner, key)
            owner.add_module(f"{key}_nf4", PackedWeight(name, weight))
            if isinstance(owner, nn.Linear):
                owner.__class__ = NF4Linear
                cut = (weight.device_mesh, weight.placements[0].is_shard(0)) if isinstance(weight, DTensor) else None
                vars(owner)["devkit_cut"] = cut


def with_packed_weights(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """The model's tensors, with each packed weight under the name of the matrix that it stands for."""
    packed = {name: module for name, module in model.named_modules() if isinstance(module, PackedWeight)}
    others = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] not in packed}
    return others | {name.removesuffix("_nf4"): module for name, module in packed.items()}


class NF4Linear(nn.Linear):
    weight_nf4: PackedWeight
    devkit_cut: tuple[DeviceMesh, bool] | None  # under --tp: its ranks, and whether it cuts the output features

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """An unpacked copy, for the families that read a layer's weight or its dtype."""
        return self.weight_nf4.unpacked()

    def forward(self, input: Any) -> torch.Tensor:
        if self.devkit_cut is None:
            return self._multiply(input, 1)
        mesh, is_column = self.devkit_cut
        if is_column:
            output = self._multiply(input.to_local(grad_placements=[Partial()]), 1)
            return DTensor.from_local(output, mesh, [Shard(output.dim() - 1)], run_check=False)
        return DTensor.from_local(self._multiply(input.to_local(), mesh.size()), mesh, [Partial()], run_check=False)

    def _multiply(self, inputs: torch.Tensor, terms: int) -> torch.Tensor:
        """One of so many `terms`, which the ranks add up. Each has its share of the bias."""
        if torch.is_autocast_enabled(device_type := inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(device_type))
        output = self.weight_nf4(inputs)
        return output if self.bias is None else output + (local(self.bias) / terms).to(output.dtype)
