"""A GPT written by hand, with FSDP, tensor parallelism, FP8, checkpoints and validation. It needs no transformers.

python examples/own_gpt.py --data book.txt --spawn 2 --dp-mode fsdp
python examples/own_gpt.py --data book.txt --spawn 4 --dp-mode fsdp --tp 2
torchrun --nproc-per-node 8 examples/own_gpt.py --data book.txt --compile --fp8 tensorwise --time-limit 01:00:00

Run a command again to resume it, on any number of ranks. Then try `devkit plot runs/own-gpt`.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.data import TensorDataset

import devkit

VOCABULARY = 256  # one token for each byte


class Attention(nn.Module):
    def forward(self, heads: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.attention = heads, Attention()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(hidden)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        hidden = hidden + self.out(self.attention(heads))
        return hidden + self.mlp(self.mlp_norm(hidden))


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, seq_len: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(seq_len, width)
        self.blocks = nn.ModuleList(Block(width, heads=4) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """For a model on the meta device rt.prepare calls this, after each layer's own."""
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions(torch.arange(tokens.size(1), device=tokens.device))
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(hidden))


def parallelize(model: GPT, mesh: DeviceMesh) -> None:
    """Each rank gets some of the heads, of the MLP's features and of the vocabulary."""
    plan = {
        "tokens": RowwiseParallel(input_layouts=Replicate()),
        # Equal runs of the fused projection's rows are not whole heads, so its output is gathered and cut again.
        "blocks.*.qkv": ColwiseParallel(output_layouts=Replicate()),
        "blocks.*.attention": PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Shard(2), use_local_output=True
        ),
        "blocks.*.out": RowwiseParallel(),
        "blocks.*.mlp.0": ColwiseParallel(),
        "blocks.*.mlp.2": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    parallelize_module(model, mesh, plan)


def read_windows(path: Path, seq_len: int) -> tuple[TensorDataset, TensorDataset]:
    """The first nine tenths of the file for training, and the rest for validation."""
    tokens = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
    windows = tokens.unfold(0, seq_len + 1, seq_len)
    training, validation = windows.tensor_split([len(windows) * 9 // 10])
    return TensorDataset(training), TensorDataset(validation)


def main(rt: devkit.Runtime, flags: argparse.Namespace) -> None:
    with torch.device("meta"):  # No rank ever holds the whole model.
        net = GPT(flags.width, flags.layers, flags.seq_len)
    model = rt.prepare(
        net,
        dp_mode=flags.dp_mode,
        tp=flags.tp,
        parallelize=parallelize,
        blocks=Block,
        compile=flags.compile,
        fp8=flags.fp8,
        activation_checkpointing=flags.activation_checkpointing,
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=flags.lr, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / 50, 0.55 + 0.45 * math.cos(math.pi * done / flags.steps))
    )
    training, validation = read_windows(flags.data, flags.seq_len)

    def loss_of(windows: torch.Tensor) -> torch.Tensor:
        with rt.autocast():
            logits = model(windows[:, :-1].long())
        return F.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].long().flatten())

    def validate() -> torch.Tensor:
        """The loop calls it in evaluation mode, without gradients, once the step is saved."""
        total, rows = 0.0, 0
        for (windows,) in loop.interruptible(rt.loader(validation, flags.batch_size, shuffle=False)):
            total, rows = total + rt.mean(loss_of(windows)) * (size := rt.sum(len(windows))), rows + size
        return total / rows

    loop = devkit.Loop(
        rt,
        flags.out,
        state={"model": model, "optimizer": optimizer, "schedule": schedule},
        steps=flags.steps,
        save_every=100,
        validate=validate,
        eval_every=100,
        time_limit=flags.time_limit,
        tracker=flags.tracker,
        flops_per_token=6 * sum(weight.numel() for weight in model.parameters()),
        config=vars(flags),  # for run.json, `devkit compare` and the trackers
    )
    with loop, loss_parallel():  # Under --tp, no rank then holds the logits of the whole vocabulary.
        for (windows,) in loop.batches(rt.loader(training, flags.batch_size, drop_last=True)):
            loss = loss_of(windows)
            rt.backward(loss)
            rt.step(optimizer, clip_norm=1.0)
            schedule.step()
            loop.report(loss=loss, tokens=flags.batch_size * flags.seq_len)
    if loop.finished:
        rt.print(f"For the weights alone, run: devkit checkpoint export {flags.out} gpt.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path(argparse.__file__), help="any text file")
    parser.add_argument("--out", default="runs/own-gpt")
    for name, default in {"width": 128, "layers": 4, "seq-len": 64, "batch-size": 16, "steps": 300, "lr": 2e-3}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--dp-mode", default="ddp", help="ddp, fsdp or hsdp")
    parser.add_argument("--tp", type=int, default=1, help="tensor-parallel ranks: 1, 2 or 4")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--fp8", default="off", help="tensorwise, rowwise or off")
    parser.add_argument("--activation-checkpointing", action="store_true")
    parser.add_argument("--time-limit", help="SECONDS or HH:MM:SS")
    parser.add_argument("--tracker", nargs="+", default=(), help="csv, tensorboard or wandb")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--spawn", type=int)
    flags = parser.parse_args()
    devkit.launch(main, flags, backend=flags.backend, precision=flags.precision, spawn=flags.spawn)
