"""Builds a transformers model in fp32, with or without its weights."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from devkit.core.errors import Refusal
from devkit.core.seeds import derive_seed
from devkit.models.fresh import IncompleteInitialisation, fresh_weights
from devkit.models.hub import weights_folder
from devkit.models.spec import ModelSpec
from devkit.runtime.ties import assign_tensor, named_tensors, tied_names, ties_kept


def _construct(config: Any, trust_remote_code: bool) -> Any:
    try:
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code
        )
    except (KeyError, TypeError) as error:
        raise Refusal(
            f"transformers cannot build this {config.model_type} model: {error!r}. Check the values in its config "
            "and in --model-set."
        ) from error


def empty_model(config: Any, trust_remote_code: bool = False) -> Any:
    """The model on the meta device: shapes, and no memory."""
    with torch.device("meta"):
        return _construct(config, trust_remote_code)


def whole_model(spec: ModelSpec, *, pretrained: bool, seed: int) -> Any:
    """The model with all its weights, in host memory."""
    if pretrained:
        return _load_pretrained(spec)
    model = empty_model(spec.config, spec.trust_remote_code)
    try:
        weights = dict(fresh_weights(empty_model(spec.config, spec.trust_remote_code), seed))
    except IncompleteInitialisation:
        # Its constructor does part of the work, so it has to run whole. The result still depends on the seed alone.
        torch.default_generator.manual_seed(derive_seed(seed, "model"))
        return _construct(spec.config, spec.trust_remote_code)
    with ties_kept(model):
        for name, empty in named_tensors(model).items():
            tensor = weights[name]
            assign_tensor(
                model, name, nn.Parameter(tensor, empty.requires_grad) if isinstance(empty, nn.Parameter) else tensor
            )
    return model


def _load_pretrained(spec: ModelSpec) -> Any:
    options = {"dtype": torch.float32, "trust_remote_code": spec.trust_remote_code, "ignore_mismatched_sizes": True}
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            weights_folder(str(spec.source)), config=copy.deepcopy(spec.config), output_loading_info=True, **options
        )
    except Exception as error:
        raise unreadable_weights(spec, error) from error
    # transformers would fill these with random numbers and go on.
    if lacking := sorted(report["missing_keys"]) + sorted(key for key, *_ in report["mismatched_keys"]):
        raise unfitting_weights(spec, lacking)
    ties = tied_names(model)
    if untied := [names for names in tied_names(empty_model(spec.config, spec.trust_remote_code)) if names not in ties]:
        raise untied_weights(spec, untied[0])
    return model.train()


def untied_weights(spec: ModelSpec, names: list[str]) -> Refusal:
    return Refusal(
        f"The config of {spec.source} ties {' to '.join(names)}, but its files hold different values for them. "
        "Use --model-set tie_word_embeddings=false."
    )


def unreadable_weights(spec: ModelSpec, error: Exception) -> Refusal:
    cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
    return Refusal(f"The weights of {spec.source} cannot be loaded: {cause}. Check them, or drop --pretrained.")


def unfitting_weights(spec: ModelSpec, names: list[str], advice: str = "") -> Refusal:
    return Refusal(
        f"The weights of {spec.source} do not fit the model: {len(names)} are missing or have another shape, such as "
        f"{names[0]}. Drop --pretrained, or the --model-set that changes the shapes{advice}."
    )
