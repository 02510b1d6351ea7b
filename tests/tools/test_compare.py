"""devkit compare, on real runs."""

import json
import shutil

import pytest

from devkit.commands import main
from devkit.loop.report.metrics import read_metrics
from tests.support import checkpoint_kit as kit
from tests.support import harness

ALIKE = ["--tp", "Initial weights: the same", "within fp32 rounding"]
LONGER = ("--steps", 14, "--save-every", 0)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    out = tmp_path_factory.mktemp("base") / "run"
    kit.train(out, *LONGER)
    return out


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (("--spawn", 2, "--tp", 2), 0, ALIKE),
        pytest.param(("--spawn", 4, "--tp", 2, "--cp", 2), 0, ALIKE, marks=pytest.mark.slow),
        (("--precision", "bf16", "--log-every", 5), 0, ["--precision", "within bf16 rounding"]),
        (("--lr", 0.011), 1, ["--lr", "Batches: the same", "PART at step 2"]),
        (("--precision", "bf16", "--min-lr", 0.0011), 1, ["Learning rate: DIFFERENT", "within bf16 rounding"]),
        (("--precision", "bf16", "--model-set", "rms_norm_eps=2e-6"), 1, ["Model: DIFFERENT rms_norm_eps."]),
        (("--seed", 1), 1, ["Initial weights: DIFFERENT", "Batches: DIFFERENT at step 1"]),
    ],
)
def test_compare_tells_rounding_from_a_change(base, tmp_path, flags, status, said):
    kit.train(tmp_path / "run", *LONGER, *flags)
    result = harness.run_cli(["compare", base, tmp_path / "run", "--plot", tmp_path / "both.png"])
    assert result.returncode == status, result.output
    assert all(text in result.stdout for text in [*said, "Speed: B runs at"]), result.stdout
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("field", "factor"), [("loss", 1.001), ("grad_norm", 1.01), ("loss", None)])
def test_a_sudden_gap_is_found_at_its_step(base, tmp_path, capsys, field, factor):
    other, lines = shutil.copytree(base, tmp_path / "run"), read_metrics(base)
    lines[11][field] = factor and lines[11][field] * factor
    (other / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert main(["compare", str(base), str(other)]) == 1
    assert f"PART at step 12: {field}" in capsys.readouterr().out
    assert main(["compare", str(base), str(other), "--tolerance", "0.01"]) == (factor is None)


def test_other_validation_rows_are_no_difference_in_training(tmp_path, capsys):
    for batches in (0, 1):
        kit.train(tmp_path / str(batches), "--steps", 2, "--batch-size", 2, "--eval-batches", batches)
    assert kit.numbers(tmp_path / "0")[-1]["val_loss"] != pytest.approx(
        kit.numbers(tmp_path / "1")[-1]["val_loss"], 1e-4
    )
    assert main(["compare", str(tmp_path / "0"), str(tmp_path / "1")]) == 0
    assert "Validation: not compared" in capsys.readouterr().out


@pytest.mark.parametrize("change", [{"fingerprint": "other"}, {"since_step": 14}])
def test_losses_on_other_validation_data_are_not_compared(base, tmp_path, change):
    other = shutil.copytree(base, tmp_path / "run")
    lines = [line | ({"val_loss": 99.0} if "val_loss" in line else {}) for line in read_metrics(base)]
    (other / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert main(["compare", str(base), str(other)]) == 1
    run = json.loads((base / "run.json").read_text())
    run["data"]["validation"] |= change
    (other / "run.json").write_text(json.dumps(run))
    assert main(["compare", str(base), str(other)]) == 0


def test_the_first_step_alone_proves_nothing(base, tmp_path, capsys):
    kit.train(tmp_path / "run", *LONGER, before=kit.stop_at(1))
    assert main(["compare", str(base), str(tmp_path / "run")]) == 2
    assert "only step 1 in common" in capsys.readouterr().err


def test_after_a_branch_the_tolerance_starts_afresh(tmp_path, capsys):
    trunk, branch = tmp_path / "trunk", tmp_path / "branch"
    flags = ("--steps", 42, "--save-every", 40, "--eval-every", 0)
    kit.train(trunk, *flags)
    kit.train(branch, *flags, "--resume", kit.checkpoint(trunk, 40), "--spawn", 2)
    assert main(["compare", str(trunk), str(branch)]) == 0
    lines = [line | {"loss": line["loss"] * 1.001} for line in read_metrics(branch)]
    (branch / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert main(["compare", str(trunk), str(branch)]) == 1
    assert "PART at step 41" in capsys.readouterr().out


def test_what_is_not_a_run_is_refused(base, tmp_path, capsys):
    assert main(["compare", str(base), str(tmp_path)]) == 2
    assert "is not a run" in capsys.readouterr().err


def test_a_late_gradient_norm_and_a_failed_run_do_not_pass(base, tmp_path):
    def late(name, factor):
        lines = [
            line | {"step": line["step"] + 500, "grad_norm": line["grad_norm"] * factor} for line in read_metrics(base)
        ]
        (shutil.copytree(base, tmp_path / name) / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return str(tmp_path / name)

    same, doubled, failed = late("same", 1), late("doubled", 2), late("failed", 1)
    assert (main(["compare", same, failed]), main(["compare", same, doubled])) == (0, 1)
    (tmp_path / "failed" / "run.json").write_text(json.dumps(kit.run_json(base) | {"status": "failed"}))
    assert main(["compare", same, failed]) == 1


def test_steps_that_only_one_run_skipped_are_named(base, tmp_path, capsys):
    lines = read_metrics(base)
    lines[5]["skipped_steps"] = [6]
    (shutil.copytree(base, tmp_path / "run") / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert main(["compare", str(base), str(tmp_path / "run")]) == 1
    assert "Skipped steps: DIFFERENT. A skipped none, and B 6." in capsys.readouterr().out


def test_a_sweep_is_ranked_with_failed_runs_last_and_other_validations_apart(base, tmp_path, capsys):
    trials = {"a": (0.1, 3.0, {}), "b": (0.2, 2.0, {}), "c": (0.3, 1.0, {"status": "failed"}), "d": (0.4, None, {})}
    for name, (lr, loss, changes) in {**trials, "e": (0.5, 0.5, {})}.items():
        run = json.loads((base / "run.json").read_text()) | changes
        run["settings"] |= {"lr": lr, "out": name} | ({"eval_batches": 1} if name == "e" else {})
        (tmp_path / name).mkdir()
        (tmp_path / name / "run.json").write_text(json.dumps(run))
        lines = [{"step": 1, "loss": 9.0, "val_loss": 0.1}, {"step": 2, "loss": lr, "val_loss": loss}]
        (tmp_path / name / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def table(*words):
        assert main(["compare", *map(str, words)]) == 0
        return [line.split() for line in capsys.readouterr().out.replace(f"{tmp_path}/", "").splitlines()]

    rows = table(tmp_path)
    assert rows[:3] == [
        ["val_loss", "step", "status", "run", "lr"],
        ["1", "2", "2", "finished", "b", "0.2"],
        ["2", "3", "2", "finished", "a", "0.1"],
    ]
    assert {(row[0], row[4]) for row in rows[3:5]} == {("-", "c"), ("-", "d")}
    assert "apart:" in rows[6] and rows[8] == ["1", "0.5", "2", "finished", "e"]
    assert [row[4] for row in table(tmp_path / "a", tmp_path / "d", "--by", "loss", "--highest")[1:]] == ["d", "a"]
    assert main(["compare", str(tmp_path), "--by", "val_los"]) == 2 and "val_loss?" in capsys.readouterr().err
