"""The output head and the cross-entropy in one pass over chunks of rows, so that the logits are never held whole."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from backends.base import Backend
from devkit.data.rows import IGNORE

_LOG2_E = math.log2(math.e)  # The softmax is taken in base 2, whose exponential is the faster one on a CPU.


class _Tile(NamedTuple):
    """Some rows' logits for a stretch of the vocabulary, which is narrow enough to stay in the cache."""

    powers: torch.Tensor  # 2 ** (logit - shift)
    shift: torch.Tensor  # each row's largest logit here
    total: torch.Tensor  # of each row's powers
    target: torch.Tensor  # the target's logit, in the rows whose target lies here
    slope: torch.Tensor | None  # the cap's derivative


class _Gradients(NamedTuple):
    """In fp32, and already multiplied by `grad_scale`."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    grad_scale: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class HeadLoss:
    """The summed loss of the logits `cap * tanh(scale * (hidden @ weight.T + bias) / cap)`."""

    backend: Backend
    dtype: torch.dtype = torch.float32  # of the matrix multiplies; the softmax is always fp32
    scale: float = 1.0
    cap: float | None = None
    group: dist.ProcessGroup | None = None  # the ranks that each hold a part of the vocabulary
    first_token: int = 0  # of this rank's part
    part_size: int | None = None  # of the largest part, so that all ranks cut the rows alike

    def __call__(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        grad_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`grad_scale` is the factor that the backward pass will bring: fp16 needs it early, to keep small values."""
        hidden, targets = hidden.flatten(0, -2), targets.flatten()
        with torch.autocast(hidden.device.type, enabled=False):
            if torch.is_grad_enabled():
                return _GradientsInForward.apply(hidden, weight, bias, targets, grad_scale, self)
            return self.compute(hidden, weight, bias, targets)

    def compute(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        gradients: _Gradients | None = None,
    ) -> torch.Tensor:
        hidden, weight, targets = hidden.to(self.dtype), weight.to(self.dtype), targets.unsqueeze(1)
        chunks = math.ceil(len(hidden) * (self.part_size or len(weight)) / self.backend.chunk_logits)
        size = math.ceil(len(hidden) / chunks)
        losses = []
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            own = gradients and gradients._replace(hidden=gradients.hidden[rows])
            losses.append(self._chunk(hidden[rows], weight, bias, targets[rows], own))
        return torch.cat(losses).masked_fill(targets == IGNORE, 0).sum()

    def _chunk(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        gradients: _Gradients | None,
    ) -> torch.Tensor:
        """Each row's loss. Adds the rows' gradients to `gradients`."""
        width = self.backend.tile_tokens or len(weight)
        spans = [slice(start, start + width) for start in range(0, len(weight), width)]
        tokens = targets - self.first_token
        # For each tile, the rows whose target lies in it, and the target's column there.
        holds = (torch.arange(len(spans), device=hidden.device).view(-1, 1, 1) == tokens // width) & (
            tokens < len(weight)
        )
        columns = holds * (tokens % width)
        tiles = [
            self._tile(hidden, weight[span], None if bias is None else bias[span], column)
            for span, column in zip(spans, columns, strict=True)
        ]
        losses, shares = self._join(tiles, holds)
        if gradients is None:
            return losses
        factors = (targets != IGNORE) * self.scale * gradients.grad_scale
        for tile, span, share, column, hit in zip(
            tiles, spans, shares * factors, columns, holds * -factors, strict=True
        ):
            errors = tile.powers.mul_(share).scatter_add_(1, column, hit)  # softmax - one-hot
            if tile.slope is not None:
                errors.mul_(tile.slope)
            if gradients.bias is not None:
                gradients.bias[span].add_(errors.sum(0))
            errors = errors.to(self.dtype)
            gradients.hidden.add_(self.backend.matmul(errors, weight[span]))
            gradients.weight[span].add_(self.backend.matmul(errors.T, hidden))
        return losses

    def _tile(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, column: torch.Tensor
    ) -> _Tile:
        logits, slope = self.backend.matmul(hidden, weight.T).float(), None
        if bias is not None:
            logits.add_(bias)
        if self.cap is not None:
            slope = logits.mul_(self.scale / self.cap).tanh_().square().neg_().add_(1)
            logits.mul_(self.cap)
        elif self.scale != 1:
            logits.mul_(self.scale)
        shift = logits.amax(1, keepdim=True).mul_(_LOG2_E)
        target = torch.add(-shift, logits, alpha=_LOG2_E, out=logits).gather(1, column)
        return _Tile(logits.exp2_(), shift, logits.sum(1, keepdim=True), target, slope)

    def _join(self, tiles: list[_Tile], holds: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's loss, and for each tile what turns its powers into probabilities."""
        shifts = torch.stack([tile.shift for tile in tiles])
        largest = shifts.amax(0)
        if self.group is not None:
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        shifts -= largest
        totals = torch.stack([tile.total for tile in tiles]) * shifts.exp2()
        targets = (torch.stack([tile.target for tile in tiles]) + shifts).masked_fill(~holds, 0)
        total, target = both = torch.stack([totals.sum(0), targets.sum(0)])
        if self.group is not None:
            dist.all_reduce(both, group=self.group)
        return (total.log2() - target) / _LOG2_E, shifts.exp2() / total


class _GradientsInForward(torch.autograd.Function):
    """Making the gradients while a chunk's logits are at hand saves storing them, and computing them again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        grad_scale: torch.Tensor | None,
        head: HeadLoss,
    ) -> torch.Tensor:
        def zeros(*shape: int) -> torch.Tensor:
            return hidden.new_zeros(shape, dtype=torch.float32)

        for_bias = None if bias is None else zeros(*bias.shape)
        ctx.gradients = _Gradients(
            zeros(*hidden.shape), zeros(*weight.shape), for_bias, zeros() + 1 if grad_scale is None else grad_scale
        )
        loss = head.compute(hidden, weight, bias, targets, ctx.gradients)
        if head.group is not None:
            dist.all_reduce(ctx.gradients.hidden, group=head.group)
        return loss

    @staticmethod
    def backward(ctx: Any, factor: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *made, grad_scale = ctx.gradients
        del ctx.gradients  # With no other holder, autograd adds to these tensors in place.
        return (
            *(None if gradient is None else gradient.mul_(factor / grad_scale) for gradient in made),
            None,
            None,
            None,
        )
