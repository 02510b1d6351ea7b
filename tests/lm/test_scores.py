"""`log_probs`, `batch.weights` and `weigh=`, against plain PyTorch under each axis."""

import functools

import pytest
import torch
import torch.nn.functional as F

import devkit
from devkit.config.layout import Layout
from devkit.data.batches import Batch
from devkit.models.config.spec import ModelSpec
from tests.support import harness, layouts, plain

INPUTS, TARGETS = layouts.TOKENS[:, :-1], layouts.TOKENS[:, 1:].masked_fill(layouts.TOKENS[:, 1:] % 3 == 0, -100)
WEIGHTS = torch.randn(TARGETS.shape, generator=torch.Generator().manual_seed(1))
CASES = [
    ("llama", {"dp_mode": "fsdp"}),
    ("llama", {"tp": 2}),
    ("gemma2", {"cp": 2}),
    ("llama", {"pp": 2}),
    ("bert", {}),  # through its own head
    ("mixtral", {"ep": 2}),
]


def _by_the_row(index, log_probs):
    """Weights that need the whole row, of which --cp gives a rank only a part."""
    return (log_probs.sum(-1, keepdim=True) / 50).sin()


def _score_and_train(rt):
    results = []
    for family, fields in CASES:
        layout = Layout.of(devkit.Settings(**fields), rt.world_size)
        at, model = layout.coordinates(rt.rank), layouts.prepared(rt, family, **fields)

        def own(tensor, at=at, layout=layout):
            return tensor.chunk(layout.dp)[at.dp].chunk(layout.cp, 1)[at.cp].unsqueeze(1).contiguous()

        batch = Batch(step=1, inputs=own(INPUTS), targets=own(TARGETS), tokens=0)
        scores = model.log_probs(batch)
        batch.weights = own(WEIGHTS.masked_fill(TARGETS == -100, torch.nan)) * (1 + at.tp)  # The first rank's count.
        loss = rt.sum(model.forward_backward(batch, weigh=_by_the_row)).item()
        gradients = {name: layouts._part(each.grad) for name, each in model.tensors().items() if each.grad is not None}
        results.append((scores, own(_expected(family)[0]), loss, gradients))
    return results


@functools.cache
def _expected(family):
    model = plain.load(layouts.config_of(family), layouts.first_weights(family))
    scores = -F.cross_entropy(model(input_ids=INPUTS, use_cache=False).logits.mT, TARGETS, reduction="none")
    loss = -(scores * WEIGHTS * _by_the_row(0, scores.detach())).sum() / (TARGETS != -100).sum()
    loss.backward()
    return scores.detach(), loss.item(), {name: each.grad for name, each in model.named_parameters()}


def test_scores_and_weighted_gradients_match_plain_pytorch():
    by_rank = harness.run_ranks(_score_and_train, 2)
    for (family, _), results in zip(CASES, zip(*by_rank, strict=True), strict=True):
        _, expected_loss, expected_gradients = _expected(family)
        for scores, expected_scores, loss, _ in results:
            torch.testing.assert_close(scores, expected_scores, rtol=0, atol=2e-5)
            assert loss == pytest.approx(expected_loss, abs=1e-5)
        gradients = layouts._merge(layouts.config_of(family), [result[3] for result in results])
        torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=1e-5)


def _with_dropout(rt):
    spec = ModelSpec(layouts.config_of("balanced-mixtral"), None, None, False, 257, None, balance_weight=0.5)
    spec.config.update({"attention_dropout": 0.5, "router_jitter_noise": 0.5})
    model = devkit.prepare_model(rt, spec, devkit.Settings(seq_len=layouts.SEQ_LEN, batch_size=4, micro_batch_size=1))
    batch, state = layouts.small_batch(rt), torch.get_rng_state()
    scored = -model.log_probs(batch).mean().item()
    assert torch.equal(state, torch.get_rng_state())
    assert model.forward_backward(batch, dropout=False).item() == pytest.approx(scored, abs=1e-5)
    assert model.metrics["balance_loss"] > 0 and all(module.training for module in model.module.modules())
    assert model.forward_backward(batch).item() != pytest.approx(scored, abs=1e-3)
    batch.weights = torch.ones(len(batch.targets), 1)
    with pytest.raises(devkit.Refusal, match=r"batch.weights has the shape \(4, 1\), but the targets have \(4, 1, 16"):
        model.forward_backward(batch)


def test_without_dropout_training_sees_the_scored_model_and_still_balances_it():
    harness.run_ranks(_with_dropout, 1)
