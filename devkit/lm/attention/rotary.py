"""Rotary embeddings whose frequencies depend on the sequence's length: LongRoPE, and dynamic NTK scaling.

transformers chooses them by the largest position in a call, so padding, packing, the micro-batch and --cp would each
change a row's numbers. Here every document gets the frequencies that it would get alone.
"""

import re

import torch
import torch.distributed as dist
from torch import nn

from devkit.data.formats.conversation import IGNORE

Rotation = torch.Tensor | tuple[torch.Tensor, ...]  # complex numbers, or cosines and sines
# PhiMoE's module scales any kind by the length, and makes its frequencies on the host at each call.
_LENGTH_DEPENDENT = re.compile("longrope|dynamic|^PhimoeRotary")


def length_dependent(model: nn.Module) -> list[nn.Module]:
    """The model's rotary modules of those kinds. `rope_type` is a name, or a name for each kind of layer."""
    kinds = {module: f"{type(module).__name__} {getattr(module, 'rope_type', '')}" for module in model.modules()}
    return [module for module, kind in kinds.items() if _LENGTH_DEPENDENT.search(kind)]


def document_lengths(
    tokens: torch.Tensor, targets: torch.Tensor, documents: torch.Tensor | None, cp_group: dist.ProcessGroup | None
) -> torch.Tensor:
    """For each position of the whole rows, the number of inputs in its document, without any padding."""
    if cp_group is not None:
        own = torch.stack([tokens, targets])
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(cp_group.size())], own, group=cp_group)
        tokens, targets = torch.cat(parts, 2)
    places = torch.arange(tokens.size(1), device=tokens.device)
    # Padding repeats one token to the row's end, and has no target.
    ends = ((places + 1) * ((tokens != tokens[:, -1:]) | (targets != IGNORE))).amax(1, keepdim=True)
    if documents is None:
        return ends.expand_as(tokens)
    last_places = torch.where(documents.roll(-1, 1) == 0, places, len(places)).flip(1).cummin(1).values.flip(1)
    return torch.minimum(last_places + 1, ends) - (places - documents)


class RotaryTable:
    """Stands in for one module's `forward`. It asks the module once for all positions, so the host waits only then."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._tables: dict[tuple[object, ...], list[torch.Tensor]] = {}

    def look_up(
        self,
        lengths: torch.Tensor,
        size: int,
        x: torch.Tensor,
        position_ids: torch.Tensor,
        layer_type: str | None = None,
    ) -> Rotation:
        """The rotations of this rank's positions, from their documents' `lengths`, in whole rows of `size` tokens."""
        rope = vars(self.module)["config"].rope_parameters
        rope, options = (rope, {}) if layer_type is None else (rope[layer_type], {"layer_type": layer_type})
        # Dynamic scaling begins beyond the model's positions, which no row may exceed.
        has_long = rope["rope_type"] == "longrope" or "long_mscale" in rope
        longest_short = rope.get("original_max_position_embeddings", size) if has_long else size
        if (key := (layer_type, x.dtype, size)) not in self._tables:
            places = torch.arange(size, device=x.device).expand(*position_ids.shape[:-2], 1, -1)
            both = [
                type(self.module).forward(self.module, x, each, **options)
                for each in (places.clamp(max=longest_short - 1), places)
            ]
            pairs = zip(*both, strict=True) if isinstance(both[0], tuple) else [both]
            self._tables[key] = [torch.cat(pair, 1)[0] for pair in pairs]
        positions = position_ids[0] if position_ids.dim() == 3 else position_ids  # For text, mRoPE's axes are equal.
        found = [table[positions + size * (lengths > longest_short)] for table in self._tables[key]]
        return found[0] if len(found) == 1 else tuple(found)
