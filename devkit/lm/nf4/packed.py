"""One rank's part of a matrix in NF4, and its products.

The blocks are those of the whole matrix, so that no layout changes a value. Where a cut runs through blocks, the part
is held in shorter pieces, each with its block's scale.
"""

import math
from typing import Any

import torch
from torch import nn

from devkit.core.errors import Refusal
from devkit.core.shards import local, local_region
from devkit.lm.moe.grouped_mm import grouped_linear
from devkit.models.weights.nf4 import BLOCK, VALUES_AT_ONCE, dequantise, quantise


class PackedWeight(nn.Module):
    """Takes the place of a matrix or a stack of experts, which --tp or --ep may have cut. FSDP shards it by piece."""

    def __init__(self, name: str, weight: torch.Tensor) -> None:
        super().__init__()
        self.shape, self.dtype = list(local(weight).shape), weight.dtype
        self._whole_width, width = weight.size(-1), self.shape[-1]
        self._start = sum(
            span.start * math.prod(weight.shape[axis + 1 :]) for axis, span in enumerate(local_region(weight))
        )
        # Whole rows follow each other in the matrix. A part of each row is a run of its own.
        run = width if width < self._whole_width else math.prod(self.shape) * (self.shape != list(weight.shape))
        self._piece = math.gcd(BLOCK, run, self._start)
        if self._piece == 1:
            raise Refusal(
                f"--quantize packs two values in a byte, and this layout cuts {name} between them. Use a smaller --tp "
                "or --ep, with --dp-mode fsdp or --pp to save memory."
            )
        pieces = math.ceil(math.prod(self.shape) / self._piece)
        # The scales are fp32, but held as bytes: FSDP would cast floats to the compute format.
        self.codes, self.scales = (
            nn.Parameter(torch.empty(pieces, size, dtype=torch.uint8, device="meta"), requires_grad=False)
            for size in (self._piece // 2, 4)
        )

    @torch.no_grad()
    def fill(self, whole: torch.Tensor) -> None:
        """Quantise the blocks of the whole matrix that this rank has a piece of."""
        values, held, width = whole.reshape(-1), local_region(self.codes)[0], self.shape[-1]
        for start in range(held.start, held.stop, step := VALUES_AT_ONCE // BLOCK):
            in_part = torch.arange(start, min(start + step, held.stop)) * self._piece
            in_whole = self._start + in_part // width * self._whole_width + in_part % width
            first, last = (int(place) // BLOCK * BLOCK for place in (in_whole[0], in_whole[-1]))
            (codes, scales), places = quantise(values[first : last + BLOCK]), in_whole - first
            rows = slice(start - held.start, start - held.start + step)
            local(self.codes)[rows] = codes.view(-1, self._piece // 2)[places // self._piece]
            local(self.scales)[rows] = scales[places // BLOCK].unsqueeze(1).view(torch.uint8)

    def unpacked(self) -> torch.Tensor:
        return _unpack(self.codes, self.scales, self.shape, self.dtype)

    def forward(
        self, rows: torch.Tensor, is_transposed: bool = False, counts: torch.Tensor | None = None, kernel: bool = False
    ) -> torch.Tensor:
        """The rows times the matrix, in their format. For a stack, `counts` and `kernel` are `grouped_linear`'s."""
        return _nf4_linear(rows, self.codes, self.scales, self.shape, is_transposed, counts, kernel)


def _unpack(codes: torch.Tensor, scales: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return dequantise(codes, scales.view(torch.float32).flatten(), dtype)[: math.prod(shape)].view(shape)


# An operator, so that neither autograd nor the compiler sees the unpacked matrix, and keeps it for the backward pass.
@torch.library.custom_op("devkit::nf4_linear", mutates_args=())
def _nf4_linear(
    rows: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    shape: list[int],
    is_transposed: bool,
    counts: torch.Tensor | None,
    kernel: bool,
) -> torch.Tensor:
    weight = _unpack(codes, scales, shape, rows.dtype)
    weight = weight.mT if is_transposed else weight
    return rows @ weight.T if counts is None else grouped_linear(rows, weight, None, counts, kernel)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, codes, scales, ctx.shape, ctx.is_transposed, counts, ctx.kernel = inputs
    ctx.save_for_backward(codes, scales, counts)


def _backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    codes, scales, counts = ctx.saved_tensors
    return _nf4_linear(grad_output, codes, scales, ctx.shape, not ctx.is_transposed, counts, ctx.kernel), *[None] * 6


_nf4_linear.register_autograd(_backward, setup_context=_save)
_nf4_linear.register_fake(
    lambda rows, codes, scales, shape, is_transposed, *_: rows.new_empty(
        *rows.shape[:-1], shape[-1 if is_transposed else -2]
    )
)
