"""What every route to the head's loss is given, and the matrix multiplies that they all end with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from backends.base import Backend
from devkit.runtime.compiling import Compiler

# From some rows' fp32 logits over the whole vocabulary, their targets and any teacher's logits, to a loss for each row.
RowLoss = Callable[..., torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Head:
    """An output head, whose logits are `cap * tanh(scale * (hidden @ weight.T + bias) / cap)`."""

    backend: Backend
    dtype: torch.dtype = torch.float32  # of the matrix multiplies; the softmax is always fp32
    scale: float = 1.0
    cap: float | None = None
    z_loss: float = 0.0  # times the square of each row's logsumexp, added to its loss
    custom: RowLoss | None = None  # in place of the cross-entropy
    group: dist.ProcessGroup | None = None  # the ranks that each hold a part of the vocabulary
    first_token: int = 0  # of this rank's part
    part_size: int | None = None  # of the largest part, so that all ranks cut the rows alike
    vocabulary: int | None = None  # of all parts together, which only `custom` needs
    compiler: Compiler | None = None  # is told if the fused route's kernels cannot be compiled


class Gradients(NamedTuple):
    """Sums in fp32, already multiplied by `grad_scale`. None stands for a weight that is not trained."""

    hidden: torch.Tensor
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    grad_scale: torch.Tensor  # one number, or in a chunk a column with one for each row
    is_total: bool = False  # whether `weight` is the caller's own sum over micro-batches


class Chunk(NamedTuple):
    """Some rows, and this rank's part of the head. `hidden` and `weight` are in the compute format."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    targets: torch.Tensor  # one column
    gradients: Gradients | None  # None in evaluation
    taught: torch.Tensor | None = None  # the inputs of a teacher's head, for the same rows


def scaled_and_capped(logits: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
    return logits * scale if cap is None else torch.tanh(logits * (scale / cap)) * cap


def add_gradients(head: Head, chunk: Chunk, grad_logits: torch.Tensor, tokens: slice = slice(None)) -> None:
    """Add to the chunk's gradients, from the gradient of its rows' product with these tokens' weights."""
    assert chunk.gradients is not None
    if chunk.gradients.bias is not None:
        chunk.gradients.bias[tokens].add_(grad_logits.sum(0, dtype=torch.float32))
    grad_logits = grad_logits.to(head.dtype)
    chunk.gradients.hidden.add_(head.backend.matmul(grad_logits, chunk.weight[tokens]))
    if chunk.gradients.weight is not None:
        # Without a total this is the plain path, which the start-up check holds a backend's own kernel to.
        kind = type(head.backend) if chunk.gradients.is_total else Backend
        kind.add_product(head.backend, chunk.gradients.weight[tokens], grad_logits.T, chunk.hidden)
