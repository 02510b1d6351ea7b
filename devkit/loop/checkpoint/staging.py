"""Copies of a rank's pieces on the host, from which a thread writes them while training goes on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from devkit.loop.checkpoint.storage import Piece

_ALIGNMENT = 64  # bytes, which suits every dtype


class Staging:
    """torch rounds each page-locked allocation up to a power of two, and never gives it back to the system.

    A tensor each could so take twice the state's size. Instead the pieces are packed into a few blocks whose sizes are
    powers of two already, and every save uses the same blocks.
    """

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._blocks: list[torch.Tensor] = []

    def copy(self, pieces: dict[str, Piece]) -> Mapping[str, Piece]:
        """The copies are valid from the device's next `synchronize` until the next call."""
        if not self._pinned:
            return {
                name: replace(piece, data=_empty_like(piece.data).copy_(piece.data)) for name, piece in pieces.items()
            }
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
            packed[name] = _Packed(parts, piece.data.shape, piece.data.dtype, piece.offsets, piece.whole)
        return _Copies(packed)


def block_sizes(size: int) -> list[int]:
    """At most five powers of two, whose sum exceeds `size` by less than a sixteenth."""
    if size <= 0:
        return []
    unit = max(_ALIGNMENT, 2 ** (size.bit_length() - 5))
    total = -(-size // unit) * unit
    return [2**bit for bit in reversed(range(total.bit_length())) if total & 2**bit]


@dataclass(frozen=True)
class _Packed:
    parts: list[torch.Tensor]  # more than one where a block ends within the piece
    shape: torch.Size
    dtype: torch.dtype
    offsets: torch.Size
    whole: torch.Size

    def unpack(self) -> Piece:
        if len(self.parts) == 1:
            # A storage of its own, over the same memory: DCP clones a tensor that is only part of its storage.
            data = torch.frombuffer(self.parts[0].view(torch.uint8).numpy(), dtype=self.dtype)
        else:
            data = torch.cat([torch.empty(0, dtype=self.dtype, device="cpu"), *self.parts])
        return Piece(data.view(self.shape), self.offsets, self.whole)


class _Copies(Mapping[str, Piece]):
    """Joins a piece's parts only when asked for it, which the writing thread does."""

    def __init__(self, packed: dict[str, _Packed]) -> None:
        self._packed = packed

    def __getitem__(self, name: str) -> Piece:
        return self._packed[name].unpack()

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


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
