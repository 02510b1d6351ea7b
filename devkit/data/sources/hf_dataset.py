"""A Hub dataset, a clone of one, or a save_to_disk folder."""

import hashlib
import itertools
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import HfApi

from devkit.core import durable
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.columns import Document
from devkit.data.formats.conversation import Reading
from devkit.data.formats.files import HEAD, refuse_lfs_pointer
from devkit.data.sources.files import DocumentSource, SourceShard, parse_split, splits_named
from devkit.data.sources.listing import path_of
from devkit.data.sources.locate import Location, is_hub_id
from devkit.data.sources.names import HELD_OUT, split_name
from devkit.data.sources.objects import ObjectPath
from devkit.data.sources.paths import DataPath
from devkit.models.config.hub import cache_folder, is_unreachable

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset, DatasetBuilder

_SHARD_ROWS = 1 << 18
# pandas would read "NA" as missing and "007" as 7.
_CSV_AS_TEXT = {"keep_default_na": False, "converters": dict.fromkeys(range(1000), str)}


def newest_revisions(names: Iterable[str]) -> dict[str, str | None]:
    """The newest commit of each Hub dataset among these names. Without a network, the last that this cache saw."""
    revisions: dict[str, str | None] = {}
    for name in filter(is_hub_id, names):
        seen = cache_folder() / "revisions" / name.replace("/", "--")
        try:
            revisions[name] = HfApi().dataset_info(name, timeout=10).sha
        except Exception:  # Loading the dataset explains it, unless the token cache makes that needless.
            revisions[name] = seen.read_text() if seen.is_file() else None
            say(f"{name}: the Hub did not name its newest commit, so any that is in the token cache is used.")
            continue
        with suppress(OSError):
            seen.parent.mkdir(parents=True, exist_ok=True)
            durable.write_text(seen, revisions[name] or "")
    return revisions


class DatasetSource(DocumentSource):
    """One split of a dataset. With no `split`, that to validate on: held out or the only one, but not `trained`."""

    def __init__(
        self,
        location: Location,
        config: str | None,
        split: str | None,
        column: str | None,
        trained: Collection[str],
        reading: Reading,
        revision: str | None,
    ) -> None:
        self.name, self.location, self.reading = location.name, location, reading
        self.config, self.split, self.column, self.trained = config, split, column, trained
        self._folder = path_of(self.name)
        self._rows, self._read, self._revision = 0, 0, revision
        # Runs that stored no commit of a Hub dataset know it by its name alone.
        stamps = json.dumps([file.stamp() for file in location.files] or "@".join(filter(None, [self.name, revision])))
        self._version = hashlib.sha256(stamps.encode()).hexdigest()

    def identity(self) -> object:
        return [self._version, self.config, self.split, self.column, sorted(self.trained), False, self.reading]

    def shards(self) -> Iterator[SourceShard]:
        return (self._shard(start, start + _SHARD_ROWS) for start in itertools.count(0, _SHARD_ROWS))

    def whole(self) -> SourceShard:
        return self._shard(0, sys.maxsize)

    def _shard(self, start: int, stop: int) -> SourceShard:
        documents = partial(self._documents, start, stop)
        is_unpinned = self.location.kind == "hub" and self._revision is None and start == 0
        former = [self.name, self.config, self.split, self.column] if is_unpinned else None
        return SourceShard(
            self.name, [self.identity(), start, stop], documents, lambda: self._read == self._rows, former
        )

    def share_read(self) -> float:
        return self._read / max(1, self._rows)

    def files(self) -> list[DataPath]:
        """The files that the split is read from, without asking the Hub."""
        return self._of_split(self._files_by_split())

    def files_to_stream(self) -> list[DataPath]:
        by_split = self._files_on_the_hub() if self.location.kind == "hub" else self._files_by_split()
        if self.split and not {*splits_named(self.split)} <= {"all", *by_split}:
            raise self._no_such_split(by_split)
        return self._of_split(by_split)

    def _of_split(self, by_split: dict[str, list[DataPath]]) -> list[DataPath]:
        chosen = splits_named(self.split) if self.split else [self._split_to_validate_on(by_split)]
        return [file for name, files in by_split.items() if name in chosen or "all" in chosen for file in files]

    def _files_by_split(self) -> dict[str, list[DataPath]]:
        if self.location.kind == "repository":
            with self._explained():
                listed = self._builder.config.data_files
            own = {self._place(file, in_full=False): file for file in self.location.files}
            return {
                str(name): [own.get(Path(file)) or DataPath(Path(file)) for file in files]
                for name, files in listed.items()
            }
        found: dict[str, list[DataPath]] = {}
        for file in self.location.files:
            if file.name.endswith(".arrow"):
                is_only_split = file.path.parent == self._folder
                found.setdefault("train" if is_only_split else file.path.parent.name, []).append(file)
        return found

    def _files_on_the_hub(self) -> dict[str, list[DataPath]]:
        with self._explained():
            listed = self._builder.config.data_files or {}
        urls = [url for files in listed.values() for url in files]
        if not urls or not all(url.startswith("hf://") for url in urls):
            raise Refusal(f"The Hub does not list the files of {self.name}. Check the network, or drop --stream.")
        folder = ObjectPath.of(os.path.commonprefix(urls).rpartition("/")[0])  # noqa: RUF071 - of URLs
        objects = {str(each): DataPath(each) for each in folder.objects()}
        return {str(name): [objects[url] for url in files] for name, files in listed.items()}

    def _local(self, in_full: bool) -> str:
        """The dataset as `datasets` takes it. That of a bucket is a copy, whose files are empty unless `in_full`."""
        for file in self.location.files:
            if isinstance(file.path, ObjectPath) and not (copy := self._place(file, in_full)).exists():
                if in_full or file.name == "README.md":
                    file.path.download(copy)
                else:
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.touch()
        return self.name if self.location.kind == "hub" else str(self._place(DataPath(self._folder), in_full))

    def _place(self, file: DataPath, in_full: bool) -> Path:
        if isinstance(file.path, Path):
            return Path(os.path.abspath(file.path))
        copy = cache_folder().resolve() / "buckets" / "fetched" / self._version[:32] / ("data" if in_full else "names")
        return copy.joinpath(*file.path.parts[len(self._folder.parts) :])

    def _documents(self, start: int, stop: int) -> Iterator[Document]:
        from devkit.data.formats import arrow

        self._rows, self._read, before = sum(map(len, self._tables)), start, 0
        for table in self._tables:
            rows = range(max(0, start - before), min(len(table), stop - before))
            before += len(table)
            if rows:
                batches = partial(_batches, table.select(rows), arrow.BATCH_ROWS)
                found = arrow.Table(self.name, table.features.arrow_schema, batches, rows.start)
                for document in arrow.read_table(found, self.column, self.reading):
                    self._read += 1
                    yield document

    @cached_property
    def _builder(self) -> "DatasetBuilder":
        import datasets

        return datasets.load_dataset_builder(self._local(in_full=False), self.config, revision=self._revision)

    @cached_property
    def _tables(self) -> list["Dataset"]:
        splits = self._load()
        if self.split is None:
            return [splits[self._split_to_validate_on(splits)]]
        if self.split == "all" and "all" not in splits:
            return list(splits.values())
        instruction = parse_split(self.split)
        try:
            slices = instruction.to_absolute({name: len(rows) for name, rows in splits.items()})
        except ValueError as error:
            raise self._no_such_split(splits) from error
        return [splits[each.splitname].select(range(each.from_, each.to)) for each in slices if each.to > each.from_]

    def _no_such_split(self, splits: Collection[str]) -> Refusal:
        return Refusal(f"{self.name} has no split {self.split!r}. Give --split one of: {', '.join(splits)}.")

    def _load(self) -> dict[str, "Dataset"]:
        import datasets

        if not sys.stderr.isatty():
            datasets.disable_progress_bars()
        for file in itertools.chain.from_iterable(self._files_by_split().values()):
            if file.path.is_file() and file.size < HEAD:
                refuse_lfs_pointer(str(file), file.path.read_bytes())
        if self._revision:
            self._require_the_revision()
        path = self._local(in_full=True)
        with self._explained():
            if self.location.kind == "saved":
                loaded = datasets.load_from_disk(path)
                return loaded if isinstance(loaded, dict) else {"train": loaded}
            options = _CSV_AS_TEXT if self._builder.name == "csv" else {}
            return datasets.load_dataset(path, self.config, revision=self._revision, **options)

    def _require_the_revision(self) -> None:
        """Refuse another commit. Without the Hub, datasets gives its latest build, whichever it is asked for."""
        with self._explained():
            builder = self._builder
        if builder.name == "cache" and builder.hash != self._revision:
            raise Refusal(
                f"{self.name} is needed at commit {self._revision}, but the Hub does not give it, and the copy here is "
                f"of {builder.hash}. Run the command again with a network."
            )

    def _split_to_validate_on(self, splits: Collection[str]) -> str:
        held_out = [name for kind in HELD_OUT for name in splits if split_name(name) == kind]
        if not held_out and len(splits) > 1:
            raise Refusal(f"{self.name} has no validation split, only {', '.join(splits)}. Use --val-fraction.")
        for name in held_out or splits:
            if name not in self.trained and "all" not in self.trained:
                return name
        raise Refusal(
            f"--val-data {self.name} has no split but those that are trained on ({', '.join(splits)}). Drop "
            "--val-data to hold out the end of the data, or name other data."
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # datasets passes on the errors of every library below it
            raise Refusal(self._explain(error)) from error

    def _explain(self, error: Exception) -> str:
        detail = " ".join(str(error.__cause__ if "generating the dataset" in str(error) else error).split())[:600]
        if "Config name is missing" in detail or detail.startswith("BuilderConfig"):
            return f"{self.name} needs one of its configurations as --data-config. {detail.split('Example of')[0]}"
        if self.location.kind != "hub":
            return f"{self.name} cannot be loaded as a dataset: {detail.rstrip('.')}. Save or download it again."
        if "gated" in detail:
            return f"The dataset {self.name} is gated. Accept its terms on the Hub, then run `hf auth login`."
        if is_unreachable(error):
            return (
                f"{self.name} is not a local path, and the Hub cannot be reached. Check the path, or run "
                "`devkit prepare` with the same flags on a machine that has a network and shares DEVKIT_CACHE."
            )
        return (
            f"{self.name} is not a local path, and cannot be loaded from the Hub: {detail.rstrip('.')}. "
            "Check the name; for a private dataset, run `hf auth login`."
        )


def _batches(table: "Dataset", rows: int, columns: list[str]) -> Iterator["pa.Table"]:
    return table.select_columns(columns).with_format("arrow").iter(rows)
