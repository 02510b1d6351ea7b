"""What a person sees while training: a bar on a terminal, plain lines anywhere else."""

import os
import sys
import threading
from typing import Any

from tqdm import tqdm

from devkit.core.messages import progress_bars, say
from devkit.loop.report.metrics import Line

_FORMATS = {
    "loss": "loss {:.4f}",
    "val_loss": "val_loss {:.4f}",
    "grad_norm": "grad_norm {:.3g}",
    "lr": "lr {:.2e}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "samples_per_s": "{:,.0f} samples/s",
    "steps_per_s": "{:.3g} steps/s",
    "mfu": "MFU {:.1%}",
    "tflops_per_device": "{:.3g} TFLOP/s",
    "peak_memory_gib": "memory {:.2f} GiB",
    "data_wait_s": "data wait {:.2f} s",
    "loss_scale": "loss_scale {:.0f}",
}
_NOT_ON_THE_BAR = ("val_loss", "grad_norm", "lr", "loss_scale")
_NOT_SHOWN = ("step", "tokens", "samples", "batch_checksum", "time", "skipped_steps", "spikes")


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _open_bar(done: int, steps: int) -> tqdm:
    class Bar(tqdm):
        monitor_interval = 0

    # tqdm's own lock is a named semaphore, which a rank that is killed leaves behind.
    Bar.set_lock(threading.RLock())
    # A terminal that reports no size, as under `srun --pty` or `docker -t`, would get no bar at all.
    sized = os.get_terminal_size(sys.stdout.fileno()).columns > 0
    size: dict[str, Any] = {"dynamic_ncols": True} if sized else {"ncols": 120, "nrows": 24}
    layout = "{percentage:3.0f}%|{bar:10}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
    return Bar(total=steps, initial=done, file=sys.stdout, bar_format=layout, miniters=1, smoothing=0.05, **size)


class Console:
    def __init__(self, done: int, steps: int) -> None:
        self._steps = steps
        self._bar = _open_bar(done, steps) if sys.stdout.isatty() else None
        if self._bar is not None:
            progress_bars.append(self._bar)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def show(self, line: Line) -> None:
        parts = {field: form.format(line[field]) for field, form in _FORMATS.items() if line.get(field) is not None}
        extra = [name for name, value in line.items() if name not in (*_FORMATS, *_NOT_SHOWN) and value is not None]
        if self._bar is not None:
            shown = (text for field, text in parts.items() if field not in _NOT_ON_THE_BAR)
            self._bar.set_postfix_str(", ".join(shown), refresh=False)
        if self._bar is None or any(name.startswith("val_") for name in line) or line["step"] == self._steps:
            step = f"step {line['step']:>{len(str(self._steps))}}/{self._steps}"
            say("  ".join([step, *parts.values(), *(f"{name} {line[name]:.4g}" for name in extra)]))

    def close(self) -> None:
        if self._bar is not None:
            progress_bars.clear()
            self._bar.close()
            self._bar = None
