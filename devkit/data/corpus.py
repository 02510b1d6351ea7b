"""From --data to the rows that are trained and validated on."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.data.cache import Manifest, cached_tokens
from devkit.data.dataset_source import DatasetSource
from devkit.data.locate import Location, locate_all
from devkit.data.rows import Documents, Rows, Windows
from devkit.data.sources import FileSource, Source, files_of
from devkit.data.tokens import TokenFiles, beyond_embedding, open_raw_tokens
from devkit.models.spec import ModelSpec

DEFAULT_VAL_FRACTION = 0.01


@dataclass(frozen=True)
class Corpus:
    train: Rows
    validation: Rows | None
    fingerprint: str  # of the training rows' content, wherever the data lies
    summary: str

    @property
    def details(self) -> dict[str, Any]:
        """What a run stores about its data."""
        return {"fingerprint": self.fingerprint, "summary": self.summary, "rules": 1}


@dataclass(frozen=True)
class _Stream:
    """Tokenised data. It is counted in tokens when packed, and in documents when not."""

    name: str
    tokens: TokenFiles
    digest: str
    length: int
    bounds: np.ndarray | None = None
    documents: int | None = None

    def rows(self, seq_len: int, start: int, stop: int) -> Rows:
        if self.bounds is None:
            return Windows(self.tokens, seq_len, start, stop)
        return Documents(self.tokens, seq_len, self.bounds[start : stop + 1])


def is_tokenised(settings: Settings) -> bool:
    """Whether all the data is raw tokens."""
    data = [settings.data] if settings.val_data is None else [settings.data, settings.val_data]
    return all(each is not None and locate_all(each).kind == "tokens" for each in data)


def load_corpus(
    settings: Settings,
    spec: ModelSpec,
    say: Callable[[str], None],
    check_all: bool = False,
    earlier: Mapping[str, Any] | None = None,
) -> Corpus:
    """Every rank calls this, and one of them tokenises. `check_all` reads even a large .bin to its end."""
    assert settings.seq_len is not None
    location = locate_all(settings.data)
    val_location, val_split = _validation_data(settings, location)
    _check_flags(settings, location)
    if location.note:
        say(f"{location.name}: {location.note}")
    loader = _Loader(settings, spec, say, check_all)
    stream = loader.load(location, settings.split or "train")
    _whole(stream, settings.seq_len)
    validation: Rows | None
    if val_location:
        cut, validation = stream.length, _whole(loader.load(val_location, val_split), settings.seq_len)
    else:
        cut, validation = _hold_out(stream, settings.val_fraction, settings.seq_len, say)
    train = stream.rows(settings.seq_len, 0, cut)
    identity = f"{stream.digest} {len(stream.tokens)} {cut} {settings.packing}"
    return Corpus(train, validation, hashlib.sha256(identity.encode()).hexdigest(), _summary(stream, train, validation))


@dataclass(frozen=True)
class _Loader:
    settings: Settings
    spec: ModelSpec
    say: Callable[[str], None]
    check_all: bool

    def load(self, location: Location, split: str | None) -> _Stream:
        if location.kind == "tokens":
            return self._raw(location, split or "train")
        if location.left_out and split != "validation":
            names = ", ".join(path.name for path in location.left_out[:3]) + (", ..." * (len(location.left_out) > 3))
            self.say(f"{location.name}: left out {_count(len(location.left_out), 'file')} without data ({names}).")
        entry, manifest = cached_tokens(self._source(location, split), self.spec.tokenizer, self.say)
        for note in manifest.notes:
            self.say(note)
        if manifest.skipped:
            self.say(f"{location.name}: skipped {_count(manifest.skipped, 'empty or null document')}.")
        return self._cached(location.name, entry, manifest)

    def _source(self, location: Location, split: str | None) -> Source:
        if location.kind == "files":
            return FileSource(location, split, self.settings.text_column, self.settings.encoding)
        is_main_data = location.name == self.settings.data
        return DatasetSource(
            location, self.settings.data_config if is_main_data else None, split, self.settings.text_column
        )

    def _cached(self, name: str, entry: Path, manifest: Manifest) -> _Stream:
        if manifest.largest_id >= self.spec.vocab_size:
            raise Refusal(beyond_embedding(f"With this tokenizer, {name}", manifest.largest_id, self.spec.vocab_size))
        tokens = TokenFiles([entry / "tokens.bin"], np.dtype(manifest.dtype), self.spec.vocab_size)
        if self.settings.packing:  # the end-of-text token goes between documents, so not after the last
            return _Stream(name, tokens, manifest.digest, len(tokens) - 1, None, manifest.documents)
        if manifest.documents == 1 and len(tokens) - 1 > (self.settings.seq_len or 0):
            raise Refusal(
                f"{name} is one document of {len(tokens) - 1:,} tokens, and --no-packing would keep only the first "
                f"{self.settings.seq_len}. Drop --no-packing, or give a file or a JSON line for each document."
            )
        bounds = np.asarray(np.memmap(entry / "bounds.bin", "<i8", "r"))
        return _Stream(name, tokens, manifest.digest, manifest.documents, bounds, manifest.documents)

    def _raw(self, location: Location, split: str) -> _Stream:
        if not self.settings.packing:
            raise Refusal(f"{location.name} holds raw tokens, which have no documents to pad. Drop --no-packing.")
        if "[" in split:
            raise Refusal(f"--split {split!r} counts documents, which raw tokens do not have. Drop the slice.")
        paths = files_of(location, split)
        tokens, digest = open_raw_tokens(paths, self.settings.token_dtype, self.spec.vocab_size, self.check_all)
        return _Stream(str(paths[0]) if len(paths) == 1 else location.name, tokens, digest, len(tokens))


def _check_flags(settings: Settings, location: Location) -> None:
    if settings.data_config and location.kind not in ("hub", "repository"):
        raise Refusal(f"--data-config is for a Hub dataset or a clone of one, which {location.name} is not. Drop it.")
    try:
        "".encode(settings.encoding or "utf-8")
    except LookupError as error:
        raise Refusal(f"--encoding {settings.encoding} is unknown. Give one such as cp1252 or utf-16-le.") from error


def _validation_data(settings: Settings, location: Location) -> tuple[Location | None, str | None]:
    """--val-data, or else the folder's own validation files unless --val-fraction asks for something else."""
    if settings.val_data is None:
        is_default = settings.val_fraction is None and (settings.split or "train").partition("[")[0] == "train"
        return (location, "validation") if is_default and "validation" in (location.splits or ()) else (None, None)
    if settings.val_fraction:
        raise Refusal("--val-data and --val-fraction both choose the validation data. Drop one of them.")
    other = locate_all(settings.val_data)
    return other, next((name for name in ("validation", "test") if name in (other.splits or ())), None)


def _whole(stream: _Stream, seq_len: int) -> Rows:
    rows = stream.rows(seq_len, 0, stream.length)
    if not len(rows):
        raise Refusal(
            f"{stream.name} has {_count(stream.length, 'token')}, but one window of --seq-len {seq_len} needs "
            f"{seq_len + 1}. Give more data or a shorter --seq-len."
        )
    return rows


def _hold_out(
    stream: _Stream, asked: float | None, seq_len: int, say: Callable[[str], None]
) -> tuple[int, Rows | None]:
    """Where the training data ends, and the validation rows after it."""
    if asked == 0:
        return stream.length, None
    cut = int(stream.length * (1 - (asked or DEFAULT_VAL_FRACTION)))
    train, validation = stream.rows(seq_len, 0, cut), stream.rows(seq_len, cut, stream.length)
    if len(train) and len(validation):
        return cut, validation
    if asked is None:
        say(f"No validation: {DEFAULT_VAL_FRACTION:.0%} of the data is too little. Set --val-fraction or --val-data.")
        return stream.length, None
    unit, needed = ("token", f"{seq_len + 1} for one window") if stream.bounds is None else ("document", "one")
    raise Refusal(
        f"--val-fraction {asked} leaves {_count(cut, unit)} for training and {stream.length - cut:,} for validation, "
        f"but each needs {needed}. Change it (0 turns validation off), or give more data."
    )


def _summary(stream: _Stream, train: Rows, validation: Rows | None) -> str:
    row = "window" if stream.bounds is None else "row"
    documents = f"{_count(stream.documents, 'document')}, " if stream.documents else ""
    tokens = stream.length if stream.bounds is None else len(stream.tokens)
    targets, available = train.coverage()
    padding = 1 - targets / (len(train) * train.seq_len)
    return (
        f"{stream.name}: {documents}{tokens:,} tokens; {_count(len(train), row)} of {train.seq_len} for training and "
        f"{f'{len(validation):,}' if validation else 'none'} for validation; "
        f"{targets * 1000 // available / 10:.1f}% of the training tokens are trained on"
        + ("" if stream.bounds is None else f", and {padding:.1%} of the positions are padding")
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
