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
from tests.loop import test_frozen as frozen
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


def _gan():
    torch.manual_seed(0)
    generator = nn.Sequential(nn.ConvTranspose2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.ConvTranspose2d(3, 1, 3))
    critic = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.LeakyReLU(), nn.Conv2d(3, 1, 2))
    return [generator, critic], TensorDataset(torch.randn(9, 2, 1, 1), torch.randn(9, 1, 4, 4))


def _gan_step(models, optimizers, batch, backward, step):
    (generator, critic), (noise, real) = models, batch
    fake = generator(noise)
    backward(F.softplus(-critic(real)).mean())
    backward(F.softplus(critic(fake.detach())).mean())
    step(optimizers[1])
    backward(loss := F.softplus(-critic(fake)).mean())
    step(optimizers[0])
    optimizers[1].zero_grad()
    return loss


def _gan_until_a_break(rt, folder, dp_mode):
    nets, dataset = _gan()
    models, best = [rt.prepare(net, dp_mode=dp_mode) for net in nets], {"step": 0}
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    state = {"models": models, "optimizers": optimizers, "best": best}

    def validate():
        best["step"] = loop.step
        return 1 / loop.step

    with devkit.Loop(rt, folder, state=state, steps=9, log_every=1, validate=validate, eval_every=2) as loop:
        for batch in loop.batches(rt.loader(dataset, 4, shuffle=False)):
            loop.report(loss=_gan_step(models, optimizers, batch, rt.backward, rt.step))
            if loop.step >= 4:
                break
    return loop.finished, loop.step, best["step"], [rt.full_state_dict(model) for model in models]


def _launch_each_twice(rt, folder):
    found = {}
    for mode in ("ddp", "fsdp"):
        found["gan", mode] = [_gan_until_a_break(rt, folder / f"gan-{mode}", mode) for _ in range(2)]
        found["peft", mode] = frozen._twice(rt, folder / f"peft-{mode}", build=frozen.peft_net, width=512, dp_mode=mode)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_gan_that_breaks_off_and_an_adapter_end_as_in_one_process(tmp_path, ranks):
    pytest.importorskip("peft")
    models, dataset = _gan()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    losses = [
        _gan_step(models, optimizers, batch, torch.Tensor.backward, lambda each: (each.step(), each.zero_grad())).item()
        for batch in (2 * list(DataLoader(dataset, 4)))[:4]
    ]
    expected = (True, 4, 4, [dict(model.state_dict()) for model in models])
    found = harness.run_ranks(_launch_each_twice, ranks, tmp_path, precision="fp32", threads=1)[-1]
    for mode in ("ddp", "fsdp"):
        torch.testing.assert_close(found["gan", mode], [expected] * 2, rtol=1e-4, atol=1e-5)
        assert series(tmp_path / f"gan-{mode}", "loss") == pytest.approx(losses, rel=1e-5)
        frozen.assert_plain(found["peft", mode], 4, frozen.peft_net(512))
        *others, weights = sorted(map(frozen.size, (tmp_path / f"peft-{mode}" / "checkpoints").iterdir()))
        assert weights < 1.1 * 4 * 512**2 and max(others) < 20_000 + 40_000 * ranks  # mostly random states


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
