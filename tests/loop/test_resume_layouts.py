"""A checkpoint continues bit for bit under its own layout, and within rounding under any other."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import checkpoint_kit as kit
from tests.support import harness
from tests.support.checkpoint_kit import DROPOUT, STEPS, checkpoint, train

FIXTURE = harness.ROOT / "tests" / "fixtures" / "format-1"


@pytest.mark.parametrize(
    "layout",
    [
        "--spawn 3",  # With three ranks, a sum depends on where a gradient lies in its bucket.
        "--spawn 4 --tp 2 --dp-mode fsdp --deferred-init",
        "--spawn 4 --cp 2 --pp 2",
        pytest.param("--spawn 3 --shard-optimizer", marks=pytest.mark.slow),
    ],
)
def test_the_same_layout_is_bit_identical(tmp_path, layout):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    flags = (*DROPOUT, *layout.split(), "--steps", 5)
    train(whole, *flags)
    shutil.copytree(whole, parts)  # as a job leaves it that was killed after the checkpoint of step 2
    for path in (checkpoint(parts, 4), checkpoint(parts, 5), parts / "model"):
        shutil.rmtree(path)
    assert "after step 2" in train(parts, *flags).stdout
    kit.assert_identical(parts, whole, step=5)


def test_a_run_moves_through_layouts(tmp_path):
    moved, one = tmp_path / "moved", tmp_path / "one"
    flags = ("--schedule", "constant", "--warmup-steps", 0, "--lr", 1e-3)
    train(one, *flags)
    layouts = ("--spawn 4 --tp 2 --dp-mode fsdp", "--spawn 2 --pp 2", "--spawn 3 --shard-optimizer", "")
    for stage, layout in enumerate(layouts, 1):
        train(moved, *flags, *layout.split(), "--steps", 2 * stage)
    for ours, theirs in zip(kit.numbers(moved), kit.numbers(one), strict=True):
        assert ours["batch_checksum"] == theirs["batch_checksum"]
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), abs=1e-5)
    ours, theirs = (kit.tensors(checkpoint(out, STEPS)) for out in (moved, one))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("stored", "flags"),
    [("format-1", ""), ("format-2", ""), ("format-2", "--spawn 2 --pp 2 --pp-schedule zero-bubble")],
)
def test_a_run_of_each_format_still_resumes(tmp_path, stored, flags):
    """Each fixture was stopped after step 4. Never write one again: add one for each new format."""
    out = shutil.copytree(FIXTURE.parent / stored / "run", tmp_path / "run")
    assert "after step 4" in train(out, *flags.split(), data=FIXTURE / "tokens.bin").stdout
    expected = kit.numbers(FIXTURE.parent / stored / "uninterrupted")
    for ours, theirs in zip(kit.numbers(out), expected, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=0)
        assert ours["batch_checksum"] == theirs["batch_checksum"]


def test_checkpoints_are_listed_verified_and_exported(tmp_path):
    out = tmp_path / "run"
    train(out, "--spawn", 2, "--tp", 2, "--steps", 4)
    listing = harness.run_cli(["checkpoint", "list", out]).stdout
    assert "finished" in listing and "step-00000002" in listing and "step-00000004" in listing
    for source, target in ((out, "folder"), (checkpoint(out, 2), "weights.pt")):
        assert harness.run_cli(["checkpoint", "export", source, tmp_path / target]).returncode == 0
    for step, weights in (
        (4, AutoModelForCausalLM.from_pretrained(tmp_path / "folder").state_dict()),
        (2, torch.load(tmp_path / "weights.pt")),
    ):
        saved = kit.tensors(checkpoint(out, step), "model.")
        assert all(torch.equal(weights[name.removeprefix("model.")], tensor) for name, tensor in saved.items())
        assert torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])
    assert harness.run_cli(["checkpoint", "export", out, tmp_path / "weights.pt"]).returncode == 2
    assert harness.run_cli(["checkpoint", "verify", out]).returncode == 0
    kit.flip_byte(checkpoint(out, 2) / "__1_0.distcp")
    verified = harness.run_cli(["checkpoint", "verify", out])
    assert verified.returncode == 1 and "__1_0.distcp does not match" in verified.stdout
