"""A run that release 0.1 began keeps its tokens. The fixture holds what that release made of the same inputs."""

import hashlib
import json
import shutil

import pytest

from devkit.data import legacy
from tests.support import harness
from tests.support.data_inputs import tokenizer_with_bos, write, write_what_0_1_read
from tests.support.data_kit import corpus, packed, stream

FIXTURES = harness.ROOT / "tests" / "fixtures"
READINGS = json.loads((FIXTURES / "format-1" / "readings.json").read_bytes())


@pytest.mark.parametrize("case", READINGS)
def test_a_resumed_run_reads_as_it_did_and_says_when_a_new_one_would_not(tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    options = write_what_0_1_read(tmp_path)[case] | {"seq_len": 4, "val_fraction": None, "vocab_size": 60_000}
    options["tokenizer"] = tokenizer_with_bos() if "tokenizer" in options else None
    stored = {"fingerprint": READINGS[case]["fingerprint"]}
    for _ in ("its own checkpoint", "one that was written since"):
        found = corpus(**options, earlier={"data": stored}, said=(said := []))
        validation = found.validation and hashlib.sha256(json.dumps(stream(found.validation)).encode()).hexdigest()
        assert {"fingerprint": found.fingerprint, "validation": validation} == READINGS[case]
        assert any(line.startswith("note:") for line in said) != case.startswith("same")
        stored = found.details


def test_its_cache_is_used_while_it_is_sound(tmp_path, monkeypatch):
    path = write(tmp_path, "a.json", '["one", "two"]')
    entry = shutil.copytree(FIXTURES / "format-1" / "token-cache", tmp_path / "entry")
    monkeypatch.setattr(legacy, "_entry_of", lambda *_: entry)  # Its key holds the file's change time.
    for content in ((entry / "tokens.bin").read_bytes(), bytes(16)):
        (entry / "tokens.bin").write_bytes(content)
        found = corpus(path, earlier={"data": {}}, said=(said := []))
        assert stream(found.train) == packed(["one", "two"])
        assert any("Tokenising" in line for line in said) != any(content)
