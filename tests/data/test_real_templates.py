"""Every chat template in trl's package, held to a rule that uses transformers' rendering alone.

Each text in a conversation is a word of its own, so it can be seen where each is trained on.
"""

import importlib.util
import itertools
import json
import re
from collections import Counter
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from devkit.core.errors import Refusal
from devkit.models.config.tokenizer import byte_vocabulary
from tests.support.chat_kit import chats, lines, stored
from tests.support.data_inputs import write

pytestmark = pytest.mark.slow
TOKEN = re.compile(r"<[|\uff5c/]?[A-Za-z][\w\u2581 :-]*[|\uff5c]?>|\[/?[A-Z][A-Z_]+\]|\[gMASK\]")
WORD = re.compile(r"Zq[a-z]+\d+z")
OWN = ("Zqsays", "Zqthinks", "Zqargument")  # what the model writes. The rest is given to it.
PROPERTIES = {"what": {"type": "string", "description": "A thing."}}
TOOL = {"name": "count", "description": "Zqdescribes0z", "parameters": {"type": "object", "properties": PROPERTIES}}


def ask(n):
    return {"role": "user", "content": f"Zqasks{n}z"}


def answer(n, thinks=None):
    message = {"role": "assistant", "content": f"Zqsays{n}z"}
    if thinks == "inline":
        return message | {"content": f"<think>\nZqthinks{n}z\n</think>\n\nZqsays{n}z"}
    return message | ({thinks: f"Zqthinks{n}z"} if thinks else {})


def use_tool(n, **fields):
    call = {
        "type": "function",
        "id": f"call{n:05}",
        "function": {"name": "count", "arguments": {"what": f"Zqargument{n}z"}},
    }
    result = {"role": "tool", "name": "count", "tool_call_id": call["id"], "content": f"Zqreturns{n}z"}
    return [{"role": "assistant", "content": "", "tool_calls": [call]} | fields, result]


def conversations(key):
    """`key` is that under which the template takes reasoning."""
    return {
        "plain": [ask(1), answer(1)],
        "system": [{"role": "system", "content": "Zqorders0z"}, ask(1), answer(1), ask(2), answer(2)],
        "multi-turn": [ask(1), answer(1), ask(2), answer(2), ask(3), answer(3)],
        "long": [each for n in range(11) for each in (ask(n), answer(n))],
        "reasoning": [ask(1), answer(1, key), ask(2), answer(2, key)],
        "inline reasoning": [ask(1), answer(1, "inline"), ask(2), answer(2, "inline")],
        "tool": [ask(1), *use_tool(1), answer(2), ask(3), answer(3)],
        "tool, last": [ask(1), use_tool(1)[0]],
        "tool with text": [ask(1), *use_tool(1, content="Zqsays1z"), answer(2)],
        "tool with reasoning": [ask(1), *use_tool(1, **{key: "Zqthinks1z"}), answer(2, key), ask(3), answer(3, key)],
        "tool, long": [ask(0), *(each for n in range(10) for each in use_tool(n)), answer(10)],
    }


def tokenizer_for(template):
    backend = Tokenizer(models.BPE(byte_vocabulary(), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*TOKEN.findall(template), "<bos>", "<eos>", "<|user|>", "<|assistant|>"}))
    made = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>")
    made.chat_template = re.sub(r"strftime_now\([^)]*\)", "'today'", template)
    return made


def renderer(tokenizer, messages, tools):
    """transformers' text of the first messages, in the first spelling of calls and text that the template takes."""

    def spelled(message, in_json, null, parts):
        if "tool_calls" in message:
            (call,) = message["tool_calls"]
            function = call["function"] | ({"arguments": json.dumps(call["function"]["arguments"])} if in_json else {})
            message = message | {"tool_calls": [call | {"function": function}]}
            message |= {"content": None} if null and not message["content"] else {}
        return message | {"content": [{"type": "text", "text": message["content"] or ""}]} if parts else message

    def attempt(count, prompts, *spelling):
        given = [spelled(each, *spelling) for each in messages[:count]]
        try:
            return tokenizer.apply_chat_template(given, tools, tokenize=False, add_generation_prompt=prompts)
        except Exception:
            return ""

    spellings = [(in_json, null, parts) for parts, in_json, null in itertools.product([False, True], repeat=3)]
    best = max(spellings, key=lambda each: len(set(WORD.findall(attempt(None, False, *each)))))
    return lambda count=None, prompts=False: attempt(count, prompts, *best)


def trained_runs(tokenizer, rows):
    """For each run of trained tokens, the text before it and its own."""
    for ids, mask in stored(rows):
        at = 0
        for is_trained, run in itertools.groupby(mask):
            size = len(list(run))
            if is_trained:
                yield tokenizer.decode(ids[:at]), tokenizer.decode(ids[at : at + size])
            at += size


def check(folder, tokenizer, messages):
    """The outcome, if it follows the rule."""
    tools = [{"type": "function", "function": TOOL}] if any("tool_calls" in each for each in messages) else None
    if tools and "Zqdescribes" not in renderer(tokenizer, messages[:1], tools)():
        tools = None
    render = renderer(tokenizer, messages, tools)
    answers = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    written = set(WORD.findall("".join(render(at, True) + render(at + 1) for at in answers)))
    needed = {word for word in WORD.findall(json.dumps(messages)) if not word.startswith(("Zqsays", "Zqthinks"))}
    try:
        path = write(folder, "a.jsonl", lines([{"messages": messages, "tools": tools}]))
        rows = chats(path, tokenizer, vocab_size=len(tokenizer), seq_len=20_000).train
    except Refusal as refusal:
        assert not render() or needed - written, refusal
        return "refused: drops a message" if render() else "refused: transformers fails"
    assert not needed - written, "A dropped message was not refused."
    runs = list(trained_runs(tokenizer, rows))
    trained = Counter(WORD.findall(" ".join(text for _, text in runs)))
    assert all(word.startswith(OWN) and times == 1 for word, times in trained.items()), runs
    assert {word for word in written if word.startswith(OWN)} <= trained.keys(), runs
    asking = render(answers[0] + 2).partition("Zqasks")[0]
    for index in answers:
        prompt, answered, own = render(index, True), render(index + 1), WORD.findall(json.dumps(messages[index]))
        before, text = next(run for run in runs if any(word in run[1] for word in own))
        seen = before + text[: min(text.index(word) for word in own if word in text)]
        assert WORD.findall(seen) == WORD.findall(prompt), "It does not follow what the model saw."
        assert text.endswith(tuple(tokenizer.added_tokens_encoder)), text
        if "tool_calls" in messages[index]:
            assert TOKEN.findall(text)[-1] != TOKEN.findall("<none>" + asking)[-1] or answered.rstrip().endswith(
                text
            ), text
        has_same_words = WORD.findall(text) == WORD.findall(answered[len(prompt) :])
        if answered.startswith(prompt) and has_same_words:
            assert before == prompt, (before, prompt)
            left_out, added = answered.removeprefix(prompt + text), text.removeprefix(answered[len(prompt) :].rstrip())
            is_whole = left_out.strip() in ("", "<eos>") or prompt.endswith(left_out) or TOKEN.fullmatch(added.strip())
            if not is_whole:  # Only a call may end otherwise: as it does when its result follows.
                with_result = renderer(tokenizer, [*messages[: index + 1], use_tool(1)[1]], tools)()
                assert "tool_calls" in messages[index] and with_result.startswith(before + text), (text, answered)
    return "trained in one document" if len(rows) == 1 else "trained in several"


def test_every_template_of_trl_trains_what_the_model_generates(tmp_path):
    found = importlib.util.find_spec("trl") or pytest.skip("trl is not installed")
    paths, outcomes, failures = sorted(Path(found.origin).parent.rglob("*.jinja")), Counter(), []
    for path in paths:
        template = path.read_text("utf-8")
        key = "thinking" if "reasoning_content" not in template and ".thinking" in template else "reasoning_content"
        tokenizer = tokenizer_for(template)
        for name, messages in conversations(key).items():
            try:
                outcomes[check(tmp_path, tokenizer, messages)] += 1
            except (AssertionError, StopIteration) as error:
                failures.append(f"{path.stem}, {name}: {str(error)[:600]}")
    print(len(paths), "templates:", dict(outcomes))
    assert paths and not failures, "\n".join(failures)
