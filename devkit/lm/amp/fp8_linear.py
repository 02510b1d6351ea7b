"""torchao's FP8 layers on the tuned path: weights cast once a step, and one cast of an input that layers share."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from devkit.core.private import fp8_gathered_shard
from devkit.core.shards import local
from devkit.lm import private
from devkit.lm.amp.fp8 import Recipe, Scaled, join_fp8, to_fp8
from devkit.lm.amp.linear import Projection, Switch


class WeightCast(nn.Module):
    """The cast of one projection's weights. It is a module so that it can be compiled like one."""

    def forward(self, recipe: Recipe, weights: list[torch.Tensor], copies: list[torch.Tensor]) -> None:
        """Overwrites `copies`, whose addresses a graph may have recorded."""
        rows, columns = recipe.cast_weights(weights)
        for copy, value in zip(copies, (*rows, *columns), strict=True):
            copy.copy_(value)


class ShardCast(nn.Module):
    """The cast of this rank's shards of one projection's weights, all at the smallest of their scales."""

    def forward(
        self, dtype: torch.dtype, shards: Sequence[torch.Tensor], scales: torch.Tensor
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        scale = scales.amin()
        return [to_fp8(shard, scale, dtype) for shard in shards], scale


class Fp8Projection(Projection):
    """Layers with the same input as one FP8 multiply. With `tensorwise` their weights share a scale."""

    def __init__(self, layers: Sequence[nn.Linear], switch: Switch) -> None:
        super().__init__(layers, switch)
        self._recipe = Recipe.of(layers[0])
        self._by_tokens = replace(self._recipe, scales_tokens=True)
        self._copies: list[torch.Tensor] = []  # the values and their factors, by rows and then by columns
        self._shards: list[Any] = []  # those that FSDP gathers from a copy, until `end_step`

    def cast(self, cast: WeightCast) -> None:
        weights = [local(layer.weight).detach() for layer in self.layers]
        if self.matrix is None:
            rows, columns = self._recipe.cast_weights(weights)
            self._copies, self.matrix = [*rows, *columns], rows[0]
        # Also the first time: compiled, it may round a scale otherwise, and a resumed run must not differ.
        cast(self._recipe, weights, self._copies)

    def cast_shards(self, cast: ShardCast) -> None:
        """Cast now what torchao would cast anew for each of FSDP's gathers. The scales must have been precomputed."""
        shards: list[Any] = [fp8_gathered_shard(layer.weight) for layer in self.layers]
        if all(shard is not None for shard in shards):  # Otherwise they are gathered already.
            masters, scales = zip(*map(private.fp8_master_and_scale, shards), strict=True)
            copies, scale = cast(self._recipe.value_dtype, masters, torch.stack(scales))
            self._shards = shards
            for shard, copy in zip(self._shards, copies, strict=True):
                shard.fsdp_pre_all_gather = functools.partial(_ready_to_gather, copy, scale)

    def end_step(self) -> None:
        while self._shards:
            del self._shards.pop().fsdp_pre_all_gather

    def free_copies(self) -> None:
        self.matrix, self._copies = None, []

    def _multiply_locally(self, inputs: torch.Tensor, bias_share: float) -> Sequence[torch.Tensor]:
        rows = inputs.to(self.switch.dtype).reshape(-1, inputs.size(-1))
        weights = [layer.weight for layer in self.layers]
        # Under tensor parallelism a collective reads the product, and cannot apply a token's factor on its way.
        recipe = self._recipe if isinstance(weights[0], DTensor) else self._by_tokens
        outputs: Sequence[torch.Tensor]
        is_differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in (rows, *weights))
        widths = [local(weight).size(0) for weight in weights]
        if self.matrix is None and is_differentiated:
            is_trained = any(weight.requires_grad for weight in weights)
            outputs = _MultiplyGathered.apply(rows, recipe, is_trained, *map(local, weights))
        elif self.matrix is None:
            outputs = _gathered_outputs(recipe, recipe.cast_input(rows), list(map(local, weights)), rows.dtype)
        elif is_differentiated:
            outputs = _Multiply.apply(rows, recipe, widths, self.total, *self._copies, *weights)
        else:
            outputs = recipe.outputs(recipe.cast_input(rows), (self._copies[0], self._copies[1]), widths, rows.dtype)
        outputs = [output.unflatten(0, inputs.shape[:-1]) for output in outputs]
        if self.layers[0].bias is None:
            return outputs
        biases = [local(layer.bias) for layer in self.layers]
        if bias_share != 1:  # Each rank adds its share, but needs the whole gradient.
            biases = [bias + bias.detach() * (bias_share - 1) for bias in biases]
        # Added in fp32, so that their gradients are summed in it.
        return [(output + bias).to(output.dtype) for output, bias in zip(outputs, biases, strict=True)]


def _ready_to_gather(values: torch.Tensor, scale: torch.Tensor, mesh: object) -> tuple[tuple[torch.Tensor], ...]:
    return (values,), (scale,)


class _Multiply(torch.autograd.Function):
    """Gives each layer's output, and adds the weights' gradient to `total`.

    The weights are arguments only so that autograd knows when their gradient is complete.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        recipe: Recipe,
        widths: list[int],
        total: torch.Tensor | None,
        matrix: torch.Tensor,
        factor: torch.Tensor,
        transposed: torch.Tensor,
        transposed_factor: torch.Tensor,
        *weights: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        cast = recipe.cast_input(inputs)
        kept = () if total is None else recipe.keep_input(inputs, cast)
        ctx.save_for_backward(transposed, transposed_factor, total, *kept)
        ctx.recipe = recipe
        return tuple(recipe.outputs(cast, (matrix, factor), widths, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        transposed, transposed_factor, total, *kept = ctx.saved_tensors
        recipe, dtype = ctx.recipe, grad_outputs[0].dtype
        cast = recipe.cast_gradients(grad_outputs, transposed.size(0))
        grad_input = recipe.product(cast, (transposed, transposed_factor), dtype)
        if total is not None:
            gradient = recipe.weight_gradient(grad_outputs, cast, kept, _wide(dtype))
            # `.data` has a version of its own: a pipeline's other micro-batches have saved `total` too.
            (total if torch.compiler.is_compiling() else total.data).add_(gradient)
        return grad_input, *[None] * (7 + len(grad_outputs))


def _wide(dtype: torch.dtype) -> torch.dtype:
    """No weight's gradient is held in fp16."""
    return torch.float32 if dtype == torch.float16 else dtype


def _gathered_outputs(
    recipe: Recipe, cast: Scaled, weights: Sequence[torch.Tensor], dtype: torch.dtype
) -> tuple[torch.Tensor, ...]:
    """One multiply for each weight: they lie apart, and joining them would be one more copy."""
    pairs = [private.fp8_values_and_scale(weight) for weight in weights]
    return tuple(recipe.outputs(cast, (values, 1 / scale), [values.size(0)], dtype)[0] for values, scale in pairs)


class _MultiplyGathered(torch.autograd.Function):
    """For weights that FSDP gathers in FP8, and frees between the passes. It takes their gradients from autograd."""

    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, recipe: Recipe, is_trained: bool, *weights: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        cast = recipe.cast_input(inputs)
        ctx.save_for_backward(*weights, *(recipe.keep_input(inputs, cast) if is_trained else ()))
        ctx.recipe = recipe
        return _gathered_outputs(recipe, cast, weights, inputs.dtype)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recipe, dtype, count, saved = ctx.recipe, grad_outputs[0].dtype, len(grad_outputs), ctx.saved_tensors
        pairs, kept = [private.fp8_values_and_scale(weight) for weight in saved[:count]], saved[count:]
        # The scales are equal, unless the weights were gathered before the step began.
        common = functools.reduce(torch.minimum, [scale for _, scale in pairs])
        transposed = join_fp8([to_fp8(values, common / scale, values.dtype).T for values, scale in pairs], 1)
        cast = recipe.cast_gradients(grad_outputs, transposed.size(0))
        grad_input = recipe.product(cast, (transposed.contiguous(), 1 / common), dtype)
        if not kept:
            return grad_input, None, None, *[None] * count
        gradient = recipe.weight_gradient(grad_outputs, cast, kept, _wide(dtype))
        return grad_input, None, None, *gradient.split([values.size(0) for values, _ in pairs])
