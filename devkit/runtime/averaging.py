"""Makes torch's AveragedModel work on several ranks, whether it copies a model before or after `Runtime.prepare`."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from devkit.core.shards import local, plain
from devkit.runtime.batch.batch_norm import synchronise_batch_norm


@functools.cache
def adapt_new_averages() -> None:
    register_module_module_registration_hook(_adapt)


def _adapt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, AveragedModel) and child is not None:
        synchronise_batch_norm(child)  # for `update_bn`
        if type(parent).update_parameters is AveragedModel.update_parameters:
            vars(parent)["update_parameters"] = functools.partial(_update_shards, parent)


@torch.no_grad()
def _update_shards(average: AveragedModel, model: nn.Module) -> None:
    # torch's own would hand one kernel both sharded weights and plain buffers.
    update: Any = AveragedModel.update_parameters
    update(_LocalView(average), _LocalView(model))


class _LocalView:
    """A module whose weights are this rank's shards."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return _LocalView(value) if isinstance(value, nn.Module) else value

    def parameters(self) -> Iterator[torch.Tensor]:
        return (local(plain(weight)) for weight in self._module.parameters())
