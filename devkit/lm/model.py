"""A language model laid out over the ranks, behind the few calls that a training loop makes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from backends.base import Backend
from devkit.core.seeds import random_state_kept
from devkit.data.batches import Batch
from devkit.lm.pipeline import Pipeline
from devkit.runtime.data_parallel import accumulating, release_gathered_weights
from devkit.runtime.runtime import Runtime


@dataclass(kw_only=True, eq=False, repr=False)
class LanguageModel:
    """Made by `devkit.prepare_model`. The methods must be called on every rank."""

    module: Any  # the transformers model, as far as this rank holds it
    parameter_count: int  # of the whole model
    flops_per_token: float  # forward and backward, of the whole model
    details: dict[str, Any]  # for run.json

    _rt: Runtime
    _network: Any
    _wrapped: nn.Module  # the network, inside DDP where that is used
    _tensors: dict[str, torch.Tensor]
    _loss_copies: int  # the ranks that compute each token's loss
    _pipeline: Pipeline | None = None
    _after_backward: list[Callable[[], None]] = field(default_factory=list)

    @property
    def backend(self) -> Backend:
        return self._rt.backend

    def tensors(self) -> dict[str, torch.Tensor]:
        """This rank's parameters and saved buffers, under names that are the same in every layout."""
        return dict(self._tensors)

    def parameters(self) -> list[nn.Parameter]:
        """What the optimizer trains on this rank."""
        return [
            tensor for tensor in self._tensors.values() if isinstance(tensor, nn.Parameter) and tensor.requires_grad
        ]

    def forward_backward(self, batch: Batch) -> torch.Tensor:
        """Make the gradients of the batch's mean loss. Returns this rank's share of it: `rt.sum` gives the whole."""
        tokens = max(batch.tokens, 1)
        self._network.begin_step(batch.step, tokens)
        if self._pipeline is not None:
            losses = self._pipeline.forward_backward(batch, lambda summed: self._rt.scaled(summed / tokens))
        else:
            losses = []
            for index, (inputs, targets) in enumerate(zip(batch.inputs, batch.targets, strict=True), 1):
                with accumulating(self._wrapped, last=index == len(batch.inputs)):
                    summed = self._wrapped(inputs, targets)
                    self._rt.scaled(summed / tokens).backward()
                losses.append(summed.detach())
        # DDP gives a weight that no rank used a zero gradient, on which AdamW still acts. So must every layout.
        for weight in () if self._network.is_planned else self.parameters():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        for finish in self._after_backward:
            finish()
        return self._share(losses) / tokens

    @torch.no_grad()
    def validation_loss(self, batches: Iterable[Batch]) -> float:
        """The mean over all the batches' targets. It leaves training's random state alone."""
        losses, tokens = [], 0
        self._network.eval()
        try:
            with random_state_kept(self._rt.backend):
                for batch in batches:
                    tokens += batch.tokens
                    if self._pipeline is not None:
                        losses += self._pipeline.evaluate(batch)
                    else:
                        losses += map(self._network, batch.inputs, batch.targets)
        finally:
            self._network.train()
        release_gathered_weights(self._network)
        return self._rt.sum(self._share(losses)).item() / max(tokens, 1)

    def _share(self, losses: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(losses).sum() / self._loss_copies if losses else torch.zeros((), device=self._rt.device)
