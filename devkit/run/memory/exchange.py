"""The memory of an MoE's exchange of tokens, which a trace cannot follow: it takes several ranks and real counts."""

from dataclasses import dataclass
from typing import Any

import torch

from devkit.lm.moe.exchange import keeps_rows
from devkit.lm.moe.mlp import matrix_names

_INDEX_BYTES = 5 * 8  # the orders in which a row leaves and arrives


@dataclass(frozen=True)
class ExpertWidths:
    outer: int  # of a token
    inner: int  # of the up projection's output
    active: int  # of the down projection's input

    @classmethod
    def of(cls, stack: Any) -> "ExpertWidths":
        up, down = (getattr(stack, name).shape[1:][:: -1 if stack.is_transposed else 1] for name in matrix_names(stack))
        return cls(outer=down[0], inner=up[0], active=down[1])

    def bytes_a_row(self, itemsize: int, ep_size: int, compiled: bool, checkpointing: object) -> tuple[float, float]:
        """What a token's row for one expert leaves for the backward pass, and what that pass adds at its peak."""
        kept = self.outer * keeps_rows(ep_size, checkpointing)
        saved = itemsize * (self.inner + kept) + _INDEX_BYTES
        # Both ends of the inputs' and of their gradients' all-to-all, and those gradients before they are sorted.
        working = 5 * self.outer - kept + self.inner
        if not compiled:  # The activation's gradient, partly in fp32, may need more.
            working = max(working, 3 * self.outer - 2 * kept + self.inner + 9 * self.active)
        if checkpointing is True:
            return 0, saved + itemsize * working
        if checkpointing and not compiled:  # It keeps both products, and makes the rest again.
            return itemsize * (self.inner + self.outer), saved + itemsize * working
        recomputed = itemsize * self.inner * bool(checkpointing)
        return saved - recomputed, recomputed + itemsize * working


def without_experts(hidden: torch.Tensor, top_k: torch.Tensor, routing_weights: torch.Tensor) -> torch.Tensor:
    """Stands for the exchange in a block's trace, and like it keeps the tokens and the routing weights."""
    return hidden * routing_weights.sum(-1, keepdim=True).to(hidden.dtype)
