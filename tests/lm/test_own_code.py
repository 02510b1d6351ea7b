"""What a recipe may do to the model that `prepare_model` gives it, and what is refused. Parity has the numbers."""

import copy
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn.utils import prune

import devkit
from devkit.core.shards import local
from tests.support import harness, layouts, plain
from tests.support.layouts import TOKENS, prepared, small_batch


def _from_pythons_generator(model):
    model.model.norm.weight.data += random.Random(torch.distributed.get_rank()).random()


def _freeze_the_first_stage(model):
    model.model.requires_grad_(False).norm.requires_grad_(True)


def _add_a_filter(model):
    model.model.layers[0].filter = torch.nn.Conv1d(32, 32, 3)


def _shift_the_keys(model):
    """Its weight begins at zero, so that no first loss shows it."""
    keys = model.model.layers[1].self_attn.k_proj
    keys.share = torch.nn.Parameter(torch.zeros(1))
    keys.register_forward_hook(lambda layer, args, output: output + layer.share * output.roll(1, 1))


def _centre_each_row(model):
    model.model.norm.register_forward_pre_hook(lambda norm, args: args[0] - args[0].mean(1, keepdim=True))


REFUSED = {
    "may mix positions.*--cp 1": {"transform": _shift_the_keys, "cp": 2},
    "may mix positions.*--no-packing": {"transform": _centre_each_row, "document_attention": True},
    "among the layers that --tp cuts": {"transform": layouts.adapt, "tp": 2},
    "may mix positions": {"transform": _add_a_filter, "cp": 2},
    "only frozen weights": {"transform": _freeze_the_first_stage, "pp": 2},
    "--no-deferred-init": {"transform": layouts.freeze, "deferred_init": True},
    "frozen every weight": {"transform": lambda model: model.requires_grad_(False)},
    "Make it an fp32 tensor": {"transform": lambda model: model.bfloat16()},
    "returned a Sequential": {"transform": torch.nn.Sequential},
    "differs between rank 0 and rank 1": {"transform": _from_pythons_generator},
    "for each row": {"loss": torch.nn.functional.cross_entropy},
    "--graphs cannot run here": {"graphs": True},
}


def _on_two_ranks(rt):
    for said, options in REFUSED.items():
        with pytest.raises(devkit.Refusal, match=said):
            prepared(rt, **options)

    prepared(rt, "gemma2", config={"attn_logit_softcapping": 5.0}, transform=layouts.adapt, cp=2)
    assert not prepared(rt, transform=layouts.freeze, cp=2).details["transform"]["changed"]

    # A user's own call honours its padding mask, or is refused.
    padded = {"input_ids": TOKENS, "attention_mask": (torch.arange(17) > 2).expand(4, -1)}
    expected = plain.load(layouts.config_of("llama"), layouts.first_weights("llama"))(**padded).logits
    torch.testing.assert_close(prepared(rt).module(**padded).logits[:, 3:], expected[:, 3:], rtol=0, atol=1e-4)
    with pytest.raises(devkit.Refusal, match="cannot mask padding"):
        prepared(rt, tp=2).module(**padded)

    model = prepared(rt)
    logits = model.module(input_ids=TOKENS).logits  # A forward pass alone does no harm.
    with pytest.raises(devkit.Refusal, match="drift apart"):
        rt.backward(logits.mean())
    with pytest.raises(devkit.Refusal, match="drift apart"):
        rt.backward(model.module.model(input_ids=TOKENS).last_hidden_state.mean())
    for layout in ({"dp_mode": "fsdp"}, {"pp": 2}, {"cp": 2}):
        with pytest.raises(devkit.Refusal, match="holds only a part"):
            prepared(rt, **layout).module(input_ids=TOKENS)
    obstacle = mock.patch.object(rt.backend, "pipeline_obstacle", return_value="this collective cannot send")
    with obstacle, pytest.raises(devkit.Refusal, match="--pp 2 cannot run here: this collective cannot send"):
        prepared(rt, pp=2)

    # Weights thawed later are summed too, and a second batch adds to the first.
    model = prepared(rt, transform=layouts.freeze)
    model.forward_backward(small_batch(rt))
    model.module.requires_grad_(True).zero_grad()
    for _ in range(2):
        model.forward_backward(small_batch(rt))
    twice = {name: weight.grad.clone() for name, weight in model.module.named_parameters()}

    model.module.zero_grad()
    nothing = model.forward_backward(replace(small_batch(rt), targets=torch.full((2, 1, 16), -100)))
    assert nothing == 0 and not any(weight.grad.any() for weight in model.parameters())

    # So it does where ranks sum parts of a gradient afterwards.
    for family, layout in (("qwen3", {"tp": 2}), ("llama", {"pp": 2})):
        model, norms = prepared(rt, family, **layout), []
        for count in (1, 2):
            for _ in range(count):
                model.forward_backward(small_batch(rt, dp=1))
            norms.append(torch.stack([local(weight.grad).norm() for weight in model.parameters()]))
            model.module.zero_grad()
        torch.testing.assert_close(norms[1], 2 * norms[0])
    return twice


def test_what_would_go_wrong_on_several_ranks_is_refused_and_the_rest_works():
    expected = plain.load(layouts.config_of("llama"), layouts.first_weights("llama"))
    (2 * plain.mean_loss(expected, TOKENS.tolist())).backward()
    for found in harness.run_ranks(_on_two_ranks, 2, precision="fp32", timeout=120):
        torch.testing.assert_close(found, {n: p.grad for n, p in expected.named_parameters()}, rtol=0, atol=1e-5)


def _change_the_weights(rt):
    """Each route halves the weights. Cast copies from before would give the earlier loss."""
    model = prepared(rt)
    weights, batch = model.parameters(), small_batch(rt)

    def rebind():
        for weight in weights:
            weight.data = weight.data / 2

    routes = [
        lambda: torch.optim.SGD(weights, lr=1e-6, weight_decay=5e5).step(),
        lambda: model.module.load_state_dict({name: w / 2 for name, w in model.module.state_dict().items()}),
        rebind,
    ]
    for weight in weights:
        weight.data *= 4
    for change in routes:
        before = model.forward_backward(batch).item()
        change()
        twin = plain.load(layouts.config_of("llama"), dict(model.module.named_parameters()))
        expected = plain.mean_loss(twin, TOKENS.tolist()).item()
        assert abs(before - expected) > 0.3
        # Outside devkit's passes the model, and a copy of it, compute in fp32 from the weights as they are.
        for module in (model.module, copy.deepcopy(model.module)):
            assert plain.mean_loss(module, TOKENS.tolist()).item() == pytest.approx(expected, abs=1e-4)
        assert model.validation_loss([batch]) == pytest.approx(expected, rel=5e-3)
        assert model.forward_backward(batch).item() == pytest.approx(expected, rel=5e-3)

    hooked, pruned = prepared(rt), prepared(rt)
    hooked.module.lm_head.weight.register_hook(torch.zeros_like)
    prune.custom_from_mask(pruned.module.model.layers[0].mlp.up_proj, "weight", torch.zeros(64, 32))
    hooked.forward_backward(batch), pruned.forward_backward(batch)
    assert not hooked.module.lm_head.weight.grad.any()
    assert not pruned.module.model.layers[0].mlp.down_proj.weight.grad.any()


def test_weights_that_change_by_any_route_are_the_ones_used():
    harness.run_ranks(_change_the_weights, 1, precision="bf16", timeout=120)
