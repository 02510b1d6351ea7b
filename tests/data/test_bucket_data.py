"""Data in a bucket, against an S3 server on loopback."""

import gzip
import io
import json
import zipfile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from devkit.commands import main
from devkit.config.flags import parse_settings
from devkit.config.mix import MixSource
from devkit.core import bucket
from devkit.core.bucket import Bucket
from devkit.core.errors import Failure, Refusal
from devkit.data.store import raw_tokens
from tests.data.test_tokens import FOREIGN, IDS
from tests.support import checkpoint_kit as kit
from tests.support import s3
from tests.support.data_inputs import jsonl, write
from tests.support.data_kit import corpus, packed, stream

TEXTS = [f"Story {number} of the otter." for number in range(4)]


@pytest.fixture(scope="module")
def server():
    with s3.serving() as server:
        yield server


@pytest.fixture
def url(server):
    server.fault = None
    return s3.new_url().replace("runs/one", "corpus")


def _parquet(texts):
    pq.write_table(pa.table({"text": texts}), sink := io.BytesIO())
    return sink.getvalue()


def _zip(files):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return sink.getvalue()


def _sides(data, **options):
    found = corpus(data, val_fraction=None, seq_len=4, **options)
    return found.fingerprint, stream(found.train), stream(found.validation)


def test_a_folder_of_every_format_is_the_same_data_as_on_disk(tmp_path, url):
    files = {
        "a/b.jsonl.gz": gzip.compress(jsonl(TEXTS[:2]).encode()),
        "a-b.parquet": _parquet(TEXTS[2:]),  # A bucket lists it before a/, and paths sort it after.
        "c é.csv": "text\none\ntwo\n",
        "d.zip": _zip({"in.txt": "zipped"}),
        "val.txt": "held out by name",
        "README.md": "about",
        ".hidden/e.txt": "hidden",
        "run/run.json": json.dumps({"text": "a run's"}),
        "run/metrics.jsonl": jsonl(["a run's"]),
    }
    for name, content in files.items():
        write(tmp_path, name, content)
    s3.upload(tmp_path, url)
    found = _sides(url + "/")
    assert found == _sides(tmp_path)
    assert found[1] == packed([*TEXTS, "one", "two", "zipped"])[: len(found[1])] and len(found[1]) > 100
    for data, val_data in [("**/*.gz", "d.zip"), ("a-b.parquet", "val.txt")]:
        on_disk = _sides(tmp_path / data, val_data=str(tmp_path / val_data))
        assert _sides(f"{url}/{data}", val_data=f"{url}/{val_data}") == on_disk
    mixes = [(MixSource(f"{at}/a", 1), MixSource(f"{at}/c é.csv", 3)) for at in (url, tmp_path)]
    assert len({corpus(None, mix=mix).fingerprint for mix in mixes}) == 1
    Bucket(url).write("a-b.parquet", _parquet([text.upper() for text in TEXTS[2:]]))
    assert stream(corpus(f"{url}/a-b.parquet").train) == packed([text.upper() for text in TEXTS[2:]])


@pytest.mark.parametrize(
    "project", [pytest.param(each, marks=[] if each == "megatron" else pytest.mark.slow) for each in FOREIGN]
)
def test_raw_tokens_have_their_headers_read(tmp_path, url, project):
    for name, content in FOREIGN[project].items():
        write(tmp_path, name, content)
    s3.upload(tmp_path, url)
    found = corpus(url, seq_len=59)
    assert stream(found.train) == IDS and found.fingerprint == corpus(tmp_path, seq_len=59).fingerprint


@pytest.mark.parametrize("is_large", [False, True])
def test_raw_tokens_are_read_by_ranges_and_a_change_stops_training(server, url, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(raw_tokens, "_READ_IN_FULL", 1000)
        monkeypatch.setattr(raw_tokens, "_SAMPLES", 2)
    ids = np.random.default_rng(0).integers(0, 257, 500_000).astype("<u2")
    Bucket(url).write("a.bin", ids.tobytes())
    rows, before = corpus(f"{url}/a.bin", seq_len=8).train, server.bytes_sent
    assert rows.read(np.array([60_000, 3]))[0].tolist() == [ids[480_000:480_008].tolist(), ids[24:32].tolist()]
    assert server.bytes_sent - before < 40_000
    Bucket(url).write("a.bin", ids[::-1].tobytes())
    with pytest.raises(Failure, match="since the job began"):
        rows.read(np.array([3]))
    monkeypatch.setattr(bucket, "PATIENCE", 0)
    server.fault = lambda *_: "error"
    with pytest.raises(Failure, match="cannot be reached"):
        rows.read(np.array([3]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["saved", "repository"])
def test_a_dataset_in_a_bucket_has_its_splits(tmp_path, url, kind):
    if kind == "saved":
        splits = {"train": TEXTS[:3], "test": TEXTS[3:]}
        datasets.DatasetDict({k: datasets.Dataset.from_dict({"text": v}) for k, v in splits.items()}).save_to_disk(
            tmp_path
        )
    else:
        files = "  - {split: train, path: x.jsonl}\n  - {split: test, path: y.jsonl}"
        write(tmp_path, "README.md", f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}\n---\n")
        write(tmp_path, "x.jsonl", jsonl(TEXTS[:3]))
        write(tmp_path, "y.jsonl", jsonl(TEXTS[3:]))
    s3.upload(tmp_path, url)
    found = corpus(url, val_data=url, val_fraction=None)
    assert (stream(found.train), stream(found.validation)) == (packed(TEXTS[:3]), packed(TEXTS[3:]))


def test_what_is_missing_or_has_a_login_is_refused(url):
    for name in (url, f"{url}/*.txt", "s3://no-such-bucket/a.txt"):
        with pytest.raises(Refusal, match="There is nothing at"):
            corpus(name)
    for flags in (["--data", "s3://ann:hunter2@b/a.txt"], ["--mix", "s3://b/a.txt?key=hunter2=1"]):
        with pytest.raises(Refusal, match="a login or a query") as refusal:
            parse_settings(flags)
        assert "hunter2" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.bin", "a.jsonl"])
def test_a_run_moves_between_a_disk_and_a_bucket_and_commands_read_the_data(tmp_path, url, name):
    path = write(tmp_path, f"data/{name}", jsonl(["1 2 3 45 678 9"] + [str(7**power) for power in range(30)]))
    flags = ["--model-set", "vocab_size=257"]
    if name == "a.bin":
        kit.write_tokens(path)
    s3.upload(path.parent, url)
    kit.train(tmp_path / "disk", *flags, data=path)
    kit.train(tmp_path / "moved", *flags, data=path, before=kit.stop_at(3))
    kit.train(tmp_path / "moved", *flags, data=url, env={"DEVKIT_CACHE": tmp_path / "blank"})
    kit.assert_identical(tmp_path / "moved", tmp_path / "disk")
    kit.train(tmp_path / "ranks", *flags, "--spawn", 2, data=url)
    for ours, theirs in zip(kit.numbers(tmp_path / "ranks"), kit.numbers(tmp_path / "disk"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    assert kit.harness.run_cli(["eval", tmp_path / "moved", "--backend", "cpu"]).returncode == 0
    assert main(["prepare", "--data", url, "--seq-len", "8"]) == 0
    if name == "a.jsonl":
        assert main(["tokenizer", "--data", url, "--vocab-size", "260", "--out", str(tmp_path / "bpe")]) == 0
