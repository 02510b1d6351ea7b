"""Turning documents of any size into tokens, on all cores and in bounded memory."""

import hashlib
import itertools
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import Unigram
from transformers import PreTrainedTokenizerBase

from devkit.core.errors import Refusal
from devkit.data.formats.columns import Document
from devkit.data.tokenize.chat_template import ChatTemplate
from devkit.data.tokenize.special import Spellings, split_at, start_tokens, unless_blank
from devkit.launchers.cores import allowed_cpus
from devkit.models.config.tokenizer import bare_backend, is_bytes_tokenizer

_PIECE = 16_384  # characters. A longer document is cut, so that all cores can work on it.
_CONTEXT = 128  # characters on each side of a cut that are looked at
_BATCH_PER_CORE = 1 << 17  # characters
_BATCH_OF_IDS = 1 << 20
# Where to cut, best first: where a word meets a space, where a word ends, anywhere.
_CUTS = [re.compile(pattern) for pattern in (r"(?<=\w)\s", r"(?<=\w)\W", r"(?s).")]

T = TypeVar("T")
Encode = Callable[[list[str]], list[np.ndarray]]


class TokenChunk(NamedTuple):
    tokens: np.ndarray  # each document of text is followed by the end-of-text token
    ends: np.ndarray  # the offsets in `tokens` at which documents end
    skipped: int  # empty or null documents
    spelled: str | None = None  # a special token whose spelling was read as ordinary text
    is_text: bool = True  # and not ids that came as they are
    answers: np.ndarray | None = None  # of conversations: the offsets in `tokens` at which each answer starts and ends
    repeats: np.ndarray | None = None  # likewise, of what a document repeats from the one before, of its conversation
    hashes: np.ndarray | None = None  # of conversations: for each document, what tells its conversation from others
    openings: np.ndarray | None = None  # of conversations: rows of a document's number and the hash of an opening
    has_rendered_chats: bool = False
    is_revised: bool = False  # whether release 0.2 may have made other tokens or answers of these documents


class _Piece(NamedTuple):
    text: str
    context_tokens: int  # the first tokens, which repeat the end of the piece before
    is_first: bool
    is_last: bool
    is_chat: bool = False  # of a conversation that is already rendered


class Encoder:
    """A tokenizer and the way it is used. Data that is all token ids needs none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, special_tokens: bool = False) -> None:
        self.tokenizer, self.special_tokens = tokenizer, special_tokens

    @cached_property
    def identity(self) -> object:
        if self.tokenizer is None:
            return None
        return [tokenizer_identity(self.tokenizer), self.special_tokens, self.start]

    @cached_property
    def start(self) -> list[int]:
        return start_tokens(self.tokenizer)

    @cached_property
    def ending(self) -> np.ndarray:
        return np.array([end_of_text(self.tokenizer)], _token_dtype(self.tokenizer))

    @cached_property
    def spelled_ending(self) -> str:
        return self.tokenizer.convert_ids_to_tokens(int(self.ending[0]))

    @cached_property
    def for_chats(self) -> "Encoder":
        return self if self.special_tokens else Encoder(self.tokenizer, special_tokens=True)

    @cached_property
    def spellings(self) -> Spellings:
        return Spellings(self.tokenizer)

    @cached_property
    def encode(self) -> Encode:
        """A function from texts to their tokens, which adds no special token."""
        tokenizer, dtype = self.tokenizer, self.ending.dtype
        if is_bytes_tokenizer(tokenizer):
            return _encode_bytes
        if not hasattr(tokenizer, "backend_tokenizer"):
            options = {"add_special_tokens": False, "split_special_tokens": not self.special_tokens, "verbose": False}
            return lambda texts: [np.array(ids, dtype) for ids in tokenizer(texts, **options)["input_ids"]]
        backend = bare_backend(tokenizer)
        if isinstance(backend.model, Unigram) and not self.special_tokens:
            rules = json.loads(backend.to_str())  # Its special tokens are also pieces, which text could match.
            special = {token["content"] for token in rules["added_tokens"] if token["special"]}
            for entry in rules["model"]["vocab"]:
                if entry[0] in special:
                    entry[0] = "\uffff" + entry[0]
            backend = Tokenizer.from_str(json.dumps(rules))
        backend.encode_special_tokens = not self.special_tokens
        return lambda texts: [
            np.array(e.ids, dtype) for e in backend.encode_batch_fast(texts, add_special_tokens=False)
        ]


def _encode_bytes(texts: list[str]) -> list[np.ndarray]:
    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def _token_dtype(tokenizer: PreTrainedTokenizerBase) -> np.dtype:
    return np.dtype("<u2" if max(tokenizer.get_vocab().values()) < 1 << 16 else "<u4")


def tokenizer_identity(tokenizer: PreTrainedTokenizerBase) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = (
        backend.to_str() if backend else json.dumps([type(tokenizer).__name__, sorted(tokenizer.get_vocab().items())])
    )
    return hashlib.sha256(f"{end_of_text(tokenizer)} {rules}".encode()).hexdigest()


def end_of_text(tokenizer: PreTrainedTokenizerBase) -> int:
    for token in (tokenizer.eos_token_id, tokenizer.sep_token_id):
        if token is not None:
            return token
    raise Refusal(
        "The tokenizer has no end-of-text token to put between documents. "
        "Set eos_token in its tokenizer_config.json, or choose another --tokenizer."
    )


def batched(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """The items in lists whose sizes add up to about `limit`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item) + 32  # empty rows take memory too
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def encode_ahead(encode: Callable[[T], TokenChunk], batches: Iterable[T]) -> Iterator[TokenChunk]:
    """Each batch's tokens. The tokenizer spreads a batch over the cores, and with two under way it never waits."""
    with ThreadPoolExecutor(2, "tokenise") as pool:
        pending: deque[Future[TokenChunk]] = deque()
        for batch in batches:
            pending.append(pool.submit(encode, batch))
            if len(pending) > 2:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def gather_ids(documents: Iterable[Document]) -> Iterator[TokenChunk]:
    """Rows of token ids, with nothing added: they may be whole documents, or windows that were cut from a stream."""
    for batch in batched(documents, lambda row: len(row) if isinstance(row, np.ndarray) else 0, _BATCH_OF_IDS):
        if not all(row is None or isinstance(row, np.ndarray) for row in batch):
            raise _mixed_kinds()
        rows = [row for row in batch if isinstance(row, np.ndarray) and len(row)]
        tokens = np.concatenate([np.empty(0, "<u4"), *rows], dtype="<u4", casting="unsafe")
        yield TokenChunk(tokens, np.cumsum(list(map(len, rows)), dtype="<i8"), len(batch) - len(rows), is_text=False)


def _mixed_kinds() -> Refusal:
    return Refusal(
        "The rows are not all text, all token ids or all conversations. Give each kind on its own, through --mix."
    )


def encode_documents(
    documents: Iterable[Document], encoder: Encoder, template: ChatTemplate | None
) -> Iterator[TokenChunk]:
    """The tokens of texts. One that `template` has rendered is read with its special tokens, and stays whole."""
    if encoder.tokenizer is None:
        raise _mixed_kinds()
    encode = encoder.encode

    def pieces_of(document: Document) -> Iterable[_Piece]:
        head = document if isinstance(document, str) else ""
        if template and isinstance(document, Iterator):
            document = itertools.chain([head := next(document, "")], document)
        if template and template.wrote(head):
            chats = _with_one_bos(document, template.bos, encoder.spelled_ending)
            return (piece._replace(is_chat=True) for chat in chats for piece in _pieces(chat, encoder.for_chats.encode))
        if encoder.special_tokens:
            return (piece for text in split_at(encoder.spelled_ending, document) for piece in _pieces(text, encode))
        return _pieces(document, encode)

    pieces = itertools.chain.from_iterable(map(pieces_of, documents))
    batches = batched(pieces, lambda piece: len(piece.text), _BATCH_PER_CORE * len(allowed_cpus()))
    return encode_ahead(partial(_encode_batch, encoder=encoder), batches)


def _with_one_bos(chats: Document, bos: str, eos: str) -> Iterable[Document]:
    """A row is one conversation. In a text file, each BOS begins another."""
    if isinstance(chats, str):
        return [chats if chats.lstrip().startswith(bos) else bos + chats]
    if bos in ("", eos):
        return [chats]
    return (itertools.chain([bos], chat) for chat in split_at(bos, chats) if isinstance(chat, Iterator))


def _pieces(document: Document, encode: Encode) -> Iterable[_Piece]:
    """The document in pieces. The cuts depend on the text alone, so that every format gives the same tokens."""
    if document is None or isinstance(document, str):
        text = "" if not document or document.isspace() else document
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        return [_Piece(text, 0, True, True)] if len(text) <= _PIECE + _CONTEXT else _cut([text], encode)
    if not isinstance(document, Iterator):
        raise _mixed_kinds()
    return _cut(unless_blank(document), encode)


def _cut(chunks: Iterable[str], encode: Encode) -> Iterator[_Piece]:
    text, start, context_tokens, is_first = "", 0, 0, True
    for chunk in chunks:
        text, start = text[start:] + chunk, 0
        while len(text) - start > _PIECE + _CONTEXT:
            cut, next_context_tokens = _find_cut(text, start + _PIECE, encode)
            yield _Piece(text[start:cut], context_tokens, is_first, False)
            # The next piece starts with some context, so a tokenizer that marks a text's start does not mark the cut.
            start, context_tokens, is_first = cut - _CONTEXT, next_context_tokens, False
    yield _Piece(text[start:], context_tokens, is_first, True)


def _find_cut(text: str, latest: int, encode: Encode) -> tuple[int, int]:
    """A position that no token spans, and the number of tokens in the context before it."""
    if encode is _encode_bytes:
        return latest, len(text[latest - _CONTEXT : latest].encode())
    has_no_word = text[latest - _PIECE // 4 - 1 : latest].isspace()
    for pattern in _CUTS[-1:] if has_no_word else _CUTS:
        for match in itertools.islice(pattern.finditer(text, latest - _PIECE // 4, latest), 32):
            cut = match.start()
            (before,) = encode([text[cut - _CONTEXT : cut]])
            (around,) = encode([text[cut - _CONTEXT : cut + _CONTEXT]])
            if around.tobytes().startswith(before.tobytes()):
                return cut, len(before)
    raise Refusal(f"The tokenizer cannot break up the text {text[latest - 40 : latest]!r}. Choose another --tokenizer.")


def _encode_batch(pieces: list[_Piece], encoder: Encoder) -> TokenChunk:
    texts, ending = [piece.text for piece in pieces if not piece.is_chat], encoder.ending
    chats = [piece.text for piece in pieces if piece.is_chat]
    encoded = iter(encoder.encode(texts) if texts else ()), iter(encoder.for_chats.encode(chats) if chats else ())
    start = np.array(encoder.start, ending.dtype)
    parts, ends, length, skipped = [ending[:0]], [], 0, 0
    for piece in pieces:
        tokens, reads_tokens = next(encoded[piece.is_chat]), piece.is_chat or encoder.special_tokens
        if not piece.is_first:
            tokens = tokens[piece.context_tokens :]
        elif piece.is_last and not len(tokens):
            skipped += 1
            continue
        elif encoder.start and not (reads_tokens and encoder.spellings.begins(piece.text, encoder.start[0])):
            parts.append(start)
            length += len(start)
        parts.append(tokens)
        length += len(tokens)
        if piece.is_last and not (piece.is_chat and piece.text.rstrip().endswith(encoder.spelled_ending)):
            parts.append(ending)
            length += 1
        if piece.is_last:
            ends.append(length)
    spelled = None if encoder.special_tokens else encoder.spellings.find("\n".join(texts))
    chunk = TokenChunk(np.concatenate(parts, dtype=ending.dtype), np.array(ends, "<i8"), skipped, spelled)
    return chunk._replace(has_rendered_chats=bool(chats), is_revised=bool(chats))
