"""Models that also take images or sound. A run trains their language model, and leaves the rest as it is."""

from transformers import PreTrainedConfig, PreTrainedModel

from devkit.models.config.architecture import model_class
from devkit.models.config.facts import text_config


def other_modalities(config: PreTrainedConfig) -> list[str]:
    """What the model takes besides text, such as ["vision"]."""
    parts = [name.removesuffix("_config") for name in config.sub_configs if getattr(config, name, None) is not None]
    return [part for part in parts if part.startswith(("vision", "audio", "image", "video", "vq"))]


def leaves_towers_out(config: PreTrainedConfig) -> bool:
    """Whether the model has towers, but the class that is trained is its language model alone."""
    text = text_config(config)
    is_alone = text is not config and getattr(model_class(config), "config_class", None) is type(text)
    return is_alone and bool(other_modalities(config))


def describe_modalities(config: PreTrainedConfig, pretrained: bool) -> list[str]:
    if not (parts := " and ".join(other_modalities(config))):
        return []
    if leaves_towers_out(config) and not pretrained:
        return [f"note: Only the language model is built, trained and exported. It has no {parts} tower."]
    return [f"note: Only the language model is trained. The {parts} weights are frozen, and exported as they are."]


def freeze_other_modalities(model: PreTrainedModel) -> PreTrainedModel:
    """The model, with the weights frozen that text never reaches. The optimizer would decay them towards zero."""
    config = model.config
    if not (parts := other_modalities(config)):
        return model
    decoder, embedding = model.get_decoder(), model.get_input_embeddings()
    if text_config(config) is not config and any(part is embedding for part in decoder.modules()):
        used = {id(weight) for part in (decoder, model.get_output_embeddings()) for weight in part.parameters()}
        for weight in model.parameters():
            if id(weight) not in used:
                weight.requires_grad_(False)
    towers = tuple(type(getattr(config, name)) for name in config.sub_configs if name.removesuffix("_config") in parts)
    for module in model.modules():  # Some families keep their towers inside the decoder.
        if type(getattr(module, "config", None)) in towers:
            module.requires_grad_(False)
    return model
