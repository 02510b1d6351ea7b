"""Chooses a run's fast paths, and keeps those that give the plain path's numbers on this device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from devkit.config.layout import divisors
from devkit.config.settings import Settings
from devkit.core.errors import Failure, Refusal, summarise
from devkit.core.messages import collected, say
from devkit.lm.attention.interface import AttentionContext, choose_kernel, use_shared_attention
from devkit.lm.engine.step import Passes
from devkit.lm.verify.kernel_parity import TOLERANCES, WIDE_TOLERANCE, Reading, Trial, disagreement
from devkit.runtime.fp8 import FP8_MULTIPLE
from devkit.runtime.runtime import Runtime

_NAMES = {
    "mixed_precision": "weights cast once a step",
    "attention_kernel": "the backend's attention",
    "fused_loss": "the fused loss",
    "compile": "compiled blocks",
    "graphs": "a recorded graph",
}


@dataclass(frozen=True)
class FastPath:
    key: str  # in run.json
    switch: Callable[[bool], None]


def fast_paths(rt: Runtime, passes: Passes, attention: AttentionContext | None) -> list[FastPath]:
    """Those that this run could take, but for graphs. Every rank has the same list."""
    network, paths = passes.network, []

    def cast_once(on: bool) -> None:
        passes.uses_precision = on
        if passes.precision is not None and not on:
            passes.precision.free_copies()

    def fuse_loss(on: bool) -> None:
        if network.head_loss is not None:
            network.head_loss = replace(network.head_loss, fused=on, compiler=passes.compiler)

    def compile_blocks(on: bool) -> None:
        passes.uses_compiler = on

    if passes.precision is not None:
        paths.append(FastPath("mixed_precision", cast_once))
    if attention is not None and (kernel := choose_kernel(rt.backend, rt.dtype, network.model.config)) is not None:
        contexts = {False: attention, True: replace(attention, kernel=kernel)}
        paths.append(FastPath("attention_kernel", lambda on: use_shared_attention(network.model, contexts[on])))
    if passes.compiler is None:
        return paths
    if any(rt.gather(network.head_loss is not None and replace(network.head_loss, fused=True).is_fused)):
        paths.append(FastPath("fused_loss", fuse_loss))
    return [*paths, FastPath("compile", compile_blocks)]


def choose_fast_paths(
    rt: Runtime, settings: Settings, passes: Passes, paths: Sequence[FastPath], trial: Trial | None, *, graphs: bool
) -> dict[str, Any]:
    """Switch on what passes the `trial`, or without one everything. Prints the outcome, and returns it for run.json."""
    declined: dict[str, str] = {}
    notes: list[str] = []
    compiler = passes.compiler
    if trial is None:
        _switch_on(paths, paths)
    else:
        judge = _Judge(rt, settings, passes, trial)
        with collected() as notes:  # The compiler's matter only if compiling is kept.
            declined = judge.sift(paths)
            if graphs and (problem := judge.record()):
                declined["graphs"] = problem
    for key, problem in declined.items():
        if key in ("compile", "graphs") and getattr(settings, key):
            raise Refusal(f"--{key} does not work here: {problem}. Use --no-{key}.")
        say(f"note: training without {_NAMES[key]}, because {problem}.")
    taken = [key for key in (*(path.key for path in paths), "graphs") if key not in declined]
    if not graphs:
        taken.remove("graphs")
    breaks = {}
    if compiler is not None and "compile" in taken:
        breaks = {kind: cause for ranks_breaks in rt.gather(compiler.breaks) for kind, cause in ranks_breaks.items()}
        for note in dict.fromkeys(note for ranks_notes in rt.gather(notes) for note in ranks_notes):
            say(note)
    if taken or declined:
        checked = "; checked against the plain path on this device" if trial is not None and taken else ""
        say(f"speed: {', '.join(_NAMES[key] for key in taken) or 'the plain path'}{checked}")
    outcome = {"checked": trial is not None, "declined": declined, "graph_breaks": breaks}
    return {key: key in taken for key in _NAMES} | outcome


def _switch_on(chosen: Sequence[FastPath], paths: Sequence[FastPath]) -> None:
    for path in paths:
        path.switch(path in chosen)


class _Judge:
    """Each verdict is the same on every rank: a problem on one is a problem for all."""

    def __init__(self, rt: Runtime, settings: Settings, passes: Passes, trial: Trial) -> None:
        self._rt, self._settings, self._passes, self._trial = rt, settings, passes, trial
        self._tolerance = TOLERANCES[rt.precision if settings.fp8 == "off" else "fp8"]
        is_rounded, is_mixture = rt.precision != "fp32" or settings.fp8 != "off", passes.network.balance is not None
        if is_rounded and (settings.pretrained or is_mixture):
            self._tolerance = WIDE_TOLERANCE
        elif is_mixture:  # Even in fp32, one token in thousands has two experts within rounding of each other.
            self._tolerance = replace(self._tolerance, gradient=TOLERANCES["bf16"].gradient)

    def sift(self, paths: Sequence[FastPath]) -> dict[str, str]:
        """Leaves the sound paths switched on. Returns the problem of each other one."""
        if not paths:
            return {}
        _switch_on([], paths)
        plain = self._trial.read(rows=self._fewest_rows())
        # A compiled block draws other dropout masks than an eager one, so the two are compared without dropout.
        has_dropout = any(self._rt.gather(self._trial.drew_random_numbers))
        if has_dropout:
            plain = self._trial.read(rows=self._fewest_rows(), dropout=False)
        _switch_on(paths, paths)
        if self._verdict(lambda: self._compare(plain, has_dropout)) is None:
            return {}
        sound: list[FastPath] = []
        declined = {}
        for path in paths:
            _switch_on([*sound, path], paths)
            if self._passes.compiler is not None:  # Its failure may have been another path's doing.
                self._passes.compiler.failure = None
            if problem := self._verdict(lambda: self._compare(plain, has_dropout)):
                declined[path.key] = problem
            else:
                sound.append(path)
        _switch_on(sound, paths)
        return declined

    def record(self) -> str | None:
        """Gives the passes their graph, or returns the problem."""

        def attempt() -> str | None:
            self._passes.graph, replayed, unrecorded = self._trial.record()
            return disagreement(replayed, unrecorded, self._tolerance)

        if problem := self._verdict(attempt):
            self._passes.graph = None
        return problem

    def _fewest_rows(self) -> int:
        """The plain path needs more memory than the micro-batch was chosen for."""
        settings = self._settings
        rows, length = settings.micro_batch_size or 1, (settings.seq_len or 1) // settings.cp
        if self._passes.network.adds_loss_terms:  # They depend on which rows share a pass.
            return rows
        fitting = (size for size in divisors(rows) if settings.fp8 == "off" or size * length % FP8_MULTIPLE == 0)
        return next(fitting, rows)

    def _compare(self, plain: Reading, has_dropout: bool) -> str | None:
        if has_dropout:
            self._trial.read()  # to learn whether the training pass compiles
        problem = disagreement(self._trial.read(dropout=not has_dropout), plain, self._tolerance)
        compiler = self._passes.compiler
        return compiler.failure if compiler is not None and compiler.failure else problem

    def _verdict(self, attempt: Callable[[], str | None]) -> str | None:
        raised = None
        try:
            problem = attempt()
        except torch.OutOfMemoryError:
            raise  # The plain path would need no less.
        except Exception as error:
            problem = raised = f"it raises {summarise(error)}"
        # In a sharded pass the others may be left in a collective, whose timeout would hide the cause.
        if not self._rt.job.cpu_collectives.sign_in(self._rt.job.timeout * 0.75 if raised else 0) and raised:
            raise Failure(
                f"in the check of the fast paths {raised}, and the other ranks cannot go on without it. "
                "Compare its host with theirs by `devkit doctor`."
            )
        problems = self._rt.gather(problem)
        for rank, problem in enumerate(problems):
            if problem is not None:
                return problem if all(problems) else f"on rank {rank}, {problem}"
        return None
