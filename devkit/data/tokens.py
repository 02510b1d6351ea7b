"""Files of token ids, read in place as one stream."""

import bisect
import itertools
import mmap
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash

from devkit.core.errors import Failure, Refusal
from devkit.data.sources import stat

_READ_IN_FULL = 1 << 29  # tokens. Of a longer stream, evenly spaced samples are read.
_SAMPLES, _SAMPLE_TOKENS, _BLOCK_TOKENS = 512, 1 << 13, 1 << 20
# llm.c starts a file with 256 int32: a magic number, a version and the number of tokens.
_HEADER_BYTES, _HEADER_DTYPES = 1024, {(20240520, 1): "uint16", (20240801, 7): "uint32"}


class TokenFiles:
    """Sliced like one array. Each slice is checked, because a large stream is not scanned before training."""

    def __init__(self, paths: Sequence[Path], dtype: np.dtype, vocab_size: int, header_bytes: int = 0) -> None:
        self.paths, self.dtype, self.vocab_size, self.header_bytes = paths, dtype, vocab_size, header_bytes
        lengths = ((stat(path).st_size - header_bytes) // dtype.itemsize for path in paths)
        self._starts = [0, *itertools.accumulate(lengths)]
        self._mapped = lru_cache(maxsize=128)(self._map)  # each mapping holds a file descriptor

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice, /) -> np.ndarray:
        parts = []
        for file, start, stop in self._in_files(*span.indices(len(self))[:2]):
            parts.append(self._mapped(file)[start:stop])
            if (largest := parts[-1].max()) >= self.vocab_size:
                raise Failure(beyond_embedding(str(self.paths[file]), int(largest), self.vocab_size))
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, self.dtype), *parts])

    def blocks(self, in_full: bool) -> Iterator[tuple[Path, np.ndarray]]:
        """Plain reads, which unlike a mapping leave nothing in this process's memory."""
        if in_full or len(self) <= _READ_IN_FULL:
            spans = [(start, min(start + _BLOCK_TOKENS, len(self))) for start in range(0, len(self), _BLOCK_TOKENS)]
        else:
            starts = [(len(self) - _SAMPLE_TOKENS) * sample // (_SAMPLES - 1) for sample in range(_SAMPLES)]
            spans = [(start, start + _SAMPLE_TOKENS) for start in starts]
        for span in spans:
            for file, start, stop in self._in_files(*span):
                offset = self.header_bytes + start * self.dtype.itemsize
                yield self.paths[file], np.fromfile(self.paths[file], self.dtype, stop - start, offset=offset)

    def _in_files(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        while start < stop:
            file = bisect.bisect_right(self._starts, start) - 1
            end = min(stop, self._starts[file + 1])
            yield file, start - self._starts[file], end - self._starts[file]
            start = end

    def _map(self, file: int) -> np.ndarray:
        with self.paths[file].open("rb") as handle:
            mapping = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_RANDOM)  # rows are shuffled, so reading ahead only fills memory
        return np.frombuffer(mapping, self.dtype, offset=self.header_bytes)


def open_raw_tokens(paths: Sequence[Path], width: str | None, vocab_size: int, in_full: bool) -> tuple[TokenFiles, str]:
    """The .bin files as one stream, and a digest of it. `in_full` checks every id, however long that takes."""
    declared = {_declared_width(path) for path in paths}
    if len(declared) > 1:
        raise Refusal(f"The .bin files in {paths[0].parent} have different headers. Choose one kind with a pattern.")
    header = declared.pop()
    if header and width and header != width:
        raise Refusal(f"The header of {paths[0]} says {header}, but --token-dtype is {width}. Leave the flag out.")
    dtype = np.dtype(header or width or ("uint16" if vocab_size <= 1 << 16 else "uint32")).newbyteorder("<")
    for path in paths:
        if (size := stat(path).st_size) % dtype.itemsize:
            raise Refusal(
                f"{path} has {size:,} bytes, which is not a whole number of {dtype.name} tokens of {dtype.itemsize} "
                "bytes. Pass the --token-dtype that it was written with, or copy it again if it was cut short."
            )
    tokens = TokenFiles(paths, dtype, vocab_size, _HEADER_BYTES if header else 0)
    digest = xxhash.xxh3_128()
    for number, (path, block) in enumerate(tokens.blocks(in_full=False)):
        if number == 0 and _looks_64_bit(block):
            raise Refusal(f"{path} seems to hold 64-bit token ids. Save them as uint32, or as uint16 if they fit.")
        if number == 0 and not (header or width) and _looks_wider(block):
            raise Refusal(
                f"Read as {dtype.name}, every second token of {path} is close to 0, so its tokens seem to be wider. "
                f"Pass --token-dtype uint32, or --token-dtype {dtype.name} if that is right."
            )
        _check_ids(path, block, vocab_size)
        digest.update(block.data)
    if in_full and len(tokens) > _READ_IN_FULL:
        for path, block in tokens.blocks(in_full=True):
            _check_ids(path, block, vocab_size)
    return tokens, digest.hexdigest()


def beyond_embedding(place: str, largest_id: int, vocab_size: int) -> str:
    return (
        f"{place} has token id {largest_id}, which needs an embedding of {largest_id + 1} rows or more, but the "
        f"model's has {vocab_size}. Use the model that these tokens were made for, or --model-set vocab_size=N."
    )


def _check_ids(path: Path, block: np.ndarray, vocab_size: int) -> None:
    if (largest := int(block.max())) >= vocab_size:
        message = beyond_embedding(str(path), largest, vocab_size)
        raise Refusal(f"{message} If the file is not {block.dtype.name}, pass its --token-dtype.")


def _looks_64_bit(block: np.ndarray) -> bool:
    halves = block.view(np.uint8)[: block.nbytes // 8 * 8].view("<u4")
    return len(halves) >= 32 and not halves[1::2].any() and int(np.count_nonzero(halves)) > len(halves) // 4


def _looks_wider(block: np.ndarray) -> bool:
    """Whether every second id could be the high half of a wider one."""
    return len(block) >= 16 and block[1::2].max() <= 3 < block[0::2].max()


def _declared_width(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            magic, version, count = struct.unpack("<3i", file.read(12).ljust(12, b"\0"))
    except OSError as error:
        raise Refusal(f"{path} cannot be opened: {error.strerror}. Check the path and its owner.") from error
    width = _HEADER_DTYPES.get((magic, version))
    if width and stat(path).st_size != _HEADER_BYTES + count * np.dtype(width).itemsize:
        raise Refusal(f"The size of {path} does not fit the {count:,} tokens that its header declares. Copy it again.")
    return width
