"""Runs that earlier releases began go on with today's reading, and say where that differs."""

import hashlib
import json
import os
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import collected
from devkit.data.corpus import new_history
from devkit.run.record import find_origin
from devkit.run.trunk import trunk_split
from tests.support import harness
from tests.support.chat_kit import VOCABULARY, chats, in_rows, lines, tokenizer, turns
from tests.support.data_inputs import tokenizer_with_bos, write, write_what_0_1_read
from tests.support.data_kit import corpus, stream

FIXTURES = harness.ROOT / "tests" / "fixtures"
READINGS = json.loads((FIXTURES / "format-1" / "readings.json").read_bytes())


def _resume(found, stored, **changed):
    """What a resume says about the data."""
    start = SimpleNamespace(path=Path("run"), manifest={"data": {"summary": "then", **stored}, "settings": {}})
    with collected() as said:
        find_origin(start, Settings(**changed), found, takes_new_data=False)
    return said


@pytest.mark.parametrize("case", READINGS)
def test_a_run_of_0_1_goes_on_and_says_when_its_data_is_read_differently(tmp_path, monkeypatch, case):
    """The fixture holds what that release made of the same inputs."""
    monkeypatch.chdir(tmp_path)
    options = write_what_0_1_read(tmp_path)[case] | {"seq_len": 4, "val_fraction": None, "vocab_size": 60_000}
    options["tokenizer"] = tokenizer_with_bos() if "tokenizer" in options else None
    if case in ("lfs", "keys.jsonl"):
        with pytest.raises(Refusal, match=r"git lfs pull|--text-column text"):
            corpus(**options)
        return
    found, stored = corpus(**options), {"fingerprint": READINGS[case]["fingerprint"]}
    assert any("today's reading" in line for line in _resume(found, stored)) != case.startswith("same")
    assert not _resume(found, found.details)
    if case.startswith("same"):
        validation = hashlib.sha256(json.dumps(stream(found.validation)).encode()).hexdigest()
        assert validation == READINGS[case]["validation"]
        return
    for data, changed in ((stored, {"data": "other"}), (found.details | stored, {})):
        with pytest.raises(Refusal, match="gives other tokens"):
            _resume(found, data, **changed)


@pytest.mark.parametrize("mark", [{}, {"step_loss_mask": 0}])
def test_a_run_of_0_2_goes_on_with_other_masks_only_where_its_own_may_have_been_wrong(tmp_path, mark):
    messages = [*turns("a"), turns("a", "b")[1] | mark, *turns("c", "d")]
    found = chats(write(tmp_path, "a.jsonl", lines([{"messages": messages}])))
    stored = {"fingerprint": "another", "rules": 3, "conversations": True}
    if mark:
        assert "today's reading" in _resume(found, stored)[0]
    else:
        assert not _resume(
            found, stored | {"fingerprint": "3b5519c09161fd649818e7f3fe91f0a36a4f2fa07fb3610642f9e8a151e6cfc8"}
        )
        with pytest.raises(Refusal, match="gives other tokens"):
            _resume(found, stored)


@pytest.mark.parametrize(
    "refused", [{"label": False}, {"tools": [{"name": "f"}]}, {"messages": [turns("a")[0] | {"images": ["a.png"]}]}]
)
def test_a_run_of_0_2_goes_on_without_the_rows_that_it_got_wrong_and_keeps_its_split(tmp_path, refused):
    rows = [{"messages": turns("a", f"b{number}")} for number in range(10)]
    plain = chats(write(tmp_path, "plain.jsonl", lines(rows)), val_fraction=0.5)
    path = write(tmp_path, "a.jsonl", lines([*rows[:2], *(row | refused for row in rows[2:4]), *rows[4:]]))
    found = chats(path, stored=(stored := plain.details | {"rules": 3}), val_fraction=0.5, said=(said := []))
    assert "today's reading" in _resume(found, stored)[0] and "a.jsonl, line 3" in "".join(said)
    assert found.validation_fingerprint == plain.validation_fingerprint
    assert found.validates_as({"marks": {"held_out": plain.split().held_out.marks}})  # though its rows have moved
    kept = [each for row in in_rows(plain.train) for each in row]
    assert sorted(each for row in in_rows(found.train) for each in row) == sorted(kept)[:2] + sorted(kept)[4:]
    with pytest.raises(Refusal, match="line 3"):
        chats(path)


@pytest.mark.parametrize("beside", [{"image": "python:3.11"}, {"weight": 0.7}])
def test_a_run_of_0_2_goes_on_with_rows_that_a_new_run_is_refused_for(tmp_path, beside):
    row = {"messages": turns("a", "b")}
    plain = chats(write(tmp_path, "plain.jsonl", lines([row])))
    path, stored = write(tmp_path, "a.jsonl", lines([row | beside])), plain.details | {"rules": 3}
    for _ in range(2):  # The second resume is from a checkpoint of today's release.
        found = chats(path, stored=stored, said=(said := []))
        assert not _resume(found, stored) and any("goes on so" in line for line in said)
        stored = found.details
    with pytest.raises(Refusal, match=next(iter(beside))):
        chats(path, stored=new_history(Settings(), stored))


def test_a_trunk_of_0_2_is_read_again_only_from_files_that_are_older_than_its_checkpoint(tmp_path):
    """Where its masks were wrong, its fingerprint cannot tell whether the data is the same."""
    rows = [
        {"messages": [*turns("a"), turns("a", "b")[1] | {"train": "false"}, *turns("c", f"d{n}")]} for n in range(9)
    ]
    settings = Settings(data=str(path := write(tmp_path, "a.jsonl", lines(rows))), seq_len=400, val_fraction=0.2)
    data = chats(path, val_fraction=0.2).details | {"rules": 3, "fingerprint": "another"}
    spec, saved = SimpleNamespace(tokenizer=tokenizer(), vocab_size=VOCABULARY), datetime.now(UTC)
    start = SimpleNamespace(
        path=tmp_path, manifest={"data": data, "settings": asdict(settings), "saved_at": str(saved)}
    )
    assert len(trunk_split(start, settings, spec, takes_new_data=True).held_out.hashes) == 2
    os.utime(path, (saved.timestamp() + 9,) * 2)
    with collected() as said:
        split = trunk_split(start, settings, spec, takes_new_data=True)
    assert not len(split.held_out.hashes) and split.sources == (str(path),) and "no longer there" in said[0]
