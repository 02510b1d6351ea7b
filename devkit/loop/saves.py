"""What a run has saved, whether that is still its state, and which checkpoint is its best."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypedDict

from devkit.config.options import LoopOptions
from devkit.core import durable
from devkit.core.errors import Refusal, option
from devkit.core.messages import say
from devkit.core.urls import shown
from devkit.loop.checkpoint.folder import OUTDATED, checkpoint_path, prune
from devkit.loop.checkpoint.state import TrainingState
from devkit.loop.checkpoint.writer import Writer
from devkit.loop.report.metrics import line_of_step
from devkit.loop.run_folder import RunFolder
from devkit.loop.shared_errors import SharedErrors
from devkit.runtime.runtime import Runtime

# Words in the name of a metric that rises as a model gets better, and words that turn it round.
_RISING = {"acc", "accuracy", "auc", "bleu", "f1", "match", "precision", "recall", "reward", "rouge"}
_RISING |= {"auroc", "correlation", "dice", "iou", "map", "miou", "mrr", "ndcg", "psnr", "r2", "spearman", "ssim"}
_FALLING = {"err", "error", "loss", "mae", "minus", "mse", "neg", "negative", "rmse"}


class Best(TypedDict):
    metric: str
    step: int
    value: float


class Saves:
    """A run's checkpoints, as the loop sees them. Every rank has one, and makes the same calls."""

    def __init__(
        self,
        rt: Runtime,
        folder: RunFolder,
        options: LoopOptions,
        state: TrainingState,
        errors: SharedErrors,
        files: dict[str, bytes],
    ) -> None:
        words = set(re.split(r"[\W_]", (options.keep_best or "").lower()))
        if words & _RISING and not words & _FALLING:
            raise Refusal(
                f"{option('keep_best', options.keep_best)} would keep the checkpoint with the lowest value, and prune "
                "the best. Name an error rate or a loss, or return the negative as neg_NAME."
            )
        state.require_host_room()
        self.step = folder.start.step  # of the newest checkpoint, which may still be on its way
        self.is_outdated = False  # whether the state has changed since, within the same step
        self._bucket = folder.working_copy
        self._writer = Writer(rt, state, folder.path, options.keep or 0, files, self._on_written, self._bucket)
        if self._bucket:
            self._bucket.uploader.on_sent = self._on_sent
        self._rt, self._folder, self._options, self._errors = rt, folder, options, errors
        self._record = folder.run_status.record
        self._is_own = not folder.is_new_branch  # whether that checkpoint lies in this run's folder
        self._last_time = time.monotonic()
        if best := rt.broadcast(self._earlier_best() if rt.is_main else None):
            self._record["best"] = best

    @property
    def best(self) -> Best | None:
        return self._record.get("best")

    def falls_overdue(self) -> bool:
        """Whether `save_minutes` have passed, by rank 0's clock. It says so once: the save may come a step later."""
        is_due = self._rt.is_main and 0 < 60 * self._options.save_minutes <= time.monotonic() - self._last_time
        if is_due:
            self._last_time = time.monotonic()
        return is_due

    def save(self, own: dict[str, Any]) -> None:
        """Start a save. `own` is what the manifest holds beside the run's record, the step included."""
        self._writer.save(own | self._record, own["step"] == self.step)
        self.step, self.is_outdated, self._is_own, self._last_time = own["step"], False, True, time.monotonic()

    def note_changes(self) -> None:
        """Find out whether the checkpoint of this very step still holds the state. If not, it is marked so."""
        if self.step != self._folder.step or self._writer.is_current():
            return
        self.is_outdated = True
        self._writer.wait()
        if self._rt.is_main and self._is_own and self.step:
            with self._errors.held():  # A job that dies before the next save then runs the validation again.
                durable.write_text(checkpoint_path(self._folder.path, self.step) / OUTDATED, "")

    def is_best(self, results: Mapping[str, float]) -> bool:
        """Whether this step's validation is the best so far. Its checkpoint is then never pruned."""
        if (metric := self._options.keep_best) is None:
            return False
        if metric not in results:
            with self._errors.held():
                raise unknown_metric(metric, list(results))
            self._errors.vote()
        if not (best := _lower(self.best, metric, self._folder.step, results[metric])):
            return False
        self._record["best"] = best
        return True

    def poll(self) -> None:
        """Report a save that has ended, or raise its error. Does not wait."""
        self._writer.poll()
        if self._bucket:
            self._bucket.uploader.poll()

    def wait(self) -> None:
        """Return once every save is in the run's folder or bucket."""
        self._writer.wait()
        if self._bucket:
            self._bucket.uploader.wait()

    def salvage(self, seconds: float) -> None:
        """Give the saves under way time to arrive, after an error that may be this rank's alone."""
        self._writer.salvage(seconds)
        if self._bucket:
            with suppress(Exception):
                self._bucket.uploader.wait(seconds)

    def close(self) -> None:
        """Wait for the last save, and let go of a checkpoint that the last validation has beaten."""
        self.wait()
        if self.best and self._rt.is_main:
            with self._errors.held():
                pruner = self._bucket.prune if self._bucket else partial(prune, self._folder.path)
                pruner(self._options.keep or 0, self.best["step"])
            path = shown(checkpoint_path(self._folder.path, self.best["step"]))
            say(f"The lowest {self.best['metric']}, {self.best['value']:.6g}, is that of {path}.")

    def _earlier_best(self) -> Best | None:
        """The best checkpoint of earlier launches, which stays even if this launch does not ask for one."""
        start = self._folder.start
        if start.checkpoint is None or start.is_new_branch:
            return None
        best = start.checkpoint.manifest.get("best")
        best = best if best and best["step"] in start.saved_steps else None
        metric = self._options.keep_best or start.settings.get("keep_best")
        # The validation of the checkpoint's own step may have come after its manifest.
        value = (line_of_step(self._folder.path, start.step) or {}).get(metric or "")
        return (metric and value is not None and _lower(best, metric, start.step, value)) or best

    def _on_written(self, step: int, seconds: float, stalled: float) -> None:
        if not self._bucket:
            self._note_safe(step, seconds)
        path = checkpoint_path(self._folder.path, step)
        say(f"Saved {path} in {seconds:.2f} s, for {stalled:.2f} s of which training stalled.")

    def _on_sent(self, step: int, seconds: float) -> None:
        self._note_safe(step, seconds)
        say(f"Sent {shown(checkpoint_path(self._folder.path, step))}, {seconds:.2f} s after its save began.")

    def _note_safe(self, step: int, seconds: float) -> None:
        self._folder.stopper.record_save(seconds)
        with self._errors.held():
            self._folder.run_status.update(saved_step=max(step, self._folder.run_status.saved_step))


def unknown_metric(metric: str, names: list[str]) -> Refusal:
    fix = f"Give one of: {', '.join(names)}." if names else "This run has no validation: add one, or drop it."
    return Refusal(f"{option('keep_best', metric)} names no result of a validation. {fix}")


def _lower(best: Best | None, metric: str, step: int, value: float) -> Best | None:
    """A new best, if the value beats the old one."""
    to_beat = best["value"] if best and best["metric"] == metric else math.inf
    return Best(metric=metric, step=step, value=value) if -math.inf < value < to_beat else None
