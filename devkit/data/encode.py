"""Turning documents of any size into tokens, on all cores and in bounded memory."""

import hashlib
import itertools
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from devkit.core.errors import Refusal
from devkit.data.sources import Document
from devkit.models.tokenizer import is_bytes_tokenizer

_PIECE = 16_384  # characters. A longer document is cut, so that all cores can work on it.
_CONTEXT = 128  # characters on each side of a cut that are looked at
_BATCH_PER_CORE = 1 << 17  # characters
# Where to cut, best first: where a word meets a space, where a word ends, anywhere.
_CUTS = [re.compile(pattern) for pattern in (r"(?<=\w)\s", r"(?<=\w)\W", r"(?s).")]

Encode = Callable[[list[str]], list[np.ndarray]]


class Batch(NamedTuple):
    tokens: np.ndarray  # each document is followed by the end-of-text token
    ends: np.ndarray  # the offsets in `tokens` at which documents end
    skipped: int  # empty or null documents


class _Piece(NamedTuple):
    text: str
    context_tokens: int  # the first tokens, which repeat the end of the piece before
    is_last: bool


def token_dtype(tokenizer: Any) -> np.dtype:
    return np.dtype("<u2" if max(tokenizer.get_vocab().values()) < 1 << 16 else "<u4")


def tokenizer_identity(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = (
        backend.to_str() if backend else json.dumps([type(tokenizer).__name__, sorted(tokenizer.get_vocab().items())])
    )
    return hashlib.sha256(f"{end_of_text(tokenizer)} {rules}".encode()).hexdigest()


def end_of_text(tokenizer: Any) -> int:
    for token in (tokenizer.eos_token_id, tokenizer.sep_token_id):
        if token is not None:
            return token
    raise Refusal(
        "The tokenizer has no end-of-text token to put between documents. "
        "Set eos_token in its tokenizer_config.json, or choose another --tokenizer."
    )


def encode_documents(documents: Iterable[Document], tokenizer: Any) -> Iterator[Batch]:
    """The tokenizer spreads a batch over the cores. With two batches under way, it never waits for Python."""
    dtype = token_dtype(tokenizer)
    encode, ending = _encoder(tokenizer, dtype), np.array([end_of_text(tokenizer)], dtype)
    pieces = itertools.chain.from_iterable(_pieces(document, encode) for document in documents)
    with ThreadPoolExecutor(2, "tokenise") as pool:
        pending: deque[Future[Batch]] = deque()
        for batch in _batched(pieces):
            pending.append(pool.submit(_encode_batch, batch, encode, ending))
            if len(pending) > 2:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _encoder(tokenizer: Any, dtype: np.dtype) -> Encode:
    """Adds no special token, and reads the spelling of one as ordinary text."""
    if is_bytes_tokenizer(tokenizer):
        return lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts]
    if not hasattr(tokenizer, "backend_tokenizer"):
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return lambda texts: [np.array(ids, dtype) for ids in tokenizer(texts, **options)["input_ids"]]
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    if rules["model"]["type"] == "Unigram":  # its special tokens are also pieces, which text could match
        special = {token["content"] for token in rules["added_tokens"] if token["special"]}
        for entry in rules["model"]["vocab"]:
            entry[0] = "\uffff" + entry[0] if entry[0] in special else entry[0]
    backend = Tokenizer.from_str(json.dumps(rules))
    backend.encode_special_tokens = True
    return lambda texts: [np.array(e.ids, dtype) for e in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _pieces(document: Document, encode: Encode) -> Iterator[_Piece]:
    """Cuts depend on the text alone, not on the chunks that it came in, so every format gives the same tokens."""
    if isinstance(document, str):
        document = iter([document.replace("\r\n", "\n").replace("\r", "\n") if "\r" in document else document])
    text, start, context_tokens, is_blank = "", 0, 0, True
    for chunk in document or ():
        text, start = text[start:] + chunk, 0
        is_blank = is_blank and not chunk.strip()
        while not is_blank and len(text) - start > _PIECE + _CONTEXT:
            cut, next_context_tokens = _find_cut(text, start + _PIECE, encode)
            yield _Piece(text[start:cut], context_tokens, False)
            # The next piece starts with some context, so a tokenizer that marks a text's start does not mark the cut.
            start, context_tokens = cut - _CONTEXT, next_context_tokens
    yield _Piece("" if is_blank else text[start:], context_tokens, True)


def _find_cut(text: str, latest: int, encode: Encode) -> tuple[int, int]:
    """A position that no token spans, and the number of tokens in the context before it."""
    for pattern in _CUTS:
        for match in itertools.islice(pattern.finditer(text, latest - _PIECE // 4, latest), 32):
            cut = match.start()
            (before,) = encode([text[cut - _CONTEXT : cut]])
            (around,) = encode([text[cut - _CONTEXT : cut + _CONTEXT]])
            if np.array_equal(before, around[: len(before)]):
                return cut, len(before)
    raise Refusal(f"The tokenizer cannot break up the text {text[latest - 40 : latest]!r}. Choose another --tokenizer.")


def _batched(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 32  # empty rows take memory too
        if size >= _BATCH_PER_CORE * cores:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode_batch(pieces: list[_Piece], encode: Encode, ending: np.ndarray) -> Batch:
    parts, ends, length, skipped = [ending[:0]], [], 0, 0
    for piece, tokens in zip(pieces, encode([piece.text for piece in pieces]), strict=True):
        if piece.is_last and not len(tokens) and not piece.context_tokens:
            skipped += 1
            continue
        parts.append(tokens[piece.context_tokens :])
        length += len(parts[-1])
        if piece.is_last:
            parts.append(ending)
            length += 1
            ends.append(length)
    return Batch(np.concatenate(parts, dtype=ending.dtype), np.array(ends, "<i8"), skipped)
