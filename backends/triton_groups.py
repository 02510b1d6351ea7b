"""The experts' matrix multiplies as one Triton kernel, which reads each expert's count of rows on the device.

Import it only where it is needed: Triton comes with torch's CUDA builds for Linux, and not with the others.
"""

import torch
import triton
import triton.language as tl

_DEPTH_BYTES = 64  # of each factor's rows that a program reads at once. Four such stages fit any GPU's shared memory.


def multiply_groups(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, counts: torch.Tensor) -> None:
    """A `GroupedKernel`. It takes any strides and widths."""
    sums_rows = out.dim() == 3
    (height, depth), width, experts = left.shape, right.size(-1), len(counts)
    # Less than 128 for an adapter's matrices or a bias. The matrix units take no less than 16. The number of rows
    # must not choose a variant: it changes in mid-run, and only the variants of the start-up check are known to work.
    sizes = height if sums_rows else 128, width
    tile_height, tile_width = (min(max(triton.next_power_of_2(size), 16), 128) for size in sizes)
    # The host does not know the counts, so it allows for a partly filled tile at the end of each expert's rows.
    row_tiles = triton.cdiv(height, tile_height) if sums_rows else height // tile_height + experts
    _multiply[row_tiles * triton.cdiv(width, tile_width), experts if sums_rows else 1](
        *(out, left, right, counts.contiguous()),
        *(experts, height if sums_rows else 0, width, 0 if sums_rows else depth),  # No count of rows: it varies.
        (out if sums_rows else right).stride(0),
        *(*out.stride()[-2:], *left.stride(), *right.stride()[-2:]),
        sums_rows=sums_rows,
        slots=triton.next_power_of_2(experts),
        tile_height=tile_height,
        tile_width=tile_width,
        tile_depth=_DEPTH_BYTES // left.itemsize,
        num_warps=8 if left.dtype == torch.float32 else 4,  # fp32 needs more registers.
        num_stages=4,
    )


@triton.jit
def _multiply(
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    counts: tl.tensor,
    experts: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    expert_stride: tl.tensor,
    out_row_stride: tl.tensor,
    out_column_stride: tl.tensor,
    left_row_stride: tl.tensor,
    left_depth_stride: tl.tensor,
    right_depth_stride: tl.tensor,
    right_column_stride: tl.tensor,
    sums_rows: tl.constexpr,
    slots: tl.constexpr,
    tile_height: tl.constexpr,
    tile_width: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    """One tile of one expert's product. Its count is the product's depth if it `sums_rows`, and else its height."""
    program, column_tiles = tl.program_id(0), tl.cdiv(width, tile_width)
    # Programs that run together cover eight rows of tiles, and so find both factors in the cache.
    row_tile, column_tile = tl.swizzle2d(
        program // column_tiles, program % column_tiles, tl.num_programs(0) // column_tiles, column_tiles, 8
    )
    each = tl.arange(0, slots)
    sizes = tl.load(counts + each, each < experts, other=0).to(tl.int32)
    if sums_rows:
        expert = tl.program_id(1)
    else:
        tiles = (sizes + tile_height - 1) // tile_height
        is_before = tl.cumsum(tiles, 0) <= row_tile
        expert = tl.sum(is_before.to(tl.int32))
        if expert >= experts:
            return
        row_tile -= tl.sum(tl.where(is_before, tiles, 0))
    # Offsets are in 64 bits: a stack of experts can have more than 2**31 weights.
    start, count = tl.sum(tl.where(each < expert, sizes, 0)).to(tl.int64), tl.sum(tl.where(each == expert, sizes, 0))
    if sums_rows:
        out += expert.to(tl.int64) * expert_stride
        left, right, depth = left + start * left_depth_stride, right + start * right_depth_stride, count
    else:
        right += expert.to(tl.int64) * expert_stride
        left, out, height = left + start * left_row_stride, out + start * out_row_stride, count

    rows = (row_tile * tile_height + tl.arange(0, tile_height))[:, None]
    columns = (column_tile * tile_width + tl.arange(0, tile_width))[None, :]
    steps = tl.arange(0, tile_depth)
    left += rows.to(tl.int64) * left_row_stride + steps[None, :] * left_depth_stride
    right += steps[:, None] * right_depth_stride + columns.to(tl.int64) * right_column_stride
    total = tl.zeros((tile_height, tile_width), tl.float32)
    for done in range(0, depth, tile_depth):
        lefts = tl.load(left, (rows < height) & (steps[None, :] < depth - done), other=0.0)
        rights = tl.load(right, (steps[:, None] < depth - done) & (columns < width), other=0.0)
        total = tl.dot(lefts, rights, total, input_precision="ieee")
        left += tile_depth * left_depth_stride
        right += tile_depth * right_depth_stride
    out += rows.to(tl.int64) * out_row_stride + columns.to(tl.int64) * out_column_stride
    tl.store(out, total.to(out.dtype.element_ty), (rows < height) & (columns < width))
