"""From --data or --mix to the rows of a streamed run."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import xxhash

from devkit.config.mix import shares_of
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import collected, say
from devkit.data.contents import Contents, Split
from devkit.data.corpus import Corpus, FitToConversations, assemble, fit_rows, new_history
from devkit.data.holdout import Division, RowShape, SourceRows, all_rows, source_rows
from devkit.data.sampling.conversation_rows import Conversations
from devkit.data.sampling.mix import seed_of_source
from devkit.data.sources.hf_dataset import DatasetSource
from devkit.data.sources.notes import count
from devkit.data.sources.splits import Selection, select
from devkit.data.store.cache import MOST_NOTES
from devkit.data.store.stream import Stream, StreamLoader
from devkit.data.streaming import blocks as ordering
from devkit.data.streaming.blocks import Position
from devkit.data.streaming.held_out import Gap, first_documents, hold_out_end
from devkit.data.streaming.rows import StreamedRows, on_main, position_of, rows_of
from devkit.data.streaming.shards import Shards
from devkit.data.streaming.source import Source, TokenBlock, Tokenised, tokenise
from devkit.models.config.spec import ModelSpec
from devkit.runtime.runtime import Runtime

_STREAMED = "/streamed"  # among the names of the files that a run has streamed, where it is no file's


class _Start(NamedTuple):
    source: Source
    blocks: Iterator[TokenBlock]
    first: TokenBlock
    bookmark: Mapping[str, Any]


def stream_corpus(
    rt: Runtime,
    settings: Settings,
    spec: ModelSpec,
    has_to_stop: Callable[[], bool] = lambda: False,
    **options: Any,
) -> Corpus:
    """As `load_corpus`. All ranks call it together, and only rank 0 reads."""
    has_trained = "fingerprint" in (options.get("stored") or {})
    corpus = on_main(rt, partial(open_corpus, settings, spec, **options), has_trained)
    for rows in corpus.streamed:
        assert isinstance(rows, StreamedRows)
        rows.connect(rt, has_to_stop)
    return corpus


def open_corpus(
    settings: Settings,
    spec: ModelSpec,
    fit: FitToConversations | None = None,
    stored: Mapping[str, Any] | None = None,
    trunk: Split | None = None,
) -> Corpus:
    """Reads the validation data, and of each source its first block, or the one that `stored` has a bookmark in."""
    stored = new_history(settings) if stored is None else stored
    loader = StreamLoader(settings, spec, revisions=stored.get("revisions", {}))
    sources, common = select(settings, settings.out)
    shards = [Shards(splits.train, loader) for splits in sources]
    for_all = _named(common, loader, trunk)
    held_out, gaps = zip(
        *(
            (_named(splits.validation, loader, trunk), {}) if splits.validation else _own_end(own, loader, trunk)
            for splits, own in zip(sources, shards, strict=True)
        ),
        strict=True,
    )
    own_held_out = _joined(each.contents for each in (for_all, *held_out) if each)
    avoided = own_held_out.joined(trunk.held_out) if trunk else own_held_out
    starts = []
    for index, share in enumerate(shares_of(settings.mix) or [1.0]):
        width = max(2, round(share * ordering.OPEN_SHARDS))  # A data mix takes about the memory of one source.
        source = Source(index, shards[index], gaps[index], width, loader, avoided)
        starts.append(_start(source, str(seed_of_source(settings.seed, index)), stored.get("bookmarks", {})))
    validations = [each and each.stream for each in (*held_out, for_all)]
    shape = fit_rows(settings, fit, [each.first.stream for each in starts], validations)
    parts = [_source_rows(*each, shape) for each in zip(starts, validations, strict=False)]
    corpus = assemble(settings, loader, parts, all_rows(for_all.stream, shape) if for_all else None)
    trained = _joined(each.first.whole or _names(each.source.shards) for each in starts)
    history = {"revisions": loader.revisions, "bookmarks": corpus.train.bookmarks(), "keeps_trunks_split": bool(trunk)}
    return replace(
        corpus,
        history={key: value for key, value in history.items() if value},
        split=partial(Split, own_held_out, trained),
        template_ids=_template_ids(loader) if corpus.conversations and corpus.streamed else (),
    )


def require_known_lengths(corpus: Corpus, asked: Settings, chooses_seq_len: bool) -> None:
    """Refuses the automatic choices that need all of a streamed source."""
    if corpus.streamed and asked.epochs is not None:
        raise Refusal(
            "--stream does not know how long an epoch is, so --epochs (finetune's default) cannot set the run's "
            "length. Give --steps or --tokens."
        )
    if chooses_seq_len and any(isinstance(rows.sample, Conversations) or not asked.packing for rows in corpus.streamed):
        raise Refusal(
            "--stream does not know the longest document, and would cut those that come later. Give --seq-len: for "
            f"the first block it would be {corpus.train.seq_len}."
        )


def _start(source: Source, seed: str, bookmarks: Mapping[str, Any]) -> _Start:
    revision = 0
    if bookmark := bookmarks.get(source.identity):
        first = next(blocks := source.blocks(position_of(bookmark)))
        if first.stream.digest == bookmark["digest"]:
            return _Start(source, blocks, first, bookmark)
        revision = bookmark["revision"] + 1  # It enters the fingerprint, so that this counts as other data.
    return _Start(source, blocks := source.blocks(Position(seed)), next(blocks), {"revision": revision})


def _source_rows(start: _Start, held_out: Stream | None, shape: RowShape) -> SourceRows:
    stream, shards = start.first.stream, start.source.shards
    named, own_end = (None, held_out) if start.source.gaps else (held_out, None)
    if start.first.whole:  # It is trained on as it is without --stream.
        for note in start.first.notes:
            say(note)
        return source_rows(Division(stream, stream.length, named, own_end), shape, None)
    train = StreamedRows(start.source, start.blocks, start.first, shape, start.bookmark)
    validation = rows_of(own_end, shape) if own_end else all_rows(named, shape) if named else None
    identity = f"{start.source.identity} {train.revision} {train.is_packed} {shape.train_on}"
    targets, available = train.sample.coverage()
    summary = (
        f"{shards.name}: streamed from {count(len(shards.files), 'file')} of {shards.size:,} bytes, in rows of "
        f"{shape.seq_len}, and {f'{len(validation):,}' if validation else 'none'} for validation; "
        f"{min(1, targets / available):.1%} of the current block's targets are trained on"
    )
    return SourceRows(train, validation or None, hashlib.sha256(identity.encode()).hexdigest(), summary)


def _named(selections: Sequence[Selection], loader: StreamLoader, trunk: Split | None) -> Tokenised | None:
    if not selections:
        return None
    shards = Shards(selections, loader)
    with collected() as notes:
        found = tokenise(shards.name, first_documents(shards), loader, trunk.trained if trunk else Contents())
    for note in list(dict.fromkeys(notes))[:MOST_NOTES]:
        say(note)
    if found is None:
        cause = "it holds no text, or the trunk trained on it" if trunk else "it holds no text"
        raise Refusal(f"{shards.name} is to validate, but {cause}. Give other --val-data.")
    _require_unseen(shards.name, _hashed(file.name for file in shards.files), trunk, found.contents)
    return found


def _own_end(shards: Shards, loader: StreamLoader, trunk: Split | None) -> tuple[Tokenised | None, dict[int, Gap]]:
    if loader.options.val_fraction == 0:
        return None, {}
    with collected():  # The source's first block says the same.
        documents, gaps = hold_out_end(shards, loader.options.val_fraction)
        found = tokenise(shards.name, documents, loader, trunk.trained if trunk else Contents())
    if found is None:
        say(f"No validation: {shards.name} has too little to hold out. Set --val-fraction or --val-data.")
        return None, {}
    _require_unseen(shards.name, _hashed(file.name for file in shards.files), trunk, found.contents)
    return found, gaps


def require_unseen_validation(settings: Settings, trunk: Split, revisions: Mapping[str, str]) -> None:
    """For a branch without --stream. Its trunk may have streamed."""
    if not np.isin(_hashed([_STREAMED]), trunk.trained.hashes).all():
        return
    with collected():  # It is said when the data is read.
        sources, common = select(settings, settings.out)
    ends = [each for splits in sources if not splits.validation and settings.val_fraction != 0 for each in splits.train]
    for each in (*ends, *common, *(each for splits in sources for each in splits.validation)):
        source = each.source(settings.encoding, "text first", revisions.get(each.location.name))
        files = source.files_to_stream() if isinstance(source, DatasetSource) else each.files()
        _require_unseen(each.location.name, _hashed(file.name for file in files), trunk)


def _require_unseen(name: str, names: np.ndarray, trunk: Split | None, validation: Contents | None = None) -> None:
    """Which documents a trunk has streamed is not known, so of its files only what it held out may validate."""
    if trunk is None or not np.isin(names, trunk.trained.hashes).any():
        return
    if validation is None or not np.isin(validation.hashes, trunk.held_out.hashes).all():
        raise Refusal(
            f"{name} would validate this branch, but the trunk has streamed it or files of the same names, and may "
            "have trained on that part. Give --val-data that the trunk never read, or --val-fraction 0. In a data "
            "mix, give both."
        )


def _names(shards: Shards) -> Contents:
    """Hashes of the files' names, which a run stores in place of those of the documents that it streams."""
    return Contents(_hashed([_STREAMED, *(file.name for file in shards.files)]))


def _hashed(names: Iterable[str]) -> np.ndarray:
    return np.unique(np.array([xxhash.xxh3_64_intdigest(ascii(name).encode()) for name in names], np.uint64))


def _joined(contents: Iterable[Contents]) -> Contents:
    return reduce(Contents.joined, contents, Contents())


def _template_ids(loader: StreamLoader) -> tuple[int, ...]:
    source = loader.chats.template.source if loader.chats.has_template else ""
    added = loader.spec.tokenizer.added_tokens_decoder if source else {}
    return tuple(number for number, token in added.items() if token.content in source)
