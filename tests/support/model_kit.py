"""Minute pretrained models, as they are released: quantised, with towers for images, and with tokenizers."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from devkit.config.settings import Settings
from devkit.lm.build.meta_init import fill_weights
from devkit.models.config.spec import resolve_model
from devkit.models.config.tokenizer import bytes_tokenizer
from devkit.models.weights.build import template_of, whole_model
from devkit.runtime.ties import named_tensors, ties_kept
from tests.support import layouts, plain

_TEXT = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 256, "eos_token_id": 256}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 28, "patch_size": 14}
_WITH_TOWERS = {
    "gemma3": {"text_config": _TEXT, "vision_config": _VISION, "mm_tokens_per_image": 4, "image_token_index": 260},
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral"},
        "vision_config": _VISION | {"model_type": "pixtral"},
    },
    "llama4": {
        "text_config": _TEXT | {"intermediate_size_mlp": 32, "num_local_experts": 2},
        "vision_config": _VISION | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
    "qwen3_5": {
        "text_config": _TEXT | {"layer_types": ["full_attention"]},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    },
}
PROCESSOR = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 28, "width": 28}}


def save(family, folder):
    """One of `layouts.FAMILIES`, or a family with a vision tower. Returns the model."""
    if family in _WITH_TOWERS:
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **_WITH_TOWERS[family]))
    else:
        model = plain.load(layouts.config_of(family), layouts.first_weights(family))
    model.save_pretrained(folder)
    bytes_tokenizer().save_pretrained(folder)
    if family in _WITH_TOWERS:
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return model


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def edit_weights(folder, change):
    weights = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def quantise(folder, dtype, block, suffix):
    """Rounds each block of each layer to `dtype`. Returns the weights that the files then stand for, by their keys."""
    meant = {}

    def change(weights):
        meant.update(weights)
        for key in [key for key in weights if ".layers." in key and weights[key].dim() == 2]:
            weight, (rows, columns) = weights[key], block
            weights[key], meant[key] = torch.empty_like(weight, dtype=dtype), torch.empty_like(weight)
            scales = torch.empty(-(-weight.size(0) // rows), -(-weight.size(1) // columns))
            for row in range(scales.size(0)):
                for column in range(scales.size(1)):
                    place = slice(row * rows, (row + 1) * rows), slice(column * columns, (column + 1) * columns)
                    scales[row, column] = scale = weight[place].abs().max() / 127
                    weights[key][place] = (weight[place] / scale).round().to(dtype)
                    meant[key][place] = weights[key][place].float() * scale
            weights[key + suffix] = scales

    edit_weights(folder, change)
    return meant


def load(folder, **flags):
    """The spec and the model of `--model FOLDER --pretrained`, which --deferred-init must build alike."""
    settings = Settings(model=str(folder), pretrained=True, **flags)
    spec = resolve_model(settings)
    whole, deferred = whole_model(spec, pretrained=True, seed=0), template_of(spec)
    with ties_kept(deferred):
        deferred.to_empty(device="cpu")
    fill_weights(named_tensors(deferred), spec, settings)
    torch.testing.assert_close(named_tensors(deferred), named_tensors(whole), rtol=0, atol=0)
    assert [each.requires_grad for each in deferred.parameters()] == [each.requires_grad for each in whole.parameters()]
    return spec, whole
