"""Trains a few tokens' rows of a frozen embedding and head, as offsets that start at zero.

Like an adapter, they are whole on each tensor-parallel rank. No gradient of a table's size is ever made.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from devkit.models.config.spec import ModelSpec
from devkit.models.weights.adapters import vocabulary_layers

_ALIGNMENT = 16  # of the head's width, for a GPU's matrix multiply


class TokenRows(nn.ParameterList):
    """An offset for each of `ids`. Those that a later launch has added are a weight of their own."""

    def __init__(self, spec: ModelSpec, table: torch.Tensor, device: torch.device) -> None:
        super().__init__(torch.zeros(len(ids), table.size(1), device=table.device) for ids in spec.token_rows)
        self.ids = torch.tensor(spec.token_ids, device=device)

    def offsets(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.cat(list(self)).to(dtype)


def add_token_rows(model: PreTrainedModel, spec: ModelSpec, device: torch.device) -> None:
    """Give the whole model's embedding and head their offsets. A tied head shares the embedding's offsets."""
    by_table: dict[torch.Tensor, TokenRows] = {}
    for layer in vocabulary_layers(model).values():
        layer.add_module("token_rows", by_table.setdefault(layer.weight, TokenRows(spec, layer.weight, device)))
    model.get_input_embeddings().register_forward_hook(_add_to_embeddings)


def hook_head(model: PreTrainedModel) -> None:
    """Have the model's own head add the offsets too. Call it once the loss is chosen, which a hook would rule out."""
    if hasattr(head := model.get_output_embeddings(), "token_rows"):
        head.register_forward_hook(_add_to_logits)


def with_token_rows(
    head: Any, hidden: torch.Tensor, weight: torch.Tensor, first_token: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The hidden states and this rank's part of the head, with more features, so that their product has the offsets.

    A new feature holds one token's change of logit, and its column of the weight is 1 in that token's row alone.
    """
    if not hasattr(head, "token_rows"):
        return hidden, weight
    ids, spare = head.token_rows.ids, -(hidden.size(-1) + len(head.token_rows.ids)) % _ALIGNMENT
    changes = F.linear(hidden, head.token_rows.offsets(hidden.dtype)).to(hidden.dtype)
    columns = torch.arange(first_token, first_token + len(weight), device=ids.device).unsqueeze(1) == ids
    return (
        torch.cat([hidden, F.pad(changes, (0, spare))], -1),
        torch.cat([weight.to(dtype), F.pad(columns.to(dtype), (0, spare))], 1),
    )


def _add_to_embeddings(layer: Any, args: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    # A product, because the gradient of a lookup adds with atomics, which do not repeat.
    is_token = (args[0].unsqueeze(-1) == layer.token_rows.ids).float()
    with torch.autocast(output.device.type, enabled=False):
        offsets = is_token @ layer.token_rows.offsets(torch.float32) * getattr(layer, "embed_scale", 1)
    return (output + offsets).to(output.dtype)


def _add_to_logits(head: Any, args: tuple[torch.Tensor, ...], logits: torch.Tensor) -> torch.Tensor:
    changes = F.linear(args[0], head.token_rows.offsets(args[0].dtype))
    return logits.index_add(-1, head.token_rows.ids, changes.to(logits.dtype))
