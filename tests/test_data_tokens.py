"""Tokenising, the cache, and raw tokens."""

import json
import os
import pickle
import random
import signal
import time
from functools import partial
from pathlib import Path

import checkpoint_kit as kit
import harness
import numpy as np
import pytest
from data_kit import corpus, packed, stream, tokens
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from devkit.core.errors import Refusal
from devkit.data import cache

WORDS = ["the", "cat", "sat", "unbelievably", "12345", "é", "漢字", "\n", "\n\n", "  ", ",", "it's"]
TEXT_FLAGS = ("--model-set", "vocab_size=257", "--steps", 1)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVKIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(random.Random(0).choices(WORDS, k=30_000)), encoding="utf-8")
    return tmp_path / "a.txt"


def _trained(pre_tokenizer, text):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    backend.train([str(text)], trainers.BpeTrainer(vocab_size=200, special_tokens=["<eos>"], show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


@pytest.mark.parametrize("kind", [pre_tokenizers.ByteLevel, partial(pre_tokenizers.Metaspace, prepend_scheme="first")])
def test_a_long_text_cut_for_the_cores_gives_the_tokens_of_the_whole(text, kind):
    tokenizer = _trained(kind(), text)
    assert (
        tokens(text, tokenizer=tokenizer) == tokenizer(text.read_text("utf-8"), add_special_tokens=False)["input_ids"]
    )


def test_the_spelling_of_a_special_token_stays_text(text, tmp_path):
    (tmp_path / "b.txt").write_text("the <eos> cat")
    tokenizer = _trained(pre_tokenizers.ByteLevel(), text)
    assert tokenizer.eos_token_id not in tokens(tmp_path / "b.txt", tokenizer=tokenizer)


def test_the_width_follows_the_vocabulary(tmp_path):
    backend = Tokenizer(models.WordLevel({f"w{number}": number for number in range(70_000)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w1")
    (tmp_path / "a.txt").write_text("w5 w69999 w65536")
    assert tokens(tmp_path / "a.txt", tokenizer=tokenizer, vocab_size=70_000) == [5, 69999, 65536]
    with pytest.raises(Refusal, match=r"70000 rows .* has 257"):
        corpus(tmp_path / "a.txt", tokenizer=tokenizer)


def test_the_cache_is_keyed_by_data_and_tokenizer_and_repairs_itself(text, tmp_path):
    def tokenises(**options):
        corpus(text, said=(said := []), **options)
        return any("Tokenising" in line for line in said)

    assert [tokenises(), tokenises(seq_len=9)] == [True, False]
    os.truncate(next(tmp_path.glob("cache/*/*/tokens.bin")), 10)
    assert tokenises() and tokenises(tokenizer=_trained(pre_tokenizers.ByteLevel(), text))
    before = text.stat()
    text.write_bytes(text.read_bytes().replace(b"cat", b"dog"))
    os.utime(text, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens(text) == packed([text.read_text("utf-8")])


def test_an_entry_of_format_1_still_opens():
    entry = harness.ROOT / "tests" / "fixtures" / "format-1" / "token-cache"
    manifest = cache.read_manifest(entry)
    assert np.fromfile(entry / "tokens.bin", manifest.dtype)[:-1].tolist() == packed(["one", "two"])


def _disturb_tokenising(action, rank):
    encode = cache.encode_documents

    def disturbed(*args):
        for batch in encode(*args):
            yield batch
            action()

    cache.encode_documents = disturbed


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _be_slow(log):
    with log.open("a") as file:
        file.write("tokenising\n")
    time.sleep(8)


def test_a_killed_tokenisation_leaves_nothing_that_passes_for_complete(text, tmp_path):
    kit.train(
        tmp_path / "run", *TEXT_FLAGS, data=text, status=-signal.SIGKILL, before=partial(_disturb_tokenising, _die)
    )
    assert not list(tmp_path.glob("cache/*/*/manifest.json"))
    assert tokens(text) == packed([text.read_text("utf-8")])
    assert not list(tmp_path.glob("cache/*/*.partial-*"))


def test_one_rank_tokenises_while_the_others_wait_past_the_timeout(text, tmp_path):
    slowly = partial(_disturb_tokenising, partial(_be_slow, tmp_path / "log"))
    kit.train(tmp_path / "run", *TEXT_FLAGS, "--spawn", 2, "--timeout", 6, data=text, before=slowly)
    assert (tmp_path / "log").read_text() == "tokenising\n"


def test_after_prepare_training_does_not_tokenise(text, tmp_path):
    prepared = harness.run_cli(["prepare", *kit.command(tmp_path / "run", *TEXT_FLAGS, data=text)[1:]])
    assert prepared.returncode == 0 and "Tokenising" in prepared.stdout and not (tmp_path / "run").exists()
    assert "Tokenising" not in kit.train(tmp_path / "run", *TEXT_FLAGS, data=text).stdout


def test_windows_share_their_ends_and_validation_takes_the_last_tokens(tmp_path):
    np.arange(100, dtype="uint16").tofile(tmp_path / "a.bin")
    found = corpus(tmp_path / "a.bin", seq_len=8, val_fraction=0.2)
    assert [part.tolist() for part in found.train.read([2])] == [[list(range(16, 24))], [list(range(17, 25))]]
    assert (stream(found.train), stream(found.validation)) == (list(range(73)), list(range(80, 97)))


class _Trap:
    def __reduce__(self):
        return pytest.fail, ("meta.pkl was unpickled",)


def test_a_nanogpt_folder_is_read_in_place(tmp_path):
    (folder := tmp_path / "data").mkdir()
    np.arange(50, dtype="uint16").tofile(folder / "train.bin")
    np.arange(50, 60, dtype="uint16").tofile(folder / "val.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps(_Trap()))
    (folder / "input.txt").write_text("the text that the tokens were made from")
    found = corpus(folder, val_fraction=None)
    assert (stream(found.train), stream(found.validation)) == (list(range(50)), list(range(50, 60)))
    assert not Path(os.environ["DEVKIT_CACHE"]).exists()


def test_wide_tokens_are_not_taken_for_narrow_ones(tmp_path):
    np.arange(200, dtype="uint32").tofile(tmp_path / "a.bin")
    with pytest.raises(Refusal, match="--token-dtype uint32"):
        corpus(tmp_path / "a.bin")
    assert tokens(tmp_path / "a.bin", token_dtype="uint32") == list(range(200))


def test_a_folders_validation_files_are_not_trained_on(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for split in ("train", "valid", "test"):
        (folder / f"{split}.jsonl").write_text(json.dumps({"text": split}))
    found = corpus(folder, val_fraction=None)
    assert (stream(found.train), stream(found.validation)) == (packed(["train"]), packed(["valid"]))
