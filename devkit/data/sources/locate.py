"""What a --data value names: which files, in which order and in which splits, or which dataset."""

import os
import re
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Literal

from devkit.core.errors import Refusal
from devkit.data.formats.registry import FORMATS, format_of, uncompressed
from devkit.data.sources import listing
from devkit.data.sources.names import (
    is_about_the_data,
    is_metadata,
    is_source_code,
    is_split,
    split_name,
    split_of,
    splits_in,
)
from devkit.data.sources.objects import AnyPath, ObjectPath
from devkit.data.sources.paths import DataPath

STANDARD_LIBRARY = "Python's standard library"
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+", re.ASCII)


@dataclass(frozen=True)
class Location:
    name: str
    kind: Literal["files", "tokens", "saved", "repository", "hub"]
    files: Sequence[DataPath] = ()
    splits: Mapping[str, Sequence[DataPath]] = field(default_factory=dict)  # A dataset knows its own.
    left_out: Sequence[DataPath] = ()
    outputs: Sequence[AnyPath] = ()  # folders inside it that runs write to

    @property
    def is_dataset(self) -> bool:
        return self.kind not in ("files", "tokens")

    def files_of(self, split: str) -> Sequence[DataPath]:
        if split == "all":
            return self.files
        if split_name(split) not in self.splits:
            raise Refusal(f"{self.name} has no split {split!r}. Give --split one of: {', '.join(self.splits)}.")
        return self.splits[split_name(split)]


def locate_all(names: Sequence[str], out: str | None = None) -> list[Location]:
    """The locations of several values, as a shell makes of data/*. There a value's own name can give its split too."""
    if len(names) <= 1:
        return [locate(names[0] if names else None, out)]
    locations = joined([_locate(name, out, _own_label(name)) for name in names])
    if any(each.is_dataset or "train" in each.splits for each in locations):
        return locations
    return [_as_asked_for(each, names) for each in locations]


def locate(name: str | None, out: str | None = None) -> Location:
    """The location that one value names. `out` is the run's own folder, which is never data."""
    if name is None:
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        local = ("_sysconfig", "sitecustomize")  # they differ between machines that have the same Python
        files = [DataPath(module) for module in modules if not module.name.startswith(local)]
        return Location(STANDARD_LIBRARY, "files", files, {"train": files})
    return _as_asked_for(_locate(name, out, ()), [name])


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and format_of(name) is None and not os.path.isdir(os.path.dirname(name))


def joined(locations: Sequence[Location]) -> list[Location]:
    """All files of text as one location, and all files of tokens as another."""
    groups: dict[str, list[Location]] = {}
    for each in locations:
        groups.setdefault(f"dataset {each.name}" if each.is_dataset else each.kind, []).append(each)
    return [group[0] if len(group) == 1 or group[0].is_dataset else _union(group) for group in groups.values()]


def _union(group: Sequence[Location]) -> Location:
    splits: dict[str, list[DataPath]] = {}
    for each in group:
        for split, files in each.splits.items():
            splits.setdefault(split, []).extend(files)
    names = [each.name for each in group]
    name = " + ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1:,} more"
    files = [file for each in group for file in each.files]
    left_out = [file for each in group for file in each.left_out]
    outputs = [folder for each in group for folder in each.outputs]
    return Location(name, group[0].kind, files, splits, left_out, outputs)


def _own_label(name: str) -> tuple[str, ...]:
    """The parts of a value that can name a split. A folder's name must end in it: wiki-val/ does, dev-docs/ not."""
    path = listing.path_of(name)
    if listing.is_pattern(name):
        path = listing.base_of(path)  # type: ignore[type-var]
    if path.is_file():
        if is_source_code(path.name):
            return _split_folders(path, path.parent.parent)
        return (path.parent.name, path.name) if is_split(path.parent.name) else (path.name,)
    last_word = re.split(r"[._ -]", path.name)[-1]
    return (last_word,) if is_split(last_word) else ()


def _as_asked_for(location: Location, names: Sequence[str]) -> Location:
    """Held-out files are the data when they are all there is and were asked for by name, as in 'val-*.jsonl'."""
    parts = [part for name in names for part in (*_own_label(name), PurePath(name).name)]
    asked = {split for part in parts for split in splits_in(part)}
    if location.splits and "train" not in location.splits and location.splits.keys() <= asked:
        return replace(location, splits={**location.splits, "train": location.files})
    return location


def _locate(name: str, out: str | None, label: tuple[str, ...]) -> Location:
    path = listing.path_of(name)
    if isinstance(path, ObjectPath):
        return _in_bucket(name, path, out, label)
    if name and os.path.isdir(path):
        found, outputs = listing.files_in(path, out)
        location = _as_dataset(name, path, found) or _of_files(name, path, found, label, any_format=False)
        return replace(location, outputs=outputs)
    if os.path.isfile(path):
        return _of_file(name, path, label)
    if name and os.path.exists(path):
        raise Refusal(f"{name} is a pipe or a device, which cannot be read again at a resume. Save it as a file.")
    if listing.is_pattern(name):
        base = listing.base_of(path)
        found, outputs = listing.files_in(base, out, path)
        if found:
            return replace(_of_files(name, base, found, label, any_format=True), outputs=outputs)
        raise Refusal(f"No file matches {name}. Check the pattern; ** matches folders at any depth.")
    if is_hub_id(name):
        return Location(name, "hub")
    raise Refusal(f"There is no file or folder {name!r}. Check the path, or name a Hub dataset as OWNER/NAME.")


def _in_bucket(name: str, path: ObjectPath, out: str | None, label: tuple[str, ...]) -> Location:
    if single := path.found():
        return _of_file(name, single, label)
    pattern = path if listing.is_pattern(name) else None
    base = listing.base_of(path) if pattern else path
    found, outputs = listing.objects_in(base, out, pattern)
    if not found:
        raise Refusal(f"There is nothing at {name}. Check the bucket, the name, and that you may list it.")
    dataset = None if pattern else _as_dataset(name, path, found)
    return replace(dataset or _of_files(name, base, found, label, any_format=bool(pattern)), outputs=outputs)


def _of_file(name: str, path: AnyPath, label: tuple[str, ...]) -> Location:
    if format_of(path.name) == "zip":
        return _of_files(name, path, [path], label, any_format=False)
    file = DataPath(path)
    return Location(name, _kind_of(name, [file]), [file], {split_of(label) or "train": [file]})


def _as_dataset(name: str, folder: AnyPath, found: Sequence[AnyPath]) -> Location | None:
    """A folder that save_to_disk wrote, or a clone of a Hub dataset, whose README.md declares its configurations."""
    if folder / "dataset_dict.json" in found or {folder / "state.json", folder / "dataset_info.json"} <= {*found}:
        return Location(name, "saved", [DataPath(path) for path in found if not path.name.startswith("cache-")])
    card = folder / "README.md"
    text = card.read_bytes().decode("utf-8-sig", "replace") if card in found else ""
    if text.startswith("---") and "\nconfigs:" in text.partition("\n---")[0]:
        return Location(name, "repository", [DataPath(path) for path in found])
    return None


def _of_files(name: str, base: AnyPath, paths: Sequence[AnyPath], label: tuple[str, ...], any_format: bool) -> Location:
    """The data files of a folder, a pattern or an archive. Only a pattern takes a file of unknown format, as text."""
    found = [file for path in paths for file in DataPath(path).unpacked()]
    known = [file for file in found if format_of(file.name) or (any_format and not file.members)]
    files = [file for file in known if not is_about_the_data(file.name)]
    files = [file for file in files if not is_metadata(file.name)] or files
    if any_format and not files:  # as in '**/README.md'
        files = known
    if not files:
        extensions = sorted({PurePath(file.name).suffix for file in found if format_of(file.name) is None}) or [".py"]
        pattern = f"{(base if base.is_dir() else Path('FOLDER')) / '**' / '*'}{extensions[0]}"
        raise Refusal(
            f"{name} holds no data files ({', '.join(FORMATS)}), or only files about data, such as a README. To read "
            f"other files as text, give a pattern such as '{pattern}'."
        )
    files = _text_or_tokens(files)
    taken = set(files)
    left_out = [file for file in found if file not in taken]
    return Location(name, _kind_of(name, files), files, _by_split(base, files, label), left_out)


def _text_or_tokens(files: list[DataPath]) -> list[DataPath]:
    """The files of one kind. Tokens often lie beside the text they were made from, and text beside other arrays."""
    text = [file for file in files if format_of(file.name) != "tokens"]
    if len(text) == len(files):
        return files
    arrays = [file for file in files if uncompressed(file.name).endswith(".npy")]
    raw = [file for file in files if uncompressed(file.name).endswith(".bin")]
    if any(file.name.lower() == "train.bin" for file in raw):  # nanoGPT
        return [file for file in raw if splits_in(file.name)]
    if any(split_of([file.name]) == "train" for file in raw):
        return raw
    # OLMo lists the documents of part.npy in part.csv.gz.
    indexes = {file.name.lower().removesuffix(".npy") + ".csv.gz" for file in arrays}
    if all(file.name.lower() in indexes for file in text):
        return raw or arrays
    return text + raw


def _kind_of(name: str, files: Sequence[DataPath]) -> Literal["files", "tokens"]:
    tokens = [file for file in files if format_of(file.name) == "tokens"]
    if tokens and len(tokens) < len(files):
        raise Refusal(f"{name} mixes raw tokens ({tokens[0].name}) with text. Choose with a pattern, such as '*.bin'.")
    for file in tokens:
        if file.members:
            raise Refusal(f"{file} is in an archive, but raw tokens are read in place. Unpack it first.")
        if uncompressed(file.name) != file.name.lower():
            raise Refusal(f"{file} is compressed, but raw tokens are read in place. Decompress it first.")
    return "tokens" if tokens else "files"


def _split_folders(path: AnyPath, base: AnyPath) -> tuple[str, ...]:
    """The folders below `base` that give source code a split: only those beside one that is named train."""
    folders: list[AnyPath] = [*path.parents[: len(path.parts) - len(base.parts) - 1]]
    return tuple(each.name for each in folders[::-1] if is_split(each.name) and each.with_name("train").is_dir())


def _by_split(base: AnyPath, files: Sequence[DataPath], label: tuple[str, ...]) -> dict[str, list[DataPath]]:
    """The files of each split. A file that is named after no split is for training."""
    ways = [
        (*file.path.parts[len(base.parts) :], *(part for member in file.members for part in member.split("/")))
        if not is_source_code(file.name)
        else (*_split_folders(file.path, base), "")
        for file in files
    ]
    # What lies around all the files, such as eval-corpus/, counts only if they do not name their own training split.
    shared = len(os.path.commonprefix([way[:-1] for way in ways]))  # noqa: RUF071 - of tuples of names
    names = [split_of(way[shared:]) for way in ways]
    if "train" not in names:
        names = [split_of((*label, *way)) for way in ways]
    splits: dict[str, list[DataPath]] = {}
    for file, split in zip(files, names, strict=True):
        splits.setdefault(split or "train", []).append(file)
    return splits
