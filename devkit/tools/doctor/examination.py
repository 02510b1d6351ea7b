"""Runs the survey and the checks in a child process, and watches it.

A broken driver or collective can hang where no Python thread runs, or crash. The watcher touches neither, so it can
always end the child, and say how far it came.
"""

import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from backends.base import Placement
from devkit.config.options import LaunchOptions
from devkit.launchers.exit_reason import kill_child
from devkit.launchers.signals import listening
from devkit.runtime.launch import launch
from devkit.runtime.runtime import Runtime
from devkit.tools.doctor.check import Check
from devkit.tools.doctor.conformance import check_conformance
from devkit.tools.doctor.first_import import START_SECONDS, describe_status
from devkit.tools.doctor.survey import survey

_SLOW_STARTS = ("the survey", "starting the ranks", "loading the")
_COMPILING, _COMPILE_SECONDS = ("compile", "graphs", "fp8"), 600.0
_LAST_STAGE = "ending the job"
_GRACE_SECONDS = 2.0  # for the ranks' own timeout, which can name the rank at fault

Event = tuple[str, Any]


def examine(options: LaunchOptions, placement: Placement, groups: tuple[str, ...]) -> Iterator[Event]:
    """Yields events as they come: ("survey", a dict), ("job", a line), ("check", a dict) and ("stderr", a line)."""
    signals: list[signal.Signals] = []
    with tempfile.TemporaryDirectory(prefix="devkit-doctor-") as folder:
        journal, stderr = Path(folder, "journal"), Path(folder, "stderr")
        journal.touch()
        stderr.touch()
        work = partial(_examine, options, placement, groups, journal, stderr)
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        try:
            with listening(signals.append):
                yield from _watch(child, _Tail(journal), _Tail(stderr), options.timeout, signals)
        finally:
            kill_child(child)
            child.join(_GRACE_SECONDS)


class _Tail:
    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0

    def new_lines(self) -> list[str]:
        with self._path.open("rb") as file:
            file.seek(self._position)
            text = file.read()
        whole = text[: text.rfind(b"\n") + 1]
        self._position += len(whole)
        return whole.decode(errors="replace").splitlines()


def _watch(
    child: BaseProcess, journal: _Tail, stderr: _Tail, timeout: float, signals: list[signal.Signals]
) -> Iterator[Event]:
    stage, since, cause = "the survey", time.monotonic(), None
    while True:
        child.join(0.05)
        status = child.exitcode  # read first, so that no line is missed
        for kind, content in map(json.loads, journal.new_lines()):
            if kind == "stage":
                stage, since = content, time.monotonic()
            elif kind == "cause":
                cause = content
            else:
                yield kind, content
        for line in stderr.new_lines():
            if line.startswith("error: "):
                cause = line.removeprefix("error: ")
            else:
                yield "stderr", line
        limit = _time_limit(stage, timeout)
        if status == 0 and stage == _LAST_STAGE:  # A library may call exit(0) anywhere.
            return
        if status is not None:
            cause = cause or f"the process ended with {describe_status(status)}"
        elif signals:
            cause = cause or f"stopped by {signals[0].name}"
        elif time.monotonic() - since > limit + _GRACE_SECONDS:
            cause = cause or f"hangs: no answer within {limit:g} s. If it is only slow, raise --timeout"
        else:
            continue
        yield "check", asdict(Check(cause, "failed", name=stage))
        return


def _time_limit(stage: str, timeout: float) -> float:
    if stage.startswith(_COMPILING):
        return max(timeout, _COMPILE_SECONDS)
    return max(timeout, START_SECONDS) if stage.startswith(_SLOW_STARTS) else timeout


def _write(journal: Path, kind: str, content: Any) -> None:
    with journal.open("a") as file:
        file.write(json.dumps([kind, content]) + "\n")


def _examine(
    options: LaunchOptions, placement: Placement, groups: tuple[str, ...], journal: Path, stderr: Path
) -> None:
    os.dup2(os.open(stderr, os.O_WRONLY | os.O_APPEND), 2)
    os.dup2(2, 1)  # Libraries print banners, which must not get into the JSON.
    found = survey(placement, options.backend, options.collective)
    _write(journal, "survey", found)
    starts_ranks = options.spawn is not None or placement.launcher != "single"
    if starts_ranks and (found["chosen"] or placement.world_size > 1):
        _write(journal, "stage", "starting the ranks")
        preload = [f"devkit.tools.doctor.{group}" for group in groups]
        launch(_check_rank, groups, journal, preload=preload, **asdict(options))
    else:
        _write(journal, "stage", _LAST_STAGE)


def _check_rank(rt: Runtime, groups: tuple[str, ...], journal: Path) -> None:
    # Spawned ranks share one watcher. Under a launcher each has its own.
    write = partial(_write, journal if rt.is_main or rt.job.placement.launcher != "spawn" else Path(os.devnull))
    rt.job.cpu_collectives.on_abort(lambda reason: write("cause", reason.cause))
    write("job", rt.describe())
    check_conformance(rt, groups, on_start=partial(write, "stage"), on_result=lambda c: write("check", asdict(c)))
    write("stage", _LAST_STAGE)
