"""What --model, --model-set and --tokenizer name. No model is built here."""

import copy
import difflib
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import AutoConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.models import hub
from devkit.models.overrides import apply_overrides
from devkit.models.presets import PRESETS
from devkit.models.tokenizer import load_tokenizer

_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class ModelSpec:
    config: Any
    tokenizer: Any  # None when the data is raw tokens and the model brings no tokenizer
    source: str | None  # the Hub id or folder whose weights --pretrained loads
    trust_remote_code: bool
    vocab_size: int
    max_positions: int | None


def resolve_config(settings: Settings) -> Any:
    """The architecture alone, with --model-set applied. No tokenizer is loaded."""
    if name := _repository(settings):
        load = partial(AutoConfig.from_pretrained, name, trust_remote_code=settings.trust_remote_code)
        config = hub.load("config", name, load, "" if "/" in name else f"The presets are {', '.join(PRESETS)}.")
        if settings.trust_remote_code:
            _fetch_code(config, name)
    else:
        preset = PRESETS[settings.model]
        config = AutoConfig.for_model(preset.model_type, **copy.deepcopy(preset.fields))
    config = apply_overrides(config, settings.model_set)
    _require_causal(config, settings.model)
    text = config.get_text_config(decoder=True)
    for field in _SPECIAL_IDS:  # a smaller vocabulary leaves the architecture's own ids behind
        if isinstance(token := getattr(text, field, None), int) and token >= text.vocab_size:
            setattr(text, field, None)
    return config


def resolve_model(settings: Settings, *, raw_tokens: bool = False) -> ModelSpec:
    """Downloads all that the model will need, so call it where the other ranks can wait.

    `raw_tokens` says that all the data is tokenised already, so that no tokenizer is needed.
    """
    config = resolve_config(settings)
    text = config.get_text_config(decoder=True)
    tokenizer = _resolve_tokenizer(settings, raw_tokens)
    if tokenizer is not None and not settings.pretrained:
        _fit_to_tokenizer(
            text, tokenizer, {item.partition("=")[0].strip().split(".")[-1] for item in settings.model_set}
        )
    source = _repository(settings) if settings.pretrained else None
    if source:
        hub.weights_folder(source)
    return ModelSpec(config, tokenizer, source, settings.trust_remote_code, text.vocab_size, max_positions(config))


def max_positions(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def _repository(settings: Settings) -> str | None:
    """The folder or Hub id that describes the model. None for a preset that starts from scratch."""
    if preset := PRESETS.get(settings.model):
        if settings.pretrained and preset.weights is None:
            raise Refusal(
                f"The preset {settings.model} has no pretrained weights. Drop --pretrained, or give --model a Hub id "
                "or a folder, such as an earlier run's model/."
            )
        return preset.weights if settings.pretrained else None
    name = os.path.expanduser(settings.model)
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            inner = os.path.join(name, "model")
            fix = f"Did you mean {inner}?" if os.path.isdir(inner) else "Give a folder that save_pretrained wrote."
            raise Refusal(f"--model {name} has no config.json. {fix}")
    elif os.path.exists(name):
        raise Refusal(f"--model {name} is a file. Give the folder that holds config.json.")
    elif nearest := difflib.get_close_matches(name.lower(), PRESETS, n=1, cutoff=0.75 if "/" not in name else 1):
        raise Refusal(
            f"--model {name} is not a preset. Did you mean {nearest[0]}? The presets are {', '.join(PRESETS)}."
        )
    return name


def _fetch_code(config: Any, name: str) -> None:
    if reference := getattr(config, "auto_map", {}).get("AutoModelForCausalLM"):
        hub.load("code", name, partial(get_class_from_dynamic_module, reference, name))
        if not os.path.isdir(name):  # Given a Hub id, transformers asks the Hub again each time it builds the model.
            config.name_or_path = hub.snapshot_folder(name)


def _require_causal(config: Any, name: str) -> None:
    kind = config.model_type
    has_head = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if not has_head or config.is_encoder_decoder:
        raise Refusal(
            f"--model {name} is a {kind} model, not a causal language model. Choose a decoder, such as Llama."
        )
    # transformers gives such an encoder a causal head, but lets it see the tokens that it is to predict.
    if kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (
        getattr(config, "is_decoder", 0) or getattr(config, "causal", 0)
    ):
        raise Refusal(
            f"--model {name} is a {kind} encoder, not a causal language model. Choose a decoder, or make it one "
            "with --model-set is_decoder=true."
        )


def _resolve_tokenizer(settings: Settings, raw_tokens: bool) -> Any:
    repository = _repository(settings)
    name = settings.tokenizer or repository or PRESETS[settings.model].tokenizer
    if settings.tokenizer or not raw_tokens:
        return load_tokenizer(name, settings.trust_remote_code)
    # Raw tokens need none. A model's own is kept for the export; a preset's may not be the one that made them.
    with suppress(Refusal):
        return load_tokenizer(repository, settings.trust_remote_code) if repository else None
    return None


def _fit_to_tokenizer(config: Any, tokenizer: Any, set_by_user: set[str]) -> None:
    needed = max(tokenizer.get_vocab().values()) + 1
    if needed > config.vocab_size and "vocab_size" in set_by_user:
        raise Refusal(
            f"--model-set vocab_size={config.vocab_size} is smaller than the tokenizer's vocabulary of {needed}. "
            "Raise it, leave it out, or choose a smaller --tokenizer, such as bytes."
        )
    config.vocab_size = max(config.vocab_size, needed)
    ids = {field: getattr(tokenizer, field) for field in _SPECIAL_IDS}
    # The embedding of the pad token is frozen at zero, which must not happen to a token that occurs in the data.
    if ids["pad_token_id"] in (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id):
        ids["pad_token_id"] = None
    for field in ids.keys() - set_by_user:
        setattr(config, field, ids[field])
