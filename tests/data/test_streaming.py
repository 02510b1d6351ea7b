"""The order of a streamed corpus, with shards of a few hundred bytes. test_streamed_runs.py has whole jobs."""

import gzip
import itertools
import json
import random
import shutil
import sys
import threading
from collections import Counter
from concurrent.futures import wait
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from devkit.config.mix import MixSource
from devkit.config.settings import Settings
from devkit.core.errors import Failure, Refusal
from devkit.core.messages import collected
from devkit.data.formats import registry
from devkit.data.formats.conversation import IGNORE
from devkit.data.sources.splits import Selection
from devkit.data.streaming import blocks, held_out, rows, shards
from devkit.data.streaming.corpus import require_unseen_validation, stream_corpus
from devkit.models.config.spec import ModelSpec
from devkit.models.config.tokenizer import bytes_tokenizer
from tests.support import chat_kit, data_kit
from tests.support.data_inputs import jsonl, llm_c, write
from tests.support.data_kit import END

ALONE = SimpleNamespace(is_main=True, suspend_watchdog=nullcontext, broadcast=lambda value: value)
BYTES = bytes_tokenizer()


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD", 512)
    monkeypatch.setattr(blocks, "OPEN_SHARDS", 4)
    monkeypatch.setattr(held_out, "MOST_HELD_OUT", 1000)


def streamed(data, tokenizer=BYTES, stored=None, trunk=None, **settings):
    settings = Settings(**{"data": data and str(data), "stream": True, "seq_len": 64, "val_fraction": 0, **settings})
    with collected():
        spec = ModelSpec(None, tokenizer, None, False, chat_kit.VOCABULARY, None)
        return stream_corpus(ALONE, settings, spec, stored=stored, trunk=trunk)


def stories(count, seed=0, prefix=""):
    draw = random.Random(seed)
    return [f"{prefix}{number} " + "".join(draw.choices("abcdé", k=draw.randint(8, 30))) for number in range(count)]


def decoded(ids):
    """The documents in these tokens."""
    return [text for text in "".join("\0" if each == END else chr(each) for each in ids).split("\0") if text]


def as_read(texts):
    return [text.encode().decode("latin-1") for text in texts]


def epochs(train, count=1, seed=0):
    """For each epoch, the documents in each row if they are not packed, or else in each block, in order."""
    found, block, start = [[] for _ in range(count + 1)], {}, 0
    with collected():
        while not found[count] and start < 9999:
            (index,) = train.order(seed, start, 1)
            (bookmark,), ((inputs,), (targets,)) = train.bookmarks().values(), train.read(np.array([index]))
            if start == bookmark["row"]:
                found[bookmark["position"]["epoch"]].append(block := {})
            block[index], start = [int(inputs[0]), *targets[targets != IGNORE].tolist()], start + 1
    return found[:count]


def unpacked(epoch):
    return [text for block in epoch for row in block.values() for text in decoded(row)]


def joined(block):
    found = [block[index] for index in sorted(block)]
    return [found[0][0], *(token for row in found for token in row[1:])]


def write_files(folder, texts, draw):
    """The texts in files of random sizes and formats."""
    edges = [0, *sorted(draw.sample(range(1, len(texts)), draw.choice([0, 3, 12]))), len(texts)]
    for number, part in enumerate(texts[start:stop] for start, stop in itertools.pairwise(edges)):
        contents = {
            "jsonl": jsonl(part),
            "ndjson": "\ufeff" + jsonl(part).replace("\n", "\r\n\r\n").rstrip(),
            "jsonl.gz": gzip.compress(jsonl(part).encode()),
            "jsonlines": jsonl(part).encode("utf-16"),
            "json": json.dumps([{"text": text} for text in part], indent=1),
            "csv": "\n".join(["text", *part]),
            "parquet": "",
        }
        path = write(folder, f"{number:02}.{(kind := draw.choice(list(contents)))}", contents[kind])
        if kind == "parquet":
            pq.write_table(pa.table({"text": part}), path, row_group_size=draw.choice([7, 1000]))
    return folder


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 40))])
def test_each_document_is_held_out_or_comes_once_an_epoch_in_another_order(tmp_path, seed):
    texts, is_packed = stories(260, seed), seed % 2 == 1
    corpus = streamed(
        write_files(tmp_path, texts, random.Random(seed)), packing=is_packed, val_fraction=0.05, seed=seed
    )
    held = decoded(corpus.validation.tokens[:].tolist())
    assert held and len("".join(held).encode("latin-1").decode()) <= held_out.MOST_HELD_OUT
    found = [
        [text for block in epoch for text in decoded(joined(block))] if is_packed else unpacked(epoch)
        for epoch in epochs(corpus.train, 2, seed)
    ]
    assert sorted(found[0] + held) == sorted(found[1] + held) == sorted(as_read(texts))
    assert is_packed or found[0] != found[1]


def test_rows_are_shuffled_across_the_shards_of_one_file_and_within_them(tmp_path):
    path = write(tmp_path, "a.jsonl", jsonl(stories(600)))
    orders = [unpacked(epochs(streamed(path, packing=False, seed=seed).train, seed=seed)[0]) for seed in (0, 1)]
    numbers = np.array([int(text.split()[0]) for text in orders[0]])
    # A shard has about 12 documents.
    assert orders[0] != orders[1] and len(set(numbers[:20] // 12)) >= 4 and (np.diff(numbers) == 1).mean() < 0.1
    assert abs(np.corrcoef(numbers, np.arange(600))[0, 1]) < 0.4


@pytest.mark.parametrize("name", ["lines.txt", "words.txt", "unbroken.txt", "lines.txt.gz", "ids.bin"])
def test_one_long_document_is_cut_into_pieces_with_nothing_lost_or_repeated(tmp_path, name):
    text = {"l": "\n", "w": " "}.get(name[0], "").join(each.replace(" ", "€") for each in stories(300))
    content = llm_c(list(text.encode())) if name == "ids.bin" else text.encode()
    corpus = streamed(write(tmp_path, name, gzip.compress(content) if "gz" in name else content), val_fraction=0.05)
    (epoch,), held = epochs(corpus.train), corpus.validation.tokens[:].tolist()
    tokens = Counter(token for part in (*map(joined, epoch), held) for token in part if token != END)
    assert len(epoch) > 2 and tokens == Counter(text.encode())
    assert "gz" in name or text.encode().endswith(bytes(token for token in held if token != END))
    assert "gz" in name or len(held) == pytest.approx(0.05 * len(text.encode()), rel=0.15)


def _batches(corpus, seed, first, last, size):
    found = []
    with collected():
        for step in range(first, last):
            indices = corpus.train.order(seed, step * size, size)
            found.append((corpus.train.read(indices)[1].tolist(), json.dumps(corpus.train.bookmarks())))
    return found


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 20))])
def test_a_data_mix_gives_the_same_batches_across_any_resumes_and_after_a_move(tmp_path, seed):
    draw = random.Random(seed)
    for name, count in (("a", 200), ("b", 120), ("small", 14)):
        write_files(tmp_path / "here" / name, stories(count, seed, name), draw)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    size, packing = draw.choice([3, 8, 40]), draw.random() < 0.5

    def load(place, stored=None):
        mix = tuple(
            MixSource(str(tmp_path / place / name), share) for name, share in (("a", 6), ("b", 3), ("small", 1))
        )
        return streamed(None, mix=mix, val_fraction=0.1, seed=seed, packing=packing, seq_len=24, stored=stored)

    first, steps = load("here"), 480 // size
    unbroken, stored = _batches(first, seed, 0, steps, size), first.details
    stops = [0, *sorted(draw.sample(range(1, steps), 3)), steps]
    for start, stop in itertools.pairwise(stops):
        corpus = load("there", stored)
        resumed = _batches(corpus, seed, start, stop, size)
        assert [each[0] for each in resumed] == [each[0] for each in unbroken[start:stop]]
        assert (corpus.fingerprint, corpus.validation_fingerprint) == (first.fingerprint, first.validation_fingerprint)
        stored = corpus.details | {"bookmarks": json.loads(resumed[-1][1])}
    assert len(first.validations) >= 2 and "epochs" not in first.describe_mix(steps, size)[0]


def test_sources_whose_files_have_one_name_and_size_keep_their_own_bookmarks(tmp_path):
    for seed, name in enumerate("ab"):
        write(tmp_path, f"{name}/train.bin", np.random.default_rng(seed).integers(4, 256, 9000).astype("<u2").tobytes())
    mix = tuple(MixSource(str(tmp_path / name), 1) for name in "ab")
    unbroken = _batches(first := streamed(None, mix=mix), 0, 0, 12, 8)
    resumed = streamed(None, mix=mix, stored={"bookmarks": json.loads(unbroken[7][1])})
    assert resumed.fingerprint == first.fingerprint and _batches(resumed, 0, 8, 12, 8) == unbroken[8:]


def test_a_read_that_never_returns_is_a_failure(tmp_path, monkeypatch):
    corpus, released = streamed(write(tmp_path, "a.jsonl", jsonl(stories(400)))), threading.Event()
    monkeypatch.setattr(shards.Shards, "documents", lambda *_: released.wait() and iter(()))
    monkeypatch.setattr(rows, "_WAIT_WHEN_STOPPING", 0.05)
    monkeypatch.setattr(rows, "_LONGEST_WAIT", 0.1)
    with pytest.raises(Failure, match="has not come"):
        _batches(corpus, 0, 0, 99, 10)
    released.set()


def test_a_format_that_was_added_is_never_cut_as_text(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FORMATS, ".srt", "srt")
    reader = SimpleNamespace(read=lambda file, column: (line[3:-1] for line in file.lines()))
    monkeypatch.setitem(sys.modules, "devkit.data.formats.srt", reader)
    path = write(tmp_path, "a.srt", "".join(f"-->{text}\n" for text in stories(200)))
    assert sorted(unpacked(epochs(streamed(path, packing=False).train)[0])) == sorted(as_read(stories(200)))


def test_a_start_reads_a_few_shards_and_a_resume_none_behind_it(tmp_path, monkeypatch):
    path, opened, documents = write(tmp_path, "a.jsonl", jsonl(stories(2000))), [], shards.Shards.documents
    monkeypatch.setattr(shards.Shards, "documents", lambda self, shard: opened.append(shard) or documents(self, shard))
    corpus = streamed(path, packing=False)
    assert len(opened) <= 8 < path.stat().st_size // 512 // 10
    bookmarks = json.loads(_batches(corpus, 0, 0, 100, 10)[-1][1])
    wait(corpus.train._reader._ahead)
    ((_, bookmark),), order = bookmarks.items(), list(opened)
    behind = set(order[: bookmark["position"]["opened"]]) - {shard for shard, _ in bookmark["position"]["unfinished"]}
    opened.clear()
    _batches(streamed(path, packing=False, stored={"bookmarks": bookmarks}), 0, 100, 110, 10)
    assert len(behind) > 50 and not behind & set(opened)


def test_a_corpus_that_has_changed_is_other_data_and_stops_a_job(tmp_path):
    path = write(tmp_path, "a.jsonl", content := jsonl(stories(400)))
    first = streamed(path)
    stored = {"bookmarks": json.loads(_batches(first, 0, 0, 5, 10)[-1][1])}
    for changed in (content + jsonl(["more"]), content.replace("b", "c")):
        path.write_text(changed)
        assert streamed(path, stored=stored).fingerprint != first.fingerprint
    with pytest.raises(Refusal, match="was written to since the job began"):
        _batches(first, 0, 5, 99, 10)


def test_a_bad_row_is_refused_when_it_is_reached_with_its_place(tmp_path):
    lines = jsonl(stories(400)).splitlines(keepends=True)
    lines[300] = '{"text": oops}\n'
    with pytest.raises(Refusal, match=r"a.jsonl from byte [\d,]+, line \d+: the record that starts here") as refusal:
        epochs(streamed(write(tmp_path, "a.jsonl", "".join(lines))).train)
    offset, line = (
        int(each.rpartition(" ")[2].replace(",", "")) for each in str(refusal.value).split(": ")[0].split(", ")
    )
    assert "".join(lines)[offset:].splitlines()[line - 1] == lines[300].strip()
    for content, options, cause in [
        ("", {}, "files are empty"),
        (jsonl([""] * 200), {}, "nothing to train on"),
        (jsonl(["a"]), {"split": "train[:1%]"}, "Drop the slice"),
    ]:
        with pytest.raises(Refusal, match=cause):
            streamed(write(tmp_path, "a.jsonl", content), **options)


def test_copies_of_validation_documents_are_not_trained_on(tmp_path):
    texts = stories(200)
    path, copies = write(tmp_path, "a.jsonl", jsonl(texts)), write(tmp_path, "b.jsonl", jsonl(texts[::20]))
    corpus = streamed(path, val_data=str(copies), val_fraction=None, packing=False)
    assert sorted(unpacked(epochs(corpus.train)[0])) == sorted(as_read(set(texts) - set(texts[::20])))


def test_a_corpus_of_one_block_is_trained_on_as_without_the_flag(tmp_path):
    path, held = write(tmp_path, "a.jsonl", jsonl(stories(12))), write(tmp_path, "b.txt", "held out " * 9)
    options = {"val_data": str(held), "val_fraction": None, "seq_len": 8}
    ours, cached = streamed(path, **options), data_kit.corpus(path, **options)
    assert not ours.streamed and ours.validation_fingerprint == cached.validation_fingerprint
    assert ours.fingerprint == cached.fingerprint and _batches(ours, 0, 0, 9, 5) == _batches(cached, 0, 0, 9, 5)


def test_each_conversation_comes_once_an_epoch_with_its_answers_marked(tmp_path):
    tokenizer, chats = chat_kit.tokenizer(), [chat_kit.turns(text, text.upper()) for text in stories(90)]
    path = write(tmp_path, "a.jsonl", chat_kit.lines({"messages": chat} for chat in chats))
    corpus = streamed(path, tokenizer, seq_len=256, document_attention=True)
    found = Counter(token for block in epochs(corpus.train)[0] for row in block.values() for token in row[1:])
    by_hand = (zip(*chat_kit.by_hand(tokenizer, chat), strict=True) for chat in chats)
    assert corpus.train.is_packed and found == Counter(
        token for chat in by_hand for token, is_answer in chat if is_answer
    )
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in corpus.stop_ids
    rendered = write(tmp_path, "a.txt", "".join(tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats))
    with pytest.raises(Refusal, match="which --stream would cut"):
        streamed(rendered, tokenizer)


def test_a_branch_neither_trains_on_what_a_streamed_trunk_held_out_nor_validates_on_what_it_streamed(tmp_path):
    path, other = (write(tmp_path, f"{name}.jsonl", jsonl(stories(200, prefix=name))) for name in "ab")
    trunk = streamed(path, val_fraction=0.1, packing=False)
    held, split = decoded(trunk.validation.tokens[:].tolist()), trunk.split()
    found = unpacked(epochs(streamed(path, trunk=split, packing=False).train)[0])
    assert sorted(found + held) == sorted(as_read(stories(200, prefix="a")))
    assert streamed(None, mix=(MixSource(str(path), 1), MixSource(str(other), 1)), trunk=split, val_fraction=0.1)
    with mock.patch.object(Selection, "source", autospec=True, side_effect=Selection.source) as source:
        require_unseen_validation(Settings(data=str(other)), split, {str(other): "the trunk's commit"})
    assert source.call_args.args[-1] == "the trunk's commit"  # A Hub dataset's newest may have other files.
    for attempt in (
        lambda: streamed(path, trunk=split, val_fraction=0.15),
        lambda: streamed(other, trunk=split, val_data=str(path), val_fraction=None),
        lambda: require_unseen_validation(Settings(data=str(path)), split, {}),
    ):
        with pytest.raises(Refusal, match="the trunk has streamed it"):
            attempt()
