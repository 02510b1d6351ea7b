"""The output head and its loss in one pass over chunks of rows, so that the logits are never held whole."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from devkit.data.formats.conversation import IGNORE
from devkit.lm.loss.base import Chunk, Gradients, Head, RowLoss
from devkit.lm.loss.custom import custom_losses, row_losses
from devkit.lm.loss.fused import fused_losses, has_kernels, padded
from devkit.lm.loss.tiled import tiled_losses

_UNFUSED_BYTES = 8  # held for each logit: itself in 16 bits and in fp32, and its gradient in 16
_ROW_MULTIPLE = 128  # of a fused chunk, so that it fills the tiles of a GPU's matrix multiply


class Targets(NamedTuple):
    """What the loss is told of each row, besides its hidden state."""

    tokens: torch.Tensor
    weights: torch.Tensor | None = None  # of the rows' losses
    taught: torch.Tensor | None = None  # the inputs of a teacher's head

    @classmethod
    def flat(cls, tokens: torch.Tensor, weights: torch.Tensor | None, taught: torch.Tensor | None) -> "Targets":
        if weights is not None:  # An ignored target's weight may be anything, such as 0 / 0.
            weights = weights.masked_fill(tokens == IGNORE, 0).flatten()
        return cls(tokens.flatten(), weights, None if taught is None else taught.flatten(0, -2))

    def of(self, rows: slice | torch.Tensor) -> "Targets":
        return Targets(self.tokens[rows], *(None if each is None else each[rows] for each in self[1:]))

    def weighted_sum(self, losses: torch.Tensor) -> torch.Tensor:
        return (losses if self.weights is None else losses * self.weights).sum()


def summed_loss(
    logits: torch.Tensor,
    targets: torch.Tensor,
    z_loss: float = 0.0,
    custom: RowLoss | None = None,
    *,
    weights: torch.Tensor | None = None,
    taught: torch.Tensor | None = None,
) -> torch.Tensor:
    """`HeadLoss` for logits that a model has made itself."""
    logits, flat = logits.flatten(0, -2).float(), Targets.flat(targets, weights, taught)
    with torch.autocast(logits.device.type, enabled=False):
        if custom is not None:  # This keeps an ignored row's gradient at 0, whatever the function makes of that row.
            logits = torch.where((flat.tokens == IGNORE).unsqueeze(1), logits.detach(), logits)
        return flat.weighted_sum(row_losses(logits, flat.tokens, z_loss=z_loss, custom=custom, taught=flat.taught))


@dataclass(frozen=True, kw_only=True)
class HeadLoss(Head):
    """The sum of the rows' losses, without those whose target is ignored."""

    fused: bool = False  # whether to use the backend's loss kernel, if it has one

    @property
    def is_fused(self) -> bool:
        return self.fused and self.custom is None and has_kernels(self.backend)

    def __call__(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        grad_scale: torch.Tensor | None = None,
        total: torch.Tensor | None = None,
        *,
        weights: torch.Tensor | None = None,
        taught: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The summed loss. `grad_scale` is the backward pass's factor: fp16 needs it early, to keep small values.

        Given an fp32 `total`, this call adds the weight's gradient to it, and autograd gets none. That saves zeroing,
        rescaling and adding a matrix of the weight's size, but `grad_scale` must then be exact.
        """
        hidden, flat = hidden.flatten(0, -2), Targets.flat(targets, weights, taught)
        if (rows := self._counted_rows(flat.tokens)) is not None:
            hidden, flat = hidden.index_select(0, rows), flat.of(rows)
        with torch.autocast(hidden.device.type, enabled=False):
            if not torch.is_grad_enabled():
                return flat.weighted_sum(self.compute(hidden, weight, bias, flat))
            if total is not None and grad_scale is None:
                raise ValueError("A gradient that is added to `total` cannot be scaled later. Give grad_scale.")
            return _GradientsInForward.apply(hidden, weight, bias, flat, grad_scale, total, self)

    @torch.no_grad()
    def log_probs(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor
    ) -> torch.Tensor:
        """Each target's log-probability, in the targets' shape, and 0 for one that is ignored."""
        hidden, flat = hidden.flatten(0, -2), Targets(targets.flatten())
        counted = self._counted_rows(flat.tokens)
        rows, scores = slice(None) if counted is None else counted, hidden.new_zeros(len(hidden), dtype=torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):
            scores[rows] = -replace(self, z_loss=0.0, custom=None).compute(hidden[rows], weight, bias, flat.of(rows))
        return scores.view(targets.shape)

    def compute(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: Targets,
        gradients: Gradients | None = None,
    ) -> torch.Tensor:
        """Each row's loss, before its weight. Adds the weighted rows' gradients to `gradients`."""
        # Detached, so that training and evaluation share a compiled kernel.
        hidden, weight = hidden.detach().to(self.dtype), weight.detach().to(self.dtype)
        bias = None if bias is None else bias.detach()
        size = self._chunk_rows(len(hidden), self.part_size or len(weight), targets.taught is not None)
        route: Callable[[Head, Chunk], torch.Tensor] = tiled_losses if self.custom is None else custom_losses
        if self.is_fused:
            route = functools.partial(fused_losses, size=len(weight))
            weight, bias = padded(weight), None if bias is None else padded(bias)
        losses = []
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            tokens, weights, taught = targets.of(rows)
            own = gradients and gradients._replace(hidden=gradients.hidden[rows])
            if own is not None and weights is not None:
                own = own._replace(grad_scale=own.grad_scale * weights.unsqueeze(1))
            losses.append(route(self, Chunk(hidden[rows], weight, bias, tokens.unsqueeze(1), own, taught)))
        return torch.cat(losses).squeeze(1).masked_fill(targets.tokens == IGNORE, 0)

    def _counted_rows(self, targets: torch.Tensor) -> torch.Tensor | None:
        """The rows that have a target, or None to keep all. One always stays, so that every weight gets a gradient."""
        # An accelerator would have to tell the host how many rows count, and compile its kernel for each number.
        if self.backend.is_accelerator or (counts := targets != IGNORE).all():
            return None
        return counts.nonzero().flatten() if counts.any() else targets.new_zeros(1)

    def _chunk_rows(self, rows: int, tokens: int, has_teacher: bool) -> int:
        """The rows in each of some equal chunks, which take about the same memory on every route."""
        logits = self.backend.chunk_logits
        if self.custom is not None:  # Autograd holds several fp32 copies, of the whole vocabulary.
            logits, tokens = math.ceil(logits / (4 if has_teacher else 2)), self.vocabulary or tokens
        elif self.is_fused:
            logits = logits * _UNFUSED_BYTES // self.dtype.itemsize
        size = math.ceil(rows / math.ceil(rows * tokens / logits))
        if self.is_fused and size > _ROW_MULTIPLE:
            size += -size % _ROW_MULTIPLE
        return size


class _GradientsInForward(torch.autograd.Function):
    """The loss, with its gradients made while a chunk's logits are at hand, so that none is stored or remade."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: Targets,
        grad_scale: torch.Tensor | None,
        total: torch.Tensor | None,
        head: HeadLoss,
    ) -> torch.Tensor:
        def zeros(*shape: int) -> torch.Tensor:
            return hidden.new_zeros(shape, dtype=torch.float32)

        ctx.dtypes = hidden.dtype, weight.dtype, None if bias is None else bias.dtype
        ctx.gradients = gradients = Gradients(
            hidden=zeros(*hidden.shape),
            weight=zeros(*weight.shape) if total is None and weight.requires_grad else None,
            bias=zeros(*bias.shape) if bias is not None and bias.requires_grad else None,
            grad_scale=zeros() + 1 if grad_scale is None else grad_scale,
        )
        if total is not None:
            gradients = gradients._replace(weight=total, is_total=True)
        loss = targets.weighted_sum(head.compute(hidden, weight, bias, targets, gradients))
        if head.group is not None:
            dist.all_reduce(gradients.hidden, group=head.group)
        return loss

    @staticmethod
    def backward(ctx: Any, factor: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *made, grad_scale, _ = ctx.gradients
        del ctx.gradients  # With no other reference, autograd adds to these tensors in place.
        scaled = [
            _scaled(gradient, factor / grad_scale, dtype) for gradient, dtype in zip(made, ctx.dtypes, strict=True)
        ]
        return *scaled, None, None, None, None


def _scaled(gradient: torch.Tensor | None, factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    if gradient is None:
        return None
    if dtype == gradient.dtype:
        return gradient.mul_(factor)
    return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))  # Autograd's cast would reread it.
