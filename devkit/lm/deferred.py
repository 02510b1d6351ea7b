"""Gives weights to a model that was sharded on the meta device. No rank holds more than one block of them whole."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.fingerprint import sample_weight
from devkit.core.shards import local, local_region, plain
from devkit.lm.gpt2 import from_transformers
from devkit.models.build import empty_model
from devkit.models.fresh import IncompleteInitialisation, fresh_buffers, fresh_weights
from devkit.models.spec import ModelSpec
from devkit.models.stored import stored_weights


@torch.no_grad()
def fill_weights(tensors: Mapping[str, torch.Tensor], spec: ModelSpec, settings: Settings) -> dict[str, list[float]]:
    """Write this rank's part of each tensor. Returns samples of the matrices, for the fingerprint."""
    template = empty_model(spec.config, spec.trust_remote_code)
    shapes = template.state_dict()

    def wanted(name: str) -> bool:
        return any(key in tensors for key in from_transformers(spec.config, {name: shapes.get(name, torch.empty(0))}))

    source: Any = fresh_weights(template, settings.seed, wanted)
    if settings.pretrained:
        source = itertools.chain(fresh_buffers(template), stored_weights(template, spec, wanted))
    unfilled, samples = dict(tensors), {}
    try:
        for stored_name, stored in source:
            for name, whole in from_transformers(spec.config, {stored_name: stored}).items():
                if (tensor := unfilled.pop(name, None)) is not None:
                    local(plain(tensor)).copy_(whole[local_region(tensor)])
                    if tensor.requires_grad and whole.dim() >= 2:
                        samples[name] = sample_weight(whole)
        if unfilled:
            raise IncompleteInitialisation(next(iter(unfilled)))
    except IncompleteInitialisation as unset:
        raise Refusal(
            f"--deferred-init cannot build {spec.config.model_type}, because only its constructor sets {unset}. "
            "Use --no-deferred-init."
        ) from None
    return samples
