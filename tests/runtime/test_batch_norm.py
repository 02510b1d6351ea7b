"""Batch norm and moving averages on several ranks, against plain PyTorch on the whole batch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn
from torch.utils.data import DataLoader, TensorDataset

from tests.support import harness

BATCH = 5  # The last batch has two rows.


class NormAndRelu(nn.BatchNorm2d):
    def forward(self, input):
        return super().forward(input).relu()


def _problem():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(2, 3, 2),
        NormAndRelu(3),
        nn.Flatten(),
        nn.Linear(12, 4),
        nn.BatchNorm1d(4, affine=False, eps=0.1),
    ]
    return nn.Sequential(*layers, nn.Linear(4, 1)), TensorDataset(torch.randn(12, 2, 3, 3) + 3, torch.randn(12, 1))


def _average(net, use_buffers):
    return AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=use_buffers)


def _train(model, averages, loader, backward, step):
    optimizer, gradients = torch.optim.SGD(model.parameters(), lr=0.05), []
    for inputs, targets in loader:
        backward(F.mse_loss(model(inputs), targets))
        gradients.append([getattr(weight.grad, "full_tensor", weight.grad.clone)() for weight in model.parameters()])
        step(optimizer)
        for average in averages:
            average.update_parameters(model)
    update_bn(loader, averages[-1])
    return gradients


def _penalise_gradient(model, inputs):
    """As a GAN's critic does: it differentiates batch norm twice."""
    (gradient,) = torch.autograd.grad(model(inputs.requires_grad_()).square().sum(), inputs, create_graph=True)
    return gradient.square().mean()


def _run(rt, dp_mode, **options):
    net, dataset = _problem()
    before = rt.prepare(_average(net, use_buffers=True), dp_mode=dp_mode)
    model = rt.prepare(net, dp_mode=dp_mode, **options)
    averages = [before, _average(rt.unwrap(model), use_buffers=False)]
    gradients = _train(model, averages, rt.loader(dataset, BATCH, shuffle=False), rt.backward, rt.step)
    return gradients, [rt.full_state_dict(each) for each in (model, *averages)]


def _run_all(rt):
    found = {dp_mode: _run(rt, dp_mode) for dp_mode in ("ddp", "fsdp")}
    net, dataset = _problem()
    model = rt.prepare(net)
    for inputs, _ in rt.loader(dataset, len(dataset)):
        rt.backward(_penalise_gradient(model, inputs))
    assert pickle.loads(pickle.dumps(net[1])).state_dict().keys() == copy.deepcopy(net[1]).state_dict().keys()
    return found | {"penalty": [weight.grad for weight in model.parameters()]}


def _run_plainly():
    model, dataset = _problem()
    averages = [_average(model, use_buffers) for use_buffers in (True, False)]
    loader = DataLoader(dataset, BATCH)
    gradients = _train(model, averages, loader, torch.Tensor.backward, lambda each: (each.step(), each.zero_grad()))
    return gradients, [dict(each.state_dict()) for each in (model, *averages)]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_statistics_gradients_and_averages_are_the_whole_batchs(ranks):
    expected, (model, dataset) = _run_plainly(), _problem()
    _penalise_gradient(model, dataset.tensors[0]).backward()
    for found in harness.run_ranks(_run_all, ranks, precision="fp32", threads=1):
        torch.testing.assert_close([found["ddp"], found["fsdp"]], [expected] * 2, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(found["penalty"], [each.grad for each in model.parameters()], rtol=1e-4, atol=1e-6)


def _run_on_one_rank(rt):
    net, dataset = _problem()
    rt.prepare(net)
    if rt.is_main:
        net(dataset.tensors[0])
    rt.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("launch_timeout", [8, 600])
def test_batch_norm_on_one_rank_is_named_without_a_long_wait(launch_timeout):
    with pytest.raises(harness.RanksFailed, match=r"Only rank 0 ran a batch norm in training mode.*model\.eval"):
        harness.run_ranks(_run_on_one_rank, 2, launch_timeout=launch_timeout, timeout=120)


def _run_compiled(rt):
    return _run(rt, "ddp", compile=True)


@pytest.mark.slow
def test_compiled_batch_norm_is_the_whole_batchs_in_one_graph(capsys):
    for found in harness.run_ranks(_run_compiled, 3, precision="fp32", threads=1):
        torch.testing.assert_close(found, _run_plainly(), rtol=1e-4, atol=1e-5)
    assert "eager code" not in capsys.readouterr().out
