"""Examples of the data as the model gets them, with the tokens that are trained on marked."""

import itertools
from collections.abc import Iterator

import numpy as np
from transformers import PreTrainedTokenizerBase

from devkit.core.messages import printable
from devkit.data.corpus import Corpus
from devkit.data.formats.conversation import IGNORE
from devkit.data.sampling.conversation_rows import Conversations
from devkit.data.sampling.mix import DataMix
from devkit.data.sampling.pair_rows import Pairs
from devkit.data.sampling.rows import Rows
from devkit.data.sources.notes import count

OPEN, CLOSE = "[[", "]]"


def show_examples(
    corpus: Corpus, tokenizer: PreTrainedTokenizerBase | None, number: int, colour: bool
) -> Iterator[str]:
    """The lines that show the first conversations, or rows of text, of each source."""
    marks = (f"\x1b[32m{OPEN}", f"{CLOSE}\x1b[0m") if colour else (OPEN, CLOSE)
    yield f"The loss falls on the tokens between {OPEN} and {CLOSE}."
    train = corpus.train
    sources = zip(corpus.weights, train.sources, strict=True) if isinstance(train, DataMix) else [("", train)]
    for name, rows in sources:
        for title, ids, is_trained in itertools.islice(_examples(rows.sample), number * (1 + isinstance(rows, Pairs))):
            counts = f"{count(len(ids), 'token')}, {int(is_trained.sum()):,} trained"
            yield printable(f"\n--- {name}{', ' if name else ''}{title}: {counts} ---")
            yield _marked(ids.tolist(), is_trained, tokenizer, marks)


def _examples(rows: Rows) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    if not isinstance(rows, Conversations):
        for index in range(len(rows)):
            (inputs,), (targets,) = rows.read(np.array([index]))
            ids = np.append(inputs[0], targets[targets != IGNORE])
            yield f"row {index + 1}", ids, np.arange(len(ids)) > 0
        return
    for index, (start, stop) in enumerate(itertools.pairwise(map(int, rows.bounds)), 1):
        end = min(stop, start + rows.seq_len + 1)
        is_trained = rows.answers.mask(start, end)
        is_trained[0] = False
        cut = f", cut from {stop - start:,} tokens" if end < stop else ""
        side = f"pair {(index + 1) // 2}, {'chosen' if index % 2 else 'rejected'}"
        yield (
            side + cut if isinstance(rows, Pairs) else f"conversation {index}{cut}",
            rows.tokens[start:end],
            is_trained,
        )


def _marked(
    ids: list[int], is_trained: np.ndarray, tokenizer: PreTrainedTokenizerBase | None, marks: tuple[str, str]
) -> str:
    def decode(first: int, stop: int) -> str:
        if tokenizer is None:
            return "".join(f" {each}" for each in ids[first:stop])
        return tokenizer.decode(ids[first:stop], clean_up_tokenization_spaces=False)

    pieces, edges = [], [0, *(np.flatnonzero(np.diff(is_trained)) + 1).tolist(), len(ids)]
    for start, stop in itertools.pairwise(edges):
        # After the token before it, because a text's first token may lose its leading space.
        context = max(0, start - 1)
        whole, before = decode(context, stop), decode(context, start)
        text = printable(whole[len(before) :] if whole.startswith(before) else decode(start, stop))
        pieces.append(marks[0] + text + marks[1] if is_trained[start] else text)
    return "".join(pieces)
