"""Runs that are drawn at random, and the examples, give the result of one process on any ranks."""

import random
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import devkit
from tests.loop.test_loop import series
from tests.support import harness

CASES, STEPS = range(8), 5


def _draw(case):
    """A problem, and for each launch the steps at which it stops and its layout."""
    draw = random.Random(case)
    torch.manual_seed(case)
    size, batch = draw.randint(1, 14), draw.randint(3, 8)
    targets = torch.randint(3, (size, 4)).where(torch.rand(size, 4) < torch.rand(size, 1), -100)
    order = draw.choices(range(size), k=size)
    targets[order[::batch], 0] = 0  # Each batch has something to count, or plain PyTorch's loss is NaN.
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Tanh(), nn.Conv1d(3, 3, 1))
    loss = nn.CrossEntropyLoss(draw.choice([None, torch.rand(3) + 0.1]), label_smoothing=draw.choice([0, 0.1]))
    stops = [*sorted(draw.choices(range(1, STEPS + 1), k=2)), STEPS]
    launches = [(stop, draw.choice(["ddp", "fsdp"])) for stop in stops]
    return model, loss, (TensorDataset(torch.randn(size, 2, 4), targets), batch), order, launches


def _loss(criterion, outputs, targets):
    return criterion(outputs, targets) + F.softplus(outputs).mean()


def _launch(rt, folder, cases):
    weights = {}
    for case, launch in cases.items():
        net, criterion, batching, order, launches = _draw(case)
        model = rt.prepare(net, dp_mode=launches[launch][1])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        state = {"model": model, "optimizer": optimizer}
        with devkit.Loop(rt, folder / str(case), state=state, steps=launches[launch][0], log_every=1) as loop:
            for inputs, targets in loop.batches(rt.loader(*batching, sampler=order)):
                rt.backward(loss := _loss(criterion, model(inputs), targets))
                rt.step(optimizer, clip_norm=0.5)
                loop.report(loss=loss)
        weights[case] = rt.full_state_dict(model)
    return weights


def test_any_sizes_masks_ranks_and_stops_give_the_run_of_one_process(tmp_path):
    weights = {}
    # Each case begins on another number of ranks, and goes through all three.
    for turn, ranks in enumerate([2, 3, 1, 2, 3]):
        launches = {case: turn - case % 3 for case in CASES if 0 <= turn - case % 3 < 3}
        weights |= harness.run_ranks(_launch, ranks, tmp_path, launches, precision="fp32", threads=1)[-1]
    for case in CASES:
        (model, criterion, batching, order, _), losses = _draw(case), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for inputs, targets in (STEPS * list(DataLoader(*batching, sampler=order)))[:STEPS]:
            (loss := _loss(criterion, model(inputs), targets)).backward()
            losses.append(loss.item())
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        assert series(tmp_path / str(case), "loss") == pytest.approx(losses, rel=1e-5), case
        torch.testing.assert_close(weights[case], dict(model.state_dict()), rtol=1e-4, atol=1e-5)


def _example(name, *flags):
    script = harness.ROOT / "examples" / name
    result = harness.run_command([sys.executable, script, "--backend", "cpu", "--precision", "fp32", *flags])
    assert result.returncode == 0, result.output
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags"), [("image_classifier.py", []), ("seq2seq.py", ["--dp-mode", "fsdp"])])
def test_an_example_learns_and_prints_the_same_on_any_ranks(name, flags):
    alone, spread = (
        [float(number) for number in re.findall(r"(?:loss|accuracy|answers) ([\d.]+)", output)]
        for output in (_example(name, "--epochs", 2, "--spawn", ranks, *flags) for ranks in (1, 3))
    )
    assert len(alone) == 4 and alone[2] < alone[0] and spread == pytest.approx(alone, abs=2e-3)


@pytest.mark.slow
def test_the_hand_written_gpt_is_the_same_under_fsdp_and_tensor_parallelism(tmp_path):
    flags = ["--width", 32, "--layers", 2, "--steps", 3, "--data", harness.ROOT / "examples" / "own_gpt.py"]
    _example("own_gpt.py", *flags, "--out", tmp_path / "alone")
    _example("own_gpt.py", *flags, "--out", tmp_path / "spread", "--spawn", 4, "--tp", 2, "--dp-mode", "fsdp")
    for field in ("loss", "grad_norm", "val_loss"):
        assert series(tmp_path / "spread", field)[-1] == pytest.approx(series(tmp_path / "alone", field)[-1], rel=1e-4)
