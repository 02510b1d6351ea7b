"""The loops that devkit is compared with, each written as its own documentation teaches."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workloads import BETAS, CLIP_NORM, LR, WEIGHT_DECAY, Task, trainer_arguments

from backends.base import Backend
from devkit.runtime.precision import DTYPES


class Meter:
    """Reads the loss and the clock at the steps where devkit writes a log line, and waits for nothing between."""

    def __init__(self, task: Task, backend: Backend) -> None:
        self.lines: list[dict[str, float]] = []
        self._workload, self._backend, self._step = task.workload, backend, 0

    def step_done(self, loss: torch.Tensor) -> None:
        self._step += 1
        if self._step % self._workload.log_every == 0 or self._step in (1, self._workload.steps):
            self._backend.synchronize()
            self.lines.append({"step": self._step, "loss": loss.item(), "time": time.time()})


def _own_batches(task: Task, device: torch.device) -> Iterator[dict[str, torch.Tensor]]:
    first = int(os.environ["RANK"]) * task.workload.rows
    for batch in task.global_batches():
        own = {name: rows[first : first + task.workload.rows] for name, rows in batch.items()}
        if device.type != "cpu":
            own = {name: rows.pin_memory().to(device, non_blocking=True) for name, rows in own.items()}
        yield own


def _adamw(model: torch.nn.Module, fused: bool = True) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=LR, betas=BETAS, fused=fused or None)


def ddp_loop(task: Task, backend: Backend, meter: Meter, *, tuned: bool) -> None:
    device = backend.device
    dist.init_process_group(backend.choose_collective("auto"))
    model = DistributedDataParallel(
        task.load_model().to(device), gradient_as_bucket_view=tuned, broadcast_buffers=not tuned
    )
    optimizer = _adamw(model, fused=tuned)
    scaler = torch.amp.GradScaler(device.type, enabled=task.precision == "fp16")
    for batch in _own_batches(task, device):
        with torch.autocast(device.type, DTYPES[task.precision], enabled=task.precision != "fp32"):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        meter.step_done(loss)


def accelerate_loop(task: Task, backend: Backend, meter: Meter) -> None:
    from accelerate import Accelerator

    precision = "no" if task.precision == "fp32" else task.precision
    accelerator = Accelerator(cpu=backend.device_type == "cpu", mixed_precision=precision)
    model = task.load_model().to(accelerator.device)
    model, optimizer = accelerator.prepare(model, _adamw(model))
    for batch in _own_batches(task, accelerator.device):
        loss = model(**batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        meter.step_done(loss)


def fabric_loop(task: Task, backend: Backend, meter: Meter) -> None:
    from lightning_fabric import Fabric

    precision: Any = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[task.precision]
    fabric = Fabric(accelerator=backend.device_type, devices=task.ranks, strategy="ddp", precision=precision)
    fabric.launch()
    model = task.load_model().to(fabric.device)
    # Fabric cannot clip for a fused optimizer that unscales by itself, which only fp16 needs.
    model, optimizer = fabric.setup(model, _adamw(model, fused=task.precision != "fp16"))
    for batch in _own_batches(task, fabric.device):
        loss = model(**batch).loss
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=CLIP_NORM, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
        meter.step_done(loss)


def trainer_loop(task: Task, backend: Backend, meter: Meter) -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class MeteredTrainer(Trainer):
        def training_step(self, *args: Any, **options: Any) -> torch.Tensor:
            self.last_loss = super().training_step(*args, **options)
            return self.last_loss

    class AfterEachStep(TrainerCallback):
        def on_step_end(self, *args: Any, **options: Any) -> None:
            meter.step_done(trainer.last_loss)

    arguments = TrainingArguments(
        per_device_train_batch_size=task.workload.rows,
        max_steps=task.workload.steps,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        logging_strategy="no",
        **trainer_arguments(task, is_cpu=backend.device_type == "cpu"),
    )
    batches = task.global_batches()
    rows = [{name: batch[name][row] for name in batch} for batch in batches for row in range(task.batch_size)]
    trainer = MeteredTrainer(task.load_model(), arguments, train_dataset=rows, callbacks=[AfterEachStep()])
    trainer.train()


# Each with the library that it needs.
PEERS: dict[str, tuple[Callable[[Task, Backend, Meter], None], str]] = {
    "ddp-default": (partial(ddp_loop, tuned=False), "torch"),
    "ddp": (partial(ddp_loop, tuned=True), "torch"),
    "trainer": (trainer_loop, "accelerate"),
    "accelerate": (accelerate_loop, "accelerate"),
    "fabric": (fabric_loop, "lightning_fabric"),
}
