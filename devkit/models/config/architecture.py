"""The config that --model and --model-set name, and the class that transformers builds from it."""

import copy
import difflib
import inspect
import os
from functools import partial

from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from devkit.config.settings import ModelOptions
from devkit.core.errors import Refusal
from devkit.models.config import hub
from devkit.models.config.facts import text_config
from devkit.models.config.limits import check_limits, too_nested
from devkit.models.config.overrides import apply_overrides
from devkit.models.config.presets import PRESETS
from devkit.models.config.vocabulary import SPECIAL_IDS

_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING  # with the classes given to `AutoModelForCausalLM.register`
_WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def load_config(settings: ModelOptions) -> PreTrainedConfig:
    """The config of --model, before --model-set."""
    if not (name := repository(settings)):
        preset = PRESETS[settings.model]
        return AutoConfig.for_model(preset.model_type, **copy.deepcopy(preset.fields))

    def from_files(local_files_only: bool) -> PreTrainedConfig:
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


def change_config(config: PreTrainedConfig, settings: ModelOptions) -> PreTrainedConfig:
    """The config after --model-set. One that is no causal language model is refused."""
    config = apply_overrides(config, settings.model_set)
    _require_causal(config, settings.model)
    text = text_config(config)
    for field in SPECIAL_IDS:  # a smaller vocabulary leaves the architecture's own ids behind
        if isinstance(token := getattr(text, field, None), int) and token >= text.vocab_size:
            setattr(text, field, None)
    return config


def repository(settings: ModelOptions) -> str | None:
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


def auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    """The class that builds the model. Some families have a language model only inside one that also takes images."""
    if config.model_type == "emu3" and config.vocabulary_map:  # Its causal class finds none of a whole model's weights.
        return AutoModelForImageTextToText
    if config.model_type == "nemotron_h_omni":  # transformers does not say where its head is.
        _WITH_IMAGES[type(config)].get_output_embeddings = lambda model: model.language_model.get_output_embeddings()
    is_inside = type(config) in _WITH_IMAGES and type(text_config(config)) in _CAUSAL
    return AutoModelForImageTextToText if is_inside and not _is_causal(config) else AutoModelForCausalLM


def model_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The model's class, or None for code that ships with it, which transformers loads only to build it."""
    return (_CAUSAL if auto_class(config) is AutoModelForCausalLM else _WITH_IMAGES).get(type(config), None)


def _is_causal(config: PreTrainedConfig) -> bool:
    return type(config) in _CAUSAL or "AutoModelForCausalLM" in getattr(config, "auto_map", ())


def _fetch_code(config: PreTrainedConfig, name: str) -> None:
    if reference := getattr(config, "auto_map", {}).get("AutoModelForCausalLM"):
        hub.load("code", name, partial(get_class_from_dynamic_module, reference, name))
        if not os.path.isdir(name):  # Given a Hub id, transformers asks the Hub again each time it builds the model.
            config.name_or_path = hub.snapshot_folder(name)


def _require_causal(config: PreTrainedConfig, name: str) -> None:
    kind = config.model_type
    has_head = _is_causal(config) or auto_class(config) is not AutoModelForCausalLM
    if not has_head or config.is_encoder_decoder:
        raise Refusal(
            f"--model {name} is a {kind} model, not a causal language model. Choose a decoder, such as Llama, or "
            "give your own class to AutoModelForCausalLM.register."
        )
    images = inspect.signature(found.forward).parameters.get("pixel_values") if (found := model_class(config)) else None
    if (
        images and images.default is images.empty
    ) or kind in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        raise Refusal(
            f"--model {name} is a {kind} model, which runs only with an image, and only text can be trained on. "
            "Give the language model that it was built from."
        )
    # transformers gives such an encoder a causal head, but lets it see the tokens that it is to predict.
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (
        getattr(config, "is_decoder", 0) or getattr(config, "causal", 0)
    ):
        raise Refusal(
            f"--model {name} is a {kind} encoder, not a causal language model. Choose a decoder, or make it one "
            "with --model-set is_decoder=true."
        )
