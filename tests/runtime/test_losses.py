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


def _each(logits, targets):
    return F.cross_entropy(logits.mT, targets, reduction="none")


def _focal(logits, targets):
    each = _each(logits, targets)[targets >= 0]
    return ((1 - (-each).exp()) ** 2 * each).mean() + logits.square().mean()


def _with_learned_weights(logits, targets, bias):
    """As where each task's uncertainty is learned."""
    first, second = _ce(logits, targets), _ce(2 * logits, targets % 3, weight=WEIGHTS + 1)
    return (-bias[0]).exp() * (first + logits.square().mean()) + second / bias[1].exp() + bias.sum()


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
    "a sum over a clamped count": lambda z, y: _ce(z, y, reduction="sum") / (y >= 0).sum().clamp(min=1) + z.mean(),
    "a sum over the samples": lambda z, y: _ce(z, y, reduction="sum") / len(y),
    "a halved sum over the samples": lambda z, y: _ce(z, y, reduction="sum") / len(y) / 2,
    "sums of chunks over all targets": lambda z, y: (
        sum(F.cross_entropy(z[:, t], y[:, t] % 3, reduction="sum") for t in range(6)) / y.numel()
    ),
    "a sum over a number": lambda z, y: (_each(z, y % 3) * (y % 3 > 0)).sum() / int((y % 3 > 0).sum()),
    "unreduced, in bits": lambda z, y: (_each(z, y % 3) / 0.693).mean(),
    "unreduced, over a mask": lambda z, y: (_each(z, y) * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
    "unreduced, over all positions": lambda z, y: _each(z, y).mean(),
    "unreduced, sample by sample": lambda z, y: (_each(z, y).sum(1) / (y >= 0).sum(1).clamp(min=1)).mean(),
    "unreduced, position by position": lambda z, y: _each(z, y).mean(0).sum(),
    "unreduced, divided first": lambda z, y: (_each(z, y % 3) * (y % 3 + 1) / (y % 3 + 1.0).mean()).mean() / 2,
    "focal": _focal,
    "copies of the targets": lambda z, y: sum(_ce(scale * z[:, 1:], y[:, 1:] % 3, weight=WEIGHTS) for scale in (1, 2)),
    "time first": lambda z, y: sum(
        F.cross_entropy(a, b, WEIGHTS + 1) for a, b in zip(z.unbind(1), y.T.contiguous() % 3, strict=True)
    ),
    "learned weights": _with_learned_weights,
    "of shape (1,)": lambda z, y: torch.zeros(1) + (torch.ones(2) * _ce(z, y)).sum(),
    "as many positions as rows": lambda z, y: sum(
        _ce(z.mT.permute(2, 0, 1)[t, None], (y % 3)[:, t], weight=WEIGHTS + 1) for t in range(4)
    ),
    "another branch on each rank": lambda z, y: _ce(z, y % 3) if len(y) % 2 else F.cross_entropy(z.mT, y % 3),
    "a loop over named samples": lambda z, y: (
        sum(F.cross_entropy(a, torch.tensor(label)) for a, label in zip(z[:, 0], (y[:, 1] % 3).tolist(), strict=True))
        / len(y)
    ),
    "count": _masked_mean,
    "sum": lambda z, y: (_ce(z, y, reduction="sum") + z.sum(), {"reduction": "sum"}),
    "compiled": lambda z, y: torch.compile(_two_terms, backend="aot_eager", fullgraph=True, dynamic=True)(z, y),
}


class _WithBias(nn.Sequential):
    """Also returns some weights, for a loss to learn."""

    def forward(self, inputs):
        return super().forward(inputs), self[-1].bias * 1


def _net(name):
    net, inputs, targets = _problem()
    return _WithBias(*net) if name == "learned weights" else net, inputs, targets


def _loss(name, outputs, targets):
    logits, *others = outputs if isinstance(outputs, tuple) else [outputs]
    result = LOSSES[name](logits, targets, *others)
    return result if isinstance(result, tuple) else (result, {})


def _gradients(model):
    return [getattr(weight.grad, "full_tensor", weight.grad.clone)() for weight in model.parameters()]


def _run_case(rt, folder, name, dp_mode):
    net, inputs, targets = _net(name)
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


def _in_summed_micro_batches(rt, dp_mode):
    net, inputs, targets = _problem()
    model, found = rt.prepare(net, dp_mode=dp_mode), []
    for rows, wanted in rt.loader(TensorDataset(inputs[:13], targets[:13]), 12, shuffle=False):
        count = rt.sum((wanted >= 0).sum())
        for micro in zip(rows.tensor_split(5), wanted.tensor_split(5), strict=True):
            rt.backward(_ce(model(micro[0]), micro[1], reduction="sum") / count, reduction="sum")
        found.append(_gradients(model))
        model.zero_grad()
    return found


def _mean_of_each_sample(logits, targets):
    return sum(F.cross_entropy(a, b, WEIGHTS + 1) for a, b in zip(logits, targets % 3, strict=True)) / len(targets)


def _samples_of_a_short_batch(rt):
    """In the last batch each rank has one sample at most, which alone would look like a whole part."""
    net, inputs, targets = _problem()
    model = rt.prepare(net)
    for rows, wanted in rt.loader(TensorDataset(inputs[:9], targets[:9]), BATCH, shuffle=False):
        model.zero_grad()
        rt.backward(_mean_of_each_sample(model(rows), wanted))
    return _gradients(model)


def _contrastive(logits):
    return F.cross_entropy(logits[:, 0] @ logits[:, 1].T, torch.arange(len(logits)))


def _gathered(rt, dp_mode):
    """In batches of 13 rows and of 2."""
    net, inputs, _ = _problem()
    model, found = rt.prepare(net, dp_mode=dp_mode), []
    for rows in rt.loader(inputs, 13, shuffle=False):
        rt.backward(loss := _contrastive(rt.gather_rows(model(rows))))
        found.append((rt.mean(loss), _gradients(model)))
        model.zero_grad()
    return found


def _micro_batches(z, y, **options):
    return [(_ce(a, b) / 2, options) for a, b in zip(z.chunk(2), y.chunk(2), strict=True)]


def _compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


REFUSED = {
    "micro-batches": ("micro-batches of unequal weight", _micro_batches),
    "counted micro-batches": (
        "micro-batches of unequal weight",
        lambda z, y: [(loss, {"count": (y >= 0).sum()}) for loss, _ in _micro_batches(z, y)],
    ),
    "samples of a list": (
        "several cross-entropies",
        lambda z, y: sum(F.cross_entropy(a[b >= 0], b[b >= 0]) for a, b in zip(z, y, strict=True)) / len(y),
    ),
    "a mean over padding": (
        "mean over padding",
        lambda z, y: _each(z[:, : (length := (y >= 0).sum(1).max() + 1)], y[:, :length]).mean(),
    ),
    "unreduced and compiled": ("compiled code", lambda z, y: _compiled(_each)(z, y).sum() / (y >= 0).sum()),
    "a learned weight of compiled code": ("compiled code", lambda z, y: _compiled(_ce)(z, y) * z.mean().exp()),
    "a learned divisor": ("learned divisor", lambda z, y: _each(z, y).sum() / z.sigmoid().sum()),
    "a sum": ('reduction="sum"', lambda z, y: _ce(z, y, reduction="sum")),
    "a constant factor": ("only a constant", lambda z, y: 0.1 * _ce(z, y, reduction="sum") + z.mean()),
    "a constant divisor": ("only a constant", lambda z, y: _each(z, y).sum() / 100),
    "a compiled constant": ("only a constant", lambda z, y: _compiled(_ce)(z, y, reduction="sum") / 100),
    "contrastive": ("contrastive", lambda z, y: _contrastive(z)),
    "the whole batch's count": ("whole batch's count", lambda z, y: _ce(z, y, reduction="sum") / 12),
    "each rank's own length": (
        "cannot be matched",
        lambda z, y: sum(F.cross_entropy(z[:, t], y[:, t]) for t in range((y >= 0).sum(1).max())),
    ),
    "other terms left out": (
        "cannot be matched",
        lambda z, y: _ce(z, y) + (_ce(z[:, 4:], y[:, 4:]) if (y >= 0).all() else _ce(z[:, :2], y[:, :2])),
    ),
    "no term in common": (
        "cannot be matched",
        lambda z, y: (_ce(z, y) if (y >= 0).all() else 0) + (_ce(2 * z, y) if (y < 0).any() else 0),
    ),
    "not linear": ("not linear", lambda z, y: _ce(z, y).log()),
    "over 0": (
        "by 0",
        lambda z, y: _ce(z, y.where(y[:, -1:] >= 0, -100), reduction="sum") / (y[:, -1] >= 0).sum() + z.mean(),
    ),
}


def _refusals(rt):
    """The first rank's rows are short."""
    found, (_, inputs, _) = {}, _problem()
    targets = torch.ones(12, 6, dtype=torch.long)
    targets[:: rt.world_size, 3:] = -100
    for name, (_, compute) in REFUSED.items():
        model = _problem()[0]
        try:
            for rows, wanted in rt.loader(TensorDataset(inputs[:12], targets), 12, shuffle=False):
                passes = compute(model(rows).detach().requires_grad_(), wanted)
                for loss, options in passes if isinstance(passes, list) else [(passes, {})]:
                    rt.backward(loss, **options)
        except devkit.Refusal as refusal:
            found[name] = str(refusal)
    return found


def _in_unequal_passes(rt, dp_mode, between=lambda loss: None):
    """The first rank has a row more, and so a pass more."""
    net, inputs, targets = _problem()
    net.register_buffer("broadcast_by_ddp", torch.ones(1))
    model = rt.prepare(net, dp_mode=dp_mode)
    for rows, wanted in rt.loader(TensorDataset(inputs, targets), 2 * rt.world_size + 1):
        for micro in zip(rows.split(2), wanted.split(2), strict=True):
            rt.backward(loss := _ce(model(micro[0]), micro[1], reduction="sum"), reduction="sum")
            between(loss)
        rt.step(torch.optim.SGD(model.parameters()))


def _with_an_extra_pass(rt):
    net, inputs, _ = _problem()
    model = rt.prepare(net, dp_mode="fsdp")
    for rows in rt.loader(inputs[:6], 6):
        for _ in range(2 + rt.is_main):
            rt.backward(model(rows).mean())
        rt.step(torch.optim.SGD(model.parameters()))


def _of_gathered_rows(rt, views=1, **options):
    for rows in rt.loader(_problem()[1], 6):
        rt.backward(rt.gather_rows(torch.cat([rows.requires_grad_()] * views)).sum(), **options)


def _with_one_sample_each(rt):
    _, inputs, targets = _problem()
    for rows, wanted in rt.loader(TensorDataset(inputs[..., :3], targets), rt.world_size, shuffle=False):
        rt.backward(_mean_of_each_sample(rows.requires_grad_(), wanted))


def _learning_a_compiled_vector(rt):
    _, inputs, targets = _problem()
    weights = torch.ones(2, requires_grad=True)
    optimizer, loss = torch.optim.SGD([weights]), _compiled(lambda z, y: weights @ torch.stack([_ce(z, y), z.mean()]))
    for rows, wanted in rt.loader(TensorDataset(inputs[:12, :, :3], targets[:12]), 6, sampler=2 * [*range(6)]):
        rt.backward(loss(rows.requires_grad_(), wanted))
        rt.step(optimizer)


REFUSED_PROGRAMS = {
    "unequal passes": ("equally often", lambda rt: _in_unequal_passes(rt, "ddp")),
    "unequal passes under FSDP": ("equally often", lambda rt: _in_unequal_passes(rt, "fsdp")),
    "unequal passes with sums": ("equally often", lambda rt: _in_unequal_passes(rt, "ddp", rt.sum)),
    "an extra pass over equal parts": ("equally often", _with_an_extra_pass),
    "two views gathered at once": ("each view on its own", lambda rt: _of_gathered_rows(rt, views=2)),
    "a sum of gathered rows": ("once for each", lambda rt: _of_gathered_rows(rt, reduction="sum")),
    "a loop that runs once": ("several cross-entropies", _with_one_sample_each),
    "a learned vector in compiled code": ("compiled code", _learning_a_compiled_vector),
}


def _refused_programs(rt):
    found = {}
    for name, (_, program) in REFUSED_PROGRAMS.items():
        try:
            program(devkit.Runtime(rt.job, precision="fp32"))
        except devkit.Refusal as refusal:
            found[name] = str(refusal)
    return found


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
    found |= {"micro-batches": _in_micro_batches(rt), "short": _samples_of_a_short_batch(rt)}
    found["gathered"] = [_gathered(rt, mode) for mode in modes]
    found["summed"] = [_in_summed_micro_batches(rt, mode) for mode in modes]
    return found | {"refused": _refusals(rt) | _refused_programs(rt)}


@pytest.fixture(scope="module", params=[1, 2, 3])
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("losses")
    return folder, harness.run_ranks(_run_all, request.param, folder, precision="fp32", threads=1)


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_and_logged_loss_are_the_whole_batchs(runs, name):
    (folder, ranks), (model, inputs, targets), expected = runs, _net(name), []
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
    (model, inputs, targets), expected = _problem(), []
    for rows in (slice(12), slice(12, 13)):
        _ce(model(inputs[rows]), targets[rows]).backward()
        expected.append(_gradients(model))
        model.zero_grad()
    for found in runs[1]:
        torch.testing.assert_close(found["summed"], [expected] * len(found["summed"]), rtol=1e-5, atol=1e-6)


def test_a_mean_of_each_samples_own_stays_one_in_a_short_batch(runs):
    model, inputs, targets = _problem()
    _mean_of_each_sample(model(inputs[BATCH:9]), targets[BATCH:9]).backward()
    for found in runs[1]:
        torch.testing.assert_close(found["short"], _gradients(model), rtol=1e-5, atol=1e-6)


def test_a_contrastive_loss_of_gathered_rows_is_the_whole_batchs(runs):
    (model, inputs, _), expected = _problem(), []
    for rows in inputs.split(13):
        (loss := _contrastive(model(rows))).backward()
        expected.append((loss.detach(), _gradients(model)))
        model.zero_grad()
    for found in runs[1]:
        torch.testing.assert_close(found["gathered"], [expected] * len(found["gathered"]), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", REFUSED | REFUSED_PROGRAMS)
def test_a_loss_that_would_depend_on_the_ranks_is_refused_on_several(runs, name):
    cause, _ = (REFUSED | REFUSED_PROGRAMS)[name]
    for found in runs[1]:
        assert cause in found["refused"].get(name, "") if runs[1][1:] else not found["refused"]


def test_t5_trains_validates_and_generates_as_in_one_process(runs):
    model, pairs = _t5()
    (loss := model(**_pad(pairs)).loss).backward()
    generated = [model.generate(_pad(part)["input_ids"], max_new_tokens=3) for part in (pairs[:4], pairs[4:])]
    expected = loss.detach(), (loss.detach(), _gradients(model)), generated
    for found in runs[1]:
        torch.testing.assert_close(found["t5"], [expected] * 2, rtol=1e-4, atol=1e-5)
