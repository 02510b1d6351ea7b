"""What `rt.backward` and `rt.step` add to a step of examples/own_gpt.py, against plain PyTorch on the same model.

python benchmarks/own_code/overhead.py --spawn 2

The two take turns step by step, in the same processes, so a machine's drift cancels.
"""

import argparse
import runpy
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import devkit

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "own_gpt.py"
WIDTH, LAYERS, SEQ_LEN, BATCH_SIZE = 128, 4, 64, 16  # the example's defaults
WARM_UP, BLOCKS = 12, 5
MEAN = 1  # ATen's number for that reduction


def main(rt: devkit.Runtime, flags: argparse.Namespace) -> None:
    example, torchs_operator = runpy.run_path(str(EXAMPLE)), torch._C._nn.cross_entropy_loss
    model = rt.prepare(example["GPT"](WIDTH, LAYERS, SEQ_LEN), dp_mode=flags.dp_mode, blocks=example["Block"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def with_devkit(logits: torch.Tensor, targets: torch.Tensor) -> None:
        rt.backward(F.cross_entropy(logits, targets))
        rt.step(optimizer, clip_norm=flags.clip_norm, check_finite=False)  # as in a Loop

    def plainly(logits: torch.Tensor, targets: torch.Tensor) -> None:
        torchs_operator(logits, targets, None, MEAN).backward()  # `prepare` has wrapped it for F.cross_entropy.
        torch.nn.utils.clip_grad_norm_(model.parameters(), flags.clip_norm)
        optimizer.step()
        optimizer.zero_grad()

    def timed(finish: Callable[[torch.Tensor, torch.Tensor], None], windows: torch.Tensor) -> float:
        rt.barrier()
        start = time.perf_counter()
        finish(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        rt.backend.synchronize()
        return time.perf_counter() - start

    shape = ((WARM_UP + flags.rounds) * BATCH_SIZE, SEQ_LEN + 1)
    data = TensorDataset(torch.randint(example["VOCABULARY"], shape, generator=torch.Generator().manual_seed(0)))
    rounds = []
    for number, (windows,) in enumerate(rt.loader(data, BATCH_SIZE)):
        order = (plainly, with_devkit) if number % 2 else (with_devkit, plainly)
        seconds = {finish: timed(finish, windows) for finish in order}
        rounds.append((seconds[plainly], seconds[with_devkit]))
    plain, ours = torch.tensor(rt.gather(rounds[WARM_UP:])).amax(0).unbind(1)  # A step takes its slowest rank's time.
    added = ours / plain - 1
    blocks = [block.median() for block in added.chunk(BLOCKS)]
    rt.print(f"{rt.describe()}, {flags.dp_mode}")
    rt.print(
        f"plain step {plain.median() * 1e3:.1f} ms, added {added.median():+.1%} "
        f"(medians of {BLOCKS} blocks of rounds: {min(blocks):+.1%} to {max(blocks):+.1%})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--clip-norm", type=float, default=1.0, help="these gradients exceed 0.01, but not the default")
    parser.add_argument("--dp-mode", default="ddp")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--spawn", type=int)
    flags = parser.parse_args()
    devkit.launch(main, flags, backend=flags.backend, precision="fp32", spawn=flags.spawn)
