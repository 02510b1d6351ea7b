"""Files of token ids, read in place as one stream.

They are read and not mapped, because a mapped file that shrinks kills the process with no chance to save.
"""

import bisect
import itertools
import os
import resource
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from devkit.core.errors import Failure, Refusal
from devkit.data.sampling.rows import Tokens
from devkit.data.sources.objects import AnyPath, ObjectPath

BLOCK = 4096  # tokens that share a checksum
_SCAN = BLOCK * 256  # tokens that are read at once in a pass over a file
_held: "weakref.WeakSet[TokenFile]" = weakref.WeakSet()


def checksums(tokens: np.ndarray) -> np.ndarray:
    content, size = tokens.view(np.uint8).data, BLOCK * tokens.itemsize
    return np.array([xxhash.xxh3_64_intdigest(content[at : at + size]) for at in range(0, len(content), size)], "<u8")


class TokenFile:
    """Sliced like an array. It is held open, so it may move or be deleted, and each slice is checked for a change."""

    def __init__(self, path: AnyPath, dtype: np.dtype, header_bytes: int = 0, name: str | None = None) -> None:
        self.path, self.dtype, self.header_bytes = path, dtype, header_bytes
        self.name = name or str(path)  # of the data that the tokens come from
        self.checks: Tokens | None = None  # each block's checksum. Without them, the modification time is compared.
        self.on_change: Callable[[], str] = lambda: "Put the file back as it was, and run the command again."
        self._descriptor: int | None = None
        if isinstance(path, Path) and _can_hold_another():
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            _held.add(self)
            if hasattr(os, "posix_fadvise"):  # Rows are shuffled, so reading ahead only fills memory.
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self.status = path.stat() if self._descriptor is None else os.fstat(self._descriptor)

    def __len__(self) -> int:
        return (self.status.st_size - self.header_bytes) // self.dtype.itemsize

    def __getitem__(self, span: slice, /) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        if self.checks is None:
            return self._read(start, stop)
        first, last = start // BLOCK, -(-stop // BLOCK)
        blocks = self._read(first * BLOCK, min(last * BLOCK, len(self)))
        if checksums(blocks).tobytes() != self.checks[first:last].tobytes():
            raise self._changed("has changed or is damaged")
        return blocks[start - first * BLOCK : stop - first * BLOCK]

    def scan(self) -> Iterator[np.ndarray]:
        return (self[start : start + _SCAN] for start in range(0, len(self), _SCAN))

    def learn(self) -> Iterator[np.ndarray]:
        """A `scan` that keeps the checksums. After it, only a change of the content counts as one."""
        found = [np.empty(0, "<u8")]
        for tokens in self.scan():
            found.append(checksums(tokens))
            yield tokens
        self.checks = np.concatenate(found)

    def _read(self, start: int, stop: int) -> np.ndarray:
        size, offset = (stop - start) * self.dtype.itemsize, self.header_bytes + start * self.dtype.itemsize
        if isinstance(self.path, ObjectPath):
            try:
                return np.frombuffer(self.path.read(offset, offset + size, self.checks is None), self.dtype)
            except Refusal as error:  # Training may be under way, and a restart can outlast an outage.
                raise Failure(str(error)) from error
        try:
            descriptor = os.open(self.path, os.O_RDONLY) if self._descriptor is None else self._descriptor
            try:
                content, now = os.pread(descriptor, size, offset), os.fstat(descriptor)
            finally:
                if self._descriptor is None:
                    os.close(descriptor)
        except OSError as error:
            raise Failure(f"{self.path} can no longer be read: {error.strerror}. Restore it, and run again.") from error
        if len(content) != size or now.st_size != self.status.st_size:
            raise self._changed(f"has changed its size from {self.status.st_size:,} to {now.st_size:,} bytes")
        if self.checks is None and now.st_mtime_ns != self.status.st_mtime_ns:
            raise self._changed("was written to")
        return np.frombuffer(content, self.dtype)

    def _changed(self, how: str) -> Failure:
        return Failure(f"{self.path} {how} since the job began. {self.on_change()}")


class TokensInMemory(TokenFile):
    def __init__(self, tokens: np.ndarray, name: str) -> None:
        self.path, self.name, self._tokens = Path(name), name, tokens

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, span: slice, /) -> np.ndarray:
        return self._tokens[span]


def _can_hold_another() -> bool:
    """Half of the process's file descriptors are left to others. Files beyond that are opened for each read."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or len(_held) < soft // 2:
        return True
    with suppress(ValueError, OSError):
        raised = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        return len(_held) < raised // 2
    return False


class FileSpan(NamedTuple):
    file: TokenFile
    start: int
    stop: int


class TokenFiles:
    """Spans of files, sliced like one array. Each slice's ids are checked: a large stream is not scanned first."""

    def __init__(self, spans: Sequence[FileSpan], vocab_size: int) -> None:
        self.spans, self.vocab_size = spans, vocab_size
        self._starts = [0, *itertools.accumulate(stop - start for _, start, stop in spans)]
        self.is_remote = any(isinstance(span.file.path, ObjectPath) for span in spans)

    @classmethod
    def of(cls, files: Sequence[TokenFile], vocab_size: int) -> "TokenFiles":
        return cls([FileSpan(file, 0, len(file)) for file in files], vocab_size)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice, /) -> np.ndarray:
        parts = []
        for file, tokens in self.pieces(*span.indices(len(self))[:2]):
            if problem := unfit_ids(file.name, tokens, self.vocab_size):
                raise Failure(problem)
            parts.append(tokens)
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64)

    def pieces(self, start: int, stop: int) -> Iterator[tuple[TokenFile, np.ndarray]]:
        return ((file, file[first:last]) for file, first, last in self.spans_of(start, stop))

    def spans_of(self, start: int, stop: int) -> Iterator[FileSpan]:
        """Where these tokens lie in the files."""
        while start < stop:
            index = bisect.bisect_right(self._starts, start) - 1
            span, end = self.spans[index], min(stop, self._starts[index + 1])
            shift = span.start - self._starts[index]
            yield FileSpan(span.file, start + shift, end + shift)
            start = end


def unfit_ids(place: str, tokens: np.ndarray, vocab_size: int) -> str | None:
    if tokens.dtype.kind == "i" and (smallest := int(tokens.min())) < 0:
        return f"{place} has the token id {smallest}. Give the ids themselves, and not labels with ignored positions."
    largest = int(tokens.max())
    return beyond_embedding(place, largest, vocab_size) if largest >= vocab_size else None


def beyond_embedding(place: str, largest_id: int, vocab_size: int) -> str:
    return (
        f"{place} has token id {largest_id}, which needs an embedding of {largest_id + 1} rows or more, but the "
        f"model's has {vocab_size}. Use the model that these tokens were made for, or --model-set vocab_size=N."
    )
