"""Sequence parallelism is on unless a pass needs whole rows, and then gives way. The parity matrix has the rest."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import devkit
from devkit.core.messages import collected
from devkit.core.shards import local, local_region
from devkit.data.batches import Batch
from devkit.lm.build import constraints
from devkit.lm.build.constraints import splits_positions
from devkit.lm.plans.plan import to_transformers
from devkit.run.naming import run_folder
from tests.lm.test_fp8 import _gradient_error
from tests.support import harness, layouts, plain
from tests.support.families import Reference, small_config, step
from tests.support.layouts import TOKENS, prepared
from tests.support.simulated.plug_in import simulated_backends  # noqa: F401


def test_it_is_the_default_where_the_ranks_divide_the_rows_and_nothing_else_mixes_positions():
    settings, llama = devkit.Settings(tp=2, cp=2, seq_len=12), layouts.config_of("llama")
    assert splits_positions(settings, llama)
    for change in ({"tp": 1}, {"seq_len": 10}, {"fp8": "tensorwise"}, {"sequence_parallel": False}):
        assert not splits_positions(replace(settings, **change), llama), change
    assert splits_positions(settings, layouts.config_of("deepseek_v3"))
    assert not splits_positions(settings, small_config("lfm2"))  # It has convolutions.
    assert run_folder(settings, 4) == run_folder(replace(settings, sequence_parallel=False), 4)


def _centre(layer, args, output):
    return output - output.mean(1, keepdim=True)


def _centre_a_block(model):
    model.model.layers[1].register_forward_hook(_centre)


def _wrapped(forward):
    return lambda *args, **kwargs: forward(*args, **kwargs)


def _call_the_blocks_itself(model):
    model.model.forward = _wrapped(model.model.forward)


def _batch(rt, lengths):
    """Each of the two replicas has two rows, of its own length."""
    rows = TOKENS.chunk(2)[rt.rank // 2][None, :, : lengths[rt.rank // 2] + 1]
    return Batch(step=1, inputs=rows[..., :-1].clone(), targets=rows[..., 1:].clone(), tokens=0)


def _assert_plain_gradients(model, family, *steps, change=None):
    twin = plain.load(layouts.config_of(family), layouts.first_weights(family))
    if change:
        change(twin)
    for lengths in steps:
        halves = [half[:, : length + 1] for half, length in zip(TOKENS.chunk(2), lengths, strict=True)]
        losses = [
            plain.cross_entropy(twin(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten()) for rows in halves
        ]
        torch.cat(losses).mean().backward()
    wanted = to_transformers(twin.config, {name: weight.grad for name, weight in twin.named_parameters()})
    for name, weight in model.module.named_parameters():
        torch.testing.assert_close(local(weight.grad), wanted[name][local_region(weight)], rtol=0, atol=1e-5)
    model.module.zero_grad()


def _give_way(rt):
    def lay_out(family="qwen3", **options):
        return prepared(rt, family, tp=2, micro_batch_size=2, compile=False, **options)

    # Steps with and without it add up, also where only one replica's rows do not divide.
    steps = [(16, 16), (16, 13), (12, 14)]
    for dp_mode in ("fsdp", "ddp"):
        model = lay_out(dp_mode=dp_mode)
        assert model.details["sequence_parallel"] and model.details["speed"]["overlap"]
        for lengths in steps:
            model.forward_backward(_batch(rt, lengths))
        _assert_plain_gradients(model, "qwen3", *steps)

    seeded = torch.get_rng_state()  # Without dropout it leaves no trace, by which the start-up check would go.
    with torch.no_grad(), model._runner.network.sequence.switched(True):
        model.module(TOKENS[:1, :16])
    assert torch.equal(seeded, torch.get_rng_state())

    twin, odd = plain.load(layouts.config_of("qwen3"), layouts.first_weights("qwen3")), _batch(rt, (13, 16))
    wanted = twin(odd.inputs[0]).logits.log_softmax(-1).gather(-1, odd.targets[0, ..., None])[..., 0]
    torch.testing.assert_close(model.log_probs(odd)[0], wanted, rtol=0, atol=1e-4)
    with torch.no_grad():
        prompt, options = TOKENS[:1, :5], {"max_new_tokens": 3, "do_sample": False}
        assert torch.equal(model.module.generate(prompt, **options), twin.generate(prompt, **options))

    # A hook sees whole rows, even if one rank alone has it.
    seen, block = [], model.module.model.layers[1]
    hooks = [
        block.register_forward_hook(lambda _, args, output: seen.append(output.size(1))) for _ in range(rt.is_main)
    ]
    model.forward_backward(_batch(rt, (16, 16)))
    model.validation_loss([_batch(rt, (16, 16))])
    assert seen == [16, 16] * rt.is_main
    _assert_plain_gradients(model, "qwen3", (16, 16))
    for hook in hooks:
        hook.remove()
    sequence, layers = model._runner.network.sequence, model.module.model.layers
    with torch.no_grad():
        model.module(prompt, output_hidden_states=True)
    assert sequence.agree(16)
    with block.input_layernorm.weight.register_hook(torch.sign):
        assert not sequence.agree(16)
    layers.append(torch.nn.Identity())
    assert not sequence.agree(16)

    assert lay_out(transform=layouts.freeze).details["sequence_parallel"]
    with collected() as notes:
        model = lay_out(transform=_centre_a_block)
    assert any("your code in or between" in note for note in notes)
    model.forward_backward(_batch(rt, (16, 16)))
    _assert_plain_gradients(model, "qwen3", (16, 16), change=_centre_a_block)
    with pytest.raises(devkit.Refusal, match="Use --no-sequence-parallel"):
        lay_out(transform=_centre_a_block, sequence_parallel=True)
    assert not lay_out(transform=_call_the_blocks_itself).details["sequence_parallel"]
    with pytest.raises(devkit.Refusal, match="code that calls the blocks"):
        lay_out(transform=_call_the_blocks_itself, sequence_parallel=True)
    with mock.patch.object(kind := type(block), "forward", _wrapped(kind.forward)):
        assert not lay_out().details["sequence_parallel"]
    with pytest.raises(devkit.Refusal, match="does not divide a batch's 13 positions"):
        lay_out(sequence_parallel=True).forward_backward(_batch(rt, (16, 13)))

    # The parity check finds what the model's shape does not show.
    with mock.patch.object(constraints, "outer_layers", return_value=set()), collected() as notes:
        assert step(rt, Reference(small_config("lfm2")), tp=2).matches
    assert any("without sequence parallelism, because with it" in note for note in notes)

    # The routers' counts and the experts' tokens follow the switch.
    models = [lay_out("deepseek-with-loss", ep=2, sequence_parallel=wanted) for wanted in (None, False)]
    assert models[0].details["sequence_parallel"]
    for lengths in steps:
        for model in models:
            model.forward_backward(_batch(rt, lengths))
        torch.testing.assert_close(*(model.metrics for model in models))
    gradients = [[local(weight.grad) for weight in model.parameters()] for model in models]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("simulated_backends")
def test_odd_lengths_hooks_transforms_and_direct_calls_get_whole_rows():
    harness.run_ranks(_give_way, 4, backend="tuned", precision="fp32", threads=1, timeout=240)


@pytest.mark.slow
def test_gathering_positions_in_fp8_rounds_nothing_twice(tmp_path):
    flags = "wide --fp8 tensorwise --tp 2 --precision"
    cases = [f"{flags} {each} --{how}sequence-parallel" for each in ("fp32", "bf16") for how in ("no-", "")]
    outcomes = list(layouts.train_cases(tmp_path, 2, cases).values())
    gaps = [_gradient_error(outcome) for outcome in outcomes]
    assert gaps[1::2] == pytest.approx(gaps[::2], rel=0.1)
    assert outcomes[1].metrics[0]["loss"] == pytest.approx(outcomes[0].metrics[0]["loss"], abs=1e-5)
