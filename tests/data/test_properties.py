"""Seeded property tests of the sampler and of the readers."""

import csv
import io
import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.cpu import CpuBackend
from devkit.config.settings import Settings
from devkit.data.batches import Feed
from devkit.data.formats import files
from devkit.data.formats.files import DataFile
from devkit.data.formats.registry import read_file
from devkit.data.sampling.rows import Windows
from devkit.data.sampling.sampler import step_indices

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
_CHARACTERS = st.characters(codec="utf-8", exclude_characters="\r\0\ufeff\uffff") | st.sampled_from(',;\t"\n\\[]{} ')
documents = st.lists(st.text(_CHARACTERS, min_size=1).filter(str.strip), min_size=1)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])


@seeded
@given(seed=st.integers(0, 2**40), windows=st.integers(1, 150), ranks=st.integers(1, 7), each=st.integers(1, 4))
def test_any_number_of_ranks_visits_each_window_once_an_epoch(seed, windows, ranks, each):
    batch = ranks * each
    chosen = Settings(seed=seed, seq_len=1, batch_size=batch, micro_batch_size=each, steps=-(-2 * windows // batch))

    def seen_by(rank):
        rt = SimpleNamespace(rank=rank, world_size=ranks, backend=CpuBackend(), device="cpu")
        return torch.cat(
            [step.inputs[..., 0] for step in Feed(rt, chosen).training(Windows(np.arange(windows + 1), 1), 1)]
        )

    order = torch.cat([seen_by(rank) for rank in range(ranks)], 1).flatten().tolist()
    assert sorted(order[:windows]) == sorted(order[windows : 2 * windows]) == list(range(windows))
    assert order[: 2 * windows] == step_indices(seed, windows, 2 * windows, 1).tolist()


def test_the_shuffle_differs_by_seed_and_epoch_and_has_no_trend():
    orders = [step_indices(seed, 10_000, 10_000, epoch) for seed in (0, 1) for epoch in (1, 2)]
    correlations = np.corrcoef([np.arange(10_000), *orders, np.roll(orders[0], 1)]) - np.eye(6)
    assert np.abs(correlations).max() < 0.04  # four standard deviations


def read(name, text, encoding, line_end):
    content = text.replace("\n", line_end).encode(encoding)
    # Padded, because the first 4,096 bytes come at once. After them every character meets the edge of a chunk.
    with mock.patch.object(files, "_CHUNK", 7):
        return [
            text if isinstance(text, str) else "".join(text)
            for text in read_file(DataFile(name, lambda: io.BytesIO(content)), None)
        ]


@seeded
@given(documents, encodings, line_ends, st.booleans(), st.booleans())
def test_json_gives_back_what_was_written(texts, encoding, line_end, as_lines, escaped):
    texts = ["x" * 4090, *texts]
    records = [{"n": [1.5, None], "text": text} for text in texts]
    dump = json.JSONEncoder(ensure_ascii=escaped, indent=None if as_lines else 1).encode
    assert read("a.json", "\n".join(map(dump, records)) if as_lines else dump(records), encoding, line_end) == texts


@seeded
@given(documents, encodings, line_ends, st.sampled_from(",;\t|"))
def test_csv_gives_back_what_was_written(texts, encoding, line_end, separator):
    texts, table = ["x" * 4080, *texts], io.StringIO()
    csv.writer(table, delimiter=separator, lineterminator="\n").writerows([("id", "text"), *enumerate(texts)])
    assert read("a.csv", table.getvalue(), encoding, line_end) == texts


@seeded
@given(documents, encodings, line_ends)
def test_text_gives_back_what_was_written(texts, encoding, line_end):
    text = "x" * 4090 + "\n".join(texts)
    assert read("a.txt", text, encoding, line_end) == [text]
