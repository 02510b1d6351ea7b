"""`devkit compare`: did another vendor, launcher or layout change the training? Or which run of a sweep is best?"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from devkit.config.flags import Parser
from devkit.config.policy import flag_name
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.urls import require_path, shown
from devkit.loop.bucket.fetch import fetched
from devkit.loop.report.metrics import speed_unit
from devkit.tools.comparison import MODEL_CONFIG, Comparison, Recording
from devkit.tools.drawing import draw_curve, new_panels, run_labels, save_figure
from devkit.tools.ranking import find_runs, rank_runs


def _describe_differences(comparison: Comparison) -> Iterator[str]:
    differences = comparison.differences
    yield "What differs:" if differences else "The settings and versions are the same."
    for name, (first, second) in differences.items():
        label = flag_name(name.removeprefix("settings.")) if name.startswith("settings.") else name
        yield f"  {label:<28} {str(first)[:44]} | {str(second)[:44]}"


def _judge(comparison: Comparison) -> Iterator[tuple[bool, str]]:
    same_weights = comparison.same_first_weights()
    yield same_weights, f"Initial weights: {'the same' if same_weights else 'DIFFERENT'}."
    if fields := [name.removeprefix(MODEL_CONFIG) for name in comparison.differences if MODEL_CONFIG in name]:
        yield False, f"Model: DIFFERENT {', '.join(fields)}."
    step, steps = comparison.first_other_batch(), comparison.steps
    is_identified = all("batch_checksum" in run.lines[steps[0]] for run in (comparison.first, comparison.second))
    compared = f"at the {len(steps)} steps that both logged, from {steps[0]} to {steps[-1]}"
    if step is not None:
        yield False, f"Batches: DIFFERENT at step {step}."
    else:
        yield (
            True,
            f"Batches: the same {compared}." if is_identified else "Batches: not compared, for lack of checksums.",
        )
    if changed := [flag_name(name) for name in comparison.changed_settings("optimizer")]:
        yield False, f"Optimizer: DIFFERENT {', '.join(changed)}, whether or not that shows yet."
    if step := comparison.first_other_rate():
        rates = " against ".join(
            f"{run.lines[step].get('lr') or 0:.6g}" for run in (comparison.first, comparison.second)
        )
        yield False, f"Learning rate: DIFFERENT at step {step}: {rates}."
    first_skipped, second_skipped = comparison.skipped_steps()
    if first_skipped != second_skipped:
        yield False, f"Skipped steps: DIFFERENT. A skipped {_some(first_skipped)}, and B {_some(second_skipped)}."
    if not comparison.validates_alike:
        yield True, "Validation: not compared, since its settings or its data differ."
    for run in (comparison.first, comparison.second):
        if run.run["status"] == "failed":
            yield False, f"{shown(run.folder)} FAILED after step {max(run.lines)}."
        elif max(run.lines) > steps[-1]:
            yield True, f"{shown(run.folder)} goes on to step {max(run.lines)}, which cannot be compared."
    if gap := comparison.first_parting():
        values = f"{gap.field} is {gap.first:.6g} against {gap.second:.6g}"
        yield False, f"Numbers: they PART at step {gap.step}: {values}, beyond the tolerance of {gap.tolerance:.1e}."
    else:
        gaps = comparison.gaps()
        loss, norm = (max([0.0, *(gap.size for gap in gaps if gap.field == field)]) for field in ("loss", "grad_norm"))
        largest = f"the largest relative gap is {loss:.1e} in loss and {norm:.1e} in gradient norm"
        yield True, f"Numbers: within {comparison.number_format} rounding; {largest}."


def _some(steps: list[int]) -> str:
    more = f" and {len(steps) - 12} more" if len(steps) > 12 else ""
    return ", ".join(map(str, steps[:12])) + more if steps else "none"


def _places_ranks(name: str) -> bool:
    return name.startswith("layout.") or name in ("backend.name", "settings.micro_batch_size")


def _draw(comparison: Comparison, path: Path) -> None:
    figure, (curves, apart) = new_panels(["loss", "relative difference in loss"])
    runs = (comparison.first, comparison.second)
    for run, label, width in zip(runs, run_labels([run.folder for run in runs]), (2.4, 1.0), strict=True):
        losses = [math.nan if line["loss"] is None else line["loss"] for line in run.lines.values()]
        draw_curve(curves, list(run.lines), losses, label=label, linewidth=width)
    gaps = [gap for gap in comparison.gaps() if gap.field == "loss"]
    draw_curve(apart, comparison.steps, [gap.size for gap in gaps], label="difference", color="C2")
    draw_curve(apart, comparison.steps, [gap.tolerance for gap in gaps], label="tolerance", color="grey", linestyle=":")
    apart.set_yscale("symlog", linthresh=1e-7)
    for panel in (curves, apart):
        panel.legend(frameon=False, fontsize="small")
    save_figure(figure, path)


def main(argv: Sequence[str] | None = None) -> int:
    description = "Of two runs, exit 0 if they trained alike, and 1 if they did not. Rank more, or a folder of runs."
    parser = Parser("devkit compare", description=description)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or a folder of runs")
    parser.add_argument("--by", metavar="METRIC", help="rank by its last value (default: val_loss, or else loss)")
    parser.add_argument("--highest", action="store_true", help="rank the highest value first, as for an accuracy")
    parser.add_argument("--tolerance", type=float, metavar="X", help="relative, for the loss (default: by precision)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw both losses and their difference")
    flags = parser.parse_args(argv)
    require_path(flags.plot)
    if flags.tolerance is not None and not 0 < flags.tolerance < 1:
        raise Refusal(f"--tolerance is {flags.tolerance}. Give a share of the loss between 0 and 1, such as 0.01.")
    runs = [Recording.read(folder) for folder in find_runs([fetched(place) for place in flags.runs])]
    if len(runs) == 1:
        raise Refusal(f"There is only one run in {shown(runs[0].folder)}. Give another to compare it with.")
    if len(runs) > 2 or len(flags.runs) == 1 or flags.by or flags.highest:
        if flags.plot or flags.tolerance:
            raise Refusal("--plot and --tolerance compare two runs, and rank none. `devkit plot` draws a sweep.")
        say("\n".join(rank_runs(runs, flags.by, highest=flags.highest)))
        return 0
    first, second = runs
    comparison = Comparison(first, second, flags.tolerance)
    passed, findings = zip(*_judge(comparison), strict=True)
    if all(passed) and comparison.steps == [1] and max(run.run["settings"]["steps"] for run in (first, second)) > 1:
        raise Refusal(
            f"{first.folder} and {second.folder} have only step 1 in common, which comes before any update. Train "
            "them further, with the same --log-every."
        )
    if flags.plot:
        _draw(comparison, flags.plot)
    speeds = f"{second.speed:,.0f} against {first.speed:,.0f} {speed_unit(list(first.lines.values()))}/s"
    names = f"A is {shown(first.folder)}, and B is {shown(second.folder)}."
    say("\n".join([names, *_describe_differences(comparison), *findings]))
    say(f"Speed: B runs at {second.speed / first.speed:.2f}x of A ({speeds}).")
    if all(passed[:-1]) and not passed[-1] and any(map(_places_ranks, comparison.differences)):
        say("If the model has dropout, turn it off: its masks differ between layouts and backends.")
    say("The runs agree." if all(passed) else "The runs do not agree.")
    return 0 if all(passed) else 1
