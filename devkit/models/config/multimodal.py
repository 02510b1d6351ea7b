"""Models that also take images or sound. A run trains their language model, and leaves the rest as it is."""

from typing import Any

from devkit.models.config.architecture import model_class


def other_modalities(config: Any) -> list[str]:
    """Such as ["vision"]."""
    parts = [name.removesuffix("_config") for name in config.sub_configs if getattr(config, name, None) is not None]
    return [part for part in parts if part.startswith(("vision", "audio", "image", "video", "vq"))]


def keeps_other_modalities(config: Any) -> bool:
    """For some families, transformers' causal model is the language model alone."""
    text = config.get_text_config(decoder=True)
    language_only = text is not config and getattr(model_class(config), "config_class", None) is type(text)
    return bool(other_modalities(config)) and not language_only


def describe_modalities(config: Any, pretrained: bool) -> list[str]:
    if not (parts := " and ".join(other_modalities(config))):
        return []
    if keeps_other_modalities(config):
        return [f"note: Only the language model is trained. The {parts} weights are frozen, and exported as they are."]
    dropped = f"The {parts} weights are left out" if pretrained else f"The {parts} tower is left out"
    return [
        f"warning: {dropped}: transformers' causal {config.model_type} model is the language model alone. The exported "
        "model takes only text."
    ]


def freeze_other_modalities(model: Any) -> None:
    """Text never reaches these weights. Left to the optimizer, they would decay towards zero."""
    config = model.config
    if not (parts := other_modalities(config)):
        return
    decoder, embedding = model.get_decoder(), model.get_input_embeddings()
    if config.get_text_config(decoder=True) is not config and any(part is embedding for part in decoder.modules()):
        used = {id(weight) for part in (decoder, model.get_output_embeddings()) for weight in part.parameters()}
        for weight in model.parameters():
            if id(weight) not in used:
                weight.requires_grad_(False)
    towers = tuple(type(getattr(config, name)) for name in config.sub_configs if name.removesuffix("_config") in parts)
    for module in model.modules():  # Some families keep their towers inside the decoder.
        if type(getattr(module, "config", None)) in towers:
            module.requires_grad_(False)
