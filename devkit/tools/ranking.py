"""The runs of a sweep in the order of one metric, beside the settings in which they differ."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from devkit.core.errors import Refusal, did_you_mean
from devkit.core.urls import shown
from devkit.loop.checkpoint.folder import RUN_FILE
from devkit.tools.comparison import Recording, settings_with


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """The paths, with a folder of runs replaced by those runs."""
    found = []
    for path in paths:
        inside = [] if (path / RUN_FILE).exists() else sorted(file.parent for file in path.glob(f"*/{RUN_FILE}"))
        found += inside or [path]
    return found


def rank_runs(runs: Sequence[Recording], metric: str | None, *, highest: bool) -> Iterator[str]:
    """The lines of a table, best first. Runs that measured the metric on other data get a table of their own."""
    names = {name for run in runs for line in run.lines.values() for name in line}
    metric = metric or ("val_loss" if "val_loss" in names else "loss")
    if metric not in names:
        raise Refusal(f"None of these runs has logged {metric}. {did_you_mean(metric, names)}")
    groups = defaultdict(list)
    for run in runs:
        groups[run.validation_identity if "loss" in metric or metric.startswith("val_") else ""].append(run)
    for index, group in enumerate(groups.values()):
        if index:
            yield f"\nThese measured {metric} on other data or tokens, so they are ranked apart:"
        yield from _table(group, metric, highest)


def _table(runs: Sequence[Recording], metric: str, highest: bool) -> Iterator[str]:
    settings = [run.run["settings"] for run in runs]
    unlisted = settings_with("unlisted")
    names = [name for name in dict.fromkeys(name for each in settings for name in each) if name not in unlisted]
    swept = [name for name in names if any(each.get(name) != settings[0].get(name) for each in settings)]
    scored = []
    for run in runs:
        step = max((step for step, line in run.lines.items() if metric in line), default=0)
        value = run.lines[step][metric] if step else None
        score, text = math.inf, "-"
        if isinstance(value, int | float):
            text = f"{value:.6g}"
            if run.run["status"] != "failed":  # A trial that diverged may have looked good before it did.
                score = -value if highest else value
        cells = [text, str(step), run.run["status"], shown(run.folder)]
        scored.append((score, cells + [str(run.run["settings"].get(name, "-"))[:44] for name in swept]))
    rows = [["", metric, "step", "status", "run", *swept]]
    for place, (score, cells) in enumerate(sorted(scored), 1):
        rows.append([str(place) if score < math.inf else "-", *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
