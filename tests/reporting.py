"""A Reporter in the test's own process, fed with made-up steps."""

import time
from types import SimpleNamespace

import torch

from backends.cpu import CpuBackend
from devkit.config.settings import Settings
from devkit.loop.report.reporter import Reporter

TOKENS = 100
FLOPS_PER_TOKEN = 3e9


def one_rank(**changes):
    """What the reporter uses of a Runtime, without a process group."""
    job = SimpleNamespace(started_at=time.time())
    own = {"rank": 0, "world_size": 1, "is_main": True, "precision": "fp32", "scaler": None, "sum": torch.clone}
    return SimpleNamespace(**{"job": job, "backend": CpuBackend(), "device": torch.device("cpu"), **own, **changes})


def make_reporter(folder, *, rt=None, first_step=1, fp8=None, **settings):
    model = SimpleNamespace(flops_per_token=FLOPS_PER_TOKEN, details={"fp8": fp8})
    settings = Settings(**{"steps": 10, **settings})
    return Reporter(rt or one_rank(), settings, folder, model, first_step, (first_step - 1) * TOKENS)


def record(reporter, step, *, loss=None, grad_norm=2.0, checksum=7, waited=0.0, **extra):
    """By default step n has the loss 16 - n."""
    batch = SimpleNamespace(step=step, tokens=TOKENS, checksum=checksum, waited=waited)
    loss = torch.tensor(16.0 - step if loss is None else loss)
    reporter.record(batch, loss=loss, grad_norm=torch.tensor(grad_norm), lr=step / 1000, **extra)


def log_steps(folder, first, last, *, validate_at=(), **settings):
    with make_reporter(folder, first_step=first, **settings) as reporter:
        for step in range(first, last + 1):
            record(reporter, step)
            reporter.log(1.5 if step in validate_at else None)
