"""`devkit plot`: loss, learning rate and throughput of one run or several."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from devkit.config.flags import Parser
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.urls import is_url, require_path, shown
from devkit.loop.bucket.fetch import fetched
from devkit.loop.report.metrics import FILE_NAME, read_metrics, series, speed_unit
from devkit.tools.drawing import draw_curve, new_panels, run_labels, save_figure


def draw_runs(folders: Sequence[Path]) -> Any:
    runs = [read_metrics(folder) for folder in folders]
    for folder, lines in zip(folders, runs, strict=True):
        if not lines:
            raise Refusal(f"{shown(folder)} has no logged steps in a {FILE_NAME}. Give the --out folder of a run.")
    unit = speed_unit(runs[0])
    titles = {"loss": "loss", "lr": "learning rate", f"{unit}_per_s": f"{unit}/s"}
    figure, panels = new_panels(list(titles.values()))
    for index, (label, lines) in enumerate(zip(run_labels(folders), runs, strict=True)):
        # Runs that agree lie on top of each other, so later ones are thinner.
        style: dict[str, Any] = {
            "color": f"C{index}",
            "linewidth": 1.2 + 0.6 * min(len(runs) - 1 - index, 2),
            "alpha": 0.85,
        }
        for panel, field in zip(panels, titles, strict=True):
            draw_curve(panel, *series(lines, field), label=label, **style)
        dots: dict[str, Any] = {"linestyle": "", "marker": "o", "markeredgecolor": "black", "zorder": 3}
        draw_curve(panels[0], *series(lines, "val_loss"), label=f"{label}, validation", **style, **dots)
    if panels[0].lines:
        panels[0].legend(frameon=False, fontsize="small")
    for panel in panels[1:]:
        panel.set_ylim(0, panel.get_ylim()[1] * 1.05)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("devkit plot", description="Draw the loss, learning rate and throughput of runs, finished or not.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument("--out", type=Path, metavar="FILE", help=".png, .svg or .pdf (default: the first RUN/plot.png)")
    flags = parser.parse_args(argv)
    require_path(flags.out)
    folders = [path.parent if path.name == FILE_NAME else path for path in map(fetched, flags.runs)]
    out = flags.out or (Path() if is_url(shown(folders[0])) else folders[0]) / "plot.png"
    save_figure(draw_runs(folders), out)
    say(f"Wrote {out}")
