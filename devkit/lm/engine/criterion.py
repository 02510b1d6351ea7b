"""How the last stage turns a micro-batch into its summed loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from devkit.core.shards import local, whole
from devkit.data.formats.conversation import IGNORE
from devkit.lm.amp.linear import Projection
from devkit.lm.attention.rotary import document_lengths
from devkit.lm.engine.network import MicroBatch, Network
from devkit.lm.lora.token_rows import with_token_rows
from devkit.lm.loss.base import RowLoss
from devkit.lm.loss.chunked import HeadLoss, summed_loss
from devkit.lm.loss.custom import TeacherHead, row_losses

Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # the hidden states, the weight and the bias


@dataclass(frozen=True)
class Criterion:
    """The summed loss of a micro-batch. In validation it is the plain cross-entropy, so that runs compare."""

    z_loss: float = 0.0
    custom: RowLoss | None = None
    head_loss: HeadLoss | None = None  # None: the model's own head makes the logits
    adds_loss_terms: bool = False  # whether the model's own loss has some, such as a router's
    reads_decoder: bool = True  # False if something, such as a transform's hook, lies between the decoder and the head
    cast_head: Projection | None = None
    teacher: TeacherHead | None = None  # from whose inputs `custom` makes its logits

    def __call__(self, network: Network, micro_batch: MicroBatch) -> torch.Tensor:
        if not network.training:
            return -self.log_probs(network, micro_batch).sum()
        targets, taught = micro_batch.targets, micro_batch.taught
        if self.head_loss is None:
            logits, added = self._logits_and_terms(network, micro_batch)
            weights = _weights(micro_batch, lambda: _log_probs(logits.detach(), targets))
            return summed_loss(logits, targets, self.z_loss, self.custom, weights=weights, taught=taught) + added
        operands, total = self._operands(network, network.hidden_states(micro_batch, from_decoder=self.reads_decoder))
        weights = _weights(micro_batch, partial(self.head_loss.log_probs, *operands, targets))
        summed = self.head_loss(*operands, targets, network.loss_weight, total, weights=weights, taught=taught)
        return summed if total is None else _HasUsed.apply(summed, network.model.get_output_embeddings().weight)

    def log_probs(self, network: Network, micro_batch: MicroBatch) -> torch.Tensor:
        """Each target's log-probability, and 0 for one that is ignored."""
        if self.head_loss is None:
            return _log_probs(network.call_model(micro_batch).logits, micro_batch.targets)
        operands, _ = self._operands(network, network.hidden_states(micro_batch, from_decoder=self.reads_decoder))
        return self.head_loss.log_probs(*operands, micro_batch.targets)

    def head_inputs(self, network: Network, micro_batch: MicroBatch) -> torch.Tensor:
        """What `as_teacher` makes this model's logits from."""
        if self.head_loss is None:
            return network.call_model(micro_batch).logits
        (hidden, _, _), _ = self._operands(network, network.hidden_states(micro_batch, from_decoder=self.reads_decoder))
        return hidden.to(self.head_loss.dtype)

    def as_teacher(self, network: Network) -> TeacherHead:
        """This model's head, for use outside its passes. Any shards must be gathered."""
        if self.head_loss is None:
            return TeacherHead(network.model.config.get_text_config(decoder=True).vocab_size)
        head = network.model.get_output_embeddings()
        (_, weight, bias), _ = self._operands(network, local(head.weight).new_zeros(1, head.in_features))
        # FSDP frees what it has gathered.
        weight = weight.detach().to(self.head_loss.dtype, copy=isinstance(network, FSDPModule))
        return TeacherHead(weight.size(1), self.head_loss, weight, None if bias is None else bias.detach().clone())

    def _operands(self, network: Network, hidden: torch.Tensor) -> tuple[Operands, torch.Tensor | None]:
        """What the head multiplies on this rank, and any sum that its weight's gradient is to be added to."""
        head, cast, head_loss = network.model.get_output_embeddings(), self.cast_head, self.head_loss
        assert head_loss is not None
        part = local if head_loss.group is not None else whole
        bias = None if head.bias is None else part(head.bias)
        if cast is None or cast.matrix is None or not cast.switch.is_on or hasattr(head, "token_rows"):
            hidden, weight = with_token_rows(head, hidden, part(head.weight), head_loss.first_token, head_loss.dtype)
            return (hidden, weight, bias), None
        return (hidden, cast.matrix, bias), cast.total

    def _logits_and_terms(self, network: Network, micro_batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor | int]:
        """The logits of the model's own head, and what its own loss adds to the summed cross-entropy."""
        targets = micro_batch.targets
        if not self.adds_loss_terms:
            return network.call_model(micro_batch).logits, 0
        if len(targets) > 1:  # Taken over a micro-batch, the terms would depend on which rows share one.
            rows = (micro_batch.map_rows(itemgetter(slice(row, row + 1))) for row in range(len(targets)))
            logits, terms = zip(*(self._logits_and_terms(network, row) for row in rows), strict=True)
            return torch.cat(logits), sum(terms)
        unpadded = micro_batch.positions < document_lengths(micro_batch.tokens, targets, None, None)
        # The model shifts labels itself, so its loss lacks the last target. Only what it adds is taken from it.
        output = network.call_model(micro_batch, labels=micro_batch.tokens, attention_mask=unpadded.long())
        shifted = micro_batch.tokens[:, 1:]
        added = output.loss - summed_loss(output.logits[:, :-1], shifted) / shifted.numel()
        return output.logits, added * (targets != IGNORE).sum()


def _weights(micro_batch: MicroBatch, log_probs: Callable[[], torch.Tensor]) -> torch.Tensor:
    if micro_batch.weigh is None:
        return micro_batch.weights
    return micro_batch.weights * micro_batch.weigh(log_probs())


def _log_probs(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -row_losses(logits.flatten(0, -2).float(), targets.flatten()).view(targets.shape)


class _HasUsed(torch.autograd.Function):
    """Tells autograd of a weight whose gradient was written without it, so that the replicas' sum does not wait."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad_output, None
