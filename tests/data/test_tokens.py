"""Tokenising, the cache, and raw tokens."""

import fcntl
import io
import json
import os
import pickle
import random
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from devkit.core import lease
from devkit.core.errors import Failure, Refusal
from devkit.data.sources import hf_dataset
from devkit.data.store import cache, raw_tokens
from devkit.data.store import stream as stream_module
from devkit.data.store.cache_entry import Entry
from devkit.data.tokenize import encode
from tests.support import checkpoint_kit as kit
from tests.support import harness
from tests.support.data_inputs import jsonl, lit_llama, llm_c, tokenizer_with_bos, write
from tests.support.data_kit import corpus, packed, stream, tokens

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
    folder = harness.ROOT / "tests" / "fixtures" / "format-1" / "token-cache"
    entry = Entry(folder, cache.read_manifest(folder), "a.json")
    file = entry.open(in_full=False)
    assert file[:-1].tolist() == packed(["one", "two"]) and entry.bounds(file).tolist() == [0, 4, 8]


@pytest.mark.parametrize("name", ["tokens.bin", "checks.bin", "bounds.bin", "manifest.json"])
def test_a_damaged_cache_is_made_again(tmp_path, name):
    def read():
        return corpus(path, packing=False, seq_len=9).train.read([0, 1, 2])[1].tolist()

    path = write(tmp_path, "a.jsonl", jsonl(["one", "two", "three"]))
    expected, file = read(), next(tmp_path.glob(f"cache/*/*/{name}"))
    before = file.read_bytes()
    file.write_bytes(before.replace(b'"largest_id": 2', b'"largest_id": 3') if "json" in name else b"\1" + before[1:])
    assert file.read_bytes() != before
    assert read() == expected and file.read_bytes() == before


def test_damage_in_a_large_cache_stops_the_job_that_meets_it_and_the_next_repairs_it(text, tmp_path, monkeypatch):
    monkeypatch.setattr(stream_module, "_CHECKED_AT_THE_START", 0)
    expected = tokens(text, seq_len=999)
    kit.flip_byte(next(tmp_path.glob("cache/*/*/tokens.bin")))
    with pytest.raises(Failure, match="damaged"):
        tokens(text, seq_len=999)
    assert tokens(text, seq_len=999) == expected


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize("change", [kit.flip_byte, partial(os.truncate, length=10), partial(os.truncate, length=10**6)])
def test_tokens_that_change_under_a_job_are_a_failure(tmp_path, monkeypatch, change, is_sampled):
    monkeypatch.setattr(raw_tokens, "_READ_IN_FULL", 0 if is_sampled else 10**6)
    (np.arange(20_000, dtype="<u2") % 200).tofile(path := tmp_path / "a.bin")
    os.utime(path, (0, 0))
    rows = corpus(path, seq_len=999).train
    change(path)
    with pytest.raises(Failure, match=r"a.bin .* since the job began"):
        stream(rows)


def test_files_may_move_or_be_touched_once_a_job_has_begun(tmp_path):
    train, val = write(tmp_path, "a.bin", llm_c([4, 5, 6])), write(tmp_path, "b.txt", "held")
    found = corpus(train, val_data=str(val))
    os.utime(train.rename(tmp_path / "moved.bin"), (0, 0))
    shutil.rmtree(tmp_path / "cache")
    assert (stream(found.train), stream(found.validation)) == ([4, 5, 6], packed(["held"]))


def _count_shards(monkeypatch, fail_at=None):
    """The list grows by one for each shard that is tokenised."""
    shards = []

    def counted(*args):
        if len(shards) == fail_at:
            raise KeyboardInterrupt
        shards.append(None)
        return encode.encode_documents(*args)

    monkeypatch.setattr(cache, "encode_documents", counted)
    return shards


@pytest.mark.parametrize("kind", ["files", "dataset"])
def test_an_interrupted_tokenisation_keeps_its_finished_shards(tmp_path, monkeypatch, kind):
    documents = list("abcdef")
    for number in range(3):
        write(tmp_path / "files", f"{number}.jsonl", jsonl(documents[2 * number : 2 * number + 2]))
    datasets.Dataset.from_dict({"text": documents}).save_to_disk(tmp_path / "dataset")
    monkeypatch.setattr(hf_dataset, "_SHARD_ROWS", 2)
    _count_shards(monkeypatch, fail_at=2)
    with pytest.raises(KeyboardInterrupt):
        corpus(tmp_path / kind)
    shards = _count_shards(monkeypatch)
    assert tokens(tmp_path / kind) == packed(documents) and len(shards) == 1
    assert corpus(tmp_path / kind).fingerprint == corpus(write(tmp_path, "all.jsonl", jsonl(documents))).fingerprint


@pytest.mark.parametrize("files", [3, 600])
def test_one_more_file_is_one_more_shard_and_many_small_files_are_few(tmp_path, monkeypatch, files):
    for number in range(files):
        write(tmp_path / "data", f"{number:03}.txt", "text")
    shards = _count_shards(monkeypatch)
    corpus(tmp_path / "data")
    assert 1 < len(shards) < 10
    shards.clear()
    write(tmp_path / "data", "001-more.txt", "more")
    assert tokens(tmp_path / "data") == packed(["text", "more", *["text"] * (files - 1)]) and len(shards) == 1


def test_documents_get_the_bos_that_their_tokenizer_adds(tmp_path):
    tokenizer, documents = tokenizer_with_bos(), ["one", "two " * 9000, "three"]
    found = tokens(write(tmp_path, "a.jsonl", jsonl([*documents, " "])), tokenizer=tokenizer, vocab_size=259)
    assert found == [token for text in documents for token in (*tokenizer.encode(text), 256)][:-1]
    assert found.count(257) == 3


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_spelled_special_tokens_are_warned_of_and_with_the_flag_end_documents(tmp_path, monkeypatch, name):
    monkeypatch.setattr("devkit.data.formats.files._CHUNK", 3)
    tokenizer, documents = tokenizer_with_bos(), ["x" * 4090, "one<turn>two\n", "three"]
    text = f"{documents[0]}</s>{documents[1]}</s> </s><s>{documents[2]}</s>\n"
    options = {"tokenizer": tokenizer, "vocab_size": 259}
    path = write(tmp_path, name, text if name == "a.txt" else jsonl([text]))
    assert 256 not in tokens(path, said=(said := []), **options) and "--special-tokens" in said[-1]
    found = corpus(path, special_tokens=True, said=(said := []), **options)
    assert stream(found.train) == [token for text in documents for token in (*tokenizer.encode(text), 256)][:-1]
    assert "3 documents" in found.summary and len(said) == 1


def test_blank_lines_are_not_copied_again_for_each_chunk():
    class Chunk(str):
        def __radd__(self, before):
            copied.append(len(before))
            return before + str(self)

    copied, chunks = [], [Chunk("\n" * 20_000)] * 40
    pieces = list(encode._pieces(iter([*chunks, "end"]), lambda texts: [np.zeros(len(text)) for text in texts]))
    assert sum(len(piece.text) - piece.context_tokens for piece in pieces) == 800_003
    assert len(copied) == 40 and max(copied) < 20_000


def _npy(array):
    np.save(sink := io.BytesIO(), array)
    return sink.getvalue()


IDS = [4 + number * number % 241 for number in range(60)]
WIDE = np.array(IDS, "<i4").tobytes()
FOREIGN = {
    "llm.c": {"a.bin": llm_c(IDS)},
    "lit-llama": {"a.bin": lit_llama(IDS[:30]), "b.bin": lit_llama(IDS[30:])},
    "numpy": {"a.npy": _npy(np.array(IDS[:30]).reshape(5, 6)), "b.npy": _npy(np.array(IDS[30:], ">u2"))},
    "numpy as .bin": {"a.bin": _npy(np.array(IDS, "<u2"))},
    "olmo": {"a.npy": np.array(IDS, "<u2").tobytes(), "a.csv.gz": "0,60,a"},
    "litdata": {
        "chunk-0-0.bin": struct.pack("<4I", 2, 16, 136, 256) + WIDE,
        "index.json": json.dumps(
            {"chunks": [{"filename": "chunk-0-0.bin", "dim": 60}], "config": {"data_format": ["no_header_tensor:15"]}}
        ),
    },
    "megatron": {
        "a.bin": WIDE,
        "a.idx": b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 4, 2, 3, 40, 20, 0, 160, 0, 1, 2),
    },
}


@pytest.mark.parametrize("project", FOREIGN)
def test_other_projects_token_files_are_read_without_their_headers(tmp_path, project):
    first, *_ = [write(tmp_path / "data", name, content) for name, content in FOREIGN[project].items()]
    assert tokens(tmp_path / "data") == IDS
    if project != "olmo":  # which declares no length
        os.truncate(first, first.stat().st_size - 8)
        with pytest.raises(Refusal, match=r"does not fit|cut short"):
            corpus(tmp_path / "data")


def test_arrays_that_are_not_tokens_are_refused_by_name_or_left_beside_their_text(tmp_path):
    with pytest.raises(Refusal, match="litdata chunk"):
        corpus(write(tmp_path, "alone.bin", FOREIGN["litdata"]["chunk-0-0.bin"]))
    with pytest.raises(Refusal, match="token id -100"):
        corpus(write(tmp_path, "labels.npy", _npy(np.array([5, -100, 6]))))
    with pytest.raises(Refusal, match="NumPy array of float32"):
        corpus(write(tmp_path, "data/a.npy", _npy(np.ones(9, "f4"))))
    assert tokens(write(tmp_path, "data/a.txt", "text").parent) == packed(["text"])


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
    assert not list(tmp_path.glob("cache/**/.partial-*"))


def _be_a_slow_host(log, rank):
    """Each rank gets every flock, as on hosts whose filesystem does not share them."""
    fcntl.flock, socket.gethostname = lambda *_: None, lambda: f"host{rank}"
    _disturb_tokenising(partial(_be_slow, log), rank)


@pytest.mark.slow
def test_one_host_tokenises_while_the_others_wait_past_the_timeout(text, tmp_path):
    slowly = partial(_be_a_slow_host, tmp_path / "log")
    kit.train(tmp_path / "run", *TEXT_FLAGS, "--spawn", 2, "--timeout", 6, data=text, before=slowly)
    assert (tmp_path / "log").read_text() == "tokenising\n"


def test_a_waiter_takes_over_from_a_writer_that_dies_and_shares_a_refusal(tmp_path, monkeypatch):
    program = (
        "import sys, pathlib; from devkit.core import lease\nwith lease.hold(pathlib.Path(sys.argv[1])): input('.')"
    )

    def while_another_writes(event):
        def hold(lock, until):
            def until_after_event():
                event(lock, writer)
                return until()

            command = [sys.executable, "-c", program, lock]
            writer = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(writer.kill)
            assert writer.stdout.read(1) == b"."
            return lease.hold(lock, until=until_after_event, patience=60)

        monkeypatch.setattr(cache, "hold", hold)

    with ExitStack() as stack:
        while_another_writes(lambda lock, writer: writer.kill())
        assert tokens(write(tmp_path, "a.txt", "text")) == packed(["text"])
        while_another_writes(lambda lock, writer: lock.with_suffix(".refused").write_text('["1", "Line 9 is bad."]'))
        with pytest.raises(Refusal, match="Line 9 is bad"):
            corpus(write(tmp_path, "b.txt", "text"))


def _shrink(path, run):
    os.truncate(path, 10)


def test_a_running_job_whose_tokens_shrink_says_so_and_is_not_killed(tmp_path):
    shrink = kit.at_step(2, partial(_shrink, tmp_path / "tokens.bin"))
    result = kit.train(tmp_path / "run", status=1, before=shrink)
    assert "tokens.bin has changed its size" in result.stderr and "Traceback" not in result.output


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
