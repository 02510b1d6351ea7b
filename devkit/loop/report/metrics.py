"""metrics.jsonl: one strict JSON object a line, each step at most once, in order."""

import json
import math
import mmap
import statistics
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from devkit.core import durable
from devkit.core.errors import Failure

FILE_NAME = "metrics.jsonl"

Line = dict[str, Any]


def read_metrics(folder: Path | str) -> list[Line]:
    """The lines so far, without any that a crash or a write in progress has cut short. None yet gives []."""
    return list(stream_metrics(folder))


def stream_metrics(folder: Path | str) -> Iterator[Line]:
    """The same lines, one at a time."""
    with suppress(FileNotFoundError, NotADirectoryError), (Path(folder) / FILE_NAME).open("rb") as file:
        yield from filter(None, map(_parse, file))


def line_of_step(folder: Path, step: int) -> Line | None:
    """The line of a recent step. It reads only what follows that."""
    line, _ = _last_line_before(folder, step + 1)
    return line if line and line["step"] == step else None


def series(lines: list[Line], field: str) -> tuple[list[int], list[float]]:
    """The steps at which a field has a number, and those numbers."""
    present = [line for line in lines if isinstance(line.get(field), int | float)]
    return [line["step"] for line in present], [line[field] for line in present]


def speed_unit(lines: list[Line]) -> str:
    """What the run's speed counts: tokens, samples or steps."""
    return next((unit for unit in ("samples", "steps") if lines and f"{unit}_per_s" in lines[-1]), "tokens")


def typical_speed(lines: list[Line]) -> float:
    """The median speed, without the first line, which pays for compiling and warming up."""
    rates = series(lines, f"{speed_unit(lines)}_per_s")[1]
    return statistics.median(rates[1:] or rates)


def _parse(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None


def _encode(line: Line) -> str:
    # JSON has no NaN or infinity.
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in line.items()}
    return json.dumps(finite, allow_nan=False) + "\n"


def _last_line_before(folder: Path, step: int) -> tuple[Line | None, int]:
    """The last whole line of an earlier step, and the offset at which its text ends."""
    path = folder / FILE_NAME
    if path.exists() and (end := path.stat().st_size):
        with path.open("rb") as file, mmap.mmap(file.fileno(), end, access=mmap.ACCESS_READ) as content:
            while end > 0:
                start = content.rfind(b"\n", 0, end) + 1
                if (line := _parse(content[start:end])) and line["step"] < step:
                    return line, end
                end = start - 1
    return None, 0


def rewind_metrics(folder: Path, first_step: int) -> None:
    """Drop the steps that a resumed run is about to repeat. It reads and changes only the file's tail."""
    durable.check_held(folder)
    line, end = _last_line_before(folder, first_step)
    with (folder / FILE_NAME).open("ab") as file:
        file.truncate(end)
        file.write(b"\n" if line else b"")


def append_metrics(folder: Path, line: Line) -> None:
    path = folder / FILE_NAME
    try:
        durable.check_held(path)
        # Closed each time, since a network file system shows other hosts only what was closed.
        with path.open("a", encoding="utf-8") as file:
            file.write(_encode(line))
    except OSError as error:
        raise Failure(f"{path} cannot be written: {error.strerror}. Repair that, and run the command again.") from error
