"""--tracker: copies of metrics.jsonl for other tools. Each holds a step once, however often the run resumes."""

import csv
import json
import math
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from devkit.config.options import LoopOptions
from devkit.core import durable
from devkit.core.errors import Refusal, option
from devkit.core.messages import say
from devkit.loop.report.metrics import Line, stream_metrics

Config = Mapping[str, Any]


class Tracker(Protocol):
    def write(self, line: Line) -> None: ...

    def close(self, failed: bool) -> None: ...


def _numbers(line: Line) -> dict[str, float]:
    return {key: value for key, value in line.items() if isinstance(value, int | float) and math.isfinite(value)}


def _curves(line: Line) -> dict[str, float]:
    return {key: value for key, value in _numbers(line).items() if key not in ("step", "time", "batch_checksum")}


class CsvTracker:
    def __init__(self, folder: Path, config: Config, first_step: int) -> None:
        self._folder, self._path = folder, folder / "metrics.csv"
        self._last_step = 0  # Its line may come again, with its validation.
        self._rebuild()

    def write(self, line: Line) -> None:
        row = _numbers(line)
        if not set(row) <= set(self._columns) or line["step"] <= self._last_step:
            return self._rebuild()  # metrics.jsonl has the line already
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerow(row)
        self._last_step = line["step"]

    def close(self, failed: bool) -> None:
        pass

    def _rebuild(self) -> None:
        self._columns = list({"step": 0} | {key: 0 for line in stream_metrics(self._folder) for key in _numbers(line)})
        with durable.staging(self._path) as staged, staged.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns, lineterminator="\n")
            writer.writeheader()
            for line in stream_metrics(self._folder):
                writer.writerow(_numbers(line))
                self._last_step = line["step"]


class TensorBoardTracker:
    def __init__(self, folder: Path, config: Config, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Written afresh: TensorBoard's purge_step only hides repeated steps, and only from some of its readers.
        events = folder / "tensorboard"
        for old in events.glob("events.out.tfevents.*.devkit"):
            old.unlink()
        self._added: set[tuple[int, str]] = set()  # of the last step, whose line may come again with its validation
        self._writer = SummaryWriter(str(events), filename_suffix=".devkit", max_queue=1000)
        for line in stream_metrics(folder):
            self._add(line)

    def write(self, line: Line) -> None:
        self._add(line)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _add(self, line: Line) -> None:
        curves = {(line["step"], name): value for name, value in _curves(line).items()}
        for (step, name), value in curves.items():
            if (step, name) not in self._added:
                self._writer.add_scalar(name, value, step, walltime=line.get("time"))
        self._added = set(curves)


class WandbTracker:
    """A W&B run. It cannot take a step back, so the folder keeps its id and the last step that was sent."""

    def __init__(self, folder: Path, config: Config, first_step: int) -> None:
        import wandb

        self._path = folder / "wandb.json"
        self._state: dict[str, Any] = {"format": 1, "id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)}
        if first_step > 1 and self._path.exists():
            self._state = json.loads(self._path.read_text())
        self._run = wandb.init(
            id=self._state["id"],
            resume="allow",
            dir=str(folder),
            project=os.environ.get("WANDB_PROJECT", "devkit"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.config.update(dict(config), allow_val_change=True)
        # The server knows best what reached it.
        self._note(self._run.step - 1 if self._run.resumed else self._state.get("step", 0))
        for line in stream_metrics(folder):
            self.write(line)

    def write(self, line: Line) -> None:
        if line["step"] > self._state["step"]:
            self._run.log(_curves(line), step=line["step"], commit=True)
            self._note(line["step"])

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))

    def _note(self, step: int) -> None:
        self._state["step"] = step
        durable.write_text(self._path, json.dumps(self._state))


TRACKERS: dict[str, Callable[[Path, Config, int], Tracker]] = {
    "csv": CsvTracker,
    "tensorboard": TensorBoardTracker,
    "wandb": WandbTracker,
}


def check_installed(settings: LoopOptions) -> None:
    for name in settings.tracker:  # Each is named after the module that it needs.
        if find_spec(name) is None:
            raise Refusal(f"{option('tracker', name)} needs the {name} package. Run `pip install {name}`.")


class Trackers:
    """The run's trackers. One that fails is dropped with a warning, and training goes on."""

    def __init__(self, folder: Path, names: Sequence[str], config: Config, first_step: int) -> None:
        self._open: dict[str, Tracker] = {}
        for name in dict.fromkeys(names):
            with self._guarded(name):
                self._open[name] = TRACKERS[name](folder, config, first_step)

    def write(self, line: Line) -> None:
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                tracker.write(line)

    def close(self, failed: bool) -> None:
        for name in list(self._open):
            with self._guarded(name):
                self._open.pop(name).close(failed)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            say(f"warning: {option('tracker', name)} failed and is now off ({cause}). metrics.jsonl has every line.")
            if tracker := self._open.pop(name, None):
                with suppress(Exception):
                    tracker.close(True)
