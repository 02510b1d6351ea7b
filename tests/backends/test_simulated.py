"""Training on a simulated device that stands for an Intel GPU or a plug-in's: no float64, and `Backend`'s defaults."""

import pytest
import torch
import torch.distributed as dist

from tests.support import checkpoint_kit as kit
from tests.support import harness, layouts
from tests.support.simulated.plug_in import needs_device, simulated_backends  # noqa: F401

pytestmark = pytest.mark.usefixtures("simulated_backends")

LAYOUTS = {
    2: ["llama --dp-mode fsdp", "gpt2 --tp 2", "mistral --cp 2", "llama --pp 2", "llama", "three-heads --cp 2"],
    4: [
        "llama --dp-mode hsdp --dp-shard 2",
        "qwen3 --tp 2 --sequence-parallel --no-loss-parallel",
        "llama --tp 2 --cp 2 --dp-mode fsdp --deferred-init",
        "llama --pp 2 --tp 2 --activation-checkpointing",
        "llama --pp 2 --no-packing",
    ],
}
on_device = layouts.matrix(
    {1: ["llama", "gpt2 --pretrained --deferred-init"], 2: LAYOUTS[2][:4]},
    slow={2: LAYOUTS[2][4:], 4: LAYOUTS[4]},
    backend="sim",
)


@needs_device
def test_each_layout_runs_on_the_device(on_device):
    layouts.assert_matches_plain(on_device)
    assert on_device.run_json["backend"]["name"] == "sim"


@needs_device
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_run_resumes_on_the_device_bit_for_bit_with_dropout_and_loss_scaling(tmp_path, ranks):
    flags = ("--backend", "sim", "--precision", "fp16", "--spawn", ranks, "--steps", 5, *kit.DROPOUT)
    kit.train(tmp_path / "whole", *flags)
    kit.train(tmp_path / "parts", *flags, before=kit.stop_at(2))
    assert "Resuming" in kit.train(tmp_path / "parts", *flags).stdout
    kit.assert_identical(tmp_path / "parts", tmp_path / "whole", step=5)
    assert kit.numbers(tmp_path / "whole")[0]["loss_scale"] == 2**16


@needs_device
def test_a_run_moves_between_backends(tmp_path):
    flags = ("--schedule", "constant", "--warmup-steps", 0, "--lr", 1e-3)
    kit.train(tmp_path / "cpu", *flags)
    for steps, backend in ((3, "cpu"), (6, "sim"), (8, "cpu")):
        kit.train(tmp_path / "moved", *flags, "--steps", steps, "--backend", backend)
    moved, stayed = ([line["loss"] for line in kit.numbers(tmp_path / name)] for name in ("moved", "cpu"))
    assert moved == pytest.approx(stayed, abs=1e-5)


def _own_loop(rt, fault=None):
    model = rt.prepare(torch.nn.Linear(4, 2))
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    data = torch.utils.data.TensorDataset(torch.linspace(-1, 1, 40).view(10, 4))
    for (inputs,) in rt.loader(data, batch_size=4):
        loss = model(inputs.cpu() if fault == "cpu" else inputs).square().mean()
        rt.backward(loss)
        rt.step(optimizer, clip_norm=0.1)
        losses.append(rt.mean(loss).item())
    if fault == "avg":
        dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
    if fault == "float64":
        loss.double()
    if fault == "host collective":
        dist.all_reduce(torch.ones(1))
    return losses


@needs_device
def test_a_loop_of_your_own_gives_the_cpus_losses():
    on_cpu, on_sim = (harness.run_ranks(_own_loop, 2, backend=name, precision="fp32")[0] for name in ("cpu", "sim"))
    assert on_sim == pytest.approx(on_cpu, abs=1e-6)


@needs_device
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("cpu", "got a tensor on cpu"),
        ("avg", "cannot reduce with AVG"),
        ("float64", "no float64"),
        ("host collective", "not on sim"),
    ],
)
def test_the_check_bites(fault, said):
    with pytest.raises(harness.RanksFailed, match=said):
        harness.run_ranks(_own_loop, 2, fault, backend="sim")
