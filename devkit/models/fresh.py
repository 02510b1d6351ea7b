"""Fresh weights that depend on the seed alone, made a block at a time so that no rank needs room for them all."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from devkit.core.seeds import derive_seed
from devkit.runtime.blocks import find_blocks


class IncompleteInitialisation(Exception):
    """The architecture's own initialiser leaves the named tensor unset."""


def fresh_weights(
    template: Any, seed: int, wanted: Callable[[str], bool] = lambda name: True
) -> Iterator[tuple[str, torch.Tensor]]:
    """Initialise a model on the meta device, which is used up, and yield its tensors in host memory.

    Each block is seeded by its name and initialised whole: leaf by leaf would lose GPT-2's residual scaling.
    """
    modules = dict(template.named_modules())
    for name, module in modules.items():
        module._is_hf_initialized = True
        if stray := [key for key, value in vars(module).items() if isinstance(value, torch.Tensor) and value.is_meta]:
            raise IncompleteInitialisation(f"{name}.{stray[0]}")
    units: dict[str, dict[str, nn.Module]] = {
        name: dict(block.named_modules(prefix=name)) for name, block in find_blocks(template).items()
    }
    in_blocks = {name for unit in units.values() for name in unit}
    units = {"": {name: module for name, module in modules.items() if name not in in_blocks}, **units}
    for unit_name, unit in units.items():
        if any(wanted(name) for name, _, _ in _slots(unit)):
            yield from _initialise(template, unit, derive_seed(seed, "weights", unit_name))


def fresh_buffers(template: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The buffers that a file of weights leaves out, such as rotary frequencies."""
    for module in template.modules():
        module._is_hf_initialized = True
    for name, module in template.named_modules():
        if unsaved := {f"{name}.{key}" for key in module._non_persistent_buffers_set}:
            yield from (item for item in _initialise(template, {name: module}, 0) if item[0] in unsaved)


def _slots(unit: dict[str, nn.Module]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each tensor's full name, and the table and key under which its module holds it."""
    for name, module in unit.items():
        for table in (module._parameters, module._buffers):
            yield from ((f"{name}.{key}".lstrip("."), table, key) for key, value in table.items() if value is not None)


def _initialise(template: Any, unit: dict[str, Any], seed: int) -> Iterator[tuple[str, torch.Tensor]]:
    slots = list(_slots(unit))
    empties = [table[key] for _, table, key in slots]
    # A tied head gets a tensor of its own, so that its initialiser does not overwrite the embedding's.
    for (_, table, key), empty in zip(slots, empties, strict=True):
        tensor = torch.full(empty.shape, _unset(empty), dtype=empty.dtype)
        table[key] = nn.Parameter(tensor, requires_grad=False) if isinstance(empty, nn.Parameter) else tensor
    for module in unit.values():
        module._is_hf_initialized = False
    torch.default_generator.manual_seed(seed)
    template.initialize_weights()
    for (name, table, key), empty in zip(slots, empties, strict=True):
        tensor, table[key] = table[key].detach(), empty
        if _is_unset(tensor):
            raise IncompleteInitialisation(name)
        yield name, tensor


def _unset(tensor: torch.Tensor) -> float:
    return (
        torch.nan if tensor.is_floating_point() else 0 if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max
    )


def _is_unset(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or tensor.numel() == 0:
        return tensor.is_meta
    return bool(tensor.max().isnan() if tensor.is_floating_point() else tensor.max() == _unset(tensor))
