"""From --data or --mix to the rows that are trained and validated on."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from devkit.config.mix import MixSource
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import printable
from devkit.data import legacy
from devkit.data.formats.columns import Note
from devkit.data.formats.conversation import Labelled, Reading
from devkit.data.formats.files import DataFile
from devkit.data.holdout import Divided, all_rows, divide, warn_of_copies
from devkit.data.sampling.conversation_rows import Conversations
from devkit.data.sampling.mix import Mixture
from devkit.data.sampling.rows import Rows
from devkit.data.sources.files import read_file
from devkit.data.sources.names import format_of, is_about_the_data, is_metadata
from devkit.data.sources.notes import note_mixed_kinds
from devkit.data.sources.splits import Selection, select
from devkit.data.store.stream import Loader, Stream
from devkit.data.tokenize.encode import end_of_text
from devkit.models.config.spec import ModelSpec

RULES = 3  # Raised when the same files and flags come to give other tokens. A run keeps the rules that it began with.
_TEXT_ONLY_RULES = 2  # These, and those before them, knew no conversations and no labels.
_CHEAP_TO_TOKENISE = 1 << 24  # tokens

# Given the settings and the inputs of the longest conversation, fills in those that depend on them.
Suit = Callable[[Settings, int], Settings]


@dataclass(frozen=True)
class Corpus:
    train: Rows
    validation: Rows | None  # of a mixture, only its --val-data
    fingerprint: str  # of the training rows' content, wherever the data lies
    summary: str
    validations: dict[str, Rows] = field(default_factory=dict)  # of each source of a mixture that has one
    weights: dict[str, float] = field(default_factory=dict)  # each source's share of the tokens
    end_of_text: int | None = None  # the id that ends a document, if the tokenizer or the model names one
    rules: int = RULES
    stop_ids: tuple[int, ...] = ()  # the tokens that end an answer, if the data has conversations

    @property
    def conversations(self) -> list[Conversations]:
        """Those of the sources that are trained on."""
        sources = self.train.sources if isinstance(self.train, Mixture) else [self.train]
        return [rows for rows in sources if isinstance(rows, Conversations)]

    @property
    def has_text(self) -> bool:
        return len(self.conversations) < max(1, len(self.weights))

    @property
    def details(self) -> dict[str, Any]:
        """What a run stores about its data."""
        details = {"fingerprint": self.fingerprint, "summary": self.summary, "rules": self.rules}
        if self.conversations:
            details["conversations"] = True
        return details | {"mix": self.weights} if self.weights else details

    def describe_mix(self, steps: int, batch_size: int) -> list[str]:
        """For each source of a mixture, its share and how often the run goes through it. 0 steps leaves that out."""
        if not isinstance(self.train, Mixture):
            return []
        lines = []
        for (name, weight), share, rows in zip(
            self.weights.items(), self.train.row_shares, self.train.sources, strict=True
        ):
            epochs = float(steps * batch_size * share / len(rows))
            passes = f", {epochs:,.2f} epochs" if epochs >= 0.1 else f", {epochs:.2g} epochs"
            lines.append(printable(f"{name}: {100 * weight:.4g}% of the tokens{passes if epochs else ''}"))
        return lines


def is_tokenised(settings: Settings, earlier: Mapping[str, Any] | None = None) -> bool:
    """Whether all the data is token ids, so that it needs no tokenizer."""
    sources, common = ([legacy.select(settings)], []) if legacy.applies(settings, earlier) else select(settings, _quiet)
    selections = [*common, *(each for sides in sources for each in (*sides.train, *sides.validation))]
    reading: Reading = "text first" if _rules_of(earlier) > _TEXT_ONLY_RULES else "text only"
    return all(
        each.location.kind == "tokens" or _begins_with_ids(each, settings.encoding, reading) for each in selections
    )


def _rules_of(earlier: Mapping[str, Any] | None) -> int:
    return RULES if earlier is None else earlier["data"].get("rules", legacy.RULES)


def _begins_with_ids(selection: Selection, encoding: str | None, reading: Reading) -> bool:
    files = selection.location.files if selection.location.is_dataset else selection.files()
    data = (file for file in files if format_of(file.name) and not is_about_the_data(file.name))
    first = next((file for file in data if not is_metadata(file.name) and file.name != "dataset_dict.json"), None)
    if first is None or format_of(first.name) not in ("json", "parquet", "arrow"):
        return False
    with suppress(Refusal):  # It is given when the data is read.
        documents = read_file(DataFile(str(first), first.open, encoding, reading=reading), selection.column, _quiet)
        return isinstance(next((each for each in documents if each is not None), None), np.ndarray | Labelled)
    return False


def load_corpus(
    settings: Settings,
    spec: ModelSpec,
    say: Note,
    check_all: bool = False,
    earlier: Mapping[str, Any] | None = None,
    suit: Suit | None = None,
) -> Corpus:
    """Every rank calls this, and one of them tokenises. All files are open when it returns.

    `check_all` reads even a large file of tokens to its end. `earlier` is the manifest of the checkpoint being resumed.
    `suit` is called if there are conversations to train on.
    """
    rules = _rules_of(earlier)
    loader = Loader(
        settings, spec, lambda line: say(printable(line)), check_all, reads_conversations=rules > _TEXT_ONLY_RULES
    )
    corpus = _load_as_begun(loader) if legacy.applies(settings, earlier) else replace(_load(loader, suit), rules=rules)
    if corpus.conversations and loader.chats.has_template:
        corpus = replace(corpus, stop_ids=loader.chats.template.stop_ids)
    elif not corpus.conversations and (settings.chat_template or settings.train_on != "answers"):
        say("note: The data has no conversations, so every token is trained on, and no chat template is applied.")
    separates_text = corpus.has_text and (settings.document_attention or corpus.train.is_packed)
    needs_end = replace(settings, document_attention=separates_text)
    return replace(corpus, summary=printable(corpus.summary), end_of_text=find_end_of_text(needs_end, spec))


def _load(loader: Loader, suit: Suit | None = None) -> Corpus:
    settings, say = loader.settings, loader.say
    sources, common = select(settings, say)
    # Validation files first: if there are too many files to hold open, it is they that are read after a long pause.
    held_out = [loader.load(sides.validation) if sides.validation else None for sides in sources]
    for_all = loader.load(common) if common else None
    streams = [loader.load(sides.train) for sides in sources]
    warn_of_copies(streams, [stream for stream in (*held_out, for_all) if stream], say)
    if suit and any(stream.answers is not None for stream in streams):
        settings = suit(settings, longest_conversation([*streams, *held_out, for_all]))
    parts = [divide(stream, held, settings, say) for stream, held in zip(streams, held_out, strict=True)]
    for sides, part in zip(sources, parts, strict=True):
        if part.validation is not None and not sides.validation:
            note_mixed_kinds([each.location for each in sides.train], sides.train[-1].split or "train", say)
    if not settings.mix:
        return Corpus(parts[0].train, parts[0].validation, parts[0].fingerprint, parts[0].summary)
    return _mixed(settings.mix, parts, all_rows(for_all, settings, say) if for_all else None)


def longest_conversation(streams: Sequence[Stream | None]) -> int:
    """Its inputs, which are all its tokens but the last. 0 if there is none."""
    bounds = (each.bounds for each in streams if each and each.answers is not None and each.bounds is not None)
    return max((int(np.diff(each).max()) - 1 for each in bounds), default=0)


def _mixed(mix: Sequence[MixSource], parts: Sequence[Divided], validation: Rows | None) -> Corpus:
    mixture = Mixture([part.train for part in parts], [source.weight for source in mix])
    by_name = dict(zip((_name_of(source, mix) for source in mix), parts, strict=True))
    total = sum(source.weight for source in mix)
    identity = " ".join(f"{part.fingerprint} {share}" for part, share in zip(parts, mixture.row_shares, strict=True))
    return Corpus(
        mixture,
        validation,
        parts[0].fingerprint if len(parts) == 1 else hashlib.sha256(identity.encode()).hexdigest(),
        "\n  ".join(["a mixture of", *(part.summary for part in parts)]),
        {name: part.validation for name, part in by_name.items() if part.validation is not None},
        {name: source.weight / total for name, source in zip(by_name, mix, strict=True)},
    )


def _name_of(source: MixSource, mix: Sequence[MixSource]) -> str:
    """As it was given, and with its own options where that does not tell it from another."""
    if sum(each.source == source.source for each in mix) == 1:
        return source.source
    return ":".join(filter(None, [source.source, source.data_config, source.split, source.text_column]))


def _load_as_begun(loader: Loader) -> Corpus:
    sides = legacy.select(loader.settings)
    held_out = legacy.load(sides.validation[0], loader) if sides.validation else None
    stream = legacy.load(sides.train[0], loader)
    part = divide(stream, held_out, loader.settings, loader.say)
    if difference := _difference(part, stream, loader):
        loader.say(f"note: This run keeps reading its data as release 0.1 did, which began it. {difference}")
    return Corpus(part.train, part.validation, part.fingerprint, part.summary, rules=legacy.RULES)


def _difference(part: Divided, stream: Stream, loader: Loader) -> str | None:
    if stream.documents and len(stream.tokens) > _CHEAP_TO_TOKENISE:
        return "A new run may read it differently: `devkit prepare` shows how."
    try:
        now = _load(replace(loader, say=_quiet, reads_conversations=True))
    except Refusal as refusal:
        return f"A new run would refuse it: {refusal}"
    if now.fingerprint == part.fingerprint and len(now.validation or ()) == len(part.validation or ()):
        return None
    return f"A new run would read it differently ({now.summary})."


def find_end_of_text(settings: Settings, spec: ModelSpec) -> int | None:
    """The id that ends a document: the tokenizer's, or for raw tokens without one, the model's."""
    if spec.tokenizer is not None:
        with suppress(Refusal):  # Raw tokens need none.
            return end_of_text(spec.tokenizer)
    named = getattr(spec.config.get_text_config(decoder=True), "eos_token_id", None) if spec.config else None
    found = next(iter(named), None) if isinstance(named, list | tuple) else named
    if found is None and settings.document_attention:
        raise Refusal(
            "--document-attention must know which token ends a document, and this model names none. Give the "
            "--tokenizer that made the tokens, or --model-set eos_token_id=N."
        )
    return found


def _quiet(line: str) -> None:
    pass
