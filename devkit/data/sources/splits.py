"""Which files or splits are trained on and which validate. Nothing is on both sides."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from devkit.config.mix import MixSource
from devkit.config.settings import DataOptions, first_given
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.conversation import Reading
from devkit.data.sources.files import DocumentSource, FileSource, splits_named
from devkit.data.sources.hf_dataset import DatasetSource
from devkit.data.sources.locate import Location, joined, locate, locate_all
from devkit.data.sources.names import HELD_OUT, split_name
from devkit.data.sources.notes import describe, listed
from devkit.data.sources.paths import DataPath


@dataclass(frozen=True)
class Selection:
    """One split of one location."""

    location: Location
    split: str | None  # None for the split of a dataset that is to validate
    column: str | None = None
    config: str | None = None
    trained: tuple[str, ...] = ()  # the splits of that dataset which cannot validate

    def source(self, encoding: str | None, reading: Reading) -> DocumentSource:
        if self.location.is_dataset:
            return self._dataset(reading)
        return FileSource(self.location, self.split or "train", self.column, encoding, reading)

    def files(self) -> list[DataPath]:
        if self.location.is_dataset:
            return self._dataset().files()
        return [file for name in self.splits for file in self.location.files_of(name)]

    @property
    def splits(self) -> list[str]:
        return splits_named(self.split or "train")

    def is_same_dataset(self, other: "Selection") -> bool:
        places = {os.path.realpath(os.path.expanduser(each.location.name)) for each in (self, other)}
        return self.location.is_dataset and other.location.is_dataset and len(places) == 1

    def _dataset(self, reading: Reading = "text first") -> DatasetSource:
        return DatasetSource(self.location, self.config, self.split, self.column, self.trained, reading)


@dataclass(frozen=True)
class SourceSplits:
    """What one source trains and validates on. With nothing to validate on, the end of the data is held out."""

    train: list[Selection]
    validation: list[Selection]


def names_of(value: str | Sequence[str] | None) -> list[str]:
    if value is None:
        return []
    return [value] if isinstance(value, str) else list(value)


def select(options: DataOptions, out: str | None) -> tuple[list[SourceSplits], list[Selection]]:
    """The splits of --data or of each source of --mix, and the --val-data of a data mix as a whole."""
    _check_encoding(options.encoding)
    if options.mix:
        sources = [_of_mix(each, options, out) for each in options.mix]
        everything = [each for splits in sources for each in splits.train]
        common = _validation(names_of(options.val_data), everything, options.text_column, out)
    else:
        if options.val_data and options.val_fraction:
            raise Refusal("--val-data and --val-fraction both choose the validation data. Drop one of them.")
        sources, common = [_splits_of(options, out)], []
        everything = sources[0].train
    _check_config(options, everything)
    sources = [replace(splits, validation=_untrained(splits.validation, everything)) for splits in sources]
    common = _untrained(common, everything)
    held_out = [*common, *(each for splits in sources for each in splits.validation)]
    sources = [replace(splits, train=_without(held_out, splits.train)) for splits in sources]
    _refuse_repeats([each for splits in sources for each in splits.train])
    return sources, common


def validation_part(options: DataOptions, out: str | None) -> list[Selection]:
    """--data, read as --val-data would be: its validation or test split if it has one. --split names another."""
    if options.split or not options.data:
        return select(replace(options, mix=(), val_data=None), out)[0][0].train
    _check_encoding(options.encoding)
    found = _validation(names_of(options.data), [], options.text_column, out)
    found = [replace(each, config=_config_of(each.location, options)) for each in found]
    _check_config(options, found)
    return found


def _check_encoding(name: str | None) -> None:
    try:
        "".encode(name or "utf-8")
    except LookupError as error:
        raise Refusal(f"--encoding {name} is unknown. Give one such as cp1252 or utf-16-le.") from error


def _config_of(location: Location, options: DataOptions) -> str | None:
    return options.data_config if location.kind in ("hub", "repository") else None


def _check_config(options: DataOptions, selections: Sequence[Selection]) -> None:
    if options.data_config and not any(each.config for each in selections):
        name = selections[0].location.name
        raise Refusal(f"--data-config is for a Hub dataset or a clone of one, which {name} is not. Drop it.")


def _of_mix(source: MixSource, options: DataOptions, out: str | None) -> SourceSplits:
    own = {
        name: first_given(getattr(source, name), getattr(options, name))
        for name in ("text_column", "data_config", "split")
    }
    splits = _splits_of(replace(options, mix=(), data=source.source, val_data=source.val_data, **own), out)
    if source.data_config and not splits.train[0].config:
        raise Refusal(f"In --mix, data_config is for a Hub dataset or a clone of one, which {source.source} is not.")
    return splits


def _splits_of(options: DataOptions, out: str | None) -> SourceSplits:
    names, split, column = names_of(options.data), options.split or "train", options.text_column
    locations = [_each_file_once(each) for each in locate_all(names, out)]
    train = [Selection(each, split, column, _config_of(each, options)) for each in locations]
    if options.val_data:
        validation = _validation(names_of(options.val_data), train, column, out)
    elif options.val_fraction is None and "validation" not in map(split_name, splits_named(split)) and split != "all":
        validation = [Selection(each, "validation", column) for each in locations if "validation" in each.splits]
    else:
        validation = []
    if split == "train":  # Of several values, some may be held-out files alone.
        train = [each for each in train if each.location.is_dataset or "train" in each.location.splits] or train
    for location in locations:
        describe(location, names, split)
    return SourceSplits(train, validation)


def _validation(
    names: Sequence[str], train: Sequence[Selection], column: str | None, out: str | None
) -> list[Selection]:
    locations = []
    for location in (locate(name, out) for name in names):
        if not location.is_dataset:
            split = next((name for name in HELD_OUT if name in location.splits), "train")
            if len(location.splits[split]) < len(location.files):
                say(f"--val-data {location.name}: its {split} files validate ({listed(location.splits[split])}).")
            location = replace(location, files=location.splits[split], splits={"train": location.splits[split]})
        locations.append(location)
    found = [Selection(each, None if each.is_dataset else "train", column) for each in joined(locations)]
    # A dataset that is named on both sides means the same configuration.
    return [replace(each, config=next((t.config for t in train if t.is_same_dataset(each)), None)) for each in found]


def _untrained(validation: Sequence[Selection], train: Sequence[Selection]) -> list[Selection]:
    """The validation data, in which each dataset knows which of its splits are trained on."""

    def trained(held: Selection) -> tuple[str, ...]:
        same = [each for each in train if each.is_same_dataset(held) and each.config == held.config]
        return tuple(sorted({split for each in same for split in each.splits}))

    return [replace(each, trained=trained(each)) for each in validation]


def _shared_files(one: Selection, other: Selection) -> list[DataPath]:
    """The files of `one` that `other` reads too. The first test spares most runs the loading of a dataset."""
    if {file.real for file in one.location.files}.isdisjoint(file.real for file in other.location.files):
        return []
    theirs = {file.real for file in other.files()}
    return [file for file in one.files() if file.real in theirs]


def _without(held_out: Sequence[Selection], train: Sequence[Selection]) -> list[Selection]:
    kept = []
    for each in train:
        location = each.location
        others = [held for held in held_out if not (held.is_same_dataset(each) and held.config == each.config)]
        shared = dict.fromkeys(file for held in others for file in _shared_files(each, held))
        if shared and (location.is_dataset or all(file in shared for file in each.files())):
            raise Refusal(
                f"{next(iter(shared))} is validation data, and {location.name} has "
                f"{'it among what' if location.is_dataset else 'nothing else that'} it trains on. Drop --val-data to "
                "hold out the end of the data, or name other data."
            )
        if shared:
            say(f"{location.name}: not trained on, because they are validation data: {listed(shared)}.")
            splits = {name: [file for file in files if file not in shared] for name, files in location.splits.items()}
            location = replace(location, files=[file for file in location.files if file not in shared], splits=splits)
        kept.append(replace(each, location=location))
    return kept


def _each_file_once(location: Location) -> Location:
    """The location without repeats of a file, which would undo holding out the end of the data."""
    if location.is_dataset:
        return location
    first: dict[tuple[str, ...], DataPath] = {}
    for files in (*(location.splits.get(name, ()) for name in HELD_OUT), location.files):
        for file in files:
            first.setdefault(file.real, file)
    if len(first) == len(location.files):
        return location

    def once(files: Sequence[DataPath]) -> list[DataPath]:
        return [file for file in files if first[file.real] is file]

    twice = [file for file in location.files if first[file.real] is not file]
    say(f"{location.name}: read once, though named twice: {listed(twice)}. To weight a source, use --mix.")
    splits = {name: kept for name, files in location.splits.items() if (kept := once(files))}
    return replace(location, files=once(location.files), splits=splits)


def _refuse_repeats(train: Sequence[Selection]) -> None:
    """One source would train on what the other holds out."""
    for index, one in enumerate(train):
        for other in train[:index]:
            if one.column != other.column or ("[" in (one.split or "") and "[" in (other.split or "")):
                continue
            if one.is_same_dataset(other) and one.config == other.config:
                shared = [f"the split {split}" for split in one.splits if split in other.splits]
            else:
                shared = [str(file) for file in _shared_files(one, other)]
            if shared:
                raise Refusal(
                    f"{other.location.name} and {one.location.name} both hold {shared[0]}, so one would train on "
                    "what the other holds out. Name sources that do not overlap."
                )
