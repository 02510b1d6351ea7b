"""The cross-entropy in plain operators, on tiles of the vocabulary that stay in a CPU's cache."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist

from devkit.data.formats.conversation import IGNORE
from devkit.lm.loss.base import Chunk, Head, add_gradients

_LOG2_E = math.log2(math.e)  # The softmax is taken in base 2, whose exponential is the faster one on a CPU.


class _Tile(NamedTuple):
    """Some rows' logits for a tile of the vocabulary."""

    powers: torch.Tensor  # 2 ** (logit - shift)
    shift: torch.Tensor  # each row's largest logit here
    total: torch.Tensor  # of each row's powers
    target: torch.Tensor  # the target's logit, in the rows whose target lies here
    slope: torch.Tensor | None  # the cap's derivative


def tiled_losses(head: Head, chunk: Chunk) -> torch.Tensor:
    """Each row's loss. Adds the rows' gradients to the chunk's."""
    size = len(chunk.weight)
    width = head.backend.tile_tokens or size
    spans = [slice(start, start + width) for start in range(0, size, width)]
    tokens = chunk.targets - head.first_token
    # For each tile, the rows whose target lies in it, and the target's column there.
    holds = (torch.arange(len(spans), device=tokens.device).view(-1, 1, 1) == tokens // width) & (tokens < size)
    columns = holds * (tokens % width)
    tiles = [_tile(head, chunk, span, column) for span, column in zip(spans, columns, strict=True)]
    losses, logsumexp, shares = _join(head, tiles, holds)
    if head.z_loss:
        losses = losses + head.z_loss * logsumexp.square()
        shares = shares * (1 + 2 * head.z_loss * logsumexp)
    if chunk.gradients is None:
        return losses
    factors = (chunk.targets != IGNORE) * head.scale * chunk.gradients.grad_scale
    for tile, span, share, column, hit in zip(tiles, spans, shares * factors, columns, holds * -factors, strict=True):
        grad_logits = tile.powers.mul_(share).scatter_add_(1, column, hit)  # softmax - one-hot
        if tile.slope is not None:
            grad_logits.mul_(tile.slope)
        add_gradients(head, chunk, grad_logits, span)
    return losses


def _tile(head: Head, chunk: Chunk, span: slice, column: torch.Tensor) -> _Tile:
    logits, slope = head.backend.matmul(chunk.hidden, chunk.weight[span].T).float(), None
    if chunk.bias is not None:
        logits.add_(chunk.bias[span])
    if head.cap is not None:
        slope = logits.mul_(head.scale / head.cap).tanh_().square().neg_().add_(1)
        logits.mul_(head.cap)
    elif head.scale != 1:
        logits.mul_(head.scale)
    shift = logits.amax(1, keepdim=True).mul_(_LOG2_E)
    target = torch.add(-shift, logits, alpha=_LOG2_E, out=logits).gather(1, column)
    return _Tile(logits.exp2_(), shift, logits.sum(1, keepdim=True), target, slope)


def _join(head: Head, tiles: list[_Tile], holds: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each row's cross-entropy and logsumexp, and for each tile what turns its powers into probabilities."""
    shifts = torch.stack([tile.shift for tile in tiles])
    largest = shifts.amax(0)
    if head.group is not None:
        dist.all_reduce(largest, dist.ReduceOp.MAX, head.group)
    shifts -= largest
    totals = torch.stack([tile.total for tile in tiles]) * shifts.exp2()
    targets = (torch.stack([tile.target for tile in tiles]) + shifts).masked_fill(~holds, 0)
    total, target = both = torch.stack([totals.sum(0), targets.sum(0)])
    if head.group is not None:
        dist.all_reduce(both, group=head.group)
    log_total = total.log2()
    return (log_total - target) / _LOG2_E, (log_total + largest) / _LOG2_E, shifts.exp2() / total
