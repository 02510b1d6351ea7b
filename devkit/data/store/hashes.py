"""Hashes by which a document, or a passage of a long one, is known wherever it lies.

Checkpoints store them, so what is hashed and where passages are cut must never change.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from devkit.data.sampling.rows import Tokens

_LONG = 1 << 14  # tokens. A shorter document has no passages, unless it is alone in its file.
_SHORTEST, _LONGEST = 32, 4096  # tokens of a passage
_WINDOW = 8  # tokens that decide whether a passage ends after them
_MOST_SEQUELS = 8  # different next turns of an opening. With more, it is a greeting, and no conversation's own.
_BLOCK = 1 << 20  # tokens that are read at once


class FileHashes(NamedTuple):
    bounds: np.ndarray  # document i is tokens bounds[i] up to bounds[i + 1]
    of_documents: np.ndarray
    passages: np.ndarray = np.empty((0, 2), np.int64)  # the start and stop of each
    of_passages: np.ndarray = np.empty(0, np.uint64)
    # An opening is a conversation up to an earlier answer that is trained on. Each has its document's number here.
    openings: np.ndarray = np.empty(0, np.int64)
    of_openings: np.ndarray = np.empty(0, np.uint64)


def with_openings(file: FileHashes, numbers: np.ndarray, hashes: np.ndarray) -> FileHashes:
    """Adds the openings of these documents, but for those that are as common as a licence."""
    sequels = np.where(np.diff(numbers, append=-1) == 0, np.roll(hashes, -1), file.of_documents[numbers])
    distinct, counts = np.unique(hashes[np.unique(sequels, return_index=True)[1]], return_counts=True)
    is_own = ~np.isin(hashes, distinct[counts > _MOST_SEQUELS])
    return file._replace(openings=numbers[is_own], of_openings=hashes[is_own])


def hash_tokens(tokens: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(tokens.astype("<u4", copy=False).data)


def hash_file(tokens: Tokens, bounds: np.ndarray) -> FileHashes:
    """Reads all the tokens once."""
    is_long = (np.diff(bounds) >= _LONG) | (len(bounds) == 2)
    hashes, passages, of_passages = np.empty(len(is_long), np.uint64), [], []
    block, at = np.empty(0, "<u4"), 0
    for number, (start, stop) in enumerate(zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)):
        if is_long[number]:
            whole = xxhash.xxh3_64()
            for first, passage in _passages(tokens, start, stop):
                whole.update(passage.data)
                passages.append((first, first + len(passage)))
                of_passages.append(hash_tokens(passage))
            hashes[number] = whole.intdigest()
            continue
        if stop > at + len(block):
            block, at = tokens[start : start + _BLOCK].astype("<u4"), start
        hashes[number] = hash_tokens(block[start - at : stop - at])
    return FileHashes(bounds, hashes, np.array(passages, np.int64).reshape(-1, 2), np.array(of_passages, np.uint64))


def _passages(tokens: Tokens, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
    """Content-defined chunks, and where each starts. Text that has shifted is cut at the same places again."""
    while start < stop:
        block, at = tokens[start : min(stop, start + _BLOCK)].astype("<u4"), 0
        ends, is_last = [*_anchors(block).tolist(), len(block) + _LONGEST], start + len(block) == stop
        while at < len(block) - (0 if is_last else 2 * _LONGEST):
            end = min(ends[bisect.bisect_left(ends, at + _SHORTEST)], at + _LONGEST)
            if end > len(block) - _SHORTEST:  # A few last tokens would be the same in unrelated documents.
                end = len(block)
            yield start + at, block[at:end]
            at = end
        start += at


def _anchors(block: np.ndarray) -> np.ndarray:
    """The places after which a hash of the last few tokens has a certain value: one in 256."""
    rolling = block
    for shift, factor in ((1, 0x9E3779B1), (2, 0x85EBCA6B), (4, 0xC2B2AE35)):
        rolling = (rolling[shift:] + rolling[:-shift] * np.uint32(factor)) * np.uint32(factor)
    return np.flatnonzero(rolling >> 24 == 1) + _WINDOW
