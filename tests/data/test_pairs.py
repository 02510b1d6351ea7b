"""Preference pairs: the forms that people have them in, their tokens and their rows."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pandas
import pytest

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.data.show import show_examples
from devkit.run.conversations import ConversationChoices
from tests.support import chat_kit, objectives_kit
from tests.support.chat_kit import turns

HISTORY = turns("Hi", "Yes?", "Sky?", system="Be.")
BLUE, GREEN = ({"role": "assistant", "content": text} for text in ("Blue.", "Green"))
PROMPT = (
    "<|im_start|>system\nBe.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes?<|im_end|>\n"
    "<|im_start|>user\nSky?<|im_end|>\n<|im_start|>assistant\n"
)
SPEAKERS = [{"from": who, "value": text} for who, text in (("human", "Hi"), ("gpt", "Yes?"), ("human", "Sky?"))]
WHOLE = {"chosen": [*HISTORY, BLUE], "rejected": [*HISTORY, GREEN]}
TEXTS = {"chosen": "Blue.", "rejected": "Green"}
FORMS = {
    "explicit": {"prompt": HISTORY, "chosen": [BLUE], "rejected": [GREEN]},
    "answers as text": {"prompt": HISTORY, **TEXTS},
    "prompt twice": {"prompt": HISTORY, "question": "Sky?", "messages": WHOLE["chosen"], **TEXTS},
    "implicit": WHOLE,
    "ultrafeedback": {"prompt": "Sky?", "messages": WHOLE["chosen"], "score_chosen": 8.5, **WHOLE},
    "sharegpt": {
        **{"conversations": SPEAKERS, "system": "Be."},
        **{side: {"from": "gpt", "value": text} for side, text in TEXTS.items()},
    },
    "alpaca": {"instruction": "Sky?", "input": "", "system": "Be.", "history": [["Hi", "Yes?"]], **TEXTS},
    "rendered": {"prompt": PROMPT, "chosen": "Blue.<|im_end|>\n", "rejected": "Green<|im_end|>"},
}


def read(path, rows=None, tokenizer=None, **options):
    if rows is not None:
        path.write_text(chat_kit.lines(rows))
    return chat_kit.chats(path, tokenizer, **{"pairs": True, "document_attention": True} | options)


def shown(path, rows=None, tokenizer=None):
    tokenizer = tokenizer or chat_kit.tokenizer()
    return list(show_examples(read(path, rows, tokenizer), tokenizer, 2, colour=False))[2::2][:2]


def _as_csv(path, rows):
    with path.open("w", newline="") as file:
        cells = [[each if isinstance(each, str) else json.dumps(each) for each in row.values()] for row in rows]
        csv.writer(file).writerows([list(rows[0]), *cells])


WRITERS = {
    "a.jsonl": lambda path, rows: path.write_text(chat_kit.lines(rows)),
    "one.json": lambda path, rows: path.write_text(json.dumps(rows[0], indent=1)),
    "wrapped.json": lambda path, rows: path.write_text(json.dumps({"data": rows})),
    "pandas.json": lambda path, rows: pandas.DataFrame(rows).to_json(path),
    "a.csv": _as_csv,
    "a.parquet": lambda path, rows: pandas.DataFrame(rows).to_parquet(path),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_kind_of_file_gives_the_same_pair(tmp_path, form):
    for name, write in WRITERS.items():
        write(tmp_path / name, [FORMS[form]] * 2)
        found = [each.rstrip() for each in shown(tmp_path / name)]
        assert found == [f"{PROMPT}[[Blue.<|im_end|>]]", f"{PROMPT}[[Green<|im_end|>]]"], name


def test_strings_take_the_template_only_beside_a_prompt(tmp_path):
    for column in ("prompt", "question", "input"):
        chosen, _ = shown(tmp_path / f"{column}.jsonl", [{column: "Sky?", **TEXTS}])
        assert chosen.endswith("user\nSky?<|im_end|>\n<|im_start|>assistant\n[[Blue.<|im_end|>]]\n")
    whole = [{"chosen": "Q: Sky? A: Blue.", "rejected": "Q: Sky? A: </s>"}]
    assert shown(tmp_path / "whole.jsonl", whole) == ["<s>Q: Sky? A: [[Blue.</s>]]", "<s>Q: Sky? A: [[</s>]]"]


def test_where_one_answer_merges_with_the_prompt_both_are_scored_from_that_token(tmp_path):
    row = {"prompt": "It is ", "chosen": "a cat", "rejected": "no cat"}  # " a" is one token.
    found = shown(tmp_path / "a.jsonl", [row], chat_kit.tokenizer(template=None))
    assert found == ["<s>It is[[ a cat</s>]]", "<s>It is[[ no cat</s>]]"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Sky?", "chosen": "Blue."}, "'rejected' is missing or empty"),
        ({"prompt": "Sky?", "chosen": " ", "rejected": "Green"}, "'chosen' is missing or empty"),
        ({"prompt": "Sky?", "chosen": "Blue.", "rejected": "Blue."}, "are the same"),
        ({"prompt": "Sky?", "chosen": {"text": "Blue."}, "rejected": "Green"}, "'chosen' holds a dict"),
        ({"prompt": "", "chosen": "It is blue.", "rejected": "It is green."}, "has no 'prompt'"),
        ({"problem": "What is 2 + 2?", "chosen": "It is 4", "rejected": "It is 5"}, "has no 'prompt'"),
        ({"context": "Sums", "chosen": "It is 4", "rejected": "It is 5"}, "'context' cannot be joined"),
        ({"instruction": "Be brief.", "question": "Sky?", **TEXTS}, "'question' cannot be joined to 'instruction'"),
        ({"prompt": "Sky?", "messages": HISTORY[:-1], **TEXTS}, "'messages' cannot be joined to 'prompt'"),
        (TEXTS, "has no 'prompt'"),
        ({"chosen": [BLUE], "rejected": [GREEN]}, "has no 'prompt'"),
        ({"chosen": turns("Sky?", "Blue."), "rejected": turns("Sea?", "Green")}, "other prompts"),
        ({"chosen": turns("Sky?", "Blue."), "rejected": turns("Sky?")}, "'rejected' has no answer"),
        ({"chosen": turns("Sky?", "Blue."), "rejected": [GREEN]}, "only one"),
        ({"prompt": turns("Sea?"), **WHOLE}, "another prompt than 'prompt'"),
        ({"prompt": turns("Sky?", "Hm."), **TEXTS}, "ends with an answer"),
        ({"prompt": "Sky?", "images": ["sky.png"], **TEXTS}, "only text"),
        ({"messages": turns("Sky?", "Blue.")}, "no preference pair"),
        ("Sky?", "no preference pair"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_and_line(tmp_path, row, cause):
    with pytest.raises(Refusal, match=rf"a\.jsonl, line 3\b.*{cause}"):
        read(tmp_path / "a.jsonl", [WHOLE, WHOLE, row])


def test_text_is_no_pair_and_pairs_are_not_for_supervised_training(tmp_path):
    (tmp_path / "a.txt").write_text("Some text.")
    with pytest.raises(Refusal, match=r"a\.txt holds no preference pairs"):
        read(tmp_path / "a.txt")
    read(tmp_path / "a.jsonl", [FORMS["explicit"]])
    with pytest.raises(Refusal, match="devkit dpo"):
        chat_kit.chats(tmp_path / "a.jsonl")


def test_rows_hold_whole_pairs_and_the_split_parts_none(tmp_path):
    made, said, tokenizer = objectives_kit.pairs(60, 0), [], chat_kit.tokenizer()
    rows = objectives_kit.pair_rows([*made, made[0][::-1]])
    corpus = read(tmp_path / "a.jsonl", rows, seq_len=72, val_fraction=0.2, said=said)
    inputs = [[tuple(chat_kit.by_hand(tokenizer, side)[0][:-2]) for side in pair] for pair in made]
    fitting = [tuple(pair) for pair in inputs if sum(map(len, pair)) <= 72]
    found = []
    for each in (corpus.train, corpus.validation):
        documents = [[tuple(ids) for ids, _ in row] for row in chat_kit.in_rows(each)]
        assert np.array_equal([len(row) for row in documents], 2 * each.pair_counts)
        found += [pair for row in documents for pair in zip(row[::2], row[1::2], strict=True)]
    assert sorted(found) == sorted(fitting) and 30 < len(fitting) < 60
    assert any("left out" in line and "--seq-len 72" in line for line in said)
    assert any("copy training data" in line for line in said), "The last pair is the first, reversed."
    assert read(tmp_path / "a.jsonl", seq_len=400).train.pair_counts.min() > 1
    assert set(read(tmp_path / "a.jsonl", seq_len=400, packing=False).train.pair_counts) == {1}


def test_the_default_length_leaves_out_no_pair():
    fit = ConversationChoices(SimpleNamespace(max_positions=128), chooses_seq_len=True, pairs=True)
    settings = Settings(seq_len=64, document_attention=True)
    assert fit(settings, 120).seq_len == 128
    with pytest.raises(Refusal, match="Give --seq-len 128 to leave out"):
        fit(settings, 130)
