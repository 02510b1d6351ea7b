"""bitsandbytes' NF4: which weights take it, and the way there and back.

A matrix is read row after row, in blocks of 64 values. A block has one fp32 scale, and each value a code of 4 bits.
"""

import functools
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from devkit.core.errors import Refusal
from devkit.core.extras import require_bitsandbytes
from devkit.models import private
from devkit.models.config.facts import expert_matrices, is_router
from devkit.models.weights.adapters import adaptable_experts, adaptable_layers

BLOCK = 64
BYTES_A_WEIGHT = 1 / 2 + 4 / BLOCK
VALUES_AT_ONCE = 2**22  # Quantising takes some fp32 copies of what it is given.


@functools.cache
def _bitsandbytes() -> ModuleType:
    require_bitsandbytes()
    return import_module("bitsandbytes.functional")


def quantised_weights(template: PreTrainedModel) -> list[str]:
    """The names of the matrices that --quantize packs: those of the blocks' linear layers, and the routed experts."""
    kind, stacks = template.config.model_type, adaptable_experts(template)
    others = expert_matrices(template).keys() - set(map(template.get_parameter, stacks))
    if any(weight.requires_grad for weight in others):
        raise Refusal(
            f"--quantize cannot multiply the experts of this {kind} model, which are most of it: they are not plain "
            "stacks of matrices behind transformers' experts interface. Drop --quantize, and use --dp-mode fsdp."
        )
    routers = tuple(
        f"{path}.{name}."
        for path, parent in template.named_modules()
        for name, _ in parent.named_children()
        if is_router(parent, name)
    )
    names = [
        f"{name}.weight"
        for name, layer in adaptable_layers(template).items()
        if (type(layer).forward is nn.Linear.forward or type(layer).__name__ == "FalconLinear")
        and not name.startswith(routers)
    ]
    names = [name for name in (*names, *stacks) if not any(part in name for part in private.fp32_modules(template))]
    if not names:
        raise Refusal(f"{kind} has no plain linear layer in a block for --quantize. Drop it.")
    return names


def quantise(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, [block, 32], and the scales of a run of values that starts with a block.

    Give it a tensor on the host. Each vendor's kernel rounds in its own way, and would make another model.
    """
    whole_blocks = F.pad(values.float(), (0, -len(values) % BLOCK))
    codes, state = _bitsandbytes().quantize_4bit(whole_blocks, blocksize=BLOCK, quant_type="nf4")
    return codes.view(-1, BLOCK // 2), state.absmax


def dequantise(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values, in one dimension. Each row of `codes` has its scale, and may be a part of a block."""
    bitsandbytes, width = _bitsandbytes(), 2 * codes.size(1)
    if width < BLOCK:
        codes = F.pad(codes, (0, (BLOCK - width) // 2))
    state = bitsandbytes.QuantState(scales, (len(codes), BLOCK), blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return bitsandbytes.dequantize_4bit(codes.view(-1, 1), state)[:, :width].flatten()


def round_to_nf4(matrix: torch.Tensor) -> None:
    """Replace each value with the one that its code stands for."""
    values = matrix.contiguous()
    for run in values.view(-1).split(VALUES_AT_ONCE):
        run.copy_(dequantise(*quantise(run), torch.float32)[: len(run)])
    matrix.copy_(values)


def read_4_bit(codes: torch.Tensor, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """A weight that bitsandbytes has saved in 4 bits, from the tensors that are stored beside it.

    It is in fp32, so that NF4 in blocks of 64 is quantised again to the very same codes and scales.
    """
    parsed = _bitsandbytes().QuantState.from_dict(dict(state), codes.device)
    parsed.dtype = torch.float32
    return _bitsandbytes().dequantize_4bit(codes.view(torch.uint8).view(-1, 1), parsed)
