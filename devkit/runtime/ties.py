"""What moving or sharding a model loses in silence: which weights are tied, and which are frozen."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer, a shared one under its first name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def tied_names(model: nn.Module) -> list[list[str]]:
    """For each tensor that has several names, all of them, in the order of `named_tensors`."""
    names = defaultdict(list)
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        names[id(tensor)].append(name)
    return [group for group in names.values() if len(group) > 1]


@contextmanager
def ties_kept(model: nn.Module) -> Iterator[None]:
    """A block after which weights are tied again: moving, sharding or replacing them unties them in silence."""
    groups = tied_names(model)
    yield
    for first, *others in groups:
        owner, _, attribute = first.rpartition(".")
        for name in others:
            assign_tensor(model, name, getattr(model.get_submodule(owner), attribute))


@contextmanager
def frozen_kept(model: nn.Module) -> Iterator[None]:
    """A block after which weights are frozen again: torch makes some new parameters as it moves or shards them."""
    frozen = [name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad]
    yield
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)


def assign_tensor(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
