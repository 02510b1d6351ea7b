"""What run.json and each manifest say about a run, and which changes to it a resume can accept."""

import hashlib
import json
import platform
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from devkit.config.layout import Layout
from devkit.config.policy import as_stored, flag_name, policies
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.data.corpus import Corpus
from devkit.loop.checkpoint.folder import MODEL
from devkit.loop.checkpoint.manifest import OWN_KEYS, Checkpoint
from devkit.loop.checkpoint.resume import Start
from devkit.models.spec import ModelSpec
from devkit.run.export import CONFIG_FILE
from devkit.runtime.runtime import Runtime

_FIXED = [name for name, policy in policies(Settings).items() if policy.at_resume == "fixed"]
_DATA = [name for name, policy in policies(Settings).items() if policy.group == "data"]
_UNMENTIONED = [name for name, policy in policies(Settings).items() if policy.at_resume == "unsaid"]
_NOT_ARCHITECTURE = {"_name_or_path", "architectures", "auto_map", "dtype", "transformers_version", "use_cache"}


def describe_run(
    rt: Runtime, settings: Settings, spec: ModelSpec, corpus: Corpus, model: dict[str, Any], start: Start
) -> dict[str, Any]:
    # A run that goes on from a checkpoint began with that one's initial weights, not with those just built.
    original = start.checkpoint.manifest["model"] if start.checkpoint else {}
    model = model | {key: value for key, value in original.items() if "fingerprint" in key}
    return {
        "settings": as_stored(settings),
        "world_size": rt.world_size,
        "backend": {
            "name": rt.backend.name,
            "collective": rt.job.collective,
            "device": rt.backend.device_name(),
            "precision": rt.precision,
            "launcher": rt.job.placement.launcher,
            "threads": rt.job.threads,
        },
        "layout": asdict(Layout.of(settings, rt.world_size)),
        "versions": {
            "devkit": _installed("torch-devkit"),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "transformers": _installed("transformers"),
        },
        "data": {"fingerprint": corpus.fingerprint, "summary": corpus.summary, "vocabulary": _vocabulary(spec)},
        "model": model | {"config": _architecture(spec)},
        "fp8": model.get("fp8"),
        "branched_from": start.branched_from,
    }


def recall_run(checkpoint: Checkpoint, settings: Settings) -> dict[str, Any]:
    """What `describe_run` gave the job that wrote a checkpoint, for a run that ends at it."""
    recalled = {key: value for key, value in checkpoint.manifest.items() if key not in OWN_KEYS}
    return recalled | {"settings": recalled["settings"] | {"out": settings.out, "steps": checkpoint.step}}


def describe_start(start: Start, settings: Settings, run: dict[str, Any]) -> Iterator[str]:
    if start.checkpoint is None:
        if start.status:
            yield "The last attempt in this folder ended before its first checkpoint. Starting from step 1."
        return
    yield f"{'Branching' if start.is_new_branch else 'Resuming'} from {start.checkpoint.path}, after step {start.step}."
    before, now = _machinery(start.checkpoint.manifest), _machinery(run)
    changes = [f"{name} was {before[name]} and is now {now[name]}" for name in now if before[name] != now[name]]
    if changes := [*changed_settings(start.checkpoint, settings).values(), *changes]:
        yield f"Changed since then: {'; '.join(changes)}."


def describe_finished(checkpoint: Checkpoint, settings: Settings, folder: Path) -> str:
    text = f"The run in {folder} is already finished, at step {checkpoint.step}, and its model is in {folder / MODEL}."
    if changes := changed_settings(checkpoint, settings):
        text += f" Nothing was trained with these changes: {'; '.join(changes.values())}."
    return f"{text} Give more --steps to extend it, or another --out for a new run."


def _machinery(run: dict[str, Any]) -> dict[str, Any]:
    """What changes the rounding, besides the flags."""
    backend = {f"the {name}": run["backend"][name] for name in ("device", "precision", "collective")}
    return backend | {"the number of ranks": run["world_size"], "torch": run["versions"]["torch"]}


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _vocabulary(spec: ModelSpec) -> str | None:
    if spec.tokenizer is None:
        return None
    return hashlib.sha256(json.dumps(spec.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()


def changed_settings(start: Checkpoint, settings: Settings) -> dict[str, str]:
    """For each setting that differs from the checkpoint's, a phrase that says how."""
    before = start.manifest["settings"]
    return {
        name: f"{flag_name(name)} was {_show(before[name])} and is now {_show(value)}"
        for name, value in as_stored(settings).items()
        if name not in _UNMENTIONED and before.get(name, value) != value
    }


def _show(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None or value == []:
        return "not given"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _refuse(start: Checkpoint, *causes: str) -> Refusal:
    return Refusal(
        f"{start.path} cannot be resumed: {'; '.join(causes)}. Restore what changed (--config "
        f"{start.path / 'manifest.json'} gives its settings), or start a new run with another --out and no --resume."
    )


def require_same_model(start: Checkpoint, settings: Settings, spec: ModelSpec) -> None:
    """Judged by content and not by name, so that a model's folder may move. Needs no data."""
    changed = changed_settings(start, settings)
    renamed = [changed[name] for name in ("model", "model_set") if name in changed]
    causes = [changed[name] for name in _FIXED if name in changed]
    before, now = start.manifest["data"]["vocabulary"], _vocabulary(spec)
    if before and now and before != now:
        causes += [changed["tokenizer"]] if "tokenizer" in changed else [*renamed, "--tokenizer has another vocabulary"]
    elif difference := _config_difference(start, spec, strict=bool(renamed)):
        causes += [*renamed, f"in the config of --model, {difference}"]
    if causes:
        raise _refuse(start, *causes)


def _config_difference(start: Checkpoint, spec: ModelSpec, strict: bool) -> str | None:
    before = _flatten(json.loads((start.path / CONFIG_FILE).read_bytes()))
    now = _architecture(spec)
    # Under the same flags, a field on one side only comes from another release of transformers.
    for key in sorted(before.keys() | now.keys() if strict else before.keys() & now.keys()):
        if before.get(key) != now.get(key):
            return f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(now.get(key))}"
    return None


def _architecture(spec: ModelSpec) -> dict[str, Any]:
    return _flatten(json.loads(spec.config.to_json_string()))


def _flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key in sorted(config.keys() - _NOT_ARCHITECTURE):
        flat |= (
            _flatten(config[key], f"{prefix}{key}.") if isinstance(config[key], dict) else {prefix + key: config[key]}
        )
    return flat


def require_same_data(start: Checkpoint, settings: Settings, corpus: Corpus) -> None:
    """Judged by content too, so that the data may move."""
    before = start.manifest["data"]
    if before["fingerprint"] != corpus.fingerprint:
        changed = changed_settings(start, settings)
        causes = [changed[name] for name in (*_DATA, "tokenizer") if name in changed]
        raise _refuse(start, *causes, f"--data gives other tokens to train on ({before['summary']} then)")
