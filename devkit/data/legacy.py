"""How release 0.1 read data, so that a run which it began goes on with the tokens that it had.

Its choice of files is here. Further down, `legacy` turns off what it did not know: other projects' headers and Git LFS
pointers, checksum lists, records beside a text, rows with another key, and a TSV that can be read in two ways.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from devkit.config.settings import Settings
from devkit.core.errors import Failure
from devkit.data.sources import listing
from devkit.data.sources.locate import Location, as_dataset, locate
from devkit.data.sources.names import HELD_OUT, format_of, split_name, uncompressed
from devkit.data.sources.paths import DataPath
from devkit.data.sources.splits import Selection, Sides, names_of
from devkit.data.store.cache_entry import Entry, read_manifest
from devkit.data.store.stream import Loader, Stream
from devkit.data.tokenize.encode import tokenizer_identity
from devkit.models.config.hub import cache_folder

RULES = 1
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|training|val|valid|validation|dev|eval|test)(?![a-z])")


def applies(settings: Settings, earlier: Mapping[str, Any] | None) -> bool:
    return earlier is not None and earlier["data"].get("rules", RULES) == RULES and not settings.mix


def select(settings: Settings) -> Sides:
    """Of a repeated flag it saw the last. Nothing kept validation data out of the training data."""
    data, val_data = ([None, *names_of(value)][-1] for value in (settings.data, settings.val_data))
    location, split = _locate(data, settings.out), settings.split or "train"
    train = Selection(location, split, settings.text_column, settings.data_config, legacy=True)
    if val_data is not None:
        other = _locate(val_data, settings.out)
        val_split = next((name for name in HELD_OUT if name in other.splits), None)
        config = settings.data_config if val_data == data else None
        return Sides([train], [replace(train, location=other, split=val_split, config=config)])
    if settings.val_fraction is None and split.partition("[")[0] == "train" and "validation" in location.splits:
        return Sides([train], [replace(train, split="validation")])
    return Sides([train], [])


def load(selection: Selection, loader: Loader) -> Stream:
    """From its own cache, if that is still there and sound. It put no BOS before a document."""
    if selection.location.kind != "tokens" and not loader.settings.special_tokens:
        folder = _entry_of(selection, loader)
        with suppress(Failure, OSError):
            if manifest := read_manifest(folder):
                return loader.open_entries(selection.location.name, [Entry(folder, manifest, manifest.source)])
    return replace(loader, adds_start=False).load([selection])


def _entry_of(selection: Selection, loader: Loader) -> Path:
    location = selection.location
    files = location.files if location.is_dataset else dict.fromkeys(DataPath(each.path) for each in selection.files())
    stamps = [file.stamp() for file in files]
    source = [stamps, selection.split or "train", selection.column, loader.settings.encoding]
    if location.is_dataset:
        source = [stamps or location.name, selection.config, selection.split, selection.column]
    key = hashlib.sha256(json.dumps([source, tokenizer_identity(loader.spec.tokenizer)]).encode()).hexdigest()
    return cache_folder() / "tokens-v1" / key[:32]


def _locate(name: str | None, out: str | None) -> Location:
    """Only a folder had splits, and only if all its files were named after one."""
    path = Path(os.path.expanduser(name or ""))
    own = Path(os.path.realpath(os.path.expanduser(out))) if out else None

    def was_there(files: Sequence[Path]) -> list[Path]:  # before the run wrote anything
        if own is None:
            return list(files)
        inside = ((file, file.parent.resolve() / file.name) for file in files)
        return [file for file, real in inside if not listing.is_written_by_a_run(real, own)]

    if name and path.is_dir():
        found = was_there(
            listing.walk(path, lambda folder, names: folder != path and {"run.json", "metrics.jsonl"} <= {*names})
        )
        if dataset := as_dataset(name, path, found):
            return dataset
        files = [
            file for file in found if file.parent == path and file.suffix.lower() == ".bin" and _split_of(path, file)
        ]
        if not any(file.stem.lower() == "train" for file in files):
            files = [file for file in found if _is_data(file.name)]
        splits = [_split_of(path, file) for file in files]
    elif name and (path.is_file() or listing.is_pattern(name)):
        files, splits = [path] if path.is_file() else was_there(listing.matches(path)), []
    else:
        files, splits = [], []
    if name is None or not files:  # the default, a Hub dataset, or a refusal
        return locate(name, out)
    by_split: dict[str, list[DataPath]] = {}
    if "train" not in splits or None in splits:
        splits = ["train"] * len(files)
    for file, split in zip(files, splits, strict=True):
        members = (each for each in DataPath(file).unpacked() if not each.members or _is_data(each.name))
        by_split.setdefault(split or "train", []).extend(members)
    everything = [file for each in by_split.values() for file in each]
    return Location(name, "tokens" if format_of(files[0].name) == "tokens" else "files", everything, by_split)


def _is_data(name: str) -> bool:
    return bool(format_of(name)) and not uncompressed(name).endswith(".npy") and not _ABOUT_THE_DATA.fullmatch(name)


def _split_of(folder: Path, path: Path) -> str | None:
    named = (words for part in path.relative_to(folder).parts if (words := _SPLIT_WORD.findall(part.lower())))
    return next((split_name(words[-1]) for words in named), None)
