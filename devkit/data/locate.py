"""What a --data value names: which files, in which order, or which dataset."""

import glob
import os
import re
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal

from devkit.core.errors import Refusal

_FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ".raw"], "text"),
    **dict.fromkeys([".json", ".jsonl", ".jsonlines", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], "arrow"),
    ".zip": "zip",
    ".bin": "tokens",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4)$")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+", re.ASCII)
_SPLIT_WORD = re.compile(r"(?<![A-Za-z])(train|training|val|valid|validation|dev|eval|test)(?![A-Za-z])")
_SPLIT_NAMES = {"training": "train", **dict.fromkeys(["val", "valid", "dev", "eval"], "validation")}


@dataclass(frozen=True)
class Location:
    name: str
    kind: Literal["files", "tokens", "saved", "repository", "hub"]
    files: Sequence[Path] = ()
    splits: dict[str, list[Path]] | None = None  # for a folder whose files are all named after splits
    left_out: Sequence[Path] = ()
    note: str | None = None


def format_of(name: str) -> str | None:
    return _FORMATS.get(PurePath(_COMPRESSED.sub("", name.lower())).suffix)


def is_data_file(path: PurePath) -> bool:
    """Whether a folder or an archive contributes this file."""
    return format_of(path.name) is not None and not _ABOUT_THE_DATA.fullmatch(path.name)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__")


def split_name(word: str) -> str:
    return _SPLIT_NAMES.get(word, word)


def locate(name: str | None) -> Location:
    if name is None:
        modules = Path(sysconfig.get_path("stdlib")).glob("*.py")
        local = ("_sysconfig", "sitecustomize")  # they differ between machines that have the same Python
        return Location(
            "Python's standard library", "files", sorted(m for m in modules if not m.name.startswith(local))
        )
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return _locate_folder(name, path)
    if os.path.isfile(path):
        return _of_files(name, [path])
    if name and os.path.exists(path):
        raise Refusal(f"{name} is a pipe or a device, which cannot be read again at a resume. Save it as a file.")
    if re.search(r"[*?[]", name):
        if matches := sorted(Path(match) for match in glob.glob(str(path), recursive=True) if not os.path.isdir(match)):
            return _of_files(name, matches)
        raise Refusal(f"No file matches {name}. Check the pattern; ** matches folders at any depth.")
    if _HUB_ID.fullmatch(name) and format_of(name) is None and not os.path.isdir(path.parent):
        return Location(name, "hub")
    raise Refusal(f"There is no file or folder {name!r}. Check the path, or name a Hub dataset as OWNER/NAME.")


def locate_all(names: str | Sequence[str] | None) -> Location:
    """Several sources as one, with their files in the order given."""
    if names is None or isinstance(names, str):
        return locate(names)
    files: list[Path] = []
    for location in map(locate, names):
        if location.kind not in ("files", "tokens") or location.splits:
            raise Refusal(f"{location.name} is a dataset with splits, which cannot be joined to other data.")
        files += location.files
    return _of_files(" ".join(names), files)


def _locate_folder(name: str, folder: Path) -> Location:
    found = _walk(folder)
    if (folder / "dataset_dict.json").is_file() or {folder / "state.json", folder / "dataset_info.json"} <= {*found}:
        return Location(name, "saved", [path for path in found if not path.name.startswith("cache-")])
    if _has_dataset_card(folder):
        return Location(name, "repository", found)
    # A nanoGPT folder also holds the text that its tokens were made from.
    files = [
        path for path in found if path.parent == folder and path.suffix.lower() == ".bin" and split_of(folder, path)
    ]
    if not any(path.stem.lower() == "train" for path in files):
        files = [path for path in found if is_data_file(path)]
    if not files:
        extensions = sorted({path.suffix for path in found if format_of(path.name) is None}) or [".py"]
        raise Refusal(
            f"{name} holds no data files ({', '.join(_FORMATS)}). To read other files as text, "
            f"give a pattern such as '{folder / '**' / '*'}{extensions[0]}'."
        )
    kind = _of_files(name, files).kind
    left_out = sorted({*found} - {*files}) if kind == "files" else []
    splits, note = _by_split(folder, files)
    return Location(name, kind, files, splits, left_out, note)


def _of_files(name: str, files: list[Path]) -> Location:
    tokens = [path for path in files if format_of(path.name) == "tokens"]
    if tokens and len(tokens) < len(files):
        raise Refusal(f"{name} mixes raw tokens ({tokens[0].name}) with text. Choose with a pattern, such as '*.bin'.")
    if packed := [path for path in tokens if path.suffix.lower() != ".bin"]:
        raise Refusal(f"{packed[0]} is compressed, but raw tokens are read in place. Decompress it first.")
    return Location(name, "tokens" if tokens else "files", files)


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise Refusal(f"{error.filename} cannot be listed: {error.strerror}. Check its permissions.") from error

    found: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        if {"run.json", "metrics.jsonl"} <= {*names}:  # a run's own folder, as under `--data .`
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        found += (Path(parent, name) for name in names if not is_hidden(name))
    return sorted(found)


def _has_dataset_card(folder: Path) -> bool:
    """Whether README.md declares configurations, as a clone of a Hub dataset does."""
    card = folder / "README.md"
    text = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
    return text.startswith("---") and "\nconfigs:" in text.partition("\n---")[0]


def split_of(folder: Path, path: Path) -> str | None:
    """The split that a file is named after. The outermost name counts: train/the-test.txt is for training."""
    named = (words for part in path.relative_to(folder).parts if (words := _SPLIT_WORD.findall(part.lower())))
    return next((split_name(words[-1]) for words in named), None)


def _by_split(folder: Path, files: list[Path]) -> tuple[dict[str, list[Path]] | None, str | None]:
    """The files of each split, and what the user should know of that."""
    by_name: dict[str | None, list[Path]] = {}
    for path in files:
        by_name.setdefault(split_of(folder, path), []).append(path)
    splits = {name: paths for name, paths in by_name.items() if name}
    if "train" not in splits or len(splits) == 1:
        return (None if None in by_name or "train" not in splits else splits), None
    if None not in by_name:
        return splits, f"its files are named after splits: {', '.join(f'{len(splits[n])} {n}' for n in splits)}."
    held_out = next(paths[0] for name, paths in splits.items() if name != "train")
    return None, (
        f"warning: all its files are trained on, even {held_out.name}, because {by_name[None][0].name} is named "
        "after no split. To hold some out, give --data a pattern and add --val-data."
    )
