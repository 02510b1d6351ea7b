"""Pretrained weights one at a time, under the model's names and in its shapes, so that a rank reads only its part."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from devkit.core.errors import Refusal
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.weight_files import WeightFiles
from devkit.runtime.ties import tied_names


@dataclass
class _Origin:
    """Where a weight is stored: under one key, or under several that transformers joins, as it does experts."""

    first_name: str
    converter: Any = None
    keys: dict[str, str | None] = field(default_factory=dict)  # each with the converter's pattern that it matches

    @property
    def names(self) -> list[str]:
        if self.converter is None:
            return [self.first_name]
        targets = self.converter.target_patterns
        return [self.first_name.replace(targets[0], target) for target in targets]


def stored_weights(
    template: PreTrainedModel, spec: ModelSpec, wanted: Callable[[str], bool] = lambda name: True
) -> Iterator[tuple[str, torch.Tensor]]:
    """The saved tensors of `template`, a model on the meta device. A tied one comes under its first name."""
    files, empties = WeightFiles(str(spec.source)), template.state_dict()
    origins = _find_origins(template, files.keys())
    groups = {names[0]: names for names in tied_names(template)}
    aliases = {name for names in groups.values() for name in names[1:]}
    places = {
        name: [alias for alias in groups.get(name, [name]) if alias in origins]
        for name in empties
        if name not in aliases
    }
    if lacking := [name for name, found in places.items() if not found]:
        raise unfitting_weights(spec, lacking)
    read = partial(files.read_dequantised, quantisation=spec.quantisation)
    for name in filter(wanted, places):
        tensor, *others = (_assemble(template, origins[alias], read)[alias] for alias in places[name])
        if not all(torch.equal(other, tensor) for other in others):
            raise untied_weights(spec, groups[name])
        is_conv1d = isinstance(template.get_submodule(name.rpartition(".")[0]), Conv1D)
        if is_conv1d and files.is_from_bitsandbytes(next(iter(origins[places[name][0]].keys))):
            tensor = tensor.T.contiguous()  # It has turned the layer into a linear one.
        if tensor.shape[:1] == (spec.grown_from,) and empties[name].shape == (spec.vocab_size, *tensor.shape[1:]):
            tensor = _grown(tensor, spec.vocab_size)
        if tensor.shape != empties[name].shape:
            raise unfitting_weights(spec, [name])
        yield name, tensor


def _find_origins(template: PreTrainedModel, keys: list[str]) -> dict[str, _Origin]:
    """Each weight's keys in the files, by the rules with which `from_pretrained` renames and joins them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    rules, empties = get_model_conversion_mapping(template), template.state_dict()
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    origins: dict[str, _Origin] = {}
    for key in sorted(keys, key=dot_natural_key):  # Expert 10 comes after expert 9.
        name, pattern = rename_source_key(key, renamings, converters, template.base_model_prefix, empties)
        if name not in empties and key in empties:
            name, pattern = key, None
        if name in empties:
            origins.setdefault(name, _Origin(name, by_pattern.get(pattern))).keys[key] = pattern
    return {name: origin for origin in origins.values() for name in origin.names}


def _assemble(
    template: PreTrainedModel, origin: _Origin, read: Callable[[str], torch.Tensor]
) -> dict[str, torch.Tensor]:
    if origin.converter is None:
        return {origin.first_name: read(next(iter(origin.keys)))}
    converter = copy.deepcopy(origin.converter)
    for key, pattern in origin.keys.items():
        converter.add_tensor(origin.first_name, key, pattern, partial(read, key))
    made = converter.convert(origin.first_name, model=template, config=template.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def _grown(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """The tensor with more rows. Each is the mean of the others, which leaves predictions nearly as they were."""
    # In float64, so that the order of the sum, which follows the number of threads, does not show.
    mean = torch.stack([part.double().sum(0) for part in tensor.split(1024)]).sum(0) / len(tensor)
    return torch.cat([tensor.float(), mean.float().expand(rows - len(tensor), *mean.shape)])


def untied_weights(spec: ModelSpec, names: list[str]) -> Refusal:
    return Refusal(
        f"The config of {spec.source} ties {' to '.join(names)}, but its files hold different values for them. "
        "Use --model-set tie_word_embeddings=false."
    )


def unfitting_weights(spec: ModelSpec, names: list[str]) -> Refusal:
    more = f", and so it is with {len(names) - 1} more" if len(names) > 1 else ""
    return Refusal(
        f"The weights of {spec.source} do not fit the model: {names[0]} is missing or has another shape{more}. "
        "Drop --pretrained, or the --model-set that changes the shapes."
    )
