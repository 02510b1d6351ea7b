"""A training run, from its folder and its newest checkpoint to its final model."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Self

import torch

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.data.batches import Batch, Feed
from devkit.data.corpus import is_tokenised, load_corpus
from devkit.data.rows import Rows
from devkit.launchers.stopping import Stopper
from devkit.loop.checkpoint.folder import MODEL, checkpoint_path, run_folder
from devkit.loop.checkpoint.lock import check_shared, claim
from devkit.loop.checkpoint.manifest import read_checkpoint
from devkit.loop.checkpoint.resume import find_start, is_complete, tidy
from devkit.loop.checkpoint.state import TrainingState
from devkit.loop.checkpoint.status import Progress
from devkit.loop.checkpoint.writer import Writer
from devkit.loop.report.metrics import rewind_metrics
from devkit.loop.report.reporter import Reporter
from devkit.models.spec import resolve_model
from devkit.run import record
from devkit.run.choices import choose_shape, describe_choices
from devkit.run.export import export, model_files
from devkit.run.sample import print_sample
from devkit.run.schedule import choose_schedule
from devkit.runtime.runtime import Runtime


class Run:
    """All of a recipe but its loop: data, resuming, logging, validation, saving and stopping. Every rank enters it."""

    def __init__(self, rt: Runtime, settings: Settings) -> None:
        self.folder = run_folder(settings, rt.world_size)
        self.settings = replace(settings, out=str(self.folder))
        self.finished = False  # whether the folder's run was already complete, so that there is nothing to train
        self._rt = rt
        self._batch: Batch | None = None  # handed out, and not yet reported
        self._stop_reason: str | None = None
        self._reporter: Reporter
        self._writer: Writer | None = None

    @property
    def status(self) -> str:
        """starting, running, finished, interrupted or failed"""
        return self._progress.status

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._stopper = stack.enter_context(Stopper(self._rt.job, self.settings.time_limit, self.settings.requeue))
            if self._rt.is_main:
                stack.enter_context(claim(self.folder, self._rt.print))
            check_shared(self.folder, self._rt.job.cpu_collectives, self._rt.is_main)
            self._start = find_start(self._rt, self.folder, self.settings.resume)
            self._repeats = self.settings.resume == "auto" or self._start.continues_branch(self.settings.resume)
            if self.settings.requeue and not self._repeats:
                raise Refusal(
                    f"--requeue runs this command again, which --resume {self.settings.resume} would then refuse. "
                    "Drop --resume."
                )
            self._progress = Progress(self._rt, self.folder, self._start.step)
            stack.push(self._leave)
            self._fill_in_settings()
            if is_complete(self._start, self.settings):
                self._confirm_finished()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def batches(self, model: Any, optimizer: torch.optim.Optimizer) -> Iterator[Batch]:
        """Load the checkpoint, and yield the batches that follow it. Call `report` once for each."""
        if self.finished:
            return
        if self.status != "starting":
            raise RuntimeError("A run has one loop over its batches. To train again, enter another Run.")
        self._begin(model, optimizer)
        with closing(self._feed.training(self._corpus.train, self._start.step + 1)) as batches:
            self._stopper.begin_steps()
            for self._batch in batches:
                yield self._batch
                if self._batch is not None:
                    raise RuntimeError(f"Step {self._batch.step} was not reported. Call run.report after each step.")
                if self._stop_reason:
                    break
        self._end()

    def report(self, *, loss: torch.Tensor, grad_norm: torch.Tensor, lr: float, **extra: Any) -> None:
        """End a step: validate, log and save if they are due. `extra` numbers are logged too."""
        if self._batch is None or self._writer is None:
            raise RuntimeError("Call run.report once for each batch of run.batches.")
        self._reporter.record(self._batch, loss=loss, grad_norm=grad_norm, lr=lr, **extra)
        self._progress.step, self._batch = self._batch.step, None
        self._writer.poll()
        if self._corpus.validation is not None and self._is_due(self.settings.eval_every):
            self._validate(self._corpus.validation)
        elif self._is_due(self.settings.log_every) or self._progress.step == self._start.first_logged_step:
            self._reporter.log()
        if self._is_due(self.settings.save_every):
            self._save(self._writer)
        if self._progress.step != self.settings.steps:
            self._stop_reason = self._stopper.should_stop()

    def _fill_in_settings(self) -> None:
        """The order is that of the cost: what can be refused without the data is refused before it is tokenised."""
        earlier, checkpoint = self._start.settings, self._start.checkpoint
        with self._rt.suspend_watchdog():
            self.spec = resolve_model(self.settings, raw_tokens=is_tokenised(self.settings))
            self._model_files = model_files(self.spec) if self._rt.is_main else {}
        self.settings = choose_shape(self.settings, self.spec, self._rt.world_size, earlier)
        if checkpoint:
            record.require_same_model(checkpoint, self.settings, self.spec)
        with self._rt.suspend_watchdog():
            self._corpus = load_corpus(self.settings, self.spec, self._rt.print)
        if checkpoint:
            record.require_same_data(checkpoint, self.settings, self._corpus)
        self.settings = choose_schedule(self.settings, self.spec, len(self._corpus.train), earlier)

    def _begin(self, model: Any, optimizer: torch.optim.Optimizer) -> None:
        rt, start = self._rt, self._start
        self._model, self._feed = model, Feed(rt, self.settings)
        state = TrainingState(rt, model, optimizer)
        if start.checkpoint:
            with self._rt.suspend_watchdog():
                state.restore(start.checkpoint)
        reporter = Reporter(rt, self.settings, self.folder, model, start.step + 1, start.tokens)
        # Nothing can be refused from here on, so the folder may change.
        rt.print(f"{self.folder}: {self._corpus.summary}\n{describe_choices(self.settings, rt.world_size)}")
        self._open(record.describe_run(rt, self.settings, self.spec, self._corpus, model.details, start))
        for line in record.describe_start(start, self.settings, self._progress.record):
            rt.print(line)
        self._reporter = self._stack.enter_context(reporter)
        self._stack.push(self._leave)  # once more, to run while the reporter is still open
        self._writer = Writer(rt, state, self.folder, self.settings.keep or 0, self._model_files, self._on_saved)

    def _open(self, description: dict[str, Any]) -> None:
        with self._rt.suspend_watchdog():
            if self._rt.is_main:
                tidy(self.folder, self._start, self._rt.print)
        self._progress.begin(description, saved_step=0 if self._start.is_new_branch else self._start.step)
        self._last_saved = self._start.step

    def _is_due(self, every: int) -> bool:
        return self._progress.step == self.settings.steps or (every > 0 and self._progress.step % every == 0)

    def _validate(self, rows: Rows) -> None:
        self._reporter.check()
        with self._reporter.timed("validation"):
            loss = self._model.validation_loss(self._feed.validation(rows))
        self._reporter.log(loss)

    def _save(self, writer: Writer) -> None:
        self._reporter.check()
        with self._reporter.timed("checkpoints"):
            writer.save({"step": self._progress.step, "tokens": self._reporter.tokens, **self._progress.record})
        self._last_saved = self._progress.step

    def _on_saved(self, step: int, seconds: float, stalled: float) -> None:
        self._stopper.record_save(seconds)
        self._progress.update(saved_step=step)
        path = checkpoint_path(self.folder, step)
        self._reporter.say(f"Saved {path} in {seconds:.2f} s, for {stalled:.2f} s of which training stalled.")

    def _end(self) -> None:
        """A clean end: after the last step, on a signal or a time limit, or when the loop was left by `break`."""
        assert self._writer
        if self._batch is not None:
            self._reporter.say(f"warning: The loop was left inside step {self._batch.step}, which cannot be saved.")
        elif self._last_saved != self._progress.step:
            self._reporter.log()
            self._save(self._writer)
        self._reporter.log()
        with self._reporter.timed("checkpoints"):
            self._writer.wait()
            if complete := self._progress.step == self.settings.steps:
                self._export()
        self._progress.update("finished" if complete else "interrupted")
        self._reporter.summarise(self.status)
        if complete:
            self._show_model()
        else:
            again = "again" if self._repeats else "without --resume"
            self._rt.print(f"Stopped by {self._stop_reason or 'the recipe'}. Run the same command {again} to continue.")
            self._stopper.requeue()

    def _export(self) -> None:
        with self._rt.suspend_watchdog():
            if self._rt.is_main:
                checkpoint = read_checkpoint(checkpoint_path(self.folder, self._progress.step))
                export(checkpoint, self.folder / MODEL, self.settings.trust_remote_code)

    def _show_model(self) -> None:
        with self._rt.suspend_watchdog():
            if self._rt.is_main:
                self._rt.print(f"The model is in {self.folder / MODEL}.")
                print_sample(self.folder / MODEL, self.settings)

    def _confirm_finished(self) -> None:
        """Repairs what a job that was killed after its last checkpoint left undone."""
        assert self._start.checkpoint
        self.finished = True
        whole = self._start.status == "finished" and not self._start.damaged and (self.folder / MODEL).is_dir()
        if self._rt.broadcast(whole):
            self._progress.status = "finished"
        else:
            self._open(record.recall_run(self._start.checkpoint, self.settings))
            if self._rt.is_main:
                rewind_metrics(self.folder, self._start.step + 1)
            self._export()
            self._progress.update("finished")
        self._rt.print(record.describe_finished(self._start.checkpoint, self.settings, self.folder))

    def _leave(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self.status != "running":
            return
        if error_type is None:
            return self._end()
        if self._writer:
            self._writer.salvage(self.settings.timeout / 2)
        self._progress.end_badly("interrupted" if issubclass(error_type, KeyboardInterrupt) else "failed")
