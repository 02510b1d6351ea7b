"""FP8 really runs, within bounds of the plain loop, under each layout; and what cannot work is refused."""

import sys

import checkpoint_kit as kit
import harness
import layouts
import pytest
import torch

from backends.cpu import CpuBackend

SCALINGS = ("tensorwise", "rowwise", "rowwise_with_gw_hp")

outcome = layouts.matrix(
    {
        2: [
            *(
                f"wide --fp8 {scaling} --precision {precision}"
                for scaling in SCALINGS
                for precision in ("fp32", "bf16")
            ),
            "gpt2 --fp8 tensorwise",
            "wide --fp8 tensorwise --compile",
            "wide --fp8 tensorwise --compile --no-packing",
            "wide --fp8 tensorwise --dp-mode fsdp --deferred-init --precision bf16",
            "wide --fp8 rowwise --cp 2 --activation-checkpointing",
            "wide --fp8 tensorwise --pp 2 --precision fp16",
            *(f"wide --fp8 {scaling} --tp 2" for scaling in SCALINGS),
            "gpt2 --fp8 tensorwise --tp 2 --sequence-parallel",
        ],
        4: ["wide --fp8 tensorwise --tp 2 --dp-mode fsdp --deferred-init --precision bf16"],
    }
)


def test_fp8_rounds_but_follows_the_plain_loop_and_moves_every_weight(outcome):
    """Gathering the outcome has shown that replicas are equal, bit for bit."""
    expected = layouts.reference(outcome.family, outcome.packing)
    ours, theirs = (
        torch.cat([g[name].flatten() for name in outcome.last]) for g in (outcome.gradients[0], expected.gradients[0])
    )
    # bf16 alone stays below the lower bound. e5m2 keeps 2 bits of a gradient.
    assert 0.06 < (ours - theirs).norm() / theirs.norm() < 0.5
    assert [line["loss"] for line in outcome.metrics] == pytest.approx(expected.losses, rel=0.02)
    assert outcome.metrics[-1]["val_loss"] == pytest.approx(expected.val_loss, rel=0.02)
    assert outcome.last.keys() == layouts.first_weights(outcome.family).keys()
    assert all(not torch.equal(weight, outcome.first[name]) for name, weight in outcome.last.items())
    report = outcome.run_json["fp8"]
    assert (report["level"], report["converted"]) == ("emulated", 18 if outcome.family == "gpt2" else 21)
    assert report["not_converted"] == {"the output head": ["lm_head"]}


def test_fp8_can_be_switched_on_and_off_at_a_resume(tmp_path):
    out = tmp_path / "run"
    for steps, scaling in ((2, "off"), (4, "rowwise"), (6, "off")):
        output = kit.train(out, "--steps", steps, "--fp8", scaling).output
        assert ("fp8: converted" in output) == (scaling != "off")
    assert [line["step"] for line in kit.numbers(out)] == [1, 2, 3, 4, 5, 6]
    assert kit.tensors(kit.checkpoint(out, 2)).keys() == kit.tensors(kit.checkpoint(out, 4)).keys()


def test_layers_that_cuda_would_refuse_are_named_and_left(tmp_path):
    result = kit.train(
        tmp_path / "run", "--fp8", "tensorwise", "--steps", 1, "--model-set", "intermediate_size=24", "head_dim=16"
    )
    assert "converted 8 layers" in result.stdout and "mlp.gate_proj" in result.stdout and "24 x 16" in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--model-set", "hidden_size=24", "head_dim=16"), "would convert no layer"),
        (("--seq-len", 7), "multiple of 16 tokens"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, flags, said):
    assert said in kit.refused(tmp_path / "run", "--fp8", "tensorwise", *flags)


def test_against_trains_both_ways_and_compares(tmp_path):
    kit.train(tmp_path / "run", "--fp8", "rowwise", "--lr", 0.002)  # The baseline must follow this, not the next flags.
    argv = ["fp8", *kit.command(tmp_path / "run", "--no-compile", "--against", "fp32")[1:]]
    result = harness.run_cli(argv)
    assert result.returncode == 0, result.output
    fp8, baseline = (kit.numbers(tmp_path / name) for name in ("run", "run/against-fp32"))
    assert [line["batch_checksum"] for line in fp8] == [line["batch_checksum"] for line in baseline]
    assert [line["lr"] for line in fp8] == [line["lr"] for line in baseline] and "fp8 rowwise" in result.stdout
    gap = fp8[-1]["val_loss"] - baseline[-1]["val_loss"]
    assert gap != 0 and f"loss gap {gap:+.4f}" in result.stdout
    assert "speed ratio" in result.stdout and "peak memory" in result.stdout


def test_torchao_is_imported_only_for_fp8_and_then_quietly(tmp_path):
    script = "import sys; from devkit.commands import main; main(sys.argv[1:]); print('torchao' in sys.modules)"
    for scaling in ("off", "tensorwise"):
        argv = kit.command(tmp_path / scaling, "--steps", 1, "--fp8", scaling)
        result = harness.run_command([sys.executable, "-c", script, *argv])
        assert (result.stdout.split()[-1], result.stderr) == (str(scaling != "off"), "")


def _gather_in_fp8(rank):
    CpuBackend.carries_fp8 = lambda *args: True


def test_gathering_weights_in_fp8_gives_the_losses_of_replicas(tmp_path):
    cases = ["wide --fp8 tensorwise", "wide --fp8 tensorwise --dp-mode fsdp --deferred-init"]
    replicated, gathered = layouts.train_cases(tmp_path, 2, cases, before=_gather_in_fp8).values()
    assert gathered.run_json["fp8"]["all_gather"]
    assert gathered.metrics[0]["loss"] == pytest.approx(replicated.metrics[0]["loss"], abs=1e-5)
    assert gathered.metrics[-1]["val_loss"] == pytest.approx(replicated.metrics[-1]["val_loss"], abs=1e-2)
