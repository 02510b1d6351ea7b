"""Refuses a call of `model.module` that goes round the layout, and would give wrong numbers in silence."""

import torch
from torch import nn

from devkit.config.layout import Layout
from devkit.core.errors import Refusal
from devkit.lm.engine.network import Network
from devkit.lm.private import tree_leaves

_ADVICE = (
    "Train with model.forward_backward(batch), and give a loss of your own to prepare_model(loss=). For a forward "
    "pass of your own, lay the model out with rt.prepare instead."
)


def refuse_direct_calls(network: Network, layout: Layout) -> None:
    """Hook the model, unless it is on one rank, where anything may be done with it."""

    def refuse_forward(module: nn.Module, args: object) -> None:
        if not network.is_running:
            raise Refusal(f"model.module cannot be called under {layout}: a rank holds only a part. {_ADVICE}")

    def watch_output(module: nn.Module, args: object, output: object) -> None:
        if not network.is_running:
            for tensor in tree_leaves(output):
                if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                    tensor.register_hook(_refuse_backward)

    def refuse_padding(module: nn.Module, args: object, kwargs: dict[str, object]) -> None:
        mask = kwargs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.dim() == 2 and (mask[:, 1:] > mask[:, :-1]).any():
            raise Refusal("Under --tp, model.module cannot mask padding before a row's tokens. Pass one row at a time.")

    for module in {network.model, network.model.base_model}:
        if layout.shards * layout.cp * layout.pp * layout.ep > 1:
            module.register_forward_pre_hook(refuse_forward)
        elif layout.dp * layout.tp > 1:
            module.register_forward_hook(watch_output)
        if layout.tp > 1:
            module.register_forward_pre_hook(refuse_padding, with_kwargs=True)


def _refuse_backward(gradient: torch.Tensor) -> None:
    raise Refusal(
        "A backward pass through model.module(...) is not summed over the ranks, so their weights would drift apart. "
        + _ADVICE
    )
