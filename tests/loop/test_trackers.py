import csv
import json
import sys

import pytest

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.loop.report import trackers
from devkit.loop.report.metrics import read_metrics
from devkit.loop.report.reporter import check_settings
from tests.support.reporting import log_steps

EXPECTED = [(step, 16.0 - step) for step in range(1, 9)]


def train_with_a_crash(folder, name):
    """The tracker joins at step 3. The run then falls back from step 6 to a checkpoint of step 4."""
    log_steps(folder, 1, 2)
    log_steps(folder, 3, 6, tracker=(name,), validate_at=[4])
    log_steps(folder, 5, 8, tracker=(name, name), validate_at=[8])


def test_csv_has_each_step_once(tmp_path):
    train_with_a_crash(tmp_path, "csv")
    with (tmp_path / "metrics.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(int(row["step"]), float(row["loss"])) for row in rows] == EXPECTED
    assert [row["val_loss"] for row in rows] == ["", "", "", "1.5"] * 2


def test_tensorboard_has_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_with_a_crash(tmp_path, "tensorboard")
    events = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == EXPECTED
    assert [event.step for event in events.Scalars("val_loss")] == [4, 8]
    assert {"lr", "grad_norm", "tokens_per_s", "peak_memory_gib"} <= set(events.Tags()["scalars"])


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    values = {"MODE": "offline", "ERROR_REPORTING": "false", "DISABLE_GIT": "true"}
    values |= dict.fromkeys(("X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO"), "true")
    values |= dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path / "home"))
    for name, value in values.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.delenv("WANDB_RUN_ID", raising=False)
    import wandb

    yield
    wandb.teardown()


def wandb_history(path):
    """A .wandb file is a LevelDB log: 32 KiB blocks of fragments, each behind a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, message = path.read_bytes(), 7, b""
    while (position := position + (-position % 32768 if -position % 32768 < 7 else 0)) + 7 <= len(content):
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        message += content[position + 7 : (position := position + 7 + length)]
        if kind in (1, 4):
            items, message = Record.FromString(message).history.item, b""
            if items:
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb_continues_one_run_with_each_step_once(tmp_path, offline_wandb, capsys):
    train_with_a_crash(tmp_path, "wandb")
    assert "warning" not in capsys.readouterr().out
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and len({file.stem[:16] for file in files}) == 1
    assert sorted((row["_step"], row["loss"]) for file in files for row in wandb_history(file)) == EXPECTED


def test_a_tracker_that_cannot_start_is_dropped(tmp_path, capsys):
    (tmp_path / "tensorboard").write_text("a file where its folder should be")
    log_steps(tmp_path, 1, 3, tracker=("tensorboard", "csv"))
    assert capsys.readouterr().out.count("warning: --tracker tensorboard failed") == 1
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 1 + len(read_metrics(tmp_path)) == 4


@pytest.mark.parametrize("method", ["write", "close"])
def test_a_tracker_that_breaks_later_is_dropped(tmp_path, capsys, monkeypatch, method):
    def fail(*_):
        raise ConnectionError("the server went away")

    monkeypatch.setattr(trackers.CsvTracker, method, fail)
    log_steps(tmp_path, 1, 3, tracker=("csv",))
    assert capsys.readouterr().out.count("the server went away") == 1
    assert len(read_metrics(tmp_path)) == 3


def test_a_missing_library_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(Refusal, match="pip install wandb"):
        check_settings(Settings(tracker=("csv", "wandb")))
