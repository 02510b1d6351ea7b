"""Gives weights to any module that was built on the meta device, the same under every layout.

Initialising after sharding would give every rank the same shard. So each block is initialised whole in a copy of the
model, from a seed of its own, and each rank keeps its slice. No rank holds more than its share and one block.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import nn

from devkit.core import private
from devkit.core.errors import Refusal
from devkit.core.seeds import derive_seed, host_generators_kept, seed_host_generators
from devkit.core.shards import is_dtensor, local, local_region, plain
from devkit.runtime.ties import assign_tensor, named_tensors, ties_kept

Weights = Iterable[tuple[str, torch.Tensor]]
_INITIALISERS = ("reset_parameters", "_reset_parameters", "init_weights")


def meta_copy(model: nn.Module) -> nn.Module:
    """A copy of the model whose weights and buffers take no memory."""
    return copy.deepcopy(model, {id(each): _like(each, "meta") for each in named_tensors(model).values()})


@torch.no_grad()
def fill(model: nn.Module, device: torch.device, weights: Weights) -> None:
    """Allocate this rank's part of each tensor, and copy it from a whole tensor or from one that is sharded alike."""
    with ties_kept(model):
        model.to_empty(device=device)
    unfilled = named_tensors(model)
    for name, source in weights:
        if (tensor := unfilled.pop(name, None)) is not None:
            local(plain(tensor)).copy_(local(plain(source)) if is_dtensor(source) else source[local_region(tensor)])
    if unfilled:
        raise Refusal(f"parallelize added or renamed {next(iter(unfilled))}. Change the model before rt.prepare.")


def fresh_weights(model: nn.Module, blocks: Sequence[str], seed: int) -> Weights:
    """Each tensor's values, whole, drawn only as they are asked for. One that has values already keeps them."""
    for name, module in model.named_modules():
        if stray := [key for key, value in vars(module).items() if isinstance(value, torch.Tensor) and value.is_meta]:
            raise _refuse(f"{name}.{stray[0]}".lstrip("."), "is neither a parameter nor a buffer")
    tensors, template = named_tensors(model), meta_copy(model)
    kept = {name: tensor.detach() for name, tensor in tensors.items() if not tensor.is_meta}
    writes = {name: private.count_writes(tensor) for name, tensor in tensors.items() if tensor.is_meta}
    units: dict[str, dict[str, int]] = {}
    for name, count in writes.items():
        units.setdefault(next((block for block in blocks if name.startswith(f"{block}.")), ""), {})[name] = count

    def draw() -> Iterator[tuple[str, torch.Tensor]]:
        yield from kept.items()
        for unit, members in units.items():
            yield from _initialise(template, members, derive_seed(seed, "weights", unit)).items()

    return draw()


@torch.no_grad()
def _initialise(template: nn.Module, writes: dict[str, int], seed: int) -> dict[str, torch.Tensor]:
    """Run every initialiser that can reach the named tensors. On all others, which stay on meta, it does nothing."""
    slots = [*template.named_parameters(remove_duplicate=False), *template.named_buffers(remove_duplicate=False)]
    made = {id(tensor): _like(tensor, "cpu") for name, tensor in slots if name in writes}
    slots = [(name, tensor) for name, tensor in slots if id(tensor) in made]
    for name, tensor in slots:
        _as_bytes(made[id(tensor)].data).fill_(255)  # NaN, so that what is left unset shows
        assign_tensor(template, name, made[id(tensor)])
    private.forget_initialisation(template)
    # Inner modules first, so that outer ones overrule them. Of two that share a weight, the first has the last word.
    owners = [
        module
        for prefix, module in reversed(list(template.named_modules()))
        if not prefix or any(name.startswith(f"{prefix}.") for name, _ in slots)
    ]
    initialisers = [method for module in owners for method in _initialisers(module)]
    with host_generators_kept():
        seed_host_generators(seed)
        for method in initialisers:
            method()
    tensors = named_tensors(template)
    for name, tensor in slots:
        assign_tensor(template, name, tensor)
    has_own = any(not method.__module__.startswith("torch.") for method in initialisers)
    for name, count in writes.items():
        tensor = tensors[name]
        if tensor.is_meta or (tensor.numel() and (_as_bytes(tensor).min() == 255 or tensor.isnan().any())):
            raise _refuse(name, "is set by no reset_parameters or init_weights method")
        if count > private.count_writes(tensor) and not has_own:
            raise _refuse(name, "is initialised in a constructor, which does nothing there")
    return {name: tensors[name] for name in writes}


def _initialisers(module: nn.Module) -> Iterator[Callable[[], object]]:
    for method in filter(callable, (getattr(module, name, None) for name in _INITIALISERS)):
        arguments = inspect.signature(method).parameters.values()
        # One that needs an argument is called by its parent's.
        if all(
            each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in arguments
        ):
            yield method


def _like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _refuse(name: str, problem: str) -> Refusal:
    return Refusal(
        f"{name} is on the meta device, and {problem}. Set it as a parameter or buffer in a reset_parameters method of "
        "its module or of one around that, or build the model on the CPU."
    )
