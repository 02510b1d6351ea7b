"""The class with towers, for a family whose language model transformers builds, and a run trains, alone."""

import copy

import torch
from transformers import AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from devkit.models.weights.adapters import vocabulary_layers
from devkit.models.weights.build import empty_model


class WithTowers:
    def __init__(self, config: PreTrainedConfig) -> None:
        with torch.device("meta"):
            self.template: PreTrainedModel = AutoModelForImageTextToText.from_config(
                copy.deepcopy(config), dtype=torch.float32
            )
        (alone, head_alone), (inside, head_inside) = map(vocabulary_layers, (empty_model(config), self.template))
        # The decoder is what holds the embedding.
        self._prefixes = {head_alone: head_inside, alone.rpartition(".")[0]: inside.rpartition(".")[0]}

    def rename(self, name: str) -> str:
        """The name in this class of a layer or a weight of the language model."""
        for old, new in self._prefixes.items():
            if f"{name}.".startswith(f"{old}."):
                return new + name.removeprefix(old)
        return name
