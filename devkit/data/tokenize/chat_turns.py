"""One answer as the model generated it: after the prompt that it had then, and up to the token that it stopped at."""

import re
from dataclasses import replace
from typing import NamedTuple

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.conversation import REASONING_KEYS, Conversation, Message
from devkit.data.tokenize.chat_template import FIX, MARK, ChatTemplate
from devkit.data.tokenize.chat_tokens import Span

_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_EMPTY_THOUGHT_AT_START = re.compile(r"\A\s*(<think>)?\s*</think>\s*")
_EMPTY_THOUGHT_AT_END = re.compile(r"(<think>\s*)?</think>\s*\Z")


class Turn(NamedTuple):
    text: str  # from the conversation's start. It may go on after the answer.
    spans: list[Span]  # what the model wrote: one span, or two around the results of its tool calls

    @property
    def end(self) -> int:
        return self.spans[-1][1]


def generated_turn(template: ChatTemplate, chat: Conversation, index: int) -> Turn:
    message = chat.messages[index]
    has_calls_and_text = "tool_calls" in message and message["content"].strip()
    if "tool_responses" in message and "tool_responses" in template.source and "tool_calls" not in message:
        turn = _after_results(template, chat, index)
    elif "tool_calls" in message and (
        "tool_responses" in message or (has_calls_and_text and template.writes_results_first)
    ):
        turn = _around_results(template, chat, index)
    else:
        turn = _after_its_prompt(template, chat, index)
    written = "".join(turn.text[start:end] for start, end in turn.spans)
    if any(
        piece.strip() not in written for piece in (*re.split("</?think>", message["content"]), reasoning_of(message))
    ):
        say(
            "note: The chat template has no place for parts of some answers, such as reasoning or the text beside a "
            "tool call. The model is trained on the rest."
        )
    return turn


def _after_its_prompt(template: ChatTemplate, chat: Conversation, index: int) -> Turn:
    history, message, turn = chat.messages[:index], chat.messages[index], template.turn
    try:
        whole_prompt = template.render(chat, history, prompts=True)
        prompt, answer = _divide(template, chat, history, message, whole_prompt)
        if "<think>" in template.source and (thought := _lost_thought(message, answer, prompt != whole_prompt)):
            bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
            bare["content"] = message["content"].rpartition("</think>")[2].lstrip()
            answer = _EMPTY_THOUGHT_AT_START.sub("", _divide(template, chat, history, bare, whole_prompt)[1])
            if _OPEN_THOUGHT.search(prompt := whole_prompt):
                answer = (thought.lstrip("\n") if prompt.endswith("\n") else thought) + answer
            else:
                prompt, answer = _EMPTY_THOUGHT_AT_END.sub("", prompt), f"<think>{thought}{answer}"
    except Refusal:  # A template may accept only whole conversations, or none without a question.
        return _in_place(template, chat, index)
    text = prompt + answer
    if "tool_calls" in message and (handover := template.handover):
        text = text.removesuffix(handover[0]) + handover[1]
    elif template.tokens.final_id(turn.last_closing) is not None or not template.stop_ids:
        return Turn(text, [(len(prompt), len(text.removesuffix(turn.trailer)))])
    else:
        ending = template.tokenizer.convert_ids_to_tokens(template.stop_ids[0])
        say(f"The chat template ends its last answer with no token to stop at, so {ending} is added.")
        closing = ending if turn.last_closing else turn.closing or turn.trailer + ending
        text = text.removesuffix(turn.trailer) + closing
    return Turn(text, [(len(prompt), len(text))])


def _divide(
    template: ChatTemplate, chat: Conversation, history: list[Message], message: Message, prompt: str
) -> tuple[str, str]:
    """The prompt, without any opening that the answer lacks, and what the template writes for the answer."""
    text, turn = template.render(chat, [*history, message]), template.turn
    if text.startswith(prompt):
        return prompt, text[len(prompt) :]
    if text.startswith(stem := prompt.removesuffix(turn.opening)):
        asked, answered = prompt[len(stem) :], text[len(stem) :]
    else:  # With an answer, the template rewrites the history. So the two are compared after its last message.
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + MARK}]
        _, is_shown, asked = template.render(chat, marked, prompts=True).rpartition(MARK)
        answered = template.render(chat, [*marked, message]).rpartition(MARK)[2]
        if turn.header and turn.header in asked and turn.header in answered:
            asked, answered = asked.partition(turn.header)[2], answered.partition(turn.header)[2]
        if not is_shown or not prompt.endswith(asked):
            raise Refusal("The prompt has no end.")
    shared = template.tokens.shared_length(asked, answered)
    return prompt.removesuffix(asked[shared:]), answered[shared:]


def reasoning_of(message: Message) -> str:
    return next((text for key in REASONING_KEYS if isinstance(text := message.get(key), str) and text.strip()), "")


def _lost_thought(message: Message, answer: str, lacks_opening: bool) -> str:
    """Reasoning that the template dropped or left without its opening tag, as the model writes it after <think>."""
    inline, tag, rest = message["content"].rpartition("</think>")
    thought = (inline.lstrip().removeprefix("<think>") if tag else reasoning_of(message)).strip()
    is_unopened = tag and lacks_opening and "<think>" not in inline
    if not thought or not (is_unopened or answer.count(thought) <= rest.count(thought)):
        return ""
    if not tag:
        return f"\n{thought}\n</think>\n\n"
    return message["content"].removesuffix(rest.lstrip()).lstrip().removeprefix("<think>")


def _around_results(template: ChatTemplate, chat: Conversation, index: int) -> Turn:
    """The turn of a message whose calls' results the template writes before the message's own text."""
    messages, message, closing = chat.messages, chat.messages[index], template.turn.closing
    bare = {key: value for key, value in message.items() if key != "tool_responses"} | {"content": ""}
    call = _after_its_prompt(template, replace(chat, messages=[*messages[:index], bare]), index)
    stop = next((at for at in range(index + 1, len(messages)) if messages[at]["role"] != "tool"), len(messages))
    if not message["content"].strip():
        return call
    if stop == index + 1 and "tool_responses" not in message:  # No result has come yet.
        whole = _after_its_prompt(template, chat, index)
        handover = template.tokens.final_id(call.text[: call.end])
        return whole if template.tokens.final_id(whole.text[: whole.end]) == handover else call
    if stop < len(messages) and messages[stop]["role"] == "assistant":  # Whether the text ends a turn depends on it.
        stop += 1
    text = template.render(chat, messages[:stop])
    marked = [*messages[:index], message | {"content": MARK}, *messages[index + 1 : stop]]
    before, is_shown, after = template.render(chat, marked).partition(MARK)
    if not (is_shown and text.startswith(before) and text.endswith(after) and before.startswith(call.text[: call.end])):
        return call
    return Turn(text, [*call.spans, (len(before), len(text) - len(after.removeprefix(closing)))])


def _after_results(template: ChatTemplate, chat: Conversation, index: int) -> Turn:
    """The turn of a message that carries the results of earlier calls, which the template writes before its text."""
    history, message = chat.messages[:index], chat.messages[index]
    text = template.render(chat, [*history, message])
    before, is_shown, _ = template.render(chat, [*history, message | {"content": MARK}]).partition(MARK)
    if not (is_shown and text.startswith(before)):
        raise Refusal(f"{chat.place}: message {index + 1} cannot be told from its 'tool_responses'. {FIX}")
    return Turn(text, [(len(before), len(text.removesuffix(template.turn.trailer)))])


def _in_place(template: ChatTemplate, chat: Conversation, index: int) -> Turn:
    """The turn as it stands in the whole conversation: from its header up to the next end of a turn."""
    messages, turn = chat.messages, template.turn
    text = template.render(chat, messages)
    marked = [*messages[:index], messages[index] | {"content": MARK}, *messages[index + 1 :]]
    before, is_shown, _ = template.render(chat, marked).partition(MARK)
    if turn.header and turn.header in before:
        before = before[: before.rindex(turn.header) + len(turn.header)]
    start = len(before) + (len(turn.opening) if text.startswith(turn.opening, len(before)) else 0)
    ends = [
        at + len(each) for each in (turn.closing, turn.last_closing) if each and (at := text.find(each, start)) >= 0
    ]
    if not (is_shown and text.startswith(before) and (ends or index + 1 == len(messages))):
        raise Refusal(f"{chat.place}: message {index + 1} cannot be found in what the chat template writes. {FIX}")
    return Turn(text, [(start, min(ends, default=len(text)))])
