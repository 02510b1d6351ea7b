"""Linear layers whose weight gradients never pass through 16 bits, and that multiply once where they share an input."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard

from backends.base import Backend
from devkit.core.shards import local

_backends: dict[str, Backend] = {}  # by device type: an operator's arguments can only be tensors and numbers
# While gradients are postponed: each cast matrix's fp32 gradient, by its address, and the products that they are owed.
_postponed_totals: dict[int, torch.Tensor] = {}
_postponed: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []


def use_backend(backend: Backend) -> None:
    _backends[backend.device.type] = backend


@dataclass
class Switch:
    """On inside devkit's own passes. Elsewhere the cast weights may be stale, and layers run as torch wrote them."""

    dtype: torch.dtype
    is_on: bool = False


class Projection:
    """One or more linear layers with the same input, as one matrix multiply."""

    def __init__(self, layers: Sequence[nn.Linear], switch: Switch) -> None:
        self.layers, self.switch = list(layers), switch
        self.matrix: torch.Tensor | None = None  # the weights in the compute format; None where FSDP gathers them
        self.total: torch.Tensor | None = None  # their fp32 gradients
        self._source: torch.Tensor | None = None
        self._unread: dict[int, torch.Tensor] = {}

    def take_over(self) -> None:
        """Give the layers our subclass. Given a `forward` of their own, each block would be compiled anew."""
        for index, layer in enumerate(self.layers):
            kind: Any = type(layer)
            layer.__class__ = Linear if kind is nn.Linear else _taken_over(kind)
            vars(layer).update(devkit_projection=self, devkit_index=index)

    def free_copies(self) -> None:
        self.matrix = None

    def serves(self, inputs: torch.Tensor) -> bool:
        if not self.switch.is_on:
            return False
        if self.switch.dtype != torch.float32 and not torch.is_autocast_enabled(inputs.device.type):
            return False  # The model wants this product in fp32.
        if self.matrix is None or not torch.is_grad_enabled():
            return True
        if self.total is None:
            return not any(layer.weight.requires_grad for layer in self.layers)
        return inputs.requires_grad  # The weights' gradient is made along with the input's.

    def output(self, index: int, inputs: torch.Tensor) -> torch.Tensor:
        """One layer's output. The first to be called multiplies for all, and the others collect their results."""
        if len(self.layers) == 1:
            return self._multiply(inputs)[0]
        if self._source is not inputs or index not in self._unread:
            self._source, self._unread = inputs, dict(enumerate(self._multiply(inputs)))
        output = self._unread.pop(index)
        if not self._unread:
            self._source = None
        return output

    def _multiply(self, inputs: Any) -> Sequence[torch.Tensor]:
        weight = self.layers[0].weight
        if not isinstance(weight, DTensor):
            return self._multiply_locally(inputs, 1.0)
        mesh = weight.device_mesh
        if weight.placements[0].is_shard(0):
            outputs = self._multiply_locally(inputs.to_local(grad_placements=[Partial()]), 1.0)
            return [DTensor.from_local(part, mesh, [Shard(part.dim() - 1)], run_check=False) for part in outputs]
        # Cut by input feature: the ranks' outputs are summed, so each adds its share of the bias.
        outputs = self._multiply_locally(inputs.to_local(), 1 / mesh.size())
        return [DTensor.from_local(part, mesh, [Partial()], run_check=False) for part in outputs]

    def _multiply_locally(self, inputs: torch.Tensor, bias_share: float) -> Sequence[torch.Tensor]:
        rows = inputs.to(self.switch.dtype).reshape(-1, inputs.size(-1))
        weights, bias = [layer.weight for layer in self.layers], None
        if self.layers[0].bias is not None:
            bias = joined([local(layer.bias) for layer in self.layers])
        # The compiler miscounts the arguments of these functions in a call that needs no gradient.
        is_differentiated = torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in (rows, bias, *weights)
        )
        if self.matrix is None and is_differentiated:
            output = _CastOnUse.apply(rows, bias, bias_share, *map(local, weights))
        elif self.matrix is None:
            output = _cast_linear(rows, list(map(local, weights)), _cast_bias(bias, bias_share, rows.dtype))
        elif is_differentiated:
            output = _CastBefore.apply(rows, bias, bias_share, self.matrix, self.total, *weights)
        else:
            output = F.linear(rows, self.matrix, _cast_bias(bias, bias_share, rows.dtype))
        output = output.view(*inputs.shape[:-1], output.size(-1))
        if len(weights) == 1:
            return [output]
        widths = [layer.out_features for layer in self.layers]
        ranks = sum(widths) // output.size(-1)  # of tensor parallelism
        return output.split([width // ranks for width in widths], -1)


class Linear(nn.Linear):
    devkit_projection: Projection
    devkit_index: int

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.devkit_projection.serves(input):
            return self.devkit_projection.output(self.devkit_index, input)
        return super().forward(input)


@functools.cache
def _taken_over(kind: type) -> type[Linear]:
    def for_pickle(layer: nn.Module, protocol: int) -> tuple[Any, ...]:  # It cannot find this class by its name.
        return _empty_layer, (kind,), layer.__getstate__()

    return type(kind.__name__, (Linear, kind), {"__reduce_ex__": for_pickle})


def _empty_layer(kind: Any) -> Linear:
    return object.__new__(_taken_over(kind))


def joined(parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _cast_bias(bias: torch.Tensor | None, share: float, dtype: torch.dtype) -> torch.Tensor | None:
    if bias is None:
        return None
    return (bias if share == 1 else bias * share).to(dtype)


class _CastBefore(torch.autograd.Function):
    """Multiplies by `matrix`, and adds the weights' gradient to `total` inside the matrix multiply that makes it.

    The weights are arguments only so that autograd knows when their gradient is complete.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        bias: torch.Tensor | None,
        bias_share: float,
        matrix: torch.Tensor,
        total: torch.Tensor | None,
        *weights: torch.Tensor,
    ) -> torch.Tensor:
        ctx.save_for_backward(None if total is None else inputs, matrix, total)
        ctx.has_bias, ctx.count = bias is not None, len(weights)
        return F.linear(inputs, matrix, _cast_bias(bias, bias_share, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, matrix, total = ctx.saved_tensors
        if total is None:
            grad_input = grad_output @ matrix
        elif torch.compiler.is_compiling():
            grad_input = torch.ops.devkit.linear_backward(grad_output, inputs, matrix, total)
        else:
            grad_input = linear_backward(grad_output, inputs, matrix, total)
        grad_bias = grad_output.sum(0, dtype=torch.float32) if ctx.has_bias else None
        return grad_input, grad_bias, None, None, None, *[None] * ctx.count


def linear_backward(
    grad_output: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor, total: torch.Tensor
) -> torch.Tensor:
    add_weight_gradient(grad_output, inputs, weight, total)
    return grad_output @ weight


def add_weight_gradient(
    grad_output: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor, total: torch.Tensor
) -> None:
    # Compiled code reuses its buffers once this returns, and may have passed a copy of `total`.
    if _postponed_totals and (own := _postponed_totals.get(weight.data_ptr())) is not None:
        _postponed.append((own, grad_output.clone(), inputs.clone()))
    else:
        _backends[grad_output.device.type].add_product(total.data, grad_output.T, inputs)


@contextmanager
def postponing_gradients(projections: Sequence[Projection]) -> Iterator[Callable[[], None]]:
    """Backward passes inside it make only these layers' input gradients. It gives the function that adds the rest."""
    products: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def add_products() -> None:
        while products:
            total, grad_output, inputs = products.pop()
            _backends[total.device.type].add_product(total.data, grad_output.T, inputs)

    for each in projections:
        if each.matrix is not None and each.total is not None:
            _postponed_totals[each.matrix.data_ptr()] = each.total
    try:
        yield add_products
    finally:
        products += _postponed
        _postponed.clear()
        _postponed_totals.clear()


# Not a `custom_op`, which would bump the version of `total`: a pipeline's other micro-batches have saved it too.
torch.library.define(
    "devkit::linear_backward", "(Tensor grad_output, Tensor inputs, Tensor weight, Tensor(a!) total) -> Tensor"
)
torch.library.impl("devkit::linear_backward", "default", linear_backward)
torch.library.register_fake(
    "devkit::linear_backward", lambda grad_output, inputs, weight, total: grad_output.new_empty(inputs.shape)
)


class _CastOnUse(torch.autograd.Function):
    """For fp32 weights that FSDP gathers and frees. Inside operators, the cast copy cannot be kept for backward."""

    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, bias: torch.Tensor | None, bias_share: float, *weights: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(inputs, *weights)
        ctx.has_bias = bias is not None
        return _cast_linear(inputs, list(weights), _cast_bias(bias, bias_share, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, *weights = ctx.saved_tensors
        grad_input, total = _cast_linear_backward(grad_output, inputs, weights)
        grad_bias = grad_output.sum(0, dtype=torch.float32) if ctx.has_bias else None
        return grad_input, grad_bias, None, *total.split([weight.size(0) for weight in weights])


@torch.library.custom_op("devkit::cast_linear", mutates_args=())
def _cast_linear(inputs: torch.Tensor, weights: list[torch.Tensor], bias: torch.Tensor | None) -> torch.Tensor:
    return F.linear(inputs, joined([weight.to(inputs.dtype) for weight in weights]), bias)


@torch.library.custom_op("devkit::cast_linear_backward", mutates_args=())
def _cast_linear_backward(
    grad_output: torch.Tensor, inputs: torch.Tensor, weights: list[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    matrix = joined([weight.to(inputs.dtype) for weight in weights])
    total = torch.zeros_like(matrix, dtype=torch.float32)
    return linear_backward(grad_output, inputs, matrix, total), total


_cast_linear.register_fake(
    lambda inputs, weights, bias: inputs.new_empty(inputs.size(0), sum(weight.size(0) for weight in weights))
)
_cast_linear_backward.register_fake(
    lambda grad_output, inputs, weights: (
        grad_output.new_empty(inputs.shape),
        grad_output.new_empty(grad_output.size(1), inputs.size(1), dtype=torch.float32),
    )
)
