"""The optimizer step: the whole model's gradient norm, clipping, and the guard against non-finite gradients."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from backends.base import Backend
from devkit.core import private
from devkit.core.optimizers import Optimizer, inner_optimizers, parameters_of
from devkit.core.shards import local, shard_count
from devkit.runtime.batch.backward import Losses
from devkit.runtime.spikes import SpikeDetector

_declared_copies = WeakIdKeyDictionary()


class Update(NamedTuple):
    """What one call of `Runtime.step` found, still on the device."""

    grad_norm: torch.Tensor
    is_spike: torch.Tensor | None


@dataclass
class StepRecord:
    """What the Runtime did during one step of a Loop."""

    spike_detector: SpikeDetector | None = None
    updates: list[Update] = field(default_factory=list)
    losses: list[Losses] = field(default_factory=list)
    on_backward: Callable[[], None] = lambda: None  # for timing the forward pass


class StepListener(Protocol):
    def after_step(self, accepted: torch.Tensor) -> None: ...


def declare_copies(parameter: torch.Tensor, copies: int) -> None:
    """Say how many ranks hold this rank's part of a parameter, where not every rank holds some part of it."""
    _declared_copies[parameter] = copies


def count_copies(parameter: torch.Tensor, ranks: int | None = None) -> int:
    declared = _declared_copies.get(parameter) if _declared_copies else None
    return declared or (ranks or dist.get_world_size()) // shard_count(parameter)


@functools.lru_cache(maxsize=8)
def _shares(copies: tuple[int, ...], device: torch.device) -> torch.Tensor:
    # Cached because a copy to the device makes the host wait.
    return torch.tensor([1 / count for count in copies], dtype=torch.float32).to(device)


@torch.no_grad()
def gradient_norm(backend: Backend, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """The norm over every rank's gradients, each counted once. All ranks get the same value."""
    trained = [(parameter, gradient) for parameter in parameters if (gradient := parameter.grad) is not None]
    if not trained:
        raise RuntimeError("No parameter has a gradient. Call backward before step.")
    squares = backend.squared_norms([local(gradient) for _, gradient in trained])
    ranks = dist.get_world_size()
    may_be_sharded = _declared_copies or any(type(parameter) is not torch.nn.Parameter for parameter, _ in trained)
    copies = tuple(count_copies(parameter, ranks) for parameter, _ in trained) if may_be_sharded else (ranks,)
    if set(copies) == {ranks}:
        return squares.sum().sqrt()
    total = (squares * _shares(copies, backend.device)).sum().reshape(1)
    dist.all_reduce(total)
    return total[0].sqrt()


@torch.no_grad()
def apply_update(optimizers: Sequence[Optimizer], divisor: torch.Tensor | None, accepted: torch.Tensor) -> None:
    """Step on the gradients divided by `divisor`, unless the step is not accepted. Then clear them."""
    for optimizer in optimizers:
        # A wrapper may show the mark of a fused optimizer inside it, to which it would not pass the divisor on.
        if private.takes_grad_scale(optimizer) and not inner_optimizers(optimizer):
            # A fused optimizer divides and skips inside its kernel: no extra pass, and the host does not wait.
            vars(optimizer).update(grad_scale=divisor, found_inf=(~accepted).float())
            try:
                optimizer.step()
            finally:
                del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
        elif accepted:
            weights = parameters_of(optimizer) if divisor is not None and divisor != 1 else []
            if gradients := [local(gradient) for weight in weights if (gradient := weight.grad) is not None]:
                assert divisor is not None
                private.foreach_div_(gradients, divisor)
            optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()
