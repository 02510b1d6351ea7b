"""A loop of your own, for a model that is not a language model: it learns which of three spirals a point lies on.

python examples/own_loop.py --spawn 2
torchrun --nproc-per-node 2 examples/own_loop.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import devkit


def spirals(count: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    arm, radius = torch.arange(count) % 3, torch.rand(count, generator=generator)
    angle = 2 * torch.pi * arm / 3 + 5 * radius + 0.2 * torch.randn(count, generator=generator)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], 1), arm)


def main(rt: devkit.Runtime) -> None:
    model = rt.prepare(nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = rt.loader(spirals(3000), batch_size=64)  # 64 over all ranks, however many there are
    for epoch in range(1, 6):
        for inputs, targets in loader:
            with rt.autocast():
                loss = F.cross_entropy(model(inputs), targets)
            rt.backward(loss)
            rt.step(optimizer, clip_norm=1.0)
            batch_loss = rt.mean(loss)
        rt.print(f"epoch {epoch}  loss {batch_loss:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--spawn", type=int)
    devkit.launch(main, **vars(parser.parse_args()))
