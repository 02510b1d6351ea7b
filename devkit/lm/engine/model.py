"""A language model laid out over the ranks, behind the few calls that a training loop makes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from backends.base import Backend
from devkit.config.layout import ExpertRanks
from devkit.core.errors import Refusal
from devkit.core.seeds import random_state_kept
from devkit.core.shards import local
from devkit.data.batches import Batch
from devkit.data.formats.conversation import IGNORE
from devkit.lm.engine.network import MicroBatch
from devkit.lm.engine.pipeline import Pipeline
from devkit.lm.engine.step import StepRunner
from devkit.lm.loss.custom import TeacherHead
from devkit.lm.parallel.meshes import Meshes
from devkit.models.config import facts
from devkit.runtime.data_parallel import release_gathered_weights
from devkit.runtime.runtime import Runtime

Weigh = Callable[[int, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class GradientSum:
    """Weights that several ranks hold alike, but of whose gradient each makes only a part."""

    weights: Sequence[torch.Tensor]
    ranks: int
    run: Callable[[], None]
    is_by_position: bool = False  # whether they are parts only in a step with sequence parallelism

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
    teacher: "LanguageModel | None" = None  # the frozen model whose logits the loss gets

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

    def forward_backward(self, batch: Batch, *, weigh: Weigh | None = None, dropout: bool = True) -> torch.Tensor:
        """Make the gradients of the batch's mean loss. Returns this rank's share of it: `rt.sum` gives the whole.

        The mean is over the targets that are not -100, on all ranks, so a recipe may mask `batch.targets`. Each
        target's loss is multiplied by `batch.weights`, and by what `weigh(index, log_probs)` returns for it. That
        gets a micro-batch's number and its whole rows' log-probabilities, from the pass that is being trained, on the
        ranks that hold the head. `dropout=False` trains the very model that `log_probs` scores.
        """
        rt, runner, network = self._rt, self._runner, self._runner.network
        targets = self._agreed_targets(batch)
        count = self._count_over_ranks((targets != IGNORE).sum()).clamp(min=1)
        micro_batches = self._micro_batches(batch, targets)
        if weigh is not None:
            micro_batches = [replace(each, weigh=partial(self._weigh, weigh, each.index)) for each in micro_batches]
        if self.teacher is not None and (taught := self.teacher._head_inputs(micro_batches)):
            micro_batches = [replace(each, taught=inputs) for each, inputs in zip(micro_batches, taught, strict=True)]
        by_position = network.sequence.agree(targets.size(-1))
        sums = [each for each in self._sums if by_position or not each.is_by_position]
        for gradient_sum in sums:
            gradient_sum.share_earlier_gradients()
        with (
            runner.running(),
            network.sequence.switched(by_position),
            nullcontext() if dropout else network.without_dropout(training=True),
        ):
            network.begin_step(batch.step, (rt.scaler.scale if rt.scaler else 1) / count)
            runner.begin_gradients()
            losses = self._pipeline.train(micro_batches) if self._pipeline else runner.train(micro_batches)
            runner.finish_gradients()
        # In a bucket, a weight that no pass used has a zero gradient, on which AdamW still acts. So it must anywhere.
        for weight in self.parameters():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        for gradient_sum in sums:
            gradient_sum.run()
        loss = self._share(losses) / count
        if self._runner.network.balance is not None:
            self.metrics = self._runner.network.balance.finish_step(loss, count)
        return loss

    def log_probs(self, batch: Batch, *, whole_rows: bool = False) -> torch.Tensor:
        """Each target's log-probability in fp32, without gradients or dropout, and 0 where the target is -100.

        It has the shape of `batch.targets`. Under --cp, `whole_rows` adds the other ranks' positions.
        """
        with self._evaluating() as evaluate:
            micro_batches = self._micro_batches(batch, self._agreed_targets(batch))
            found = evaluate(micro_batches, self._runner.criterion.log_probs)
        scores = torch.stack(found) if found else torch.zeros(batch.targets.shape, device=self._rt.device)
        if self._meshes.pp is not None:  # Only the last stage has them.
            dist.all_reduce(scores, group=self._meshes.pp)
        return self._whole_rows(scores) if whole_rows else scores

    def validation_loss(self, batches: Iterable[Batch]) -> float:
        """The mean cross-entropy over all the batches' targets. It leaves training's random state alone."""
        losses, count = [], torch.zeros((), dtype=torch.long, device=self._rt.device)
        with self._evaluating() as evaluate:
            for batch in batches:
                targets = self._agreed_targets(batch)
                count += (targets != IGNORE).sum()
                losses += evaluate(self._micro_batches(batch, targets), self._runner.criterion)
        return self._rt.sum(self._share(losses)).item() / max(self._count_over_ranks(count).item(), 1)

    def teacher_head(self) -> TeacherHead | None:
        """The head with which a student's loss makes this frozen model's logits. None before the last stage."""
        network = self._runner.network
        if not network.is_last:
            return None
        if isinstance(network, FSDPModule):
            network.unshard()
        head = self._runner.criterion.as_teacher(network)
        release_gathered_weights(network)
        return head

    def _head_inputs(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        with self._evaluating() as evaluate:
            return evaluate(micro_batches, self._runner.criterion.head_inputs)

    @contextmanager
    def _evaluating(self) -> Iterator[Callable[..., list[torch.Tensor]]]:
        """Gives `_evaluate`, for passes that leave no trace: in the gradients, the generators or an MoE's counts."""
        network, backend = self._runner.network, self._rt.backend
        try:
            with torch.no_grad(), random_state_kept(backend), network.without_dropout(), self._runner.running():
                yield partial(self._evaluate, network.sequence.agree())
        finally:
            release_gathered_weights(network)

    def _evaluate(
        self, by_position: bool, micro_batches: Sequence[MicroBatch], criterion: Callable[..., Any]
    ) -> list[torch.Tensor]:
        """Each micro-batch's result on the last stage, and nothing on the others."""
        network = self._runner.network
        with network.sequence.switched(by_position, micro_batches[0].tokens.size(1) if micro_batches else 0):
            if self._pipeline is not None:
                return self._pipeline.evaluate(micro_batches, criterion)
            return [network(each.tokens, each, criterion) for each in micro_batches]

    def _whole_rows(self, own: torch.Tensor) -> torch.Tensor:
        if self._meshes.cp is None:
            return own
        parts = [torch.empty_like(own) for _ in range(self._meshes.layout.cp)]
        dist.all_gather(parts, own, group=self._meshes.cp)
        return torch.cat(parts, -1)

    def _weigh(self, weigh: Weigh, index: Any, log_probs: torch.Tensor) -> torch.Tensor:
        whole = self._whole_rows(log_probs)
        with torch.autocast(whole.device.type, enabled=False):
            weights = _as_weights(weigh(index, whole), whole, "What weigh= returns")
        return self._agreed_weights(weights).chunk(self._meshes.layout.cp, -1)[self._meshes.at.cp]

    def _agreed_weights(self, weights: torch.Tensor) -> torch.Tensor:
        """The ranks of --tp compute parts of the same gradients, so weights that a recipe draws must agree."""
        if self._meshes.tp:
            weights = weights.clone(memory_format=torch.contiguous_format)
            dist.broadcast(weights, group=self._meshes.tp.get_group(), group_src=0)
        return weights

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
        weights = _as_weights(1.0 if batch.weights is None else batch.weights, targets, "batch.weights")
        weights = self._agreed_weights(weights)
        return [
            make_micro_batch(self._meshes, *tensors, index=index, weights=weights[index])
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
    weights: torch.Tensor | None = None,
) -> MicroBatch:
    """A micro-batch from this rank's part of each row's `tokens` and `targets`, and the whole rows' `documents`."""
    first, stop = meshes.at.cp * tokens.size(1), (meshes.at.cp + 1) * tokens.size(1)
    if documents is None:
        positions = torch.arange(first, stop, device=tokens.device).unsqueeze(0)
    else:
        positions = documents[:, first:stop].contiguous()
    weights = torch.ones(targets.shape, device=targets.device) if weights is None else weights
    return MicroBatch(
        tokens=tokens, targets=targets, positions=positions, documents=documents, index=index, weights=weights
    )


def _as_weights(given: torch.Tensor | float, targets: torch.Tensor, name: str) -> torch.Tensor:
    """An fp32 weight for each target. A tensor must have all their dimensions, so that none is taken for another."""
    if not isinstance(given, torch.Tensor):
        return torch.full(targets.shape, given, dtype=torch.float32, device=targets.device)
    pairs = zip(given.shape, targets.shape, strict=False)
    if given.dim() not in (0, targets.dim()) or any(size not in (1, wanted) for size, wanted in pairs):
        raise Refusal(
            f"{name} has the shape {tuple(given.shape)}, but the targets have {tuple(targets.shape)}. Give a weight "
            "for each target, or a size of 1 along which they are the same."
        )
    return given.detach().to(targets.device, torch.float32).expand(targets.shape)
