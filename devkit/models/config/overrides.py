"""--model-set: changing fields of a transformers config, so that the fields derived from them follow."""

import copy
import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from transformers import PreTrainedConfig

from devkit.core.errors import Refusal, did_you_mean
from devkit.models.config.facts import experts_per_layer, experts_per_token, layer_configs, text_config
from devkit.models.config.limits import check_limits, too_nested

_PYTHON_WORDS = {"true": True, "false": False, "none": None}
_NOT_ARCHITECTURE = ("model_type", "transformers_version", "_name_or_path")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


def apply_overrides(config: PreTrainedConfig, items: Sequence[str]) -> PreTrainedConfig:
    """A new config with each KEY=VALUE set. A dotted key reaches into a dictionary or a nested config."""
    if not items:
        return config
    try:
        changed = _rebuilt(config, dict(map(_parse, items)))
        _check_sizes(next(iter(layer_configs(changed)), text_config(changed)))
    except Refusal:
        raise
    except Exception as error:  # each config class validates its fields in its own way
        detail = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise Refusal(f"--model-set {' '.join(items)} is not a valid {config.model_type} model: {detail}.") from error
    changed.name_or_path = config.name_or_path
    return changed


def overridden_fields(items: Sequence[str]) -> set[str]:
    """The last part of each KEY."""
    return {item.partition("=")[0].strip().rpartition(".")[2] for item in items}


def _parse(item: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in item.partition("="))
    if not (key and equals):
        raise Refusal(f"--model-set {item} is not KEY=VALUE. Write it like num_hidden_layers=2.")
    try:
        value = _read_value(text)
    except RecursionError:
        raise too_nested(f"--model-set {key}") from None
    check_limits(value, f"--model-set {key[:80]}", key.rpartition(".")[2], depth=key.count("."))
    return key, value


def _read_value(text: str) -> Any:
    for convert in (json.loads, int, float):
        with suppress(ValueError):
            return convert(text)
    return _PYTHON_WORDS.get(text.lower(), text)


def _rebuilt(config: PreTrainedConfig, changes: dict[str, Any]) -> PreTrainedConfig:
    original = {key: value for key, value in config.to_dict().items() if key not in _NOT_ARCHITECTURE}
    fields, nested = _independent_fields(type(config), original), dict[str, dict[str, Any]]()
    if "n_routed_experts" in original and "router_aux_loss_coef" not in original:
        original.setdefault("aux_loss_alpha", 0.0)  # DeepSeek's own configs have it, and transformers' leave it out.
    given = set()
    for key, value in changes.items():
        name, _, inner = _full_name(config, original, key).partition(".")
        given.add(name)
        if inner:
            nested.setdefault(name, {})[inner] = value
        else:
            fields[name] = _like(original[name], value, key)
    for name, inner_changes in nested.items():
        if name in config.sub_configs:
            fields[name] = _rebuilt(getattr(config, name), inner_changes).to_dict()
        else:
            fields[name] = _changed_dictionary(original[name], inner_changes, name)
    layers = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if layers in given:  # a list with an entry for each layer keeps its pattern
        for name, value in fields.items():
            if name not in given and "layer" in name and isinstance(value, list) and len(value) == original[layers]:
                fields[name] = list(itertools.islice(itertools.cycle(value), fields[layers]))
    return type(config)(**fields)


def _independent_fields(config_class: type, original: dict[str, Any]) -> dict[str, Any]:
    """The fields that the class does not work out to the same value by itself, as it may head_dim or layer_types."""
    fields = copy.deepcopy(original)
    for name, value in original.items():
        # A field with a default of its own is not derived, and trying each would be slow.
        if value is not None and getattr(config_class, name, None) is None:
            others = {key: other for key, other in fields.items() if key != name}
            with suppress(Exception):
                if config_class(**copy.deepcopy(others)).to_dict().get(name) == value:
                    fields = others
    return fields


def _full_name(config: PreTrainedConfig, original: dict[str, Any], key: str) -> str:
    first, dot, rest = key.partition(".")
    if (name := config.attribute_map.get(first, first)) in original:
        return name + dot + rest
    inner = {
        field: f"{parent}.{field}"
        for parent in ("rope_parameters", "text_config")
        if isinstance(original.get(parent), dict)
        for field in original[parent]
    }
    if first in inner:
        return inner[first] + dot + rest
    nearest = did_you_mean(first, [*original, *config.attribute_map, *inner])
    raise Refusal(f"--model-set {key}: a {config.model_type} config has no such field. {nearest}")


def _changed_dictionary(original: Any, changes: dict[str, Any], path: str) -> dict[str, Any]:
    changed = copy.deepcopy(original)
    for key, value in changes.items():
        name, _, inner = key.partition(".")
        if not isinstance(original, dict) or name not in original:
            raise Refusal(
                f"--model-set {path}.{key}: {path} has no such field. To add one, give all of {path} as JSON."
            )
        if inner:
            changed[name] = _changed_dictionary(changed[name], {inner: value}, f"{path}.{name}")
        else:
            changed[name] = _like(original[name], value, f"{path}.{key}")
    return changed


def _like(old: Any, new: Any, key: str) -> Any:
    """The new value in the old one's kind, where a mismatch would go unnoticed or be refused needlessly."""
    if isinstance(old, int | float) and isinstance(new, str):
        raise Refusal(f"--model-set {key}={new}: this field is now {json.dumps(old)}. Give a value of the same kind.")
    return float(new) if type(old) is float and type(new) is int else new


def _check_sizes(config: PreTrainedConfig) -> None:
    """Raise for mistakes that transformers lets through until the first forward pass."""
    sizes = {name: size for name in _SIZES if isinstance(size := getattr(config, name, None), int)}
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1, not {size}")
    for name, rate in vars(config).items():
        if name.endswith(("dropout", "pdrop", "dropout_prob")) and isinstance(rate, int | float) and not 0 <= rate < 1:
            raise ValueError(f"{name} must be from 0 to below 1, not {rate}")
    heads, kv_heads = sizes.get("num_attention_heads", 1), sizes.get("num_key_value_heads", 1)
    if heads % kv_heads:
        raise ValueError(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})")
    experts, top_k = experts_per_layer(config), experts_per_token(config)
    if experts and not 1 <= top_k <= experts:
        raise ValueError(f"num_experts_per_tok must be from 1 to the number of experts ({experts}), not {top_k}")
    if "head_dim" not in sizes and sizes.get("hidden_size", 0) % heads:
        raise ValueError(f"hidden_size ({config.hidden_size}) must be a multiple of num_attention_heads ({heads})")
    if getattr(config, "rope_parameters", None) and sizes.get("head_dim", 0) % 2:
        raise ValueError(f"rotary embeddings need an even head_dim, not {config.head_dim}")
