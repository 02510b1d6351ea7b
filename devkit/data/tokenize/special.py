"""Special tokens: those that a tokenizer puts before a text, and those that a text spells out."""

import itertools
import re
from collections.abc import Iterator
from operator import itemgetter

from transformers import PreTrainedTokenizerBase

from devkit.data.formats.columns import Document


def start_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before every text, such as Llama's BOS. Having a bos_token does not mean that it does."""

    def ids(add_special_tokens: bool) -> list[int]:
        if not hasattr(tokenizer, "backend_tokenizer"):
            return tokenizer.encode("a", add_special_tokens=add_special_tokens)
        # Calling the tokenizer itself would reset its padding and truncation, which are part of the cache's key.
        encoding = tokenizer.backend_tokenizer.encode("a", add_special_tokens=add_special_tokens)
        return list(itertools.compress(encoding.ids, encoding.attention_mask))

    whole, plain = ids(True), ids(False)
    return next((whole[:at] for at in range(len(whole)) if whole[at : at + len(plain)] == plain), [])


class Spellings:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        added = tokenizer.added_tokens_decoder.items()
        self._of = {number: token.content for number, token in added if token.special and token.content.strip()}
        # A tokenizer may have a thousand of them. Grouped by how they begin, they are found as fast as one is.
        groups = itertools.groupby(sorted(self._of.values()), key=lambda spelling: spelling[:2])
        self._groups = [list(group) for _, group in groups]
        self._patterns = [re.compile("|".join(map(re.escape, group))) for group in self._groups]

    def find(self, text: str) -> str | None:
        for group, pattern in zip(self._groups, self._patterns, strict=True):
            is_possible = len(group) > 1 or group[0] in text  # A plain search is several times faster.
            if is_possible and (found := pattern.search(text)):
                return found[0]
        return None

    def begins(self, text: str, token: int) -> bool:
        return token in self._of and text.lstrip().startswith(self._of[token])


def split_at(separator: str, document: Document) -> Iterator[Document]:
    """The documents between the spellings of a token. The white space between two, or after the last, is none."""
    if isinstance(document, str):
        return iter([text for text in document.split(separator) if text.strip()] or [""])
    return _split_chunks(separator, document) if isinstance(document, Iterator) else iter([document])


def _split_chunks(separator: str, chunks: Iterator[str]) -> Iterator[Document]:
    is_empty = True
    for _, group in itertools.groupby(_numbered(separator, chunks), key=itemgetter(0)):
        texts = unless_blank(map(itemgetter(1), group))
        if (first := next(texts, None)) is not None:
            is_empty = False
            yield itertools.chain([first], texts)
    if is_empty:
        yield None


def unless_blank(chunks: Iterator[str]) -> Iterator[str]:
    """The chunks, or none if they are all white space."""
    held: list[str] = []
    for chunk in chunks:
        if chunk and not chunk.isspace():
            yield from itertools.chain(held, [chunk], chunks)
            return
        held.append(held[-1] if held and held[-1] == chunk else chunk)  # equal chunks take no more memory


def _numbered(separator: str, chunks: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Pieces of text, each with the number of separators before it."""
    number, rest = 0, ""
    for chunk in chunks:
        *finished, rest = (rest + chunk).split(separator)
        for text in finished:
            yield number, text
            number += 1
        settled = max(0, len(rest) - len(separator))  # What follows may be the start of a separator.
        yield number, rest[:settled]
        rest = rest[settled:]
    yield number, rest
