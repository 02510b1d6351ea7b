"""Turns conversations into tokens, with the spans of them that are trained on."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash
from tokenizers import Encoding

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.columns import Document
from devkit.data.formats.conversation import Conversation, Labelled, bad_row, edges_of, left_out, text_and_conversations
from devkit.data.formats.pairs import Pair
from devkit.data.tokenize.chat_documents import ChatDocument, ChatRenderer
from devkit.data.tokenize.chat_template import ChatTemplate
from devkit.data.tokenize.chat_tokens import ChatTokenizer, Span
from devkit.data.tokenize.encode import Encoder, TokenChunk, batched, encode_ahead

_BATCH = 1 << 19  # characters or ids


class _Rendered(NamedTuple):
    documents: list[ChatDocument]
    is_plain: bool  # Release 0.2 gave such a conversation the same tokens.
    hashes: list[int]  # of its openings, and last its own
    pair_at: str | None = None  # the file and line, if the documents are the two sides of a preference pair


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
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self.template)

    @cached_property
    def recogniser(self) -> ChatTemplate | None:
        """The template, if it works well enough to recognise the texts that it has rendered."""
        with suppress(Refusal):
            self.template.wrote("")
            return self.template
        return None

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
        if isinstance(chat, Pair):
            return self._render_pair(chat)
        if self.has_template or not chat.is_plain_pair:
            try:
                documents, is_plain = self._renderer.documents(chat)
            except Refusal as refusal:
                if not chat.may_be_left_out:
                    raise
                left_out(chat.place, refusal)  # In its place stands one token, under the conversation's own hash.
                return _Rendered([ChatDocument(self._encoder.spelled_ending, [], [])], False, _hashes_of(chat))
            answers = sum(message["role"] == "assistant" for message in chat.messages)
            return _Rendered(
                documents, is_plain and answers == len(chat.answers) and not chat.is_revised, _hashes_of(chat)
            )
        say("With no chat template, each completion directly follows its prompt, and ends with the end-of-text token.")
        prompt, completion = (message["content"] for message in self._tokens.protect(chat).messages)
        *start, end = self._tokenizer.convert_ids_to_tokens([*self._encoder.start, int(self._encoder.ending[0])])
        if not prompt.startswith("".join(start)):
            prompt = "".join(start) + prompt
        text = prompt + completion + end
        answers = [(len(prompt), len(text))] if chat.answers else []
        return _Rendered([ChatDocument(text, answers, [])], bool(answers) and not chat.is_revised, _hashes_of(chat))

    def _render_pair(self, pair: Pair) -> _Rendered:
        sides = (pair, pair.rejected)
        texts = ["".join(message["content"] for message in side.messages) for side in sides]
        is_plain = pair.is_plain_pair and pair.rejected.is_plain_pair
        is_rendered = is_plain and self.has_template and self.recogniser and all(map(self.recogniser.wrote, texts))
        if is_rendered or pair.is_text or (is_plain and not self.has_template):
            documents = [self._without_template(side, reads_tokens=bool(is_rendered)) for side in sides]
        elif len(documents := [each for side in sides for each in self._renderer.documents(side)[0]]) > 2:
            raise bad_row(pair.place, "an answer has several turns, and the chat template rewrites the earlier ones")
        # In order, so that a pair with its sides swapped counts as a copy.
        both = xxhash.xxh3_64_intdigest(np.array(sorted(_hashes_of(side)[-1] for side in sides), "<u8").tobytes())
        return _Rendered(documents, True, [both], pair.place)

    def _without_template(self, side: Conversation, *, reads_tokens: bool) -> ChatDocument:
        """One side of a pair of strings, with no template. It ends with one end-of-text token, or its own ending."""
        *start, end = self._tokenizer.convert_ids_to_tokens([*self._encoder.start, int(self._encoder.ending[0])])
        question, answer = side.messages
        ending = answer["content"].rstrip()
        if ending.endswith(end):
            answer = answer | {"content": ending.removesuffix(end)}
        elif reads_tokens and self._tokens.final_id(ending) is not None:
            answer, end = answer | {"content": ending}, ""
        side = replace(side, messages=[question, answer])
        prompt, text = (each["content"] for each in (side if reads_tokens else self._tokens.protect(side)).messages)
        bos = self.template.bos if reads_tokens else "".join(start)
        prompt = prompt if prompt.startswith(bos) else bos + prompt
        return ChatDocument(prompt + text + end, [(len(prompt), len(prompt + text + end))], [])

    def _encode_batch(self, rows: list[_Rendered | Labelled | None]) -> TokenChunk:
        rendered = [row for row in rows if isinstance(row, _Rendered)]
        cuts = [
            [0 if row.pair_at else self._shared_start(each, row.documents[-1]) for each in row.documents]
            for row in rendered
        ]
        texts = [
            document.text[cut:]
            for row, own in zip(rendered, cuts, strict=True)
            for document, cut in zip(row.documents, own, strict=True)
        ]
        encodings = iter(self._tokens.encode(texts) if texts else ())
        cuts_of_rows, parts, openings = iter(cuts), list[np.ndarray](), list[tuple[int, int]]()
        answers, repeats, hashes, ends, length = list[int](), list[int](), list[int](), [], 0
        for row in filter(None, rows):
            if isinstance(row, Labelled):
                encoded = [(row.ids, edges_of(row.is_trained))]
                hashes.append(xxhash.xxh3_64_intdigest(row.ids.astype("<u4").data))
            else:
                encoded = list(self._joined(row.documents, next(cuts_of_rows), encodings))
                openings += [(len(hashes), opening) for opening in row.hashes[:-1]]
                hashes += row.hashes[-1:] * len(encoded)
                if row.pair_at is not None:
                    _align_answers(encoded, row.pair_at, has_marks=any(each.untrained for each in row.documents))
            for number, (ids, edges) in enumerate(encoded):
                if number:  # It goes on with the conversation of the document before, and repeats that one's start.
                    repeats += [length, length + _shared_length(ids, parts[-1])]
                parts.append(ids)
                answers += [length + edge for edge in edges]
                length += len(ids)
                ends.append(length)
        return TokenChunk(
            np.concatenate([np.empty(0, "<u4"), *parts], dtype="<u4", casting="unsafe"),
            np.array(ends, "<i8"),
            skipped=sum(row is None for row in rows),
            is_text=bool(texts),
            answers=np.maximum.accumulate(np.array(answers, "<i8")),  # Two answers in a row may share a token.
            repeats=np.array(repeats, "<i8"),
            hashes=np.array(hashes, "<u8"),
            openings=np.array(openings, "<u8").reshape(-1, 2),
            is_revised=not all(row.is_plain for row in rendered),
        )

    def _shared_start(self, document: ChatDocument, last: ChatDocument) -> int:
        """The characters that a conversation's last document begins with too, up to a control token before any answer.

        They are tokenised once, so that the work does not grow as the square of the turns.
        """
        if document is last or not (token := self._tokens.through_first_token(self.template.turn.header).lstrip()):
            return 0
        cut = max(0, document.text.rfind(token, 0, document.answers[0][0]))
        return cut if last.text.startswith(document.text[: cut + len(token)]) else 0

    def _joined(
        self, documents: list[ChatDocument], cuts: list[int], encodings: Iterator[Encoding]
    ) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Each document's `_labelled`, from the next encodings, which are those of the texts after their cuts."""
        own = [next(encodings) for _ in documents]
        last = np.array(own[-1].ids, "<u4") if any(cuts) else np.empty(0, "<u4")
        for document, cut, encoding in zip(documents, cuts, own, strict=True):
            shared = (own[-1].char_to_token(cut) or 0) if cut else 0
            ids, edges = self._labelled(document, encoding, cut)
            if cut and not (shared and ids[0] == last[shared]):  # The tokenizer marks a text's start.
                yield self._labelled(document, self._tokens.encode([document.text])[0], 0)
            else:
                yield np.concatenate([last[:shared], ids]), [shared + edge for edge in edges]

    def _labelled(self, document: ChatDocument, encoding: Encoding, cut: int) -> tuple[np.ndarray, list[int]]:
        """The tokens of the document from character `cut` on, and where each run of trained ones starts and stops."""

        def in_tokens(span: Span) -> Span:
            return self._tokens.token_span(encoding, (span[0] - cut, span[1] - cut))

        ids, spans = np.array(encoding.ids, "<u4"), list(map(in_tokens, document.answers))
        if not document.untrained:
            return ids, [edge for span in spans for edge in span]
        is_trained = np.zeros(len(ids), bool)
        for start, stop in spans:
            is_trained[start:stop] = True
        for span in document.untrained:
            is_trained[slice(*in_tokens(span))] = False
        return ids, edges_of(is_trained)


def _shared_length(one: np.ndarray, other: np.ndarray) -> int:
    size = min(len(one), len(other))
    return int(np.append(one[:size] != other[:size], True).argmax())


def _align_answers(sides: list[tuple[np.ndarray, list[int]]], place: str, *, has_marks: bool) -> None:
    """Have a pair's answers begin at the same token: one of them may have merged with the end of the prompt."""
    (chosen, _), (rejected, _) = sides
    if np.array_equal(chosen, rejected):
        raise bad_row(place, "'chosen' and 'rejected' have the same tokens")
    if not (shared := _shared_length(chosen, rejected)) or any(edges[:1] == edges[-1:] for _, edges in sides):
        raise bad_row(place, "the prompt or an answer has no token of its own")
    first = min(shared, *(edges[0] for _, edges in sides))
    for _, edges in () if has_marks else sides:
        edges[0] = first


def _hashes_of(chat: Conversation) -> list[int]:
    """Hashes of what has been said, in any format and template, after each answer to train on and after the last.

    Checkpoints store them, so they must never change.
    """
    speakers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    ends, said, hashes = {*chat.answers, max(speakers, default=len(chat.messages) - 1)}, xxhash.xxh3_64(), []
    for index, message in enumerate(chat.messages):
        calls = (json.dumps(call["function"], sort_keys=True) for call in message.get("tool_calls", ()))
        said.update("\0".join([message["role"], message["content"].strip(), *calls, ""]).encode("utf-8", "replace"))
        if index in ends:
            hashes.append(said.intdigest())
    return hashes


def _size_of(row: _Rendered | Labelled | None) -> int:
    if isinstance(row, _Rendered):
        return sum(len(document.text) for document in row.documents)
    return 0 if row is None else len(row.ids)
