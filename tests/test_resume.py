"""Running the same command again: what continues, what is finished, what branches and what is refused."""

import json
import shutil
import signal

import checkpoint_kit as kit
import harness
import pytest
import torch
from checkpoint_kit import DROPOUT, STEPS, checkpoint, refused, run_json, saved_steps, train

import devkit


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    out = tmp_path_factory.mktemp("reference") / "run"
    train(out, *DROPOUT)
    return out


@pytest.fixture(scope="module")
def _stopped(tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped") / "run"
    train(out, *DROPOUT, before=kit.stop_at(3))
    return out


@pytest.fixture
def stopped(_stopped, tmp_path):
    """Interrupted after step 3, and moved, as is its data."""
    return shutil.copytree(_stopped, tmp_path / "run")


@pytest.fixture
def finished(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "run")


def test_resuming_within_an_epoch_and_across_one_is_bit_identical(stopped, reference):
    assert (run_json(stopped)["status"], saved_steps(stopped)) == ("interrupted", [2, 3])
    assert "after step 3" in train(stopped, *DROPOUT, before=kit.stop_at(5)).stdout
    assert "after step 5" in train(stopped, *DROPOUT).stdout
    kit.assert_identical(stopped, reference)
    assert run_json(stopped)["model"] == run_json(reference)["model"]


def test_dropout_matters_to_these_runs(reference, tmp_path):
    train(tmp_path / "run", "--steps", 1)
    assert kit.numbers(tmp_path / "run")[0]["loss"] != kit.numbers(reference)[0]["loss"]


def test_the_loss_scale_is_restored(tmp_path):
    def halved_twice(out):
        return kit.numbers(out)[-1]["loss_scale"] <= 2.0**28

    flags = ("--precision", "fp16", "--steps", 4)
    train(tmp_path / "whole", *flags, before=_start_with_a_scale_that_overflows)
    train(tmp_path / "parts", *flags, before=_overflow_and_stop)
    train(tmp_path / "parts", *flags)
    assert halved_twice(tmp_path / "whole")
    assert kit.numbers(tmp_path / "parts") == kit.numbers(tmp_path / "whole")


def _start_with_a_scale_that_overflows(rank):
    enter = devkit.Run.__enter__

    def enter_with_a_large_scale(run):
        run._rt.scaler.load_state_dict({"scale": 2.0**30, "clean_steps": 0})
        return enter(run)

    devkit.Run.__enter__ = enter_with_a_large_scale


def _overflow_and_stop(rank):
    _start_with_a_scale_that_overflows(rank)
    kit.stop_at(2)(rank)


def _edited_recipe(rt, argv, leave_after):
    """Another optimizer, a frozen weight, noise of its own, and a `break`."""
    with devkit.Run(rt, devkit.parse_settings([str(word) for word in argv[1:]])) as run:
        model = devkit.prepare_model(rt, run.spec, run.settings)
        optimizer = torch.optim.NAdam(list(model.tensors().values())[1:], lr=0.01)
        noise = torch.zeros(())
        for batch in run.batches(model, optimizer):
            loss = model.forward_backward(batch)
            rt.backend.set_rng_state(_between_steps) if batch.step > run._start.step + 1 else None
            run.report(loss=loss, grad_norm=rt.step(optimizer), lr=0.01, noise=noise)
            if batch.step == leave_after:
                break
    return run.status
