"""The conformance suite: what a backend must do for devkit to train on it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from devkit.core.errors import Refusal, did_you_mean, summarise
from devkit.launchers.store import name_ranks
from devkit.tools.doctor.check import Check, Probe

if TYPE_CHECKING:
    from devkit.runtime.runtime import Runtime

GROUPS = ("device", "collectives", "speed", "training", "resume", "tuned")  # each a module with `probes(rt)`
_TOGETHER_SECONDS = 10.0
_probe_numbers = itertools.count()


def check_conformance(
    rt: "Runtime",
    groups: Sequence[str] = GROUPS,
    *,
    on_start: Callable[[str], object] = lambda name: None,
    on_result: Callable[[Check], object] = lambda check: None,
) -> list[Check]:
    """Run the checks. Call it on every rank, under `devkit.launch`; all get the same results.

    An exception that every rank meets is a failed check. One that only some meet is raised, since the others may be
    waiting for them. The checks reseed the random generators.
    """
    check_groups(groups)
    checks = []
    for group in sorted(groups, key=GROUPS.index):  # The job's first collective must be that of `collectives`.
        on_start(f"loading the {group} checks")
        with rt.suspend_watchdog():
            module = import_module(f"devkit.tools.doctor.{group}")
        for name, probe in module.probes(rt).items():
            on_start(name)
            checks.append(_combine(name, rt.gather(_attempt(rt, probe))))
            on_result(checks[-1])
    return checks


def check_groups(groups: Sequence[str]) -> None:
    for group in groups:
        if group not in GROUPS:
            raise Refusal(f"There is no group of checks {group!r}. {did_you_mean(group, GROUPS)}")


def _attempt(rt: "Runtime", probe: Probe) -> Check:
    key = f"check/{next(_probe_numbers)}/raised"
    try:
        return probe()
    except Exception as error:
        if not rt.job.cpu_collectives.sign_in(_TOGETHER_SECONDS, key):
            raise
        if isinstance(error, Refusal):
            return Check(str(error), "skipped")
        return Check(summarise(error), "failed")


def _combine(name: str, outcomes: list[Check]) -> Check:
    if failed := [rank for rank, outcome in enumerate(outcomes) if outcome.status == "failed"]:
        where = "every rank" if len(failed) == len(outcomes) else name_ranks(failed)
        return Check(f"on {where}, {outcomes[failed[0]].detail}", "failed", name=name)
    return replace(outcomes[0], name=name)
