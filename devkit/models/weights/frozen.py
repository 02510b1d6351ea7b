"""Frozen weights in bf16: those that the arithmetic would round at each use, and those that are stored so."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from devkit.models.config.spec import ModelSpec
from devkit.models.weights.adapters import is_router, vocabulary_weights


def narrow_frozen_weights(model: Any, spec: ModelSpec) -> Any:
    """In place. Norms, biases and routers stay fp32: they are small, and are used in fp32."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    narrow = _matrices(model) - tables
    if getattr(spec.config, "dtype", None) == torch.bfloat16:  # Embeddings are looked up, and not multiplied.
        narrow |= tables
    if spec.grown_from:
        narrow -= vocabulary_weights(model)
    needs_fp32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, weight in model.named_parameters():
        if weight in narrow and not any(part in name for part in needs_fp32):
            weight.data = weight.data.to(torch.bfloat16)
    return model


def _matrices(model: nn.Module) -> set[torch.Tensor]:
    found = {weight for name, weight in model.named_parameters() if weight.dim() == 3 and "expert" in name}
    return found | {
        layer.weight
        for parent in model.modules()
        for name, layer in parent.named_children()
        if isinstance(layer, nn.Linear | Conv1D) and not is_router(parent, name)
    }
