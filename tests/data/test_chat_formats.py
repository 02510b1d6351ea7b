"""Every way to write a conversation, in every kind of file, gives the same tokens and the same mask."""

import csv
import gzip
import io
import json
import re
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.data.corpus import is_tokenised
from devkit.data.sampling.conversation_rows import Answers, Conversations
from devkit.data.store import cache
from devkit.data.store.cache_entry import Entry
from tests.support import harness
from tests.support.chat_kit import CHATML, WITH_TOOLS, by_hand, chats, in_rows, lines, shown, stored, tokenizer, turns
from tests.support.data_inputs import jsonl, write
from tests.support.data_kit import corpus, packed, stream

PAIRS = [("Why?\n\nSo", 'It is, "é".'), ("007", "NA"), ("Sum", "42")]
EXPECTED = [by_hand(tokenizer(), turns(*pair)) for pair in PAIRS]


def _parts(text):
    return [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}]


def _labelled(question, answer):
    ids, mask = by_hand(tokenizer(), turns(question, answer))
    labels = [token if is_trained else -100 for token, is_trained in zip(ids, mask, strict=True)]
    return {"input_ids": [0, *ids], "labels": [0, *labels], "attention_mask": [0] + [1] * len(ids)}


SHAPES = {
    "messages": lambda q, a: {"id": 1, "prompt": q, "messages": turns(q, a)},
    "parts": lambda q, a: {"messages": turns(_parts(q), _parts(a))},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "strings": lambda q, a: {"Prompt": q, "Completion": a},
    "lists": lambda q, a: {"prompt": turns(q, a)[:1], "completion": turns(q, a)[1:]},
    "alpaca": lambda q, a: {"instruction": q.partition("\n\n")[0], "input": q.partition("\n\n")[2], "output": a},
    "labels": _labelled,
}


def _table(records, delimiter, spell):
    out = io.StringIO()
    rows = [[cell if isinstance(cell, str) else spell(cell) for cell in record.values()] for record in records]
    csv.writer(out, delimiter=delimiter).writerows([records[0], *rows])
    return out.getvalue()


def containers(folder, records):
    table = pa.Table.from_pylist(records)
    texts = {
        "a.jsonl": lines(records) + "\n",
        "a.jsonl.gz": gzip.compress(lines(records).encode()),
        "a.json": json.dumps(records, indent=1),
        "wrapped.json": json.dumps({"version": 1, "data": records}),
        "columns.json": json.dumps(table.to_pydict()),
        "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in table.to_pydict().items()}),
        "a.csv": _table(records, ",", json.dumps),
        "titled.csv": "Chats\n\n" + _table(records, ";", repr),
        "a.tsv": _table(records, "\t", json.dumps),
    }
    yield from (write(folder, name, text) for name, text in texts.items())
    pq.write_table(table, folder / "a.parquet")
    with pa.ipc.new_stream(folder / "a.arrow", table.schema) as writer:
        writer.write(table)
    datasets.Dataset(table).save_to_disk(folder / "saved")
    yield from (folder / name for name in ("a.parquet", "a.arrow", "saved"))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_in_every_container(tmp_path, shape):
    records, chat_tokenizer = [SHAPES[shape](*pair) for pair in PAIRS], tokenizer()
    for path in containers(tmp_path, records):
        assert stored(chats(path, chat_tokenizer).train) == EXPECTED, path.name
    assert stored(chats(write(tmp_path, "one.jsonl", lines(records[:1]))).train) == EXPECTED[:1]
    assert is_tokenised(Settings(data=str(tmp_path / "a.parquet"))) == (shape == "labels")


def test_a_dataset_repository_and_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    records = [SHAPES["sharegpt"](*pair) for pair in PAIRS]
    write(tmp_path / "repo", "README.md", "---\nconfigs:\n- config_name: en\n  data_files: en/*.jsonl\n---\n")
    write(tmp_path / "repo", "en/a.jsonl", lines(records[:2]))
    last = write(tmp_path, "b.jsonl", lines([_labelled(*PAIRS[2])]))
    assert stored(chats([tmp_path / "repo", last], data_config="en").train) == EXPECTED
    assert stored(chats([tmp_path / "repo/en/a.jsonl", last]).train) == EXPECTED


def _tool_use(name, arguments):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    messages = [*turns("Q"), call, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "A"}]
    return {"messages": messages, "tools": [{"name": name, "takes": {key: 1 for key in "ab" if key in arguments}}]}


def _tool_use_shown(name, key):
    return (
        f'<|im_start|>tools\n[{{"name": "{name}", "takes": {{"{key}": 1}}}}]<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n'
        f'<|im_start|>assistant\n[[<tool_call>{{"name": "{name}", "arguments": {{"{key}": 2.5}}}}<|im_end|>]]\n'
        "<|im_start|>tool\n7<|im_end|>\n<|im_start|>assistant\n[[A<|im_end|>]]\n"
    )


def test_tool_calls_keep_their_numbers_and_get_no_other_rows_fields(tmp_path):
    records, chat_tokenizer = [_tool_use("f", {"a": 2.5}), _tool_use("g", {"b": 2.5})], tokenizer(WITH_TOOLS)
    expected = [_tool_use_shown("f", "a"), _tool_use_shown("g", "b")]
    paths = [write(tmp_path, "a.jsonl", lines(records)), write(tmp_path, "a.csv", _table(records, ",", json.dumps))]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "nulls.parquet")
    encoded = {name: [[json.dumps(item) for item in record[name]] for record in records] for name in records[0]}
    as_json = {name: pa.array(cells).cast(pa.list_(pa.json_())) for name, cells in encoded.items()}
    pq.write_table(pa.table(as_json), tmp_path / "json.parquet")
    as_openai = [_tool_use("f", '{"a": 2.5}'), _tool_use("g", '{"b": 2.5}')]
    paths += [tmp_path / "nulls.parquet", tmp_path / "json.parquet", write(tmp_path, "b.jsonl", lines(as_openai))]
    for path in paths:
        assert shown(path, chat_tokenizer) == expected, path.name
    said = [
        ("human", "Q"),
        ("function_call", '{"name": "f", "arguments": {"a": 2.5}}'),
        ("observation", "7"),
        ("gpt", "A"),
    ]
    shared = {
        "conversations": [{"from": who, "value": text} for who, text in said],
        "tools": json.dumps(records[0]["tools"]),
    }
    assert shown(write(tmp_path, "c.jsonl", lines([shared])), chat_tokenizer) == expected[:1]


def test_which_answers_are_trained_on(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{ 'a:' * add_generation_prompt }}"
    )
    weighted = turns("1", "2", "3", "4")
    weighted[1]["weight"] = 0
    records = [
        {"messages": weighted},
        {"prompt": turns("1", "2", "3"), "completion": "4"},
        {"system": "0", "history": [["1", "2"]], "instruction": "3", "output": 4},
        {"messages": turns("1", "", "3", "4")},
        {"messages": [each | {"train": each["content"] == "4"} for each in turns(*"1234")]},
    ]
    path = write(tmp_path, "a.jsonl", lines([*records, {}, {"messages": []}]))
    last_only = "u:1</s>a:2</s>u:3</s>a:[[4</s>]]"
    others = ["s:0</s>u:1</s>a:[[2</s>]]u:3</s>a:[[4</s>]]", "u:1</s>a:</s>u:3</s>a:[[4</s>]]"]
    assert shown(path, tokenizer(template), said=(said := [])) == [last_only, last_only, *others, last_only]
    assert "skipped 2 empty" in said[-1] and "Some answers are empty" in "".join(said)
    assert shown(path, tokenizer(template), train_on="all")[0] == "u[[:1</s>a:2</s>u:3</s>a:4</s>]]"


_PEOPLE, _CHAT = '[{"name": "Ann", "role": "CEO"}]', json.dumps(turns("c", "d"))
_PREFERENCE = lines([{"prompt": turns("a"), "chosen": turns("a", "b")[1:], "rejected": turns("a", "c")[1:]}])
_AS_NUMPY = _table([{"messages": str(np.array(turns(text, "} {")))} for text in ("a", "a" * 80)], ",", str)


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.jsonl", lines({"prompt": "a", "completion": each} for each in (_PEOPLE, _CHAT)), None, [_PEOPLE, _CHAT]),
        ("a.csv", "prompt,completion,response\na,,b\nprompt,completion,response\na,c,\n", None, ["b", "c"]),
        ("a.jsonl", _PREFERENCE, "chosen", ["b"]),
        ("a.json", json.dumps([turns("a", "b"), turns("a", "c")]), None, ["b", "c"]),
    ],
    ids=["answers in JSON", "blank cells and a second header", "a prompt beside the named answer", "bare lists"],
)
def test_files_as_people_have_them(tmp_path, name, content, column, expected):
    found = shown(write(tmp_path, name, content), text_column=column)
    assert [each.partition("user\n")[2] for each in found] == [
        f"a<|im_end|>\n<|im_start|>assistant\n[[{answer}<|im_end|>]]\n" for answer in expected
    ]


def test_a_csv_file_that_pandas_made_of_parquet(tmp_path):
    expected = [by_hand(tokenizer(), turns(text, "} {")) for text in ("a", "a" * 80)]
    assert stored(chats(write(tmp_path, "a.csv", _AS_NUMPY)).train) == expected


def test_every_column_of_a_conversation_is_read_or_named(tmp_path):
    record = {"prompt": "a", "context": "c", "response": "b", "system_prompt": "Be."}
    (found,) = shown(write(tmp_path, "a.jsonl", lines([record])))
    assert "system\nBe." in found and "user\na\n\nc<|im_end|>" in found
    chats(write(tmp_path, "d.jsonl", lines([{"prompt": "a", "messages": turns("a", "b")}])), said=(said := []))
    assert "'prompt' is left out of conversations that are read from 'messages'" in "".join(said)
    in_strings = write(tmp_path, "a.csv", _AS_NUMPY.replace("messages", "dialogue"))
    assert "[[} {<|im_end|>]]" in shown(in_strings, text_column="dialogue")[0]
    with pytest.raises(Refusal, match=r"preference data.*devkit dpo"):
        chats(write(tmp_path, "b.jsonl", _PREFERENCE))
    with pytest.raises(Refusal, match="holds single messages"):
        chats(write(tmp_path, "c.jsonl", lines([turns("a", "b")] * 2)))


def test_without_a_template_a_completion_follows_its_prompt(tmp_path):
    path = write(tmp_path, "a.jsonl", lines([{"prompt": "2+2</s>=", "completion": " 4"}]))
    bare = tokenizer(None)
    assert shown(path, bare) == ["<s>2+2</s>=[[ 4</s>]]"]
    assert stored(chats(path, bare).train)[0][0].count(bare.eos_token_id) == 1
    with pytest.raises(Refusal, match="--chat-template"):
        chats(write(tmp_path, "b.jsonl", lines([{"messages": turns("a", "b")}])), bare)


GOOD = {"messages": turns("a", "b")}


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"messages": "Hello"}, "'messages' is not valid JSON"),
        ({"messages": {"role": "user"}}, "not a list of messages"),
        ({"messages": ["Hello"]}, "message 1 is 'Hello'"),
        ({"messages": [{"content": "a"}]}, "message 1 has no 'role'"),
        ({"messages": turns("a", None)}, "message 2 has no 'content'"),
        ({"messages": turns("a", {"b": 1})}, "message 2 holds a dict"),
        ({"messages": turns([{"type": "image"}], "b")}, "part of type 'image'"),
        ({"messages": [*turns("a"), {"role": "asistant", "content": "b"}]}, "the role 'asistant'"),
        ({"messages": [{"role": "assistant", "content": "b", "weight": 0.5}]}, "weight 0.5"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool call without a 'name'"),
        (_tool_use("f", "{cut"), "'arguments' is not valid JSON"),
        (_tool_use("lookup", {}), "does not write the 'tools'"),
        ({"messages": turns("a"), "response": "b"}, "'response' cannot be joined"),
        ({"messages": [*turns("a"), {"role": "assistant", "content": "b", "mask": 1}]}, "has 'mask'"),
        ({"messages": [{"role": "user", "content": "a", "images": ["x"]}]}, "has 'images'"),
        (GOOD | {"label": -1}, "'label' is -1"),
        ({"messages": [{"role": "assistant", "content": "b", "label": False}]}, "has the 'label' False"),
        ({"messages": turns("a", [{"type": "thinking", "thinking": "b", "train": False}])}, "marks a 'thinking' part"),
        ({"input_ids": [1, 2], "labels": [1, 2], "label": "rejected"}, "'label' is rejected"),
        (GOOD | {"weight": 2}, "the row has the weight 2"),
        (_tool_use("lookup", {}) | {"tools": None}, "leaves out message 2's tool call"),
        ({"prompt": _tool_use("A", {})["messages"][:3], "completion": "A"}, "leaves out message 2's tool call"),
        ({"text": "plain"}, "needs 'messages'.* has 'text'"),
        ({"prompt": "a", "completion": None}, "has 'prompt'"),
        ({"input_ids": [1, 2], "labels": [2]}, "has 2 values, but 'labels' has 1"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "label 1 is 2 where the token is 1.*not shifted"),
        ({"input_ids": [1, 2.5], "labels": [1, 2]}, "not a list of whole numbers"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, record, said):
    with pytest.raises(Refusal, match=f"a.jsonl, line 4: .*{said}"):
        chats(write(tmp_path, "a.jsonl", lines([GOOD] * 3 + [record])))


def test_other_containers_name_the_place_too(tmp_path):
    for path in containers(tmp_path, [GOOD, GOOD, {"messages": turns("a", None)}]):
        with pytest.raises(Refusal, match=f"{path.name}, (line (3|4|6|26)|row 3|record 3): message 2"):
            chats(path)


def test_text_and_conversations_go_through_a_mix(tmp_path):
    paths = [write(tmp_path, "a.jsonl", lines([GOOD])), write(tmp_path, "b.txt", "Some text")]
    with pytest.raises(Refusal, match="through --mix"):
        chats(paths)


def test_a_text_beside_a_conversation_is_read_only_without_a_template_or_when_named(tmp_path):
    records = [{"text": "one", "instruction": "a", "output": "b", "best": turns("c", "d")}] * 2
    for path in containers(tmp_path, records):
        text = chats(path, text_column="text", seq_len=1)
        assert not text.conversations
        assert "[[b<|im_end|>]]" in shown(path, said=(said := []))[0] and "--text-column text" in "".join(said)
        if path.suffix in (".jsonl", ".parquet", ""):
            assert "[[d<|im_end|>]]" in shown(path, text_column="best")[0]
            assert stream(corpus(path, said=(said := [])).train) == packed(["one"] * 2), "It has no template."
            assert "--chat-template" in "".join(said)
    log = write(tmp_path, "log.json", json.dumps({"messages": [{"from": "Ann", "text": "one"}] * 2}))
    assert stream(corpus(log).train) == packed(["one"] * 2)


def test_the_cache_follows_the_template_and_is_repaired(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVKIT_CACHE", str(tmp_path / "cache"))
    path, text = write(tmp_path, "a.jsonl", lines([GOOD])), write(tmp_path, "b.txt", "Some text")

    def tokenises(data, template=CHATML, **options):
        chats(data, tokenizer(template), said=(said := []), **options)
        return any("Tokenising" in line for line in said)

    assert tokenises(path) and not tokenises(path, train_on="all", packing=False, seq_len=50)
    (answers,) = tmp_path.glob("cache/tokens-v4/*/answers.bin")
    answers.write_bytes(bytes(16))
    assert tokenises(path) and stored(chats(path).train) == [by_hand(tokenizer(), GOOD["messages"])]
    assert tokenises(path, WITH_TOOLS)
    assert tokenises(text, seq_len=2) and not tokenises(text, WITH_TOOLS, seq_len=2)


def _store(tmp_path, monkeypatch, fixture, number):
    monkeypatch.setenv("DEVKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "key_of", lambda *_: "entry")  # A key holds the file's change time.
    return shutil.copytree(harness.ROOT / "tests/fixtures" / fixture, tmp_path / f"tokens-v{number}/entry")


def test_a_stored_entry_of_format_4_opens(tmp_path, monkeypatch):
    _store(tmp_path, monkeypatch, "format-4/token-cache", 4)
    found = shown(write(tmp_path, "a.jsonl", "It is not read."), train_on="all")
    kept = chats(tmp_path / "a.jsonl").split().trained.hashes
    monkeypatch.undo()
    today = chats(write(tmp_path, "b.jsonl", lines([{"messages": turns(*"1234")}]))).split().trained.hashes
    assert kept.tolist() == today.tolist() and len(kept) == 2  # the conversation, and its first exchange
    assert [text.count("[[") for text in found] == [1, 1] and found[1].startswith(
        "<|im_start|>u\n1<|im_end|>\n<|im_start|>a\n[[2"
    )


def test_conversations_of_format_3_open_but_never_give_their_masks(tmp_path, monkeypatch):
    folder = _store(tmp_path, monkeypatch, "format-3/token-cache", 3)
    entry = Entry(folder, cache.read_manifest(folder), "a.jsonl")
    file = entry.open(in_full=True)
    assert stored(Conversations(file, 400, entry.bounds(file), Answers(entry.answers(file)), False)) == EXPECTED
    assert stored(chats(write(tmp_path, "a.jsonl", lines([GOOD]))).train) == [by_hand(tokenizer(), GOOD["messages"])]


def test_text_of_format_3_is_not_tokenised_again(tmp_path, monkeypatch):
    _store(tmp_path, monkeypatch, "format-3/token-cache-text", 3)
    assert stream(corpus(write(tmp_path, "a.json", "It is not read.")).train) == packed(["one", "two"])


def _trained(path, **options):
    return [re.findall(r"\[\[(.*?)\]\]", text.replace("<|im_end|>", "$")) for text in shown(path, **options)]


def test_other_trainers_marks_leave_text_out_of_the_loss(tmp_path):
    marks = [{"train": "false"}, {"step_loss_mask": 0}, {"loss_weight": 0.0}, {"masked": True}, {"training": "No"}]
    parts = [{"type": "text", "text": text, "train": text != " WRONG."} for text in ("So", " WRONG.", " No.")]
    ranges = [{"begin_offset": 0, "end_offset": 1, "train": True}, {"begin_offset": 9, "end_offset": 12, "train": True}]
    marks += [{"content": parts[1:2]}, {"content": parts}, {"content": "So WRONG. No.", "train_detail": ranges}]
    records = [{"messages": [*turns("a"), turns("a", "WRONG.")[1] | mark, *turns("b", "c")]} for mark in marks]
    path = write(tmp_path, "a.jsonl", lines([*records, GOOD | {"weight": 0}, GOOD | {"weight": "1", "label": True}]))
    assert _trained(path) == [*[["c$"]] * 6, *[["So ", " No.$", "c$"]] * 2, [], ["b$"]]


@pytest.mark.parametrize(
    ("beside", "said"),
    [
        ({"label": False}, "'label' is .*not wanted"),
        ({"chosen": {"from": "gpt", "value": "c"}}, "has 'chosen'.*--text-column chosen"),
        ({"images": ["otter.png"]}, "has 'images'"),
    ],
)
def test_a_row_that_means_something_else_is_refused_in_every_container(tmp_path, beside, said):
    for path in containers(tmp_path, [GOOD | beside] * 2):
        with pytest.raises(Refusal, match=said):
            chats(path)


def test_the_chosen_answers_of_preference_data_follow_their_history(tmp_path):
    record = {"conversations": turns(*"abc"), "chosen": turns("", "d")[1], "rejected": turns("", "e")[1]}
    assert _trained(write(tmp_path, "a.jsonl", lines([record] * 2)), text_column="chosen") == [["d$"]] * 2


def test_a_loss_mask_beside_token_ids_is_read(tmp_path):
    path = write(tmp_path, "a.jsonl", lines([{"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}] * 2))
    assert stored(chats(path).train) == [([1, 2, 3], [False, False, True])] * 2


@pytest.mark.parametrize("special_tokens", [False, True])
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_rendered_conversation_is_one_document_with_one_bos(tmp_path, name, special_tokens):
    chat_tokenizer = tokenizer("{{ bos_token }}" + CHATML.replace("<|im_end|>\n", "<|im_end|>"), eos="<|im_end|>")
    texts = [chat_tokenizer.apply_chat_template(turns(*each), tokenize=False) for each in ("ab", "cdef")]
    expected = [chat_tokenizer.encode(text, add_special_tokens=False) for text in texts]
    path = write(tmp_path, name, "".join(texts) if name == "a.txt" else jsonl([texts[0], texts[1].removeprefix("<s>")]))
    rows = chats(path, chat_tokenizer, special_tokens=special_tokens, seq_len=sum(map(len, expected)) - 1).train
    assert stream(rows) == expected[0] + expected[1]
    assert [ids for ids, _ in in_rows(rows)[0]] == [expected[0], expected[1][:-1]]
    assert (
        chats(path, chat_tokenizer, special_tokens=special_tokens, packing=False).train.count_targets([0])
        == len(expected[0]) - 1
    )
