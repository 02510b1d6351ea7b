"""A LoRA run's checkpoint holds only what was trained. From it come peft's folder, and the merged weights."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedConfig

from devkit.core.errors import Refusal
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.models.config.facts import text_config
from devkit.models.config.hub import lasting_name
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.adapters import PEFT_NAME, Adapters
from devkit.models.weights.build import empty_model
from devkit.models.weights.load import stored_weights
from devkit.models.weights.weight_files import WeightFiles

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."


def lora_record(checkpoint: Checkpoint) -> dict[str, Any] | None:
    return checkpoint.manifest["model"].get("lora")


def save_adapter(checkpoint: Checkpoint, trained: Mapping[str, torch.Tensor], folder: Path, base: str | None) -> None:
    """Write peft's two files. `base` is where the base model is now, if not where the run found it."""
    record = checkpoint.manifest["model"]["lora"]
    source = _checked_base(checkpoint, lasting_name(base)) if base else lasting_name(record["base"])
    config = Adapters(**record["adapters"]).peft_config(source)
    config.inference_mode = True
    config.save_pretrained(folder)
    # An embedding that was trained whole goes under its own name, as peft saves one that was resized.
    weights = {_PEFT_PREFIX + name: tensor for name, tensor in trained.items()}
    save_file(weights, folder / ADAPTER_WEIGHTS, {"format": "pt"})


def adapter_is_whole(folder: Path) -> bool:
    try:
        json.loads((folder / ADAPTER_CONFIG).read_bytes())
        return bool(safe_open(folder / ADAPTER_WEIGHTS, "pt").keys())
    except (OSError, ValueError, SafetensorError):
        return False


def merged_weights(
    checkpoint: Checkpoint,
    trained: Mapping[str, torch.Tensor],
    config: PreTrainedConfig,
    trust_remote_code: bool,
    base: str | None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """The base model's weights one at a time, under transformers' names, with the adapters added in fp32."""
    record = checkpoint.manifest["model"]["lora"]
    source = _checked_base(checkpoint, lasting_name(base or record["base"]))
    vocabulary = text_config(config).vocab_size
    stored = {"quantisation": record["quantisation"], "grown_from": record["grown_from"]}
    spec = ModelSpec(config, None, source, trust_remote_code, vocabulary, None, **stored)
    layers = Adapters(**record["adapters"]).peft_layers(empty_model(config, trust_remote_code))
    for name, layer in layers.items():
        for factor in ("lora_A", "lora_B"):
            getattr(layer, factor)[PEFT_NAME].weight = nn.Parameter(trained[f"{name}.{factor}.weight"], False)
    template = empty_model(config, trust_remote_code)
    empties = template.state_dict()
    for name, tensor in stored_weights(template, spec):
        tensor = trained.get(name, tensor).to(empties[name].dtype, copy=True)
        if layer := layers.get(name.removesuffix(".weight")):
            tensor += layer.get_delta_weight(PEFT_NAME)
        yield name, tensor


def _checked_base(checkpoint: Checkpoint, source: str) -> str:
    fix = "Say where that model is: `devkit checkpoint export CHECKPOINT FOLDER --base HUB_ID|FOLDER`."
    if Path(source).is_absolute() and not Path(source).is_dir():
        raise Refusal(f"{checkpoint.path} holds LoRA adapters for the model in {source}, which is not there. {fix}")
    if WeightFiles(source).digest() != checkpoint.manifest["model"]["weights_digest"]:
        raise Refusal(f"{checkpoint.path} holds LoRA adapters for a model with other weights than {source} has. {fix}")
    return source
