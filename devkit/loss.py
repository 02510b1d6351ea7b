"""The output head and the cross-entropy in one pass over chunks of rows, so that the logits are never held whole."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from devkit.data.rows import IGNORE


@dataclass(frozen=True, kw_only=True)
class HeadLoss:
    """The summed loss of the logits `cap * tanh(scale * (hidden @ weight.T + bias) / cap)`."""

    chunk_logits: int  # how many logits to hold at once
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
        lift: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`lift` is the factor that the backward pass will bring, which fp16 needs early to keep its small values."""
        hidden, targets = hidden.flatten(0, -2), targets.flatten()
        with torch.autocast(hidden.device.type, enabled=False):
            if torch.is_grad_enabled():
                return _GradientsInForward.apply(hidden, weight, bias, targets, lift, self)
            return self.compute(hidden, weight, bias, targets)

    def compute(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        gradients: "_Gradients | None" = None,
    ) -> torch.Tensor:
        hidden, weight = hidden.to(self.dtype), weight.to(self.dtype)
        counts = (targets != IGNORE).unsqueeze(1)
        columns = targets.unsqueeze(1) - self.first_token
        held_here = (columns >= 0) & (columns < len(weight))
        columns = columns * held_here
        chunks = -(-len(hidden) * (self.part_size or len(weight)) // self.chunk_logits)
        rows_per_chunk = -(-len(hidden) // chunks)
        workspace = hidden.new_empty(rows_per_chunk, len(weight))
        losses = []
        for start in range(0, len(hidden), rows_per_chunk):
            rows = slice(start, start + rows_per_chunk)
            logits, slope = self._logits(hidden[rows], weight, bias, workspace)
            loss, total = self._exponentiate(logits, columns[rows], held_here[rows])
            losses.append(loss)
            if gradients is not None:
                # total * (softmax - one-hot), whose rows are divided later, where they are narrow.
                logits.scatter_add_(1, columns[rows], -total * held_here[rows])
                if slope is not None:
                    logits.mul_(slope)
                gradients.add(rows, logits, counts[rows] * self.scale / total, hidden[rows], weight)
        return torch.cat(losses).masked_fill(~counts, 0).sum()

    def _logits(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, workspace: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The logits in fp32, and the cap's derivative at each."""
        logits = torch.mm(hidden, weight.T, out=workspace[: len(hidden)]).float()
        if bias is not None:
            logits.add_(bias)
        if self.cap is None:
            return (logits if self.scale == 1 else logits.mul_(self.scale)), None
        logits.mul_(self.scale / self.cap).tanh_()
        slope = logits.square().neg_().add_(1)
        return logits.mul_(self.cap), slope

    def _exponentiate(
        self, logits: torch.Tensor, columns: torch.Tensor, held_here: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Turn logits into unnormalised probabilities in place. Returns each row's loss, and its total."""
        largest = logits.amax(1, keepdim=True)
        if self.group is not None:
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        target_logit = (logits.gather(1, columns) - largest) * held_here
        total = logits.sub_(largest).exp_().sum(1, keepdim=True)
        if self.group is not None:
            both = torch.stack([total, target_logit])
            dist.all_reduce(both, group=self.group)
            total, target_logit = both
        return total.log() - target_logit, total


class _Gradients:
    """The head's gradients in fp32, built up chunk by chunk."""

    def __init__(self, hidden: torch.Tensor, has_bias: bool, lift: torch.Tensor | None) -> None:
        self.hidden = torch.empty_like(hidden, dtype=torch.float32, memory_format=torch.contiguous_format)
        self.weight: torch.Tensor | None = None
        self.bias: torch.Tensor | None = None
        self.has_bias, self.lift = has_bias, lift

    def add(
        self, rows: slice, errors: torch.Tensor, row_factors: torch.Tensor, hidden: torch.Tensor, weight: torch.Tensor
    ) -> None:
        """The gradient of these rows' logits is `errors * row_factors`."""
        if self.lift is not None:
            row_factors = row_factors * self.lift
        if self.has_bias:
            part = torch.mm(row_factors.T, errors).squeeze(0)
            self.bias = part if self.bias is None else self.bias.add_(part)
        if weight.dtype == torch.float32:
            torch.mm(errors, weight, out=self.hidden[rows]).mul_(row_factors)
            scaled = hidden * row_factors
            self.weight = torch.mm(errors.T, scaled) if self.weight is None else self.weight.addmm_(errors.T, scaled)
        else:
            errors = errors.mul_(row_factors).to(weight.dtype)
            self.hidden[rows] = torch.mm(errors, weight)
            part = torch.mm(errors.T, hidden)
            self.weight = part.float() if self.weight is None else self.weight.add_(part)


class _GradientsInForward(torch.autograd.Function):
    """Making the gradients while a chunk's logits are at hand saves storing them, and computing them again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        lift: torch.Tensor | None,
        head: HeadLoss,
    ) -> torch.Tensor:
        ctx.gradients = _Gradients(hidden, bias is not None, lift)
        loss = head.compute(hidden, weight, bias, targets, ctx.gradients)
        if head.group is not None:
            dist.all_reduce(ctx.gradients.hidden, group=head.group)
        return loss

    @staticmethod
    def backward(ctx: Any, factor: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # With no other holder, autograd adds to these tensors in place.
        if gradients.lift is not None:
            factor = factor / gradients.lift
        made = (gradients.hidden, gradients.weight, gradients.bias)
        return *(None if gradient is None else gradient.mul_(factor) for gradient in made), None, None, None
