"""A run's folder, held by this job: its lock, the checkpoint to start from, its status and the signals to stop."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from devkit.config.options import LoopOptions
from devkit.config.values import checked
from devkit.core import durable
from devkit.core.errors import Failure, Refusal, option
from devkit.core.messages import say
from devkit.core.urls import checked_place, is_url, shown
from devkit.launchers.stopping import Stopper
from devkit.loop.bucket.fetch import download_checkpoint
from devkit.loop.bucket.working_copy import WorkingCopy
from devkit.loop.checkpoint.folder import OUTDATED, checkpoint_path
from devkit.loop.checkpoint.lock import FolderLost, claim, require_claim
from devkit.loop.checkpoint.manifest import OWN_KEYS, Checkpoint, Damaged, read_checkpoint
from devkit.loop.checkpoint.status import RunStatus
from devkit.loop.report.metrics import line_of_step, rewind_metrics
from devkit.loop.resume import check_shared, find_start, tidy
from devkit.loop.shared_errors import refusing_together
from devkit.runtime.runtime import Runtime


class RunFolder:
    """A run's locked folder. `Loop` makes one; enter one yourself to read the checkpoint before a slow start-up."""

    def __init__(
        self,
        rt: Runtime,
        path: str | Path,
        *,
        resume: str | Path = "auto",
        time_limit: str | float | None = None,
        requeue: bool = False,
    ) -> None:
        self._rt, place = rt, checked_place(path)
        self._asked = checked(LoopOptions, resume=checked_place(resume), time_limit=time_limit, requeue=requeue)
        self.working_copy = WorkingCopy(rt, place) if is_url(place) else None
        self.path = self.working_copy.path if self.working_copy else Path(place).expanduser()

    def __enter__(self) -> Self:
        rt, resume = self._rt, self._asked.resume
        with ExitStack() as stack:
            self.stopper = stack.enter_context(Stopper(rt.job, self._asked.time_limit, self._asked.requeue))
            stack.enter_context(self.working_copy or self._held_folder())
            self.start = find_start(rt, self.path, resume)
            self.command_repeats = resume == "auto" or self.start.continues_branch(resume)
            if (self._asked.requeue or rt.job.restarts) and not self.command_repeats:
                repeater = option("requeue", True) if self._asked.requeue else option("restarts", rt.job.restarts)
                raise Refusal(
                    f"{repeater} runs this command again, which {option('resume', resume)} would then refuse. "
                    f"Drop {option('resume')}."
                )
            self.run_status = RunStatus(rt, self.path, self.start.step)
            stack.push(self._leave)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint that this job starts from. Its `manifest` holds what run.json said then."""
        return self.start.checkpoint

    @property
    def step(self) -> int:
        """The number of steps that are done."""
        return self.run_status.step

    @property
    def is_new_branch(self) -> bool:
        return self.start.is_new_branch

    @property
    def status(self) -> str:
        """One of starting, running, finished, interrupted and failed."""
        return self.run_status.status

    def say(self, text: str) -> None:
        """Print a line from rank 0."""
        say(text)

    def has_reached(self, steps: int) -> bool:
        """Whether no step is left to train. Refuses a length that the run could never end at."""
        start = self.start
        if start.checkpoint is None or start.step < start.last_step(steps):
            return False
        if start.is_new_branch or start.step not in (start.last_step(steps), start.settings["steps"]):
            raise Refusal(
                f"{shown(start.checkpoint.path)} is already at step {start.step}, so {option('steps', steps)} leaves "
                "nothing to train. Give more steps or epochs, or take its weights with `devkit checkpoint export`."
            )
        return True

    def owes_validation(self) -> bool:
        """Whether a validation was due after the checkpoint's step, and its outcome is not saved. On every rank."""
        held = self.checkpoint.manifest.get("line") if self.checkpoint else None
        if self.checkpoint is None or held is None or self.is_new_branch:
            return False
        if not self._rt.is_main:
            return self._rt.broadcast(False)
        has_results = (line_of_step(self.path, held["step"]) or {}).keys() - held.keys()
        return self._rt.broadcast(not has_results or (self.checkpoint.path / OUTDATED).exists())

    def may_hold_older_state(self, has_other_entries: bool) -> bool:
        """Whether the checkpoint may be from before a validation that changed the state, though none is owed.

        A branch is not owed its trunk's validation, and checkpoints before format 3 were never marked as outdated.
        """
        if self.checkpoint is None:
            return False
        cannot_tell = self.is_new_branch or self.checkpoint.manifest["format_version"] < 3
        return cannot_tell and (has_other_entries or self._rt.broadcast((self.checkpoint.path / OUTDATED).exists()))

    def open(self, record: dict[str, Any]) -> None:
        """Mark the run as running, once nothing can be refused any more."""
        with refusing_together(self._rt):
            moves = tidy(self.path, self.start) if self._rt.is_main else {}
            if self.working_copy:
                self.working_copy.open(moves)
        self.run_status.begin(record, saved_step=0 if self.is_new_branch else self.start.step)
        self.send_files()

    def send_files(self) -> None:
        """Bring a bucket's run.json, metrics and exports up to date. On every rank."""
        if self.working_copy:
            with self._rt.suspend_watchdog():
                self.working_copy.send_files()

    def newest_checkpoint(self) -> Checkpoint:
        """The checkpoint of the present step, with all its files on this rank's disk."""
        path = checkpoint_path(self.path, self.step)
        if self.working_copy and (fault := download_checkpoint(path)):
            raise Damaged(path, fault)
        return read_checkpoint(path)

    def confirm_finished(self, finish: Callable[[], object] | None, is_whole: bool = True) -> None:
        """Complete what a job that was killed after the run's last checkpoint left undone."""
        assert self.checkpoint
        if self._rt.broadcast(is_whole and self.start.status == "finished" and not self.start.damaged):
            self.run_status.status = "finished"
            return
        record = {key: value for key, value in self.checkpoint.manifest.items() if key not in OWN_KEYS}
        record |= {key: self.start.earlier[key] for key in ("best", "finished_early") if key in self.start.earlier}
        settings = record["settings"] | {"steps": record.get("finished_early", {}).get("of", self.start.step)}
        self.open(record | {"settings": settings | ({"out": shown(self.path)} if "out" in settings else {})})
        if self._rt.is_main:
            rewind_metrics(self.path, self.start.step + 1)
        if finish:
            durable.check_held(self.path)
            with self._rt.suspend_watchdog():
                finish()
        self.run_status.update("finished")
        self.send_files()

    @contextmanager
    def _held_folder(self) -> Iterator[None]:
        rt = self._rt
        with ExitStack() as stack:
            with refusing_together(rt):
                own = stack.enter_context(claim(self.path)) if rt.is_main else None
            check_shared(rt, self.path)
            with durable.guarded(self.path, partial(require_claim, self.path, rt.broadcast(own))):
                yield

    def _leave(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self.run_status.end_badly("interrupted" if issubclass(error_type, KeyboardInterrupt) else "failed")
        # The program may have added files since the last step.
        if self.working_copy and self.status != "starting" and error_type is not FolderLost:
            with suppress(*[Failure] if error_type else []), self._rt.job.cpu_collectives.watchdog.suspended():
                self.working_copy.send_files()
