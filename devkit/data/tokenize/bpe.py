"""Training a byte-level BPE tokenizer on the text that a run would train on."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from devkit.config.mix import shares_of
from devkit.config.settings import DataOptions
from devkit.core.errors import Refusal
from devkit.core.messages import collected, say
from devkit.data.formats.columns import Document
from devkit.data.formats.conversation import Conversation, Labelled
from devkit.data.sources.files import SourceShard
from devkit.data.sources.hf_dataset import DatasetSource
from devkit.data.sources.splits import Selection, select
from devkit.models.config.tokenizer import END_OF_TEXT, byte_level_tokenizer

_LONGEST_TOKEN = 64  # bytes
# Words with the space or mark before them, up to three digits, runs of marks, and white space. No word is longer than
# 128 characters, because the trainer's time grows as the square of that.
_WORDS = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]{1,128}|\p{N}{1,3}| ?[^\s\p{L}\p{N}]{1,128}[\r\n]{0,8}"
    r"|\s{0,127}[\r\n]|\s{1,128}(?!\S)|\s"
)


def train_tokenizer(
    options: DataOptions, out: str, vocab_size: int, special: Sequence[str], characters: float
) -> PreTrainedTokenizerFast:
    """A tokenizer that is trained on at most so many `characters`: of each source its share, evenly from its files."""
    spellings = list(dict.fromkeys([END_OF_TEXT, *special]))
    if vocab_size < 256 + len(spellings):
        least = 256 + len(spellings)
        raise Refusal(f"--vocab-size {vocab_size} has no room for the bytes and special tokens. Give {least} or more.")
    sources, _ = select(options, out)
    shares = shares_of(options.mix) or [1.0]
    sample = _Sample(options.encoding, spellings)
    texts = (
        text
        for splits, share in zip(sources, shares, strict=True)
        for text in sample.of(splits.train, characters * share)
    )
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=spellings,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=_LONGEST_TOKEN,
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    for note in list(sample.notes)[:10]:
        say(note)
    if not sample.characters:
        raise Refusal("The data holds no text. Check --data, --split and --text-column.")
    say(f"Learned {backend.get_vocab_size():,} tokens from {sample.characters:,} characters.")
    if backend.get_vocab_size() < vocab_size:
        say(f"warning: That is fewer than --vocab-size {vocab_size}, because the text has no more pairs to merge.")
    return byte_level_tokenizer(backend)


class _Sample:
    def __init__(self, encoding: str | None, spellings: Sequence[str]) -> None:
        self._encoding, self._spellings = encoding, spellings
        self.characters, self.notes = 0, dict[str, None]()

    def of(self, selections: Sequence[Selection], budget: float) -> Iterator[str]:
        """The texts of one source. What a short file leaves of its part goes to those after it."""
        shards: list[SourceShard] = []
        for selection in selections:
            if selection.location.kind == "tokens":
                raise _no_text(selection.location.name)
            source = selection.source(self._encoding, "text first")
            shards += [source.whole()] if isinstance(source, DatasetSource) else source.shards()
        end = self.characters + budget
        for index, shard in enumerate(shards):
            limit = self.characters + (end - self.characters) / (len(shards) - index)
            for text in self._texts(shard.documents(), shard.name):
                if self.characters >= limit:
                    break
                self.characters += len(text)
                yield text

    def _texts(self, documents: Iterator[Document], name: str) -> Iterator[str]:
        while True:
            with collected() as notes:  # for each document, because the trainer asks from threads of its own
                batch = list(itertools.islice(documents, 1))
            self.notes |= dict.fromkeys(notes)
            if not batch:
                return
            if isinstance(document := batch[0], np.ndarray | Labelled):
                raise _no_text(name)
            if isinstance(document, Conversation):
                document = (message["content"] for message in document.messages)
            for text in [document] if isinstance(document, str) else document or ():
                texts = [text]
                for spelling in self._spellings:  # It has a token already, so its letters are no evidence.
                    texts = list(itertools.chain.from_iterable(each.split(spelling) for each in texts))
                yield from texts


def _no_text(name: str) -> Refusal:
    return Refusal(f"{name} holds token ids, and a tokenizer is trained on text. Give --data the text.")
