"""The chunked loss against autograd in float64, and the heads that it leaves to the model."""

import harness
import layouts
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import devkit
from backends import onednn
from backends.cpu import CpuBackend
from devkit.lm.loss import HeadLoss


class SmallChunks(CpuBackend):
    chunk_logits, tile_tokens = 8 * 101, 30


class NoTiles(SmallChunks):
    tile_tokens = None


def _inputs(size):
    torch.manual_seed(0)
    targets = torch.randint(101, (3, 11))
    targets[0, 2:], targets[1, :2] = -100, torch.tensor([0, 100])
    return [torch.randn(3, 11, 4) * size, torch.randn(101, 4), torch.randn(101)], targets


@pytest.mark.parametrize("backend", [SmallChunks(), NoTiles()], ids=["tiles", "whole"])
@pytest.mark.parametrize(("size", "scale", "cap"), [(1, 1.0, None), (1, 0.25, None), (3, 2.0, 5.0), (40, 1.0, None)])
def test_it_gives_autograds_loss_and_gradients(backend, size, scale, cap):
    """At size 40 some targets are over 100 nats from the likeliest token, beyond what fp32 can exponentiate."""
    tensors, targets = _inputs(size)
    ours, exact = (
        [tensor.to(dtype).clone().requires_grad_() for tensor in tensors] for dtype in (torch.float32, torch.float64)
    )
    logits = F.linear(*exact) * scale
    expected = F.cross_entropy(
        (torch.tanh(logits / cap) * cap if cap else logits).flatten(0, 1), targets.flatten(), reduction="sum"
    )
    head = HeadLoss(backend=backend, scale=scale, cap=cap)
    loss = head(*ours, targets)
    (loss * 0.3 + expected * 0.3).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    for found, wanted in zip(ours, exact, strict=True):
        assert (found.grad - wanted.grad).abs().max() < 1e-5 * wanted.grad.abs().max()
    with torch.no_grad():
        assert head(*ours, targets) == loss


class _Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_it_never_makes_all_the_logits():
    tensors, targets = _inputs(1)
    with _Largest() as largest:
        HeadLoss(backend=NoTiles())(*(tensor.requires_grad_() for tensor in tensors), targets).backward()
    assert 0 < largest.size <= NoTiles.chunk_logits


@pytest.mark.skipif(not onednn.is_available(), reason="this torch has no oneDNN")
def test_onednns_linear_layer_is_torchs():
    tensors, _ = _inputs(1)
    found = []
    for linear in (onednn.Linear.apply, F.linear):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        (output := linear(leaves[0].transpose(0, 1), *leaves[1:])).sin().mean().backward()
        found.append([output, *(leaf.grad for leaf in leaves)])
    torch.testing.assert_close(*found)


def _bend_the_logits(rank=None):
    from transformers import PhiForCausalLM

    forward = PhiForCausalLM.forward

    def bent(self, *args, labels=None, **options):
        output = forward(self, *args, **options)
        output.logits = output.logits + output.logits.sin()
        return output

    PhiForCausalLM.forward = bent
    return forward


def test_a_head_that_does_something_else_is_used_as_it_is(tmp_path, monkeypatch):
    from transformers import PhiForCausalLM

    (outcome,) = layouts.train_cases(tmp_path, 2, ["phi"], before=_bend_the_logits).values()
    monkeypatch.setattr(PhiForCausalLM, "forward", PhiForCausalLM.forward)
    monkeypatch.setattr(layouts, "reference", layouts.reference.__wrapped__)
    _bend_the_logits()
    layouts.assert_matches_plain(outcome)
    assert outcome.run_json["model"]["loss"] == "the model's own head"


def _register_granite(rank):
    devkit.register_plan("granite", devkit.Plan())


def test_an_architecture_is_refused_without_a_plan_and_matches_with_one(tmp_path):
    result = harness.run_cli(["pretrain", *layouts.command(tmp_path, "granite --tp 2 --spawn 2", tmp_path / "run")])
    assert result.returncode == 2 and "devkit.register_plan" in result.stderr
    cases = [f"granite --{axis} 2" for axis in ("tp", "cp", "pp")]
    for outcome in layouts.train_cases(tmp_path, 2, cases, before=_register_granite).values():
        layouts.assert_matches_plain(outcome)
