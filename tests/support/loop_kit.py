"""A small model that knows nothing of language, trained through devkit.Loop and by plain PyTorch."""

import os
import random
import signal

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import devkit
from devkit.core.seeds import derive_seed

STEPS, BATCH, SAMPLES, CLIP_NORM = 12, 7, 29, 0.5  # An epoch ends in a batch of 1, which leaves ranks empty.


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.linear, self.dropout = nn.LayerNorm(16), nn.Linear(16, 16), nn.Dropout(dropout)

    def forward(self, hidden):
        return hidden + self.dropout(self.linear(self.norm(hidden)).tanh())


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.last = nn.Linear(5, 16), nn.Linear(16, 1)
        self.blocks = nn.Sequential(Block(dropout), Block(dropout))

    def forward(self, inputs):
        return self.last(self.blocks(self.first(inputs)))


def new_net(dropout=0.0):
    torch.manual_seed(1)
    random.seed(2)
    np.random.seed(3)
    return Net(dropout)


def samples():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(SAMPLES, 5, generator=generator), torch.randn(SAMPLES, 1, generator=generator))


class Augmented(Dataset):
    """Each sample draws from all three generators."""

    def __init__(self):
        self.clean = samples()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        inputs, target = self.clean[index]
        return inputs + torch.randn(5) / 9 + (random.random() + np.random.rand()) / 9, target


def optimizer_and_schedule(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 8], 0.5)


def loss_of(model, inputs, targets):
    """All ranks draw the same factor, as they would for mixup."""
    return F.mse_loss(model(inputs) * (1 + (random.random() + np.random.rand()) / 9), targets)


def train_plainly():
    """The losses, each step's gradients, and the last weights."""
    model, (inputs, targets) = new_net(), samples().tensors
    optimizer, schedule = optimizer_and_schedule(model)
    orders = [
        torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(derive_seed(0, "order", e))) for e in range(3)
    ]
    losses, gradients = [], []
    for batch in [batch for order in orders for batch in order.split(BATCH)][:STEPS]:
        (loss := loss_of(model, inputs[batch], targets[batch])).backward()
        losses.append(loss.item())
        gradients.append({name: weight.grad.clone() for name, weight in model.named_parameters()})
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return losses, gradients, model.state_dict()


def train(rt, folder, *, stop_at=None, dropout=0.0, dataset=None, workers=0, prepare=None, during=None, **options):
    """Returns the status, the gradients by step, and the last weights. `during(loop, model)` runs after each report."""
    model = rt.prepare(new_net(dropout), **{"blocks": Block, **(prepare or {})})
    optimizer, schedule = optimizer_and_schedule(model)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, **options.pop("state", {})}
    loader, gradients = rt.loader(dataset or samples(), batch_size=BATCH, num_workers=workers), {}
    with devkit.Loop(rt, folder, state=state, **{"steps": STEPS, "log_every": 1, **options}) as loop:
        for inputs, targets in loop.batches(loader):
            with rt.autocast():
                loss = loss_of(model, inputs, targets)
            rt.backward(loss)
            named = rt.unwrap(model).named_parameters()
            gradients[loop.step] = {n: getattr(w.grad, "full_tensor", w.grad.clone)() for n, w in named}
            if loop.step == stop_at and rt.rank == rt.world_size - 1:
                os.kill(os.getpid(), signal.SIGTERM)
            grad_norm = rt.step(optimizer, clip_norm=CLIP_NORM)
            loop.report(loss=loss, grad_norm=grad_norm, doubled=2 * loss, step_again=loop.step)
            schedule.step()  # after the report, and still in that step's checkpoint
            if during:
                during(loop, model)
    return loop.status, gradients, rt.full_state_dict(model)
