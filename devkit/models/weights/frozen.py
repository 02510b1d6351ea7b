"""Frozen weights in bf16: those that the arithmetic would round at each use, and those that are stored so."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from devkit.models import private
from devkit.models.config.facts import expert_matrices, is_router
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.adapters import vocabulary_weights


def downcast_frozen_weights(model: PreTrainedModel, spec: ModelSpec) -> PreTrainedModel:
    """The model, downcast in place. Norms, biases and routers stay fp32: they are small, and are used in fp32."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    downcast = _matrices(model) - tables
    if getattr(spec.config, "dtype", None) == torch.bfloat16:  # Embeddings are looked up, and not multiplied.
        downcast |= tables
    if spec.trains_whole_vocabulary:
        downcast -= vocabulary_weights(model)
    for name, weight in model.named_parameters():
        if weight in downcast and not any(part in name for part in private.fp32_modules(model)):
            weight.data = weight.data.to(torch.bfloat16)
    return model


def _matrices(model: nn.Module) -> set[torch.Tensor]:
    return set(expert_matrices(model)) | {
        layer.weight
        for parent in model.modules()
        for name, layer in parent.named_children()
        if isinstance(layer, nn.Linear | Conv1D) and not is_router(parent, name)
    }
