"""Pipeline parallelism: each stage keeps some blocks of an unmodified model, and torch's 1F1B schedule drives them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from devkit.core.errors import Refusal
from devkit.core.shards import local
from devkit.lm.engine.network import MicroBatch, leave_with
from devkit.lm.engine.step import StepRunner
from devkit.lm.plans.plan import Plan
from devkit.lm.private import feed_schedule, strip_module


def keep_stage(model: PreTrainedModel, plan: Plan, kept: range, weight_dtype: torch.dtype) -> None:
    """Take the weights out of every layer that another stage runs. Names and layer numbers stay as they were."""
    blocks = plan.blocks_of(model)
    before = [model.get_submodule(name) for name in plan.first_stage]
    after = [*map(model.get_submodule, (plan.final_norm, *plan.last_stage)), model.get_output_embeddings()]
    inside = {module for outer in (*blocks, *after) for module in outer.modules()}
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding) and module not in inside]
    placed = {id(weight) for module in (*tables, *before, *blocks, *after) for weight in module.parameters()}
    if unplaced := [name for name, weight in model.named_parameters() if id(weight) not in placed]:
        raise Refusal(f"--pp does not know which stage should hold {unplaced[0]}. Use --dp-mode fsdp or --tp instead.")

    def zeros(embedding: nn.Embedding, indices: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return indices.new_zeros((), dtype=weight_dtype).expand(*indices.shape, embedding.embedding_dim)

    if kept.start:
        for embedding in tables:
            _empty(embedding, functools.partial(zeros, embedding))
        for module in (*before, *blocks[: kept.start]):
            _empty(module, _pass_on)
    if kept.stop < len(blocks):
        for module in (*blocks[kept.stop :], *after):
            # A norm without weights may serve before the blocks as well, and the model is left before its last use.
            if plan.decoder is not None or list(module.parameters()):
                _empty(module, leave_with if plan.decoder is None else _pass_on)


def _pass_on(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return hidden


def _empty(module: nn.Module, forward: Callable[..., Any]) -> None:
    strip_module(module)
    vars(module)["forward"] = forward


class Pipeline:
    def __init__(self, runner: StepRunner, group: dist.ProcessGroup, hidden: torch.Tensor, micro_batches: int) -> None:
        """`hidden` has the shape, type and device of what passes between stages for one micro-batch."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        network = runner.network
        self._runner, self._network, self._group, self._hidden = runner, network, group, hidden
        self._peers = dist.get_process_group_ranks(group)
        self._stage = dist.get_rank(group)
        self._losses: list[torch.Tensor] = []
        # Told the shapes, the stage need not find them by a trial pass, which would use up a dropout seed.
        passing = torch.empty_like(hidden, device="meta").requires_grad_()
        tokens = torch.empty(hidden.shape[:2], dtype=torch.long, device="meta")
        loss = torch.empty((), device="meta").requires_grad_()
        inputs, outputs = tokens if network.is_first else passing, loss if network.is_last else passing
        stage = PipelineStage(network, self._stage, len(self._peers), hidden.device, inputs, outputs, group=group)
        self._schedule = Schedule1F1B(stage, micro_batches, loss_fn=self._loss, scale_grads=False)
        can_drop_outputs = "return_outputs" in inspect.signature(self._schedule.step).parameters  # not in torch 2.8
        self._options: dict[str, Any] = {"return_outputs": False} if can_drop_outputs else {}
        feed_schedule(self._schedule, self._arguments)  # It can only cut tensors, and our micro-batches are ready made.

    def train(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        """Each micro-batch's summed loss on the last stage, after all backward passes, and nothing on the others."""
        self._losses = []
        targets = torch.empty(len(micro_batches))  # The schedule insists on some. Ours are in the micro-batches.
        self._schedule.step(micro_batches=micro_batches, target=targets, **self._options)
        return self._losses

    def _arguments(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[tuple[Any, ...]], list[dict[str, Any]]]:
        micro_batches = kwargs["micro_batches"]
        inputs = [(micro_batch.tokens,) if self._network.is_first else () for micro_batch in micro_batches]
        return inputs, [
            {"micro_batch": micro_batch, "criterion": self._runner.criterion} for micro_batch in micro_batches
        ]

    def _loss(self, summed: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        self._losses.append(summed.detach())
        return self._network.objective(summed)

    def evaluate(self, micro_batch: MicroBatch, criterion: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        """The result of `criterion` on the last stage, and nothing on the others."""
        inputs = micro_batch.tokens
        if not self._network.is_first:
            inputs = torch.empty_like(self._hidden)
            self._communicate((dist.irecv, inputs, self._stage - 1))
        output = self._network(inputs, micro_batch, criterion)
        if self._network.is_last:
            return [output]
        self._communicate((dist.isend, output, self._stage + 1))
        return []

    @torch.no_grad()
    def sum_tied_gradient(self, weight: torch.Tensor) -> None:
        """Add up the first and the last stage's gradients of a tied weight, so that their copies stay equal."""
        if weight.grad is None:
            return
        gradient = local(weight.grad)
        theirs, other = torch.empty_like(gradient), -1 if self._network.is_first else 0
        exchange = [(dist.isend, gradient, other), (dist.irecv, theirs, other)]
        if gradient.numel():
            # In opposite orders, for collectives that run the two one after the other.
            self._communicate(*(exchange if self._network.is_first else reversed(exchange)))
            gradient.add_(theirs)

    def _communicate(self, *messages: tuple[Callable, torch.Tensor, int]) -> None:
        operations = [dist.P2POp(send, tensor, self._peers[stage], self._group) for send, tensor, stage in messages]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
