"""Gives weights to a model that was sharded on the meta device. No rank holds more than its share and a few blocks."""

from collections.abc import Mapping

import torch

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.fingerprint import sample_weight
from devkit.core.shards import local, local_region, plain
from devkit.lm.lora.adapters import is_adapter
from devkit.lm.nf4.packed import PackedWeight
from devkit.lm.plans.plan import from_transformers
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.build import pretrained_weights, template_of
from devkit.models.weights.init import IncompleteInitialisation, fresh_weights, require_no_stray_tensors
from devkit.runtime.runtime import Runtime


@torch.no_grad()
def fill_weights(
    tensors: Mapping[str, torch.Tensor | PackedWeight], spec: ModelSpec, settings: Settings, rt: Runtime | None = None
) -> dict[str, list[float]]:
    """Write this rank's part of each tensor. With `rt` the ranks share the work, and all must call it.

    Returns samples of some matrices. Those of all ranks together make the fingerprint.
    """
    template = template_of(spec)
    shapes = template.state_dict()
    trained = {name for name, weight in template.named_parameters() if weight.requires_grad}

    def wanted(name: str) -> bool:
        return any(key in tensors for key in from_transformers(spec.config, {name: shapes.get(name, torch.empty(0))}))

    if settings.pretrained:
        source = pretrained_weights(template, spec, wanted)
    else:
        source = fresh_weights(template, settings.seed, wanted, rt)
    unfilled, samples = {name: tensor for name, tensor in tensors.items() if not is_adapter(name)}, {}
    try:
        require_no_stray_tensors(template)
        for stored_name, stored in source:
            for name, whole in from_transformers(spec.config, {stored_name: stored}).items():
                if isinstance(tensor := unfilled.pop(name, None), PackedWeight):
                    tensor.fill(whole)
                elif tensor is not None:
                    local(plain(tensor)).copy_(whole[local_region(tensor)])
                # A weight that came to the device from another rank is sampled there.
                if stored_name in trained and whole.dim() >= 2 and whole.device.type == "cpu":
                    samples[name] = sample_weight(whole)
        if unfilled:
            raise IncompleteInitialisation(next(iter(unfilled)))
    except IncompleteInitialisation as unset:
        flag, fix = ("--quantize", "Drop it") if settings.quantize else ("--deferred-init", "Use --no-deferred-init")
        raise Refusal(
            f"{flag} cannot build {spec.config.model_type}, because only its constructor sets {unset}. {fix}."
        ) from None
    return samples
