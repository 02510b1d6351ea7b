"""Finds each MoE layer's router, its experts and its bias, as the model declares them to transformers."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from devkit.core.shards import local
from devkit.models.config.facts import experts_per_layer
from devkit.models.config.moe import has_experts_interface
from devkit.models.private import declared_routers

_BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")

Routing = tuple[torch.Tensor | None, torch.Tensor | None]  # the logits and the top-k experts, as far as recorded


@dataclass(frozen=True, kw_only=True)
class MoeLayer:
    size: int  # its number of experts
    router: nn.Module | None = None
    logits_index: int = 0  # among the router's outputs
    experts: nn.Module | None = None  # if they are told the choices as transformers' experts interface says
    bias_place: tuple[nn.Module, str] | None = None  # of what is added to the scores when experts are chosen
    _passes: list[Routing] = field(default_factory=list)

    @property
    def modules(self) -> list[nn.Module]:
        return [module for module in (self.router, self.experts) if module is not None]

    @property
    def bias(self) -> torch.Tensor | None:
        """The routing bias. It is looked up each time, because moving a model replaces its buffers."""
        return None if self.bias_place is None else getattr(*self.bias_place)

    def record(self, block: nn.Module | None, *, logits: bool) -> None:
        """Have each pass in training leave its routing behind. All layers' hooks are one, so they share a graph."""
        if self.experts is not None:
            has_idle_experts = self.bias is not None and self.bias.numel() > self.size
            self.experts.register_forward_pre_hook(_keep_weighted_choices if has_idle_experts else _keep_choices)
        if self.router is not None and (logits or self.experts is None):
            vars(self.router)["logits_index"] = self.logits_index
            self.router.register_forward_hook(_keep_logits)
        if block is not None:  # Some models run a block several times. Its hooks are neither compiled nor recomputed.
            block.register_forward_hook(lambda *_: self._end_pass())

    def take_passes(self) -> list[Routing]:
        """The routing of each pass since the last call."""
        self._end_pass()
        passes, self._passes[:] = self._passes[:], []
        return passes

    def _end_pass(self) -> None:
        logits = None if self.router is None else vars(self.router).pop("last_logits", None)
        top_k = None if self.experts is None else vars(self.experts).pop("last_chosen", None)
        # Validation records nothing, so what it finds was left by a recomputation.
        if self.modules[0].training and (logits is not None or top_k is not None):
            self._passes.append((logits, top_k))


def _keep_choices(experts: Any, inputs: Any) -> None:
    if experts.training:
        experts.last_chosen = inputs[1]


def _keep_weighted_choices(experts: Any, inputs: Any) -> None:
    """LongCat and Zaya also route to experts that compute nothing. A real one stands in, with a weight of 0."""
    if experts.training:
        experts.last_chosen = inputs[1].masked_fill(inputs[2] == 0, -1)


def route_without_sampling(router: Any) -> bool:
    """Have a router that samples its experts in training take the best ones, as in inference. Returns whether it did.

    The draws would differ between layouts, and unlike dropout no setting turns them off.
    """
    if "sparsemixer" not in getattr(type(router).forward, "__globals__", ()):
        return False
    router.__class__ = _without_sampling(router.__class__)
    return True


@functools.cache
def _without_sampling(kind: Any) -> type:
    def forward(router: nn.Module, hidden: torch.Tensor) -> Any:
        was_training, router.training = router.training, False
        routed = kind.forward(router, hidden)
        router.training = was_training
        return routed

    return type(kind.__name__, (kind,), {"forward": forward})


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
            if isinstance(bias, torch.Tensor) and bias.numel() >= size and not bias.requires_grad:
                return module, key
    return None
