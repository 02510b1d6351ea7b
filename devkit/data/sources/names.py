"""What a file's name says: whether it is data at all, and its split."""

import re
from collections.abc import Sequence

from devkit.data.formats.registry import uncompressed
from devkit.data.sources.objects import AnyPath

HELD_OUT = ("validation", "test")  # in the order in which they are chosen to validate on

_ABOUT_THE_DATA = re.compile(
    r"""(readme([._ -].*)?|(un)?licen[cs]e([._-][a-z0-9.]+)?|copying|citation|changelog|contributing|data_?(set_)?card
         |datasheet|(.*[._-])?((sha\d*|md5|check|b2)[_-]?sums?|md5|sha\d+))(\.(txt|text|md|rst))?
       |.*\.(idx|md5|sha\d+|crc|cff)|dataset_infos?\.json|checksums?\.\w+""",
    re.VERBOSE,
)
_METADATA = re.compile(
    r"""(.*\.)?_?(meta|manifest|index|config|stats|statistics|info|state|schema|summary|croissant|datapackage)\.json
       |(.*[._-])?metadata\.\w+|manifest\.\w+|(tokenizer(_config)?|vocab|special_tokens_map|added_tokens)\.json
       |(vocab|merges)\.txt""",
    re.VERBOSE,
)
_SOURCE_CODE = re.compile(
    r""".*\.(py[ix]?|ipynb|[ch](pp|xx|\+\+)?|cc|hh|cuh?|rs|go|java|kts?|scala|swift|mm?|[cm]?jsx?|tsx?|vue|rb|php|pm|lua|r
       |jl|hs|exs?|erl|clj|dart|zig|nim|f90|sql|(ba|z)?sh|ps1|bat|s?css|html?|cmake|proto)""",
    re.VERBOSE,
)
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "heldout", "holdout"], "test"),
}


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__")


def is_source_code(name: str) -> bool:
    """Whether it is a program's file, whose name says what the code does and nothing about the data."""
    return bool(_SOURCE_CODE.fullmatch(name.lower()))


def is_about_the_data(name: str) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(name.lower())) and not is_source_code(name)


def is_metadata(name: str) -> bool:
    """Whether the name is that of metadata, which is the data only if there is no other."""
    return bool(_METADATA.fullmatch(uncompressed(name))) and not is_source_code(name)


def was_misjudged(path: AnyPath) -> bool:
    """Whether release 0.2 may have left this source code out, or held it out, by its name."""
    name = path.name.lower()
    return is_source_code(name) and bool(
        splits_in("/".join(path.parts[-3:])) or _METADATA.fullmatch(name) or _ABOUT_THE_DATA.fullmatch(name)
    )


def is_split(word: str) -> bool:
    return word.lower() in _SPLITS


def split_name(word: str) -> str:
    return _SPLITS.get(word, word)


def splits_in(name: str) -> list[str]:
    return [_SPLITS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in _SPLITS]


def split_of(parts: Sequence[str]) -> str | None:
    """The split that a path is named after. The outermost name counts: train/the-test.txt is for training."""
    for depth, part in enumerate(parts, 1):
        found = splits_in(part)
        if found and (len(set(found)) == 1 or depth == len(parts)):  # A folder train-test-split/ holds both.
            return found[-1]
    return None


def kind_of(name: str) -> str:
    """The name without its numbers and hashes, which is the same for the shards of one collection."""
    return re.sub(r"[0-9a-f]{8,}|\d+", "", uncompressed(name))
