"""Inside a Loop, `rt.backward` and `rt.step` never make the host wait for the device, even to refuse a loss."""

import null_gpu
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import devkit
from tests.stacks.cuda.kit import on_gpus


def _masked(logits, targets):
    each = F.cross_entropy(logits, targets, reduction="none")
    return (each * (targets > 0)).sum() / (targets > 0).sum().clamp(min=1)


def _with_ignored_targets(rt, model, inputs, targets):
    logits = model(inputs)
    rt.backward(loss := F.cross_entropy(logits, targets) + _masked(logits, targets))
    return loss


def _counted(rt, model, inputs, targets):
    rt.backward(loss := model(inputs).square().mean(), count=(targets >= 0).sum())
    return loss


def _in_micro_batches(rt, model, inputs, targets):
    for rows, wanted in zip(inputs.chunk(2), targets.chunk(2), strict=True):
        rt.backward(loss := F.cross_entropy(model(rows), wanted) / 2)
    return loss


def _train(rt, folder, backward, dp_mode, ignored):
    """The waits of steps 3 to 5."""
    torch.manual_seed(0)
    targets = torch.arange(16) % 3
    targets[ignored] = -100
    loader = rt.loader(TensorDataset(torch.randn(16, 4), targets), 16, shuffle=False)
    model = rt.prepare(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)), dp_mode=dp_mode)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    state = {"model": model, "optimizer": optimizer}
    with devkit.Loop(rt, folder, state=state, steps=6, log_every=100) as loop, null_gpu.host_waits() as waits:
        for batch in loop.batches(loader):
            if loop.step == 3:
                assert waits, "The first log line must wait, or nothing is being counted."
                waits.clear()
            found = list(waits)
            loss = backward(rt, model, *batch)
            rt.step(optimizer, clip_norm=1.0)
            loop.report(loss=loss)
    return found


def _waits_of_all(rt, folder):
    cases = [(_with_ignored_targets, [0, 2]), (_counted, [0, 2]), (_in_micro_batches, [])]
    return {
        f"{backward.__name__}-{dp_mode}": _train(rt, folder / backward.__name__ / dp_mode, backward, dp_mode, ignored)
        for backward, ignored in cases
        for dp_mode in ("ddp", "fsdp")
    } | {"refusal": _refusal(rt, folder / "refused")}


def _refusal(rt, folder):
    with pytest.raises(devkit.Refusal) as refusal:
        _train(rt, folder, _in_micro_batches, "ddp", [0, 2])
    return str(refusal.value)


def test_no_step_waits_and_a_doubtful_loss_is_refused_before_it_is_saved(tmp_path):
    for found in on_gpus(_waits_of_all, 2, tmp_path, precision="fp32"):
        assert "micro-batches" in found.pop("refusal") and not list(tmp_path.glob("refused/checkpoints/step-*"))
        assert len(found) == 6 and not {name: waits[0] for name, waits in found.items() if waits}
