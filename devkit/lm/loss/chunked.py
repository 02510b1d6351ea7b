"""The output head and its loss in one pass over chunks of rows, so that the logits are never held whole."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from devkit.data.formats.conversation import IGNORE
from devkit.lm.loss.base import Chunk, Gradients, Head, RowLoss
from devkit.lm.loss.custom import custom_losses, row_losses
from devkit.lm.loss.fused import fused_losses, has_kernels, padded
from devkit.lm.loss.tiled import tiled_losses

_UNFUSED_BYTES = 8  # held for each logit: itself in 16 bits and in fp32, and its gradient in 16
_ROW_MULTIPLE = 128  # of a fused chunk, so that it fills the tiles of a GPU's matrix multiply


def summed_loss(
    logits: torch.Tensor, targets: torch.Tensor, z_loss: float = 0.0, custom: RowLoss | None = None
) -> torch.Tensor:
    """`HeadLoss` for logits that a model has made itself."""
    logits, targets = logits.flatten(0, -2).float(), targets.flatten()
    with torch.autocast(logits.device.type, enabled=False):
        if custom is not None:  # This keeps an ignored row's gradient at 0, whatever the function makes of that row.
            logits = torch.where((targets == IGNORE).unsqueeze(1), logits.detach(), logits)
        return row_losses(logits, targets, z_loss=z_loss, custom=custom).sum()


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
    ) -> torch.Tensor:
        """The summed loss. `grad_scale` is the backward pass's factor: fp16 needs it early, to keep small values.

        Given an fp32 `total`, this call adds the weight's gradient to it, and autograd gets none. That saves zeroing,
        rescaling and adding a matrix of the weight's size, but `grad_scale` must then be exact.
        """
        hidden, targets = hidden.flatten(0, -2), targets.flatten()
        # An accelerator would have to tell the host how many rows count, and compile its kernel for each number.
        if not self.backend.is_accelerator:
            hidden, targets = _counted_rows(hidden, targets)
        with torch.autocast(hidden.device.type, enabled=False):
            if not torch.is_grad_enabled():
                return self.compute(hidden, weight, bias, targets)
            if total is not None and grad_scale is None:
                raise ValueError("A gradient that is added to `total` cannot be scaled later. Give grad_scale.")
            return _GradientsInForward.apply(hidden, weight, bias, targets, grad_scale, total, self)

    def compute(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        gradients: Gradients | None = None,
    ) -> torch.Tensor:
        # Detached, so that training and evaluation share a compiled kernel.
        hidden, weight = hidden.detach().to(self.dtype), weight.detach().to(self.dtype)
        bias, targets = None if bias is None else bias.detach(), targets.unsqueeze(1)
        size = self._chunk_rows(len(hidden), self.part_size or len(weight))
        route: Callable[[Head, Chunk], torch.Tensor] = tiled_losses if self.custom is None else custom_losses
        if self.is_fused:
            route = functools.partial(fused_losses, size=len(weight))
            weight, bias = padded(weight), None if bias is None else padded(bias)
        losses = []
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            own = gradients and gradients._replace(hidden=gradients.hidden[rows])
            losses.append(route(self, Chunk(hidden[rows], weight, bias, targets[rows], own)))
        return torch.cat(losses).masked_fill(targets == IGNORE, 0).sum()

    def _chunk_rows(self, rows: int, tokens: int) -> int:
        """The rows in each of some equal chunks, which take about the same memory on every route."""
        logits = self.backend.chunk_logits
        if self.custom is not None:  # Autograd holds several fp32 copies, of the whole vocabulary.
            logits, tokens = math.ceil(logits / 2), self.vocabulary or tokens
        elif self.is_fused:
            logits = logits * _UNFUSED_BYTES // self.dtype.itemsize
        size = math.ceil(rows / math.ceil(rows * tokens / logits))
        if self.is_fused and size > _ROW_MULTIPLE:
            size += -size % _ROW_MULTIPLE
        return size


def _counted_rows(hidden: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows that have a target. One row always stays, so that every weight gets its gradient."""
    counts = targets != IGNORE
    if counts.all():
        return hidden, targets
    rows = counts.nonzero().flatten() if counts.any() else targets.new_zeros(1)
    return hidden.index_select(0, rows), targets[rows]


class _GradientsInForward(torch.autograd.Function):
    """The loss, with its gradients made while a chunk's logits are at hand, so that none is stored or remade."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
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
        loss = head.compute(hidden, weight, bias, targets, gradients)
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
