"""Which files or splits are trained on and which validate. Nothing is on both sides."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from devkit.config.mix import MixSource
from devkit.config.settings import DataOptions, first_given
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.chat_schemas import KNOWN
from devkit.data.formats.conversation import Reading
from devkit.data.formats.registry import format_of
from devkit.data.sources.files import DocumentSource, FileSource, parse_split, splits_named
from devkit.data.sources.hf_dataset import DatasetSource
from devkit.data.sources.listing import path_of
from devkit.data.sources.locate import Location, joined, locate, locate_all
from devkit.data.sources.names import HELD_OUT, split_name
from devkit.data.sources.notes import describe, listed
from devkit.data.sources.paths import DataPath, real_path


@dataclass(frozen=True)
class Selection:
    """One split of one location."""

    location: Location
    split: str | None  # None for the split of a dataset that is to validate
    column: str | None = None
    config: str | None = None
    trained: tuple[str, ...] = ()  # the splits of that dataset which cannot validate

    def source(self, encoding: str | None, reading: Reading, revision: str | None = None) -> DocumentSource:
        if self.location.is_dataset:
            return self._dataset(reading, revision)
        return FileSource(self.location, self.split or "train", self.column, encoding, reading)

    def files(self) -> list[DataPath]:
        if self.location.is_dataset:
            return self._dataset().files()
        return [file for name in self.splits for file in self.location.files_of(name)]

    @property
    def splits(self) -> list[str]:
        return splits_named(self.split or "train")

    @cached_property
    def dataset(self) -> str | None:
        """Where its dataset is, by whatever path. None for files."""
        return real_path(path_of(self.location.name)) if self.location.is_dataset else None

    def is_same_dataset(self, other: "Selection") -> bool:
        return self.dataset is not None and self.dataset == other.dataset

    @property
    def places(self) -> list[object]:
        """Keys of which two selections share one if they may share data."""
        return [*filter(None, [self.dataset]), *(file.real for file in self.location.files)]

    def _dataset(self, reading: Reading = "text first", revision: str | None = None) -> DatasetSource:
        return DatasetSource(self.location, self.config, self.split, self.column, self.trained, reading, revision)


@dataclass(frozen=True)
class SourceSplits:
    """What one source trains and validates on. With nothing to validate on, the end of the data is held out."""

    train: list[Selection]
    validation: list[Selection]


class _Index:
    """Selections by where their data lies, so that a data mix of many sources is checked in linear time."""

    def __init__(self, selections: Sequence[Selection]) -> None:
        self._by_place: dict[object, list[Selection]] = defaultdict(list)
        for each in selections:
            for place in each.places:
                self._by_place[place].append(each)

    def near(self, selection: Selection) -> list[Selection]:
        """The selections that may share data with this one."""
        found = {id(each): each for place in selection.places for each in self._by_place.get(place, ())}
        return list(found.values())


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
    trained = _Index(everything)
    sources = [replace(splits, validation=_untrained(splits.validation, trained)) for splits in sources]
    common = _untrained(common, trained)
    held_out = _Index([*common, *(each for splits in sources for each in splits.validation)])
    sources = [replace(splits, train=[_without(held_out, each) for each in splits.train]) for splits in sources]
    _refuse_overlaps([each for splits in sources for each in splits.train])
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


def _untrained(validation: Sequence[Selection], train: _Index) -> list[Selection]:
    """The validation data, in which each dataset knows which of its splits are trained on."""

    def trained(held: Selection) -> tuple[str, ...]:
        same = [each for each in train.near(held) if each.is_same_dataset(held) and each.config == held.config]
        return tuple(sorted({split for each in same for split in each.splits}))

    return [replace(each, trained=trained(each)) for each in validation]


def _shared_files(one: Selection, other: Selection) -> list[DataPath]:
    """The files of `one` that `other` reads too."""
    theirs = {file.real for file in other.files()}
    return [file for file in one.files() if file.real in theirs]


def _without(held_out: _Index, train: Selection) -> Selection:
    """The training data without the validation files. Copies of them are found once they are tokens."""
    location = train.location
    others = [
        held for held in held_out.near(train) if not (held.is_same_dataset(train) and held.config == train.config)
    ]
    shared = dict.fromkeys(file for held in others for file in _shared_files(train, held))
    if not shared:
        return train
    if location.is_dataset or all(file in shared for file in train.files()):
        raise Refusal(
            f"{next(iter(shared))} is validation data, and {location.name} has "
            f"{'it among what' if location.is_dataset else 'nothing else that'} it trains on. Drop --val-data to "
            "hold out the end of the data, or name other data."
        )
    say(f"{location.name}: not trained on, because they are validation data: {listed(shared)}.")
    splits = {name: [file for file in files if file not in shared] for name, files in location.splits.items()}
    location = replace(location, files=[file for file in location.files if file not in shared], splits=splits)
    return replace(train, location=location)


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


def _refuse_overlaps(train: Sequence[Selection]) -> None:
    index = _Index(train)
    for one in train:
        for other in index.near(one):
            if shared := _overlap(one, other):
                both = f"{one.location.name} and {other.location.name} both hold {shared}"
                problem = f"--split {one.split!r} reads rows twice" if other is one else both
                raise Refusal(
                    f"{problem}, so what is held out would be trained on. Name sources that do not overlap, and "
                    "give slices in the same unit."
                )


def _overlap(one: Selection, other: Selection) -> str | None:
    """What two sources both read, or what one reads twice."""
    if one is other and len(one.splits) == 1:
        return None
    is_same = one.is_same_dataset(other) and one.config == other.config
    files = [] if is_same else _shared_files(one, other)
    has_columns = all(format_of(file.name) not in (None, "text", "tokens") for file in files)
    if not (is_same or files) or (has_columns and _are_other_columns(one.column, other.column)):
        return None
    if not is_same and [file.real for file in one.location.files] != [file.real for file in other.location.files]:
        return str(files[0])
    # How many rows there are is not known yet, so the slices must be apart for few and for many.
    for rows in {10**9, *map(int, re.findall(r"[1-9]\d*", f"{one.split} {other.split}"))}:
        slices = [
            parse_split(each.split or "train").to_absolute(dict.fromkeys(each.splits, rows)) for each in (one, other)
        ]
        for first, second in itertools.combinations(slices[0], 2) if one is other else itertools.product(*slices):
            names = {split_name(first.splitname), split_name(second.splitname)}
            if "all" in names if len(names) > 1 else max(first.from_, second.from_) < min(first.to, second.to):
                return str(files[0]) if files else f"the split {first.splitname}"
    return None


def _are_other_columns(*columns: str | None) -> bool:
    """Whether two values of --text-column read different cells. Without one, any usual column may be read."""
    names = {column and column.strip().casefold() for column in columns}
    return len(names) > 1 and not (None in names and names & {"text", *KNOWN})
