"""metrics.jsonl: one strict JSON object a line, each step at most once, in order."""

import json
import math
import statistics
from pathlib import Path
from typing import Any

from devkit.core import durable
from devkit.core.errors import Failure

FILE_NAME = "metrics.jsonl"

Line = dict[str, Any]


def read_metrics(folder: Path | str) -> list[Line]:
    """The lines so far, without any that a crash or a write in progress has cut short. None yet gives []."""
    try:
        content = (Path(folder) / FILE_NAME).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [line for text in content.splitlines() if (line := _parse(text))]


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


def rewind_metrics(folder: Path, first_step: int) -> list[Line]:
    """Drop the steps that a resumed run is about to repeat, and return the lines before them."""
    kept = [line for line in read_metrics(folder) if line["step"] < first_step]
    durable.write_text(folder / FILE_NAME, "".join(map(_encode, kept)))
    return kept


def append_metrics(folder: Path, line: Line) -> None:
    path = folder / FILE_NAME
    try:
        # Closed each time, since a network file system shows other hosts only what was closed.
        with path.open("a", encoding="utf-8") as file:
            file.write(_encode(line))
    except OSError as error:
        raise Failure(f"{path} cannot be written: {error.strerror}. Repair that, and run the command again.") from error
