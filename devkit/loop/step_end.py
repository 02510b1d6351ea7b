"""What happens between a loop's steps, and after its last. Whatever else is due, the save comes first."""

from collections.abc import Callable
from typing import Any, Self

from devkit.config.options import LoopOptions
from devkit.core.errors import Failure, Refusal
from devkit.core.messages import say
from devkit.launchers.stopping import TIME_LIMIT
from devkit.loop.checkpoint.folder import checkpoint_path
from devkit.loop.checkpoint.state import TrainingState
from devkit.loop.checkpoint.writer import Writer
from devkit.loop.report.metrics import Line
from devkit.loop.report.reporter import Reporter, StepReport
from devkit.loop.run_folder import RunFolder
from devkit.loop.shared_errors import SharedErrors
from devkit.loop.validation import Validation
from devkit.runtime.runtime import Runtime


class StepEnd:
    """The saves, validations, log lines and stops that follow steps. Every rank has one, and makes the same calls."""

    def __init__(
        self,
        rt: Runtime,
        folder: RunFolder,
        options: LoopOptions,
        state: TrainingState,
        reporter: Reporter,
        errors: SharedErrors,
        validation: Validation | None,
        files: dict[str, bytes],
        on_finish: Callable[[], object] | None,
    ) -> None:
        self._reporter = reporter
        self.stop_reason: str | None = None
        self.is_pending = False  # whether a step has been reported, and `end_step` has not run for it
        self._rt, self._folder, self._options, self._errors = rt, folder, options, errors
        self._status, self._stopper = folder.run_status, folder.stopper
        self._validation, self._on_finish = validation, on_finish
        self._writer = Writer(rt, state, folder.path, options.keep or 0, files, self._on_saved)
        self._last_saved = folder.start.step
        self._save_due = self._validation_due = self._is_accumulating = False
        self._held_line: Line | None = None  # on rank 0: a line that waits for its validation

    def __enter__(self) -> Self:
        self._was_unvalidated = self._folder.owes_validation()
        self._reporter.__enter__()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self._writer.salvage(self._rt.job.timeout / 2)
        self._reporter.__exit__(error_type)

    def begin(self, repeat_validation: bool) -> None:
        """Make up for the validation that was due after the checkpoint's step."""
        self._stopper.begin_steps(self._status.step + 1)
        self.stop_reason = self._stopper.inherited_reason()
        if self.stop_reason:
            self._owes_validation = self._was_unvalidated
            return
        line = self._folder.checkpoint.manifest.get("line") if self._folder.checkpoint else None
        if self._was_unvalidated and self._rt.is_main:
            self._held_line = line
        if line is not None and self._validation and self._is_due(self._options.eval_every):
            if self._was_unvalidated or repeat_validation:
                self._validate(self._validation)
            if self.stop_reason == TIME_LIMIT:
                raise Failure(
                    f"The validation after step {self._status.step} does not fit in the time limit, so the run "
                    "cannot get past it. Validate on less (--eval-batches), or allow more time."
                )
        self._write_held_line({})

    def record(self, report: StepReport) -> None:
        self._reporter.record(report)
        self._status.step, self.is_pending = report.step, True

    def end_step(self, is_accumulating: bool) -> None:
        if not self.is_pending:
            return
        self.is_pending, options = False, self._options
        is_last = self._status.step == options.steps
        self._is_accumulating = is_accumulating and not is_last
        self._writer.poll()
        self._validation_due = self._validation is not None and self._is_due(options.eval_every)
        if self._validation_due:
            self._hold_line()
        elif self._is_due(options.log_every) or self._status.step == self._folder.start.first_logged_step:
            self._log()
        # No checkpoint holds gradients, so a save or a stop waits for the update that uses them.
        self._save_due |= self._is_due(options.save_every)
        if self._save_due and not self._is_accumulating:
            self._save()
        if self._validation is not None and self._validation_due:
            self._validate(self._validation)
        if not is_last:
            self.stop_reason = self._stopper.should_stop()
        if self._is_accumulating:
            self.stop_reason = None

    def end(self, inside_step: bool = False) -> None:
        """End the run cleanly: after the last step, on a signal or a time limit, or after a `break`."""
        step = self._status.step
        if inside_step or self._is_accumulating:
            say(f"warning: The loop was left inside step {step + 1}, which cannot be saved.")
        else:
            self._save_if_behind()
        self._log()
        with self._reporter.timed("checkpoints"):
            self._writer.wait()
            self._errors.vote()
            is_complete = step == self._options.steps and not self._validation_due
            if is_complete and self._on_finish:
                with self._rt.suspend_watchdog():
                    self._on_finish()
        self._status.update("finished" if is_complete else "interrupted")
        self._reporter.summarise(self._status.status)
        if not is_complete:
            again = "again" if self._folder.command_repeats else "without --resume"
            say(f"Stopped by {self.stop_reason or 'the recipe'}. Run the same command {again} to continue.")
            self._stopper.requeue()

    def rescue(self) -> str:
        """Save after an error that all ranks share, and return a sentence on what is safe."""
        if not self._is_accumulating:
            self._save_if_behind()
        self._log()
        self._writer.wait()
        if not self._last_saved:
            return "No step had been trained."
        return f"Step {self._last_saved} is saved: repair that, and run the same command again."

    def _is_due(self, every: int) -> bool:
        return self._status.step == self._options.steps or (every > 0 and self._status.step % every == 0)

    def _hold_line(self) -> None:
        if reports := self._reporter.gather():
            with self._errors.held():
                self._held_line = self._reporter.make_line(reports)

    def _write_held_line(self, results: dict[str, float]) -> None:
        line, self._held_line = self._held_line, None
        if line is not None:
            with self._errors.held():
                if taken := sorted(line.keys() & results.keys()):
                    raise Refusal(f"report and validate both give {taken[0]}. Name the second val_{taken[0]}.")
                self._reporter.write(line | results)

    def _log(self) -> None:
        self._hold_line()
        self._write_held_line({})

    def _validate(self, validation: Validation) -> None:
        self._validation_due = True
        with self._reporter.timed("validation"):
            results = validation.run()
        if results is None:
            self.stop_reason = self._stopper.should_stop()
            say(f"The validation after step {self._status.step} is left to the next launch.")
            if self._is_accumulating:
                self._validation_due = False
                self._write_held_line({})
            return
        self._validation_due = False
        self._write_held_line(results)
        self._reporter.check_validation(self._status.step, results)

    def _save_if_behind(self) -> None:
        if self._last_saved != self._status.step:
            if not self._validation_due:
                self._log()
            self._save()

    def _save(self) -> None:
        self._reporter.check()
        own: dict[str, Any] = {"step": self._status.step, "tokens": 0, **self._reporter.counts}
        if self._validation_due:
            own["line"] = self._held_line
        with self._reporter.timed("checkpoints"):
            self._writer.save(own | self._status.record)
        self._last_saved, self._save_due = self._status.step, False

    def _on_saved(self, step: int, seconds: float, stalled: float) -> None:
        self._stopper.record_save(seconds)
        with self._errors.held():
            self._status.update(saved_step=step)
        path = checkpoint_path(self._folder.path, step)
        say(f"Saved {path} in {seconds:.2f} s, for {stalled:.2f} s of which training stalled.")
