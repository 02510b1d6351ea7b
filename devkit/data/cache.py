"""The token cache. An entry is a folder that appears, complete, in one rename:

tokens.bin      each document's tokens and an end-of-text token, little-endian
bounds.bin      int64 offsets: document i is tokens bounds[i] up to bounds[i + 1]
manifest.json   the fields of Manifest
"""

import hashlib
import json
import os
import shutil
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from filelock import FileLock
from tqdm import tqdm

from devkit.core.errors import Refusal
from devkit.data.encode import encode_documents, token_dtype, tokenizer_identity
from devkit.data.sources import Source
from devkit.models.hub import cache_folder

FORMAT = 1
_ABANDONED_AFTER = 3600  # seconds without a write
_MOST_NOTES = 10


@dataclass(frozen=True)
class Manifest:
    format: int
    source: str
    dtype: str
    tokens: int
    documents: int
    skipped: int
    largest_id: int
    digest: str
    notes: list[str]


def cached_tokens(source: Source, tokenizer: Any, say: Callable[[str], None]) -> tuple[Path, Manifest]:
    """The entry for these documents. One process makes it, while any others wait for as long as that takes."""
    key = hashlib.sha256(json.dumps([source.identity(), tokenizer_identity(tokenizer)]).encode()).hexdigest()
    entry = cache_folder() / f"tokens-v{FORMAT}" / key[:32]
    if manifest := read_manifest(entry):
        return entry, manifest
    say(f"Tokenising {source.name} into {entry}")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with _sole_writer(entry):
            return entry, read_manifest(entry) or _build(entry, source, tokenizer)
    except OSError as error:
        raise Refusal(
            f"The token cache {entry.parent} cannot be written: {error.strerror or error}. "
            "Set DEVKIT_CACHE to a writable folder with enough space."
        ) from error


def read_manifest(entry: Path) -> Manifest | None:
    """None unless the entry is whole: a scratch disk's clean-up may have removed or cut a file."""
    try:
        manifest = Manifest(**json.loads((entry / "manifest.json").read_bytes()))
        sizes = [(entry / name).stat().st_size for name in ("tokens.bin", "bounds.bin")]
        expected = [manifest.tokens * np.dtype(manifest.dtype).itemsize, (manifest.documents + 1) * 8]
    except (OSError, ValueError, TypeError):
        return None
    return manifest if manifest.format == FORMAT and sizes == expected else None


@contextmanager
def _sole_writer(entry: Path) -> Iterator[None]:
    """Holds the entry's lock. Those who waited for a writer that was refused get its refusal, not a turn."""
    record = entry.with_suffix(".refused")

    def last_refusal() -> str:
        with suppress(FileNotFoundError):
            return record.read_text("utf-8", "replace")
        return ""

    before = last_refusal()
    with FileLock(entry.with_suffix(".lock")):
        if (refusal := last_refusal()) and refusal != before:
            raise Refusal(refusal.partition(" ")[2])
        try:
            yield
        except Refusal as error:
            draft = record.with_suffix(f".{uuid.uuid4().hex}")
            draft.write_text(f"{draft.suffix} {error}", "utf-8", "replace")
            draft.replace(record)
            raise
        record.unlink(missing_ok=True)


def _build(entry: Path, source: Source, tokenizer: Any) -> Manifest:
    # Some cluster file systems lock within a host only, so each host has a draft of its own.
    draft = entry.with_name(f"{entry.name}.partial-{socket.gethostname()}")
    for other in entry.parent.glob(f"{entry.name}.partial-*"):
        with suppress(FileNotFoundError):
            if other == draft or time.time() - (other / "tokens.bin").stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(other)
    draft.mkdir()
    try:
        manifest = _write(draft, source, tokenizer)
        if read_manifest(entry) is None:
            shutil.rmtree(entry, ignore_errors=True)
            draft.rename(entry)
        return manifest
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write(folder: Path, source: Source, tokenizer: Any) -> Manifest:
    notes: dict[str, None] = {}
    digest, tokens, documents, skipped, largest = xxhash.xxh3_128(), 0, 0, 0, 0
    with _durable(folder / "tokens.bin") as out, _durable(folder / "bounds.bin") as bounds, _progress() as report:
        bounds.write(bytes(8))
        for batch in encode_documents(source.documents(notes.setdefault), tokenizer):
            out.write(batch.tokens.data)
            bounds.write((batch.ends + tokens).data)
            digest.update(batch.tokens.data)
            tokens, documents, skipped = (
                tokens + len(batch.tokens),
                documents + len(batch.ends),
                skipped + batch.skipped,
            )
            largest = max(largest, int(batch.tokens.max(initial=0)))
            report(source.share_read(), tokens)
    if not documents:
        reason = f"all {skipped:,} of its documents are empty or null" if skipped else "it has no documents"
        raise Refusal(f"{source.name} holds no text: {reason}. Check --data, --split and --text-column.")
    shown = [*notes][:_MOST_NOTES] + [f"There are {len(notes) - _MOST_NOTES:,} more notes."] * (
        len(notes) > _MOST_NOTES
    )
    dtype = token_dtype(tokenizer).str
    manifest = Manifest(FORMAT, source.name, dtype, tokens, documents, skipped, largest, digest.hexdigest(), shown)
    with _durable(folder / "manifest.json") as out:
        out.write(json.dumps(asdict(manifest), indent=2).encode() + b"\n")
    return manifest


@contextmanager
def _durable(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _progress() -> Iterator[Callable[[float, int], None]]:
    """A bar on a terminal, and a line every half minute in a log. The writer prints it, whichever rank that is."""
    layout = "tokenising {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    last_line = time.monotonic()
    with tqdm(total=1.0, bar_format=layout, disable=None, leave=False) as bar:

        def report(share: float, tokens: int) -> None:
            nonlocal last_line
            if not bar.disable:
                bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
                bar.update(max(0.0, share - bar.n - 1e-9))  # rounding must not take the bar past its total
            elif time.monotonic() - last_line > 30:
                last_line = time.monotonic()
                print(f"tokenising: {share:.0%}, {tokens:,} tokens", file=sys.stderr, flush=True)

        yield report
