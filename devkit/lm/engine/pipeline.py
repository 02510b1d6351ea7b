"""Pipeline parallelism: runs this rank's part of a schedule, and sends what passes between the stages."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from devkit.core.shards import local
from devkit.lm.amp.linear import Linear, postponing_gradients
from devkit.lm.engine.network import MicroBatch
from devkit.lm.engine.step import StepRunner
from devkit.lm.parallel.pipeline_schedule import Action, PipelineSchedule, timeline
from devkit.runtime.data_parallel import release_gathered_weights


class _Pass(NamedTuple):
    """A stage's forward pass, kept for its backward pass."""

    inputs: torch.Tensor
    output: torch.Tensor


class Pipeline:
    def __init__(
        self, runner: StepRunner, group: dist.ProcessGroup, schedule: PipelineSchedule, dtype: torch.dtype
    ) -> None:
        """`dtype` is that of the hidden states."""
        self._runner, self._network, self._group = runner, runner.network, group
        self._schedule, self._dtype = schedule, dtype
        self._peers, self._rank = dist.get_process_group_ranks(group), dist.get_rank(group)
        layers = self._network.modules() if schedule.name == "zero-bubble" else ()
        self._postponed = [layer.devkit_projection for layer in layers if isinstance(layer, Linear)]

    def train(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        """Each micro-batch's summed loss on the last stage, after all backward passes, and nothing on the others."""
        network = self._network
        if isinstance(network, FSDPModule):  # It gathers the weights once a step, and sums their gradients once.
            network.set_reshard_after_backward(False)
            network.set_requires_gradient_sync(False)
            network.set_is_last_backward(False)
        losses = self._run(micro_batches, self._runner.criterion, trains=True)
        release_gathered_weights(network)
        return losses

    def evaluate(self, micro_batches: Sequence[MicroBatch], criterion: Callable[..., Any]) -> list[torch.Tensor]:
        """Each micro-batch's result of `criterion` on the last stage, and nothing on the others."""
        return self._run(micro_batches, criterion, trains=False)

    def _run(self, micro_batches: Sequence[MicroBatch], criterion: Callable[..., Any], trains: bool) -> list[Any]:
        schedule = replace(self._schedule, micro_batches=len(micro_batches), trains=trains)
        messages, results = _Messages(self._group), []
        passes: dict[tuple[int, int], _Pass] = {}  # by stage and micro-batch
        postponed: dict[tuple[int, int], Callable[[], None]] = {}
        # All ranks post their messages in the timeline's one order, so even sends that block cannot deadlock.
        for action in timeline(schedule):
            micro_batch, key = micro_batches[action.micro_batch], (action.stage, action.micro_batch)
            actor, receiver = action.stage % schedule.ranks, schedule.receiver(action)
            if receiver == self._rank != actor:
                hidden = micro_batch.tokens.new_empty(
                    (*micro_batch.tokens.shape, self._network.width), dtype=self._dtype
                )
                messages.receive(action, hidden, self._peers[actor])
            if actor != self._rank:
                continue
            received = messages.take(schedule.source(action))
            if action.kind == "weights":
                postponed.pop(key)()
            elif action.kind == "backward":
                if action.micro_batch == len(micro_batches) - 1:
                    self._expect_last_pass(action, passes)
                result, postponed[key] = self._backward(passes.pop(key), received)
            else:
                inputs = micro_batch.tokens if received is None else received.requires_grad_(trains)
                result = self._network(inputs, micro_batch, criterion, action.stage)
                if trains:
                    passes[key] = _Pass(inputs, result)
                if receiver is None:
                    results.append(result.detach())
            if receiver is not None:
                messages.send(result.detach(), self._peers[receiver])
        messages.finish()
        return results

    def _backward(self, forward: _Pass, gradient: torch.Tensor | None) -> tuple[Any, Callable[[], None]]:
        """The gradient of the stage's input, and a function that makes the weights' gradients that were postponed."""
        with postponing_gradients(self._postponed) as make_postponed:
            if forward.output.requires_grad:  # A first stage may be all frozen.
                (self._network.objective(forward.output) if gradient is None else forward.output).backward(gradient)
        return None if forward.inputs.grad is None else forward.inputs.grad.contiguous(), make_postponed

    def _expect_last_pass(self, action: Action, passes: dict[tuple[int, int], _Pass]) -> None:
        """Have FSDP sum the stage's gradients as this pass ends them, and in a rank's last, wait for all its sums."""
        # A rank's earlier stages end later, but one that is all frozen has no backward pass.
        earlier = range(self._rank, action.stage, self._schedule.ranks)
        ends_step = not any(passes[stage, action.micro_batch].output.requires_grad for stage in earlier)
        for outer in [self._network] if ends_step else self._network.stages[action.stage].blocks:
            for module in outer.modules():
                if isinstance(module, FSDPModule):
                    module.set_requires_gradient_sync(True, recurse=False)
        if ends_step and isinstance(self._network, FSDPModule):
            self._network.set_is_last_backward(True)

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


class _Messages:
    """A step's sends and receives that may still be under way."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._pending: deque[tuple[Any, torch.Tensor, Action | None]] = deque()  # in the order of their posting
        self._arrived: dict[Action | None, torch.Tensor] = {}

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self._pending.append((dist.isend(tensor, peer, self._group), tensor, None))

    def receive(self, source: Action, tensor: torch.Tensor, peer: int) -> None:
        self._pending.append((dist.irecv(tensor, peer, self._group), tensor, source))

    def take(self, source: Action | None) -> torch.Tensor | None:
        """What `source` has sent. The messages before it have had their time, and are let go of."""
        while source is not None and source not in self._arrived:
            self._wait_for_oldest()
        return self._arrived.pop(source, None)

    def finish(self) -> None:
        while self._pending:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        work, tensor, source = self._pending.popleft()
        work.wait()
        if source is not None:
            self._arrived[source] = tensor
