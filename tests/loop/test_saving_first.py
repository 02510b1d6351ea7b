"""Whatever ends a run between two steps, those steps are saved. Each fault is injected for real."""

import os
import signal
import time
from functools import partial

import pytest

from devkit.data.batches import Feed
from tests.support import checkpoint_kit as kit
from tests.support.checkpoint_kit import saved_steps, train

TWO = ("--spawn", 2, "--save-every", 0)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    out = tmp_path_factory.mktemp("reference") / "run"
    train(out, *TWO)
    return out


def _in_validation(action, only_rank, rank):
    """`action` happens before the second batch of a validation that would then never end."""
    validation = Feed.validation

    def endless(feed, *args):
        batch = next(iter(validation(feed, *args)))
        yield batch
        if rank == only_rank:
            action()
        while True:
            time.sleep(0.02)
            yield batch

    Feed.validation = endless


def _raise(error):
    raise error


def _signal(number):
    os.kill(os.getpid(), number)


def _wait():
    pass


def _kill_once_saved(folder):
    while not kit.checkpoint(folder, 4).exists():
        time.sleep(0.02)
    _signal(signal.SIGKILL)


@pytest.mark.parametrize(
    ("action", "flags", "status", "said"),
    [
        (partial(_signal, signal.SIGTERM), (), 0, "Stopped by SIGTERM"),
        (partial(_raise, FileNotFoundError("val.bin has moved")), (), 1, "val.bin has moved. Step 4 is saved"),
        (_kill_once_saved, ("--save-every", 4), 1, "killed by SIGKILL"),
    ],
)
def test_interrupted_validation_loses_no_step_and_runs_at_the_resume(tmp_path, reference, action, flags, status, said):
    out = tmp_path / "run"
    action = partial(action, out) if action is _kill_once_saved else action
    assert said in train(out, *TWO, *flags, status=status, before=partial(_in_validation, action, 1)).output
    assert saved_steps(out) == [4]
    train(out, *TWO, "--tracker", "csv")
    kit.assert_identical(out, reference)
    assert len((out / "metrics.csv").read_text().splitlines()) == 1 + kit.STEPS


def test_a_run_is_finished_only_after_its_last_validation(tmp_path):
    out, flags = tmp_path / "run", ("--steps", 2)
    train(out, *flags, before=partial(_in_validation, partial(_signal, signal.SIGTERM), 0))
    assert (saved_steps(out), kit.run_json(out)["status"]) == ([2], "interrupted")
    late = train(out, *flags, "--time-limit", 1, status=1, before=partial(_in_validation, _wait, 0))
    assert "does not fit in the time limit" in late.stderr
    train(out, *flags)
    assert kit.run_json(out)["status"] == "finished" and "val_loss" in kit.numbers(out)[-1]
    assert [line["step"] for line in kit.numbers(out)] == [1, 2] and (out / "model" / "model.safetensors").exists()


def _fail_to_read_step_6(rank):
    training = Feed.training

    def failing(*args, **options):
        for batch in training(*args, **options):
            if batch.step == 6 and rank == 1:
                raise OSError(116, "Stale file handle")
            yield batch

    Feed.training = failing


def _fail_in_the_model_on_one_rank(rank):
    from devkit.lm.engine.model import LanguageModel

    if rank == 1:
        LanguageModel.validation_loss = lambda *args: 1 / 0


def _replace_the_metrics(run):
    os.rename(run.folder / "metrics.jsonl", run.folder / "kept.jsonl")
    (run.folder / "metrics.jsonl").mkdir()


@pytest.mark.parametrize(
    ("before", "saved", "said"),
    [
        (_fail_to_read_step_6, 5, "On rank 1: OSError: [Errno 116] Stale file handle. Step 5 is saved"),
        (_fail_in_the_model_on_one_rank, 4, "ZeroDivisionError"),
        (kit.at_step(2, _replace_the_metrics, rank=0), 3, "metrics.jsonl cannot be written"),
    ],
)
def test_an_error_on_one_rank_that_leaves_the_weights_sound_is_saved_first(tmp_path, reference, before, saved, said):
    out = tmp_path / "run"
    result = train(out, *TWO, status=1, before=before)
    assert said in result.stderr and result.stderr.count("error:") == 1, result.output
    assert (saved_steps(out), kit.run_json(out)["status"]) == ([saved], "failed")
    if saved == 5:
        train(out, *TWO)
        kit.assert_identical(out, reference)
