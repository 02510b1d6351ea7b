"""Quantised weights, turned back into the numbers that they stand for. Training needs those, in fp32."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from devkit.core.errors import Refusal
from devkit.models.config.facts import text_config

_SCALED_METHODS = ("fp8", "fbgemm_fp8", "mxfp4", "bitsandbytes")
_SCALED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "dense")  # of compressed-tensors


def take_quantisation(config: PreTrainedConfig) -> dict[str, Any] | None:
    """Remove a config's description of its quantised weights, which would be false beside fp32 ones, and return it."""
    found = [vars(part).pop("quantization_config", None) for part in (config, text_config(config))]
    return next(filter(None, found), None)


def quantisation_method(quantisation: Mapping[str, Any] | None) -> str | None:
    described = quantisation or {}
    # The first releases that saved bitsandbytes' weights did not name it.
    return (
        "bitsandbytes"
        if described.get("load_in_4bit") or described.get("load_in_8bit")
        else described.get("quant_method")
    )


def require_readable(quantisation: Mapping[str, Any], source: str) -> None:
    method = quantisation_method(quantisation) or "an unnamed method"
    if method == "compressed-tensors":
        # Rotated or sparse weights need more than their scales.
        extra = next((key for key in ("transform_config", "sparsity_config") if quantisation.get(key)), None)
        if quantisation.get("format") in _SCALED_FORMATS and not extra:
            return
        method = f"{method} ({extra or quantisation.get('format')})"
    elif method in _SCALED_METHODS:
        return
    raise cannot_dequantise(source, f"they are quantised with {method}")


def cannot_dequantise(source: str, cause: str) -> Refusal:
    return Refusal(
        f"The weights of {source} cannot be trained: {cause}. Give --model the release that they were made from, in "
        "bf16, fp16 or fp32. FP8, MXFP4, bitsandbytes' formats and int8 weights with scales work too."
    )


def block_shape(quantisation: Mapping[str, Any]) -> list[int] | None:
    """The rows and columns that share a scale, where the config gives them."""
    groups = (quantisation.get("config_groups") or {}).values()
    shapes = [(group.get("weights") or {}).get("block_structure") for group in groups if isinstance(group, dict)]
    return next(filter(None, [quantisation.get("weight_block_size"), *shapes]), None)


def spread(values: torch.Tensor, shape: torch.Size, block: list[int] | None) -> torch.Tensor:
    """A scale or a zero point for each weight, from one for the tensor, each row, each group or each block."""
    values = values.float()
    if values.numel() == 1:
        return values.reshape(())
    if values.dim() == len(shape) - 1:
        values = values.unsqueeze(-1)
    for axis in (-2, -1):
        count, size = values.size(axis), shape[axis]
        # A last block may be partial, so that the size of a block cannot be told from the shapes alone.
        each = block[axis] if block and math.ceil(size / block[axis]) == count else size // count
        if not each or math.ceil(size / each) != count:
            raise ValueError(f"{count} scales do not divide {size} weights")
        if count > 1:
            values = values.repeat_interleave(each, axis).narrow(axis, 0, size)
    return values
