"""The config that --model and --model-set name, and the class that transformers builds from it."""

import copy
import difflib
import os
from functools import partial
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.models.config import hub
from devkit.models.config.limits import check_limits, too_nested
from devkit.models.config.overrides import apply_overrides
from devkit.models.config.presets import PRESETS
from devkit.models.config.vocabulary import SPECIAL_IDS


def load_config(settings: Settings) -> Any:
    """Before --model-set."""
    if not (name := repository(settings)):
        preset = PRESETS[settings.model]
        return AutoConfig.for_model(preset.model_type, **copy.deepcopy(preset.fields))

    def from_files(local_files_only: bool) -> Any:
        where = f"the config.json of {name}"
        try:
            check_limits(PreTrainedConfig.get_config_dict(name, local_files_only=local_files_only)[0], where)
        except RecursionError:
            raise too_nested(where) from None
        trusted = settings.trust_remote_code
        return AutoConfig.from_pretrained(name, trust_remote_code=trusted, local_files_only=local_files_only)

    config = hub.load("config", name, from_files, "" if "/" in name else f"The presets are {', '.join(PRESETS)}.")
    if settings.trust_remote_code:
        _fetch_code(config, name)
    return config


def change_config(config: Any, settings: Settings) -> Any:
    config = apply_overrides(config, settings.model_set)
    _require_causal(config, settings.model)
    text = config.get_text_config(decoder=True)
    for field in SPECIAL_IDS:  # a smaller vocabulary leaves the architecture's own ids behind
        if isinstance(token := getattr(text, field, None), int) and token >= text.vocab_size:
            setattr(text, field, None)
    return config


def repository(settings: Settings) -> str | None:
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
            if os.path.isfile(os.path.join(name, "adapter_config.json")):
                fix = "It holds a LoRA adapter. Give the merged model, which a run writes beside it in model/."
            raise Refusal(f"--model {name} has no config.json. {fix}")
    elif os.path.exists(name):
        raise Refusal(f"--model {name} is a file. Give the folder that holds config.json.")
    elif nearest := difflib.get_close_matches(name.lower(), PRESETS, n=1, cutoff=0.75 if "/" not in name else 1):
        raise Refusal(
            f"--model {name} is not a preset. Did you mean {nearest[0]}? The presets are {', '.join(PRESETS)}."
        )
    return name


def auto_class(config: Any) -> Any:
    """Some families have a causal language model only as part of one that also takes images."""
    causal, with_images = AutoModelForCausalLM._model_mapping, AutoModelForImageTextToText._model_mapping
    if not _is_causal(config) and type(config) in with_images and type(config.get_text_config(decoder=True)) in causal:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def model_class(config: Any) -> type | None:
    """None for code that ships with a model, which transformers loads only to build it."""
    classes = auto_class(config)._model_mapping
    return classes.get(type(config), None)


def _is_causal(config: Any) -> bool:
    """The mapping has transformers' own classes, and those given to `AutoModelForCausalLM.register`."""
    return type(config) in AutoModelForCausalLM._model_mapping or "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    )


def _fetch_code(config: Any, name: str) -> None:
    if reference := getattr(config, "auto_map", {}).get("AutoModelForCausalLM"):
        hub.load("code", name, partial(get_class_from_dynamic_module, reference, name))
        if not os.path.isdir(name):  # Given a Hub id, transformers asks the Hub again each time it builds the model.
            config.name_or_path = hub.snapshot_folder(name)


def _require_causal(config: Any, name: str) -> None:
    kind = config.model_type
    has_head = _is_causal(config) or auto_class(config) is not AutoModelForCausalLM
    if not has_head or config.is_encoder_decoder:
        raise Refusal(
            f"--model {name} is a {kind} model, not a causal language model. Choose a decoder, such as Llama, or "
            "give your own class to AutoModelForCausalLM.register."
        )
    # transformers gives such an encoder a causal head, but lets it see the tokens that it is to predict.
    if kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (
        getattr(config, "is_decoder", 0) or getattr(config, "causal", 0)
    ):
        raise Refusal(
            f"--model {name} is a {kind} encoder, not a causal language model. Choose a decoder, or make it one "
            "with --model-set is_decoder=true."
        )
