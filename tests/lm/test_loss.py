"""The chunked loss against autograd in float64, and the heads that it leaves to the model."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import devkit
from backends import onednn
from backends.cpu import CpuBackend
from devkit.lm.loss.chunked import HeadLoss, summed_loss
from devkit.lm.loss.custom import check_custom_loss
from devkit.runtime.compiling import Compiler
from tests.support import harness, layouts, plain
from tests.support.simulated.plug_in import TunedBackend


class SmallChunks(CpuBackend):
    chunk_logits, tile_tokens = 8 * 101, 30


class NoTiles(SmallChunks):
    tile_tokens = None


class Uncompiled(SmallChunks):
    """The fused route's arithmetic, without the seconds that compiling each variant takes."""

    def loss_kernel(self, plain):
        return plain


def _inputs(size):
    torch.manual_seed(0)
    targets = torch.randint(101, (3, 11))
    targets[0, 2:], targets[1, :2] = -100, torch.tensor([0, 100])
    return [torch.randn(3, 11, 4) * size, torch.randn(101, 4), torch.randn(101)], targets


def _smoothed(logits, targets):
    assert logits.dtype == torch.float32 and logits.size(1) == 101 and len(logits) < 33 and targets.min() >= 0
    return F.cross_entropy(logits, targets, label_smoothing=0.1, reduction="none")


def _exact(tensors, targets, scale=1.0, cap=None, z_loss=0.0, custom=None):
    """The loss, and the gradients of 0.3 times it."""
    leaves = [tensor.detach().double().requires_grad_() for tensor in tensors]
    logits = F.linear(*leaves)[targets != -100] * scale
    logits = torch.tanh(logits / cap) * cap if cap else logits
    loss = F.cross_entropy(logits, targets[targets != -100], reduction="sum", label_smoothing=0.1 if custom else 0.0)
    loss = loss + z_loss * logits.logsumexp(1).square().sum()
    return loss.item(), torch.autograd.grad(loss * 0.3, leaves)


def _assert_close(gradients, expected, tolerance=1e-5):
    for found, wanted in zip(gradients, expected, strict=True):
        assert (found - wanted).abs().max() < tolerance * wanted.abs().max()


ROUTES = {
    "tiles": {"backend": SmallChunks()},
    "whole": {"backend": NoTiles()},
    "fused": {"backend": Uncompiled(), "fused": True},
    "custom": {"backend": SmallChunks(), "custom": _smoothed},
}
EVERYTHING = {"scale": 2.0, "cap": 5.0, "z_loss": 0.05}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("size", "options"), [(1, {}), (1, {"scale": 0.25}), (3, EVERYTHING), (1, {"z_loss": 0.1}), (40, {})]
)
def test_the_chunked_loss_gives_autograds_loss_and_gradients(route, size, options):
    """At size 40 some targets are over 100 nats from the likeliest token, beyond what fp32 can exponentiate."""
    tensors, targets = _inputs(size)
    head = HeadLoss(**ROUTES[route], **options)
    assert head.is_fused == (route == "fused")
    expected, gradients = _exact(tensors, targets, custom=head.custom, **options)
    loss = head(*(tensor.requires_grad_() for tensor in tensors), targets)
    assert loss.item() == pytest.approx(expected, rel=1e-6)
    _assert_close(torch.autograd.grad(loss * 0.3, tensors), gradients)
    with torch.no_grad():
        assert head(*tensors, targets) == loss


@pytest.mark.parametrize("route", ROUTES)
def test_the_weights_gradient_is_added_to_a_total_or_left_out(route):
    (hidden, weight, bias), targets = _inputs(1)
    head, total = HeadLoss(**ROUTES[route]), torch.ones(101, 4)
    _, expected = _exact((hidden, weight, bias), targets, custom=head.custom)
    (head(hidden.requires_grad_(), weight, bias.requires_grad_(), targets, torch.tensor(0.3), total) * 0.3).backward()
    _assert_close((hidden.grad, total - 1, bias.grad), expected)
    with mock.patch.object(devkit.Backend, "add_product") as add_product:
        frozen = head(hidden, weight, bias.detach(), targets)
    _assert_close(torch.autograd.grad(frozen * 0.3, hidden), expected[:1])
    add_product.assert_not_called()


def test_the_plain_route_does_not_lean_on_the_backends_own_product():
    class Wrong(SmallChunks):
        def add_product(self, total, left, right):
            total.fill_(7)

    (hidden, weight, bias), targets = _inputs(1)
    head, total = HeadLoss(backend=Wrong()), torch.zeros(101, 4)
    found = torch.autograd.grad(head(hidden, weight.requires_grad_(), bias, targets) * 0.3, weight)
    _assert_close(found, _exact((hidden, weight, bias), targets)[1][1:2])
    head(hidden, weight.detach(), bias, targets, torch.tensor(0.3), total)
    assert total.eq(7).all()


@pytest.mark.parametrize(("dtype", "options"), [(torch.bfloat16, {}), (torch.float16, EVERYTHING)])
def test_the_compiled_kernels_round_only_the_logits_and_their_gradient(dtype, options):
    tensors, targets = _inputs(1)
    tensors = [tensor.to(dtype).requires_grad_() for tensor in tensors]
    expected, gradients = _exact(tensors, targets, **options)
    head = HeadLoss(backend=TunedBackend(), dtype=dtype, fused=True, **options)
    loss = head(*tensors, targets, torch.tensor(0.3))
    rounding = torch.finfo(dtype).eps
    assert head.is_fused and loss.item() == pytest.approx(expected, rel=rounding)
    _assert_close(torch.autograd.grad(loss * 0.3, tensors), gradients, 4 * rounding)


def _split_the_vocabulary(rt):
    for route, options in ROUTES.items():
        tensors, targets = _inputs(3)
        targets[2, :3] = torch.tensor([50, 51, 52])  # either side of the cut, where the first rank has padding
        own = slice(51 * rt.rank, 51 * rt.rank + 51)
        split = {"group": dist.group.WORLD, "first_token": own.start, "part_size": 51, "vocabulary": 101}
        head = HeadLoss(**options, **EVERYTHING, **split)
        expected, (hidden, weight, bias) = _exact(tensors, targets, custom=head.custom, **EVERYTHING)
        parts = [tensor.requires_grad_() for tensor in (tensors[0], tensors[1][own], tensors[2][own])]
        loss = head(*parts, targets)
        assert loss.item() == pytest.approx(expected, rel=1e-6), route
        _assert_close(torch.autograd.grad(loss * 0.3, parts), (hidden, weight[own], bias[own]))
    return len(ROUTES)


def test_every_route_matches_with_the_vocabulary_split_unevenly():
    assert harness.run_ranks(_split_the_vocabulary, 2) == [len(ROUTES)] * 2


def test_an_ignored_row_counts_for_nothing_whatever_the_loss_makes_of_it():
    def infinite_for_token_0(logits, targets):
        return F.cross_entropy(logits.mul_(1), targets, reduction="none") / (targets != 0)

    tensors, targets = _inputs(1)
    targets[targets == 0] = 1
    expected, gradients = _exact(tensors, targets, z_loss=0.1)
    tensors = [tensor.requires_grad_() for tensor in tensors]
    chunked = HeadLoss(backend=SmallChunks(), z_loss=0.1, custom=infinite_for_token_0)(*tensors, targets)
    for loss in (chunked, summed_loss(F.linear(*tensors), targets, 0.1, infinite_for_token_0)):
        assert loss.item() == pytest.approx(expected, rel=1e-6)
        _assert_close(torch.autograd.grad(loss * 0.3, tensors), gradients)


@pytest.mark.parametrize(
    ("custom", "said"),
    [
        (F.cross_entropy, r'returned shape \(\). Pass reduction="none"'),
        (lambda logits, targets: logits.gather(1, targets[:, None]), r"shape \(3,\) .* returned shape \(3, 1\)"),
        (lambda logits, targets: 1.0, "returned a float"),
        (lambda logits, targets: logits[:, 0].detach(), "nothing would train"),
        (lambda logits, targets: logits[:, 0] * torch.ones((), requires_grad=True), "trainable tensors besides"),
    ],
)
def test_a_loss_that_would_train_wrongly_is_refused(custom, said):
    check_custom_loss(_smoothed, 101, torch.device("cpu"))
    with pytest.raises(devkit.Refusal, match=said):
        check_custom_loss(custom, 101, torch.device("cpu"))


class _Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("custom", [None, _smoothed])
def test_the_chunked_loss_never_makes_all_the_logits(custom):
    tensors, targets = _inputs(1)
    with _Largest() as largest:
        HeadLoss(backend=NoTiles(), custom=custom)(*(tensor.requires_grad_() for tensor in tensors), targets).backward()
    assert 0 < largest.size <= NoTiles.chunk_logits


class _LargestInFp32(_Largest):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return (
            super().__torch_dispatch__(lambda: result, types)
            if getattr(result, "dtype", 0) == torch.float32
            else result
        )


def test_without_a_compiler_the_fused_loss_is_right_and_holds_few_logits_in_fp32():
    backend, compiler = Uncompiled(), Compiler(refuses=False)
    backend.chunk_logits, compiler.failure = 2**20, "there is no compiler"
    tensors, targets = _inputs(1)
    head = HeadLoss(backend=backend, fused=True, compiler=compiler, **EVERYTHING)
    expected, gradients = _exact(tensors, targets, **EVERYTHING)
    loss = head(*(tensor.requires_grad_() for tensor in tensors), targets)
    _assert_close(torch.autograd.grad(loss * 0.3, tensors), gradients)
    with torch.no_grad():
        assert head(*tensors, targets).item() == loss.item() == pytest.approx(expected, rel=1e-6)
    hidden, weight = torch.randn(512, 4, requires_grad=True), torch.randn(128, 4)
    with _LargestInFp32() as largest:
        replace(head, dtype=torch.bfloat16)(hidden, weight, None, torch.zeros(512, dtype=torch.long))
    assert largest.size <= 512 * 128 / 32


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


def _add_the_models_own_terms(rt):
    """Mixtral's own balancing loss is not linear in the rows, and honours a padding mask."""
    fields = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    model, batch = layouts.prepared(rt, "mixtral", config=fields, micro_batch_size=4), layouts.small_batch(rt, 4)
    batch.inputs[0, 1, 5:], batch.targets[0, 1, 5:] = layouts.TOKENS[1, 5], -100
    expected = plain.load(layouts.config_of("mixtral"), layouts.first_weights("mixtral"))
    for row in (*layouts.TOKENS[[0, 2, 3]], layouts.TOKENS[1, :6]):
        output = expected(row[None, :-1], output_router_logits=True)
        summed = F.cross_entropy(output.logits[0], row[1:], reduction="sum") + output.aux_loss * (len(row) - 1)
        (summed / (3 * 16 + 5)).backward()
    model.forward_backward(batch)
    for name, weight in expected.named_parameters():
        torch.testing.assert_close(model.tensors()[name].grad, weight.grad, rtol=0, atol=1e-5)


def test_a_models_own_loss_terms_depend_on_neither_the_micro_batch_nor_the_padding():
    harness.run_ranks(_add_the_models_own_terms, 1, precision="fp32", threads=1)


def _register_granite(rank):
    devkit.register_plan("granite", devkit.Plan())


@pytest.mark.parametrize("axes", ["tp", pytest.param("cp pp", marks=pytest.mark.slow)])
def test_an_architecture_matches_with_a_registered_plan(tmp_path, axes):
    cases = [f"granite --{axis} 2" for axis in axes.split()]
    for outcome in layouts.train_cases(tmp_path, 2, cases, before=_register_granite).values():
        layouts.assert_matches_plain(outcome)
