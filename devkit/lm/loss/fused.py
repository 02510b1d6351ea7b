"""The cross-entropy as one compiled pass that turns 16-bit logits into their gradient, in place.

Nothing of the logits' size is ever stored in fp32: each is read for its row's sum, then read again and overwritten.
"""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from backends.base import Backend
from devkit.core.errors import summarise
from devkit.data.formats.conversation import IGNORE
from devkit.lm.loss.base import Chunk, Head, scaled_and_capped
from devkit.lm.private import CompileError, recompile_limit, tree_map_only

_ALIGNMENT = 64  # With rows of an odd length, such as GPT-2's 50,257 logits, a GPU takes much slower multiplies.
_VARIANTS = 64  # Each head and each number of rows compiles its own. torch's limit of 8 is for a single model.
_EAGER_SLICES = 128


class _Constants(NamedTuple):
    """What a kernel is compiled for."""

    scale: float
    cap: float | None
    z_loss: float
    size: int  # of this rank's vocabulary; any columns beyond it are padding


class _Sums(NamedTuple):
    """The terms of each row's softmax, each as one column."""

    largest: torch.Tensor
    total: torch.Tensor  # of exp(logit - largest)
    target: torch.Tensor  # the target's logit, or 0 where it is another rank's


def has_kernels(backend: Backend) -> bool:
    return _kernel(backend, _row_sums) is not None


def padded(tensor: torch.Tensor) -> torch.Tensor:
    """A head's weight or bias with zeros for more tokens, up to a number that multiplies fast."""
    missing = -len(tensor) % _ALIGNMENT
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, missing)) if missing else tensor


def fused_losses(head: Head, chunk: Chunk, size: int) -> torch.Tensor:
    """Each row's loss. Adds the rows' gradients to the chunk's, whose weight and bias were padded from `size`."""
    backend, gradients = head.backend, chunk.gradients
    constants = _Constants(head.scale, head.cap, head.z_loss, size)
    logits = backend.matmul(chunk.hidden, chunk.weight.T)
    tokens = chunk.targets - head.first_token
    sums = None  # Unless they are needed first, the kernel that makes the gradient finds them on its way.
    if head.group is not None or gradients is None:
        sums = _joined(_run(head, _row_sums, logits, chunk.bias, tokens, constants), head.group)
        if gradients is None:
            return _losses(sums, head.z_loss)
    factors = (chunk.targets != IGNORE) * gradients.grad_scale
    losses = _run(head, _overwrite_with_grad_logits, logits, chunk.bias, tokens, sums, factors, constants)
    gradients.hidden.add_(backend.matmul(logits, chunk.weight))
    if gradients.bias is not None:
        gradients.bias.add_(logits.sum(0, dtype=torch.float32)[:size])
    if gradients.weight is not None:
        aligned = size - size % _ALIGNMENT
        for start, stop in ((0, aligned), (aligned, size)):
            if start < stop:
                backend.add_product(gradients.weight[start:stop], logits[:, start:stop].T, chunk.hidden)
    return losses


@functools.cache
def _kernel(backend: Backend, plain: Callable[..., Any]) -> Callable[..., Any] | None:
    return backend.loss_kernel(plain)


def _run(head: Head, plain: Callable[..., Any], *args: Any) -> Any:
    """The kernel's result. A rank that cannot compile still finishes its pass: others may wait in a collective."""
    if head.compiler is None or not head.compiler.failure:
        try:
            with recompile_limit(_VARIANTS):
                return (_kernel(head.backend, plain) or plain)(*args)
        except CompileError as error:
            if head.compiler is None:
                raise
            head.compiler.note_failure("the loss", summarise(error))
    return _in_eager_slices(plain, *args)


def _in_eager_slices(plain: Callable[..., Any], logits: torch.Tensor, bias: torch.Tensor | None, *others: Any) -> Any:
    """`plain` on a few rows at a time. Eager code stores several fp32 copies of the logits that it is given."""
    size = -(-len(logits) // _EAGER_SLICES)
    slices = (itemgetter(slice(start, start + size)) for start in range(0, len(logits), size))
    parts = [plain(rows(logits), bias, *tree_map_only(torch.Tensor, rows, others)) for rows in slices]
    return _Sums(*map(torch.cat, zip(*parts, strict=True))) if isinstance(parts[0], _Sums) else torch.cat(parts)


def _final_logits(
    logits: torch.Tensor, bias: torch.Tensor | None, tokens: torch.Tensor, constants: _Constants
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The logits in fp32, which columns are real tokens, and where the targets are. The compiler stores none."""
    wide = logits.float() if bias is None else logits.float() + bias
    columns = torch.arange(logits.size(1), device=logits.device)
    is_real = columns < constants.size
    # A comparison, because a gather would be a kernel of its own, and one that an ignored target sends out of range.
    return scaled_and_capped(wide, constants.scale, constants.cap), is_real, (columns == tokens) & is_real


def _row_sums(logits: torch.Tensor, bias: torch.Tensor | None, tokens: torch.Tensor, constants: _Constants) -> _Sums:
    wide, is_real, is_target = _final_logits(logits, bias, tokens, constants)
    wide = torch.where(is_real, wide, -torch.inf)
    # In just this form, the compiler finds the largest and the total in one reading (an online softmax).
    largest = wide.amax(1, keepdim=True)
    total = (wide - largest).exp().sum(1, keepdim=True)
    return _Sums(largest, total, torch.where(is_target, wide, 0).sum(1, keepdim=True))


def _joined(own: _Sums, group: dist.ProcessGroup | None) -> _Sums:
    if group is None:
        return own
    largest = own.largest.clone()
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    total, target = own.total * (own.largest - largest).exp(), own.target
    both = torch.stack([total, target])
    dist.all_reduce(both, group=group)
    return _Sums(largest, both[0], both[1])


def _losses(sums: _Sums, z_loss: float) -> torch.Tensor:
    log_total = sums.total.log()
    losses = log_total + (sums.largest - sums.target)
    return losses + z_loss * (log_total + sums.largest).square() if z_loss else losses


def _overwrite_with_grad_logits(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    tokens: torch.Tensor,
    sums: _Sums | None,
    factors: torch.Tensor,
    constants: _Constants,
) -> torch.Tensor:
    """Returns each row's loss, and leaves in `logits` its gradient times the row's factor."""
    if sums is None:
        sums = _row_sums(logits, bias, tokens, constants)
    wide, is_real, is_target = _final_logits(logits, bias, tokens, constants)
    shares = 1 / sums.total
    if constants.z_loss:
        shares = shares * (1 + 2 * constants.z_loss * (sums.total.log() + sums.largest))
    grad_logits = ((wide - sums.largest).exp() * shares - is_target.float()) * (factors * constants.scale)
    if constants.cap is not None:
        grad_logits = grad_logits * (1 - (wide / constants.cap).square())
    logits.copy_(torch.where(is_real, grad_logits, 0))
    return _losses(sums, constants.z_loss)
