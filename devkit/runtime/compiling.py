"""torch.compile and activation checkpointing, block by block."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from backends.base import Backend


def wrap_blocks(
    backend: Backend, blocks: Iterable[nn.Module], *, compile: bool, activation_checkpointing: bool | str
) -> None:
    """Replacing `forward` keeps the weights' names, and keeps FSDP's hooks outside what is compiled."""
    for block in blocks:
        forward: Any = block.forward
        if compile:
            # Blocks are compiled apart, so DDP overlaps with them already. Splitting their graphs breaks FP8.
            torch._dynamo.config.optimize_ddp = False
            forward = torch.compile(forward, dynamic=False)
        else:
            backend.tune_layers(block)
        # Outside the compiler: given a checkpointed transformers block, it gives up in silence.
        if activation_checkpointing:
            forward = functools.partial(_checkpointed, forward)
        vars(block)["forward"] = forward


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
