"""torchao's FP8 layers on the tuned path: its recipes, with weights cast once a step and one cast for a shared input.

An FP8 multiply reads both factors along their inner dimension, so each matrix is cast by rows and by columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from devkit.core.shards import local
from devkit.lm.amp.linear import Projection, Switch, joined
from devkit.lm.private import scaled_mm

# FP8 values, and what to multiply them by: one number, or a column with one for each row.
Scaled = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What torchao's configuration of a layer asks for."""

    value_dtype: torch.dtype  # of inputs and weights
    gradient_dtype: torch.dtype
    is_rowwise: bool
    rounds_weight_gradient: bool
    is_emulated: bool

    @classmethod
    def of(cls, layer: Any) -> Self:
        config = layer.config
        return cls(
            value_dtype=config.cast_config_input.target_dtype,
            gradient_dtype=config.cast_config_grad_output.target_dtype,
            is_rowwise=config.cast_config_input.scaling_granularity.value == "axiswise",
            rounds_weight_gradient=config.cast_config_input_for_grad_weight.scaling_type.value != "disabled",
            is_emulated=config.emulate,
        )

    def scale(self, largest: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """What takes a magnitude to the top of a format's range."""
        scale = torch.finfo(dtype).max / largest.float().clamp(min=1e-12)
        return scale.log2().floor().exp2() if self.is_rowwise else scale

    def by_rows(self, parts: Sequence[torch.Tensor], dtype: torch.dtype) -> Scaled:
        """Matrices that stand side by side, as one. They are joined only once they are small."""
        # Row by row first, which the compiler does in the kernel that makes the rows.
        largest = _largest([part.abs().amax(1, keepdim=True) for part in parts])
        scale = self.scale(largest if self.is_rowwise else largest.amax(), dtype)
        return _joined([to_fp8(part, scale, dtype) for part in parts], 1), scale.reciprocal()

    def by_columns(self, parts: Sequence[torch.Tensor], rows: Scaled) -> Scaled:
        """The transpose of the matrix that `by_rows` has made of `parts`."""
        values, factor = rows
        if not self.is_rowwise:
            return values.T.contiguous(), factor
        scales = [self.scale(part.abs().amax(0), values.dtype) for part in parts]
        columns = [to_fp8(part, scale, values.dtype).T for part, scale in zip(parts, scales, strict=True)]
        return _joined(columns).contiguous(), joined(scales).reciprocal().unsqueeze(1)

    def product(self, left: Scaled, right: Scaled, dtype: torch.dtype, *, is_forward: bool = False) -> torch.Tensor:
        """`left @ right.T`. As in torchao, only the forward pass accumulates fast, with fewer bits."""
        rows, row_factor, columns, column_factor = *left, right[0].T, right[1].t()
        if self.is_emulated:
            with torch.autocast(rows.device.type, enabled=False):
                return ((rows.float() * row_factor) @ (columns.float() * column_factor)).to(dtype)
        if not self.is_rowwise:
            return scaled_mm(rows, columns, row_factor, column_factor, dtype, fast=is_forward)
        if is_forward:  # The kernel for such scales writes only bf16, and is slow unless it accumulates fast.
            return scaled_mm(rows, columns, row_factor, column_factor, torch.bfloat16, fast=True).to(dtype)
        one = row_factor.new_ones(())
        return (scaled_mm(rows, columns, one, one, torch.bfloat16, fast=False) * row_factor * column_factor).to(dtype)


def is_fp8(layer: nn.Module) -> bool:
    """By name, since torchao is imported only by the runs that use it."""
    return type(layer).__name__ == "Float8Linear"


def to_fp8(values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    most = torch.finfo(dtype).max
    return (values.float() * scale).clamp(-most, most).to(dtype)


def _joined(parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    with torch.autocast(parts[0].device.type, enabled=False):  # It raises at FP8.
        return joined(parts, dim)


def _largest(magnitudes: Sequence[torch.Tensor]) -> torch.Tensor:
    largest = magnitudes[0]
    for each in magnitudes[1:]:
        largest = torch.maximum(largest, each)
    return largest


class WeightCast(nn.Module):
    """Casts weights that stand one below the other. It is a module so that it can be compiled like one."""

    def forward(self, recipe: Recipe, weights: list[torch.Tensor], copies: list[torch.Tensor]) -> None:
        """Overwrites `copies`, whose addresses a graph may have recorded."""
        for copy, value in zip(copies, self.cast(recipe, weights), strict=True):
            copy.copy_(value)

    @staticmethod
    def cast(recipe: Recipe, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        dtype = recipe.value_dtype
        largest = joined([weight.abs().amax(1, keepdim=True) for weight in weights])
        for_rows = for_columns = recipe.scale(largest.amax(), dtype)
        row_scales: Sequence[torch.Tensor] = [for_rows] * len(weights)
        if recipe.is_rowwise:
            for_rows = recipe.scale(largest, dtype)
            row_scales = for_rows.split([len(weight) for weight in weights])
            if recipe.rounds_weight_gradient:
                for_columns = recipe.scale(_largest([weight.abs().amax(0) for weight in weights]), dtype).unsqueeze(1)
        rows = columns = _joined([to_fp8(*pair, dtype) for pair in zip(weights, row_scales, strict=True)])
        if recipe.is_rowwise:
            columns = _joined([to_fp8(weight, for_columns.t(), dtype) for weight in weights])
        return [rows, for_rows.reciprocal(), columns.T.contiguous(), for_columns.reciprocal()]


class Fp8Projection(Projection):
    """Layers with the same input as one FP8 multiply. With `tensorwise` they share each scale."""

    def __init__(self, layers: Sequence[nn.Linear], switch: Switch) -> None:
        super().__init__(layers, switch)
        self.recipe = Recipe.of(layers[0])
        self._copies: list[torch.Tensor] = []  # the values and their factors, by rows and then by columns

    def cast(self, cast: WeightCast) -> None:
        weights = [local(layer.weight).detach() for layer in self.layers]
        if self.matrix is None:
            self._copies = cast.cast(self.recipe, weights)
            self.matrix = self._copies[0]
        # Also the first time: compiled, it may round a scale otherwise, and a resumed run must not differ.
        cast(self.recipe, weights, self._copies)

    def free_copies(self) -> None:
        self.matrix, self._copies = None, []

    def _multiply_locally(self, inputs: torch.Tensor, bias_share: float) -> Sequence[torch.Tensor]:
        rows = inputs.to(self.switch.dtype).reshape(-1, inputs.size(-1))
        weights = [layer.weight for layer in self.layers]
        widths = [local(weight).size(0) for weight in weights]
        if torch.is_grad_enabled() and rows.requires_grad:
            outputs = _Multiply.apply(rows, self.recipe, widths, self.total, *self._copies, *weights)
        else:
            cast = self.recipe.by_rows([rows], self.recipe.value_dtype)
            matrix = (self._copies[0], self._copies[1])
            outputs = self.recipe.product(cast, matrix, rows.dtype, is_forward=True).split(widths, 1)
        outputs = [output.unflatten(0, inputs.shape[:-1]) for output in outputs]
        if self.layers[0].bias is None:
            return outputs
        biases = [local(layer.bias) * bias_share for layer in self.layers]
        # Added in fp32, so that their gradients are summed in it.
        return [(output + bias).to(output.dtype) for output, bias in zip(outputs, biases, strict=True)]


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
        cast = recipe.by_rows([inputs], recipe.value_dtype)
        kept: tuple[torch.Tensor, ...] = ()
        if total is not None:
            kept = recipe.by_columns([inputs], cast) if recipe.rounds_weight_gradient else (inputs,)
        ctx.save_for_backward(transposed, transposed_factor, total, *kept)
        ctx.recipe = recipe
        output = recipe.product(cast, (matrix, factor), inputs.dtype, is_forward=True)
        return tuple(output.split(widths, 1)) if len(widths) > 1 else (output,)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        transposed, transposed_factor, total, *kept = ctx.saved_tensors
        recipe, dtype = ctx.recipe, grad_outputs[0].dtype
        cast = recipe.by_rows(grad_outputs, recipe.gradient_dtype)
        grad_input = recipe.product(cast, (transposed, transposed_factor), dtype)
        if total is not None:
            wide = torch.float32 if dtype == torch.float16 else dtype  # No weight's gradient is held in fp16.
            if recipe.rounds_weight_gradient:
                gradient = recipe.product(recipe.by_columns(grad_outputs, cast), (kept[0], kept[1]), wide)
            else:
                with torch.autocast(total.device.type, enabled=False):
                    gradient = joined(grad_outputs, 1).T.to(wide) @ kept[0].to(wide)
            # `.data` has a version of its own: a pipeline's other micro-batches have saved `total` too.
            (total if torch.compiler.is_compiling() else total.data).add_(gradient)
        return grad_input, *[None] * (7 + len(grad_outputs))
