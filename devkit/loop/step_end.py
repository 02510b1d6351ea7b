"""What happens between a loop's steps, and after its last. Whatever else is due, the save comes first."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Self

from devkit.config.options import LoopOptions
from devkit.core import durable
from devkit.core.errors import Failure, Refusal, has_flags, option
from devkit.core.messages import say
from devkit.launchers.stopping import TIME_LIMIT
from devkit.loop.garbage import FullCollections
from devkit.loop.report.metrics import Line
from devkit.loop.report.reporter import Reporter, StepReport
from devkit.loop.requests import Requests
from devkit.loop.run_folder import RunFolder
from devkit.loop.saves import Saves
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
        saves: Saves,
        reporter: Reporter,
        errors: SharedErrors,
        requests: Requests,
        validation: Validation | None,
        on_finish: Callable[[], object] | None,
    ) -> None:
        self.stop_reason: str | None = None
        self.is_between_steps = False  # whether a step has been reported, and nothing of ours is half done
        self._is_pending = False  # whether `end_step` has yet to run for that step
        self._rt, self._folder, self._options, self._errors = rt, folder, options, errors
        self._saves, self._reporter, self._requests = saves, reporter, requests
        self._status, self._stopper = folder.run_status, folder.stopper
        self._validation, self._on_finish = validation, on_finish
        self._last_step = folder.start.last_step(options.steps or 0)
        self._validated_step: int | None = None
        self._stack = ExitStack()
        self._save_due = self._validation_due = self._validation_put_off = False
        self._is_accumulating = self._is_asked_to_stop = False
        # On rank 0: a line that waits for its validation, and the last that was made.
        self._held_line: Line | None = None
        self._last_line: Line | None = None

    def __enter__(self) -> Self:
        self._reporter.__enter__()
        self._garbage = self._stack.enter_context(FullCollections()) if self._rt.world_size > 1 else None
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stack.close()
        if error_type is not None:
            self._saves.salvage(self._rt.job.timeout / 2)
        self._reporter.__exit__(error_type)

    @property
    def is_over(self) -> bool:
        """Whether this launch has no further step to train."""
        return bool(self.stop_reason) or self._status.step >= self._last_step

    def begin(self, may_hold_older_state: bool) -> None:
        """Make up for the validation that was due after the checkpoint's step.

        `may_hold_older_state` repeats it even if it has ended, for a checkpoint that cannot tell what it changed.
        """
        self._stopper.begin_steps(self._status.step + 1)
        line = self._folder.checkpoint.manifest.get("line") if self._folder.checkpoint else None
        if self._folder.owes_validation():
            self._validation_due, self._held_line = self._validation is not None, line if self._rt.is_main else None
        self.stop_reason = self._stopper.inherited_reason()
        if self.stop_reason:
            return
        if line is not None and self._validation and (self._validation_due or may_hold_older_state):
            self._validate(self._validation)
            if self.stop_reason == TIME_LIMIT:
                hint = " (--eval-batches)" if has_flags() else ""
                raise Failure(
                    f"The validation after step {self._status.step} does not fit in the time limit, so the run "
                    f"cannot get past it. Validate on less{hint}, or allow more time."
                )
            self._take_requests()
            self._catch_up()
        self._write_held_line({})

    def record(self, report: StepReport) -> None:
        self._reporter.record(report)
        self._status.step, self._is_pending, self.is_between_steps = report.step, True, True

    def end_step(self, is_accumulating: bool) -> None:
        """Log, save and validate, as far as each is due, once for each step."""
        if not self._is_pending:
            return
        self._is_pending, self.is_between_steps, options = False, False, self._options
        is_last = self._status.step == self._last_step
        self._is_accumulating = is_accumulating and not is_last
        self._saves.poll()
        # No checkpoint holds gradients, so a save or a stop waits for the update that uses them. So does a validation
        # whose step may have to be saved as the best.
        is_wanted = self._validation is not None and (self._is_due(options.eval_every) or self._validation_put_off)
        self._validation_put_off = is_wanted and self._is_accumulating and options.keep_best is not None
        self._validation_due = is_wanted and not self._validation_put_off
        if self._validation_due:
            self._hold_line()
        elif self._is_due(options.log_every) or self._status.step == self._folder.start.first_logged_step:
            self._log()
        self._save_due |= self._is_due(options.save_every)
        if self._save_due and not self._is_accumulating:
            self._save()
        if self._validation is not None and self._validation_due:
            self._validate(self._validation)
        if not is_last:
            self.stop_reason = self._stopper.should_stop()
        if self._is_accumulating:
            self.stop_reason = None
        self.is_between_steps = True

    def end_body(self, is_accumulating: bool) -> None:
        """End the step, if the program has not done so itself, and do what it has asked for."""
        if self._saves.falls_overdue():
            self._requests.own.add("save")
        if self._garbage and self._garbage.is_due():
            self._requests.own.add("collect garbage")
        self._take_requests()
        self.end_step(is_accumulating)
        self.is_between_steps = False
        if self._validated_step == self._status.step:  # `validate` may have asked too.
            self._take_requests()
        self._catch_up()

    def leave(self, is_accumulating: bool) -> None:
        """End the run after a `break` that followed a step's report."""
        self._ask_to_leave()
        self.end_body(is_accumulating)
        self.end()

    def leave_inside_step(self, has_updated: bool, counts: Mapping[str, int]) -> None:
        """End the run after a `break` before a step's report. That step counts if it has updated the weights."""
        self._ask_to_leave()
        finishes = "finish" in self._requests.granted()
        if has_updated and not finishes:
            raise Failure(
                f"The loop was left between the update of step {self._status.step + 1} and its report, where no "
                "checkpoint can be taken. Call report before break."
            )
        if has_updated:
            self._log()
            self._status.step += 1
            self._reporter.count_unreported(counts)
        if finishes and self._status.step:
            self._finish_here()
        self.end()

    def end(self) -> None:
        """End the run cleanly: after the last step, on a signal or a time limit, or after a `break`."""
        self._requests.finish_vote()
        if self._is_accumulating:
            raise Failure(
                f"The loop was stopped with gradients of step {self._status.step} still to be used, and no checkpoint "
                "holds those. Call stop without break: the loop then ends after the next update."
            )
        self._save_if_behind()
        self._log()
        self._reporter.finish_profile()
        with self._reporter.timed("checkpoints"):
            self._saves.close()
            self._errors.vote()
            is_complete = self._status.step == self._last_step and not self._validation_due
            if is_complete and self._on_finish:
                durable.check_held(self._folder.path)
                with self._rt.suspend_watchdog():
                    self._on_finish()
        self._status.update("finished" if is_complete else "interrupted")
        with self._reporter.timed("checkpoints"):
            self._folder.send_files()
        self._reporter.summarise(self._status.status)
        if not is_complete:
            again = "again" if self._folder.command_repeats else f"without {option('resume')}"
            say(f"Stopped by {self.stop_reason or 'the program'}. Run the same command {again} to continue.")
            self._stopper.requeue()

    def rescue(self) -> str:
        """Save after an error that all ranks share, and return a sentence on what is safe."""
        if not self._is_accumulating:
            self._save_if_behind()
        self._log()
        self._saves.wait()
        if not self._saves.step:
            return "No step had been trained."
        return f"Step {self._saves.step} is saved: repair that, and run the same command again."

    def _is_due(self, every: int) -> bool:
        return self._status.step == self._last_step or (every > 0 and self._status.step % every == 0)

    def _ask_to_leave(self) -> None:
        if "stop" not in self._requests.own and not self._is_asked_to_stop:
            self._requests.own.add("finish")

    def _take_requests(self) -> None:
        granted = self._requests.granted()
        self._is_asked_to_stop |= "stop" in granted
        if "finish" in granted:
            self._finish_here()
        if "save" in granted:
            self._saves.note_changes()
            self._save_due = True
        if "collect garbage" in granted and self._garbage:
            self._garbage.collect(self._status.step)

    def _finish_here(self) -> None:
        self._is_accumulating = False
        if self._status.step != self._last_step:
            self._last_step = self._status.step
            self._status.record["finished_early"] = {"step": self._last_step, "of": self._options.steps}
            with self._errors.held():
                self._status.update()

    def _catch_up(self) -> None:
        """Do what has become due since `end_step`: the last validation, a save or a stop."""
        step = self._status.step
        if self._validation and step == self._last_step and step != self._validated_step and not self._validation_due:
            self._validation_due = True
            self._hold_line()
            self._held_line = self._last_line
            self._save()
            self._validate(self._validation)
        if self._is_accumulating:
            return
        if self._saves.is_outdated or (self._save_due and self._saves.step != step):
            self._save()
        self._save_due = False
        if self._is_asked_to_stop:
            self.stop_reason = self.stop_reason or "the program"

    def _hold_line(self) -> None:
        if reports := self._reporter.gather():
            with self._errors.held():
                self._held_line = self._last_line = self._reporter.make_line(reports)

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
        self._validation_due, self._validated_step = False, self._status.step
        with self._reporter.timed("checkpoints"):
            self._saves.note_changes()  # before the line, which tells a later launch that the validation is done
        self._write_held_line(results)
        self._reporter.check_validation(self._status.step, results)
        if self._saves.is_best(results):
            self._save_due = True
            self._saves.is_outdated |= self._folder.is_new_branch and self._status.step == self._folder.start.step

    def _save_if_behind(self) -> None:
        if self._saves.step != self._status.step or self._saves.is_outdated:
            if not self._validation_due:
                self._log()
            self._save()

    def _save(self) -> None:
        self._reporter.check()
        own: dict[str, Any] = {"step": self._status.step, "tokens": 0, **self._reporter.counts}
        if self._validation_due:
            own["line"] = self._held_line
        with self._reporter.timed("checkpoints"):
            self._saves.save(own)
        self._save_due = False
