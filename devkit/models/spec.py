"""What --model, --model-set and --tokenizer name. No model is built here."""

import json
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from devkit.models.presets import PRESETS
from devkit.models.tokenizer import load_tokenizer
from devkit.settings import Settings


@dataclass(frozen=True)
class ModelSpec:
    config: Any
    tokenizer: Any  # None when the data is raw tokens and the model brings no tokenizer
    source: str | None  # the Hub id or folder whose weights --pretrained loads
    trust_remote_code: bool
    vocab_size: int
    max_positions: int | None


def resolve_config(settings: Settings) -> Any:
    changes = {key: json.loads(value) for key, value in (item.split("=", 1) for item in settings.model_set)}
    if preset := PRESETS.get(settings.model):
        return AutoConfig.for_model(preset.model_type, **(preset.fields | changes))
    return AutoConfig.from_pretrained(settings.model, trust_remote_code=settings.trust_remote_code, **changes)


def resolve_model(settings: Settings) -> ModelSpec:
    config, preset = resolve_config(settings), PRESETS.get(settings.model)
    tokenizer = None
    if settings.tokenizer or not (settings.data or "").endswith(".bin"):
        name = settings.tokenizer or (preset.tokenizer if preset else settings.model)
        tokenizer = load_tokenizer(name, settings.trust_remote_code)
        config.vocab_size = max(config.vocab_size, len(tokenizer))
    source = settings.model if settings.pretrained else None
    positions = getattr(config, "max_position_embeddings", None)
    return ModelSpec(config, tokenizer, source, settings.trust_remote_code, config.vocab_size, positions)
