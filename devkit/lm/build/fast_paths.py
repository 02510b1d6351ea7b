"""A run's fast paths, of which it keeps those that give the plain path's numbers on this device."""

import functools
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import torch

from devkit.config.layout import divisors
from devkit.config.settings import BatchShape, Settings
from devkit.core.errors import Failure, Refusal, summarise
from devkit.core.messages import collected, say
from devkit.launchers.cpu_collectives import first_problem
from devkit.lm.attention.interface import AttentionContext, choose_kernel, use_shared_attention
from devkit.lm.engine.graph_capture import RESTORES_RANDOM_STATE
from devkit.lm.engine.step import StepRunner
from devkit.lm.verify.compare import TOLERANCES, WIDE_TOLERANCE, PassResult, disagreement
from devkit.lm.verify.kernel_parity import TrialPass
from devkit.runtime.fp8 import FP8_MULTIPLE
from devkit.runtime.runtime import Runtime

_NAMES = {
    "mixed_precision": "weights cast once a step",
    "attention_kernel": "the backend's attention",
    "overlap": "collectives overlapped with the multiplies",
    "fused_loss": "the fused loss",
    "compile": "compiled blocks",
    "graphs": "a recorded graph",
}
_NOT_FINITE = "the plain path's loss or gradients are not finite on made-up tokens, so nothing can be held to them"
FastPaths = dict[str, Callable[[bool], None]]  # the switch of each, by its key in run.json


def fast_paths(rt: Runtime, runner: StepRunner, attention: AttentionContext | None) -> FastPaths:
    """The fast paths that this run could take, but for graphs. Every rank has the same ones."""
    model, head_loss, paths = runner.network.model, runner.criterion.head_loss, FastPaths()

    def cast_once(on: bool) -> None:
        runner.uses_precision = on
        if runner.precision is not None and not on:
            runner.precision.free_copies()

    def fuse_loss(on: bool) -> None:
        fused = head_loss and replace(head_loss, fused=on, compiler=runner.compiler)
        runner.criterion = replace(runner.criterion, head_loss=fused)

    if runner.precision is not None:
        paths["mixed_precision"] = cast_once
    if attention is not None and (kernel := choose_kernel(rt.backend, rt.dtype, model.config)) is not None:
        contexts = {False: attention, True: replace(attention, kernel=kernel)}
        paths["attention_kernel"] = lambda on: use_shared_attention(model, contexts[on])
    if runner.network.sequence.uses_overlap:
        paths["overlap"] = functools.partial(setattr, runner.network.sequence, "uses_overlap")
    if runner.compiler is not None:
        if any(rt.gather(head_loss is not None and replace(head_loss, fused=True).is_fused)):
            paths["fused_loss"] = fuse_loss
        paths["compile"] = functools.partial(setattr, runner, "uses_compiler")
    return paths


def choose_fast_paths(
    rt: Runtime, settings: Settings, runner: StepRunner, paths: FastPaths, trial: TrialPass | None, *, graphs: bool
) -> dict[str, Any]:
    """Switch on what passes the parity check, or without a `trial` everything. Returns the outcome for run.json."""
    declined: dict[str, str] = {}
    if runner.network.plan is None:
        rt.backend.avoid_faulty_attention(BatchShape.of(settings).seq_len)
    with collected() as notes:  # The compiler's matter only if compiling is kept.
        if trial is None:
            switch_on(paths, paths)
        else:
            check = _ParityCheck(rt, settings, runner, trial)
            declined = check.keep_sound(paths)
            if graphs and settings.activation_checkpointing and "compile" in declined:
                declined["graphs"] = RESTORES_RANDOM_STATE
            elif graphs and (problem := check.record()):
                declined["graphs"] = problem
    for key, problem in declined.items():
        if key in ("compile", "graphs") and getattr(settings, key):
            raise Refusal(f"--{key} does not work here: {problem}. Use --no-{key}.")
        say(f"note: training without {_NAMES[key]}, because {problem}.")
    taken = [key for key in _NAMES if (key in paths or (key == "graphs" and graphs)) and key not in declined]
    breaks = {}
    if runner.compiler is not None and "compile" in taken:
        breaks = {kind: cause for found in rt.gather(runner.compiler.breaks) for kind, cause in found.items()}
        for note in dict.fromkeys(note for ranks_notes in rt.gather(notes) for note in ranks_notes):
            say(note)
    is_checked = trial is not None and _NOT_FINITE not in declined.values()
    if taken or declined:
        checked = "; checked against the plain path on this device" if is_checked and taken else ""
        say(f"speed: {', '.join(_NAMES[key] for key in taken) or 'the plain path'}{checked}")
    outcome = {"checked": is_checked, "declined": declined, "graph_breaks": breaks}
    return {key: key in taken for key in _NAMES} | outcome


def switch_on(chosen: Container[str], paths: FastPaths) -> None:
    for key, switch in paths.items():
        switch(key in chosen)


class _ParityCheck:
    """Holds fast paths to the plain one. A problem on one rank is a problem for all."""

    def __init__(self, rt: Runtime, settings: Settings, runner: StepRunner, trial: TrialPass) -> None:
        self._rt, self._settings, self._runner, self._trial = rt, settings, runner, trial
        self._tolerance = TOLERANCES[rt.precision if settings.fp8 == "off" else "fp8"]
        is_rounded, is_moe = rt.precision != "fp32" or settings.fp8 != "off", runner.network.balance is not None
        if is_rounded and (settings.pretrained or is_moe):
            self._tolerance = WIDE_TOLERANCE
        elif is_moe:  # Even in fp32, one token in thousands has two experts within rounding of each other.
            self._tolerance = replace(self._tolerance, gradient=TOLERANCES["bf16"].gradient)

    def keep_sound(self, paths: FastPaths) -> dict[str, str]:
        """Leave the sound paths switched on. Returns the problem of each other one."""
        if not paths:
            return {}
        switch_on([], paths)
        plain = self._reference(dropout=True)
        # A compiled block draws other dropout masks than an eager one, so the two are compared without dropout.
        has_dropout = any(self._rt.gather(self._trial.drew_random_numbers))
        if has_dropout:
            plain = self._reference(dropout=False)
        if plain is None:
            return dict.fromkeys(paths, _NOT_FINITE)
        switch_on(paths, paths)
        if self._agreed_problem(lambda: self._compare(plain, has_dropout, recompute=False)) is None:
            return {}
        sound: list[str] = []
        declined = {}
        for path in paths:
            switch_on([*sound, path], paths)
            if self._runner.compiler is not None:  # Its failure may have been another path's doing.
                self._runner.compiler.failure = None
            if problem := self._agreed_problem(lambda: self._compare(plain, has_dropout)):
                declined[path] = problem
            else:
                sound.append(path)
        switch_on(sound, paths)
        return declined

    def record(self) -> str | None:
        """Give the runner its graph, or return the problem."""

        def attempt() -> str | None:
            self._runner.graph, replayed, unrecorded = self._trial.record()
            if not unrecorded.is_finite():
                return _NOT_FINITE
            return disagreement(replayed, unrecorded, self._tolerance)

        if problem := self._agreed_problem(attempt):
            self._runner.graph = None
        return problem

    def _reference(self, *, dropout: bool) -> PassResult | None:
        """The plain path's result, in as little memory as it can take, or None if it is not finite on some rank."""
        rows, length = self._trial.shape
        fitting = (size for size in divisors(rows) if self._settings.fp8 == "off" or size * length % FP8_MULTIPLE == 0)
        rows = next(fitting, rows)
        for _ in range(3 if self._rt.precision == "fp16" else 1):
            plain = self._trial.read(rows=rows, dropout=dropout, recompute=True)
            if all(self._rt.gather(plain.is_finite())):
                return plain.copy()
            self._trial.loss_weight /= 16  # as the loss scaler would after an overflow
        return None

    def _compare(self, plain: PassResult, has_dropout: bool, *, recompute: bool = True) -> str | None:
        """How the paths that are on differ from `plain`. The micro-batch was sized for all, so others `recompute`."""
        if has_dropout:
            self._trial.read(recompute=recompute)  # to learn whether the training pass compiles
        problem = disagreement(self._trial.read(dropout=not has_dropout, recompute=recompute), plain, self._tolerance)
        compiler = self._runner.compiler
        return compiler.failure if compiler is not None and compiler.failure else problem

    def _agreed_problem(self, attempt: Callable[[], str | None]) -> str | None:
        raised = None
        try:
            problem = attempt()
        except torch.OutOfMemoryError:
            raise  # Training would need no less.
        except Exception as error:
            problem = raised = f"it raises {summarise(error)}"
        # In a sharded pass the others may be left in a collective, whose timeout would hide the cause.
        if not self._rt.job.cpu_collectives.sign_in(self._rt.job.timeout * 0.75 if raised else 0) and raised:
            raise Failure(
                f"in the check of the fast paths {raised}, and the other ranks cannot go on without it. "
                "Compare its host with theirs by `devkit doctor`."
            )
        found = first_problem(self._rt, problem)
        return found and (found[1] if all(self._rt.gather(problem)) else f"on rank {found[0]}, {found[1]}")
