"""Resumes a run whose starting adapter has since been replaced or removed. Its checkpoint holds all that it trains."""

from dataclasses import replace
from pathlib import Path

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.adapters import Adapters
from devkit.models.weights.saved_adapter import SavedAdapter, read_weights
from devkit.run.export.hf import MODEL_FILES
from devkit.runtime.runtime import Runtime


def is_adapter_lost(rt: Runtime, asked: Settings, start: Checkpoint) -> bool:
    """Whether the command names the folder that the run began from, and some rank misses that adapter there."""
    if (folder := asked.adapter or asked.model) != start.manifest["settings"].get("adapter"):
        return False
    try:
        _, digest = read_weights(Path(folder).expanduser())
    except Refusal:
        digest = None
    return any(rt.gather(digest != start.manifest["model"]["lora"]["saved_adapter"]))


def settings_from(start: Checkpoint, asked: Settings) -> Settings:
    """The settings with what the adapter had decided."""
    stored = start.manifest["settings"]
    had_tokenizer = not asked.tokenizer and stored["tokenizer"]
    return replace(
        asked,
        model=asked.model if asked.adapter else stored["model"],
        adapter=stored["adapter"],
        pretrained=True,
        tokenizer=str(start.path / MODEL_FILES) if had_tokenizer else asked.tokenizer,
        lora_rank=asked.lora_rank or stored["lora_rank"],
        lora_alpha=asked.lora_alpha or stored["lora_alpha"],
        lora_targets=tuple(stored["lora_targets"]),
        quantize=asked.quantize or stored["quantize"],
    )


def spec_from(start: Checkpoint, spec: ModelSpec) -> ModelSpec:
    """The spec with the adapter's shape, and without its values."""
    record = start.manifest["model"]["lora"]
    saved = SavedAdapter(adapters=Adapters(**record["adapters"]), digest=record["saved_adapter"])
    note = "note: The adapter that this run began from has changed or gone. The run goes on from its checkpoint."
    return replace(spec, saved_adapter=saved, notes=(*spec.notes, note))
