"""Whole conversations in rows: each once, with little padding, and counted truly."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devkit.core.errors import Refusal
from devkit.data.sampling.packing import pack
from tests.support.chat_kit import by_hand, chats, conversations, in_rows, lines, tokenizer, turns
from tests.support.data_inputs import write

PACKED = {"document_attention": True}


def written(folder, chosen, name="a.jsonl"):
    return write(folder, name, lines({"messages": messages} for messages in chosen))


@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=60))
def test_no_row_overflows_or_is_empty_and_no_two_could_be_one(lengths):
    fills = np.sort(np.bincount(pack(np.array(lengths), 30), lengths))
    assert fills[0] > 0 and fills[-1] <= 30 and (len(fills) == 1 or fills[0] + fills[1] > 30)


@pytest.mark.parametrize("kind", ["skewed", "even", "narrow"])
def test_many_conversations_leave_little_padding(kind):
    draw, count = np.random.default_rng(0), 100_000
    lengths = {
        "skewed": draw.lognormal(4.5, 0.8, count).astype(int).clip(10, 512),
        "even": draw.integers(20, 513, count),
        "narrow": draw.integers(60, 120, count),
    }[kind]
    fills = np.bincount(pack(lengths, 512), lengths)
    assert fills.max() <= 512 and fills.mean() > 0.985 * 512


@pytest.mark.parametrize("train_on", ["answers", "all"])
@pytest.mark.parametrize(("seq_len", "packing"), [(100, True), (40, True), (24, True), (40, False)])
def test_the_rows_hold_each_conversation_once_and_the_summary_is_true(tmp_path, seq_len, packing, train_on):
    chosen, chat_tokenizer = [*conversations(30, 0), turns("no answer")], tokenizer()
    expected, cut = [], 0
    for ids, mask in (by_hand(chat_tokenizer, messages) for messages in chosen):
        targets = [token if kept or train_on == "all" else -100 for token, kept in zip(ids, mask, strict=True)][1:]
        if length := max((at + 1 for at, token in enumerate(targets[:seq_len]) if token >= 0), default=0):
            expected.append((ids[:length], targets[:length]))
            cut += max(targets[seq_len:], default=-100) >= 0
    found = chats(written(tmp_path, chosen), seq_len=seq_len, packing=packing, train_on=train_on, **PACKED)
    rows = in_rows(found.train)
    assert sorted(piece for row in rows for piece in row) == sorted(expected)
    assert packing or len(rows) == len(expected)
    counts = [sum(token >= 0 for _, targets in row for token in targets) for row in rows]
    assert [found.train.count_targets(np.array([row])) for row in range(len(rows))] == counts
    padding = 1 - sum(len(ids) for ids, _ in expected) / (len(rows) * seq_len)
    assert found.summary.endswith(
        f"{sum(counts):,} tokens are trained on, and {padding:.1%} of the positions are padding; {cut} cut, "
        f"{len(chosen) - len(expected)} with no answer left"
    )


def test_data_without_an_answer_is_refused(tmp_path):
    with pytest.raises(Refusal, match="no answer that begins within --seq-len 8"):
        chats(written(tmp_path, conversations(3, 0)), seq_len=8)
    with pytest.raises(Refusal, match="--train-on all"):
        chats(written(tmp_path, [turns("a")], "b.jsonl"))


def test_a_small_set_keeps_all_its_conversations_and_fills_a_batch(tmp_path):
    few, many = written(tmp_path, conversations(30, 0)), written(tmp_path, conversations(200, 0), "b.jsonl")
    assert len(chats(few, **PACKED).train) < 8
    found = chats(few, val_fraction=None, batch_size=8, **PACKED)
    assert found.validation is None and len(found.train) == 8 and sum(map(len, in_rows(found.train))) == 30
    assert len(chats(few, batch_size=64, **PACKED).train) == 30
    for path, fraction, sizes in ((few, 0.1, [27, 3]), (many, None, [198, 2])):
        found = chats(path, val_fraction=fraction, **PACKED)
        assert [sum(map(len, in_rows(rows))) for rows in (found.train, found.validation)] == sizes
