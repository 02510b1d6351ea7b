"""Load balancing of an MoE's experts, in two ways that depend neither on the layout nor on the micro-batch.

A loss (Switch Transformer, arXiv 2101.03961, equations 4 to 6) is taken within each sequence and each layer. A router's
bias (arXiv 2408.15664) moves after each step, by the whole step's counts over all ranks.
"""

import itertools
from collections.abc import Container, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedConfig, PreTrainedModel

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.conversation import IGNORE
from devkit.lm.moe.routers import MoeLayer, Routing, find_moe_layers, route_without_sampling
from devkit.lm.parallel.meshes import Meshes
from devkit.models.config.facts import experts_per_token, text_config
from devkit.models.config.moe import has_deepseek_loss
from devkit.models.config.spec import ModelSpec
from devkit.runtime.blocks import find_blocks
from devkit.runtime.runtime import Runtime


class LoadBalancing:
    """Both ways. They add gradients only, so the logged loss is the language's. Only positions with a target count."""

    def __init__(
        self,
        rt: Runtime,
        meshes: Meshes,
        layers: Sequence[MoeLayer],
        blocks: Sequence[nn.Module | None],
        config: PreTrainedConfig,
        *,
        weight: float,
        bias_rate: float,
    ) -> None:
        """`layers` are those of the whole model, and `blocks` has the block of each."""
        self._rt, self._top_k, self._bias_rate = rt, experts_per_token(config), bias_rate
        self._sizes, self._blocks = [layer.size for layer in layers], blocks
        self._layers = dict(enumerate(layers))  # this stage's
        learning = sum(layer.router is not None for layer in layers)  # Some layers route by a hash of the token.
        self._weight, self._normalises_sigmoids = weight / max(learning, 1), False
        if weight and has_deepseek_loss(config):  # Each layer adds its own term, whose fractions sum to 1.
            self._weight = weight / self._top_k
            usual = "softmax" if layers[0].bias is None else "sigmoid"
            self._normalises_sigmoids = getattr(text_config(config), "scoring_func", usual) == "sigmoid"
        self._meshes = meshes
        self._by_position: DeviceMesh | None = None  # the tensor-parallel ranks, in a step that cuts the positions
        self._counts = torch.zeros(sum(self._sizes), dtype=torch.long, device=rt.device)
        self._term = torch.zeros((), device=rt.device)
        self._unmoved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each bias, and its value at the last step
        rt.step_listeners.add(self)

    def keep_stage(self, model: nn.Module) -> None:
        """Forget the layers that another pipeline stage runs, so that their weights are freed."""
        held = set(model.modules())
        self._layers = {index: layer for index, layer in self._layers.items() if layer.modules[0] in held}

    def modules(self) -> list[nn.Module]:
        """This stage's routers and experts, which record their routing while they are in training mode."""
        return [module for layer in self._layers.values() for module in layer.modules]

    def bias_weights(self) -> list[nn.Parameter]:
        """The biases that are frozen weights, as in some families. They must stay whole and in fp32, like buffers."""
        return [layer.bias for layer in self._layers.values() if isinstance(layer.bias, nn.Parameter)]

    def begin_step(self, sequence_parallel: bool) -> None:
        self._by_position = self._meshes.tp if sequence_parallel else None
        self._counts.zero_()
        self._term.zero_()

    def attach(
        self,
        output: torch.Tensor,
        targets: torch.Tensor,
        gradient: torch.Tensor | None,
        skipped: Container[nn.Module | None],
    ) -> torch.Tensor:
        """`output`, the summed loss or what a stage passes on, with the term in its graph. Call it after each pass.

        `gradient` is the one that the summed loss will get, which a stage before the last must be told. `skipped`
        are the blocks of other stages, which may hold what a recomputation has left.
        """
        kept = targets != IGNORE
        if self._by_position is not None:
            kept = kept.chunk(self._by_position.size(), 1)[self._by_position.get_local_rank()]
        routed, probabilities, totals = [], [], self._counts.split(self._sizes)
        for index, layer in self._layers.items():
            if self._blocks[index] in skipped:
                continue
            for logits, chosen in (passes := [self._by_row(routing, kept) for routing in layer.take_passes()]):
                if chosen is None:
                    continue
                counted = (kept.unsqueeze(-1) & (chosen >= 0)).flatten(1).long()
                counts = counted.new_zeros(len(kept), layer.size).scatter_add_(1, chosen.flatten(1).relu(), counted)
                totals[index].add_(counts.sum(0))
                if self._weight and logits is not None:
                    summed = (self._probabilities(logits)[..., : layer.size] * kept.unsqueeze(-1)).sum(1)
                    routed.append(counts)
                    probabilities.append(summed * (layer.size / len(passes)))
        if not routed:
            return output
        term = self._summed_term(torch.cat(routed, 1), torch.cat(probabilities, 1), kept)
        self._term.add_(term.detach())
        return _WithTerm.apply(output, term, gradient)

    def _by_row(self, routing: Routing, kept: torch.Tensor) -> Routing:
        """A pass's logits and top-k experts, each as [row, position, expert or choice]."""
        logits, chosen = routing
        if any(each is not None and each.shape[:-1].numel() != kept.numel() for each in (logits, chosen)):
            if not (self._weight or self._bias_rate):
                return None, None
            raise Refusal(
                "The experts cannot be balanced, because their router does not see each position once. Use "
                "--model-set output_router_logits=false --router-bias-rate 0."
            )
        if chosen is None and logits is not None:
            chosen = logits.detach().topk(self._top_k).indices
        logits, chosen = (None if each is None else each.reshape(*kept.shape, -1) for each in (logits, chosen))
        return logits, chosen

    def _probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        if not self._normalises_sigmoids:
            return logits.float().softmax(-1)
        scores = logits.float().sigmoid()
        return scores / scores.sum(-1, keepdim=True)

    def _summed_term(self, routed: torch.Tensor, probabilities: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
        """The loss term. Each sequence counts as often as it has targets, as it does in the language's loss."""
        counts = torch.cat([routed, kept.sum(1, keepdim=True)], 1)
        for group in (self._meshes.cp, None if self._by_position is None else self._by_position.get_group()):
            if group is not None:
                dist.all_reduce(counts, group=group)
        return self._weight * (counts[:, :-1] / counts[:, -1:].clamp(min=1) * probabilities).sum()

    @torch.no_grad()
    def finish_step(self, loss: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
        """Move the biases, and return the step's numbers. It takes this rank's loss and the count of all targets."""
        copies = self._meshes.layout.tp if self._by_position is None else 1  # ranks whose routers see the same token
        by_layer = (self._rt.sum(self._counts) // copies).split(self._sizes)
        # Through the sum every rank learns of a loss that is not finite, whose routing means nothing.
        term = self._rt.sum(self._term + 0 * loss) / copies / targets
        for index, layer in self._layers.items():
            if self._bias_rate and layer.bias is not None and _is_trained(layer):
                below_mean = (by_layer[index].sum() - by_layer[index] * layer.size).sign()
                self._unmoved.setdefault(index, (layer.bias, layer.bias.clone()))
                layer.bias.view(-1)[: layer.size].add_(below_mean * term.isfinite(), alpha=self._bias_rate)
        numbers = {"balance_loss": term} if self._weight else {}
        shares = [counts.max() / counts.sum().clamp(min=1) for counts in by_layer]
        return numbers | {"busiest_expert_share": torch.stack(shares).max()}

    @torch.no_grad()
    def after_step(self, accepted: torch.Tensor) -> None:
        """Put the biases back if the optimizer's step was skipped."""
        for bias, before in self._unmoved.values():
            bias.copy_(bias.where(accepted, before))
        self._unmoved.clear()


def _is_trained(layer: MoeLayer) -> bool:
    """Whether the layer learns. A frozen one keeps its bias too: an adapter could not carry the change."""
    weights = itertools.chain.from_iterable(module.parameters(recurse=False) for module in layer.modules)
    return any(weight.requires_grad for weight in weights)


class _WithTerm(torch.autograd.Function):
    """Passes a value on. The term gets the gradient that is given, or else the value's."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, term: torch.Tensor, gradient: torch.Tensor | None) -> Any:
        ctx.gradient = None if gradient is None else gradient.clone()
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, gradient if ctx.gradient is None else ctx.gradient, None


def find_load_balancing(
    rt: Runtime, model: PreTrainedModel, spec: ModelSpec, settings: Settings, meshes: Meshes
) -> LoadBalancing | None:
    """The whole model's load balancing, or None without MoE layers. Call it before the blocks are compiled."""
    layers = find_moe_layers(model)
    weight = spec.balance_weight if any(layer.router is not None for layer in layers) else 0.0
    has_bias = any(layer.bias is not None and _is_trained(layer) for layer in layers)
    bias_rate = settings.router_bias_rate if has_bias and not settings.lora_rank else 0.0
    if layers or spec.balance_weight:
        say(_describe(weight, bias_rate, has_weight=bool(spec.balance_weight)))
    if not layers:
        return None
    if sum(route_without_sampling(layer.router) for layer in layers if layer.router is not None):
        say("note: The routers take each token's best experts, as in inference. Sampling them would follow the layout.")
    block_of = {module: block for block in find_blocks(model).values() for module in block.modules()}
    blocks = [block_of.get(layer.modules[0]) for layer in layers]
    for layer, block in zip(layers, blocks, strict=True):
        layer.record(block, logits=bool(weight))
    return LoadBalancing(rt, meshes, layers, blocks, spec.config, weight=weight, bias_rate=bias_rate)


def _describe(weight: float, bias_rate: float, *, has_weight: bool) -> str:
    ways = []
    if weight:
        ways.append(f"within each sequence, by a loss of weight {weight:g}")
    if bias_rate:
        ways.append(f"over each step, by moving the routers' biases by {bias_rate:g}")
    if ways:
        return f"note: The experts' load is balanced {', and '.join(ways)}."
    if has_weight:
        return "warning: The experts' load is not balanced, because no layer of the model declares a router."
    return (
        "warning: The experts' load is not balanced: no bias moves, and the router's loss has no weight or is turned "
        "off. Where the config has such a field, --model-set router_aux_loss_coef=0.01 gives it a weight."
    )
