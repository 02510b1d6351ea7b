"""Each private name of torch in devkit/optim/private.py, so that an upgrade that changes one fails here."""

import torch

from devkit.core.private import takes_grad_scale
from devkit.optim import private


def test_foreach_add_and_mul():
    private.foreach_add_(tensors := [torch.tensor(1.0)], [torch.tensor(4.0)], alpha=0.5)
    private.foreach_mul_(tensors, torch.tensor(2.0))
    assert tensors == [6]


def test_step_supports_amp_scaling():
    private.declare_grad_scale(optimizer := torch.optim.SGD([torch.ones(1)]), True)
    assert takes_grad_scale(optimizer)
