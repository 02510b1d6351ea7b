"""Pipeline parallelism: each stage keeps some blocks of an unmodified model, and torch's 1F1B schedule drives them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from devkit.core.errors import Refusal
from devkit.core.shards import local
from devkit.data.batches import Batch
from devkit.lm.network import Network, leave_with
from devkit.lm.plans import Plan


def keep_stage(network: Network, plan: Plan, kept: range) -> None:
    """Take the weights out of every layer that another stage runs. Names and layer numbers stay as they were."""
    model = network.model
    blocks = model.get_submodule(plan.blocks)
    network.is_first, network.is_last = kept.start == 0, kept.stop == len(blocks)
    before = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    after = [model.get_submodule(plan.final_norm), model.get_output_embeddings()]
    placed = {id(weight) for module in (*before, blocks, *after) for weight in module.parameters()}
    if unplaced := [name for name, weight in model.named_parameters() if id(weight) not in placed]:
        raise Refusal(f"--pp does not know which stage should hold {unplaced[0]}. Use --dp-mode fsdp or --tp instead.")

    def zeros(embedding: Any, indices: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        assert network.received is not None
        return network.received.new_zeros(()).expand(*indices.shape, embedding.embedding_dim)

    for embedding in before if not network.is_first else ():
        _empty(embedding, functools.partial(zeros, embedding))
    for block in blocks[: kept.start]:
        _empty(block, lambda *args, **kwargs: network.received)
    for module in (*blocks[kept.stop :], *after) if not network.is_last else ():
        _empty(module, leave_with)


def _empty(module: nn.Module, forward: Callable[..., Any]) -> None:
    for table in (module._parameters, module._buffers, module._modules):
        table.clear()
    vars(module)["forward"] = forward


class Pipeline:
    def __init__(self, network: Network, group: dist.ProcessGroup, hidden: torch.Tensor, micro_batches: int) -> None:
        """`hidden` has the shape, type and device of what passes between stages for one micro-batch."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        self._network, self._group, self._hidden = network, group, hidden
        self._peers = dist.get_process_group_ranks(group)
        self._stage = dist.get_rank(group)
        self._objective: Callable[[torch.Tensor], torch.Tensor]
        self._losses: list[torch.Tensor] = []
        # Told the shapes, the stage need not find them by a trial pass, which would use up a dropout seed.
        passing = torch.empty_like(hidden, device="meta").requires_grad_()
        tokens = torch.empty(hidden.shape[:2], dtype=torch.long, device="meta")
        loss = torch.empty((), device="meta").requires_grad_()
        inputs, outputs = tokens if network.is_first else passing, loss if network.is_last else passing
        stage = PipelineStage(network, self._stage, len(self._peers), hidden.device, inputs, outputs, group=group)
        self._schedule = Schedule1F1B(stage, micro_batches, loss_fn=self._loss, scale_grads=False)
        self._options: dict[str, Any] = {"return_outputs": False}
        if "return_outputs" not in inspect.signature(self._schedule.step).parameters:  # torch 2.8
            self._options, vars(self._schedule)["_merge_outputs"] = {}, lambda outputs: None

    def forward_backward(self, batch: Batch, objective: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
        """Differentiates `objective` of each micro-batch's summed loss. The last stage returns those losses."""
        self._objective, self._losses = objective, []
        inputs, targets = batch.inputs.flatten(0, 1), batch.targets.flatten(0, 1)
        self._schedule.step(*[inputs] * self._network.is_first, targets=targets, target=targets, **self._options)
        return self._losses

    def _loss(self, summed: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        self._losses.append(summed.detach())
        return self._objective(summed)

    def evaluate(self, batch: Batch) -> list[torch.Tensor]:
        losses = []
        for inputs, targets in zip(batch.inputs, batch.targets, strict=True):
            if not self._network.is_first:
                inputs = torch.empty_like(self._hidden)
                self._communicate((dist.irecv, inputs, self._stage - 1))
            output = self._network(inputs, targets)
            if self._network.is_last:
                losses.append(output)
            else:
                self._communicate((dist.isend, output, self._stage + 1))
        return losses

    @torch.no_grad()
    def sum_tied_gradient(self, weight: torch.Tensor) -> None:
        """The first stage and the last each hold the tied weight. With the same gradient, the copies stay equal."""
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
