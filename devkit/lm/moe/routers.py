"""Finds each MoE layer's router, its experts and its bias, as the model declares them to transformers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from devkit.core.shards import local
from devkit.models.config.facts import experts_per_layer
from devkit.models.config.moe import has_experts_interface
from devkit.models.private import declared_routers

_BIASES = ("e_score_correction_bias", "expert_bias")


@dataclass(frozen=True, kw_only=True)
class MoeLayer:
    size: int  # its number of experts
    router: nn.Module | None = None
    logits_index: int = 0  # among the router's outputs
    experts: nn.Module | None = None  # if they are told the choices as transformers' experts interface says
    bias_place: tuple[nn.Module, str] | None = None  # of what is added to the scores when experts are chosen

    @property
    def modules(self) -> list[nn.Module]:
        return [module for module in (self.router, self.experts) if module is not None]

    @property
    def bias(self) -> torch.Tensor | None:
        """The routing bias. It is looked up each time, because moving a model replaces its buffers."""
        return None if self.bias_place is None else getattr(*self.bias_place)

    def record(self, *, logits: bool) -> None:
        """Have each pass in training leave its routing behind. All layers' hooks are one, so they share a graph."""
        if self.experts is not None:
            self.experts.register_forward_pre_hook(_keep_choices)
        if self.router is not None and (logits or self.experts is None):
            vars(self.router)["logits_index"] = self.logits_index
            self.router.register_forward_hook(_keep_logits)

    def take_routing(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The last pass's logits and chosen experts, as far as they are recorded."""
        logits = None if self.router is None else vars(self.router).pop("last_logits", None)
        return logits, None if self.experts is None else vars(self.experts).pop("last_chosen", None)


def _keep_choices(experts: Any, inputs: Any) -> None:
    if experts.training:
        experts.last_chosen = inputs[1]


def _keep_logits(router: Any, inputs: Any, output: Any) -> None:
    if router.training:
        router.last_logits = local(output[router.logits_index] if isinstance(output, tuple) else output)


def find_moe_layers(model: PreTrainedModel) -> list[MoeLayer]:
    routers, layers = dict(declared_routers(model)), []
    for parent in model.modules():
        for experts in filter(has_experts_interface, parent.children()):
            size = experts.num_experts
            router = next((module for module in parent.modules() if module in routers), None)
            index = 0 if router is None else routers.pop(router)
            place = _find_bias(parent, size)
            layers.append(MoeLayer(size=size, router=router, logits_index=index, experts=experts, bias_place=place))
    if size := experts_per_layer(model.config):  # These routers' experts are of a kind that we leave alone.
        layers += [MoeLayer(size=size, router=router, logits_index=index) for router, index in routers.items()]
    return layers


def _find_bias(parent: nn.Module, size: int) -> tuple[nn.Module, str] | None:
    for module in parent.modules():
        for key in _BIASES:
            bias = getattr(module, key, None)
            if isinstance(bias, torch.Tensor) and bias.numel() == size and not bias.requires_grad:
                return module, key
    return None
