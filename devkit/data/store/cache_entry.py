"""One entry of the token cache: the tokens of one part of a source. It is a folder that appears in one rename.

tokens.bin      the documents' tokens, little-endian
checks.bin      a uint64 XXH3 checksum for each 4,096 tokens
bounds.bin      int64 offsets: document i is tokens bounds[i] up to bounds[i + 1]
answers.bin     for conversations, int64 offsets in pairs: the tokens from the first up to the second are trained on
repeats.bin     such pairs too, one for each document that goes on with a conversation: the start that it repeats
hashes.bin      for conversations, a uint64 for each document: the hash of its conversation's messages
openings.bin    for conversations, uint64 pairs: a document's number, and the hash of one of its openings
hashes.npz      for other documents, their FileHashes. If it is missing, the first reader who needs it adds it.
manifest.json   the fields of Manifest, and a checksum of them
damaged         put there by a reader that found damage, so that the next one makes the entry again
"""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import xxhash

from devkit.core import durable
from devkit.core.errors import Failure
from devkit.core.lease import hold
from devkit.data.store.hashes import FileHashes, hash_file, with_openings
from devkit.data.store.tokens import BLOCK, TokenFile, checksums
from devkit.data.tokenize.encode import TokenChunk

FORMAT = 4


@dataclass(kw_only=True)
class Manifest:
    format: int = FORMAT
    source: str
    dtype: str = "<u2"
    tokens: int = 0
    documents: int = 0
    skipped: int = 0
    largest_id: int = 0
    digest: str = ""  # of tokens.bin
    bounds_digest: str = ""
    is_text: bool = True  # If so, each plain document ends with an end-of-text token that was added to it.
    answers: int | None = None  # None unless the documents are conversations
    answers_digest: str = ""
    repeats: int = 0
    repeats_digest: str = ""
    hashes_digest: str = ""
    openings: int = 0
    openings_digest: str = ""
    has_rendered_chats: bool = False  # texts in which the end-of-text token need not end a document
    is_revised: bool = False  # whether release 0.2 may have made other tokens or answers of this data
    spelled: str | None = None  # a special token whose spelling was read as ordinary text
    ends_source: bool = False
    notes: list[str] = field(default_factory=list)


def write_tokens(folder: Path, source: str, chunks: Iterable[TokenChunk], report: Callable[[int], None]) -> Manifest:
    manifest = Manifest(source=source)
    digests = {name: xxhash.xxh3_128() for name in ("tokens", "bounds", "answers", "repeats", "hashes", "openings")}
    unchecked = np.empty(0, np.uint8)  # the start of a block that is not full yet
    with ExitStack() as stack:
        checks = stack.enter_context((folder / "checks.bin").open("wb"))
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in digests}

        def write(name: str, values: np.ndarray) -> None:
            files[name].write(values.data)
            digests[name].update(values.data)

        write("bounds", np.zeros(1, "<i8"))
        for chunk in chunks:
            write("tokens", chunk.tokens)
            for name, offsets in (("bounds", chunk.ends), ("answers", chunk.answers), ("repeats", chunk.repeats)):
                if offsets is not None:
                    write(name, offsets + manifest.tokens)
            if chunk.hashes is not None and chunk.openings is not None:
                write("hashes", chunk.hashes)
                write("openings", (chunk.openings + np.array([manifest.documents, 0], "<u8")).ravel())
                manifest.openings += len(chunk.openings)
            # Only what fills the open block is copied.
            head, rest = np.split(chunk.tokens, [BLOCK - len(unchecked)])
            unchecked = np.concatenate([unchecked, head], dtype=head.dtype)
            if len(unchecked) == BLOCK:
                checks.write(checksums(unchecked).data)
                full, unchecked = np.split(rest, [len(rest) // BLOCK * BLOCK])
                checks.write(checksums(full).data)
            manifest.dtype, manifest.is_text = chunk.tokens.dtype.str, chunk.is_text
            manifest.tokens += len(chunk.tokens)
            manifest.documents += len(chunk.ends)
            manifest.skipped += chunk.skipped
            manifest.largest_id = max(manifest.largest_id, int(chunk.tokens.max(initial=0)))
            manifest.spelled = manifest.spelled or chunk.spelled
            manifest.has_rendered_chats |= chunk.has_rendered_chats
            manifest.is_revised |= chunk.is_revised
            if chunk.answers is not None:
                manifest.answers, manifest.repeats = files["answers"].tell() // 16, files["repeats"].tell() // 16
            report(len(chunk.tokens))
        checks.write(checksums(unchecked).data)
    manifest.digest = digests.pop("tokens").hexdigest()
    vars(manifest).update({f"{name}_digest": digest.hexdigest() for name, digest in digests.items()})
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = asdict(manifest)
    (folder / "manifest.json").write_text(json.dumps(fields | {"checksum": _checksum(fields)}, indent=2) + "\n")


def read_manifest(folder: Path) -> Manifest | None:
    """The manifest, or None unless the entry is whole: a scratch disk's clean-up may have removed or cut a file."""
    try:
        fields = json.loads((folder / "manifest.json").read_bytes())
        stored = fields.pop("checksum", None)
        manifest = Manifest(**fields)
        sizes = {
            "tokens.bin": manifest.tokens * np.dtype(manifest.dtype).itemsize,
            "bounds.bin": (manifest.documents + 1) * 8,
        }
        if manifest.format > 1:  # which had no checksums, but the digest of all its tokens
            sizes["checks.bin"] = -(-manifest.tokens // BLOCK) * 8
        if manifest.answers is not None:
            sizes["answers.bin"] = manifest.answers * 16
        if manifest.answers is not None and manifest.format > 3:
            sizes["hashes.bin"] = manifest.documents * 8
        pairs = {"repeats.bin": manifest.repeats, "openings.bin": manifest.openings}
        sizes |= {name: count * 16 for name, count in pairs.items() if count}
        is_whole = all((folder / name).stat().st_size == size for name, size in sizes.items())
        is_whole = is_whole and not (folder / "damaged").exists()
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    return manifest if is_whole and (manifest.format == 1 or stored == _checksum(fields)) else None


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


@dataclass(frozen=True)
class Entry:
    folder: Path
    manifest: Manifest
    name: str  # of its part of the data
    _unstored: list[FileHashes] = field(default_factory=list, compare=False)  # where the cache cannot be written

    def open(self, in_full: bool) -> TokenFile:
        """The entry's tokens. `in_full` says that all will be read, so that the checksums are best read at once."""
        file = TokenFile(self.folder / "tokens.bin", np.dtype(self.manifest.dtype), name=self.name)
        assert isinstance(file.status, os.stat_result)
        folder, inode = self.folder, file.status.st_ino
        file.on_change = lambda: _mark_damaged(folder, inode)
        if self.manifest.format > 1:
            checks = TokenFile(folder / "checks.bin", np.dtype("<u8"))
            checks.on_change = file.on_change
            file.checks = checks[:] if in_full else checks
        return file

    def bounds(self, file: TokenFile) -> np.ndarray:
        if self.manifest.format > 1:
            return self._offsets("bounds.bin", self.manifest.bounds_digest, file)
        bounds = np.fromfile(self.folder / "bounds.bin", "<i8")
        if bounds[0] or bounds[-1] != len(file) or (np.diff(bounds) <= 0).any():
            raise Failure(f"{self.folder / 'bounds.bin'} is damaged. {file.on_change()}")
        return bounds

    def answers(self, file: TokenFile) -> np.ndarray:
        return self._offsets("answers.bin", self.manifest.answers_digest, file)

    def repeats(self, file: TokenFile) -> np.ndarray:
        return (
            self._offsets("repeats.bin", self.manifest.repeats_digest, file)
            if self.manifest.repeats
            else np.empty(0, "<i8")
        )

    def hashes(self, file: TokenFile) -> FileHashes:
        if self.manifest.answers is not None:
            hashes = self._offsets("hashes.bin", self.manifest.hashes_digest, file)
            found = FileHashes(self.bounds(file), hashes.view("<u8"))
            if not self.manifest.openings:
                return found
            numbers, hashes = self._offsets("openings.bin", self.manifest.openings_digest, file).reshape(-1, 2).T
            return with_openings(found, numbers, hashes.view("<u8"))
        path = self.folder / "hashes.npz"
        if stored := self._unstored[0] if self._unstored else _read_hashes(path):
            return stored
        try:
            with hold(self.folder / "hashes.lock", until=lambda: _read_hashes(path)):
                if (stored := _read_hashes(path)) is None:
                    stored = hash_file(file, self.bounds(file))
                    with durable.staging(path) as staged, staged.open("wb") as content:
                        np.savez(content, **stored._asdict())
        except OSError:
            self._unstored.append(stored := stored or hash_file(file, self.bounds(file)))
        return stored

    def _offsets(self, name: str, digest: str, file: TokenFile) -> np.ndarray:
        offsets = np.fromfile(self.folder / name, "<i8")
        if xxhash.xxh3_128_hexdigest(offsets.data) != digest:
            raise Failure(f"{self.folder / name} is damaged. {file.on_change()}")
        return offsets


def _read_hashes(path: Path) -> FileHashes | None:
    # A zip file has checksums of its own.
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), path.open("rb") as file:
        return FileHashes(*map(np.load(file).__getitem__, FileHashes._fields))
    return None


def _mark_damaged(folder: Path, inode: int) -> str:
    with suppress(OSError):
        if os.stat(folder / "tokens.bin").st_ino == inode:  # Otherwise another process has made it again already.
            (folder / "damaged").touch()
    return "It is part of the token cache: run the command again, and it is made anew."
