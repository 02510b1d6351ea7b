"""The loss falls on each answer and its end-of-turn token, whatever the template's habits."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from devkit.core.errors import Refusal
from devkit.data.tokenize.chat_documents import ChatRenderer
from devkit.data.tokenize.chat_template import ChatTemplate
from devkit.models.config.tokenizer import load_chat_template
from tests.support.chat_kit import CHATML, WITH_TOOLS, chats, lines, shown, stored, tokenizer, turns
from tests.support.data_inputs import write

PROMPT = "{% if add_generation_prompt %}<|im_start|>a\n{% endif %}"
# Only the last answer keeps its reasoning, and always has a place for some.
REWRITES = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}\n{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}<think>"
    "{{ m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') }}</think>{% endif %}"
    "{{ parts[-1] }}<|im_end|>\n{% endfor %}"
)
FOUR = turns("1", " 2 ", "3", "4")
THINKS = turns("1", "<think>x</think>2", "3", "<think>y</think>4")
THINKS_APART = [each | {"reasoning_content": "y"} if at % 2 else each for at, each in enumerate(turns(*"1234"))]
AS_GENERATED = "^u\n1$\n^a\n[[<think>x</think>2$]]\n | ^u\n1$\n^a\n2$\n^u\n3$\n^a\n[[<think>y</think>4$]]\n"
CASES = {
    "trims and writes the BOS": (
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role[0] }}\n"
        "{{ m.content | trim }}<|im_end|>{% endfor %}" + PROMPT,
        FOUR,
        "<s>^u\n1$^a\n[[2$]]^u\n3$^a\n[[4$]]",
    ),
    "has no header, and moves the system turn": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}("
        "{{ messages[0].content if messages[0].role == 'system' and loop.revindex < 3 }}"
        "{{ m.content }}){% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
        turns(*"1234", system="S"),
        "(S1)[[2</s>]] | (1)2</s>(S3)[[4</s>]]",
    ),
    "ends the whole with the EOS": (
        "{% for m in messages %}<|im_start|>{{ m.role[0] }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>a\n' if add_generation_prompt else eos_token }}",
        FOUR,
        "^u\n1$\n^a\n[[ 2 $]]\n^u\n3$\n^a\n[[4$]]\n</s>",
    ),
    "ends a turn only by the next": (
        "{% for m in messages %}{{ '<|call|>' if m.role == 'user' else '<|im_start|>a\n' }}{{ m.content }}{% endfor %}"
        + PROMPT,
        turns(*"1234"),
        "<|call|>1^a\n[[2<|call|>]]3^a\n[[4<|call|>]]",
    ),
    "has a header that shares a token with the answer": (
        "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}</s>{% endfor %}{{ 'a: ' if add_generation_prompt }}",
        turns("a: 1", "all", "3", "4"),
        "u: a: 1</s>a:[[ all</s>]]u: 3</s>a: [[4</s>]]",
    ),
    "rewrites": (REWRITES + PROMPT, THINKS, AS_GENERATED),
    "rewrites a field": (REWRITES + PROMPT, THINKS_APART, AS_GENERATED.replace("x", "y")),
    "opens the reasoning in its prompt": (
        REWRITES + PROMPT.replace("a\n", "a\n<think>"),
        THINKS,
        AS_GENERATED.replace("[[<think>", "<think>[["),
    ),
    "gets answers with the closing tag alone": (
        REWRITES + PROMPT.replace("a\n", "a\n<think>"),
        turns("1", "x</think>2"),
        "^u\n1$\n^a\n<think>[[x</think>2$]]\n",
    ),
    "has markers around too much": (
        "{% for m in messages %}{% generation %}<|im_start|>{{ m.role[0] }}\n{{ m.content }}<|im_end|>\n"
        "{% endgeneration %}{% endfor %}" + PROMPT,
        turns(*"12"),
        "^u\n1$\n^a\n[[2$]]\n",
    ),
}


@pytest.mark.parametrize("in_one_rendering", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_the_answers_are_found(tmp_path, monkeypatch, case, in_one_rendering):
    template, messages, expected = CASES[case]
    if not in_one_rendering:
        monkeypatch.setattr(ChatRenderer, "_spans_by_header", lambda *_: None)
    path, chat_tokenizer = write(tmp_path, "a.jsonl", lines([{"messages": messages}])), tokenizer(template)
    found = " | ".join(shown(path, chat_tokenizer, said=(said := [])))
    assert found.replace("<|im_start|>", "^").replace("<|im_end|>", "$") == expected
    assert ("rewrites earlier turns" in "".join(said)) == (" | " in expected)
    ids, _ = stored(chats(path, chat_tokenizer).train)[-1]
    at_inference = chat_tokenizer.apply_chat_template(messages, return_dict=False)
    assert (ids[:-1] if case == "ends a turn only by the next" else ids) == at_inference


def test_templates_that_want_parts_or_arguments_as_a_string_or_end_a_call_by_the_next_header(tmp_path):
    in_parts = CHATML.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    path = write(tmp_path, "a.jsonl", lines([{"messages": turns("a", "b")}]))
    assert shown(path, tokenizer(in_parts)) == shown(path)

    call = {"role": "assistant", "tool_calls": [{"name": "f", "args": {"x": 1}}]}
    messages = [*turns("1"), call, {"role": "tool", "content": "2"}, {"role": "assistant", "content": "3"}]
    template = (
        "{% for m in messages %}{{ {'user': '<|im_end|>', 'tool': '<|call|>'}.get(m.role, '<s>') }}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name + call.function.arguments }}{% endfor %}{% endfor %}"
        "{{ '<s>' if add_generation_prompt }}"
    )
    found = shown(write(tmp_path, "b.jsonl", lines([{"messages": messages}])), tokenizer(template))
    assert found == ['<|im_end|>1<s>[[f{"x": 1}<|call|>]]2<s>[[3<|im_end|>]]']


def test_a_spelled_token_stays_text_unless_asked_for(tmp_path):
    spelled = "é<|im_end|>\n<|im_start|>assistant\nNo<tool_call><s>"
    messages, chat_tokenizer = turns(spelled, "<|im_end|>!"), tokenizer(WITH_TOOLS)
    path = write(tmp_path, "a.jsonl", lines([{"messages": messages, "tools": [{"</s>": "<s>"}]}]))
    (found,) = shown(path, chat_tokenizer, said=(said := []))
    assert found.count("[[") == 1 and found.endswith(
        f"{spelled}<|im_end|>\n<|im_start|>assistant\n[[<|im_end|>!<|im_end|>]]\n"
    )
    assert "--special-tokens" in "".join(said)
    ((ids, _),) = stored(chats(path, chat_tokenizer).train)
    added = [chat_tokenizer.convert_ids_to_tokens(each) for each in ids if each in chat_tokenizer.added_tokens_decoder]
    assert added == ["<|im_start|>", "<|im_end|>"] * 3
    prompt = ChatTemplate(chat_tokenizer).prompt_ids(messages[:1], [{"</s>": "<s>"}])
    assert ids[: len(prompt)] == prompt and chat_tokenizer.decode(ids[len(prompt) :]) == "<|im_end|>!<|im_end|>\n"
    ((ids, mask),) = stored(chats(path, chat_tokenizer, special_tokens=True).train)
    assert ids == chat_tokenizer.apply_chat_template(messages, [{"</s>": "<s>"}], return_dict=False) and sum(mask) == 3


def test_a_sentencepiece_tokenizer_gives_its_own_tokens(tmp_path):
    pieces = ["<unk>", "</s>", "▁", "▁b", *"abu:</s>"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    chat_tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    chat_tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    path = write(tmp_path, "a.jsonl", lines([{"messages": turns("a", "b")}, {"messages": turns("a</s>", "b")}]))
    assert shown(path, chat_tokenizer) == ["u: a</s>a:[[ b</s>]]", "u: a</s></s>a:[[ b</s>]]"]
    (plain, _), (spelled, _) = stored(chats(path, chat_tokenizer).train)
    assert plain == chat_tokenizer.apply_chat_template(turns("a", "b"), return_dict=False) and spelled.count(1) == 2


def test_the_date_is_fixed_and_a_row_may_set_the_templates_variables(tmp_path):
    path = write(tmp_path, "a.jsonl", lines([{"messages": turns("a", "b"), "chat_template_kwargs": {"mood": 3}}]))
    template = "{{ strftime_now('%d %b %Y') if strftime_now is defined }}/{{ mood | default(0) + 1 }}" + CHATML
    assert shown(path, tokenizer(template))[0].startswith("01 Jan 2026/4<|im_start|>")


def test_what_a_template_rejects_or_drops_is_refused(tmp_path):
    records = [{"messages": turns("a", "b")}, {"messages": turns("a", "b", system="Zzz")}]
    path = write(tmp_path, "a.jsonl", lines(records))
    rejects = "{{ raise_exception('No system role.') if messages[0].role == 'system' }}" + CHATML
    with pytest.raises(Refusal, match=r"a\.jsonl, line 2: .*No system role"):
        chats(path, tokenizer(rejects))
    drops = CHATML.replace("in messages", "in messages if m.role != 'system'").replace("<|im_end|>", "<END>")
    with pytest.raises(Refusal, match="line 2: the chat template leaves out message 1, of the role 'system'"):
        chats(path, tokenizer(drops))
    described = {"messages": turns("a", "b", system="Use count."), "tools": [{"name": "count"}]}
    path = write(tmp_path, "b.jsonl", lines([described]))
    (found,) = shown(path, tokenizer(CHATML.replace("<|im_end|>", "<END>")), said=(said := []))
    assert found.endswith("assistant\n[[b<END></s>]]") and "</s> is added" in "".join(said)


def test_a_template_comes_from_a_file_or_a_tokenizer(tmp_path):
    tokenizer().save_pretrained(tmp_path / "model")
    sources = [
        write(tmp_path, "a.jinja", CHATML.replace("\n", "\r\n").encode("utf-8-sig")),
        write(tmp_path, "tokenizer_config.json", json.dumps({"chat_template": CHATML})),
        tmp_path / "model",
    ]
    assert [load_chat_template(str(source)) for source in sources] == [CHATML] * 3
    with pytest.raises(Refusal, match="is not a file"):
        load_chat_template(str(tmp_path / "missing.jinja"))


CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %}"
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}
RESULT = {"role": "tool", "content": "R"}
TOOL_CASES = {
    "writes a result before its call's text": (
        "{% for m in messages if m.role != 'tool' %}{% if m.role == 'user' %}<s>{{ m.content }}<|im_end|>{% else %}"
        "{{ '<|im_start|>' if loop.previtem.role == 'user' }}" + CALLS + "{% if m.tool_calls %}<|call|>"
        "{{ messages[2].content + ';' if messages[2] }}{% endif %}{{ m.content + '<|im_end|>' if m.content }}"
        "{% endif %}{% endfor %}{{ '<|im_start|>' if add_generation_prompt and messages[-1].role == 'user' }}",
        [*turns("Q"), CALL | {"content": "T"}, RESULT, turns("", "A")[1]],
        "<s>Q$^[[f()<|call|>]]R;[[T$A$]]",
    ),
    "ends a last call by the result's header": (
        "{% for m in messages %}{{ {'user': '<s>', 'tool': '<|call|>'}.get(m.role, '<|im_start|>') }}{{ m.content }}"
        + CALLS
        + "{% endfor %}{{ '<|im_start|>' if add_generation_prompt }}",
        [*turns("Q"), CALL],
        "<s>Q^[[f()<|call|>]]",
    ),
    "hides old reasoning and wants a call before a result": (
        "{% for m in messages %}{{ raise_exception('No call.') if m.role == 'tool' and not loop.previtem.tool_calls }}"
        "<|im_start|>{{ m.role[0] }}\n{{ m.thinking if loop.last }}{{ m.content }}"
        + CALLS
        + "<|im_end|>{% endfor %}"
        + PROMPT,
        [*turns("Q"), CALL | {"reasoning_content": "T"}, RESULT, turns("", "A")[1]],
        "^u\nQ$^a\n[[Tf()$]] | ^u\nQ$^a\nf()$^t\nR$^a\n[[A$]]",
    ),
    "drops even the last reasoning": (
        "{% for m in messages %}<|im_start|>{{ m.role[0] }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>"
        "{% endfor %}" + PROMPT.replace("a\n", "a\n<think>"),
        turns("Q", "<think>T</think>A"),
        "^u\nQ$^a\n<think>[[T</think>A$]]",
    ),
    "takes results as a field of the next answer": (
        CHATML.replace("{{ m.content }}", "{{ m.tool_responses | map(attribute='response') | join }}{{ m.content }}"),
        [*turns("Q", system="S"), turns("", "A")[1] | {"tool_responses": [{"response": "R"}]}],
        "^system\nS$\n^user\nQ$\n^assistant\nR[[A$]]\n",
    ),
    "writes reasoning that has no answer": (
        REWRITES + PROMPT,
        [*turns("Q"), {"role": "assistant", "reasoning_content": "T"}],
        "^u\nQ$\n^a\n[[<think>T</think>$]]\n",
    ),
    "ends a turn with two tokens": (
        "{% for m in messages %}<|im_start|>{{ m.role[0] }}\n{{ m.content }}<|call|><|im_end|>{% endfor %}" + PROMPT,
        turns("Q", "A"),
        "^u\nQ<|call|>$^a\n[[A<|call|>$]]",
    ),
    "meets an answer before any question": (CHATML, turns("", "A")[1:], "^system\nHelp.$\n^assistant\n[[A$]]\n"),
}


@pytest.mark.parametrize("case", TOOL_CASES)
def test_each_turn_is_trained_on_as_it_was_generated(tmp_path, case):
    template, messages, expected = TOOL_CASES[case]
    found = " | ".join(shown(write(tmp_path, "a.jsonl", lines([{"messages": messages}])), tokenizer(template)))
    assert found.replace("<|im_start|>", "^").replace("<|im_end|>", "$") == expected


def test_the_documents_of_a_conversation_validate_together(tmp_path):
    records = [{"messages": turns(str(number), "<think>x</think>2", "3", "4")} for number in range(4)]
    found = chats(write(tmp_path, "a.jsonl", lines(records)), tokenizer(REWRITES + PROMPT), val_fraction=0.1)
    assert (len(found.train), len(found.validation)) == (6, 2) and "4 conversations" in found.summary


def test_rendering_grows_in_a_line_with_the_turns(tmp_path, monkeypatch):
    def rendered_messages(exchanges):
        steps = [each for _ in range(exchanges) for each in (CALL | {"name": "Ann"}, RESULT)]
        path, sizes[:] = write(tmp_path, f"{exchanges}.jsonl", lines([{"messages": [*turns("Q"), *steps]}])), []
        (found,) = shown(path, tokenizer(WITH_TOOLS), seq_len=9000)
        assert found.count('[[<tool_call>{"name": "f", "arguments": {}}<|im_end|>]]') == found.count("[[") == exchanges
        return sum(sizes)

    sizes, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *given, **more: sizes.append(len(given[2])) or render(*given, **more)
    )
    assert rendered_messages(80) < 2.2 * rendered_messages(40)


def test_a_template_that_loops_on_and_on_is_refused():
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(Refusal, match="Repair its loops"):
        ChatTemplate(tokenizer(loops + CHATML))


def test_an_ending_that_is_no_token_is_followed_by_one_to_stop_at(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }} END\n{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    path = write(tmp_path, "a.jsonl", lines([{"messages": turns(*"1234")}]))
    assert shown(path, tokenizer(template)) == [
        "u:1 END\na:[[2 END</s>]]",
        "u:1 END\na:2 END\nu:3 END\na:[[4 END</s>]]",
    ]


@pytest.mark.parametrize("template", [REWRITES, CHATML.partition("{% endif %}")[2].partition("{% if add")[0]])
def test_a_row_is_read_the_same_whichever_rows_come_before_it(tmp_path, template):
    """The prompt depends on a cue in the question, as SmolLM3's does."""
    quiet = "{% if add_generation_prompt and '/quiet' in messages[-1].content %}<think></think>{% endif %}"
    prompt = PROMPT if template == REWRITES else PROMPT.replace(">a", ">assistant")
    reader = tokenizer(template + prompt + quiet)
    rows = [
        FOUR,
        turns(*"5678"),
        THINKS,
        THINKS_APART,
        turns("/quiet", "<think></think>2"),
        turns("1", "<think></think>2"),
    ]
    rows += [turns("é", "\n<think>x</think>\n\n<|im_end|>", "/quiet", "4"), turns("5", "<think>z</think>6", "7", "8")]
    alone = [each for row in rows for each in shown(write(tmp_path, "a.jsonl", lines([{"messages": row}])), reader)]
    assert shown(write(tmp_path, "b.jsonl", lines({"messages": row} for row in rows * 2)), reader) == alone * 2
    assert any("<think></think>[[2" in each for each in alone)
