import sys

import pytest

from devkit.commands import main
from devkit.commands.plot import draw_runs
from devkit.loop.report.metrics import read_metrics
from tests.support.reporting import log_steps


@pytest.fixture
def runs(tmp_path):
    folders = [tmp_path / "_first $x^$", tmp_path / "second"]
    for folder, last in zip(folders, (4, 1), strict=True):
        folder.mkdir()
        log_steps(folder, 1, last, validate_at=[2])
    return folders


def test_the_curves_are_the_metrics(runs):
    with (runs[0] / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss": null}\n{"step": 6, "lo')
    losses, rates, speeds = ([line.get_xydata().tolist() for line in panel.lines] for panel in draw_runs(runs).axes)
    assert losses == [[[1, 15], [2, 14], [3, 13], [4, 12]], [[2, 1.5]], [[1, 15]]]
    assert rates == [[[step, step / 1000] for step in (1, 2, 3, 4)], [[1, 0.001]]]
    assert speeds[1] == [[1, read_metrics(runs[1])[0]["tokens_per_s"]]]


def test_the_command_writes_a_picture_that_names_each_run(runs, tmp_path):
    assert main(["plot", str(runs[1] / "metrics.jsonl")]) == 0
    assert (runs[1] / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert main(["plot", *map(str, runs), "--out", str(out := tmp_path / "new" / "both.svg")]) == 0
    assert "_first" in out.read_text() and "second" in out.read_text()


def test_refusals(runs, tmp_path, capsys, monkeypatch):
    assert main(["plot", str(runs[0]), str(tmp_path / "absent")]) == 2
    assert main(["plot", str(runs[0]), "--out", str(runs[0] / "metrics.jsonl")]) == 2
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["plot", str(runs[0])]) == 2
    errors = capsys.readouterr().err.splitlines()
    assert all(part in error for part, error in zip(("absent", ".png", "pip install"), errors, strict=True))
