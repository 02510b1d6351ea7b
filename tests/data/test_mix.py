"""Data mixes, and the tokenizer that is trained on data."""

import json
import shutil
from fractions import Fraction
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from datasets.packaged_modules.cache.cache import Cache
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.cpu import CpuBackend
from devkit import parse_settings
from devkit.commands import main
from devkit.config.mix import MixSource
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.data.batches import Feed
from devkit.data.sampling.mix import DataMix, interleave, mean_targets
from devkit.data.sampling.rows import Windows
from devkit.data.sources import hf_dataset
from devkit.data.store import cache
from devkit.lm.engine.model import LanguageModel
from devkit.loop.report.metrics import read_metrics
from devkit.models.config.tokenizer import load_tokenizer
from tests.support import checkpoint_kit as kit
from tests.support import harness, layouts, plain
from tests.support.data_inputs import jsonl, write
from tests.support.data_kit import corpus, packed, stream

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=30)


def _lead(weights, start, count):
    """At each position, by how many rows each source is ahead of its share."""
    shares = tuple(Fraction(weight) / sum(map(Fraction, weights)) for weight in weights)
    sources, ordinals = interleave(shares, start, count)
    for source, share in enumerate(shares):
        own = ordinals[sources == source]
        assert (np.diff(own) == 1).all()
        if len(own):
            before = float(int(own[0]) - share * start)
            yield before + np.cumsum(sources == source) - float(share) * np.arange(1, count + 1)


@seeded
@given(st.lists(st.integers(1, 300), min_size=1, max_size=12), st.integers(0, 10**14))
def test_every_source_is_always_within_one_row_of_its_share(weights, start):
    assert max(np.abs(lead).max() for lead in _lead(weights, start, 9000)) < 1


@seeded
@given(st.lists(st.floats(0.01, 1), min_size=2, max_size=12), st.integers(0, 10**14))
def test_weights_of_many_digits_do_not_drift(weights, start):
    assert max(np.abs(lead).max() for lead in _lead(weights, start, 9000)) < 2


def _numbered(lengths, weights):
    """Window j of source i begins with the token 1000 * i + j."""
    return DataMix([Windows(1000 * i + np.arange(length + 1), 1) for i, length in enumerate(lengths)], weights)


def _first_tokens(rows, ranks, each, steps, seed=0, first_step=1, **branch):
    chosen = Settings(seed=seed, seq_len=1, batch_size=ranks * each, micro_batch_size=each, steps=steps)

    def seen_by(rank):
        rt = SimpleNamespace(rank=rank, world_size=ranks, backend=CpuBackend(), device="cpu")
        return torch.cat([batch.inputs[..., 0] for batch in Feed(rt, chosen).training(rows, first_step, **branch)])

    return torch.cat([seen_by(rank) for rank in range(ranks)], 1).flatten().tolist()


@seeded
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 4)), min_size=1, max_size=4), st.integers(0, 2**40))
def test_each_sources_windows_come_once_an_epoch_on_any_ranks(sources, seed):
    lengths, weights = zip(*sources, strict=True)
    order = _first_tokens(_numbered(lengths, weights), 3, 12, 16, seed)
    assert order == _first_tokens(_numbered(lengths, weights), 1, 288, 2, seed)
    for number, length in enumerate(lengths):
        own = [token % 1000 for token in order if token // 1000 == number]
        epochs = [sorted(own[start : start + length]) for start in range(0, len(own) - length + 1, length)]
        assert epochs and all(epoch == list(range(length)) for epoch in epochs)


def test_a_resume_goes_on_and_a_branch_can_begin_anew():
    rows = _numbered([9, 14], [1, 2])
    order = _first_tokens(rows, 1, 4, 6)
    assert _first_tokens(rows, 1, 4, 6, first_step=4) == order[12:]
    assert _first_tokens(rows, 1, 6, 5, first_step=4, origin=3, rows_done=12) == order[12:]
    anew = _first_tokens(rows, 1, 4, 106, first_step=101, origin=100)
    assert anew != order and [token // 1000 for token in anew] == [token // 1000 for token in order]
    assert _first_tokens(rows, 1, 4, 106, first_step=103, origin=100) == anew[8:]


def test_each_source_has_its_own_options_and_hold_out(tmp_path):
    web = write(tmp_path, "web.jsonl", jsonl(["w" * 100], "body"))
    books = write(tmp_path, "books/train.txt", "b" * 21).parent
    write(books, "val.txt", "held")
    np.arange(101, dtype="<u2").tofile(raw := tmp_path / "raw.bin")
    mix = (
        MixSource(str(web), 6, text_column="body", val_data=str(write(tmp_path, "more.txt", "more"))),
        MixSource(str(books), 3),
        MixSource(str(raw), 1),
    )
    found = corpus(None, mix=mix, val_fraction=None)
    assert found.weights == {str(web): 0.6, str(books): 0.3, str(raw): 0.1} and found.validation is None
    assert [stream(rows) for rows in found.validations.values()] == [packed(["more"]), packed(["held"]), [99, 100]]
    assert found.describe_mix(10, 20)[1] == f"{books}: 30% of the tokens, 3.00 epochs"
    drawn = found.train.read(found.train.order(0, 0, 200))[0].flatten().tolist()
    assert drawn.count(ord("w")) == 120 and drawn.count(ord("b")) == 60
    other = corpus(None, mix=(*mix[:2], MixSource(str(raw), 2)), val_fraction=None)
    assert other.fingerprint != found.fingerprint


def test_the_token_ids_are_those_of_every_sources_training_data(tmp_path):
    mix = tuple(MixSource(str(write(tmp_path, f"{text}.txt", text)), 1) for text in ("ababcd", "efefgh"))
    assert bytes(corpus(None, mix=mix, val_fraction=0.3).token_ids().tolist()) == b"abef"


def test_weights_are_shares_of_the_tokens_when_rows_differ_in_length(tmp_path):
    mix = [MixSource(str(write(tmp_path, f"{text}.jsonl", jsonl([text] * 5))), 1) for text in ("a", "bbbb")]
    rows = corpus(None, mix=tuple(mix), packing=False, seq_len=8).train
    indices = rows.order(0, 0, 100)
    inputs, targets = rows.read(indices)
    assert [int((targets[inputs[:, 0] == ord(letter)] >= 0).sum()) for letter in "ab"] == [80, 80]
    assert rows.count_targets(indices) == 160 and mean_targets(rows) == 1.6  # which --tokens goes by


def test_a_resume_says_and_records_that_its_validation_data_has_changed(tmp_path):
    for steps in (1, 2):
        np.arange(steps, 60, dtype="<u2").tofile(tmp_path / "held.bin")
        result = kit.train(tmp_path / "run", "--steps", steps, "--val-data", tmp_path / "held.bin", "--val-fraction", 0)
    assert "val_loss after step 1 does not continue" in result.output
    assert json.loads((tmp_path / "run/run.json").read_bytes())["data"]["validation"]["since_step"] == 1
    np.arange(9, 60, dtype="<u2").tofile(tmp_path / "held.bin")
    assert "validation data has changed" in harness.run_cli(["eval", str(tmp_path / "run"), "--backend", "cpu"]).stderr


def test_slices_and_columns_of_one_file_must_not_overlap(tmp_path):
    path = str(write(tmp_path, "a.jsonl", "".join(f'{{"text": "t{n}", "body": "b{n}"}}\n' for n in range(10))))

    def read(one, other):
        return corpus(None, mix=(MixSource(path, 1e308, **one), MixSource(path, 1e308, **other)))

    for one, other in (("train[:80%]", "train[50%:]"), ("train[:6]", "train[50%:]"), ("all", "train[:2]")):
        with pytest.raises(Refusal, match="both hold"):
            read({"split": one}, {"split": other})
    with pytest.raises(Refusal, match="both hold"):
        read({}, {"text_column": "Text"})
    with pytest.raises(Refusal, match="reads rows twice"):
        corpus(path, split="train[:8]+train[5:]")
    for found in (read({"split": "train[:50%]"}, {"split": "train[50%:]"}), read({}, {"text_column": "body"})):
        assert list(found.weights.values()) == [0.5, 0.5]


@pytest.mark.parametrize("flag", ["--data", "--val-data", "--mix", "--chat-template", "--model", "--tokenizer"])
@pytest.mark.parametrize("end", ["", "=1", "=0"])
def test_a_url_is_refused_without_its_password(flag, end):
    with pytest.raises(Refusal, match="has the URL") as refusal:
        parse_settings([flag, f"https://ann:hunter2@data.invalid/a.jsonl{end}"])
    assert "hunter2" not in str(refusal.value)


def test_a_new_run_takes_the_newest_commit_of_a_hub_dataset_and_a_resume_its_own(tmp_path, monkeypatch):
    def dataset_info(self, name, timeout):
        return SimpleNamespace(sha=commits[-1])  # With none, it fails as a Hub does that cannot be reached.

    def load_dataset(name, config, revision):
        return {"train": datasets.Dataset.from_dict({"text": [revision]})}

    monkeypatch.setenv("DEVKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(hf_dataset.HfApi, "dataset_info", dataset_info)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *_, **__: SimpleNamespace(name="json"))
    commits = ["one"]
    first = corpus("owner/name")
    commits.append("two")
    assert stream(corpus("owner/name").train) == packed(["two"])
    assert stream(corpus("owner/name", stored=first.details).train) == packed(["one"])
    commits.clear()
    assert stream(corpus("owner/name").train) == packed(["two"])
    monkeypatch.setattr(cache, "key_of", lambda *_: "entry")
    shutil.copytree(harness.ROOT / "tests/fixtures/format-1/token-cache", tmp_path / "tokens-v1/entry")
    assert stream(corpus("owner/name", stored={}).train) == packed(["one", "two"]), "A run of 0.1 has its own."


def test_without_the_hub_a_cached_build_of_another_commit_is_refused(tmp_path, monkeypatch):
    builder = Cache(repo_id="owner/name", dataset_name="name", hash="one", cache_dir=str(tmp_path / "datasets"))
    monkeypatch.setenv("DEVKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *_, **__: builder)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, **__: {"train": datasets.Dataset.from_dict({"text": ["one"]})}
    )
    assert stream(corpus("owner/name", stored={"revisions": {"owner/name": "one"}}).train) == packed(["one"])
    with pytest.raises(Refusal, match="needed at commit two"):
        corpus("owner/name", stored={"revisions": {"owner/name": "two"}})


def test_no_source_trains_on_what_another_holds_out(tmp_path):
    a, b, c = (str(write(tmp_path, f"data/{name}.txt", name * 9)) for name in "abc")
    with pytest.raises(Refusal, match=r"both hold .*a.txt"):
        corpus(None, mix=(MixSource(str(tmp_path / "data"), 1), MixSource(a, 1)))
    found = corpus(None, mix=(MixSource(a, 1, val_data=c), MixSource(str(tmp_path / "data/[bc].txt"), 1)))
    assert stream(found.train.sources[1]) == packed(["b" * 9])
    assert stream(corpus(None, mix=(MixSource(a, 1), MixSource(b, 1)), val_data=c).validation) == packed(["c" * 9])


def test_a_trained_tokenizer_learns_the_training_text_alone_and_loses_nothing(tmp_path, capsys):
    write(tmp_path, "data/train.jsonl", jsonl(["the otter counts pebbles<|endoftext|> under the bridge"] * 20))
    write(tmp_path, "data/val.txt", " zyzzyva" * 999)
    command = ["tokenizer", "--data", str(tmp_path / "data"), "--out", str(tmp_path / "bpe"), "--vocab-size", "275"]
    assert main([*command, "--add-special", "<|user|>"]) == 0
    tokenizer = load_tokenizer(str(tmp_path / "bpe"))
    assert len(tokenizer) == 275 and tokenizer.eos_token == "<|endoftext|>"
    assert [len(tokenizer.encode(text)) for text in ("the", "<|user|>", " zyzzyva")] == [1, 1, 8]
    text = "Any  text,\n\n\t漢字 🙂 12345 n't ." + " " * 300 + "x" * 300
    found = corpus(write(tmp_path, "a.txt", text), tokenizer=tokenizer, vocab_size=275)
    assert tokenizer.decode(stream(found.train)) == text
    assert main(command) == 2 and "exists already" in capsys.readouterr().err
    assert main([*command[:3], "--out", str(tmp_path / "other"), "--text-column", "body"]) == 2
    assert "no column named 'body'" in capsys.readouterr().err and not list(tmp_path.glob("*other*"))


def test_a_data_mix_trains_as_plain_pytorch_does_on_its_rows(tmp_path):
    """The rows are taken from what the run's two data-parallel ranks were given, and traced back to their sources."""
    texts = {"letters": "abcdefghijklmnopq" * 30, "digits": "0123456789" * 20}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
    argv = layouts.command(tmp_path, "llama --tp 2 --dp-mode fsdp", tmp_path / "run")
    argv[argv.index("--data") : argv.index("--data") + 2] = [
        "--mix",
        f"{tmp_path}/letters.txt=3",
        f"{tmp_path}/digits.txt=1",
    ]
    by_rank = harness.run_ranks(_train_and_keep_rows, 4, [*argv, "--val-fraction", "0"], threads=1)
    batches = [first + second for first, second in zip(by_rank[0][0], by_rank[2][0], strict=True)]
    assert all(
        [sum(bytes(row).decode() in text for row in rows) for text in texts.values()] == [6, 2] for rows in batches
    )
    config, validation = layouts.config_of("llama"), layouts._rows(layouts.VALIDATION, packing=True)
    model = plain.load(config, layouts.first_weights("llama"))
    expected = plain.train(model, batches, validation, lr=layouts.LR, clip_norm=layouts.CLIP_NORM)
    gradients = [
        layouts._merge(config, parts) for parts in zip(*(snapshots[1:-1] for _, snapshots in by_rank), strict=True)
    ]
    torch.testing.assert_close(gradients, expected.gradients, rtol=0, atol=1e-5)
    assert read_metrics(tmp_path / "run")[-1]["val_loss"] == pytest.approx(expected.val_loss, abs=1e-5)


def _train_and_keep_rows(rt, argv):
    rows, forward_backward = [], LanguageModel.forward_backward

    def keep(model, batch):
        rows.append(torch.cat([batch.inputs[..., :1], batch.targets], 2).flatten(0, 1).tolist())
        return forward_backward(model, batch)

    LanguageModel.forward_backward = keep
    return rows, layouts._train(rt, argv, ())
