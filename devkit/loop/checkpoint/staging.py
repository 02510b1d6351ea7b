"""Copies of a rank's pieces on the host, from which a thread writes them while training goes on."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch

from devkit.loop.checkpoint.storage import Piece

_ALIGNMENT = 64  # bytes, which suits every dtype


class Staging:
    """The host memory into which a rank's pieces are copied.

    torch rounds each pinned allocation up to a power of two, and never gives it back, so a tensor each could take twice
    the state's size. The pieces are packed into a few blocks whose sizes are powers of two, which every save reuses.
    """

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._blocks: list[torch.Tensor] = []

    def copy(self, pieces: dict[str, Piece]) -> Mapping[str, Piece]:
        """Copies of the pieces, valid from the device's next `synchronize` until the next call."""
        if not self._pinned:
            copy = partial(torch.Tensor.to, device="cpu", copy=True, memory_format=torch.contiguous_format)
            return {name: replace(piece, data=copy(piece.data)) for name, piece in pieces.items()}
        needed = sum(_aligned(piece.data.nbytes) for piece in pieces.values())
        for size in block_sizes(needed - sum(map(len, self._blocks))):
            self._blocks.append(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True))
        free, packed = list(self._blocks), {}
        for name, piece in pieces.items():
            parts = [part.view(piece.data.dtype) for part in _take(free, piece.data.nbytes)]
            source = piece.data.reshape(-1)
            for part in parts:
                part.copy_(source[: len(part)], non_blocking=True)
                source = source[len(part) :]
            packed[name] = (
                replace(piece, data=torch.empty(piece.data.shape, dtype=piece.data.dtype, device="meta")),
                parts,
            )
        return _Copies(packed)


def block_sizes(size: int) -> list[int]:
    """At most five powers of two, whose sum exceeds `size` by less than a sixteenth."""
    if size <= 0:
        return []
    unit = max(_ALIGNMENT, 2 ** (size.bit_length() - 5))
    total = -(-size // unit) * unit
    return [2**bit for bit in reversed(range(total.bit_length())) if total & 2**bit]


class _Copies(Mapping[str, Piece]):
    """The staged pieces. One that spans several blocks is joined only when the writing thread asks for it."""

    def __init__(self, packed: dict[str, tuple[Piece, list[torch.Tensor]]]) -> None:
        self._packed = packed

    def __getitem__(self, name: str) -> Piece:
        like, parts = self._packed[name]
        if len(parts) == 1:
            # A storage of its own, over the same memory: DCP clones a tensor that is only part of its storage.
            data = torch.frombuffer(parts[0].view(torch.uint8).numpy(), dtype=like.data.dtype)
        else:
            data = torch.cat([torch.empty(0, dtype=like.data.dtype, device="cpu"), *parts])
        return replace(like, data=data.view(like.data.shape))

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)


def _take(free: list[torch.Tensor], size: int) -> list[torch.Tensor]:
    """Cut `size` bytes off the front of the free blocks."""
    parts = []
    while size:
        parts.append(free[0][:size])
        size -= len(parts[-1])
        free[0] = free[0][_aligned(len(parts[-1])) :]
        if not len(free[0]):
            free.pop(0)
    return parts


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
