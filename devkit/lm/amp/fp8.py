"""The arithmetic of torchao's FP8 recipes, on plain tensors and in forms that the compiler fuses well.

An FP8 multiply reads both factors along their inner dimension, so each matrix is needed by rows and by columns.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from devkit.lm.amp.linear import joined
from devkit.lm.private import scaled_mm, stored

# FP8 values, and what to multiply them by: one number, or a column with one for each row.
Scaled = tuple[torch.Tensor, torch.Tensor]
# Factors make a kernel's expressions longer than the compiler's limits, at which it would store them in 16 bits.
COMPILER_OPTIONS = {"realize_reads_threshold": 8, "realize_acc_reads_threshold": 16, "realize_opcount_threshold": 100}
_LEAST_SHARE = 2.0**-12  # of e5m2's 30 powers of two, it leaves 18 for the differences within a token


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What torchao's configuration of a layer asks for."""

    value_dtype: torch.dtype  # of inputs and weights
    gradient_dtype: torch.dtype
    is_rowwise: bool
    rounds_weight_gradient: bool
    is_emulated: bool
    scales_tokens: bool = False  # whether `tensorwise` may give each token a scale of its own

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
        return scale.log2().floor().exp2() if largest.dim() else scale

    def cast_input(self, inputs: torch.Tensor) -> Scaled:
        return self._by_rows([inputs], self.value_dtype, by_token=self.scales_tokens)

    def cast_gradients(self, gradients: Sequence[torch.Tensor], inputs: int) -> Scaled:
        """By token only where that saves more than scaling the gradient of the `inputs` features may cost."""
        is_wide = sum(gradient.size(1) for gradient in gradients) > inputs
        return self._by_rows(gradients, self.gradient_dtype, by_token=self.scales_tokens and is_wide)

    def _by_rows(self, parts: Sequence[torch.Tensor], dtype: torch.dtype, *, by_token: bool) -> Scaled:
        """Matrices that stand side by side, as one. They are joined only once they are small.

        A whole tensor's scale is known only when all of it has been read, so that cast reads it twice. A token's scale
        is known inside the kernel that makes the token. It is a power of two, so changing it later rounds nothing.
        """
        largest = _largest([part.abs().amax(1, keepdim=True) for part in parts])
        scale = self.scale(largest if by_token or self.is_rowwise else largest.amax(), dtype)
        values, factor = join_fp8([to_fp8(part, scale, dtype) for part in parts], 1), scale.reciprocal()
        # Otherwise their transpose would be made from the 16-bit tensors, in a second reading of them.
        return (stored(values), stored(factor)) if by_token and not self.is_rowwise else (values, factor)

    def cast_weights(self, weights: Sequence[torch.Tensor]) -> tuple[Scaled, Scaled]:
        """Weights that stand one below the other, as one matrix and as its transpose."""
        dtype, largest = self.value_dtype, joined([weight.abs().amax(1, keepdim=True) for weight in weights])
        for_all = self.scale(largest.amax(), dtype)
        if not self.is_rowwise:
            rows = join_fp8([to_fp8(weight, for_all, dtype) for weight in weights])
            return (rows, for_all.reciprocal()), (rows.T.contiguous(), for_all.reciprocal())
        for_rows, for_columns = self.scale(largest, dtype), self.scale(largest.amax().view(1, 1), dtype)
        if self.rounds_weight_gradient:
            for_columns = self.scale(_largest([weight.abs().amax(0, keepdim=True) for weight in weights]), dtype)
        scales = for_rows.split([len(weight) for weight in weights])
        rows = join_fp8([to_fp8(*pair, dtype) for pair in zip(weights, scales, strict=True)])
        columns = join_fp8([to_fp8(weight, for_columns, dtype) for weight in weights]).T.contiguous()
        return (rows, for_rows.reciprocal()), (columns, for_columns.T.reciprocal())

    def product(self, left: Scaled, right: Scaled, dtype: torch.dtype) -> torch.Tensor:
        """`left @ right.T`, in the backward pass."""
        result, factors = self._multiply(left, right, dtype, fast=False)
        return functools.reduce(torch.mul, factors, result).to(dtype)

    def outputs(self, inputs: Scaled, weights: Scaled, widths: Sequence[int], dtype: torch.dtype) -> list[torch.Tensor]:
        """`inputs @ weights.T`, in parts. As in torchao, only this pass accumulates fast, with fewer bits."""
        result, factors = self._multiply(inputs, weights, dtype, fast=True)
        # Slices, because the compiler would store what it makes of a `split` for the backward pass.
        parts = [result.narrow(1, sum(widths[:index]), width) for index, width in enumerate(widths)]
        return [functools.reduce(torch.mul, factors, part).to(dtype) for part in (parts if parts[1:] else [result])]

    def _multiply(
        self, left: Scaled, right: Scaled, dtype: torch.dtype, *, fast: bool
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """A product, and the factors that it still lacks, which the kernel that reads it can apply for nothing."""
        rows, columns, factors = left[0].contiguous(), right[0].contiguous().T, [left[1], right[1].t()]
        lacking = [factor for factor in factors if factor.dim()]
        wide = torch.bfloat16 if lacking and dtype == torch.float16 else dtype  # Unscaled sums would overflow fp16.
        if self.is_emulated:
            with torch.autocast(rows.device.type, enabled=False):
                return ((rows.float() * factors[0]) @ (columns.float() * factors[1])).to(wide), []
        if self.is_rowwise and fast:  # This kernel writes only bf16, and is slow unless it accumulates fast.
            return scaled_mm(rows, columns, factors[0], factors[1], torch.bfloat16, fast=True), []
        inside = [factor.new_ones(()) if factor.dim() else factor for factor in factors]
        return scaled_mm(rows, columns, inside[0], inside[1], wide, fast=fast), lacking

    def keep_input(self, inputs: torch.Tensor, cast: Scaled) -> tuple[torch.Tensor, ...]:
        """What `weight_gradient` needs of a layer's input, beside or instead of its `cast`."""
        if not self.is_rowwise:
            return cast
        return self._by_columns([inputs], self.value_dtype) if self.rounds_weight_gradient else (inputs,)

    def weight_gradient(
        self, gradients: Sequence[torch.Tensor], cast: Scaled, kept: Sequence[torch.Tensor], dtype: torch.dtype
    ) -> torch.Tensor:
        """From the gradients of the layers' outputs, and their `cast`."""
        if not self.rounds_weight_gradient:
            with torch.autocast(kept[0].device.type, enabled=False):
                return joined(gradients, 1).T.to(dtype) @ kept[0].to(dtype)
        if self.is_rowwise:
            return self.product(self._by_columns(gradients, self.gradient_dtype), (kept[0], kept[1]), dtype)
        (values, factor), (inputs, input_factor) = cast, kept
        if input_factor.dim():  # The sum is over the tokens, so their factors must go into the values.
            both = factor * input_factor
            factor, input_factor = both.amax(), both.new_ones(())
            # The gradient's format has the wider range, and takes all that it safely can.
            share = (both / factor).clamp(min=_LEAST_SHARE)
            values, inputs = to_fp8(values, share, values.dtype), to_fp8(inputs, both / factor / share, inputs.dtype)
        return self.product((values.T.contiguous(), factor), (inputs.T.contiguous(), input_factor), dtype)

    def _by_columns(self, parts: Sequence[torch.Tensor], dtype: torch.dtype) -> Scaled:
        scales = [self.scale(part.abs().amax(0), dtype) for part in parts]
        columns = [to_fp8(part, scale, dtype).T for part, scale in zip(parts, scales, strict=True)]
        return join_fp8(columns).contiguous(), joined(scales).reciprocal().unsqueeze(1)


def is_fp8(layer: nn.Module) -> bool:
    """By name, since torchao is imported only by the runs that use it."""
    return type(layer).__name__ == "Float8Linear"


def to_fp8(values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    most = torch.finfo(dtype).max
    return (values.float() * scale).clamp(-most, most).to(dtype)


def join_fp8(parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    with torch.autocast(parts[0].device.type, enabled=False):  # It raises at FP8.
        return joined(parts, dim)


def _largest(magnitudes: Sequence[torch.Tensor]) -> torch.Tensor:
    return functools.reduce(torch.maximum, magnitudes)
