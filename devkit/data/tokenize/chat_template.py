"""A chat template: renders messages, and learns its habits from a few probe conversations."""

import itertools
import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from types import FrameType
from typing import Any

from transformers import PreTrainedTokenizerBase

from devkit.core.errors import Refusal
from devkit.core.messages import collected
from devkit.data.formats.conversation import Conversation, Message
from devkit.data.tokenize.chat_tokens import ChatTokenizer

# What a template that asks for today is told, so that a run has the same tokens on every day and every rank.
DATE = datetime(2026, 1, 1)
MARK = "QxMARKxQ"  # text that no template writes or changes
FIX = "Repair or remove the row, or give another --chat-template."
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MOST_LINES = 500_000  # of Python, to render three short messages. Real templates take a few thousand.

_PLAIN = Conversation("A plain question and answer", [], [])
_SYSTEM, _QUESTION = {"role": "system", "content": MARK}, {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": MARK}
_TOOL = {"name": MARK, "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
_WITH_TOOLS = replace(_PLAIN, tools=[{"type": "function", "function": _TOOL}])
_CALLS = [{"type": "function", "id": "abcdefghi", "function": {"name": MARK + "f", "arguments": {"a": "b"}}}]
_CALL = {"role": "assistant", "content": "", "tool_calls": _CALLS}
_RESULT = {"role": "tool", "content": MARK + "r", "name": MARK, "tool_call_id": "abcdefghi"}


@dataclass(frozen=True)
class TurnFormat:
    """What a template writes around a plain answer."""

    header: str  # the generation prompt, as far as earlier answers have it too
    opening: str  # the rest of the generation prompt, such as <think>
    closing: str  # after an answer that others follow, up to and including the end-of-turn token
    last_closing: str
    trailer: str  # after the last answer's closing, such as a line break
    before_question: str  # between an answer's closing and the next question


@dataclass(frozen=True)
class CallFormat:
    """How a template takes a message with tool calls."""

    arguments_in_json: bool = False  # as a string, which DeepSeek's template joins to its own
    null_content: bool = False  # None for a message without text


class _Endless(BaseException):
    """Not an Exception, which a template's errors are caught as."""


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
        self.tokenizer, self.source = tokenizer, "\n".join(self._sources.values())
        if "default" not in named or "strftime_now(" in self.source:
            problem = "asks for the date in a computed format" if "default" in named else "has no version 'default'"
            raise Refusal(f"The chat template {problem}. Give another with --chat-template.")
        self.tokens = ChatTokenizer(tokenizer, self.source, special_tokens)
        self._wants_parts = False
        self._require_an_end()
        # Some templates of models that also take images read only a list of parts.
        asked = [{"role": "user", "content": MARK}]
        self._wants_parts = MARK not in self._probe(asked) and MARK in self._probe(list(map(_in_parts, asked)))

    def prompt_ids(self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None) -> list[int]:
        """The tokens after which the model writes its answer to these messages."""
        with collected():
            chat = self.tokens.protect(Conversation("The prompt", list(messages), [], tools))
        return self.tokens.encode([self.render(chat, chat.messages, prompts=True)])[0].ids

    def render(self, chat: Conversation, messages: list[Message], prompts: bool = False) -> str:
        """The text of these messages, under the tools and options of `chat`. `prompts` adds the generation prompt."""
        messages = [_in_format(each, self._calls) if "tool_calls" in each else each for each in messages]
        return self._apply(chat, messages, prompts)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens at which generation must stop: those that end a turn, and the end of text."""
        ends = [self.tokens.final_id(closing) for closing in (self.turn.last_closing, self.turn.closing)]
        # Where the two differ, the second is only for the history: gpt-oss also writes it after its reasoning.
        end = ends[1] if ends[0] is None else ends[0]
        return tuple(dict.fromkeys(each for each in (end, self.tokenizer.eos_token_id) if each is not None))

    @cached_property
    def turn(self) -> TurnFormat:
        asked, prompt = (self.render(_PLAIN, [_QUESTION], prompts) for prompts in (False, True))
        _, is_shown, at_end = self.render(_PLAIN, [_QUESTION, _ANSWER]).rpartition(MARK)
        if not is_shown:
            raise Refusal("The chat template does not write the assistant's messages. Give another --chat-template.")
        before, _, between = self.render(_PLAIN, [_QUESTION, _ANSWER, _QUESTION]).rpartition(MARK)
        between = between.partition("Why?")[0]
        last_closing = self.tokens.through_end_of_turn(at_end, between) or at_end.rstrip()
        if between.startswith(last_closing) and last_closing:
            closing = last_closing
        else:
            closing = self.tokens.through_end_of_turn(between, at_end)
        shared = self.tokens.shared_length(prompt, before)
        header = prompt[len(asked) : shared] if prompt.startswith(asked) else ""
        trailer = at_end[len(last_closing) :]
        return TurnFormat(header, prompt[shared:], closing, last_closing, trailer, between[len(closing) :])

    @cached_property
    def handover(self) -> tuple[str, str] | None:
        """What follows a last tool call, and what belongs there: the result's header, if the model stops at that."""
        call, turn = _in_format(_CALL, self._calls), self.turn
        alone, answered = (self._probe([_QUESTION, call, *rest], _WITH_TOOLS) for rest in ([], [_RESULT]))
        alone, answered = (text.rpartition(MARK + "f")[2].partition(MARK + "r")[0] for text in (alone, answered))
        shared = self.tokens.shared_length(alone, answered)
        written, wanted = alone[shared:], self.tokens.through_first_token(answered[shared:])
        ends_itself = turn.last_closing and alone[:shared].rstrip().endswith(turn.last_closing)
        begins_any_turn = wanted.strip() == self.tokens.through_first_token(turn.before_question).strip()
        if not wanted or ends_itself or begins_any_turn or written.strip() not in ("", turn.last_closing.strip()):
            return None
        return written, wanted

    @cached_property
    def writes_results_first(self) -> bool:
        """Whether the results of a message's tool calls stand inside it, before its own text, as in Gemma 4."""
        call = _in_format(_CALL | {"content": MARK + "t"}, self._calls)
        return MARK + "t" in self._probe([_QUESTION, call, _RESULT], _WITH_TOOLS).partition(MARK + "r")[2]

    @cached_property
    def writes_tools(self) -> bool:
        text = self._probe([_QUESTION], _WITH_TOOLS, prompts=True)
        return MARK in text if text else "tools" in self.source

    @cached_property
    def bos(self) -> str:
        """The BOS, if the template begins with it."""
        bos = self.tokenizer.bos_token or ""
        return bos if self._probe([_QUESTION]).startswith(bos) else ""

    def wrote(self, text: str) -> bool:
        """Whether a text is a conversation that this template has rendered, with or without its BOS."""
        starts, handoff = self._traces
        text = text.lstrip()
        return handoff in text and (text.startswith(starts) or (self.bos + text).startswith(starts))

    @cached_property
    def _traces(self) -> tuple[tuple[str, ...], str]:
        """How a conversation can begin, and what stands between a question and its answer."""
        text = self.render(_PLAIN, [_QUESTION, _ANSWER, _QUESTION])
        handoff = text.rpartition(MARK)[0].rpartition("Why?")[2].partition("<think>")[0].strip()
        # Only the first line's start, since a date or a default system message may follow.
        heads = (
            self._probe(each).partition(MARK)[0].partition("Why?")[0] for each in ([_QUESTION], [_SYSTEM, _QUESTION])
        )
        starts = (head.lstrip().partition("\n")[0][: len(self.bos) + 12] for head in heads)
        is_marked = handoff and self.tokens.has_token(handoff + self.turn.last_closing)
        return tuple(filter(None, starts)) if is_marked else (), handoff

    @cached_property
    def _calls(self) -> CallFormat:
        formats = itertools.starmap(CallFormat, itertools.product([False, True], repeat=2))
        shown = (
            each for each in formats if MARK + "f" in self._probe([_QUESTION, _in_format(_CALL, each)], _WITH_TOOLS)
        )
        return next(shown, CallFormat())

    def _probe(self, messages: list[Message], chat: Conversation = _PLAIN, prompts: bool = False) -> str:
        """The text of these messages, or none if the template rejects them."""
        with suppress(Refusal):
            return self._apply(chat, messages, prompts)
        return ""

    def _apply(self, chat: Conversation, messages: list[Message], prompts: bool) -> str:
        source = self._sources["tool_use" if chat.tools and "tool_use" in self._sources else "default"]
        options = {"chat_template": source, "add_generation_prompt": prompts, "tokenize": False}
        if self._wants_parts:
            messages = list(map(_in_parts, messages))
        try:
            return self.tokenizer.apply_chat_template(messages, chat.tools, **options, **chat.options)
        except Exception as error:  # A template is a program, and can raise anything.
            detail = " ".join(str(error).split())[:300].rstrip(".")
            raise Refusal(f"{chat.place}: the chat template cannot render it: {detail}. {FIX}") from error

    def _require_an_end(self) -> None:
        """Refuses a template that loops on and on. Lines are counted, so that the machine's load does not matter."""
        lines = itertools.count()

        def trace(frame: FrameType, event: str, argument: object) -> Any:
            if frame.f_code.co_filename != "<template>":
                return None
            if next(lines) > _MOST_LINES:
                raise _Endless
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            self._probe([_QUESTION, _ANSWER, _QUESTION], prompts=True)
            self._probe([_SYSTEM, _QUESTION, _CALL, _RESULT, _ANSWER], _WITH_TOOLS)
        except _Endless:
            raise Refusal(
                f"The chat template takes over {_MOST_LINES:,} steps to render a few words. Repair its loops, or give "
                "another --chat-template."
            ) from None
        finally:
            sys.settrace(before)


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


def _in_format(message: Message, calls: CallFormat) -> Message:
    if calls.null_content and not message["content"]:
        message = message | {"content": None}
    if not calls.arguments_in_json:
        return message
    spelled = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": spelled}


def _fixed_date(call: re.Match[str]) -> str:
    return json.dumps(DATE.strftime(call[2]))
