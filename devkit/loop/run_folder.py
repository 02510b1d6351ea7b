"""A run's folder, held by this job: its lock, the checkpoint to start from, its status and the signals to stop."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from devkit.config.options import LoopOptions
from devkit.config.values import checked
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.launchers.stopping import Stopper
from devkit.loop.checkpoint.lock import check_shared, claim
from devkit.loop.checkpoint.manifest import OWN_KEYS, Checkpoint
from devkit.loop.checkpoint.resume import find_start, is_complete, tidy
from devkit.loop.checkpoint.status import Progress
from devkit.loop.report.metrics import read_metrics, rewind_metrics
from devkit.runtime.runtime import Runtime


class RunFolder:
    """`Loop` makes one from a path. Enter one yourself to read the checkpoint's record before a slow start-up."""

    def __init__(
        self,
        rt: Runtime,
        path: str | Path,
        *,
        resume: str | Path = "auto",
        time_limit: str | float | None = None,
        requeue: bool = False,
    ) -> None:
        self.path = Path(path).expanduser()
        self._rt, self._asked = rt, checked(LoopOptions, resume=resume, time_limit=time_limit, requeue=requeue)

    def __enter__(self) -> Self:
        rt, resume = self._rt, self._asked.resume
        with ExitStack() as stack:
            self.stopper = stack.enter_context(Stopper(rt.job, self._asked.time_limit, self._asked.requeue))
            if rt.is_main:
                stack.enter_context(claim(self.path))
            check_shared(self.path, rt.job.cpu_collectives, rt.is_main)
            self.start = find_start(rt, self.path, resume)
            self.command_repeats = resume == "auto" or self.start.continues_branch(resume)
            if self._asked.requeue and not self.command_repeats:
                raise Refusal(
                    f"--requeue runs this command again, which --resume {resume} would then refuse. Drop --resume."
                )
            self.progress = Progress(rt, self.path, self.start.step)
            stack.push(self._leave)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The one that this job starts from. Its `manifest` holds what run.json said then."""
        return self.start.checkpoint

    @property
    def step(self) -> int:
        """The number of steps that are done."""
        return self.progress.step

    @property
    def is_new_branch(self) -> bool:
        return self.start.is_new_branch

    @property
    def status(self) -> str:
        """starting, running, finished, interrupted or failed"""
        return self.progress.status

    def say(self, text: str) -> None:
        """Print a line from rank 0."""
        say(text)

    def has_reached(self, steps: int) -> bool:
        """Whether no step is left to train. Refuses a length that the run could never end at."""
        return is_complete(self.start, steps)

    def owes_validation(self) -> bool:
        """Whether a validation was due after the checkpoint's step, and never ended. All ranks call it together."""
        held = self.checkpoint.manifest.get("line") if self.checkpoint else None
        if held is None or self.is_new_branch:
            return False
        lines = read_metrics(self.path) if self._rt.is_main else []
        return not self._rt.broadcast(any(line["step"] == held["step"] and line.keys() - held.keys() for line in lines))

    def open(self, record: dict[str, Any]) -> None:
        """Nothing can be refused any more, so the folder may change."""
        with self._rt.suspend_watchdog():
            if self._rt.is_main:
                tidy(self.path, self.start)
        self.progress.begin(record, saved_step=0 if self.is_new_branch else self.start.step)

    def confirm_finished(self, finish: Callable[[], object] | None, is_whole: bool = True) -> None:
        """For a run at its end: repair what a job that was killed after its last checkpoint left undone."""
        assert self.checkpoint
        if self._rt.broadcast(is_whole and self.start.status == "finished" and not self.start.damaged):
            self.progress.status = "finished"
            return
        record = {key: value for key, value in self.checkpoint.manifest.items() if key not in OWN_KEYS}
        settings = record["settings"] | {"steps": self.start.step}
        self.open(record | {"settings": settings | ({"out": str(self.path)} if "out" in settings else {})})
        if self._rt.is_main:
            rewind_metrics(self.path, self.start.step + 1)
        if finish:
            with self._rt.suspend_watchdog():
                finish()
        self.progress.update("finished")

    def _leave(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self.progress.end_badly("interrupted" if issubclass(error_type, KeyboardInterrupt) else "failed")
