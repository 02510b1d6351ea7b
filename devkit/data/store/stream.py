"""From a selection of data to its tokens, open and checked."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np
import xxhash

from devkit.config.settings import DataOptions
from devkit.core.errors import Failure, Refusal
from devkit.core.messages import say
from devkit.data.formats.conversation import TOLERANT, Reading, text_and_conversations
from devkit.data.sampling.conversation_rows import Answers
from devkit.data.sampling.rows import Documents, Rows, Windows
from devkit.data.sources.hf_dataset import newest_revisions
from devkit.data.sources.notes import count
from devkit.data.sources.splits import Selection
from devkit.data.store.cache import MOST_NOTES, cached_tokens
from devkit.data.store.cache_entry import Entry
from devkit.data.store.hashes import FileHashes, hash_file
from devkit.data.store.raw_tokens import open_raw_tokens
from devkit.data.store.tokens import TokenFile, TokenFiles, beyond_embedding
from devkit.data.tokenize.chat_encode import ChatEncoder
from devkit.data.tokenize.encode import Encoder
from devkit.models.config.spec import ModelSpec

_CHECKED_AT_THE_START = 1 << 27  # tokens. Of a larger cache, each block is checked when it is read.
_ATTEMPTS = 3


@dataclass(frozen=True)
class Stream:
    """Tokenised data. It is counted in tokens when packed, and in documents when not. Conversations are documents."""

    name: str
    tokens: TokenFiles
    digest: str
    length: int
    bounds: np.ndarray | None = None
    documents: int | None = None
    answers: np.ndarray | None = None  # of conversations: where each starts and ends in the tokens
    # Likewise, what each document repeats from the one before, if it goes on with that one's conversation.
    repeats: np.ndarray = field(default_factory=lambda: np.empty(0, "<i8"))
    starts: np.ndarray | None = None  # of the documents, where the end-of-text token does not tell them apart
    is_revised: bool = False  # whether release 0.2 may have made other rows of the same data
    hashes: Mapping[TokenFile, Callable[[], FileHashes]] = field(default_factory=dict)  # Large raw files have none.

    def rows(self, seq_len: int, start: int, stop: int) -> Rows:
        if self.bounds is None:
            return Windows(self.tokens, seq_len, start, stop, self.starts)
        return Documents(self.tokens, seq_len, self.bounds[start : stop + 1], self.starts)

    def offset(self, count: int) -> int:
        """Where in the tokens the first so many of what it is counted in end."""
        return count if self.bounds is None else int(self.bounds[count])

    @property
    def whole_bounds(self) -> np.ndarray:
        """The bounds, without those inside a conversation."""
        assert self.bounds is not None
        return np.setdiff1d(self.bounds, self.repeats[::2], assume_unique=True)

    def take(self, edges: np.ndarray) -> "Stream":
        """The tokens from `edges[0]` up to `edges[1]`, from `edges[2]`, and so on. They must respect any bounds."""
        spans = [span for start, stop in edges.reshape(-1, 2).tolist() for span in self.tokens.spans_of(start, stop)]
        tokens, moved = TokenFiles(spans, self.tokens.vocab_size), Answers(edges).count_before
        bounds, starts = (None if each is None else np.unique(moved(each)) for each in (self.bounds, self.starts))
        repeats = self.repeats.reshape(-1, 2)[np.searchsorted(edges, self.repeats[::2], "right") % 2 == 1]
        digest = _join_digests([self.digest, str(edges.tolist())])
        length, documents = (len(tokens), None) if bounds is None else (len(bounds) - 1,) * 2
        answers = None if self.answers is None else moved(self.answers)
        offsets = bounds, documents, answers, moved(repeats.ravel()), starts
        return Stream(self.name, tokens, digest, length, *offsets, is_revised=True, hashes=self.hashes)


def join(streams: Sequence[Stream]) -> Stream:
    if len(streams) == 1:
        return streams[0]
    last, name = streams[-1], " + ".join(dict.fromkeys(each.name for each in streams))
    if len({each.answers is None for each in streams}) > 1:
        raise text_and_conversations(name)
    sizes = [len(each.tokens) for each in streams]
    ends = [each.bounds[1:] for each in streams if each.bounds is not None]
    answers = [each.answers for each in streams if each.answers is not None]
    starts = [each.starts for each in streams if each.starts is not None]
    if 0 < len(starts) < len(streams):
        raise Refusal(f"Only some of {name} holds rendered conversations. Give each kind on its own, through --mix.")
    return Stream(
        name,
        TokenFiles([span for each in streams for span in each.tokens.spans], last.tokens.vocab_size),
        _join_digests([each.digest for each in streams]),
        length=sum(map(len, ends)) if ends else sum(sizes[:-1]) + last.length,
        bounds=np.append(0, _join(ends, sizes)) if ends else None,
        documents=sum(each.documents or 0 for each in streams) if all(each.documents for each in streams) else None,
        answers=_join(answers, sizes) if answers else None,
        repeats=_join([each.repeats for each in streams], sizes),
        starts=_join(starts, sizes) if starts else None,
        is_revised=any(each.is_revised for each in streams),
        hashes={file: hashes for each in streams for file, hashes in each.hashes.items()},
    )


def _join(offsets: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    """Offsets into several runs of tokens of these sizes, as offsets into all of them together."""
    starts = itertools.accumulate(sizes, initial=0)
    return np.concatenate([own + start for own, start in zip(offsets, starts, strict=False)])


def _join_digests(digests: Sequence[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()


@dataclass(frozen=True)
class StreamLoader:
    """Turns selections of data into streams, through the token cache."""

    options: DataOptions
    spec: ModelSpec
    check_all: bool = False  # whether even a large file of tokens is read to its end
    revisions: Mapping[str, str | None] | None = None  # the commit of each Hub dataset. By default, the newest.
    may_tolerate: bool = False  # whether the run began before rows were refused for what is beside their messages
    pairs: bool = False  # whether each row is a preference pair, and so two documents
    tolerated: set[str] = field(default_factory=set)  # the sources that had such rows

    def load(self, selections: Sequence[Selection]) -> Stream:
        stream = join(
            [self._raw(each) if each.location.kind == "tokens" else self._cached(each) for each in selections]
        )
        if self.pairs and stream.answers is None:
            raise Refusal(
                f"{stream.name} holds no preference pairs. Give JSON, CSV or Parquet rows with 'prompt', 'chosen' and "
                "'rejected'."
            )
        return stream

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.spec.tokenizer, self.options.special_tokens)

    @cached_property
    def chats(self) -> ChatEncoder:
        return ChatEncoder(self.encoder)

    def _raw(self, selection: Selection) -> Stream:
        name, split = selection.location.name, selection.split or ""
        if not self.options.packing:
            raise Refusal(f"{name} holds raw tokens, which have no documents to pad. Drop --no-packing.")
        if "[" in split:
            raise Refusal(f"--split {split!r} counts documents, which raw tokens do not have. Drop the slice.")
        paths, width = [file.path for file in selection.files()], self.options.token_dtype
        tokens, digest = open_raw_tokens(paths, width, self.spec.vocab_size, self.check_all)
        files = [span.file for span in tokens.spans if span.stop] if len(tokens) <= _CHECKED_AT_THE_START else []
        hashes = {file: cache(partial(hash_file, file, np.array([0, len(file)]))) for file in files}
        return Stream(str(paths[0]) if len(paths) == 1 else name, tokens, digest, len(tokens), hashes=hashes)

    def _cached(self, selection: Selection) -> Stream:
        name = selection.location.name
        reading: Reading = "conversations first" if self.chats.has_template else "text first"
        reading = "pairs" if self.pairs else reading
        revision = (newest_revisions([name]) if self.revisions is None else self.revisions).get(name)
        try:
            return self._read(selection, reading, revision)
        except Refusal:
            if not self.may_tolerate:
                raise
        self.tolerated.add(name)
        return self._read(selection, TOLERANT[reading], revision)

    def _read(self, selection: Selection, reading: Reading, revision: str | None) -> Stream:
        name = selection.location.name
        for _ in range(_ATTEMPTS):
            source = selection.source(self.options.encoding, reading, revision)
            entries = cached_tokens(source, self.encoder, self.chats)
            try:
                return self.open(name, entries)
            except (Failure, OSError) as error:  # Another process may have found the damage, and removed the entry.
                problem = error
                say(f"The token cache of {name} is damaged.")
        raise Refusal(f"The token cache of {name} stays unreadable ({problem}). Set DEVKIT_CACHE to another disk.")

    def open(self, name: str, entries: Sequence[Entry]) -> Stream:
        """The entries as one stream. Raises a Failure if they are damaged."""
        filled = [entry for entry in entries if entry.manifest.documents]
        is_small = sum(entry.manifest.tokens for entry in filled) <= _CHECKED_AT_THE_START
        files = [entry.open(in_full=is_small) for entry in filled]
        digest = _join_digests([entry.manifest.digest for entry in filled])
        if is_small or self.check_all:
            whole = _verify(filled, files)
            digest = whole if is_small else digest  # That of the whole does not depend on how it is cut into files.
        pairs, sizes = list(zip(filled, files, strict=True)), list(map(len, files))
        answers = [entry.answers(file) for entry, file in pairs if entry.manifest.answers is not None]
        if 0 < len(answers) < len(filled):
            raise text_and_conversations(name)
        is_packed, has_chats = self.options.packing and not answers, any(e.manifest.has_rendered_chats for e in filled)
        ends = [entry.bounds(file)[1:] for entry, file in pairs if has_chats or not is_packed]
        repeats = [entry.repeats(file) for entry, file in pairs]
        self._review(name, entries)
        tokens, documents = TokenFiles.of(files, self.spec.vocab_size), sum(each.manifest.documents for each in filled)
        bounds = np.append(0, _join(ends, sizes)) if ends else None
        return Stream(
            name,
            tokens,
            digest,
            # The end-of-text token goes between documents, so not after the last.
            length=len(tokens) - (filled[-1].manifest.is_text and not has_chats) if is_packed else documents,
            bounds=None if is_packed else bounds,
            documents=documents,
            answers=_join(answers, sizes) if answers else None,
            repeats=_join(repeats, sizes),
            starts=bounds if has_chats else None,
            is_revised=any(each.manifest.is_revised for each in filled),
            hashes={file: partial(entry.hashes, file) for entry, file in pairs},
        )

    def _review(self, name: str, entries: Sequence[Entry]) -> None:
        """Says, at every start, what was noticed while the data was read."""
        manifests = [entry.manifest for entry in entries]
        notes = list(dict.fromkeys(note for each in manifests for note in each.notes))
        for note in notes[:MOST_NOTES]:
            say(note)
        if len(notes) > MOST_NOTES:
            say(f"There are more such notes on {name}.")
        documents, skipped = sum(each.documents for each in manifests), sum(each.skipped for each in manifests)
        if not documents:
            reason = f"all {skipped:,} of its documents are empty or null" if skipped else "it has no documents"
            raise Refusal(f"{name} holds no text: {reason}. Check --data, --split and --text-column.")
        for entry in entries:
            if entry.manifest.largest_id >= self.spec.vocab_size:
                place = f"With this tokenizer, {entry.name}" if entry.manifest.is_text else entry.name
                raise Refusal(beyond_embedding(place, entry.manifest.largest_id, self.spec.vocab_size))
        if spelling := next((entry for entry in entries if entry.manifest.spelled), None):
            say(
                f"warning: {spelling.name} spells out the special token {spelling.manifest.spelled}, which is read as "
                "ordinary text. Pass --special-tokens to read it as that token."
            )
        if any(each.has_rendered_chats for each in manifests):
            say(f"{name} holds rendered conversations. Each is one document, and all its tokens are trained on.")
        if not self.pairs and (repeats := sum(each.repeats for each in manifests)):
            say(
                f"{name}: the chat template rewrites earlier turns. To train on them as they were generated takes "
                f"{count(repeats, 'more document')}."
            )
        if not all(each.is_text or each.answers is not None for each in manifests):
            say(f"{name} holds token ids. They are trained on as they are, with nothing put between the rows.")
        if skipped > documents:
            say(f"warning: most rows of {name} are empty or null. If they have text elsewhere, see --text-column.")
        if skipped:
            say(f"{name}: skipped {count(skipped, 'empty or null document')}.")


def _verify(entries: Sequence[Entry], files: Sequence[TokenFile]) -> str:
    """The digest of all their tokens. Every damaged entry is found and marked, before the Failure is raised."""
    digest, failure = xxhash.xxh3_128(), None
    for entry, file in zip(entries, files, strict=True):
        is_unchecked = file.checks is None  # as in format 1, whose only entry has all the tokens
        try:
            for tokens in file.learn() if is_unchecked else file.scan():
                digest.update(tokens.data)
            if is_unchecked and digest.hexdigest() != entry.manifest.digest:
                raise Failure(f"{file.path} is damaged. {file.on_change()}")
        except Failure as error:
            failure = error
    if failure:
        raise failure
    return digest.hexdigest()
