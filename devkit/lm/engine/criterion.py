"""How the last stage turns a micro-batch into its summed loss."""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from devkit.core.shards import local
from devkit.data.formats.conversation import IGNORE
from devkit.lm.amp.linear import Projection
from devkit.lm.attention.rotary import document_lengths
from devkit.lm.engine.network import MicroBatch, Network
from devkit.lm.lora.token_rows import with_token_rows
from devkit.lm.loss.base import RowLoss
from devkit.lm.loss.chunked import HeadLoss, summed_loss


@dataclass(frozen=True)
class Criterion:
    """The summed loss of a micro-batch. In validation it is the plain cross-entropy, so that runs compare."""

    z_loss: float = 0.0
    custom: RowLoss | None = None
    head_loss: HeadLoss | None = None  # None: the model's own head makes the logits
    adds_loss_terms: bool = False  # whether the model's own loss has some, such as a router's
    reads_decoder: bool = True  # False if something, such as a transform's hook, lies between the decoder and the head
    cast_head: Projection | None = None

    def __call__(self, network: Network, micro_batch: MicroBatch) -> torch.Tensor:
        if self.head_loss is None:
            return self._through_own_head(network, micro_batch)
        head_loss = self.head_loss if network.training else replace(self.head_loss, z_loss=0.0, custom=None)
        hidden, targets = network.hidden_states(micro_batch, from_decoder=self.reads_decoder), micro_batch.targets
        head, cast = network.model.get_output_embeddings(), self.cast_head
        part = local if head_loss.group is not None else _whole
        bias = None if head.bias is None else part(head.bias)
        if cast is None or cast.matrix is None or not cast.switch.is_on or hasattr(head, "token_rows"):
            hidden, weight = with_token_rows(head, hidden, part(head.weight), head_loss.first_token, head_loss.dtype)
            return head_loss(hidden, weight, bias, targets, network.loss_weight)
        summed = head_loss(hidden, cast.matrix, bias, targets, network.loss_weight, total=cast.total)
        return _HasUsed.apply(summed, head.weight)

    def _through_own_head(self, network: Network, micro_batch: MicroBatch) -> torch.Tensor:
        targets = micro_batch.targets
        if not network.training:
            return summed_loss(network.call_model(micro_batch).logits, targets)
        if not self.adds_loss_terms:
            return summed_loss(network.call_model(micro_batch).logits, targets, self.z_loss, self.custom)
        if len(targets) > 1:  # Taken over a micro-batch, the terms would depend on which rows share one.
            rows = (micro_batch.map_rows(itemgetter(slice(row, row + 1))) for row in range(len(targets)))
            return torch.stack([self._through_own_head(network, row) for row in rows]).sum()
        unpadded = micro_batch.positions < document_lengths(micro_batch.tokens, targets, None, None)
        # The model shifts labels itself, so its loss lacks the last target. Only what it adds is taken from it.
        output = network.call_model(micro_batch, labels=micro_batch.tokens, attention_mask=unpadded.long())
        shifted = micro_batch.tokens[:, 1:]
        added = output.loss - summed_loss(output.logits[:, :-1], shifted) / shifted.numel()
        return summed_loss(output.logits, targets, self.z_loss, self.custom) + added * (targets != IGNORE).sum()


def _whole(weight: torch.Tensor) -> torch.Tensor:
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


class _HasUsed(torch.autograd.Function):
    """Tells autograd of a weight whose gradient was written without it, so that the replicas' sum does not wait."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad_output, None
