"""Renders a conversation, and finds its answers in the text. A template need not mark them."""

import copy
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from devkit.core.errors import Refusal
from devkit.core.messages import collected, say
from devkit.data.formats.conversation import REASONING_KEYS, Conversation, Message
from devkit.data.tokenize.chat_tokens import ChatTokenizer, Span

# What a template that asks for today is told, so that a run has the same tokens on every day and every rank.
DATE = datetime(2026, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_MARK = "QxMARKxQ"  # text that no template writes or changes
_FIX = "Repair or remove the row, or give another --chat-template."


@dataclass(frozen=True)
class _Turn:
    """What a template writes around a plain answer."""

    header: str  # the generation prompt, as far as earlier answers have it too
    opening: str  # the rest of the generation prompt, such as <think>
    closing: str  # after an answer that others follow, up to and including the end-of-turn token
    last_closing: str
    trailer: str  # after the last answer's closing, such as a line break


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, special_tokens: bool = False) -> None:
        """With `special_tokens`, a token that is spelled inside a message is read as that token."""
        stored = getattr(tokenizer, "chat_template", None)
        if not stored:
            raise Refusal(
                "The tokenizer has no chat template to render conversations with. Use an instruction-tuned model, or "
                "give --chat-template a Jinja file, or a model that has one."
            )
        named = stored if isinstance(stored, dict) else {"default": stored}
        self._sources = {name: _TODAY.sub(_fixed_date, source) for name, source in named.items()}
        self.writes_date = self._sources != named
        self._tokenizer, self._source = tokenizer, "\n".join(self._sources.values())
        if "default" not in named or "strftime_now(" in self._source:
            problem = "asks for the date in a computed format" if "default" in named else "has no version 'default'"
            raise Refusal(f"The chat template {problem}. Give another with --chat-template.")
        self.tokens = ChatTokenizer(tokenizer, self._source, special_tokens)

    def prompt_ids(self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None) -> list[int]:
        """The tokens after which the model writes its answer to these messages."""
        with collected():
            chat = self.tokens.protect(Conversation("The prompt", list(messages), [], tools))
        return self.tokens.encode([self._render(chat, chat.messages, prompts=True)])[0].ids

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens at which generation must stop: those that end a turn, and the end of text."""
        ends = [self.tokens.final_id(closing) for closing in (self._turn.last_closing, self._turn.closing)]
        # Where the two differ, the second is only for the history: gpt-oss also writes it after its reasoning.
        end = ends[1] if ends[0] is None else ends[0]
        return tuple(dict.fromkeys(each for each in (end, self._tokenizer.eos_token_id) if each is not None))

    def render(self, chat: Conversation) -> tuple[str, list[Span]]:
        """The text, and where each answer lies in it, from the end of its role's header to its end-of-turn token."""
        chat = self.tokens.protect(chat)
        text = self._render(chat, chat.messages)
        spans = self._spans_by_header(chat, text) or [self._span(chat, index, text) for index in chat.answers]
        self._check_nothing_is_lost(chat, text, spans)
        turn = self._turn
        if turn.last_closing and self.tokens.final_id(turn.last_closing) is None:
            say(
                f"warning: The chat template ends an answer with {turn.last_closing.strip()!r}, which is not one token "
                "of this tokenizer, so generation will not stop there. Give a --chat-template that suits it."
            )
        if not turn.last_closing and chat.answers[-1:] == [len(chat.messages) - 1] and self.stop_ids:
            ending = self._tokenizer.convert_ids_to_tokens(self.stop_ids[0])
            say(f"The chat template does not end its last answer, so {ending} is added, for the model to stop at.")
            text += ending
            spans[-1] = (spans[-1][0], len(text))
        return text, spans

    def _render(self, chat: Conversation, messages: list[Message], prompts: bool = False) -> str:
        source = self._sources["tool_use" if chat.tools and "tool_use" in self._sources else "default"]
        options = {"chat_template": source, "add_generation_prompt": prompts, "tokenize": False}
        if self._wants_parts:
            messages = list(map(_in_parts, messages))
        try:
            return self._tokenizer.apply_chat_template(messages, chat.tools, **options, **chat.options)
        except Exception as error:  # A template is a program, and can raise anything.
            with suppress(Exception):
                spelled = list(map(_with_arguments_in_json, messages))
                return self._tokenizer.apply_chat_template(spelled, chat.tools, **options, **chat.options)
            detail = " ".join(str(error).split())[:300].rstrip(".")
            raise Refusal(f"{chat.place}: the chat template cannot render it: {detail}. {_FIX}") from error

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates of models that also take images read only a list of parts."""

        def shows(message: Message) -> bool:
            with suppress(Exception):
                source = self._sources["default"]
                return _MARK in self._tokenizer.apply_chat_template([message], chat_template=source, tokenize=False)
            return False

        question = {"role": "user", "content": _MARK}
        return not shows(question) and shows(_in_parts(question))

    @cached_property
    def _turn(self) -> _Turn:
        chat = Conversation("A plain question and answer", [], [])
        question, answer = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": _MARK}
        asked, prompt = (self._render(chat, [question], prompts) for prompts in (False, True))
        _, is_shown, at_end = self._render(chat, [question, answer]).rpartition(_MARK)
        if not is_shown:
            raise Refusal("The chat template does not write the assistant's messages. Give another --chat-template.")
        before, _, between = self._render(chat, [question, answer, question]).rpartition(_MARK)
        between = between.partition("Why?")[0]
        last_closing = self.tokens.through_end_of_turn(at_end, between) or at_end.rstrip()
        if between.startswith(last_closing) and last_closing:
            closing = last_closing
        else:
            closing = self.tokens.through_end_of_turn(between, at_end)
        shared = len(os.path.commonprefix([prompt, before]))  # noqa: RUF071
        header = prompt[len(asked) : shared] if prompt.startswith(asked) else ""
        return _Turn(header, prompt[shared:], closing, last_closing, at_end[len(last_closing) :])

    def _spans_by_header(self, chat: Conversation, text: str) -> list[Span] | None:
        """The usual case, in one rendering: each answer lies between a header and an end that no message can spell."""
        turn, messages = self._turn, chat.messages
        speakers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        is_plain = not chat.options and all(len(messages[index]) == 2 for index in speakers)
        is_marked = self.tokens.has_token(turn.header) and self.tokens.final_id(turn.closing) is not None
        if not (is_plain and is_marked and turn.closing == turn.last_closing and self.tokens.protects):
            return None
        starts = [match.end() for match in re.finditer(re.escape(turn.header), text)]
        if len(starts) != len(speakers):
            return None
        spans = []
        for index, start, limit in zip(speakers, starts, [*starts[1:], len(text)], strict=False):
            if (end := text.find(turn.closing, start, limit)) < 0:
                return None
            if index in chat.answers:
                opening = turn.opening if text.startswith(turn.opening, start) else ""
                spans.append((start + len(opening), end + len(turn.closing)))
        return spans

    def _span(self, chat: Conversation, index: int, text: str) -> Span:
        """An answer is what the conversation up to it adds to the prompt for it."""
        turn, messages = self._turn, chat.messages
        start = end = None
        with suppress(Refusal):  # A template may accept only whole conversations.
            if index and text.startswith(prompt := self._render(chat, messages[:index], prompts=True)):
                start = len(prompt)
            if text.startswith(answered := self._render(chat, messages[: index + 1]).removesuffix(turn.trailer)):
                end = len(answered)
                if not turn.last_closing and text.startswith(turn.closing, end):
                    end += len(turn.closing)
                elif not turn.last_closing and "tool_calls" in messages[index]:  # GLM stops at the result's header.
                    end += len(self.tokens.token_at(text, end))
        if start is None or end is None:
            in_place = self._span_in_place(chat, index, text)
            start, end = in_place[0] if start is None else start, in_place[1] if end is None else end
        if start is None or end is None or start > end:
            raise Refusal(f"{chat.place}: message {index + 1} cannot be found in what the chat template writes. {_FIX}")
        return start, end

    def _span_in_place(self, chat: Conversation, index: int, text: str) -> tuple[int | None, int | None]:
        """For a template that rewrites earlier turns: the text that changes when the answer is another."""
        messages = [*chat.messages[:index], {"role": "assistant", "content": _MARK}, *chat.messages[index + 1 :]]
        before, is_shown, after = self._render(chat, messages).partition(_MARK)
        if not is_shown:
            return None, None
        closing = self._turn.closing if index + 1 < len(messages) else self._turn.last_closing
        rest = after.removeprefix(closing)
        start = len(before) if text.startswith(before) else None
        # Only a real answer has reasoning, which may stand before the place of the other.
        header = self._turn.header
        if start is None and header in before and text.startswith(before[: before.rindex(header) + len(header)]):
            start = before.rindex(header) + len(header)
        return start, len(text) - len(rest) if text.endswith(rest) else None

    def _check_nothing_is_lost(self, chat: Conversation, text: str, spans: list[Span]) -> None:
        for index, (start, end) in zip(chat.answers, spans, strict=True):
            message, written = chat.messages[index], text[start:end]
            parts = [message.get(key) for key in ("content", *REASONING_KEYS)]
            pieces = (piece for part in parts if isinstance(part, str) for piece in re.split("</?think>", part))
            if any(piece.strip() not in written for piece in pieces):
                say(
                    "warning: The chat template leaves out parts of some answers, such as the reasoning of earlier "
                    "turns, and those are not trained on. Give each such turn as a 'completion' of its own."
                )
        for index, message in enumerate(chat.messages):
            role = message["role"]
            if role not in _USUAL_ROLES and not re.search(f"[\"']{re.escape(role)}[\"']", self._source):
                raise Refusal(
                    f"{chat.place}: message {index + 1} has the role {role[:40]!r}, which the chat template does not "
                    "know. Use system, user, assistant or tool."
                )
            if "tool_calls" in message and not self._shows_calls(chat, index):
                raise Refusal(f"{chat.place}: the chat template leaves out message {index + 1}'s tool call. {_FIX}")
            if role != "assistant" and message["content"].strip() not in text and not self._shows(chat, index):
                say(f"warning: The chat template leaves out some messages of the role {role!r}.")
        if chat.tools and "tools" not in self._source:
            say("warning: The chat template does not write the 'tools' that the data describes.")

    def _shows_calls(self, chat: Conversation, index: int) -> bool:
        """Under names of their own, since a tool's real name may also stand in the prose."""
        messages, calls = list(chat.messages), chat.messages[index]["tool_calls"]
        names = [f"{_MARK}{number}x" for number in range(len(calls))]
        renamed = [
            call | {"function": call["function"] | {"name": name}} for call, name in zip(calls, names, strict=True)
        ]
        messages[index] = messages[index] | {"tool_calls": renamed}
        with suppress(Refusal):  # A template may insist on a name from `tools`, and then it has read the call.
            text = self._render(chat, messages)
            return all(name in text for name in names)
        return True

    def _shows(self, chat: Conversation, index: int) -> bool:
        """A message may be there in another spelling, such as JSON's."""
        marked = replace(chat, messages=list(chat.messages))
        marked.messages[index] = chat.messages[index] | {"content": _MARK}
        with suppress(Refusal):
            return _MARK in self._render(marked, marked.messages)
        return True


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_arguments_in_json(message: Message) -> Message:
    """As OpenAI's format has them, which DeepSeek's template joins to its own strings."""
    calls = copy.deepcopy(message.get("tool_calls", []))
    for call in calls:
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message | {"tool_calls": calls} if calls else message


def _fixed_date(call: re.Match[str]) -> str:
    return json.dumps(DATE.strftime(call[2]))
