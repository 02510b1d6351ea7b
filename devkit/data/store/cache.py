"""The token cache: an entry for each shard of a source, made by one process while any others wait."""

import hashlib
import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from devkit.core import durable
from devkit.core.errors import Refusal
from devkit.core.lease import hold
from devkit.core.messages import collected, say
from devkit.data.formats.conversation import Conversation, Labelled
from devkit.data.sources.files import DocumentSource, SourceShard
from devkit.data.store.cache_entry import FORMAT, Entry, Manifest, read_manifest, write_manifest, write_tokens
from devkit.data.tokenize.chat_encode import ChatEncoder
from devkit.data.tokenize.encode import Encoder, TokenChunk, encode_documents, gather_ids, tokenizer_identity
from devkit.models.config.hub import cache_folder

MOST_NOTES = 10
_ABANDONED_AFTER = 24 * 3600  # seconds without a write


def key_of(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]


def cached_tokens(source: DocumentSource, encoder: Encoder, chats: ChatEncoder) -> list[Entry]:
    """The entries for these documents. What is there already is kept, so only new or changed files cost time."""
    root = cache_folder() / f"tokens-v{FORMAT}"
    search = _Search(root, source, encoder, chats)
    if search.is_complete():
        return search.entries
    say(f"Tokenising {source.name} into {root}")
    lock = root / "locks" / f"{key_of(source.identity(), encoder.identity, chats.identity)}.lock"
    try:
        for folder in (lock.parent, drafts := root / "drafts"):
            folder.mkdir(parents=True, exist_ok=True)
        with _sole_writer(lock, search.is_complete):
            if not search.is_complete():
                erase_drafts(drafts, lock.stem)
            with _progress(source) as report, ThreadPoolExecutor(1, "hash") as hasher:
                while shard := search.missing:
                    folder = _build(shard, search, durable.partial_path(drafts / lock.stem), report)
                    if not search.is_complete() and search.missing is shard:
                        raise OSError(f"{folder} does not read back as it was written")
                    hasher.submit(_store_hashes, folder)  # while the next shard is tokenised
    except OSError as error:
        raise unwritable(root, error) from error
    return search.entries


def unwritable(root: Path, error: OSError) -> Refusal:
    return Refusal(
        f"The token cache {root} cannot be written: {durable.explain(error)}. "
        "Set DEVKIT_CACHE to a writable folder with enough space."
    )


class _Search:
    """Finds the entries in their order. Asked again, it goes on from the first that was missing."""

    def __init__(self, root: Path, source: DocumentSource, encoder: Encoder, chats: ChatEncoder) -> None:
        self.entries: list[Entry] = []
        self.encoder, self.chats = encoder, chats
        self._root, self._shards = root, source.shards()
        self.missing = next(self._shards, None)

    def is_complete(self) -> bool:
        while self.missing and (entry := self._find(self.missing)):
            self.entries.append(entry)
            self.missing = None if entry.manifest.ends_source else next(self._shards, None)
        return self.missing is None

    def folder(self, shard: SourceShard, depends_on_template: bool) -> Path:
        identity = [shard.identity, self.encoder.identity]
        return self._root / (key_of(*identity, self.chats.identity) if depends_on_template else key_of(*identity))

    def depends_on_template(self, manifest: Manifest) -> bool:
        """Whether an entry holds conversations, or text that another template might recognise as rendered ones."""
        spells_tokens = manifest.spelled or manifest.has_rendered_chats or self.encoder.special_tokens
        return manifest.answers is not None or bool(spells_tokens)

    def _find(self, shard: SourceShard) -> Entry | None:
        as_text = self.folder(shard, False)
        for folder in (as_text, self.folder(shard, True)):
            if manifest := read_manifest(folder):
                return Entry(folder, manifest, shard.name)
        # Entries of earlier formats serve only where today's reading gives the same: never for conversations.
        if manifest := read_manifest(folder := self._root.with_name("tokens-v3") / as_text.name):
            is_stale = self.chats.has_template and self.depends_on_template(manifest)
            if not is_stale and not any(note.startswith("warning:") for note in manifest.notes):
                return Entry(folder, manifest, shard.name)
        encoder = self.encoder
        if shard.identity_in_format_1 and encoder.tokenizer and not (encoder.start or encoder.special_tokens):
            key = key_of(shard.identity_in_format_1, tokenizer_identity(encoder.tokenizer))
            if not self.chats.has_template and (
                manifest := read_manifest(folder := self._root.with_name("tokens-v1") / key)
            ):
                return Entry(folder, replace(manifest, ends_source=True), shard.name)
        return None


@contextmanager
def _sole_writer(lock: Path, is_done: Callable[[], bool]) -> Iterator[None]:
    """Holds the lock, unless another does the work first. If that one is refused, those who waited are too."""
    record = lock.with_suffix(".refused")

    def last_refusal() -> str:
        with suppress(FileNotFoundError):
            return record.read_text("utf-8", "replace")
        return ""

    def refused_since() -> str:
        return refusal if (refusal := last_refusal()) != before else ""

    before = last_refusal()
    with hold(lock, until=lambda: is_done() or refused_since()):
        if refusal := refused_since():
            raise Refusal(json.loads(refusal)[1])
        try:
            yield
        except Refusal as error:
            durable.write_text(record, json.dumps([uuid.uuid4().hex, str(error)]))
            raise
        record.unlink(missing_ok=True)


def erase_drafts(drafts: Path, source_key: str | None = None) -> None:
    """What a killed writer left: of this source at once, and of others once no live writer can own it."""
    for draft in drafts.glob(durable.PARTIAL + "*"):
        with suppress(FileNotFoundError):
            written = max(path.stat().st_mtime for path in (draft, *draft.iterdir()))
            if (source_key and source_key in draft.name) or time.time() - written > _ABANDONED_AFTER:
                durable.erase(draft)


def _build(shard: SourceShard, search: _Search, draft: Path, report: Callable[[int], None]) -> Path:
    def after_chunk(tokens: int) -> None:
        notes[:] = list(dict.fromkeys(notes))[: MOST_NOTES + 1]  # Every row may say the same.
        report(tokens)

    draft.mkdir()
    try:
        with collected() as notes:  # They are stored, and said at every start.
            manifest = write_tokens(draft, shard.name, encode_shard(shard, search.encoder, search.chats), after_chunk)
        folder = search.folder(shard, search.depends_on_template(manifest))
        manifest.notes, manifest.ends_source = list(dict.fromkeys(notes)), shard.ends_source()
        write_manifest(draft, manifest)
        # Another job may be making the same entry, for another source that has this file too.
        if folder.exists() and read_manifest(folder) is None:
            with suppress(FileNotFoundError):
                durable.retire(folder)
        try:
            durable.publish(draft, folder)
        except OSError:
            if read_manifest(folder) is None:
                raise
    finally:
        durable.erase(draft)
    return folder


def _store_hashes(folder: Path) -> None:
    """So that no run need hash the entry, or write to the cache. If this fails, the first to need them tries again."""
    if (manifest := read_manifest(folder)) and manifest.documents:
        entry = Entry(folder, manifest, manifest.source)
        entry.hashes(entry.open(in_full=True))


def encode_shard(shard: SourceShard, encoder: Encoder, chats: ChatEncoder) -> Iterator[TokenChunk]:
    """The shard's tokens. The first row that is not null says which kind they all are."""
    documents, nulls = shard.documents(), 0
    for first in documents:
        if first is not None:
            break
        nulls += 1
    else:
        return iter([TokenChunk(np.empty(0, "<u2"), np.empty(0, "<i8"), nulls)])
    every = itertools.chain(itertools.repeat(None, nulls), [first], documents)
    if isinstance(first, Conversation | Labelled):
        return chats.encode(every, shard.name)
    if isinstance(first, np.ndarray):
        return gather_ids(every)
    return encode_documents(every, encoder, chats.recogniser)


@contextmanager
def _progress(source: DocumentSource) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and a line every half minute in a log. The writer prints it, whichever rank that is."""
    layout = "tokenising {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    last_line, tokens = time.monotonic(), 0
    with tqdm(total=1.0, bar_format=layout, disable=None, leave=False) as bar:

        def report(more_tokens: int) -> None:
            nonlocal last_line, tokens
            tokens += more_tokens
            if not bar.disable:
                bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
                bar.update(max(0.0, source.share_read() - bar.n - 1e-9))  # rounding must not take it past its total
            elif time.monotonic() - last_line > 30:
                last_line = time.monotonic()
                say(f"tokenising: {source.share_read():.0%}, {tokens:,} tokens", stderr=True)

        yield report
