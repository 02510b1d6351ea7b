"""The private names of torch and transformers that models need. tests/models/test_private.py names each."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GenerationConfig

__all__ = ["TorchDispatchMode"]


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionaries that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def is_unsaved(module: nn.Module, key: str) -> bool:
    """Whether this is a buffer that the state dict leaves out."""
    return key in module._non_persistent_buffers_set


def mark_initialised(module: nn.Module, is_done: bool) -> None:
    """Tell `initialize_weights` whether to pass over this module."""
    vars(module)["_is_hf_initialized"] = is_done


def fp32_modules(model: nn.Module) -> list[str]:
    """Parts of the names of the weights that the model wants in fp32 at any precision."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def declared_routers(model: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    """Each router that the model declares to transformers, and the place of the logits among its outputs."""
    for part in model.modules():
        declared = (getattr(part, "_can_record_outputs", None) or {}).get("router_logits", [])
        for recorder in declared if isinstance(declared, list) else [declared]:
            kind, place = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None) or ""
            for name, module in part.named_modules():
                if kind in type(module).__mro__ and place in name:
                    yield module, getattr(recorder, "index", 1)


def apply_gate(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    """The experts' own gated activation."""
    return experts._apply_gate(gate_and_up)


def detach_from_model_config(generation: GenerationConfig) -> None:
    """Keep transformers from replacing its token ids with those of the model's config."""
    generation._from_model_config = False
