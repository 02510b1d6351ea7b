"""A transformers model with its loss: the module that FSDP or a pipeline stage wraps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from devkit.core.seeds import derive_seed
from devkit.core.shards import local
from devkit.data.formats.conversation import IGNORE
from devkit.lm.amp.linear import Projection
from devkit.lm.attention.interface import as_mask
from devkit.lm.loss.chunked import HeadLoss, RowLoss, summed_loss
from devkit.lm.moe.balance import LoadBalancing
from devkit.lm.moe.expert_parallel import ExpertLayout
from devkit.lm.plans.plan import Plan
from devkit.runtime.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """What one pass of one rank works on. Every pipeline stage gets all of it."""

    tokens: torch.Tensor  # [row, position]
    targets: torch.Tensor  # the same shape
    positions: torch.Tensor  # [1 or row, position], counted from the start of the whole sequence, or of the document
    documents: torch.Tensor | None = None  # the positions of the whole rows, where documents do not see each other
    index: int | None = None  # within the step. It seeds dropout; None leaves the generators as they are.

    def map_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "MicroBatch":
        """With `change` applied to each tensor that has a row for each sequence."""
        changed = replace(self, tokens=change(self.tokens), targets=change(self.targets))
        if self.documents is None:
            return changed
        return replace(changed, positions=change(self.positions), documents=change(self.documents))


class Reached(Exception):
    """Leaves a model whose plan names no decoder, with the hidden states at that point of its forward pass."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


def leave_with(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    raise Reached(hidden)


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def summed_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORE, reduction="sum")


class Network(nn.Module):
    """Maps a micro-batch to its summed loss, or on a pipeline stage before the last, to hidden states."""

    def __init__(self, rt: Runtime, model: Any, plan: Plan | None, stream: tuple[int, ...]) -> None:
        """`stream` names this rank's dropout."""
        super().__init__()
        self.model = model
        self.plan, self.is_planned = plan, plan is not None
        self.decoder = plan.decoder if plan else None
        self.is_first = self.is_last = True
        self.received: torch.Tensor | None = None  # the hidden states from the stage before
        self.is_running = False  # inside a pass of devkit's own, and not a user's call of the model

        self.head_loss: HeadLoss | None = None  # None: the model's own head makes the logits
        self.cast_head: Projection | None = None
        self.z_loss = 0.0
        self.custom_loss: RowLoss | None = None
        self.adds_loss_terms = False  # whether the model's own loss has some, such as a router's
        self.experts = ExpertLayout()
        self.balance: LoadBalancing | None = None
        # The gradient of a summed loss. It changes in place, so that a recorded graph reads each step's.
        self.loss_weight = torch.ones((), device=rt.device)
        self._rt, self._stream, self._step = rt, stream, 0

    @property
    def width(self) -> int:
        """Of the hidden states that pass between pipeline stages."""
        return self.model.config.get_text_config(decoder=True).hidden_size

    def begin_step(self, step: int, loss_weight: torch.Tensor) -> None:
        self._step = step
        self.loss_weight.copy_(loss_weight)
        if self.balance is not None:
            self.balance.begin_step()

    def seed_dropout(self, micro_batch: MicroBatch) -> None:
        """Dropout then depends on no history, and tensor-parallel ranks, which share a stream, agree on it."""
        if micro_batch.index is not None:
            self._rt.backend.seed(derive_seed(*self._stream, self._step, micro_batch.index))

    def objective(self, summed: torch.Tensor) -> torch.Tensor:
        """What to differentiate. If the loss is not finite neither are its gradients, so every rank learns of it."""
        return summed * (summed.detach() * 0 + self.loss_weight)

    def forward(
        self, inputs: torch.Tensor, micro_batch: MicroBatch, instead: Callable[[], None] | None = None
    ) -> torch.Tensor | None:
        """`inputs` are the tokens, or after the first stage hidden states. `instead` is a probe that needs weights."""
        self.received, self.is_running = None if self.is_first else inputs, True
        try:
            if instead is not None:
                return instead()
            self.seed_dropout(micro_batch)
            with self._rt.autocast():
                output = self._run(micro_batch)
            if self.balance is None or not self.training:
                return output
            return self.balance.attach(output, micro_batch.targets, None if self.is_last else self.loss_weight)
        finally:
            self.received, self.is_running = None, False

    def call_model(self, micro_batch: MicroBatch, **options: Any) -> Any:
        return self._call(self.model, micro_batch, **options)

    def hidden_states(self, micro_batch: MicroBatch) -> torch.Tensor:
        """What the head, or the next stage, reads."""
        if self.decoder is not None:
            return self._call(self.model.get_submodule(self.decoder), micro_batch).last_hidden_state
        try:
            with forward_replaced(self.model.get_output_embeddings(), leave_with):
                self.call_model(micro_batch)
        except Reached as reached:
            return reached.hidden
        raise RuntimeError("The model did not call its head.")

    def _call(self, module: nn.Module, micro_batch: MicroBatch, **options: Any) -> Any:
        if self.is_planned:
            options["position_ids"] = micro_batch.positions
        if micro_batch.documents is not None:
            options["attention_mask"] = as_mask(micro_batch.documents)
        return module(input_ids=micro_batch.tokens, use_cache=False, **options)

    def _run(self, micro_batch: MicroBatch) -> torch.Tensor:
        if not self.is_last:
            return self.hidden_states(micro_batch).to(self._rt.dtype).contiguous()
        if self.head_loss is None:
            return self._own_head_loss(micro_batch)
        return self._chunked_loss(self.head_loss, self.hidden_states(micro_batch), micro_batch.targets)

    def _chunked_loss(self, head_loss: HeadLoss, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if not self.training:  # Validation losses must compare between runs with different objectives.
            head_loss = replace(head_loss, z_loss=0.0, custom=None)
        head, cast = self.model.get_output_embeddings(), self.cast_head
        part = local if head_loss.group is not None else _whole
        bias = None if head.bias is None else part(head.bias)
        if cast is None or cast.matrix is None or not cast.switch.is_on:
            return head_loss(hidden, part(head.weight), bias, targets, self.loss_weight)
        summed = head_loss(hidden, cast.matrix, bias, targets, self.loss_weight, total=cast.total)
        return _HasUsed.apply(summed, head.weight)

    def _own_head_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        targets = micro_batch.targets
        if not self.training:
            return summed_cross_entropy(self.call_model(micro_batch).logits, targets)
        if not self.adds_loss_terms:
            return summed_loss(self.call_model(micro_batch).logits, targets, self.z_loss, self.custom_loss)
        # The model shifts labels itself, so its loss lacks the last target. Only what it adds is taken from it.
        output = self.call_model(micro_batch, labels=micro_batch.tokens)
        shifted = micro_batch.tokens[:, 1:]
        added = output.loss - summed_cross_entropy(output.logits[:, :-1], shifted) / shifted.numel()
        return summed_loss(output.logits, targets, self.z_loss, self.custom_loss) + added * (targets != IGNORE).sum()


def _whole(weight: Any) -> torch.Tensor:
    return weight if local(weight) is weight else weight.full_tensor()


class _HasUsed(torch.autograd.Function):
    """Tells autograd of a weight whose gradient was written without it, so that the replicas' sum does not wait."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None
