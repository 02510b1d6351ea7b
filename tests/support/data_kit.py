"""Reads data as a run does, and gives back what it would train on."""

import functools

import numpy as np

from devkit.config.settings import Settings
from devkit.core.messages import collected
from devkit.data.corpus import load_corpus
from devkit.models.config.spec import ModelSpec
from devkit.models.config.tokenizer import bytes_tokenizer

END = 256
_bytes_tokenizer = functools.cache(bytes_tokenizer)


def corpus(data, tokenizer=None, vocab_size=257, said=None, stored=None, pairs=False, trunk=None, **settings):
    names = tuple(map(str, data)) if isinstance(data, list | tuple) else data and str(data)
    settings = Settings(**{"data": names, "seq_len": 1, "val_fraction": 0, **settings})
    spec = ModelSpec(None, tokenizer or _bytes_tokenizer(), None, False, vocab_size, None)
    with collected() as lines:
        found = load_corpus(settings, spec, stored=stored, pairs=pairs, trunk=trunk)
    if said is not None:
        said += lines
    return found


def stream(rows):
    if len(rows) > 2000:  # Each row is a read of its own.
        return rows.tokens[rows.start : rows.start + len(rows) * rows.seq_len + 1].tolist()
    inputs, targets = rows.read(np.arange(len(rows)))
    return [int(inputs[0, 0]), *targets.flatten().tolist()]


def tokens(data, **options):
    return stream(corpus(data, **options).train)


def sides(data, **options):
    """The training tokens and the validation tokens, where nothing says which are which."""
    found = corpus(data, **{"val_fraction": None, **options})
    return stream(found.train), stream(found.validation)


def packed(documents):
    """The documents' bytes, with an end-of-text token between them."""
    return [token for document in documents for token in (*document.encode(), END)][:-1]
