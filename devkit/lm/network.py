"""A transformers model with its loss: the module that DDP, FSDP or a pipeline stage wraps."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from devkit.core.seeds import derive_seed
from devkit.core.shards import local
from devkit.data.rows import IGNORE
from devkit.lm.loss import HeadLoss
from devkit.runtime.runtime import Runtime


class Reached(Exception):
    """Leaves an unmodified model's forward pass early, with the hidden states at that point."""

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

    def __init__(self, rt: Runtime, model: Any, stream: tuple[int, ...], context_part: int | None) -> None:
        """`stream` names this rank's dropout. `context_part` is its part of each row, or None without a plan."""
        super().__init__()
        self.model = model
        self.head_loss: HeadLoss | None = None  # None: the model's own head makes the logits
        self.adds_loss_terms = False  # such as a router's load balancing
        self.is_first = self.is_last = True
        self.is_planned = context_part is not None
        self.received: torch.Tensor | None = None  # the hidden states from the stage before
        self._rt, self._stream, self._context_part = rt, stream, context_part
        self._step = self._passes = 0
        self._grad_scale: torch.Tensor | None = None

    def begin_step(self, step: int, tokens: int) -> None:
        self._step, self._passes = step, 0
        self._grad_scale = self._rt.scaler.scale / max(tokens, 1) if self._rt.scaler else None

    def forward(
        self, inputs: torch.Tensor, targets: torch.Tensor, instead: Callable[[torch.Tensor], None] | None = None
    ) -> torch.Tensor | None:
        """`inputs` are tokens, or after the first stage hidden states. `instead` is a probe that needs the weights."""
        if not self.is_first:
            self.received, inputs = inputs, torch.zeros_like(targets)
        try:
            if instead is not None:
                return instead(inputs)
            if self.training:
                # Dropout then depends on no history, and tensor-parallel ranks, which share a stream, agree on it.
                self._rt.backend.seed(derive_seed(*self._stream, self._step, self._passes))
                self._passes += 1
            with self._rt.autocast():
                output = self._run(inputs, targets)
        finally:
            self.received = None
        if not self.is_planned and self.training:
            output = _UsesEveryWeight.apply(output, *self.parameters())
        return output

    def call_model(self, tokens: torch.Tensor, **options: Any) -> Any:
        if self._context_part is not None:
            options["position_ids"] = _positions(self._context_part, tokens.size(1), tokens.device)
        return self.model(input_ids=tokens, use_cache=False, **options)

    def _run(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self.is_last and self.head_loss is None:
            return self._own_head_loss(tokens, targets)
        head = self.model.get_output_embeddings()
        try:
            with forward_replaced(head, leave_with):
                self.call_model(tokens)
        except Reached as reached:
            hidden = reached.hidden
        if self.head_loss is None:
            return hidden.contiguous()
        part = local if self.head_loss.group is not None else _whole
        return self.head_loss(
            hidden, part(head.weight), None if head.bias is None else part(head.bias), targets, self._grad_scale
        )

    def _own_head_loss(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if not (self.adds_loss_terms and self.training):
            return summed_cross_entropy(self.call_model(tokens).logits, targets)
        # The model shifts labels itself, so its loss lacks the last target. Only what it adds is taken from it.
        labels = torch.cat([tokens[:, :1], targets[:, :-1]], 1)
        output = self.call_model(tokens, labels=labels)
        its_mean = summed_cross_entropy(output.logits[:, :-1], targets[:, :-1]) / (targets[:, :-1] != IGNORE).sum()
        return summed_cross_entropy(output.logits, targets) + (output.loss - its_mean) * (targets != IGNORE).sum()


def _whole(weight: Any) -> torch.Tensor:
    return weight if local(weight) is weight else weight.full_tensor()


@functools.lru_cache(maxsize=4)
def _positions(part: int, length: int, device: torch.device) -> torch.Tensor:
    return torch.arange(part * length, (part + 1) * length, device=device).unsqueeze(0)


class _UsesEveryWeight(torch.autograd.Function):
    """DDP waits for a gradient of each weight, but an architecture without a plan may skip some in a pass."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.count = len(weights)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, *[None] * ctx.count
