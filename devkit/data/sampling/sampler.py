"""Which rows a step trains on: a seeded shuffle of each epoch, computed on demand and never stored."""

import hashlib
from functools import lru_cache

import numpy as np

_ROUNDS = 8
_BLOCK = 1024  # positions shuffled at once, so that a step does not pay numpy's call overhead


def step_indices(seed: int, rows: int, batch_size: int, step: int) -> np.ndarray:
    """The rows of the global batch of `step`, counted from 1. A batch may span epochs."""
    if min(rows, batch_size, step) < 1:
        raise ValueError(f"rows, batch_size and step must be at least 1, not {rows}, {batch_size} and {step}")
    return shuffled(seed, rows, (step - 1) * batch_size, batch_size)


def shuffled(seed: int | str, rows: int, start: int, count: int) -> np.ndarray:
    """A chunk of the endless order in which each row comes once an epoch."""
    first, offset = divmod(start, _BLOCK)
    blocks = [_shuffled_block(seed, rows, block) for block in range(first, (start + count - 1) // _BLOCK + 1)]
    return np.concatenate(blocks)[offset : offset + count]


@lru_cache(maxsize=4096)  # one or two for each source of a data mix
def _shuffled_block(seed: int | str, rows: int, block: int) -> np.ndarray:
    epochs, indices = np.divmod(np.arange(block * _BLOCK, (block + 1) * _BLOCK, dtype=np.uint64), np.uint64(rows))
    seed_key = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8], "little")
    keys = _mix(_mix(epochs) ^ np.uint64(seed_key))
    half_bits = max(2, ((rows - 1).bit_length() + 1) // 2)
    # The network permutes a power of four. Applying it again until a value is in range permutes the rows.
    pending = np.arange(_BLOCK)
    while pending.size:
        indices[pending] = _feistel(indices[pending], keys[pending], half_bits)
        pending = pending[indices[pending] >= rows]
    return indices.astype(np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for number in range(_ROUNDS):
        left, right = right, (left + _mix(keys ^ (right * np.uint64(_ROUNDS) + np.uint64(number)))) & mask
    return (left << shift) | right


def _mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser. numpy's own generators may change their streams between releases."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
