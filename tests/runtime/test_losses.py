"""`rt.backward` gives the whole batch's gradient and loss, against plain PyTorch on that batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import devkit
from tests.loop.test_loop import series
from tests.support import harness

ROWS, BATCH = 15, 7  # The last batch has one row.
WEIGHTS = torch.tensor([0.0, 1.0, 5.0])


def _problem():
    torch.manual_seed(0)
    inputs, targets = torch.randn(ROWS, 6, 4), torch.randint(3, (ROWS, 6))
    targets[:, 0] = 1
    targets[::2, 2:] = -100
    targets[7:14][1::2] = -100  # On two ranks, the second has nothing to count in this batch.
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), inputs, targets


def _ce(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def _masked_mean(logits, targets):
    mask = targets >= 0
    return (logits.square().sum(2) * mask).sum() / mask.sum(), {"count": mask.sum()}


def _added_in_place(logits, targets):
    loss = _ce(logits, targets)
    loss += 0.3 * logits.square().mean()
    loss /= 4
    return loss


def _skipped_when_empty(logits, targets):
    loss = _ce(logits, targets) if (targets >= 0).any() else 0
    return loss + _ce(2 * logits, targets.clamp(min=0), weight=WEIGHTS + 1)


def _two_terms(logits, targets):
    return _ce(logits, targets, label_smoothing=0.1) / 2 + logits.square().mean()


LOSSES = {
    "ignored targets": _ce,
    "class weights": lambda z, y: _ce(z, y, weight=WEIGHTS),
    "smoothing": lambda z, y: _ce(z, y, weight=WEIGHTS, label_smoothing=0.2),
    "nll in two dimensions": lambda z, y: nn.NLLLoss(WEIGHTS)(z.log_softmax(2).transpose(1, 2), y),
    "probabilities": lambda z, y: F.cross_entropy(z[:, 0], F.one_hot(y[:, 1].clamp(min=0), 3).float(), WEIGHTS),
    "other terms": _two_terms,
    "changed in place": _added_in_place,
    "stacked heads": lambda z, y: torch.stack(
        [_ce(z[:, t : t + 3], y[:, t : t + 3].abs() % 3, weight=WEIGHTS) for t in range(3)]
    ).mean(),
    "a skipped term": _skipped_when_empty,
    "a mean for each sample": lambda z, y: (
        sum(F.cross_entropy(a / 2, b, WEIGHTS + 1) for a, b in zip(z, y % 3, strict=True)) / len(y)
    ),
    "a sum over its count": lambda z, y: _ce(z, y, reduction="sum") / (y >= 0).sum(),
    "of shape (1,)": lambda z, y: torch.zeros(1) + (torch.ones(2) * _ce(z, y)).sum(),
    "as many positions as rows": lambda z, y: sum(
        _ce(z.mT.permute(2, 0, 1)[t, None], (y % 3)[:, t], weight=WEIGHTS + 1) for t in range(4)
    ),
    "another branch on each rank": lambda z, y: _ce(z, y % 3) if len(y) % 2 else F.cross_entropy(z.mT, y % 3),
    "count": _masked_mean,
    "sum": lambda z, y: (_ce(z, y, reduction="sum") + z.sum(), {"reduction": "sum"}),
    "compiled": lambda z, y: torch.compile(_two_terms, backend="aot_eager", fullgraph=True, dynamic=True)(z, y),
}


def _loss(name, logits, targets):
    result = LOSSES[name](logits, targets)
    return result if isinstance(result, tuple) else (result, {})


def _gradients(model):
    return [getattr(weight.grad, "full_tensor", weight.grad.clone)() for weight in model.parameters()]


def _run_case(rt, folder, name, dp_mode):
    net, inputs, targets = _problem()
    model, found = rt.prepare(net, dp_mode=dp_mode), []
    with devkit.Loop(rt, folder / f"{name}-{dp_mode}", state={}, steps=3, log_every=1) as loop:
        for rows, wanted in loop.batches(rt.loader(TensorDataset(inputs, targets), BATCH, shuffle=False)):
            loss, options = _loss(name, model(rows), wanted)
            rt.backward(loss, **options)
            found.append((rt.sum(loss) if "reduction" in options else rt.mean(loss), _gradients(model)))
            model.zero_grad()
            loop.report(loss=loss.item(), again=loss.detach(), reduced=found[-1][0].item())
    return found


def _in_micro_batches(rt):
    """Parts of 4 and 3 rows, or of 3, 2 and 2, make unequally many passes."""
    net, inputs, targets = _problem()
    model = rt.prepare(net)
    for rows, wanted in rt.loader(TensorDataset(inputs[:BATCH], targets[:BATCH] % 3), BATCH):
        size = 3 if rt.world_size == 2 else 2
        *first, last = zip(rows.split(size), wanted.split(size), strict=True)
        for micro in first:
            with rt.no_sync(model):
                rt.backward(_ce(model(micro[0]), micro[1]) * len(micro[0]) / len(rows))
        rt.backward(_ce(model(last[0]), last[1]) * len(last[0]) / len(rows))
    return _gradients(model)


def _in_summed_micro_batches(rt):
    net, inputs, targets = _problem()
    model = rt.prepare(net)
    for rows, wanted in rt.loader(TensorDataset(inputs[:BATCH], targets[:BATCH]), BATCH):
        count = rt.sum((wanted >= 0).sum())
        for micro in zip(rows.chunk(2), wanted.chunk(2), strict=True):
            rt.backward(_ce(model(micro[0]), micro[1], reduction="sum") / count, reduction="sum")
    return _gradients(model)


def _t5():
    import transformers

    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 11}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    pairs = [(torch.randint(2, 11, (3,)), torch.randint(2, 11, (length,))) for length in (1, 6, 2, 5, 1)]
    return transformers.T5ForConditionalGeneration(config), pairs


def _pad(pairs):
    inputs, labels = zip(*pairs, strict=True)
    return {"input_ids": torch.stack(inputs), "labels": nn.utils.rnn.pad_sequence(labels, True, -100)}


def _run_t5(rt, **options):
    net, pairs = _t5()
    model = rt.prepare(net, **options)
    for batch in rt.loader(pairs, 5, collate_fn=_pad):
        with torch.no_grad():
            validated = rt.mean(model(**batch).loss.item())
        rt.backward(loss := model(**batch).loss)
        trained = rt.mean(loss), _gradients(model)
    with torch.no_grad():
        generated = [
            rt.gather_rows(rt.unwrap(model).generate(batch["input_ids"], max_new_tokens=3), pad=0)
            for batch in rt.loader(pairs, 4, shuffle=False, collate_fn=_pad)
        ]
    return validated, trained, generated


def _run_all(rt, folder):
    modes = ("ddp", "fsdp")[: rt.world_size]
    found = {(name, mode): _run_case(rt, folder, name, mode) for name in LOSSES for mode in modes}
    found["t5"] = [_run_t5(rt, find_unused_parameters=True), _run_t5(rt, dp_mode="fsdp")]
    return found | {"micro-batches": _in_micro_batches(rt), "summed": _in_summed_micro_batches(rt)}


@pytest.fixture(scope="module", params=[1, 2, 3])
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("losses")
    return folder, harness.run_ranks(_run_all, request.param, folder, precision="fp32", threads=1)


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_and_logged_loss_are_the_whole_batchs(runs, name):
    (folder, ranks), (model, inputs, targets), expected = runs, _problem(), []
    for rows, wanted in zip(inputs.split(BATCH), targets.split(BATCH), strict=True):
        (loss := _loss("other terms" if name == "compiled" else name, model(rows), wanted)[0]).backward()
        expected.append((loss.detach(), _gradients(model)))
        model.zero_grad()
    for mode in ("ddp", "fsdp")[: len(ranks)]:
        for found in ranks:
            torch.testing.assert_close(found[name, mode], expected, rtol=1e-5, atol=1e-6, msg=lambda text: mode + text)  # noqa: B023
        for field in ("loss", "again", "reduced"):
            logged = series(folder / f"{name}-{mode}", field)
            assert logged == pytest.approx([loss.item() for loss, _ in expected], rel=1e-5)


def test_ranks_may_accumulate_unequally_many_micro_batches(runs):
    model, inputs, targets = _problem()
    _ce(model(inputs[:BATCH]), targets[:BATCH] % 3).backward()
    for found in runs[1]:
        torch.testing.assert_close(found["micro-batches"], _gradients(model), rtol=1e-5, atol=1e-6)


def test_summed_micro_batches_give_the_mean_over_all_targets(runs):
    model, inputs, targets = _problem()
    _ce(model(inputs[:BATCH]), targets[:BATCH]).backward()
    for found in runs[1]:
        torch.testing.assert_close(found["summed"], _gradients(model), rtol=1e-5, atol=1e-6)


def test_t5_trains_validates_and_generates_as_in_one_process(runs):
    model, pairs = _t5()
    (loss := model(**_pad(pairs)).loss).backward()
    generated = [model.generate(_pad(part)["input_ids"], max_new_tokens=3) for part in (pairs[:4], pairs[4:])]
    expected = loss.detach(), (loss.detach(), _gradients(model)), generated
    for found in runs[1]:
        torch.testing.assert_close(found["t5"], [expected] * 2, rtol=1e-4, atol=1e-5)
