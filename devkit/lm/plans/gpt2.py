"""GPT-2 with plain linear layers. Its own Conv1D layers and fused qkv suit neither tensor parallelism nor FP8."""

import re
from collections.abc import Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

_CONV1D = re.compile(r"transformer\.h\.\d+\.(attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj)\.(weight|bias)")
_PARTS = ("query", "key", "value")


class _QueryKeyValue(tuple):
    """Answers the `split` that GPT-2's attention calls on its fused projection, whatever each part's width is."""

    def split(self, size: int, dim: int) -> "_QueryKeyValue":
        return self


class SplitProjection(nn.ModuleDict):
    def forward(self, hidden: torch.Tensor) -> _QueryKeyValue:
        return _QueryKeyValue([self[part](hidden) for part in _PARTS])


def use_linear_layers(model: PreTrainedModel) -> None:
    """Rebuild a GPT-2's projections in place, keeping their weights."""
    for index, block in enumerate(model.get_submodule("transformer.h").children()):
        prefix = f"transformer.h.{index}"
        weights = from_transformers(dict(block.named_parameters(prefix)))
        block.attn.c_attn = SplitProjection({part: _linear(weights, f"{prefix}.attn.c_attn.{part}") for part in _PARTS})
        block.attn.c_proj = _linear(weights, f"{prefix}.attn.c_proj")
        block.mlp.c_fc = _linear(weights, f"{prefix}.mlp.c_fc")
        block.mlp.c_proj = _linear(weights, f"{prefix}.mlp.c_proj")


def _linear(weights: Mapping[str, torch.Tensor], name: str) -> nn.Linear:
    outputs, inputs = weights[f"{name}.weight"].shape
    linear = nn.Linear(inputs, outputs, device="meta")
    for kind in ("weight", "bias"):
        values = weights[f"{name}.{kind}"].detach().clone(memory_format=torch.contiguous_format)
        setattr(linear, kind, nn.Parameter(values))
    return linear


def from_transformers(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Views of transformers' weights, under the names and in the shapes that devkit trains."""
    converted = {}
    for name, tensor in weights.items():
        match = _CONV1D.fullmatch(name)
        if match is None:
            converted[name] = tensor
        elif match[1] == "attn.c_attn":
            for part, piece in zip(_PARTS, tensor.t().chunk(3), strict=True):
                converted[name.replace("c_attn", f"c_attn.{part}")] = piece
        else:
            converted[name] = tensor.t()
    return converted


def to_transformers(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The reverse of `from_transformers`."""
    converted = {}
    for name, tensor in weights.items():
        if ".c_attn.query." in name:
            fused = torch.cat([weights[name.replace("query", part)] for part in _PARTS])
            converted[name.replace(".query", "")] = fused.t().contiguous()
        elif ".attn.c_attn." not in name:
            converted[name] = tensor.t().contiguous() if _CONV1D.fullmatch(name) else tensor
    return converted
