"""Times the contenders in turn, each in a fresh process that has the device to itself, until a deadline."""

import gc
import math
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import torch
from race_contenders import CONTENDERS, Entry

from backends.base import Backend

WARM_UP = 3  # steps
_IMPORTS = ["devkit.run.run", "devkit.lm.build.prepare", "transformers.models.llama.modeling_llama"]


@dataclass(frozen=True)
class Lap:
    tokens_per_s: float
    peak_gib: float
    losses: tuple[float, float]  # of the first step and the last
    remark: str = ""  # such as a fast path that failed its check


@dataclass
class Standing:
    laps: list[Lap] = field(default_factory=list)  # one for each round
    problem: str | None = None  # why there are no more
    log: str = ""  # of a failure


def race(entries: list[Entry], backend: Backend, rounds: int, deadline: float, timeout: float) -> dict[Entry, Standing]:
    """Each entry's results. An entry that gives none within `timeout` seconds of its turn has failed.

    Neighbours in `entries` are compared. Every second round runs backwards, so that drift favours nobody.
    """
    standings = {entry: Standing(problem=_obstacle(entry, backend)) for entry in entries}
    starters = [entry for entry in entries if standings[entry].problem is None]
    turns = [entry for number in range(rounds) for entry in (starters[::-1] if number % 2 else starters)]
    with tempfile.TemporaryDirectory(prefix="devkit-race-") as folder:
        following = None
        try:
            for number, entry in enumerate(turns):
                if time.monotonic() >= deadline:
                    break
                runner = following or _Runner(backend, folder)
                # The next process does its imports meanwhile, which leave the device alone.
                following = _Runner(backend, folder) if number + 1 < len(turns) else None
                try:
                    if standings[entry].problem is None:
                        runner.take_turn(entry, standings[entry], deadline, timeout)
                finally:
                    runner.end()
        finally:
            if following:
                following.end()
    for standing in standings.values():
        if not standing.laps and standing.problem is None:
            standing.problem = "out of time"
    return standings


def _obstacle(entry: Entry, backend: Backend) -> str | None:
    contender, fp8 = CONTENDERS[entry.contender], backend.fp8_support()
    if (family := entry.workload.config.model_type) not in contender.families:
        return f"has no {family}"
    for package in (contender.package, "torchao" if entry.fp8 else None):
        if package and not find_spec(package):
            return f"missing: {package} is not installed"
    if contender.needs_gpu and backend.device_type == "cpu":
        return "needs a GPU"
    if entry.fp8 and fp8.level != "native" and backend.device_type != "cpu":
        return f"no FP8: {fp8.reason}"
    return None


def end_tree(pid: int) -> None:
    """A compiler's workers too."""
    with suppress(psutil.Error):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with suppress(psutil.Error):
                process.kill()


class _Runner:
    def __init__(self, backend: Backend, parent: str) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=parent))
        (self._folder / "log").touch()
        context = multiprocessing.get_context("fork" if backend.device_type == "cpu" else backend.start_method)
        multiprocessing.set_forkserver_preload(_IMPORTS)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._folder))
        self._process.start()
        theirs.close()

    def take_turn(self, entry: Entry, standing: Standing, deadline: float, timeout: float) -> None:
        left = deadline - time.monotonic()
        try:
            self._pipe.send(entry)
            if self._pipe.poll(max(min(left, timeout), 0)):
                standing.laps.append(lap := self._pipe.recv())
                if not (math.isfinite(lap.losses[1]) and lap.losses[1] < lap.losses[0]):
                    standing.problem = "failed: its loss did not fall"
            elif left > timeout:
                standing.problem = f"failed: no result within {timeout:g} s"
        except (EOFError, ConnectionError):
            standing.log = (self._folder / "log").read_text(errors="replace")[-3000:].strip()
            standing.problem = f"failed: {(standing.log.splitlines() or ['with no message'])[-1][:160]}"

    def end(self) -> None:
        end_tree(self._process.pid)
        self._process.join(5)


def _serve(pipe: Connection, folder: Path) -> None:
    for stream in (1, 2):
        os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_APPEND), stream)
    for module in _IMPORTS:
        import_module(module)
    gc.freeze()
    entry = pipe.recv()

    def measure(backend: Backend, step: Callable[[], torch.Tensor], remark: str = "") -> None:
        pipe.send(replace(_time_steps(entry, backend, step), remark=remark))
        os._exit(0)  # Leaving a run would save it.

    try:
        CONTENDERS[entry.contender].run(entry, folder, measure)
    except Exception:
        os.write(2, traceback.format_exc().encode())


def _time_steps(entry: Entry, backend: Backend, step: Callable[[], torch.Tensor]) -> Lap:
    work, first_loss = entry.workload, float(step())
    for _ in range(WARM_UP - 1):
        step()
    backend.synchronize()
    start = time.perf_counter()
    for _ in range(work.timed):
        loss = step()
    backend.synchronize()
    rate = work.timed * work.rows * work.seq_len / (time.perf_counter() - start)
    return Lap(rate, backend.peak_memory() / 2**30, (first_loss, float(loss)))


def table(standings: dict[Entry, Standing]) -> Iterator[str]:
    """In Markdown. A ratio is the median over the rounds in which both ran."""
    yield "| Model | Format | Contender | Tokens/s by round | devkit is faster by | Peak GiB | Loss, first to last |"
    yield "|---|---|---|---|---|---|---|"
    ours = {(entry.workload, entry.fp8): each for entry, each in standings.items() if entry.contender == "devkit"}
    for entry, standing in standings.items():
        laps, own = standing.laps, ours[entry.workload, entry.fp8]
        rates = [f"{lap.tokens_per_s:,.0f}" for lap in laps]
        cells = [entry.workload.preset, "FP8" if entry.fp8 else "bf16", entry.contender]
        remarks = dict.fromkeys(filter(None, [*(lap.remark for lap in laps), standing.problem]))
        cells.append("; ".join([*rates, *remarks]).replace("|", "/"))
        ratios = [mine.tokens_per_s / lap.tokens_per_s for mine, lap in zip(own.laps, laps, strict=False)]
        is_compared = ratios and standing is not own and not (standing.problem or own.problem)
        cells.append(f"{statistics.median(ratios):.2f}x" if is_compared else "")
        cells += [f"{laps[0].peak_gib:.1f}", "{:.2f} to {:.2f}".format(*laps[0].losses)] if laps else ["", ""]
        yield f"| {' | '.join(cells)} |"
