"""Batch norm on the whole batch's statistics. torch's SyncBatchNorm lacks the CPU, and would count a filler row."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from devkit.core import private
from devkit.runtime.batch.group import DataGroup


def synchronise_batch_norm(model: nn.Module) -> None:
    """Make each batch-norm layer, of whatever subclass, take its statistics over the data-parallel ranks."""
    for module in model.modules():
        if private.is_batch_norm(module) and not isinstance(module, _Synchronised):
            base: type = type(module)
            module.__class__ = _synchronised_class(base)


@functools.cache
def _synchronised_class(base: type) -> type[nn.Module]:
    # A lazy layer changes its own class at its first call.
    final = getattr(base, "cls_to_become", None)
    members = {"unsynchronised": base} | ({"cls_to_become": _synchronised_class(final)} if final else {})
    return types.new_class(base.__name__, (_Synchronised, base), exec_body=lambda body: body.update(members))


def _new_layer(base: type) -> nn.Module:
    return object.__new__(_synchronised_class(base))


class _Synchronised(nn.Module):
    unsynchronised: type[nn.Module]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_torchs_sync = self.unsynchronised is nn.SyncBatchNorm
        forward: Callable[..., Any] = nn.BatchNorm1d.forward if is_torchs_sync else self.unsynchronised.forward
        if not self.training and self.running_mean is not None:
            return forward(self, *args, **kwargs)
        with _WholeBatchStatistics():  # The layer's own code still counts the batches and chooses the momentum.
            return forward(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _new_layer, (self.unsynchronised,), self.__getstate__()


class _WholeBatchStatistics(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})


def _batch_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    if not training or not torch.distributed.is_initialized():
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    table = _stack_ranks(torch.stack(_Moments.apply(input)))
    counts, means, variances = table.unbind(1)
    total = counts.sum(0).clamp(min=1)
    mean = (counts * means).sum(0) / total
    # Around each rank's own mean, and not from sums of squares, which lose the variance beside a large mean.
    variance = (counts * (variances + (means - mean).square())).sum(0) / total
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * total / (total - 1).clamp(min=1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    return torch.addcmul(_per_channel(shift, input), input, _per_channel(scale, input)).to(input.dtype)


def _per_channel(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


class _Moments(torch.autograd.Function):
    """Each channel's count, mean and variance in fp32, without keeping an fp32 copy of the input."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.count = input.numel() // input.size(1)
        values = input if ctx.count else input.new_zeros(1, *input.shape[1:])
        values = values.to(torch.promote_types(input.dtype, torch.float32))
        variance, mean = torch.var_mean(values, [0, *range(2, input.dim())], correction=0)
        ctx.save_for_backward(input, mean)
        return torch.full_like(mean, ctx.count), mean, variance

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor, grad_mean: torch.Tensor, grad_variance: torch.Tensor) -> torch.Tensor:
        input, mean = ctx.saved_tensors
        constant, slope = (_per_channel(each / max(ctx.count, 1), input) for each in (grad_mean, 2 * grad_variance))
        return torch.addcmul(constant, input - _per_channel(mean, input), slope).to(input.dtype)


# These two are operators, so that a compiled block stays one graph, which does not depend on the batch at hand.


@torch.library.custom_op("devkit::stack_ranks", mutates_args=())
def _stack_ranks(own: torch.Tensor) -> torch.Tensor:
    """Every rank's tensor, with zeros for a rank that has no rows."""
    group = DataGroup.active
    group.job.cpu_collectives.watchdog.batch_norms += group.size > 1
    table = own.new_zeros(group.job.placement.world_size, *own.shape)
    if group.weight:
        table[group.rank] = own
    return group.sum_(table)


@torch.library.custom_op("devkit::own_row_summed", mutates_args=())
def _own_row_summed(table: torch.Tensor) -> torch.Tensor:
    group = DataGroup.active
    return group.sum_(table.clone(memory_format=torch.contiguous_format))[group.rank] * bool(group.weight)


_stack_ranks.register_fake(lambda own: own.new_empty(torch.distributed.get_world_size(), *own.shape))
_stack_ranks.register_autograd(lambda ctx, gradient: _own_row_summed(gradient))
_own_row_summed.register_fake(lambda table: table.new_empty(table.shape[1:]))
_own_row_summed.register_autograd(lambda ctx, gradient: _stack_ranks(gradient))
