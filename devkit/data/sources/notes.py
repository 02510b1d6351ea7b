"""Telling the user which files are not trained on, and which may not be what they seem."""

from collections.abc import Iterable, Sequence

from devkit.core.messages import say
from devkit.data.sources.files import splits_named
from devkit.data.sources.locate import STANDARD_LIBRARY, Location
from devkit.data.sources.names import HELD_OUT, is_about_the_data, is_metadata, kind_of, split_name
from devkit.data.sources.paths import DataPath


def describe(location: Location, names: Sequence[str], split: str) -> None:
    """Says which files of a location are not trained on. `names` are the values of --data."""
    if location.is_dataset:
        return
    name = location.name
    if location.left_out:
        say(f"{name}: left out {count(len(location.left_out), 'file')} without data ({listed(location.left_out)}).")
    if location.outputs:
        say(f"{name}: left out what runs write, in {listed(map(DataPath, location.outputs))}.")
    chosen = location.splits if split == "all" else [split_name(each) for each in splits_named(split)]
    for held_out in HELD_OUT:
        if held_out in location.splits and held_out not in chosen:
            trained = {file for each in chosen for file in location.splits.get(each, ())}
            if files := [file for file in location.splits[held_out] if file not in trained]:
                say(f"{name}: held out by name as {held_out} data: {listed(files)}. --split all trains on every file.")
    given = set(names) if len(names) > 1 else set()
    named = (file for file in location.files if str(file) in given)
    if doubtful := [file for file in named if is_about_the_data(file.name) or is_metadata(file.name)]:
        say(f"warning: {listed(doubtful)} may only describe the data, but is trained on because --data names it.")


def note_mixed_kinds(locations: Sequence[Location], split: str) -> None:
    """Says if data that validates on its own end has files of several kinds."""
    last = locations[-1]
    files = [] if last.is_dataset else [file for each in splits_named(split) for file in last.files_of(each)]
    if len(locations) > 1 or (len({kind_of(str(file)) for file in files}) > 1 and last.name != STANDARD_LIBRARY):
        say(
            f"The data has files of different kinds, and validation takes only its end, from "
            f"{files[-1] if files else last.name}. To validate on each kind, make each a source of --mix."
        )


def listed(files: Iterable[DataPath]) -> str:
    names = [file.name for file in files]
    return ", ".join(names if len(names) <= 8 else [*names[:6], f"and {len(names) - 6:,} more"])


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
