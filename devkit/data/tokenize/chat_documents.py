"""From a conversation to the texts that are trained on. A template need not mark its answers.

Each answer is trained on as the model generated it. That is one text, unless the template rewrites earlier turns: then
an answer that it would rewrite has a text of its own.
"""

import difflib
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from devkit.core.errors import Refusal
from devkit.core.messages import collected, say
from devkit.data.formats.conversation import PARTS, REASONING_KEYS, Conversation, Message
from devkit.data.tokenize.chat_template import DATE, FIX, MARK, ChatTemplate
from devkit.data.tokenize.chat_tokens import Span
from devkit.data.tokenize.chat_turns import Turn, generated_turn, reasoning_of

# What a template looks for in a message's text, such as '/no_think'. A word alone is the name of a key.
_SOUGHT = re.compile(r"""(["'])(?!\w+\1)([^"'\\\n]+)\1\s+(?:not\s+)?in\b|swith\(\s*(["'])([^"'\\\n]+)\3""")
_THINK = re.compile("</?think>")
_MOST_OUTLINES = 10_000
_WINDOW = 4  # answers of a long conversation that are rendered together


class ChatDocument(NamedTuple):
    text: str
    answers: list[Span]
    untrained: list[Span]  # parts of those answers


class ChatRenderer:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._reasoning_key = next(
            (key for key in REASONING_KEYS if re.search(rf"[.'\"]{key}\b", template.source)), None
        )
        self._keeps_history = lru_cache(None)(self._probe_history)
        self._complete_outlines: set[tuple[object, ...]] = set()
        self._cues = sorted({found[2] or found[4] for found in _SOUGHT.finditer(template.source)})
        self._margins: dict[tuple[object, ...], Span] = {}  # of an answer, after its header and before the text's end

    def documents(self, chat: Conversation) -> tuple[list[ChatDocument], bool]:
        """The conversation's texts, earliest first, and whether it is plain enough for one rendering to give them."""
        template = self._template
        if template.writes_date:
            say(f"The chat template writes today's date. In training that is always {DATE:%-d %B %Y}.")
        chat = template.tokens.protect(chat)
        parts = {index: message.pop(PARTS) for index, message in enumerate(chat.messages) if PARTS in message}
        text = template.render(chat, chat.messages)
        if self._reasoning_key and any(key in each for each in chat.messages for key in REASONING_KEYS):
            with suppress(Refusal):  # gpt-oss takes either reasoning or text beside a tool call.
                renamed = replace(chat, messages=list(map(self._with_known_reasoning, chat.messages)))
                text, chat = template.render(renamed, renamed.messages), renamed
        self._require_all_written(chat)
        if not parts and (spans := self._plain_spans(chat, text)) is not None:
            return [ChatDocument(text, spans, [])], True
        turns = self._long_turns(chat) or {index: self._turn(chat, index, text) for index in chat.answers}
        documents = [ChatDocument(text, [], [])]
        for index in reversed(chat.answers):
            turn = turns[index]
            if turn.text is not documents[-1].text and not documents[-1].text.startswith(turn.text[: turn.end]):
                documents.append(ChatDocument(turn.text, [], []))
            documents[-1].answers[:0] = turn.spans
            if index in parts:
                documents[-1].untrained.extend(_untrained_spans(turn, parts[index], chat, index))
        return [each for each in reversed(documents) if each.answers] or documents, False

    def _turn(self, chat: Conversation, index: int, whole: str) -> Turn:
        """An answer as it was generated. Where one of the same outline has come before, that takes one rendering."""
        template, messages = self._template, chat.messages[: index + 1]
        header, answer = template.turn.header, messages[-1]
        has_calls = "tool_calls" in answer or "tool_responses" in answer
        if has_calls or not (template.tokens.protects and template.tokens.has_token(header)):
            return generated_turn(template, chat, index)
        try:
            text = whole if len(messages) == len(chat.messages) else template.render(chat, messages)
        except Refusal:
            return generated_turn(template, chat, index)
        start = text.rfind(header) + len(header)
        pieces = (each.strip() for each in (reasoning_of(answer), *_THINK.split(answer["content"])))
        frame, rest = [], text[start:]  # what the template writes around the answer's own words
        for piece in filter(None, pieces):
            before, is_written, rest = rest.partition(piece)
            frame.append(before if is_written else None)
        if not frame or None in frame:
            return generated_turn(template, chat, index)
        cues = ((m["role"], *m, not m["content"], *(cue in m["content"] for cue in self._cues)) for m in messages)
        outline = (*frame, rest, bool(chat.tools), repr(chat.options), *cues)
        if margins := self._margins.get(outline):
            return Turn(text, [(start + margins[0], len(text) - margins[1])])
        turn = generated_turn(template, chat, index)
        lead, trail = turn.spans[0][0] - start, len(text) - turn.end
        is_in_frame = 0 <= lead <= len(frame[0] or "") and trail <= len(rest)
        if turn.text == text and is_in_frame and len(self._margins) < _MOST_OUTLINES:
            self._margins[outline] = lead, trail
        return turn

    def _with_known_reasoning(self, message: Message) -> Message:
        """The message with its reasoning also under the key that this template reads."""
        given = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
        return message if given is None or not self._reasoning_key else {self._reasoning_key: given} | message

    def _plain_spans(self, chat: Conversation, text: str) -> list[Span] | None:
        """The answers of the usual conversation: messages of text alone, which this template does not rewrite."""
        answers = [each for each in chat.messages if each["role"] == "assistant"]
        if chat.options or any(len(each) > 2 for each in answers) or any(m["role"] == "tool" for m in chat.messages):
            return None
        if any(cue in m["content"] for cue in self._cues if not _THINK.fullmatch(cue) for m in chat.messages):
            return None
        is_single = len(answers) == 1 and answers[0] is chat.messages[-1]
        thoughts = {"".join(_THINK.findall(each["content"])) for each in answers}
        if all(self._keeps_history(is_single, tags.replace("</", "Hm</", 1)) for tags in thoughts):
            return self._spans_by_header(chat, text)
        return None

    def _probe_history(self, is_single: bool, thought: str) -> bool:
        """Whether the headers give the answers of such a conversation as they were generated."""
        exchange = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": thought + "So."}]
        for system in ([], [{"role": "system", "content": "Be brief."}]):
            messages = [*system, *exchange * (1 if is_single else 3)]
            chat = Conversation("", messages, list(range(len(system) + 1, len(messages), 2)))
            with suppress(Refusal), collected() as notes:
                text = self._template.render(chat, messages)
                turns = [generated_turn(self._template, chat, index) for index in chat.answers]
                is_kept = not notes and all(text.startswith(turn.text[: turn.end]) for turn in turns)
                if not is_kept or self._spans_by_header(chat, text) != [turn.spans[0] for turn in turns]:
                    return False
        return True

    def _spans_by_header(self, chat: Conversation, text: str) -> list[Span] | None:
        """The answers, each between a header and an end that no message can spell."""
        turn, tokens = self._template.turn, self._template.tokens
        if not (tokens.protects and tokens.has_token(turn.header) and tokens.final_id(turn.closing) is not None):
            return None
        speakers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        starts = [match.end() for match in re.finditer(re.escape(turn.header), text)]
        if len(starts) != len(speakers):
            return None
        spans, answers = [], set(chat.answers)
        for index, start, limit in zip(speakers, starts, [*starts[1:], len(text)], strict=False):
            if (end := text.find(turn.closing, start, limit)) < 0:
                return None
            if index in answers:
                opening = tokens.shared_length(turn.opening, text[start:end]) if turn.opening else 0
                spans.append((start + opening, end + len(turn.closing)))
        return spans

    def _long_turns(self, chat: Conversation) -> dict[int, Turn] | None:
        """The turns of a long conversation in linear time, or None if the template rewrites it.

        A few answers at a time are rendered after the conversation's opening, with the answer before them. What they
        add to that one must be what follows it in the whole text.
        """
        messages = chat.messages
        speakers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if len(chat.answers) <= 2 * _WINDOW:
            return None
        text, position, turns = generated_turn(self._template, chat, speakers[-1]).text, 0, {}
        for first in range(0, len(speakers), _WINDOW):
            own = speakers[max(0, first - 1) : first + _WINDOW]
            stop = speakers[first + _WINDOW] + 1 if first + _WINDOW < len(speakers) else len(messages)
            window = replace(chat, messages=messages[: speakers[0]] + messages[own[0] : stop])
            try:
                found = {index: generated_turn(self._template, window, index - own[0] + speakers[0]) for index in own}
            except Refusal:
                return None
            last, overlap = found[own[-1]], found[own[0]].end if first else 0
            is_kept = all(last.text.startswith(turn.text[: turn.end]) for turn in found.values())
            if not is_kept or not text.startswith(last.text[overlap : last.end], position):
                return None
            shift = position - overlap
            for index in speakers[first : first + _WINDOW]:
                turns[index] = Turn(text, [(start + shift, end + shift) for start, end in found[index].spans])
            position = last.end + shift
        return turns

    def _require_all_written(self, chat: Conversation) -> None:
        """Refuses a conversation of which the model would not see a message, a tool call or the tools."""
        if chat.tools and not self._template.writes_tools:
            names = [(tool.get("function") or tool).get("name") for tool in chat.tools]
            if not all(isinstance(name, str) and name in chat.messages[0]["content"] for name in names):
                raise Refusal(
                    f"{chat.place}: the chat template does not write the 'tools'. Describe them in the system message, "
                    "or give another --chat-template."
                )
        outline = (
            bool(chat.tools),
            *((m["role"], not m["content"], len(m.get("tool_calls", ()))) for m in chat.messages),
        )
        if outline in self._complete_outlines:
            return
        for index, message in enumerate(chat.messages):
            role = message["role"]
            if role != "assistant" and difflib.get_close_matches(role, ["assistant"], cutoff=0.8):
                raise Refusal(f"{chat.place}: message {index + 1} has the role {role!r}. Spell it 'assistant'.")
        if (dropped := self._first_dropped(chat)) is not None:
            role = chat.messages[dropped]["role"]
            what = "'s tool call" if role == "assistant" else f", of the role {role[:40]!r}"
            raise Refusal(f"{chat.place}: the chat template leaves out message {dropped + 1}{what}. {FIX}")
        if len(self._complete_outlines) < _MOST_OUTLINES:
            self._complete_outlines.add(outline)

    def _first_dropped(self, chat: Conversation) -> int | None:
        """The first message that is not written even when it is new. Marks stand for it, since text may be escaped."""
        messages, marks = zip(*(_marked(message, index) for index, message in enumerate(chat.messages)), strict=True)

        def written(stop: int, prompts: bool) -> set[str]:
            return set(re.findall(rf"{MARK}\d+c\d+x", self._template.render(chat, list(messages[:stop]), prompts)))

        with suppress(Refusal):  # A template may insist on a name from `tools`, and then it has read the call.
            in_whole = written(len(messages), False)
            for index, own in enumerate(marks):
                if own <= in_whole:
                    continue
                answer = next((at for at in range(index, len(messages)) if messages[at]["role"] == "assistant"), None)
                if answer is not None and not own <= written(max(answer, index + 1), answer > index):
                    return index
        return None


def _marked(message: Message, index: int) -> tuple[Message, set[str]]:
    """The message with marks for its tool calls' names, or else for its text, and those marks."""
    if message["role"] != "assistant":
        mark = f"{MARK}{index}c0x"
        return (message | {"content": mark}, {mark}) if message["content"] else (message, set())
    names = {f"{MARK}{index}c{at}x": call for at, call in enumerate(message.get("tool_calls", ()))}
    calls = [call | {"function": call["function"] | {"name": name}} for name, call in names.items()]
    return message | {"tool_calls": calls} if calls else message, set(names)


def _untrained_spans(turn: Turn, parts: list[list[Any]], chat: Conversation, index: int) -> list[Span]:
    """Where the parts of an answer lie that its data marks as not to be learned."""
    start, spans = turn.spans[0][0], []
    position = max(start, turn.text.find(chat.messages[index]["content"].strip(), start, turn.end))
    for text, is_trained in parts:
        if (at := turn.text.find(text, position, turn.end)) < 0:
            raise Refusal(
                f"{chat.place}: the chat template rewrites the parts of message {index + 1} that have 'train'. {FIX}"
            )
        position = at + len(text)
        if not is_trained:
            spans.append((at, position))
    return spans
