"""A Hub dataset, a local clone of one, or a save_to_disk folder."""

import os
import sys
from collections.abc import Iterator
from typing import Any

from devkit.core.errors import Refusal
from devkit.data.locate import Location, split_name
from devkit.data.sources import Document, Note, Source, parse_split, stamps
from devkit.models.hub import is_unreachable

# pandas would read "NA" as missing and "007" as 7.
_CSV_AS_TEXT = {"keep_default_na": False, "converters": dict.fromkeys(range(1000), str)}


class DatasetSource(Source):
    """`split` None means the split that is held out for validation, or else the only one."""

    def __init__(self, location: Location, config: str | None, split: str | None, column: str | None) -> None:
        self.name, self.location = location.name, location
        self.config, self.split, self.column = config, split, column
        self._rows = self._read = 0

    def identity(self) -> Any:
        # A Hub dataset goes by its name alone, so that a later commit there does not change a run's data.
        return [stamps(self.location.files) or self.name, self.config, self.split, self.column]

    def documents(self, note: Note) -> Iterator[Document]:
        from devkit.data.read_arrow import BATCH_ROWS, text_column, texts

        parts = self._select(self._load())
        self._rows, self._read = sum(map(len, parts)), 0
        for part in parts:
            column = text_column(part.features.arrow_schema, self.column, self.name)
            for text in texts(part.select_columns(column).with_format("arrow").iter(BATCH_ROWS), column, self.name):
                self._read += 1
                yield text

    def share_read(self) -> float:
        return self._read / max(1, self._rows)

    def _load(self) -> dict[str, Any]:
        import datasets

        if not sys.stderr.isatty():
            datasets.disable_progress_bars()
        path = self.name if self.location.kind == "hub" else os.path.abspath(os.path.expanduser(self.name))
        try:
            if self.location.kind == "saved":
                loaded = datasets.load_from_disk(path)
                return loaded if isinstance(loaded, dict) else {"train": loaded}
            is_csv = datasets.load_dataset_builder(path, self.config).name == "csv"
            return datasets.load_dataset(path, self.config, **(_CSV_AS_TEXT if is_csv else {}))
        except Exception as error:  # datasets passes on the errors of every library below it
            raise Refusal(self._explain(error)) from error

    def _select(self, splits: dict[str, Any]) -> list[Any]:
        if self.split is None:
            held_out = [name for kind in ("validation", "test") for name in splits if split_name(name) == kind]
            if not held_out and len(splits) > 1:
                raise Refusal(f"{self.name} has no validation split, only {', '.join(splits)}. Use --val-fraction.")
            return [splits[(held_out or list(splits))[0]]]
        instruction = parse_split(self.split)
        try:
            parts = instruction.to_absolute({name: len(rows) for name, rows in splits.items()})
        except ValueError as error:
            raise Refusal(
                f"{self.name} has no split {self.split!r}. Give --split one of: {', '.join(splits)}."
            ) from error
        return [splits[part.splitname].select(range(part.from_, part.to)) for part in parts if part.to > part.from_]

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
