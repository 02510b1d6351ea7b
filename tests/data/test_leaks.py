"""No document is both trained and validated on, in a run or between a branch and its trunks."""

import json
import random
import re
from unittest import mock

import numpy as np
import pytest

from devkit.config.mix import MixSource
from devkit.core.errors import Refusal
from devkit.data import contents, leak_check
from devkit.data.contents import SPLIT_FILE, Contents, Split, pack_splits, read_split
from devkit.data.leak_check import extent, sources_of
from devkit.data.store import cache_entry, hashes
from devkit.loop.checkpoint.manifest import write_manifest
from tests.support import chat_kit, harness
from tests.support import checkpoint_kit as kit
from tests.support.data_inputs import jsonl, write
from tests.support.data_kit import END, corpus, packed, sides, tokens

OTHER_TEMPLATE = chat_kit.CHATML.replace("Help.", "Be of help.")


def as_of_0_2(found):
    split = found.split()
    marks = (tuple(mark.rpartition(" ")[0] for mark in side.marks) for side in (split.held_out, split.trained))
    return Split(*(Contents(marks=each) for each in marks), split.sources, split.sources)


def numbers_in(sets):
    """The numbers between angle brackets, of which the data has each once. Digits are the same ids in any kit."""
    text = ""
    for ids, *span in map(extent, sources_of(sets)):
        text += chat_kit.tokenizer().decode(ids[slice(*span)].tolist())
    return {
        int(each.partition(">")[0]) for each in text.split("<#")[1:] if each.partition(">")[0].isdigit() and ">" in each
    }


def numbered(folder, name, numbers, kind="rows", **options):
    """What is trained and validated on, and the corpus."""
    texts = [f"Item <#{number}>." for number in numbers]
    content = {
        "rows": jsonl(texts),
        "text": "\n".join(texts),
        "chats": chat_kit.lines({"messages": chat_kit.turns(text, "A")} for text in texts),
    }[kind]
    path = write(folder, name + (".txt" if kind == "text" else ".jsonl"), content)
    template = options.pop("template", chat_kit.CHATML)
    options = {"val_fraction": 0.1, "seq_len": 128 if kind == "chats" else 4} | options
    found = chat_kit.chats(path, chat_kit.tokenizer(template), **options)
    return numbers_in([found.train]), numbers_in(found.held_out), found


@pytest.mark.parametrize("of_0_2", [False, True])
@pytest.mark.parametrize(
    ("files", "options", "is_changed"),
    [
        ("ab", {"val_fraction": 0.1, "seq_len": 2}, False),
        ("ab", {"val_fraction": 0.05}, True),
        ("ab", {"val_fraction": 0.2}, True),
        ("abc", {"val_fraction": 0.1}, True),
        ("ba", {"val_fraction": 0.1}, True),
        ("ab", {"val_fraction": 0, "packing": False}, True),
        ("c", {"val_fraction": 0.1}, False),
    ],
)
def test_a_branch_keeps_its_trunks_split(tmp_path, files, options, is_changed, of_0_2):
    def read(folder, names, **options):
        """No token is in the data twice."""
        for place, name in enumerate(names):
            rows = np.arange(200).reshape(40, 5) + 200 * "abc".index(name)
            write(tmp_path, f"{folder}/{place}.jsonl", jsonl(rows.tolist(), "input_ids"))
        found = corpus(None, mix=(MixSource(str(tmp_path / folder), 1),), vocab_size=600, **options)
        held = {token for tokens, *span in map(extent, found.held_out) for token in tokens[slice(*span)].tolist()}
        return found, set(found.token_ids().tolist()), held

    trunk, trained, held_out = read("trunk", "ab", val_fraction=0.1)
    split = as_of_0_2(trunk) if of_0_2 else trunk.split()
    branch, trains, validates = read("branch", files, trunk=split, said=(said := []), **options)
    assert not trains & held_out and not validates & trained and not trains & validates
    assert files == "c" or (trains >= trained and validates >= (held_out if options["val_fraction"] else set()))
    assert any("keeps its trunk's split" in line for line in said) == is_changed
    assert is_changed or files == "c" or branch.fingerprint == trunk.fingerprint


@pytest.mark.parametrize(
    ("kind", "options"),
    [("rows", {}), ("rows", {"packing": False}), ("chats", {}), ("chats", {"template": OTHER_TEMPLATE}), ("text", {})],
)
def test_a_branch_finds_the_split_in_data_that_is_renamed_shifted_and_grown(tmp_path, kind, options):
    size = 2000 if kind == "text" else 100
    trained, held_out, trunk = numbered(tmp_path, "a", range(size), kind)
    numbers = [*range(-3, 0), *range(5), *range(6, size * 3 // 2)]
    numbers = [number % 10_000 for number in numbers]
    if kind != "text":
        random.Random(0).shuffle(numbers)
    trains, validates, _ = numbered(tmp_path, "b", numbers, kind, trunk=trunk.split(), **options)
    assert not trains & held_out and not validates & trained and not trains & validates
    assert len(validates & held_out) > len(held_out) / 2 and len(trains) > size
    if kind == "chats":
        assert trains >= trained - {5}
    # A branch of a branch that never had the first data.
    other = numbered(tmp_path, "c", range(5000, 5100), trunk=trunk.split())[2].split().joined(trunk.split())
    assert not numbered(tmp_path, "d", numbers, kind, trunk=other, val_fraction=0)[0] & held_out


@pytest.mark.parametrize("kind", ["rows", "chats", "text"])
def test_a_branch_reads_unrelated_data_under_its_trunks_name(tmp_path, kind):
    trunk = numbered(tmp_path, "a", range(100), kind)[2]
    alone = numbered(tmp_path, "a", range(100, 200), kind)[2]
    assert numbered(tmp_path, "a", range(100, 200), kind, trunk=trunk.split())[2].fingerprint == alone.fingerprint


def test_a_trunk_of_0_2_whose_data_was_overwritten_is_refused(tmp_path):
    trunk = as_of_0_2(numbered(tmp_path, "a", range(100))[2])
    numbered(tmp_path, "a", range(120), trunk=trunk)
    with pytest.raises(Refusal, match="cannot be found"):
        numbered(tmp_path, "a", range(1, 120), trunk=trunk)


def test_a_branch_on_changed_raw_tokens_that_are_too_many_to_hash_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("devkit.data.store.stream._CHECKED_AT_THE_START", 10)
    monkeypatch.setattr(contents, "LANDMARK", 1 << 16)
    ids, other = np.random.default_rng(0).integers(0, 200, (2, 200_000)).astype("<u2")
    ids.tofile(path := tmp_path / "a.bin")
    write(tmp_path, SPLIT_FILE, pack_splits(own=corpus(path, val_fraction=0.1).split()))
    corpus(path, val_fraction=0.2, trunk=(trunk := read_split(tmp_path, "own")))
    for name, changed in (("a", ids[1:]), ("b", np.concatenate([other[:77_777], ids, other[77_777:]]))):
        changed.tofile(path := tmp_path / f"{name}.bin")
        with pytest.raises(Refusal, match="cannot be found"):
            corpus(path, val_fraction=0.1, trunk=trunk)
    # Neither data that has only grown nor other data with one passage in common has lost the split.
    for name, changed in (("c", np.concatenate([ids, other])), ("d", np.concatenate([ids[-800:], other]))):
        changed.tofile(path := tmp_path / f"{name}.bin")
        corpus(path, val_fraction=0.1, trunk=trunk)


def test_a_licence_on_both_of_a_trunks_sides_costs_a_branch_no_file(tmp_path):
    licence = "".join(random.Random(0).choices("abcdefgh ", k=900))

    def read(folder, **options):
        for number in range(10):
            write(tmp_path, f"{folder}/{number}.txt", licence + f"{folder}{number} " * 20)
        return corpus(tmp_path / folder, val_fraction=0.2, packing=False, **options)

    branch = read("b", trunk=read("a").split())
    assert (len(branch.train), len(branch.validation)) == (8, 2)


def test_a_sample_of_the_trained_documents_still_keeps_them_from_validating(tmp_path, monkeypatch):
    monkeypatch.setattr(leak_check, "MOST_TRAINED", 50)
    trained, _, trunk = numbered(tmp_path, "a", range(500))
    assert len((split := trunk.split()).trained.hashes) == 50
    assert not numbered(tmp_path, "b", range(500)[::-1], trunk=split, val_fraction=0.5)[1] & trained
    assert len(numbered(tmp_path, "c", range(500, 600), trunk=split)[1]) >= 9


@pytest.mark.parametrize(("kind", "options"), [("rows", {}), ("rows", {"packing": False}), ("chats", {})])
def test_single_rows_of_the_validation_data_are_not_trained_on(tmp_path, kind, options):
    numbered(tmp_path, "held", [3, 50, 17, 0], kind, val_fraction=0)
    options = options | {"val_fraction": None, "val_data": str(tmp_path / "held.jsonl"), "said": (said := [])}
    trains, validates, _ = numbered(tmp_path, "a", [*range(18), 3], kind, **options)
    assert (trains, validates) == (set(range(18)) - {0, 3, 17}, {0, 3, 17, 50})
    assert any("copy validation data" in line for line in said)


@pytest.mark.parametrize("kind", ["rows", "chats"])
def test_the_held_out_end_loses_its_copies_of_training_rows(tmp_path, kind):
    trains, validates, found = numbered(tmp_path, "a", [*range(100, 197), 111, 112, 199], kind)
    assert trains >= set(range(100, 189)) and 199 in validates and not trains & validates
    assert not numbered(tmp_path, "b", [1, 2] * 50, kind)[1]
    branch = numbered(tmp_path, "a", [*range(100, 197), 111, 112, 199], kind, trunk=found.split())[2]
    assert (branch.fingerprint, branch.validation_fingerprint) == (found.fingerprint, found.validation_fingerprint)


def _exchanges(folder, name, rows, **options):
    """The rows that are trained and validated on, and the corpus. Each character of a row is a message."""
    path = write(folder, f"{name}.jsonl", chat_kit.lines({"messages": chat_kit.turns(*row)} for row in rows))
    found = chat_kit.chats(path, **{"val_fraction": 0} | options)

    def said(sets):
        texts = (chat_kit.tokenizer().decode(ids) for each in sets for ids, _ in chat_kit.stored(each))
        return ["".join(re.findall(r"\n(.)<\|im_end", text)) for text in texts]

    return said([found.train]), said(found.held_out), found


def test_a_conversation_and_its_first_turns_stay_on_one_side_but_a_common_greeting_joins_none(tmp_path, monkeypatch):
    monkeypatch.setattr("devkit.data.tokenize.chat_encode._BATCH", 1)
    first, second = ["hi12", "ab", "cdefgh", "kl?", "xy"], ["hi34", "abmn", "cdef", "klop", "z0"]
    assert _exchanges(tmp_path, "a", first + second, val_fraction=0.5)[:2] == (first, ["hi34", "z0"])
    _exchanges(tmp_path, "b", second)
    *sides, trunk = _exchanges(tmp_path, "c", first, val_data=str(tmp_path / "b.jsonl"), val_fraction=None)
    assert sides == [["hi12", "xy"], second]
    rows = ["z0qr", "ab", "st", "uv", "xyvw", "56"]
    trains, validates, _ = _exchanges(tmp_path, "d", rows, trunk=trunk.split(), val_fraction=0.3)
    assert (trains, validates) == (["st", "uv", "xyvw"], ["z0qr", "ab", "56"])
    greeted = ["hi", *(f"hi{number}." for number in range(9))]
    assert _exchanges(tmp_path, "e", greeted, val_fraction=0.5)[1] == greeted[5:]
    growing = ["ab" + "cd" * turns for turns in range(12)]
    assert _exchanges(tmp_path, "f", [*growing, "ab", "xy"][1:], val_fraction=0.15)[1] == ["xy"]


def test_text_is_hashed_with_its_entry_or_else_once_in_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVKIT_CACHE", str(tmp_path / "cache"))
    numbered(tmp_path, "a", range(100), val_fraction=0)
    (stored,) = tmp_path.glob("cache/tokens-v4/*/hashes.npz")
    stored.unlink()
    monkeypatch.setattr(cache_entry, "hold", mock.Mock(side_effect=PermissionError))
    monkeypatch.setattr(cache_entry, "hash_file", counted := mock.Mock(wraps=hashes.hash_file))
    assert len(chat_kit.chats(tmp_path / "a.jsonl", val_fraction=0.1, seq_len=4).split().trained.hashes) >= 90
    assert counted.call_count == 1


def test_a_passage_that_validates_is_cut_out_of_a_long_text_but_a_common_opening_is_not(tmp_path):
    lines = [f"Item <#{number}>.\n" for number in range(1000)]
    held = write(tmp_path, "held.txt", "".join(lines[400:600]))
    trains, validates, _ = numbered(tmp_path, "a", range(1000), "text", val_fraction=None, val_data=str(held))
    assert not trains & validates and len(trains) > 650
    rows = ["".join(lines[:300]) + end for end in "abcd"]
    train, held = (write(tmp_path, f"{name}.jsonl", jsonl(rows[at : at + 2])) for name, at in (("t", 0), ("v", 2)))
    assert tokens(train, val_data=str(held)) == packed(rows[:2])


def test_copies_are_found_among_many_files_and_a_short_common_opening_is_none(tmp_path):
    for number in range(70):
        write(tmp_path, f"many/{number:02}.txt", "x" if number else "held")
    assert ord("h") not in tokens(tmp_path / "many", val_data=str(write(tmp_path, "val.txt", "held")))
    files = [write(tmp_path, f"{at}.txt", text) for at, text in enumerate(["abc", "xyz", "abc"])]
    assert sides(files, val_fraction=0.6) == ([*b"abc", END], [*b"xyz", END])
    train, val = (write(tmp_path, f"{end}.txt", "Licence. " * 99 + end * 99) for end in "tv")
    assert tokens(train, val_data=str(val)) == packed([train.read_text()])


def test_hashes_stay_as_checkpoints_have_them_however_the_tokens_are_read(monkeypatch):
    ids, bounds = np.arange(60_000) ** 2 % 1009 + np.arange(60_000) // 1009, np.array([0, 5, 40_000, 40_100, 60_000])
    found = hashes.hash_file(ids, bounds)
    assert [len(found.passages), int(np.bitwise_xor.reduce(found.of_passages))] == [206, 12244722794339518396]
    assert found.of_documents.tolist() == [hashes.hash_tokens(each) for each in np.split(ids, bounds[1:-1])]
    monkeypatch.setattr(hashes, "_BLOCK", 17_000)
    assert all(map(np.array_equal, hashes.hash_file(ids.astype("<u2"), bounds), found))


@pytest.mark.parametrize("has_hashes", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_real_branch_keeps_the_split_at_a_resume_and_in_eval(tmp_path, has_hashes):
    """The trunk of an earlier release has no hashes, and its data is read again."""
    ids = np.random.default_rng(0).integers(0, 67, 8000).astype("<u2")
    ids.tofile(tmp_path / "a.bin")
    np.concatenate([ids[7:], ids[:3000][::-1]]).tofile(data := tmp_path / "b.bin")
    kit.train(tmp_path / "trunk", "--steps", 2, data=tmp_path / "a.bin")
    if not has_hashes:
        (kit.checkpoint(tmp_path / "trunk", 2) / SPLIT_FILE).rename(tmp_path / SPLIT_FILE)
        manifest = json.loads((kit.checkpoint(tmp_path / "trunk", 2) / "manifest.json").read_bytes())
        del manifest["files"][SPLIT_FILE], manifest["checksum"]
        write_manifest(kit.checkpoint(tmp_path / "trunk", 2), manifest)
    flags = ("--resume", kit.checkpoint(tmp_path / "trunk", 2), "--new-data", "--steps", 3)
    assert "keeps its trunk's split" in kit.train(tmp_path / "branch", *flags, data=data).output
    assert "has changed" not in kit.train(tmp_path / "branch", *flags, "--steps", 4, data=data).output
    measured = harness.run_cli(["eval", str(tmp_path / "branch"), "--backend", "cpu", "--json"])
    assert json.loads(measured.stdout)["tokens"] > 2199 + 500  # its own end, and the trunk's
