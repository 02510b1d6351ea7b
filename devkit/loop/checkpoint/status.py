"""Keeps run.json true while a job runs, and however it ends."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from devkit.core import durable
from devkit.core.errors import Failure
from devkit.launchers.exit_reason import ExitReason
from devkit.loop.checkpoint.folder import RUN_FILE, write_run
from devkit.runtime.runtime import Runtime


class RunStatus:
    """The status and step of a run, on every rank. Until `begin` nothing is written, so a refusal leaves no trace."""

    def __init__(self, rt: Runtime, folder: Path, step: int) -> None:
        self.status = "starting"
        self.step = self.saved_step = step
        self.record: dict[str, Any] = {}
        self._rank, self._folder = rt.rank, folder
        self._lock = threading.Lock()  # An abort comes from another thread.
        rt.job.cpu_collectives.on_abort(self._abort)

    def begin(self, record: dict[str, Any], saved_step: int) -> None:
        self.status, self.record = "running", record
        self.update(saved_step=saved_step)

    def update(self, status: str = "running", saved_step: int | None = None) -> None:
        with self._lock:
            if self.status != "running":
                return
            self.saved_step = self.saved_step if saved_step is None else saved_step
            try:
                if self._rank == 0:
                    self._write(status)
            except OSError as error:
                raise Failure(
                    f"{self._folder / RUN_FILE} could not be written: {durable.explain(error)}. "
                    "No checkpoint was harmed. Make room there, and run the same command again."
                ) from None
            self.status = status

    def end_badly(self, status: str) -> None:
        """Note a failure or an interruption. It never raises: the error that ends the job matters more."""
        with self._lock, suppress(OSError, Failure):
            if self.status == "running":
                self.status = status
                if self._rank <= 1:  # Rank 0 may be the one that died.
                    self._write(status)

    def _abort(self, reason: ExitReason) -> None:
        self.end_badly("interrupted" if reason.status > 128 else "failed")

    def _write(self, status: str) -> None:
        write_run(self._folder, {"status": status, "step": self.step, "saved_step": self.saved_step, **self.record})
