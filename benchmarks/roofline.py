"""Counts one training step's FLOPs, bytes and kernels on the accelerator path, and estimates its time on a GPU.

It needs no GPU and little memory. Flags other than its own are those of `devkit pretrain`, on one rank:
python benchmarks/roofline.py --device H100 --model llama3.2-1b --batch-size 16 --seq-len 2048
docs/reference/kernels.md has the method.
"""

import tempfile
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from roofline_compiled import compiled_for_a_gpu
from roofline_operators import Counter, Kernel

import devkit
from backends.attention import flash_attention
from backends.cpu import CpuBackend
from backends.peaks import cuda_peak
from devkit.data.batches import Batch
from devkit.lm.build import optimize, prepare
from devkit.lm.engine.step import StepRunner
from devkit.lm.loss import chunked as loss
from devkit.runtime import fp8

WORKLOAD = "--model llama3.2-1b --batch-size 16 --seq-len 2048 --precision bf16"
_FIXED = "--backend cpu --deferred-init --no-graphs --token-dtype uint16 --val-fraction 0 --steps 2"
# The shares of a datasheet's peaks that good kernels are assumed to reach.
MATMUL_EFFICIENCY, ATTENTION_EFFICIENCY, MEMORY_EFFICIENCY = 0.7, 0.4, 0.9


@dataclass(frozen=True)
class Device:
    name: str  # as its driver gives it
    terabytes_per_s: float
    gibibytes: int

    def seconds(self, kernel: Kernel) -> float:
        """Arithmetic and memory traffic overlap inside a kernel, so the slower of the two decides."""
        return max(self.arithmetic_seconds(kernel), kernel.bytes / (self.terabytes_per_s * 1e12 * MEMORY_EFFICIENCY))

    def arithmetic_seconds(self, kernel: Kernel) -> float:
        peak = cuda_peak(self.name, "fp8" if kernel.kind == "fp8 matmul" else "bf16")
        return kernel.flops / (
            peak * 1e12 * (ATTENTION_EFFICIENCY if kernel.kind == "attention" else MATMUL_EFFICIENCY)
        )


DEVICES = {
    "A100": Device("A100-SXM4-80GB", 2.039, 79),
    "H100": Device("H100 80GB HBM3", 3.35, 79),
    "H200": Device("H200", 4.8, 139),
    "L40S": Device("L40S", 0.864, 44),
    "RTX4090": Device("RTX 4090", 1.008, 23),
}


class CountedBackend(CpuBackend):
    """CPU tensors, on which devkit takes the decisions and calls the operators that it would on `gpu`."""

    gpu = DEVICES["H100"]
    compiles_by_default = True
    chunk_logits, tile_tokens = devkit.Backend.chunk_logits, devkit.Backend.tile_tokens
    matmul, tune_layers = devkit.Backend.matmul, devkit.Backend.tune_layers
    squared_norms = devkit.Backend.squared_norms

    def activate(self, placement: devkit.Placement) -> None:
        """The CPU's own would keep freed memory."""

    def device_name(self) -> str:
        return f"a stand-in for the {self.gpu.name}"

    def precision_support(self, precision: str) -> devkit.Support:
        return devkit.Support("native", "it is only counted")

    def fp8_support(self) -> devkit.Support:
        return devkit.Support("native" if self.peak_tflops("fp8") else "unavailable", f"this is the {self.gpu.name}")

    def peak_tflops(self, number_format: str) -> float | None:
        return cuda_peak(self.gpu.name, number_format)

    def total_memory(self) -> int:
        return self.gpu.gibibytes * 2**30

    free_memory = total_memory

    def add_product(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)

    def attention_kernel(self, dtype: torch.dtype, head_width: int) -> Callable[..., torch.Tensor]:
        return flash_attention


@dataclass(frozen=True)
class Step:
    kernels: list[Kernel]
    settings: devkit.Settings
    vocabulary: int

    @property
    def tokens(self) -> int:
        return self.settings.batch_size * self.settings.seq_len

    def head_bytes_a_logit(self) -> float:
        moved = sum(kernel.bytes for kernel in self.kernels if (kernel.part, kernel.kind) == ("head", "other"))
        return moved / (self.tokens * self.vocabulary)

    def traffic_share(self, gpu: Device) -> float:
        """The time of all that is not a matrix multiply or attention, against the multiplies' arithmetic."""
        others = sum(gpu.seconds(kernel) for kernel in self.kernels if kernel.kind == "other")
        return others / sum(gpu.arithmetic_seconds(kernel) for kernel in self.kernels if "matmul" in kernel.kind)


def _leave_unwritten(tensors: Mapping[str, torch.Tensor], *others: Any, **options: Any) -> dict:
    """In place of the first weights: zeros, which take no memory for as long as they are only read."""
    for tensor in tensors.values():
        tensor.data = torch.from_numpy(np.zeros(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape)
    return {}


def _passes_with_unwritten_gradients(*args: Any, **options: Any) -> StepRunner:
    with Counter():
        return StepRunner(*args, **options)


def count_step(rt: devkit.Runtime, settings: devkit.Settings) -> Step:
    with devkit.Run(rt, settings, trains_all=True) as run:  # as the recipe does, for its defaults
        settings, spec = run.settings, run.spec
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(prepare, "fill_weights", _leave_unwritten))
        # The start-up check compares numbers, and there are none. Without it, every fast path is taken.
        patches.enter_context(mock.patch.object(optimize, "TrialPass", return_value=None))
        patches.enter_context(mock.patch.object(optimize, "StepRunner", _passes_with_unwritten_gradients))
        if settings.fp8 != "off":  # Preparing runs a few tokens for real, which in FP8 takes a CPU many minutes.
            layer = fp8._import_float8().float8_linear.Float8Linear
            patches.enter_context(mock.patch.object(layer, "forward", torch.nn.Linear.forward))
        model = devkit.prepare_model(rt, spec, settings)
    optimizer = devkit.build_optimizer(model, settings)
    tokens = torch.zeros(settings.batch_size, settings.seq_len, dtype=torch.long)
    rows = tokens.unflatten(0, (-1, settings.micro_batch_size))
    head_shape = model.module.get_output_embeddings().weight.shape
    counter, head = Counter(head_shape), loss._GradientsInForward
    with (
        compiled_for_a_gpu(counter),
        mock.patch.object(head, "forward", counter.part("head")(head.forward)),
        mock.patch.object(head, "backward", counter.part("head")(head.backward)),
        counter,
    ):
        for step in (1, 2):  # The first also makes the optimizer's state.
            counter.kernels.clear()
            with counter.part("passes"):
                model.forward_backward(Batch(step=step, inputs=rows, targets=rows, tokens=tokens.numel()))
            with counter.part("optimizer"):
                rt.step(optimizer, clip_norm=settings.clip_norm, check_finite=False)
    return Step(counter.kernels, settings, head_shape[0])


def count(flags: list[str], gpu: Device) -> Step:
    steps = []
    with (
        tempfile.TemporaryDirectory(prefix="devkit-roofline-") as folder,
        mock.patch("backends.cpu.CpuBackend", CountedBackend),
        mock.patch.object(CountedBackend, "gpu", gpu),
    ):
        np.zeros(2**20, np.uint16).tofile(data := Path(folder, "tokens.bin"))
        argv = [*WORKLOAD.split(), *flags, *_FIXED.split(), "--data", str(data), "--out", str(Path(folder, "run"))]
        devkit.launch_recipe(lambda rt, settings: steps.append(count_step(rt, settings)), argv)
    return steps[0]


def _table(title: str, groups: Mapping[str, list[Kernel]], gpu: Device) -> None:
    print(f"\n| {title} | Kernels | TFLOP | GB | ms |\n" + "|---" * 5 + "|")
    for name, kernels in groups.items():
        flops, moved = sum(kernel.flops for kernel in kernels), sum(kernel.bytes for kernel in kernels)
        seconds = sum(map(gpu.seconds, kernels))
        print(f"| {name} | {len(kernels):,} | {flops / 1e12:.1f} | {moved / 1e9:.1f} | {seconds * 1e3:.1f} |")


def _grouped(kernels: Iterable[Kernel], key: Callable[[Kernel], str]) -> dict[str, list[Kernel]]:
    groups = defaultdict(list)
    for kernel in kernels:
        groups[key(kernel)].append(kernel)
    return groups


def report(step: Step, gpu: Device, top: int) -> None:
    settings, seconds = step.settings, sum(map(gpu.seconds, step.kernels))
    print(
        f"\n{settings.model}, {settings.batch_size} x {settings.seq_len} tokens in micro-batches of "
        f"{settings.micro_batch_size} rows, on the {gpu.name}. The times are estimates."
    )
    parts = _grouped(step.kernels, lambda kernel: f"{kernel.part}: {kernel.kind}")
    _table("Part", dict(sorted(parts.items())) | {"the step": step.kernels}, gpu)
    others = (kernel for kernel in step.kernels if kernel.kind == "other")
    by_name = _grouped(others, lambda kernel: f"{kernel.part}: {kernel.name}")
    largest = sorted(by_name.items(), key=lambda group: -sum(kernel.bytes for kernel in group[1]))
    _table("Most traffic, besides multiplies and attention", dict(largest[:top]), gpu)
    print(f"\nThe head and loss move {step.head_bytes_a_logit():.1f} bytes a logit, besides their multiplies.")
    print(f"Traffic outside multiplies and attention takes {step.traffic_share(gpu):.1%} of the multiplies' time.")
    print(f"A step would take {seconds * 1e3:.0f} ms: {step.tokens / seconds:,.0f} tokens/s.")


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--device", choices=DEVICES, default="H100")
    parser.add_argument("--top", type=int, default=15, help="how many kinds of kernel to list")
    own, flags = parser.parse_known_args()
    report(count(flags, DEVICES[own.device]), DEVICES[own.device], own.top)


if __name__ == "__main__":
    main()
