"""From --data or --mix to the rows that are trained and validated on."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from devkit.config.mix import MixSource, shares_of
from devkit.config.settings import DataOptions, Settings
from devkit.core.errors import Refusal
from devkit.core.messages import collected, printable, say
from devkit.data.contents import Split
from devkit.data.formats.conversation import Labelled
from devkit.data.formats.files import DataFile
from devkit.data.formats.registry import format_of, read_file
from devkit.data.holdout import RowShape, SourceRows, all_rows, divide, source_rows
from devkit.data.leak_check import extent, holds_all, separate, sources_of, split_of
from devkit.data.sampling.conversation_rows import Conversations
from devkit.data.sampling.mix import DataMix
from devkit.data.sampling.rows import ENDLESS, Rows
from devkit.data.sources.hf_dataset import newest_revisions
from devkit.data.sources.names import is_about_the_data, is_metadata, was_misjudged
from devkit.data.sources.notes import note_mixed_kinds
from devkit.data.sources.splits import Selection, SourceSplits, names_of, select
from devkit.data.store.stream import Stream, StreamLoader
from devkit.data.tokenize.encode import end_of_text
from devkit.models.config.spec import ModelSpec

RULES = 4  # Raised when the same files and flags come to give other tokens. Release 0.1 had 1, and 0.2 had 3.
_BLOCK = 1 << 20  # tokens that are read at once

# Given the settings and the `longest_row`, fills in those that depend on them.
FitToConversations = Callable[[Settings, int], Settings]


@dataclass(frozen=True)
class Corpus:
    train: Rows
    validation: Rows | None  # of a data mix, only its --val-data
    fingerprint: str  # of the training rows' content, wherever the data lies
    summary: str
    validations: dict[str, Rows] = field(default_factory=dict)  # of each source of a data mix that has one
    weights: dict[str, float] = field(default_factory=dict)  # each source's share of the tokens
    end_of_text: int | None = None  # the id that ends a document, if the tokenizer or the model names one
    stop_ids: tuple[int, ...] = ()  # the tokens that end an answer, if the data has conversations
    history: Mapping[str, Any] = field(default_factory=dict)  # what `load_corpus` needs to give the same rows again
    is_revised: bool = False  # whether release 0.2 may have made other rows of the same data
    split: Callable[[], Split] = field(default=lambda: split_of((), None))  # works out what is on each side
    documents: tuple[int | None, ...] = ()  # of each source, before any were left out
    template_ids: tuple[int, ...] = ()  # under --stream, tokens that later conversations may have

    @property
    def conversations(self) -> list[Conversations]:
        """The training sources that are conversations."""
        return [rows.sample for rows in sources_of([self.train]) if isinstance(rows.sample, Conversations)]

    @property
    def streamed(self) -> list[Rows]:
        """The training sources of which only a block has been read."""
        return [rows for rows in sources_of([self.train]) if len(rows) == ENDLESS]

    @property
    def held_out(self) -> list[Rows]:
        return [rows for rows in (*self.validations.values(), self.validation) if rows is not None]

    @cached_property
    def validation_fingerprint(self) -> str:
        """A hash of the validation tokens, and of which of them are targets."""
        digest = xxhash.xxh3_128()
        for rows in self.held_out:
            tokens, start, stop = extent(rows)
            # Of more than can be read at every start, evenly spaced blocks.
            for at in range(start, stop, _BLOCK * -(-(stop - start) // (64 * _BLOCK))):
                digest.update(tokens[at : min(stop, at + _BLOCK)].astype(np.int64).data)
            digest.update(f"{stop - start} {rows.coverage()[1]}".encode())
        return digest.hexdigest()

    @property
    def has_text(self) -> bool:
        return len(self.conversations) < max(1, len(self.weights))

    @property
    def details(self) -> dict[str, Any]:
        """What a run stores about its data."""
        details = {"fingerprint": self.fingerprint, "summary": self.summary, "rules": RULES, **self.history}
        if self.conversations:
            details["conversations"] = True
        return details | {"mix": self.weights} if self.weights else details

    def token_ids(self) -> np.ndarray:
        """The ids that the training data holds, in order. It reads all the training tokens, on this rank alone."""
        found = np.array(self.template_ids, np.int64)
        for tokens, start, stop in (extent(rows.sample) for rows in sources_of([self.train])):
            for at in range(start, stop, _BLOCK):
                found = np.union1d(
                    found, np.flatnonzero(np.bincount(tokens[at : min(stop, at + _BLOCK)].astype(np.int64)))
                )
        return found

    def may_be_reread(self, stored: Mapping[str, Any]) -> bool:
        """Whether the release that stored these `details` may have made other rows of the same files."""
        rules, was_text = stored.get("rules", 1), self.conversations and not stored.get("conversations")
        return rules < 3 or (rules < RULES and bool(self.is_revised or was_text))

    def validates_as(self, stored: Mapping[str, Any]) -> bool:
        """Whether it has the validation data of the run that stored this record of its data."""
        if "validation" in stored:
            return stored["validation"]["fingerprint"] == self.validation_fingerprint
        return holds_all(self.held_out, stored.get("marks", {}).get("held_out", ()))

    def describe_mix(self, steps: int, batch_size: int) -> list[str]:
        """For each source of a data mix, its share and how often the run goes through it. 0 steps leaves that out."""
        if not isinstance(self.train, DataMix):
            return []
        lines = []
        for (name, weight), share, rows in zip(
            self.weights.items(), self.train.row_shares, self.train.sources, strict=True
        ):
            epochs = 0 if len(rows) == ENDLESS else float(steps * batch_size * share / len(rows))
            passes = f", {epochs:,.2f} epochs" if epochs >= 0.1 else f", {epochs:.2g} epochs"
            lines.append(printable(f"{name}: {100 * weight:.4g}% of the tokens{passes if epochs else ''}"))
        return lines


def is_tokenised(settings: Settings) -> bool:
    """Whether all the data is token ids, so that it needs no tokenizer."""
    with collected():  # It is said when the data is read.
        sources, common = select(settings, settings.out)
        selections = [*common, *(each for splits in sources for each in (*splits.train, *splits.validation))]
        return all(each.location.kind == "tokens" or _begins_with_ids(each, settings.encoding) for each in selections)


def _begins_with_ids(selection: Selection, encoding: str | None) -> bool:
    files = selection.location.files if selection.location.is_dataset else selection.files()
    data = (file for file in files if format_of(file.name) and not is_about_the_data(file.name))
    first = next((file for file in data if not is_metadata(file.name) and file.name != "dataset_dict.json"), None)
    if first is None or format_of(first.name) in ("text", "csv", "tokens", "zip"):
        return False
    with suppress(Refusal):  # It is given when the data is read.
        documents = read_file(DataFile(str(first), first.open, encoding), selection.column)
        return isinstance(next((each for each in documents if each is not None), None), np.ndarray | Labelled)
    return False


def load_corpus(
    settings: Settings,
    spec: ModelSpec,
    check_all: bool = False,
    fit: FitToConversations | None = None,
    stored: Mapping[str, Any] | None = None,
    trunk: Split | None = None,
    pairs: bool = False,
) -> Corpus:
    """The rows of a run, with all their files open. Every rank calls this, and one of them tokenises.

    `check_all` reads even a large file of tokens to its end. `fit` is called unless all the data is packed text.
    `stored` is a run's record of its data, or `new_history`. A branch keeps the split of its `trunk`.
    With `pairs`, each row of the data is a preference pair.
    """
    stored = new_history(settings) if stored is None else stored
    history = {"revisions": stored["revisions"]} if stored.get("revisions") else {}
    is_older = "fingerprint" in stored and stored.get("rules", 1) < RULES
    may_tolerate = bool(is_older or stored.get("tolerated"))
    loader = StreamLoader(settings, spec, check_all, history.get("revisions", {}), may_tolerate, pairs)
    sources, common = select(settings, settings.out)
    # Validation files first: if there are too many files to hold open, it is they that are read after a long pause.
    held_out = [loader.load(splits.validation) if splits.validation else None for splits in sources]
    for_all = loader.load(common) if common else None
    streams = [loader.load(splits.train) for splits in sources]
    if loader.tolerated:
        history["tolerated"] = True
    if pairs:
        history["pairs"] = True
    if trunk:
        history["keeps_trunks_split"] = True
    shape = fit_rows(settings, fit, streams, [*held_out, for_all], pairs)
    divisions = [divide(*pair, shape, settings.val_fraction) for pair in zip(streams, held_out, strict=True)]
    divisions, for_all = separate(divisions, for_all, trunk, holds_out=settings.val_fraction != 0)
    parts = [source_rows(each, shape, settings.val_fraction) for each in divisions]
    for splits, part in zip(sources, parts, strict=True):
        if part.validation is not None and not splits.validation:
            note_mixed_kinds([each.location for each in splits.train], splits.train[-1].split or "train")
    corpus = assemble(settings, loader, parts, all_rows(for_all, shape) if for_all else None)
    is_revised = any(each.stream.is_revised for each in divisions) or any(map(_was_selected_otherwise, sources))
    documents = tuple(each.documents and each.documents - len(each.repeats) // 2 for each in streams)
    corpus = replace(corpus, split=partial(split_of, divisions, for_all), documents=documents)
    return replace(corpus, history=history, is_revised=is_revised or bool(loader.tolerated))


def fit_rows(
    settings: Settings,
    fit: FitToConversations | None,
    train: Sequence[Stream],
    held_out: Sequence[Stream | None],
    pairs: bool = False,
) -> RowShape:
    has_conversations = any(stream.answers is not None for stream in train)
    if fit and (has_conversations or not settings.packing):
        settings = fit(settings, longest_row([*train, *held_out]) * (2 if pairs else 1))
    if not has_conversations and (settings.chat_template or settings.train_on != "answers"):
        say("note: The data has no conversations, so every token is trained on, and no chat template is applied.")
    # In a data mix the other sources fill a batch.
    return RowShape.of(settings, least_rows=1 if settings.mix else settings.batch_size or 1, pairs=pairs)


def assemble(settings: Settings, loader: StreamLoader, parts: Sequence[SourceRows], for_all: Rows | None) -> Corpus:
    """The corpus of these sources. `for_all` is a data mix's --val-data."""
    if settings.mix:
        corpus = _mixed(settings.mix, parts, for_all)
    else:
        corpus = Corpus(parts[0].train, parts[0].validation, parts[0].fingerprint, parts[0].summary)
    stop_ids = loader.chats.template.stop_ids if corpus.conversations and loader.chats.has_template else ()
    separates_text = corpus.has_text and (settings.document_attention or corpus.train.is_packed)
    end = find_end_of_text(loader.spec, is_needed=separates_text)
    return replace(corpus, summary=printable(corpus.summary), end_of_text=end, stop_ids=stop_ids)


def new_history(settings: DataOptions, trunk: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The `stored` of a new run, or of a branch with new data, given its trunk's record of its data."""
    revisions = (trunk or {}).get("revisions", {})
    revisions = revisions | newest_revisions(name for name in names_in(settings) if name not in revisions)
    return {"revisions": revisions, "bookmarks": (trunk or {}).get("bookmarks", {})}


def names_in(settings: DataOptions) -> list[str]:
    """The paths and Hub ids of all the data, each once."""
    names = [*names_of(settings.data), *names_of(settings.val_data)]
    names += [name for source in settings.mix for name in (source.source, source.val_data) if name]
    return list(dict.fromkeys(names))


def _was_selected_otherwise(source: SourceSplits) -> bool:
    """Whether release 0.2 may have trained on other files of it."""
    return any(was_misjudged(file.path) for each in source.train for file in each.location.files)


def longest_row(streams: Sequence[Stream | None]) -> int:
    """The inputs of the longest conversation or unpacked document: all its tokens but the last. 0 if there is none."""
    bounds = (each.bounds for each in streams if each and each.bounds is not None)
    return max((int(np.diff(each).max()) - 1 for each in bounds), default=0)


def _mixed(mix: Sequence[MixSource], parts: Sequence[SourceRows], validation: Rows | None) -> Corpus:
    data_mix = DataMix([part.train for part in parts], [source.weight for source in mix])
    uses = Counter(source.source for source in mix)
    by_name = dict(zip((_name_of(source, uses[source.source] > 1) for source in mix), parts, strict=True))
    identity = " ".join(f"{part.fingerprint} {share}" for part, share in zip(parts, data_mix.row_shares, strict=True))
    return Corpus(
        data_mix,
        validation,
        parts[0].fingerprint if len(parts) == 1 else hashlib.sha256(identity.encode()).hexdigest(),
        "\n  ".join(["a data mix of", *(part.summary for part in parts)]),
        {name: part.validation for name, part in by_name.items() if part.validation is not None},
        dict(zip(by_name, shares_of(mix), strict=True)),
    )


def _name_of(source: MixSource, is_repeated: bool) -> str:
    """A source's name as it was given, with its own options where that does not tell it from another."""
    if not is_repeated:
        return source.source
    return ":".join(filter(None, [source.source, source.data_config, source.split, source.text_column]))


def find_end_of_text(spec: ModelSpec, is_needed: bool) -> int | None:
    """The id that ends a document: the tokenizer's, or for raw tokens without one, the model's."""
    if spec.tokenizer is not None:
        with suppress(Refusal):  # Raw tokens need none.
            return end_of_text(spec.tokenizer)
    named = getattr(spec.config.get_text_config(decoder=True), "eos_token_id", None) if spec.config else None
    found = next(iter(named), None) if isinstance(named, list | tuple) else named
    if found is None and is_needed:
        raise Refusal(
            "--document-attention must know which token ends a document, and this model names none. Give the "
            "--tokenizer that made the tokens, or --model-set eos_token_id=N."
        )
    return found
