"""The loss that keeps a mixture's experts equally busy (Switch Transformer, arXiv 2101.03961, equations 4 to 6).

It is taken for each sequence and each layer, so it does not depend on which sequences share a rank or a micro-batch.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from devkit.core.errors import Refusal
from devkit.core.shards import local
from devkit.data.rows import IGNORE
from devkit.models.experts import experts_per_token
from devkit.models.spec import ModelSpec


class LoadBalancing:
    """Adds gradients only: the loss that a run logs stays that of the language."""

    def __init__(
        self, routers: list[nn.Module], weight: float, chosen: int, cp_group: dist.ProcessGroup | None
    ) -> None:
        self._routers, self._chosen, self._cp_group = routers, chosen, cp_group
        self._weight_per_layer = weight / len(routers)

    def add_to(self, summed_loss: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Call it after each forward pass in training."""
        return _WithTerm.apply(summed_loss, self._summed_term(targets), None)

    def attach_to(self, hidden: torch.Tensor, targets: torch.Tensor, loss_weight: torch.Tensor | float) -> torch.Tensor:
        """`add_to` for a pipeline stage without the loss. `loss_weight` is the gradient that the summed loss gets."""
        return _WithTerm.apply(hidden, self._summed_term(targets), loss_weight)

    def _summed_term(self, targets: torch.Tensor) -> torch.Tensor:
        """Each sequence counts as often as it has targets, as it does in the language's loss."""
        kept = (targets != IGNORE).unsqueeze(-1)
        probabilities, counts = [], []  # of each layer, summed over each sequence's positions
        for router in self._routers:
            if (logits := vars(router).pop("last_logits", None)) is None:  # It is on another stage.
                continue
            if logits.shape[:-1].numel() != targets.numel():
                raise Refusal(
                    "The experts cannot be balanced, because their router does not see each position of a rank once. "
                    "Drop --sequence-parallel, or use --model-set output_router_logits=false."
                )
            shares = logits.reshape(*targets.shape, -1).float().softmax(-1)
            chosen = torch.zeros_like(shares).scatter_(-1, shares.detach().topk(self._chosen).indices, 1.0)
            probabilities.append((shares * kept).sum(1))
            counts.append((chosen * kept).sum(1))
        if not counts:
            return torch.zeros((), device=targets.device)
        routed = torch.stack(counts)
        if self._cp_group is not None:
            dist.all_reduce(routed, group=self._cp_group)
        fractions = routed * self._chosen / routed.sum(-1, keepdim=True).clamp(min=1)
        return self._weight_per_layer * routed.size(-1) * (fractions * torch.stack(probabilities)).sum()


class _WithTerm(torch.autograd.Function):
    """Passes a value on. The term gets the gradient that is given, or else the value's."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, term: torch.Tensor, gradient: torch.Tensor | float | None) -> Any:
        ctx.gradient = None if gradient is None else torch.ones_like(term) * gradient
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, gradient if ctx.gradient is None else ctx.gradient, None


def find_load_balancing(model: Any, spec: ModelSpec, cp_group: dist.ProcessGroup | None = None) -> LoadBalancing | None:
    """Call it on the whole model, before its blocks are compiled. None unless the run balances experts."""
    if not spec.balance_weight or not (routers := dict(_find_routers(model))):
        return None
    for router, index in routers.items():
        vars(router)["logits_index"] = index
        router.register_forward_hook(_keep_logits)  # one function for all, so that compiled blocks share a graph
    return LoadBalancing(list(routers), spec.balance_weight, experts_per_token(spec.config), cp_group)


def _keep_logits(router: Any, inputs: Any, output: Any) -> None:
    if router.training:
        router.last_logits = local(output[router.logits_index] if isinstance(output, tuple) else output)


def _find_routers(model: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    """Each router, and the place of the logits among its outputs, as the model declares them to transformers."""
    for part in model.modules():
        declared = (getattr(part, "_can_record_outputs", None) or {}).get("router_logits", [])
        for recorder in declared if isinstance(declared, list) else [declared]:
            kind, place = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None) or ""
            for name, module in part.named_modules():
                is_router = isinstance(kind, type) and isinstance(module, kind)
                if is_router and place in name:
                    yield module, getattr(recorder, "index", 1)
