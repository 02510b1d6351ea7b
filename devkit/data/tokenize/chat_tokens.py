"""Tokenises rendered conversations, so that only the template can write a control token."""

import bisect
import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerBase

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.conversation import Conversation
from devkit.data.formats.records import without_surrogates
from devkit.models.config.tokenizer import bare_backend

Span = tuple[int, int]
# A noncharacter that breaks up a spelled token. The normaliser removes it, after the added tokens have been matched.
_BREAK = "\ufdd0"
_TAG = re.compile(r"</?\w+>")
_REASONING = re.compile(r"(\s*<think>|(?!.*<think>))(.*?)(</think>)(.*)", re.DOTALL)


class ChatTokenizer:
    """Control tokens are the special ones, and the other added tokens that the template spells."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str, special_tokens: bool) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise Refusal("Conversations need a tokenizer with a tokenizer.json. Choose another with --tokenizer.")
        self._tokenizer, self.protects = tokenizer, not special_tokens
        self._ids = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip() and (token.special or token.content in template or _is_role(token.content))
        }
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")

    def has_token(self, text: str) -> bool:
        return bool(self._pattern.search(text))

    def through_first_token(self, text: str) -> str:
        """The text's first control token and the white space before it, if it begins so."""
        match = self._pattern.match(text, len(text) - len(text.lstrip()))
        return text[: match.end()] if match else ""

    def shared_length(self, one: str, other: str) -> int:
        """The length of the start that two texts share, without half of a control token or a tag."""
        shared = len(os.path.commonprefix([one, other]))  # noqa: RUF071 - of texts
        nearby = (pattern.finditer(one, max(0, shared - 64), shared + 64) for pattern in (self._pattern, _TAG))
        return min([shared, *(tag.start() for tags in nearby for tag in tags if tag.start() < shared < tag.end())])

    def final_id(self, text: str) -> int | None:
        """The id of the control token that the text ends with."""
        ends = [match[0] for match in self._pattern.finditer(text) if match.end() == len(text)]
        return self._ids[ends[0]] if ends else None

    def through_end_of_turn(self, text: str, other: str) -> str:
        """The start of what follows an answer: up to the EOS or the tokens that `other` shares, or else the first."""
        eos = self._tokenizer.eos_token
        if eos and eos in text and eos in other:
            return text[: text.index(eos) + len(eos)]
        shared = text.rstrip()
        if shared and other.startswith(shared) and not self._pattern.sub("", shared).strip():
            return shared
        first = self._pattern.search(text)
        return text[: first.end()] if first else ""

    def protect(self, chat: Conversation) -> Conversation:
        """The conversation with every control token that it spells broken up."""

        def broken(match: re.Match[str]) -> str:
            say(
                f"warning: A message spells out the token {match[0]}, which is read as ordinary text. Pass "
                "--special-tokens to read it as that token."
            )
            return match[0][0] + _BREAK + protected(match[0][1:])

        def protected(value: Any) -> Any:
            if isinstance(value, str):
                value = without_surrogates(value)
                return self._pattern.sub(broken, value) if self.protects else value
            if isinstance(value, dict):
                return {protected(key): protected(item) for key, item in value.items()}
            return [protected(item) for item in value] if isinstance(value, list) else value

        messages = []
        for message in chat.messages:
            # These tags around an answer's start are its reasoning. The first may have been part of the prompt.
            may_reason = message["role"] == "assistant" and "</think>" in message["content"]
            if may_reason and (parts := _REASONING.fullmatch(message["content"])):
                content = parts[1] + protected(parts[2]) + parts[3] + protected(parts[4])
                messages.append(protected(message | {"content": ""}) | {"content": content})
            else:
                messages.append(protected(message))
        return replace(chat, messages=messages, tools=protected(chat.tools), options=protected(chat.options))

    def encode(self, texts: list[str]) -> list[Encoding]:
        """The tokens of each text, with none added: a template writes its own BOS."""
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        for index, text in enumerate(texts):
            if _BREAK in text:
                encodings[index] = self._mending_backend.encode(text, add_special_tokens=False)
        return encodings

    def token_span(self, encoding: Encoding, span: Span) -> Span:
        """The tokens that have any of these characters."""
        tokens = range(len(encoding))
        chars = cast(Callable[[int], Span], encoding.token_to_chars)  # None is only for a post-processor's tokens.
        first = bisect.bisect_right(tokens, span[0], key=lambda token: chars(token)[1])
        stop = bisect.bisect_left(tokens, span[1], key=lambda token: chars(token)[0])
        # A header's last token may swallow the white space after it.
        if first < stop and chars(first)[0] < span[0] and encoding.ids[first] in self._ids.values():
            first += 1
        return first, stop

    @cached_property
    def _backend(self) -> Tokenizer:
        return bare_backend(self._tokenizer)  # A post-processor may trim the tokens' offsets.

    @cached_property
    def _mending_backend(self) -> Tokenizer:
        rules = json.loads(self._backend.to_str())
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}]
        if rules["normalizer"]:
            steps.append(rules["normalizer"])
        rules["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in rules["added_tokens"]:
            if token["content"] in self._ids:
                token["normalized"] = False
        if rules["model"]["type"] == "Unigram":  # Its control tokens are also pieces, which text could match.
            for piece in rules["model"]["vocab"]:
                if piece[0] in self._ids:
                    piece[1] = -1e9
        return Tokenizer.from_str(json.dumps(rules))


def _is_role(spelling: str) -> bool:
    """A template may put such a token together from the role's name."""
    return spelling in ("<|system|>", "<|user|>", "<|assistant|>", "<|tool|>")
