"""Frozen weights are stored once for all of a run's checkpoints."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import devkit
from devkit.loop.checkpoint.manifest import Damaged, verify
from devkit.loop.checkpoint.weights import read_state
from tests.support import harness
from tests.support import loop_kit as kit
from tests.support.checkpoint_kit import checkpoint, saved_steps

FIXTURE = harness.ROOT / "tests" / "fixtures" / "format-3" / "loop"


def new_net(width, seed=1):
    """Its middle layer is frozen."""
    torch.manual_seed(seed)
    frozen = nn.Linear(width, width).requires_grad_(False)
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), frozen, nn.Tanh(), nn.Linear(width, 1))


def peft_net(width, seed=1):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(new_net(width, seed), LoraConfig(r=1, target_modules=["2"]))


def train(rt, folder, steps, build=new_net, width=16, seed=1, dp_mode="ddp", thaw_at=None, **options):
    net = build(width, seed)
    model = rt.prepare(net, dp_mode=dp_mode)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    state = {"model": model, "optimizer": optimizer}
    with devkit.Loop(rt, folder, state=state, steps=steps, **{"save_every": 1, "keep": 0, **options}) as loop:
        for inputs, targets in loop.batches(rt.loader(kit.samples(), batch_size=kit.SAMPLES)):
            if loop.step == thaw_at:
                net.requires_grad_(True)
            rt.backward(loss := F.mse_loss(model(inputs), targets))
            rt.step(optimizer)
            loop.report(loss=loss)
    return rt.full_state_dict(model)


def assert_plain(weights, steps, model, thaw_at=None):
    (inputs, targets), optimizer = kit.samples().tensors, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(1, steps + 1):
        if step == thaw_at:
            model.requires_grad_(True)
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(dict(weights), dict(model.state_dict()), rtol=0, atol=1e-5)


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _twice(rt, folder, **options):
    train(rt, folder, 2, **options)
    return train(rt, folder, 4, seed=2, **options)  # The frozen weights must come from the checkpoint.


def _with_peft(rt, folder):
    return _twice(rt, folder, build=peft_net, width=512)


def test_a_peft_models_base_is_stored_once_over_several_launches(tmp_path):
    pytest.importorskip("peft")
    (weights,) = harness.run_ranks(_with_peft, 1, tmp_path, precision="fp32")
    assert_plain(weights, 4, peft_net(512))
    assert saved_steps(tmp_path) == [1, 2, 3, 4]
    assert 4 * 512**2 < size(tmp_path) < 1.35 * 4 * 512**2 and size(checkpoint(tmp_path, 4)) < 80_000


def _on_two_ranks(rt, folder):
    train(rt, folder / "moved", 2, dp_mode="fsdp")
    return train(rt, folder / "thawed", 4, thaw_at=3, keep=2)


def _on_three_ranks(rt, folder):
    train(rt, folder / "branch", 3, seed=2, resume=folder / "moved")
    return train(rt, folder / "moved", 4, seed=2, keep=1)


def test_frozen_weights_move_between_layouts_and_go_once_no_checkpoint_needs_them(tmp_path):
    thawed, _ = harness.run_ranks(_on_two_ranks, 2, tmp_path, precision="fp32", threads=1)
    assert_plain(thawed, 4, new_net(16), thaw_at=3)
    assert not list((tmp_path / "thawed" / "checkpoints" / "frozen").iterdir())
    for weights in harness.run_ranks(_on_three_ranks, 3, tmp_path, precision="fp32", threads=1):
        assert_plain(weights, 4, new_net(16))
    needed = {name.removeprefix("../frozen/") for name in verify(checkpoint(tmp_path / "moved", 4)).files}
    assert {path.name for path in (tmp_path / "moved" / "checkpoints" / "frozen").iterdir()} < needed
    lone = shutil.copytree(checkpoint(tmp_path / "moved", 4), tmp_path / "copy")
    with pytest.raises(Damaged, match="copy frozen/ along"):
        verify(lone)
    shutil.rmtree(tmp_path / "moved")
    assert_plain(read_state(verify(checkpoint(tmp_path / "branch", 3)), "model"), 3, new_net(16))


def test_a_stored_loop_of_format_3_still_resumes(tmp_path):
    """The fixture ended after step 2 on two FSDP ranks. Never write it again: add one for each new format."""
    folder = shutil.copytree(FIXTURE, tmp_path / "loop")
    (weights,) = harness.run_ranks(train, 1, folder, 4, new_net, 16, 2, precision="fp32")
    assert_plain(weights, 4, new_net(16))
