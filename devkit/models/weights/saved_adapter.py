"""A peft adapter that a run goes on from: the settings that it implies, and the first values that it gives."""

import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from devkit.config.settings import Settings
from devkit.core.errors import Refusal, summarise
from devkit.models.config.multimodal import leaves_towers_out
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.adapters import (
    PEFT_NAME,
    Adapters,
    adaptable_experts,
    adaptable_layers,
    choose_adapters,
    choose_matrices,
    factors_of,
    import_peft,
    inject_adapters,
    vocabulary_layers,
)
from devkit.models.weights.build import template_of
from devkit.models.weights.init import Weights
from devkit.models.weights.token_rows import vocabulary_tables
from devkit.models.weights.towers import WithTowers

S = TypeVar("S", bound=Settings)

ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_ROWS = "token_adapter.trainable_tokens_delta"  # Despite the name, they replace the base model's rows.
# With these an adapter does more than add scale * B @ A to the base model's weights.
_VARIANTS = """use_dora lora_bias use_qalora use_bdlora alora_invocation_tokens layer_replication arrow_config
    kasa_config monteclora_config"""
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Others, such as PiSSA, change its weights.


@dataclass(frozen=True, kw_only=True)
class SavedAdapter:
    adapters: Adapters
    digest: str
    had_dropout: bool = False
    # A and B, and any whole embedding and head, under the names that a run trains.
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    rows: Mapping[str, Mapping[int, torch.Tensor]] = field(default_factory=dict)  # by the layer and the token

    def first_values(self, spec: ModelSpec) -> Weights:
        """The whole of each weight that the adapter sets. The run may train more tokens than the adapter did."""
        yield from self.weights.items()
        for layer, base in vocabulary_tables(spec).items() if self.rows else ():
            rows = self.rows.get(layer, {})
            if spec.trains_whole_vocabulary:
                table = self.weights.get(f"{layer}.weight", base).to(torch.float32, copy=True)
                for token, row in rows.items():
                    table[token] = row
                yield f"{layer}.weight", table
            for number, tokens in enumerate(spec.token_rows):
                offsets = [rows.get(token, base[token]).float() - base[token] for token in tokens]
                yield f"{layer}.token_rows.{number}", torch.stack(offsets)


def follow_adapter(settings: S) -> S:
    """The settings with all that an adapter says before its model is known. One in --model moves to --adapter."""
    folder = Path(settings.adapter or settings.model).expanduser()
    if not settings.adapter and ((folder / "config.json").is_file() or not (folder / ADAPTER_CONFIG).is_file()):
        return settings
    config = _read_config(folder)
    if not settings.adapter:
        base = config.base_model_name_or_path
        if not base or (base.startswith(("/", ".")) and not Path(base).is_dir()):
            where = f"its base model is not in {base}" if base else "it names no base model"
            raise Refusal(f"{folder} is a LoRA adapter, and {where}. Give --model BASE --adapter {folder}.")
        settings = replace(settings, model=base, adapter=settings.model)
    if settings.lora_rank not in (None, config.r):
        raise _disagreement(folder, f"--lora-rank is {settings.lora_rank}, and its rank is {config.r}")
    tokenizer = settings.tokenizer or (settings.adapter if (folder / "tokenizer_config.json").is_file() else None)
    quantize = settings.quantize or _trained_on(folder)
    return replace(settings, pretrained=True, lora_rank=config.r, tokenizer=tokenizer, quantize=quantize)


def load_adapter(spec: ModelSpec, settings: Settings, earlier: Mapping[str, Any] | None) -> tuple[ModelSpec, Settings]:
    """The spec and the settings with what --adapter holds. `earlier` is as for `resolve_model`."""
    saved = _read(Path(settings.adapter).expanduser(), spec, settings) if settings.adapter else None
    if earlier and "lora" in earlier and earlier["lora"].get("saved_adapter") != (saved and saved.digest):
        began = "from another adapter" if earlier["lora"].get("saved_adapter") else "with new adapters"
        raise Refusal(
            f"The run that is being resumed began {began}. Give it the --model that it began with, or start a new run "
            "with another --out and no --resume."
        )
    if saved is None:
        return spec, settings
    if not earlier and any(".lora_" not in name for name in saved.weights):
        spec = replace(spec, trains_whole_vocabulary=True)
    elif not earlier and saved.rows and not spec.trains_whole_vocabulary:
        spec = replace(spec, token_rows=(tuple(sorted(set().union(*saved.rows.values()))),))
    dropout = ["note: The adapter was trained with dropout. It goes on without."] * saved.had_dropout
    spec = replace(spec, saved_adapter=saved, notes=(*spec.notes, *dropout))
    targets = (*saved.adapters.targets, *saved.adapters.experts)
    return spec, replace(settings, lora_alpha=saved.adapters.alpha, lora_targets=targets)


def _cannot_continue(folder: Path, cause: str) -> Refusal:
    return Refusal(
        f"The adapter in {folder} cannot be trained further: {cause}. Merge it with peft's merge_and_unload, save the "
        "model, and give --model that folder."
    )


def _disagreement(folder: Path, cause: str) -> Refusal:
    return Refusal(
        f"The adapter in {folder} keeps its shape, but {cause}. Drop that flag, or start from a merged model."
    )


def _unreadable(folder: Path, error: Exception) -> Refusal:
    return Refusal(f"The adapter in {folder} cannot be read: {summarise(error)}. Give a folder that peft saved.")


def _read_config(folder: Path) -> Any:
    try:
        fields = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        if fields["peft_type"] != "LORA":
            raise _cannot_continue(folder, f"it is {fields['peft_type']}, and not LoRA")
        config = import_peft().LoraConfig.from_peft_type(**fields)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise _unreadable(folder, error) from None
    variants = [name for name in _VARIANTS.split() if getattr(config, name, None)]
    if config.bias != "none":
        variants.append("bias")
    if config.init_lora_weights not in _KEEP_THE_BASE:
        variants.append("init_lora_weights")
    if variants:
        raise _cannot_continue(folder, f"it has {variants[0]}={getattr(config, variants[0])}")
    return config


def _trained_on(folder: Path) -> Any:
    """The --quantize of the run that exported it."""
    try:
        return (safe_open(folder / ADAPTER_WEIGHTS, "pt").metadata() or {}).get("quantize")
    except (OSError, SafetensorError):
        return None


def read_weights(folder: Path) -> tuple[dict[str, torch.Tensor], str]:
    """The adapter's tensors, and their digest."""
    if not any((folder / name).is_file() for name in (ADAPTER_WEIGHTS, "adapter_model.bin")):
        raise Refusal(f"The adapter in {folder} has no {ADAPTER_WEIGHTS}. Give a folder that peft saved.")
    try:
        stored = import_peft().load_peft_weights(str(folder.absolute()), device="cpu")
    except Exception as error:  # Each format's reader has errors of its own.
        raise _unreadable(folder, error) from None
    stored, digest = {name.removeprefix(PEFT_PREFIX): each for name, each in stored.items()}, xxhash.xxh3_128()
    for name in sorted(stored):
        digest.update(name.encode() + stored[name].float().numpy().tobytes())
    return stored, digest.hexdigest()


def _read(folder: Path, spec: ModelSpec, settings: Settings) -> SavedAdapter:
    config, template = _read_config(folder), template_of(spec)
    stored, digest = read_weights(folder)
    if leaves_towers_out(spec.config):  # An export has each weight under its name in the class with towers too.
        rename = WithTowers(spec.config).rename
        copies = {rename(name) for name in stored if rename(name) != name}
        stored = {name: each for name, each in stored.items() if name not in copies}
    factors = {name: stored.pop(name) for name in list(stored) if ".lora_" in name}
    layers = _load_layers(folder, config, template_of(spec), factors)
    tables, rows = _vocabulary(folder, config, template, stored)

    # rsLoRA is another scale, which another alpha gives too.
    alphas = {name: layer.scaling[PEFT_NAME] * layer.r[PEFT_NAME] for name, layer in layers.items()}
    alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1)
    if settings.lora_alpha not in (None, alpha):
        raise _disagreement(folder, f"--lora-alpha is {settings.lora_alpha:g}, and its alpha is {alpha:g}")
    if settings.lora_targets and choose_matrices(template, settings).keys() != layers.keys():
        raise _disagreement(folder, "--lora-targets names other layers than it adapts")
    adapters = replace(
        choose_adapters(template, replace(settings, lora_alpha=alpha, lora_targets=tuple(layers))),
        ranks={name: layer.r[PEFT_NAME] for name, layer in layers.items() if layer.r[PEFT_NAME] != config.r},
        alphas={name: own for name, own in alphas.items() if not math.isclose(own, alpha)},
    )
    for name, layer in layers.items():
        tables |= zip(adapters.factor_names(name), factors_of(layer), strict=True)
    return SavedAdapter(
        adapters=adapters, digest=digest, had_dropout=bool(config.lora_dropout), weights=tables, rows=rows
    )


def _load_layers(
    folder: Path, config: Any, template: PreTrainedModel, factors: dict[str, torch.Tensor]
) -> dict[str, Any]:
    """peft's layers with their weights. peft knows how transformers has renamed and fused layers since."""
    known = {*adaptable_layers(template), *adaptable_experts(template)}
    kind = template.config.model_type
    try:
        with warnings.catch_warnings(action="ignore"):
            only_factors = replace(config, modules_to_save=None, trainable_token_indices=None, lora_dropout=0.0)
            layers = inject_adapters(only_factors, template)
            factors = {PEFT_PREFIX + name: each for name, each in factors.items()}
            for factor in (factor for layer in layers.values() for factor in (layer.lora_A, layer.lora_B)):
                factor.to_empty(device="cpu")
            missing, unused = import_peft().set_peft_model_state_dict(template, factors)
    except (ValueError, RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise Refusal(
            f"The adapter in {folder} does not fit this {kind} model: {cause}. Check its base model."
        ) from None
    if others := [name for name in layers if name not in known]:
        raise _cannot_continue(folder, f"it adapts {others[0]}, which is neither an expert nor a block's linear layer")
    if unfitting := unused + [name for name in missing if ".lora_" in name]:
        raise Refusal(
            f"The adapter in {folder} does not fit this {kind} model: only one of them has {unfitting[0]}. Check its "
            "base model."
        )
    return layers


def _vocabulary(
    folder: Path, config: Any, template: PreTrainedModel, stored: dict[str, torch.Tensor]
) -> tuple[dict[str, torch.Tensor], dict[str, dict[int, torch.Tensor]]]:
    """The whole weights of the embedding and the head, and single tokens' rows, from all that is not an A or a B."""
    layers, indices, tables, rows = vocabulary_layers(template), config.trainable_token_indices, {}, {}
    (embedding, first), (head, last) = layers.items()
    for name, tensor in stored.items():
        name = name.replace(".token_adapter.base_layer", "")
        layer = name.removesuffix(f".{_ROWS}") if name.endswith(_ROWS) else name.rpartition(".")[0]
        if layer not in layers:
            raise _cannot_continue(folder, f"it has trained {name} whole")
        if name.endswith(_ROWS):
            by_layer = indices if isinstance(indices, dict) else {embedding: indices}
            named = [ids for end, ids in by_layer.items() if f".{layer}".endswith(f".{end}")]
            rows[layer] = dict(zip((named or list(by_layer.values()))[0], tensor, strict=True))
            size = max(max(rows[layer]) + 1, len(layers[layer].weight))
        else:
            tables[name], size = tensor, len(tensor)
        if size != len(layers[layer].weight):
            raise Refusal(
                f"The adapter in {folder} is for a vocabulary of {size} tokens, and the model has "
                f"{len(layers[layer].weight)}. Add --model-set vocab_size={size}."
            )
    if first.weight is last.weight:
        of_embedding, of_head = tables.get(f"{embedding}.weight"), tables.pop(f"{head}.weight", None)
        if of_embedding is None or of_head is None:  # peft trains a copy of each layer in `modules_to_save`.
            is_copy = of_embedding is not None and config.modules_to_save and not config.ensure_weight_tying
            is_tied = of_head is None and not is_copy
        else:
            is_tied = torch.equal(of_embedding, of_head)
        if not is_tied:
            raise _cannot_continue(folder, "it has trained the embedding and the head apart, which the model ties")
    return tables, rows
