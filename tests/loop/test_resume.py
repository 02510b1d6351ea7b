"""Running the same command again: what continues, what is finished, what branches and what is refused."""

import functools
import json
import os
import shutil
import signal

import pytest
import torch

import devkit
from devkit.loop import resume
from tests.support import checkpoint_kit as kit
from tests.support import harness
from tests.support.checkpoint_kit import DROPOUT, STEPS, checkpoint, refused, run_json, saved_steps, train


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
    """Another optimizer, a frozen weight, and a `break`."""
    with devkit.Run(rt, devkit.parse_settings([str(word) for word in argv[1:]])) as run:
        model = devkit.prepare_model(rt, run.spec, run.settings)
        optimizer = torch.optim.NAdam(model.parameters()[1:], lr=0.01)
        for batch in run.batches(model, optimizer):
            loss = model.forward_backward(batch)
            run.report(loss=loss, grad_norm=rt.step(optimizer), lr=0.01)
            if batch.step == leave_after:
                break
    return run.status


def test_an_edited_recipe_resumes_too(tmp_path):
    def run(name, leave_after):
        return harness.run_ranks(_edited_recipe, 1, kit.command(tmp_path / name), leave_after, precision="fp32")

    assert (run("whole", None), run("parts", 3), run("parts", None)) == (["finished"], ["interrupted"], ["finished"])
    kit.assert_identical(tmp_path / "parts", tmp_path / "whole")


def test_a_finished_run_says_so_and_is_left_alone(finished):
    before = kit.contents(finished)
    assert "already finished" in train(finished, *DROPOUT).stdout
    assert kit.contents(finished) == before


def test_more_steps_extend_a_run(finished, reference):
    train(finished, *DROPOUT, "--steps", STEPS + 2)
    assert [line["step"] for line in kit.numbers(finished)] == list(range(1, STEPS + 3))
    assert kit.numbers(finished)[:STEPS] == kit.numbers(reference)
    weights = "model/model.safetensors"
    assert (finished / weights).read_bytes() != (reference / weights).read_bytes()


def test_a_lost_model_is_exported_again(finished, reference):
    shutil.rmtree(finished / "model")
    train(finished, *DROPOUT)
    kit.assert_identical(finished, reference)


def test_a_branch_continues_and_leaves_its_origin_alone(reference, tmp_path):
    before, flags = kit.contents(reference), (*DROPOUT, "--resume", checkpoint(reference, 4))
    train(tmp_path / "branch", *flags, before=kit.stop_at(6))
    assert "after step 6" in train(tmp_path / "branch", *flags).stdout
    assert kit.numbers(tmp_path / "branch") == kit.numbers(reference)[4:]
    assert kit.contents(reference) == before


def test_a_run_is_never_overwritten(stopped):
    assert "will not overwrite" in refused(stopped, *DROPOUT, "--resume", "never")
    assert "would overwrite" in refused(stopped, *DROPOUT, "--resume", checkpoint(stopped, 2))
    assert "leaves nothing to train" in refused(stopped, *DROPOUT, "--steps", 2)
    shutil.rmtree(stopped / "checkpoints")
    assert "no checkpoint left" in refused(stopped, *DROPOUT)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--seq-len", 4), "--seq-len was 8 and is now 4"),
        (("--batch-size", 4), "--batch-size was 6 and is now 4"),
        (("--seed", 1), "--seed"),
        (("--model-set", "num_hidden_layers=3"), "num_hidden_layers was 2 and is now 3"),
        (("--val-fraction", 0.3), "--val-fraction"),
    ],
)
def test_a_changed_run_is_refused_by_name(stopped, flags, named):
    assert named in refused(stopped, *DROPOUT, *flags)


def test_changed_data_under_the_same_name_is_refused(stopped):
    assert "--data" in refused(stopped, *DROPOUT, data=kit.write_tokens(stopped.parent / "tokens.bin", seed=1))


def test_run_json_works_as_a_config(stopped, reference):
    data = kit.write_tokens(stopped.parent / "tokens.bin")
    result = harness.run_cli(["pretrain", "--config", stopped / "run.json", "--out", stopped, "--data", data])
    assert result.returncode == 0, result.output
    kit.assert_identical(stopped, reference)


def test_a_chosen_batch_size_is_rounded_up_printed_and_kept(tmp_path):
    def run(ranks, steps):
        argv = kit.command(tmp_path / "run", "--spawn", ranks, "--steps", steps)
        del argv[argv.index("--batch-size") : argv.index("--batch-size") + 2]
        return harness.run_cli(argv).stdout

    assert "batch size 15 x 8" in run(5, 1)
    assert "batch size 15 x 8" in run(1, 2)
    assert run_json(tmp_path / "run")["settings"]["batch_size"] == 15


def test_keep_prunes_the_oldest(tmp_path):
    train(tmp_path / "run", "--keep", 2)
    assert saved_steps(tmp_path / "run") == [6, 8]


def test_two_live_jobs_cannot_share_a_folder(tmp_path):
    out = tmp_path / "run"
    with harness.start_cli(kit.command(out), before=kit.at_step(2, kit.send(signal.SIGSTOP))) as first:
        first.wait_for_output("step 1/")
        assert "Another job is running" in train(out, status=2).stderr


def _go_to_own_folder(root, rank):
    (root / str(rank)).mkdir()
    os.chdir(root / str(rank))
    resume._SHARING_PATIENCE = 0.2


def test_a_folder_that_not_all_ranks_see_is_refused(tmp_path):
    flags = ("--spawn", 2, "--out", "run")
    result = train(tmp_path / "run", *flags, status=2, before=functools.partial(_go_to_own_folder, tmp_path))
    assert "not seen by rank 1" in result.stderr


def test_a_newer_format_is_refused_and_not_taken_for_damage(stopped):
    manifest = checkpoint(stopped, 3) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 4}))
    assert "Upgrade" in refused(stopped, *DROPOUT)


def test_a_model_newer_than_the_last_whole_checkpoint_is_kept(finished):
    (finished / "model" / "README.md").write_text("my model card")
    train(finished, *DROPOUT, "--steps", STEPS + 2)
    newest = kit.contents(finished / "model")
    assert (finished / "model" / "README.md").read_text() == "my model card"
    kit.flip_byte(checkpoint(finished, STEPS + 2) / ".metadata")
    assert "kept as earlier-model" in train(finished, *DROPOUT).stdout
    assert kit.contents(finished / "earlier-model") == newest
    assert kit.numbers(finished)[-1]["step"] == STEPS


def test_a_resume_keeps_as_many_checkpoints_as_before(stopped):
    argv = kit.command(stopped, *DROPOUT)
    del argv[argv.index("--keep") : argv.index("--keep") + 2]
    assert harness.run_cli(argv).returncode == 0
    assert saved_steps(stopped) == [2, 3, 4, 6, 8]


def test_an_extended_trial_gets_its_warm_up_and_the_jump_is_announced(tmp_path):
    train(tmp_path / "run", "--steps", 2)
    output = train(tmp_path / "run", "--steps", 400, before=kit.stop_at(3)).stdout
    assert "--warmup-steps was 0 and is now 100" in output and "jumps from 0.001 at step 2 to 0.0003" in output
    assert kit.numbers(tmp_path / "run")[-1]["lr"] == pytest.approx(0.01 * 3 / 100)


def test_other_pretrained_weights_are_refused_and_a_cut_model_is_repaired(reference, tmp_path):
    base, out = shutil.copytree(reference / "model", tmp_path / "base"), tmp_path / "run"
    flags, weights = ("--model", base, "--pretrained", "--steps", 2), out / "model" / "model.safetensors"
    train(out, *flags)
    whole = weights.read_bytes()
    os.truncate(weights, len(whole) // 2)
    train(out, *flags)
    assert weights.read_bytes() == whole
    shutil.copy(weights, base)
    assert "other pretrained weights" in refused(out, *flags, "--steps", 4)


def test_a_cooldown_from_the_trunk_equals_the_run_that_was_planned_so(tmp_path):
    trunk, branch, planned = (tmp_path / name for name in ("trunk", "branch", "planned"))
    common = ("--warmup-steps", 2, "--optimizer", "muon")
    cooldown = (*common, "--schedule", "wsd", "--decay-steps", 4)
    train(trunk, *common, "--schedule", "wsd", "--decay-steps", 0, "--steps", 5)
    train(planned, *cooldown)
    assert "jumps" not in train(branch, *cooldown, "--resume", checkpoint(trunk, 4)).stdout
    assert kit.numbers(branch) == kit.numbers(planned)[4:]
    torch.testing.assert_close(*(kit.tensors(checkpoint(out, STEPS)) for out in (branch, planned)), rtol=0, atol=0)


def test_a_branch_takes_new_data_only_when_told_to(reference, tmp_path):
    out, data = tmp_path / "branch", kit.write_tokens(tmp_path / "better.bin", seed=1)
    flags = (*DROPOUT, "--resume", checkpoint(reference, 4))
    assert "--new-data" in refused(out, *flags, data=data)
    assert "--new-data" in refused(out, *flags, "--seq-len", 4)
    argv = kit.command(out, *flags, "--new-data", "--seq-len", 4, "--batch-size", 5, "--tokens", 250, data=data)
    del argv[argv.index("--steps") : argv.index("--steps") + 2]
    for before in (kit.stop_at(5), None):
        assert (result := harness.run_cli(argv, before=before)).returncode == 0, result.output
    assert [(line["step"], line["tokens"]) for line in kit.numbers(out)] == [(5, 212), (6, 232), (7, 252)]
    assert kit.tensors(checkpoint(out, 7))["optimizer.model.norm.weight.step"] == 7
