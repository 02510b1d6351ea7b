"""A LoRA run's checkpoint holds only what was trained. From it come peft's folder, and the merged weights."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig

from devkit.core.errors import Refusal
from devkit.lm.nf4.layers import packed_names
from devkit.lm.plans.plan import from_transformers
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.models.config.facts import text_config
from devkit.models.config.hub import lasting_name, weights_folder
from devkit.models.config.overrides import overridden_fields
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.adapters import PEFT_NAME, Adapters
from devkit.models.weights.build import empty_model
from devkit.models.weights.init import Weights
from devkit.models.weights.load import stored_weights
from devkit.models.weights.nf4 import round_to_nf4
from devkit.models.weights.saved_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX
from devkit.models.weights.token_rows import vocabulary_tables
from devkit.models.weights.towers import WithTowers
from devkit.models.weights.weight_files import WeightFiles

CHANGED_BASE = "base"  # in an adapter's folder: the base model as --model-set changed it
_BASE_ROWS = "lora/base_rows.safetensors"  # in a checkpoint: what the trained tokens' offsets are added to
_NOT_IN_INFERENCE = re.compile(r".*(drop|loss|jitter).*|output_router_logits|use_cache|vocab_size")  # peft resizes.


def lora_record(checkpoint: Checkpoint) -> dict[str, Any] | None:
    return checkpoint.manifest["model"].get("lora")


def lora_files(spec: ModelSpec) -> dict[str, bytes]:
    """What a checkpoint needs to give peft's folder without the base model."""
    if not spec.token_rows:
        return {}
    rows = {name: table[spec.token_ids].float() for name, table in vocabulary_tables(spec).items()}
    return {_BASE_ROWS: safetensors.torch.save(rows)}


def save_adapter(
    checkpoint: Checkpoint, trained: Mapping[str, torch.Tensor], folder: Path, base: str, towers: WithTowers | None
) -> None:
    """Write peft's two files, which name `base` as their model."""
    record = checkpoint.manifest["model"]["lora"]
    adapters = Adapters(**record["adapters"])
    config = adapters.peft_config(base)
    # An embedding that was trained whole goes under its own name, as peft saves one that was resized.
    weights = {name: tensor for name, tensor in adapters.to_peft(trained).items() if ".token_rows." not in name}
    ids, rows = _token_rows(checkpoint, trained)
    weights |= {f"{layer}.token_adapter.trainable_tokens_delta": values for layer, values in rows.items()}
    # peft looks for the end of a name, and here that must be the same in each class that the adapter serves.
    config.trainable_token_indices = {name.rpartition(".")[2] if towers else name: ids for name in rows} or None
    if towers:  # peft passes over the names of the other class, with towers or without.
        weights |= {towers.rename(name): tensor.clone() for name, tensor in weights.items()}
        stacks = [*adapters.experts, *map(towers.rename, adapters.experts)]
        layers = [name.removesuffix(".lora_A.weight") for name in trained if name.endswith(".lora_A.weight")]
        layers = [name for layer in layers if not layer.endswith("_lora") for name in (layer, towers.rename(layer))]
        config.target_modules, config.target_parameters = "|".join(map(re.escape, layers)) or [], stacks or None
        for pattern in (config.rank_pattern, config.alpha_pattern):
            pattern |= {towers.rename(name): value for name, value in pattern.items()}
    config.inference_mode = True
    config.save_pretrained(folder)
    weights = {PEFT_PREFIX + name: tensor for name, tensor in weights.items()}
    trained_on = {"quantize": record["quantize"]} if record.get("quantize") else {}  # for --model ADAPTER
    safetensors.torch.save_file(weights, folder / ADAPTER_WEIGHTS, {"format": "pt"} | trained_on)


def changes_the_base(checkpoint: Checkpoint) -> bool:
    """Whether --model-set has changed what the base model computes, which peft's files have no place for."""
    return not all(map(_NOT_IN_INFERENCE.fullmatch, overridden_fields(checkpoint.manifest["settings"]["model_set"])))


def save_changed_base(checkpoint: Checkpoint, config_file: Path, folder: Path, base: str | None) -> None:
    """Write a model with the run's config, whose other files are links to the base model's."""
    record, config = checkpoint.manifest["model"]["lora"], json.loads(config_file.read_bytes())
    if record["quantisation"]:
        config["quantization_config"] = record["quantisation"]
    if record["grown_from"]:
        (config.get("text_config") or config)["vocab_size"] = record["grown_from"]
    folder.mkdir()
    (folder / config_file.name).write_text(json.dumps(config, indent=2))
    for file in Path(weights_folder(checked_base(checkpoint, base))).iterdir():
        if file.is_file() and file.name != config_file.name:
            (folder / file.name).symlink_to(file)


def adapter_is_whole(folder: Path, checkpoint: Checkpoint) -> bool:
    try:
        config, base = json.loads((folder / ADAPTER_CONFIG).read_bytes()), folder / CHANGED_BASE
        if changes_the_base(checkpoint):  # It is named by its path and made of links, so a move breaks it.
            is_own = base.samefile(config.get("base_model_name_or_path") or "")
            if not (is_own and all(file.exists() for file in (base / "config.json", *base.iterdir()))):
                return False
        return bool(safe_open(folder / ADAPTER_WEIGHTS, "pt").keys())
    except (OSError, ValueError, SafetensorError):
        return False


def merged_weights(checkpoint: Checkpoint, trained: Mapping[str, torch.Tensor], base: ModelSpec) -> Weights:
    """The base model's weights as the run saw them, under transformers' names, with the adapters added in fp32."""
    record = checkpoint.manifest["model"]["lora"]
    adapted, template = (empty_model(base.config, base.trust_remote_code) for _ in range(2))
    adapters, quantised = Adapters(**record["adapters"]), packed_names(base) if record.get("quantize") else ()
    layers = adapters.peft_layers(adapted)
    empties, (ids, rows) = template.state_dict(), _token_rows(checkpoint, trained)
    for name, tensor in stored_weights(template, base):
        tensor, owner = trained.get(name, tensor).to(empties[name].dtype, copy=True), name.removesuffix(".weight")
        for part, view in from_transformers(base.config, {name: tensor}).items():
            if part in quantised:
                round_to_nf4(view)
        if layer := layers.get(owner):
            down, up = (trained[factor] for factor in adapters.factor_names(owner))
            is_transposed = layer.fan_in_fan_out or getattr(layer.get_base_layer(), "is_transposed", False)
            (tensor.mT if is_transposed else tensor).add_((up @ down).mul_(layer.scaling[PEFT_NAME]))
        if owner in rows:
            tensor[ids] = rows[owner]
        yield name, tensor


def _token_rows(checkpoint: Checkpoint, trained: Mapping[str, torch.Tensor]) -> tuple[list[int], dict[str, Any]]:
    """The tokens that have trained rows, and those rows by their layers' names."""
    groups = checkpoint.manifest["model"]["lora"].get("token_rows")
    rows = safetensors.torch.load_file(checkpoint.path / _BASE_ROWS) if groups else {}
    for layer in rows:
        rows[layer] = rows[layer] + torch.cat([trained[f"{layer}.token_rows.{n}"] for n in range(len(groups))])
    return [token for group in groups or () for token in group], rows


def base_spec(checkpoint: Checkpoint, config: PreTrainedConfig, trust_remote_code: bool, base: str | None) -> ModelSpec:
    """How to read the weights that the run began with."""
    record = lora_record(checkpoint) or checkpoint.manifest["model"].get("towers", {})
    stored: dict[str, Any] = {name: record.get(name) for name in ("quantisation", "grown_from")}
    source = checked_base(checkpoint, base)
    return ModelSpec(config, None, source, trust_remote_code, text_config(config).vocab_size, None, **stored)


def checked_base(checkpoint: Checkpoint, base: str | None) -> str:
    """The name of the model that the run began with. `base` is where it is now, if not where the run found it."""
    model = checkpoint.manifest["model"]
    record = lora_record(checkpoint) or model.get("towers", {})
    source = lasting_name(base or record.get("base") or checkpoint.manifest["settings"]["model"])
    needs = f"{checkpoint.path} " + ("holds LoRA adapters for" if "lora" in model else "takes its towers from")
    fix = "Say where that model is: `devkit checkpoint export CHECKPOINT FOLDER --base HUB_ID|FOLDER`."
    if Path(source).is_absolute() and not Path(source).is_dir():
        raise Refusal(f"{needs} the model in {source}, which is not there. {fix}")
    if (digest := model.get("weights_digest")) and not WeightFiles(source).has_digest(digest):
        raise Refusal(f"{needs} a model with other weights than {source} has. {fix}")
    return source
