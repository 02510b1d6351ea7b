"""What a language-model job adds to run.json and each manifest, and which changes to that a resume can accept."""

import hashlib
import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from devkit.config.layout import Layout
from devkit.config.policy import as_stored, policies
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.nested import flatten
from devkit.data.corpus import Corpus
from devkit.loop.checkpoint.folder import MODEL
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.loop.description import changed_settings, installed
from devkit.models.config.spec import ModelSpec
from devkit.run.export.hf import CONFIG_FILE
from devkit.run.schedule import Origin

_SHAPES_BATCHES = ("seq_len", "batch_size", "packing", "stream")  # --new-data frees them.
_NOT_ARCHITECTURE = {"_name_or_path", "architectures", "auto_map", "dtype", "transformers_version", "use_cache"}
_CORRECTED_SINCE_0_1 = {"output_router_logits", "bos_token_id", "eos_token_id", "pad_token_id"}
_SAMPLED_OTHERWISE = {"quantization_config", "vision_config", "audio_config"}  # by release 0.1
_START_ANEW = "start a new run with another --out and no --resume"


def describe_run(
    settings: Settings,
    world_size: int,
    spec: ModelSpec,
    corpus: Corpus,
    origin: Origin,
    model: dict[str, Any],
    start: Checkpoint | None,
) -> dict[str, Any]:
    # A run that goes on from a checkpoint began with that one's initial weights, not with those just built.
    original = start.manifest["model"] if start else {}
    model = model | {key: value for key, value in original.items() if "fingerprint" in key}
    since = 0
    if start and corpus.validates_as(before := start.manifest["data"]):
        since = before.get("validation", {}).get("since_step", 0)
    elif start:
        since = start.step
    validation = {"fingerprint": corpus.validation_fingerprint, "since_step": since}
    data = {"vocabulary": _vocabulary(spec), "origin": asdict(origin), "validation": validation}
    return {
        "layout": asdict(Layout.of(settings, world_size)),
        "versions": {"transformers": installed("transformers")},
        "data": corpus.details | data,
        "model": model | spec.record | {"config": _architecture(spec.config.to_json_string())},
        "fp8": model.get("fp8"),
    }


def say_what_changed(start: Checkpoint, corpus: Corpus) -> None:
    if start.manifest["format_version"] < 3 and b'"longrope"' in (start.path / CONFIG_FILE).read_bytes():
        say(
            "note: The release that began this run chose LongRoPE's factors by the longest row of a micro-batch. From "
            "here on each document gets its own, so the loss may shift."
        )
    if not corpus.validates_as(start.manifest["data"]):
        say(
            f"note: The validation data has changed, so val_loss after step {start.step} does not continue the curve "
            "before it. run.json records that step."
        )


def describe_finished(checkpoint: Checkpoint, settings: Settings, folder: Path) -> str:
    text = f"The run in {folder} is already finished, at step {checkpoint.step}, and its model is in {folder / MODEL}."
    if changes := _changed(checkpoint, settings):
        text += f" Nothing was trained with these changes: {'; '.join(changes.values())}."
    return f"{text} Give more --steps to extend it, or another --out for a new run."


def _changed(start: Checkpoint, settings: Settings) -> dict[str, str]:
    # A setting that the checkpoint's release lacked has a default that behaves as that release did.
    stored = start.manifest["settings"]
    before = Settings(pp_schedule="1f1b-even" if stored.get("pp", 1) > 1 else "auto")
    return changed_settings(as_stored(before) | stored, as_stored(settings), type(settings))


def _vocabulary(spec: ModelSpec) -> str | None:
    if spec.tokenizer is None:
        return None
    return hashlib.sha256(json.dumps(spec.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()


def _refuse(start: Checkpoint, causes: list[str], *, is_about_data: bool = False) -> Refusal:
    branch = f"branch with --resume {start.path} --new-data and another --out"
    return Refusal(
        f"{start.path} cannot be resumed: {'; '.join(causes)}. Restore what changed (--config "
        f"{start.path / 'manifest.json'} gives its settings), or {branch if is_about_data else _START_ANEW}."
    )


def require_language_model(start: Checkpoint) -> None:
    if CONFIG_FILE not in start.files:
        raise Refusal(f"{start.path} was written by a loop of your own, and not by a recipe. Give another --out.")


def require_same_model(start: Checkpoint, settings: Settings, spec: ModelSpec, takes_new_data: bool) -> None:
    """Judged by content and not by name, so that a model's folder may move. Needs no data."""
    changed, settings_class = _changed(start, settings), settings.__class__
    fixed = [name for name, policy in policies(settings_class).items() if policy.at_resume == "fixed"]  # type: ignore[arg-type]
    renamed = [changed[name] for name in ("model", "model_set") if name in changed]
    causes = [changed[name] for name in fixed if name in changed and name not in _SHAPES_BATCHES]
    before, now = start.manifest["data"]["vocabulary"], _vocabulary(spec)
    if before and now and before != now:
        causes += [changed["tokenizer"]] if "tokenizer" in changed else [*renamed, "--tokenizer has another vocabulary"]
    elif difference := _config_difference(start, spec, strict=bool(renamed)):
        causes += [*renamed, f"in the config of --model, {difference}"]
    if spec.has_other_weights and not causes:
        causes.append(_other_weights(settings))
    reshaped = [] if takes_new_data else [changed[name] for name in _SHAPES_BATCHES if name in changed]
    if causes or reshaped:
        raise _refuse(start, causes + reshaped, is_about_data=not causes)


def require_same_pretrained_weights(start: Checkpoint, settings: Settings, model: dict[str, Any]) -> None:
    """For a checkpoint of format 1, which has no digest of the files, but only samples of the weights."""
    if not settings.pretrained or start.manifest["model"].get("weights_digest"):
        return
    if json.loads((start.path / CONFIG_FILE).read_bytes()).keys() & _SAMPLED_OTHERWISE:
        return  # Its checkpoint holds all the weights.
    pairs = zip(start.manifest["model"]["fingerprint"], model["fingerprint"], strict=True)
    if not all(math.isclose(before, now, abs_tol=1e-6) for before, now in pairs):
        raise _refuse(start, [_other_weights(settings)])


def _other_weights(settings: Settings) -> str:
    return f"--model {settings.model} has other pretrained weights than those that the run began with"


def _config_difference(start: Checkpoint, spec: ModelSpec, strict: bool) -> str | None:
    before = _architecture((start.path / CONFIG_FILE).read_bytes())
    now = _architecture(spec.config.to_json_string())
    # Under the same flags, a field on one side only comes from another release of transformers.
    for key in sorted(before.keys() | now.keys() if strict else before.keys() & now.keys()):
        is_corrected = (
            start.manifest["model"].get("revision", 1) == 1 and key.rpartition(".")[2] in _CORRECTED_SINCE_0_1
        )
        if before.get(key) != now.get(key) and not is_corrected:
            return f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(now.get(key))}"
    return None


def _architecture(config_json: str | bytes) -> dict[str, Any]:
    fields = sorted(flatten(json.loads(config_json)).items())
    return {key: value for key, value in fields if _NOT_ARCHITECTURE.isdisjoint(key.split("."))}


def find_origin(start: Checkpoint, settings: Settings, corpus: Corpus, takes_new_data: bool) -> Origin:
    """Where the run's order of rows began. Other data, judged by content so that it may move, needs --new-data."""
    before, changed = start.manifest["data"], _changed(start, settings)
    origin = Origin(**before.get("origin", {}))
    has_same_tokens = before["fingerprint"] == corpus.fingerprint
    if not takes_new_data:
        if has_same_tokens:
            return origin
        names = [name for name, policy in policies(Settings).items() if policy.group == "data"]
        causes = [changed[name] for name in (*names, "tokenizer") if name in changed]
        if causes or not corpus.may_be_reread(before):
            flag = "--mix" if settings.mix else "--data"
            causes.append(f"{flag} gives other tokens to train on ({before['summary']} then)")
            raise _refuse(start, causes, is_about_data=True)
        say(
            f"note: The release that began this run read its data differently ({before['summary']}), unless the data "
            "has changed. The run goes on with today's reading."
        )
        return origin
    has_same_rows = has_same_tokens and not changed.keys() & {"seq_len", "packing"}
    if has_same_rows and "batch_size" not in changed:
        return origin
    rows_done = None
    if has_same_rows and (origin.step == 0 or origin.rows_done is not None):
        rows_done = (origin.rows_done or 0) + (start.step - origin.step) * start.manifest["settings"]["batch_size"]
    return Origin(start.step, start.manifest["tokens"], rows_done)
