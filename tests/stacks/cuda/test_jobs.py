"""Whole jobs, as a user starts them, against the same jobs on the CPU."""

import json
import random
import sys

import null_gpu
import pytest
import torch

from tests.data import test_chat_runs
from tests.stacks.cuda.kit import NO_PTXAS, on_gpus
from tests.support import chat_kit, harness
from tests.support import checkpoint_kit as kit

PRETRAIN = harness.ROOT / "recipes" / "pretrain.py"
ONECCL = ("bash", harness.ROOT / "tests" / "stacks" / "oneccl" / "run.sh")
SMALL = ("hidden_size=64", "intermediate_size=128", "num_hidden_layers=2")


def losses(out):
    return [line["loss"] for line in kit.numbers(out)]


def succeed(result):
    assert result.returncode == 0, result.output
    return result.stdout


def test_a_compiled_job_under_torchrun_follows_the_cpu_and_resumes_on_oneccl(tmp_path):
    words = ["thou", "art", "the", "king", "of", "night", "and", "day", "my", "lord.\n"]
    (tmp_path / "book.txt").write_text(" ".join(random.Random(0).choices(words, k=6000)))
    flags = ["--data", tmp_path / "book.txt", "--model-set", *SMALL, "--seq-len", 32, "--batch-size", 4]
    flags += ["--schedule", "constant", "--warmup-steps", 5, "--lr", 2e-3, "--log-every", 1, "--threads", 1]
    torchrun = [*harness.TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, PRETRAIN]
    on_cpu, moved = tmp_path / "cpu", tmp_path / "moved"
    fp32_to_the_end = ["--precision", "fp32", "--steps", 24]
    succeed(harness.run_cli(["pretrain", "--backend", "cpu", *flags, *fp32_to_the_end, "--out", on_cpu]))

    succeed(harness.run_command([*torchrun, "--backend", "cuda", *flags, "--steps", 20, "--out", moved], timeout=900))
    speed = kit.run_json(moved)["model"]["speed"]
    assert all(speed[path] for path in ("compile", "fused_loss", "attention_kernel", "graphs", "checked")), speed
    assert not speed["declined"] and not speed["graph_breaks"] and kit.saved_steps(moved) == [20]

    resume = [sys.executable, PRETRAIN, "--backend", "oneccl", "--spawn", 2, "--tp", 2, *flags, *fp32_to_the_end]
    result = harness.run_command([*ONECCL, *resume, "--out", moved], env={"CUDA_VISIBLE_DEVICES": ""}, timeout=900)
    assert "Resuming" in succeed(result)
    assert losses(moved) == pytest.approx(losses(on_cpu), rel=3e-3) and losses(moved)[-1] < losses(moved)[0] - 2


def test_a_resume_with_dropout_in_a_graph_is_bit_identical(tmp_path):
    flags = ("--backend", "cuda", "--precision", "bf16", "--no-compile", "--graphs", "--steps", 4, *kit.DROPOUT)
    kit.train(tmp_path / "whole", *flags)
    kit.train(tmp_path / "parts", *flags, before=kit.stop_at(2))
    assert "Resuming" in kit.train(tmp_path / "parts", *flags).stdout
    kit.assert_identical(tmp_path / "parts", tmp_path / "whole", step=4)


def _flex_attention_has_run(run):
    kernels = " ".join(null_gpu.counts(detailed=True))
    assert "flex_attention_backward" in kernels or "triton_tem" in kernels, kernels


@pytest.mark.parametrize("way", ["--lora-rank 4", pytest.param("--spawn 2 --dp-mode fsdp", marks=pytest.mark.slow)])
def test_packed_fine_tuning_runs_flex_attention_in_compiled_blocks_and_follows_the_cpu(tmp_path, way):
    folder = test_chat_runs.prepare(tmp_path, chat_kit.tokenizer(), "wide")
    flags = ("--steps", 3, "--seq-len", 128, "--batch-size", 2, *way.split(), "--lr", 1e-2)
    succeed(harness.run_cli(["finetune", *test_chat_runs.command(folder, "cpu", *flags)]))
    argv = ["finetune", *test_chat_runs.command(folder, "cuda", *flags, "--backend", "cuda", "--precision", "bf16")]
    argv.append("--no-graphs")  # The hardware test of packed documents has them, and ptxas.
    succeed(harness.run_cli(argv, before=kit.at_step(3, _flex_attention_has_run), env=NO_PTXAS, timeout=900))
    described = kit.run_json(folder / "cuda")
    speed = described["model"]["speed"]
    assert described["settings"]["document_attention"] and speed["compile"] and speed["attention_kernel"]
    assert not speed["declined"] and not speed["graph_breaks"]
    assert described["settings"]["activation_checkpointing"] == ("selective" if "fsdp" in way else False)
    for found, expected in zip(kit.numbers(folder / "cuda"), kit.numbers(folder / "cpu"), strict=True):
        assert found["loss"] == pytest.approx(expected["loss"], rel=3e-3)
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=3e-2)


def test_the_doctor_finds_nothing_wrong_with_the_device_or_nccl():
    """Its checks of each layout repeat the parity cases, and are left to the hardware test of the whole doctor."""
    checks = ("--checks", "device", "collectives", "resume")
    result = harness.run_cli(
        ["doctor", "--backend", "cuda", "--spawn", 2, "--timeout", 600, "--json", *checks], env=NO_PTXAS, timeout=900
    )
    found = {check["name"]: check["status"] for check in json.loads(succeed(result))["checks"]}
    assert found["save and resume"] == found["all-to-all"] == "passed" and "failed" not in found.values()


def _own_loop(rt, options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()) for _ in range(2)))
    dataset = torch.utils.data.TensorDataset(torch.randn(22, 8))
    model = rt.prepare(model, **options)
    optimizer, found = torch.optim.AdamW(model.parameters(), 0.05), []
    for (inputs,) in rt.loader(dataset, batch_size=4):
        with rt.autocast():
            loss = model(inputs).square().mean()
        rt.backward(loss)
        found += [rt.step(optimizer, clip_norm=0.1).item(), rt.mean(loss).item()]
    return found


def _own_loops(rt, *cases):
    return [_own_loop(rt, options) for options in cases]


def test_a_loop_of_your_own_gives_the_cpus_numbers():
    expected = harness.run_ranks(_own_loop, 2, {}, precision="fp32")[0]
    cases = {}, {"dp_mode": "fsdp"}, {"compile": True}
    for found in on_gpus(_own_loops, 2, *cases, precision="fp32", env=NO_PTXAS, timeout=900)[0]:
        assert found == pytest.approx(expected, abs=1e-5)
