"""Limits on a model's config, far above any real one. Beyond them transformers would hang or overflow."""

from devkit.core.errors import Refusal

MOST_NESTING = 32
MOST_LAYERS = 10_000
MOST_FEATURES = 2**28
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
_FEATURES = ("_size", "_dim", "_heads", "_experts", "n_embd", "n_inner", "n_head", "d_model")
_NOT_FEATURES = ("window", "chunk", "ngram", "hash", "cache")  # They size no layer, and some are huge on purpose.


def too_nested(where: str) -> Refusal:
    return Refusal(f"{where} is nested more than {MOST_NESTING} deep, which no model's config is. Check it.")


def check_limits(value: object, where: str, name: str = "", depth: int = 0) -> None:
    """Refuse a config, or its field `name`, that is beyond the limits. `value` is JSON."""
    if depth > MOST_NESTING:
        raise too_nested(where)
    if isinstance(value, dict):
        for key, inner in value.items():
            check_limits(inner, where, key, depth + 1)
    elif isinstance(value, list):
        for inner in value:
            check_limits(inner, where, "", depth + 1)
    elif isinstance(value, int | float):
        is_width = name.endswith(_FEATURES) and not any(word in name for word in _NOT_FEATURES)
        most = MOST_LAYERS if name in _LAYERS else MOST_FEATURES
        if (name in _LAYERS or is_width) and value > most:
            raise Refusal(f"In {where}, {name} is {value:,}, which no memory would hold. Give at most {most:,}.")
