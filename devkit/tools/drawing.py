"""Curves against the step, for `devkit plot` and `devkit compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from devkit.core.errors import Refusal


def new_panels(titles: Sequence[str]) -> tuple[Any, list[Any]]:
    """A matplotlib figure with one panel for each title, side by side. It needs no display."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise Refusal("Drawing needs the matplotlib package, which is missing. Run `pip install matplotlib`.") from None
    figure = Figure(figsize=(4.2 * len(titles), 3.4), dpi=130, layout="constrained")
    panels = list(figure.subplots(1, len(titles), squeeze=False, sharex=True)[0])
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title, loc="left")
        panel.set_xlabel("step")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def draw_curve(panel: Any, steps: Sequence[int], values: Sequence[float], /, **style: Any) -> None:
    """A line, with its points marked where there are too few for a line to show them."""
    if steps:
        panel.plot(steps, values, **{"linewidth": 1.2, "marker": "." if len(steps) < 20 else None, **style})


def run_labels(folders: Sequence[Path]) -> list[str]:
    """Each run's name, or its path where names repeat."""
    names = [folder.resolve().name for folder in folders]
    labels = names if len(set(names)) == len(names) else [str(folder) for folder in folders]
    # matplotlib reads text between dollar signs as maths, and hides a label that starts with an underscore.
    return [" " * label.startswith("_") + label.replace("$", r"\$") for label in labels]


def save_figure(figure: Any, path: Path) -> None:
    """Write the figure, in the format that the file's suffix names."""
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise Refusal(f"{path} does not name a picture format. End it in .png, .svg or .pdf.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    except OSError as error:
        raise Refusal(f"{path} cannot be written: {error.strerror}. Give another path.") from None
    except RuntimeError as error:  # Some formats need another program, such as LaTeX.
        raise Refusal(f"{path} cannot be drawn: {error}. End it in .png, .svg or .pdf.") from None
