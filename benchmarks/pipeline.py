"""How long a pipeline's ranks idle in a step, in real CPU processes whose blocks sleep in place of a device's work.

python benchmarks/pipeline.py [--ranks 4] [--blocks 16] [--micro-batches 8] [--seconds 0.04]
"""

import argparse
import statistics
import time
from typing import Any

import torch

import devkit
from devkit.data.batches import Batch
from devkit.models.config.spec import resolve_model

SCHEDULES, ROUNDS = ("1f1b", "auto"), 3


class Sleep(torch.autograd.Function):
    """Takes `seconds` forward, and twice that backward."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, seconds: float) -> torch.Tensor:
        ctx.seconds = seconds
        time.sleep(seconds)
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        time.sleep(2 * ctx.seconds)
        return gradient, None


def main(rt: devkit.Runtime, flags: argparse.Namespace) -> None:
    def slow_down(model: Any) -> None:
        for block in model.model.layers:
            block.mlp.register_forward_hook(lambda module, args, output: Sleep.apply(output, flags.seconds))

    sizes = {"seq_len": 8, "batch_size": flags.micro_batches, "micro_batch_size": 1, "pp": flags.ranks}
    models = {}
    for name in SCHEDULES:
        settings = devkit.Settings(model_set=(f"num_hidden_layers={flags.blocks}",), pp_schedule=name, **sizes)
        models[name] = devkit.prepare_model(rt, resolve_model(settings), settings, transform=slow_down)
    tokens = torch.zeros(flags.micro_batches, 1, 8, dtype=torch.long)
    batch = Batch(step=1, inputs=tokens, targets=tokens, tokens=tokens.numel())
    times: dict[str, list[float]] = {name: [] for name in SCHEDULES}
    for _ in range(ROUNDS):
        for name, model in models.items():
            rt.barrier()
            began = time.perf_counter()
            model.forward_backward(batch)
            rt.barrier()
            times[name].append(time.perf_counter() - began)
    # The tiny model's own arithmetic counts as idle time.
    busy = 3 * flags.seconds * flags.blocks / flags.ranks * flags.micro_batches
    for name, seconds in times.items():
        rt.print(f"{name}: idle for {1 - busy / statistics.median(seconds):.1%} of a step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--blocks", type=int, default=16)
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=0.04, help="of a block's forward pass")
    flags = parser.parse_args()
    devkit.launch(main, flags, backend="cpu", spawn=flags.ranks)
