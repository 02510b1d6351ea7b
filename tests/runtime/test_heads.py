"""A loop over heads gives the whole batch's gradient, or is refused where the ranks skip different ones."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import devkit
from devkit.core.shards import whole
from tests.support import harness

BATCH = 8  # The second batch is short: on two ranks, it has as many rows as a rank makes calls.


class _Net(nn.Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(4), nn.ModuleList(nn.Linear(4, 3, bias=False) for _ in range(3))

    def forward(self, inputs, compute, targets):
        """DDP numbers the outputs with the None, and their gradients without it."""
        return None, compute(self, self.norm(inputs), targets), 0 * self.norm.bias.sum()


def _data(skipped):
    """In the short batch, with `skipped`, even rows have no target for the last head, and odd ones for the second."""
    generator = torch.Generator().manual_seed(0)
    inputs, targets = torch.randn(12, 4, generator=generator), torch.randint(3, (12, 3), generator=generator)
    targets[[0, 2, 4], 0] = targets[[1, 3, 5], 1] = -100  # The ranks' counts are each other's, in another order.
    if skipped:
        targets[BATCH::2, 2] = targets[BATCH + 1 :: 2, 1] = -100
    return inputs, targets


def _if_any(logits, labels):
    return F.cross_entropy(logits, labels) if (labels >= 0).any() else 0


def _by_number(net, x, y):
    return sum(_if_any(net.heads[head](x), y[:, head].clone()) for head in range(3))


def _by_module(net, x, y):
    loss = 0
    for head, labels in zip(net.heads, y.T, strict=True):
        if (labels >= 0).any():
            loss = loss + F.cross_entropy(head(x), labels.clone())
    return loss


def _by_output(net, x, y):
    outputs = torch.stack([head(x) for head in net.heads])
    return sum(_if_any(logits, labels) for logits, labels in zip(outputs, y.T, strict=True))


def _filtered_first(net, x, y):
    present = [(head, labels) for head, labels in zip(net.heads, y.T, strict=True) if (labels >= 0).any()]
    return sum(F.cross_entropy(head(x), labels) for head, labels in present)


def _one_head_by_name(net, x, y):
    logits = sum(head(x) for head in net.heads)
    return sum(_if_any(logits, labels.clone()) for _name, labels in zip("abc", y.T, strict=True))


def _with_own_counts(net, x, y):
    counts = (y >= 0).sum(0).tolist()
    return sum(_if_any(head(x), labels) for _count, head, labels in zip(counts, net.heads, y.T, strict=True))


def _one_head_by_column(net, x, y):
    logits = sum(head(x) for head in net.heads)
    return sum(_if_any(logits, labels) for labels in y.T)


def _one_head_unnamed(net, x, y):
    logits = sum(head(x) for head in net.heads)
    return sum(_if_any(logits, labels.clone()) for labels in y.T)


def _one_head_and_target(net, x, y):
    logits, labels = sum(head(x) for head in net.heads), y[:, 0].clone()
    return sum(_if_any(each, labels) for each in (logits, 2 * logits, logits.tanh()))


def _one_head_never_skipped(net, x, y):
    logits = sum(head(x) for head in net.heads)
    return sum(F.cross_entropy(logits, labels.clone()) for labels in y.T)


def _two_regressions(net, x, y):
    """A mean over the samples. The first head is never used."""
    errors = [(net.heads[head](x)[:, 0] - y[:, head])[y[:, head] >= 0] for head in (1, 2)]
    return sum(each.square().sum() for each in errors if len(each)) / len(x)


MODES = {"ddp": {"find_unused_parameters": True}, "fsdp": {"dp_mode": "fsdp", "blocks": ()}}
SKIPPING = (
    _by_number,
    _by_module,
    _by_output,
    _filtered_first,
    _one_head_by_name,
    _one_head_by_column,
    _with_own_counts,
)
CASES = [(form, skipped) for form in SKIPPING for skipped in (False, True)]
CASES += [(_one_head_unnamed, False), (_one_head_and_target, False), (_one_head_never_skipped, True)]


def _gradients(model):
    found = [None if weight.grad is None else whole(weight.grad).clone() for weight in model.parameters()]
    model.zero_grad()
    return found


def _train(job, form, skipped, **options):
    rt = devkit.Runtime(job, precision="fp32")
    model, found = rt.prepare(_Net(), **options), []
    try:
        for inputs, targets in rt.loader(TensorDataset(*_data(skipped)), BATCH, shuffle=False):
            rt.backward(sum(model(inputs, form, targets)[1:]))
            found.append(_gradients(model))
    except devkit.Refusal as refusal:
        return str(refusal)
    return found


def _train_all(rt):
    cases = [(form, skipped, mode) for form, skipped in CASES for mode in MODES]
    cases += [(_two_regressions, True, mode) for mode in MODES]
    found = {
        (form.__name__, skipped, mode): _train(rt.job, form, skipped, **MODES[mode]) for form, skipped, mode in cases
    }
    return found | {"heads as blocks": _train(rt.job, _two_regressions, True, dp_mode="fsdp")}


@pytest.fixture(scope="module")
def ranks():
    return harness.run_ranks(_train_all, 2, threads=1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("form", "skipped"), [*CASES, (_two_regressions, True)])
def test_a_loop_over_heads_is_exact_or_refused(ranks, form, skipped, mode):
    net, expected = _Net(), []
    for inputs, targets in zip(*(each.split(BATCH) for each in _data(skipped)), strict=True):
        net(inputs, form, targets)[1].backward()
        expected.append(_gradients(net))
    for found in (each[form.__name__, skipped, mode] for each in ranks):
        if form is _one_head_unnamed:
            assert "enumerate" in found
        elif skipped and form in SKIPPING:
            assert "cannot be matched" in found
        else:
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def test_ranks_whose_losses_come_from_other_blocks_are_refused_under_fsdp(ranks):
    assert all("the same blocks" in found["heads as blocks"] for found in ranks)


class _Decoder(nn.Sequential):
    def forward(self, x, y):
        """With one row, the head's input is contiguous, and the targets are a view and no copy."""
        return sum(F.cross_entropy(self[0](x[:, t : t + 2]).mean(1), y[:, t].contiguous()) for t in range(2))


def _with_one_row_on_a_rank(rt):
    torch.manual_seed(0)
    inputs, targets, net = torch.randn(11, 3, 4), torch.randint(3, (11, 3)), nn.Linear(4, 3)
    plain, model = copy.deepcopy(_Decoder(net)), rt.prepare(_Decoder(net))
    for rows, wanted in rt.loader(TensorDataset(inputs, targets), BATCH, shuffle=False):
        rt.backward(model(rows, wanted))
    found = _gradients(net)
    for rows, wanted in zip(inputs.split(BATCH), targets.split(BATCH), strict=True):
        plain(rows, wanted).backward()
    torch.testing.assert_close(found, _gradients(plain))


def test_a_rank_with_one_row_is_not_taken_to_have_other_heads():
    harness.run_ranks(_with_one_row_on_a_rank, 2, precision="fp32", threads=1)
