"""A language model laid out over the ranks, behind the few calls that a training loop makes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from backends.base import Backend
from devkit.config.layout import ExpertRanks
from devkit.core.seeds import random_state_kept
from devkit.core.shards import local
from devkit.data.batches import Batch
from devkit.data.formats.conversation import IGNORE
from devkit.lm.engine.network import MicroBatch
from devkit.lm.engine.pipeline import Pipeline
from devkit.lm.engine.step import StepRunner
from devkit.lm.parallel.meshes import Meshes
from devkit.models.config import facts
from devkit.runtime.data_parallel import release_gathered_weights
from devkit.runtime.runtime import Runtime


@dataclass(frozen=True)
class GradientSum:
    """Weights that several ranks hold alike, but of whose gradient each makes only a part."""

    weights: Sequence[torch.Tensor]
    ranks: int
    run: Callable[[], None]

    @torch.no_grad()
    def share_earlier_gradients(self) -> None:
        """Divide the gradients that an earlier batch left: they are totals, which the next sum must count once."""
        for weight in self.weights:
            if weight.grad is not None:
                local(weight.grad).div_(self.ranks)


@dataclass(kw_only=True, eq=False, repr=False)
class LanguageModel:
    """A model laid out by `devkit.prepare_model`. The methods must be called on every rank."""

    module: PreTrainedModel  # the transformers model, as far as this rank holds it
    parameter_count: int  # of the whole model
    flops_per_token: float  # forward and backward, of the whole model
    details: dict[str, Any]  # for run.json
    expert_ranks: ExpertRanks | None = None  # where an MoE's experts have a mesh of their own
    # Of the last `forward_backward`, and the same on every rank: an MoE's balancing term and its busiest expert.
    metrics: dict[str, torch.Tensor] = field(default_factory=dict)

    _rt: Runtime
    _meshes: Meshes
    _runner: StepRunner
    _tensors: dict[str, torch.Tensor]
    _pipeline: Pipeline | None = None
    _sums: list[GradientSum] = field(default_factory=list)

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

    def expert_matrices(self) -> dict[nn.Parameter, int]:
        """This rank's weights that stack a matrix for each of several experts, with their number."""
        return facts.expert_matrices(self.module)

    def forward_backward(self, batch: Batch) -> torch.Tensor:
        """Make the gradients of the batch's mean loss. Returns this rank's share of it: `rt.sum` gives the whole.

        The mean is over the targets that are not -100, on all ranks, so a recipe may mask `batch.targets`.
        """
        rt, runner = self._rt, self._runner
        targets = self._agreed_targets(batch)
        count = self._count_over_ranks((targets != IGNORE).sum()).clamp(min=1)
        self._runner.network.begin_step(batch.step, (rt.scaler.scale if rt.scaler else 1) / count)
        micro_batches = self._micro_batches(batch, targets)
        for gradient_sum in self._sums:
            gradient_sum.share_earlier_gradients()
        with runner.running():
            runner.begin_gradients()
            losses = self._pipeline.train(micro_batches) if self._pipeline else runner.train(micro_batches)
            runner.finish_gradients()
        # In a bucket, a weight that no pass used has a zero gradient, on which AdamW still acts. So it must anywhere.
        for weight in self.parameters():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        for gradient_sum in self._sums:
            gradient_sum.run()
        loss = self._share(losses) / count
        if self._runner.network.balance is not None:
            self.metrics = self._runner.network.balance.finish_step(loss, count)
        return loss

    @torch.no_grad()
    def validation_loss(self, batches: Iterable[Batch]) -> float:
        """The mean cross-entropy over all the batches' targets. It leaves training's random state alone."""
        network, losses = self._runner.network, []
        count = torch.zeros((), dtype=torch.long, device=self._rt.device)
        network.eval()
        try:
            with random_state_kept(self._rt.backend), self._runner.running():
                for batch in batches:
                    targets = self._agreed_targets(batch)
                    count += (targets != IGNORE).sum()
                    for micro_batch in self._micro_batches(batch, targets):
                        if self._pipeline is not None:
                            losses += self._pipeline.evaluate(micro_batch)
                        else:
                            losses.append(network(micro_batch.tokens, micro_batch, self._runner.criterion))
        finally:
            network.train()
            release_gathered_weights(network)
        return self._rt.sum(self._share(losses)).item() / max(self._count_over_ranks(count).item(), 1)

    def _agreed_targets(self, batch: Batch) -> torch.Tensor:
        """The batch's targets, without those that any rank with the same rows has masked."""
        targets, meshes = batch.targets, self._meshes
        for group in (meshes.tp.get_group() if meshes.tp else None, meshes.pp):
            if group is not None:
                targets = targets.clone(memory_format=torch.contiguous_format)
                dist.all_reduce(targets, dist.ReduceOp.MIN, group)
        return targets

    def _count_over_ranks(self, count: torch.Tensor) -> torch.Tensor:
        """The count of targets on all ranks, on the device. Any rank may have masked some, so all take part."""
        if self._rt.world_size > 1:
            count = self._rt.sum(count) // (self._meshes.layout.tp * self._meshes.layout.pp)
        return count.float()

    def _micro_batches(self, batch: Batch, targets: torch.Tensor) -> list[MicroBatch]:
        documents = [None] * len(targets) if batch.documents is None else batch.documents
        return [
            make_micro_batch(self._meshes, *tensors, index=index)
            for index, tensors in enumerate(zip(batch.inputs, targets, documents, strict=True))
        ]

    def _share(self, losses: list[torch.Tensor]) -> torch.Tensor:
        """This rank's share of the summed loss. Each tensor-parallel rank has computed every token's."""
        return torch.stack(losses).sum() / self._meshes.layout.tp if losses else torch.zeros((), device=self._rt.device)


def make_micro_batch(
    meshes: Meshes,
    tokens: torch.Tensor,
    targets: torch.Tensor,
    documents: torch.Tensor | None = None,
    index: int | None = None,
) -> MicroBatch:
    """A micro-batch from this rank's part of each row's `tokens` and `targets`, and the whole rows' `documents`."""
    first, stop = meshes.at.cp * tokens.size(1), (meshes.at.cp + 1) * tokens.size(1)
    if documents is None:
        positions = torch.arange(first, stop, device=tokens.device).unsqueeze(0)
    else:
        positions = documents[:, first:stop].contiguous()
    return MicroBatch(tokens=tokens, targets=targets, positions=positions, documents=documents, index=index)
