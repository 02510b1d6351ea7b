"""The optimizer step: the whole model's gradient norm, clipping, and the guard against non-finite gradients."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from backends.base import Backend
from devkit.core.optimizers import inner_optimizers, parameters_of
from devkit.core.shards import local, shard_count

_declared_copies = WeakIdKeyDictionary()


class Update(NamedTuple):
    """What one call of `Runtime.step` found, still on the device."""

    grad_norm: torch.Tensor
    is_spike: torch.Tensor | None


def declare_copies(parameter: torch.Tensor, copies: int) -> None:
    """Say how many ranks hold this rank's part of a parameter, where not every rank holds some part of it."""
    _declared_copies[parameter] = copies


def count_copies(parameter: torch.Tensor) -> int:
    return _declared_copies.get(parameter) or dist.get_world_size() // shard_count(parameter)


@functools.lru_cache(maxsize=8)
def _shares(copies: tuple[int, ...], device: torch.device) -> torch.Tensor:
    # Cached because a copy to the device makes the host wait.
    return torch.tensor([1 / count for count in copies], dtype=torch.float32).to(device)


@torch.no_grad()
def gradient_norm(backend: Backend, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """The norm over every rank's gradients, each counted once. All ranks get the same value."""
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    copies = tuple(count_copies(parameter) for parameter in trained)
    if not trained:
        raise RuntimeError("No parameter has a gradient. Call backward before step.")
    squares = backend.squared_norms([local(parameter.grad) for parameter in trained])
    if set(copies) == {dist.get_world_size()}:
        return squares.sum().sqrt()
    total = (squares * _shares(copies, backend.device)).sum().reshape(1)
    dist.all_reduce(total)
    return total[0].sqrt()


def _is_fused(optimizer: Any) -> bool:
    """A wrapper may show the mark of a fused optimizer inside it, to which it would not pass the divisor on."""
    return getattr(optimizer, "_step_supports_amp_scaling", False) and not inner_optimizers(optimizer)


@torch.no_grad()
def apply_update(optimizers: Sequence[Any], divisor: torch.Tensor | None, accepted: torch.Tensor) -> None:
    """Step on the gradients divided by `divisor`, unless the step is not accepted. Then clear them."""
    for optimizer in optimizers:
        if _is_fused(optimizer):
            # A fused optimizer divides and skips inside its kernel: no extra pass, and the host does not wait.
            optimizer.grad_scale, optimizer.found_inf = divisor, (~accepted).float()
            try:
                optimizer.step()
            finally:
                del optimizer.grad_scale, optimizer.found_inf
        elif accepted:
            gradients = [local(weight.grad) for weight in parameters_of(optimizer) if weight.grad is not None]
            if divisor is not None and gradients:
                torch._foreach_div_(gradients, divisor)
            optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()
