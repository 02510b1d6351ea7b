"""The starting model's score of each answer in a run's preference pairs."""

import hashlib
import json
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from devkit.config.settings import Settings
from devkit.core import durable
from devkit.core.bucket import Bucket, Unreachable
from devkit.core.errors import Failure
from devkit.core.urls import is_url, shown
from devkit.data.corpus import Corpus
from devkit.data.leak_check import sources_of
from devkit.data.sampling.pair_rows import Pairs
from devkit.data.sampling.rows import Rows
from devkit.models.config.spec import ModelSpec
from devkit.runtime.runtime import Runtime

REFERENCE_FILE = "reference.npz"  # in the run's folder. It only saves time: without it the pairs are scored again.


def reference_key(settings: Settings, precision: str, spec: ModelSpec, corpus: Corpus, model: Mapping[str, Any]) -> str:
    """A hash of all that the table depends on, but for rounding. `model` is the starting model's details."""
    rows = [corpus.fingerprint, corpus.validation_fingerprint, settings.seq_len, settings.packing, settings.batch_size]
    weights = [spec.record, spec.config.to_json_string(), settings.seed, settings.quantize, {**model, "speed": None}]
    return hashlib.sha256(json.dumps([rows, weights, precision], sort_keys=True, default=str).encode()).hexdigest()


class Reference:
    """A table with a line for each pair, the same on every rank. A pair that is not scored yet has NaN."""

    def __init__(self, rt: Runtime, sets: Sequence[Rows], folder: Path, key: str) -> None:
        """It starts from the folder's file, if that has the same `reference_key`."""
        self._rt, self._path, self._key = rt, folder / REFERENCE_FILE, key
        # The run's own files travel only once it has begun, and scoring may outlast several machines.
        self._bucket = Bucket(shown(folder)) if rt.is_main and is_url(shown(folder)) else None
        self._firsts: dict[Rows, np.ndarray] = {}  # the line of each row's first pair, and of the end
        lines = 0
        for rows in dict.fromkeys(sets):
            counts = [source.pair_counts for source in sources_of([rows]) if isinstance(source, Pairs)]
            self._firsts[rows] = lines + np.append(0, np.cumsum(np.concatenate(counts)))
            lines = int(self._firsts[rows][-1])
        stored = rt.broadcast(self._stored(lines) if rt.is_main else None)
        self.scores = np.full((lines, 2), np.nan, np.float32) if stored is None else stored

    def counts(self, rows: Rows, indices: np.ndarray) -> np.ndarray:
        """How many pairs each row has. A row that only fills a batch up has none."""
        return np.where(indices < 0, 0, self._firsts[rows][indices + 1] - self._firsts[rows][indices])

    def lines(self, rows: Rows, indices: np.ndarray) -> np.ndarray:
        """The lines of these rows' pairs, in order."""
        counts = self.counts(rows, indices)
        return (self._firsts[rows][indices] - (np.cumsum(counts) - counts)).repeat(counts) + np.arange(counts.sum())

    def unscored(self, rows: Rows, indices: np.ndarray) -> np.ndarray:
        return indices[np.isnan(self.scores[self._firsts[rows][indices], 0])]

    def add(self, lines: np.ndarray, scores: np.ndarray) -> None:
        """Enter every rank's scores. Of ranks that bring the same lines, the last counts."""
        for their_lines, theirs in self._rt.gather((lines, scores)):
            if not np.isfinite(theirs).all():
                raise Failure(
                    "The starting model gives some answers a log-probability that is not finite. Use --precision bf16 "
                    "or fp32, or another --model."
                )
            self.scores[their_lines] = theirs

    def save(self) -> None:
        if self._rt.is_main:
            with suppress(OSError), durable.staging(self._path) as staged, staged.open("wb") as file:
                np.savez(file, key=self._key, scores=self.scores)
        if self._bucket is not None:
            with suppress(OSError, Unreachable):
                self._bucket.upload(self._path, REFERENCE_FILE)

    def _stored(self, lines: int) -> np.ndarray | None:
        if self._bucket is not None:
            with suppress(OSError, Unreachable):
                self._bucket.download(REFERENCE_FILE, self._path)
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(self._path) as stored:
            if stored["key"] == self._key and stored["scores"].shape == (lines, 2):
                return stored["scores"]
        return None
