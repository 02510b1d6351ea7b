"""An image classifier with batch norm, random augmentation and class weights, which gives one result on any ranks.

python examples/image_classifier.py --spawn 2

It draws its own pictures. The comments give the plain PyTorch form of each line that differs from it.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, random_split

import devkit

CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 2.0])  # Half of the pictures are of the first class.


class Stripes(Dataset):
    """Horizontal, vertical or diagonal stripes, shifted at random and with fresh noise at each reading."""

    def __len__(self) -> int:
        return 500

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = max(index % 4 - 1, 0)
        rows, columns = torch.meshgrid(torch.arange(12), torch.arange(12), indexing="ij")
        stripes = ((rows, columns, rows + columns)[label] + 6 * torch.rand(())).sin()
        return (stripes + 1.5 * torch.randn(12, 12)).unsqueeze(0), label


def build_network() -> nn.Module:
    def stage(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(stage(1, 16), stage(16, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))


def main(rt: devkit.Runtime, epochs: int) -> None:
    model = rt.prepare(build_network())  # build_network().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    training, validation = (rt.loader(part, 32) for part in random_split(Stripes(), [0.8, 0.2]))  # DataLoader(...)
    class_weights = CLASS_WEIGHTS.to(rt.device)
    for epoch in range(1, epochs + 1):
        model.train()
        for images, labels in training:
            with rt.autocast():
                loss = F.cross_entropy(model(images), labels, class_weights, label_smoothing=0.1)
            rt.backward(loss)  # loss.backward()
            rt.step(optimizer)  # optimizer.step(); optimizer.zero_grad()
            batch_loss = rt.mean(loss)  # loss
        model.eval()
        with torch.no_grad():
            hits = torch.cat([model(images).argmax(1) == labels for images, labels in validation])
        accuracy = rt.gather_rows(hits).float().mean()  # hits.float().mean()
        rt.print(f"epoch {epoch}  loss {batch_loss:.4f}  accuracy {accuracy:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--spawn", type=int)
    flags = vars(parser.parse_args())
    devkit.launch(main, flags.pop("epochs"), **flags)
