"""Turns conversations into tokens, with the spans of them that are trained on."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.columns import Document
from devkit.data.formats.conversation import Conversation, Labelled, text_and_conversations
from devkit.data.tokenize.chat_template import DATE, ChatTemplate
from devkit.data.tokenize.chat_tokens import ChatTokenizer, Span
from devkit.data.tokenize.encode import Encoder, TokenChunk, batched, encode_ahead

_BATCH = 1 << 19  # characters or ids


class _Rendered(NamedTuple):
    text: str
    answers: list[Span]


class ChatEncoder:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self.has_template = bool(getattr(self._tokenizer, "chat_template", None))

    @cached_property
    def identity(self) -> str:
        """What conversations' tokens depend on, besides the tokenizer's own rules."""
        known = [getattr(self._tokenizer, name, None) for name in ("chat_template", "special_tokens_map")]
        return hashlib.sha256(json.dumps(known, sort_keys=True, default=str).encode()).hexdigest()

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self._encoder.special_tokens)

    @cached_property
    def _tokens(self) -> ChatTokenizer:
        if self.has_template:
            return self.template.tokens
        return ChatTokenizer(self._tokenizer, "", self._encoder.special_tokens)

    def encode(self, documents: Iterable[Document], name: str) -> Iterator[TokenChunk]:
        """The conversations' tokens. Batches are tokenised, on all cores, while the next is rendered."""
        rows = (self._render(each, name) for each in documents)
        return encode_ahead(self._encode_batch, batched(rows, _size_of, _BATCH))

    def _render(self, chat: Document, name: str) -> _Rendered | Labelled | None:
        if chat is None or isinstance(chat, Labelled):
            return chat
        if not isinstance(chat, Conversation):
            raise text_and_conversations(name)
        if self._tokenizer is None:
            raise Refusal(f"{chat.place} is a conversation, among rows of token ids. Give a --tokenizer to render it.")
        if self.has_template or not chat.is_plain_pair:
            if self.template.writes_date:
                say(f"The chat template writes today's date. In training that is always {DATE:%-d %B %Y}.")
            return _Rendered(*self.template.render(chat))
        say("With no chat template, each completion directly follows its prompt, and ends with the end-of-text token.")
        prompt, completion = (message["content"] for message in self._tokens.protect(chat).messages)
        *start, end = self._tokenizer.convert_ids_to_tokens([*self._encoder.start, int(self._encoder.ending[0])])
        if not prompt.startswith("".join(start)):
            prompt = "".join(start) + prompt
        return _Rendered(text := prompt + completion + end, [(len(prompt), len(text))])

    def _encode_batch(self, rows: list[_Rendered | Labelled | None]) -> TokenChunk:
        texts = [row.text for row in rows if isinstance(row, _Rendered)]
        encodings = iter(self._tokens.encode(texts) if texts else ())
        parts: list[np.ndarray] = []
        answers: list[int] = []
        ends, length = [], 0
        for row in rows:
            if row is None:
                continue
            if isinstance(row, Labelled):
                ids, edges = row.ids, np.flatnonzero(np.diff(row.is_trained, prepend=False, append=False)).tolist()
            else:
                encoding = next(encodings)
                ids = np.array(encoding.ids, "<u4")
                edges = [edge for span in row.answers for edge in self._tokens.token_span(encoding, span)]
            parts.append(ids)
            answers += [length + edge for edge in edges]
            length += len(ids)
            ends.append(length)
        tokens = np.concatenate([np.empty(0, "<u4"), *parts], dtype="<u4", casting="unsafe")
        # Two answers in a row may share a token.
        edges_in_order = np.maximum.accumulate(np.array(answers, "<i8"))
        return TokenChunk(tokens, np.array(ends, "<i8"), len(rows) - len(ends), None, bool(texts), edges_in_order)


def _size_of(row: _Rendered | Labelled | None) -> int:
    return 0 if row is None else len(row.ids if isinstance(row, Labelled) else row.text)
