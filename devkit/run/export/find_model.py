"""From a run, a checkpoint, a folder or a Hub id to something that transformers loads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.contents import Split, read_split
from devkit.loop.bucket.fetch import fetched
from devkit.loop.checkpoint.folder import ADAPTER, MODEL, RUN_FILE, read_run
from devkit.loop.checkpoint.manifest import Checkpoint, Damaged, checkpoints_at, verify


@dataclass(frozen=True)
class FoundModel:
    """A model's `name` for transformers, or else a `checkpoint`, which has to be exported first."""

    name: str | None
    checkpoint: Checkpoint | None
    run: dict[str, Any]  # the record of the run that trained it, where that is known

    @property
    def settings(self) -> dict[str, Any]:
        return self.run.get("settings", {})


def find_trunk(given: str | Path) -> Split | None:
    """The split that the branch at this path keeps. Each of its checkpoints has it."""
    path = fetched(given, "newest").expanduser()
    found = checkpoints_at(path.resolve().parent if path.name in (MODEL, ADAPTER) else path)
    return read_split(found[-1], "trunk") if found else None


def find_model(given: str | Path) -> FoundModel:
    """The model at this path or Hub id. Of a run that has not finished, that is the newest whole checkpoint."""
    path = fetched(given, "model").expanduser()
    if not path.exists():
        return FoundModel(str(given), None, {})
    if (path / "config.json").is_file():
        return FoundModel(str(path), None, read_run(path.parent) if (path.parent / RUN_FILE).is_file() else {})
    if (path / "adapter_config.json").is_file():
        if not (path.resolve().parent / RUN_FILE).is_file():
            raise Refusal(f"{path} holds a LoRA adapter alone. Give its run, or the merged model/ of that run.")
        path = path.resolve().parent
    # A run that was extended keeps its earlier model/ until it finishes again.
    if (path / MODEL).is_dir() and (run := read_run(path))["status"] == "finished":
        return FoundModel(str(path / MODEL), None, run)
    for candidate in reversed(checkpoints_at(path)):
        try:
            checkpoint = verify(candidate)
        except Damaged as damage:
            say(f"warning: {candidate} is damaged: {damage.fault}.", stderr=True)
            continue
        if "transformers" not in checkpoint.manifest["versions"]:
            raise Refusal(f"{path} was trained by a loop of your own, so devkit cannot build its model. Export it.")
        return FoundModel(None, checkpoint, checkpoint.manifest)
    raise Refusal(f"{path} has no whole checkpoint. Restore one from a copy.")
