"""The token cache: an entry for each part of a source, made by one process while any others wait."""

import hashlib
import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from devkit.core import durable
from devkit.core.errors import Refusal
from devkit.core.lease import hold
from devkit.core.messages import say
from devkit.data.formats.columns import Document, Note, PlainDocument
from devkit.data.formats.conversation import Conversation, Labelled, text_and_conversations
from devkit.data.sources.files import Part, Source
from devkit.data.store.cache_entry import FORMAT, Entry, read_manifest, write_manifest, write_tokens
from devkit.data.tokenize.chat_encode import ChatEncoder
from devkit.data.tokenize.encode import Batch, Encoder, encode_documents
from devkit.models.config.hub import cache_folder

MOST_NOTES = 10
_ABANDONED_AFTER = 24 * 3600  # seconds without a write


def key_of(*identity: Any) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]


def cached_tokens(source: Source, encoder: Encoder, chats: ChatEncoder, say: Note) -> list[Entry]:
    """The entries for these documents. What is there already is kept, so only new or changed files cost time."""
    root = cache_folder() / f"tokens-v{FORMAT}"
    search = _Search(root, source, encoder, chats)
    if search.is_complete():
        return search.entries
    say(f"Tokenising {source.name} into {root}")
    lock = root / "locks" / f"{key_of(source.identity(), encoder.identity, chats.identity)}.lock"
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with _sole_writer(lock, search.is_complete):
            if not search.is_complete():
                _erase_drafts(root, lock.stem)
                _build_missing(search, source, root / lock.stem)
    except OSError as error:
        raise Refusal(
            f"The token cache {root} cannot be written: {durable.explain(error)}. "
            "Set DEVKIT_CACHE to a writable folder with enough space."
        ) from error
    return search.entries


class _Search:
    """Finds the entries in their order. Asked again, it goes on from the first that was missing."""

    def __init__(self, root: Path, source: Source, encoder: Encoder, chats: ChatEncoder) -> None:
        self.entries: list[Entry] = []
        self.encoder, self.chats = encoder, chats
        self._root, self._parts = root, source.parts()
        self.missing = next(self._parts, None)

    def is_complete(self) -> bool:
        while self.missing and (entry := self._find(self.missing)):
            self.entries.append(entry)
            self.missing = None if entry.manifest.ends_source else next(self._parts, None)
        return self.missing is None

    def folder(self, part: Part, has_conversations: bool) -> Path:
        """Only conversations depend on the template. Which kind a part holds is known once it has been read."""
        identity = [part.identity, self.encoder.identity]
        return self._root / (key_of(*identity, self.chats.identity) if has_conversations else key_of(*identity))

    def _find(self, part: Part) -> Entry | None:
        as_text = self.folder(part, False)
        # Format 2 has the same keys for the runs that read text only, as all did then.
        for folder in (as_text, self.folder(part, True), self._root.with_name("tokens-v2") / as_text.name):
            if manifest := read_manifest(folder):
                return Entry(folder, manifest, part.name)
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


def _erase_drafts(root: Path, source_key: str) -> None:
    """What a killed writer left: of this source at once, and of others once no live writer can own it."""
    for draft in root.glob(durable.PARTIAL + "*"):
        with suppress(FileNotFoundError):
            written = max(path.stat().st_mtime for path in (draft, *draft.iterdir()))
            if source_key in draft.name or time.time() - written > _ABANDONED_AFTER:
                durable.erase(draft)


def _build_missing(search: _Search, source: Source, draft_name: Path) -> None:
    with _progress(source) as report:
        while part := search.missing:
            folder = _build(part, search, durable.partial_path(draft_name), report)
            if not search.is_complete() and search.missing is part:
                raise OSError(f"{folder} does not read back as it was written")


def _build(part: Part, search: _Search, draft: Path, report: Callable[[int], None]) -> Path:
    notes: dict[str, None] = {}
    draft.mkdir()
    try:
        manifest = write_tokens(draft, part.name, _encode(part, search, notes.setdefault), report)
        folder = search.folder(part, manifest.answers is not None)
        manifest.notes, manifest.ends_source = list(notes)[: MOST_NOTES + 1], part.ends_source()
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


def _encode(part: Part, search: _Search, note: Note) -> Iterator[Batch]:
    """The first row that is not null says which kind they all are."""
    documents, nulls = part.documents(note), 0
    for first in documents:
        if first is not None:
            every = itertools.chain(itertools.repeat(None, nulls), [first], documents)
            if isinstance(first, Conversation | Labelled):
                return search.chats.encode(every, part.name, note)
            return encode_documents(_plain_only(every, part.name), search.encoder)
        nulls += 1
    return encode_documents(itertools.repeat(None, nulls), search.encoder)


def _plain_only(documents: Iterator[Document], name: str) -> Iterator[PlainDocument]:
    for document in documents:
        if isinstance(document, (Conversation, Labelled)):
            raise text_and_conversations(name)
        yield document


@contextmanager
def _progress(source: Source) -> Iterator[Callable[[int], None]]:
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
