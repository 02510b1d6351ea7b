"""Decides which checkpoint a job starts from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from devkit.core import durable
from devkit.core.errors import Refusal, option
from devkit.core.messages import say
from devkit.core.urls import checked_place, copy_of, is_url, shown
from devkit.launchers.cpu_collectives import first_problem
from devkit.launchers.store import name_ranks, poll
from devkit.loop.bucket.fetch import download_checkpoint, fetched
from devkit.loop.bucket.working_copy import share_of_disk
from devkit.loop.checkpoint.folder import (
    ADAPTER,
    CHECKPOINTS,
    MODEL,
    RUN_FILE,
    NewerFormat,
    another_folder,
    as_given,
    list_checkpoints,
    list_set_aside,
    read_run,
    set_aside,
    step_in_name,
)
from devkit.loop.checkpoint.manifest import Checkpoint, Damaged, checkpoints_at, read_checkpoint
from devkit.loop.shared_errors import refusing_together
from devkit.runtime.runtime import Runtime

_SHARING_PATIENCE = 10.0  # seconds that a network filesystem may take to show a new file on another host


@dataclass(frozen=True)
class Start:
    """Where a job begins: its checkpoint, and what its folder already held."""

    checkpoint: Checkpoint | None = None
    damaged: dict[Path, str] = field(default_factory=dict)  # the newer ones that were passed over, with their faults
    earlier: dict[str, Any] = field(default_factory=dict)  # the run.json that the folder already held
    saved_steps: frozenset[int | None] = frozenset()  # of the folder's own checkpoints
    branched_from: str | None = None
    is_new_branch: bool = False
    goes_back: bool = False  # whether the folder's run had come further than the checkpoint

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def status(self) -> str | None:
        return self.earlier.get("status")

    def last_step(self, steps: int) -> int:
        """The step at which a run of this length ends. The program may have finished it early."""
        record = self.earlier or (self.checkpoint.manifest if self.checkpoint else {})
        is_over = not self.is_new_branch and record.get("finished_early") == {"step": self.step, "of": steps}
        return self.step if is_over else steps

    @property
    def first_logged_step(self) -> int:
        """The step that is logged out of turn. A resume has none, so its metrics equal an unbroken run's."""
        return self.step + 1 if self.is_new_branch else 1

    def continues_branch(self, resume: str) -> bool:
        return self.branched_from == _identity(resume)

    @property
    def counts(self) -> dict[str, int]:
        """The tokens or samples trained on so far."""
        manifest = self.checkpoint.manifest if self.checkpoint else {}
        return {unit: manifest[unit] for unit in ("tokens", "samples") if manifest.get(unit)}

    @property
    def settings(self) -> dict[str, Any]:
        return self.checkpoint.manifest["settings"] if self.checkpoint else {}


def find_start(rt: Runtime, folder: Path, resume: str) -> Start:
    """The job's starting point. All ranks call it, and share the reading. It changes nothing in the run."""
    # One rank lists the folder: on a network filesystem the others' view of it may be stale.
    with refusing_together(rt):
        survey = _survey(folder, resume) if rt.is_main else ({}, [], False)
    earlier, places, new_branch = rt.broadcast(survey)
    # Each host has a cache of its own, and so may have other paths.
    trunk = [copy_of(place) if is_url(place) else Path(place) for place in places if new_branch]
    candidates = trunk or [folder / CHECKPOINTS / Path(place).name for place in places]
    named = _identity(resume)
    origin = named if new_branch else earlier.get("branched_from")
    damaged: dict[Path, str] = {}
    for path in reversed(candidates):
        try:
            checkpoint = _verify_together(rt, path)
            goes_back = bool(damaged) or earlier.get("saved_step", 0) > checkpoint.step
            saved = frozenset(step_in_name(path) for path in candidates if path not in damaged)
            return Start(checkpoint, damaged, earlier, saved, origin, new_branch, goes_back)
        except Damaged as damage:
            if new_branch or (resume != "auto" and origin != named):
                raise
            damaged[path] = damage.fault
    if damaged:
        faults = "; ".join(f"in {path.name}, {fault}" for path, fault in damaged.items())
        fix = f"Restore one from a copy, or {another_folder()}"
        raise Refusal(f"Every checkpoint in {shown(folder)} is damaged: {faults}. {fix}.")
    return Start(earlier=earlier)


def check_shared(rt: Runtime, folder: Path) -> None:
    """Refuse a folder in which some rank does not see a file that rank 0 has just made."""
    probe = rt.broadcast(durable.partial_path(folder / "probe").name)
    with refusing_together(rt):
        try:
            if rt.is_main:
                (folder / probe).touch()
        except OSError as error:
            fix = "Give another folder"
            raise Refusal(f"{as_given(folder)} cannot be written to: {durable.explain(error)}. {fix}.") from None
    # Listing the folder makes NFS forget that the file was missing.
    seen = rt.gather(poll(lambda: any(folder.glob(probe + "*")), _SHARING_PATIENCE))
    if rt.is_main:
        durable.erase(folder / probe)
    if blind := [rank for rank, found in enumerate(seen) if not found]:
        raise Refusal(
            f"{as_given(folder)} is not the same folder on every rank: what rank 0 wrote there is not seen by "
            f"{name_ranks(blind)}. Give an absolute path on a filesystem that all hosts share."
        )


def tidy(folder: Path, start: Start) -> dict[Path, Path]:
    """Clear away leftovers, on rank 0, once the job is sure to go ahead. Returns what it has set aside, and where."""
    durable.erase_partials(folder)
    durable.erase_partials(folder / CHECKPOINTS)
    moves = {}
    for path, fault in start.damaged.items():
        moves[path] = kept = set_aside(path)
        say(f"warning: {shown(path)} is damaged: {fault}. It was set aside as {kept.name}, and passed over.")
    for path in (folder / MODEL, folder / ADAPTER):
        if start.goes_back and path.exists():
            moves[path] = kept = set_aside(path, "earlier-")
            say(f"warning: {shown(path)} may be newer than step {start.step}, so it is kept as {kept.name}.")
    return moves


def _verify_together(rt: Runtime, path: Path) -> Checkpoint:
    """The checkpoint, once every byte is known to be right. One in a bucket is first brought to each host's disk."""
    share = share_of_disk(rt, path) if is_url(shown(path)) else None
    with refusing_together(rt):
        try:
            own_fault = download_checkpoint(path, share) if share else None
            checkpoint = read_checkpoint(path)
            if not share:
                own_fault = checkpoint.find_fault(sorted(checkpoint.files)[rt.rank :: rt.world_size])
        except Damaged as damage:
            own_fault = damage.fault
    if found := first_problem(rt, own_fault):
        raise Damaged(path, found[1])
    return checkpoint


def _identity(place: str | Path) -> str:
    """The one spelling of a path or a URL."""
    place = checked_place(shown(place))
    return place if is_url(place) else str(Path(place).expanduser().resolve())


def _survey(folder: Path, resume: str) -> tuple[dict[str, Any], list[str], bool]:
    """The folder's run.json, the checkpoints to try, and whether they belong to another run."""
    own = list_checkpoints(folder)
    earlier = _read_earlier(folder, has_checkpoints=bool(own))
    if resume == "never" and (earlier or own):
        raise Refusal(
            f"{as_given(folder)} already holds a run, which {option('resume', 'never')} will not overwrite. "
            f"Use {option('resume', 'auto')} to continue it, or {another_folder()}."
        )
    if not own:
        _require_nothing_to_lose(folder, earlier)
    # The command that made a branch continues that branch when it is run again, as after a requeue.
    if resume in ("auto", "never") or (own and earlier.get("branched_from") == _identity(resume)):
        return earlier, list(map(shown, own)), False
    named = checkpoints_at(fetched(resume).expanduser())[-1]
    if own and _identity(named) != _identity(own[-1]):
        raise Refusal(
            f"{option('resume', resume)} would overwrite the run in {shown(folder)}, which has reached "
            f"{own[-1].name}. To branch, {another_folder()}. To continue it, use {option('resume', 'auto')}."
        )
    return earlier, [shown(named)], not own


def _read_earlier(folder: Path, has_checkpoints: bool) -> dict[str, Any]:
    try:
        return read_run(folder) if (folder / RUN_FILE).exists() else {}
    except NewerFormat:
        raise
    except Refusal:
        if has_checkpoints:  # A manifest holds all that run.json does.
            return {}
        fix = f"Move it, or {another_folder()}"
        raise Refusal(f"{as_given(folder)} has a {RUN_FILE} that devkit cannot read. {fix}.") from None


def _require_nothing_to_lose(folder: Path, earlier: dict[str, Any]) -> None:
    """Refuse to train from the start in a folder that has no checkpoint, but has results."""
    if earlier.get("saved_step") or list_set_aside(folder):
        raise Refusal(
            f"The run in {shown(folder)} has no checkpoint left in {CHECKPOINTS}/, and starting again would "
            f"overwrite it. Restore a checkpoint, or {another_folder()}."
        )
    for name in (MODEL,) if earlier else (MODEL, f"{ADAPTER}/adapter_config.json", "metrics.jsonl"):
        if (folder / name).exists():
            raise Refusal(
                f"{as_given(folder)} already has a {name}, which a run would overwrite. Move it, or {another_folder()}."
            )
