"""A Reporter in the test's own process, fed with made-up steps."""

import time
from types import SimpleNamespace

import torch

from backends.cpu import CpuBackend
from devkit.config.settings import Settings
from devkit.loop.report.reporter import Reporter, StepReport, Workload

TOKENS = 100
FLOPS_PER_TOKEN = 3e9


def one_rank(started_at=None, **changes):
    """What the reporter uses of a Runtime, without a process group."""
    alone = SimpleNamespace(gather_to_main=lambda value: [value])
    job = SimpleNamespace(started_at=started_at or time.monotonic(), cpu_collectives=alone)
    own = {"rank": 0, "world_size": 1, "is_main": True, "scaler": None, "check_losses": lambda: None}
    return SimpleNamespace(**{"job": job, "backend": CpuBackend(), "device": torch.device("cpu"), **own, **changes})


def make_reporter(folder, *, rt=None, first_step=1, number_format="fp32", **settings):
    workload = Workload(loss_is_share=True, flops_per_token=FLOPS_PER_TOKEN, number_format=number_format)
    settings = Settings(**{"steps": 10, **settings})
    return Reporter(rt or one_rank(), settings, folder, workload, first_step, {"tokens": (first_step - 1) * TOKENS})


def record(reporter, step, *, loss=None, grad_norm=2.0, checksum=7, waited=0.0, **extra):
    """By default step n has the loss 16 - n."""
    loss, grad_norm = torch.tensor(16.0 - step if loss is None else loss), torch.tensor(grad_norm)
    numbers = {"lr": step / 1000, "counts": {"tokens": TOKENS}, "checksum": checksum, "waited": waited}
    reporter.record(StepReport(step=step, loss=loss, grad_norm=grad_norm, extra=extra, **numbers))


def log(reporter, val_loss=None):
    """The calls that a loop makes for a line."""
    results = {} if val_loss is None else {"val_loss": val_loss}
    if reports := reporter.gather():
        reporter.write(reporter.make_line(reports) | results)
    reporter.check_validation(reporter._step, results)


def log_steps(folder, first, last, *, validate_at=(), **settings):
    with make_reporter(folder, first_step=first, **settings) as reporter:
        for step in range(first, last + 1):
            record(reporter, step)
            log(reporter, 1.5 if step in validate_at else None)
