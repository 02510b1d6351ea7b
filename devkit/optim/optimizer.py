"""AdamW and its parameter groups."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

import torch

from backends.base import Backend
from devkit.config.settings import Settings
from devkit.optim.schedule import learning_rate


class Trainable(Protocol):
    """What `devkit.prepare_model` returns, as far as an optimizer needs it."""

    @property
    def backend(self) -> Backend: ...

    def parameters(self) -> Iterable[torch.nn.Parameter]: ...


def build_optimizer(model: Trainable, settings: Settings) -> torch.optim.Optimizer:
    """Fused AdamW over every trainable parameter, with weight decay on the matrices."""
    groups = defaultdict(list)
    for parameter in model.parameters():
        # One fused call cannot mix meshes, nor sharded tensors with plain ones.
        groups[parameter.dim() >= 2, getattr(parameter, "device_mesh", None)].append(parameter)
    return torch.optim.AdamW(
        [
            {"params": parameters, "weight_decay": settings.weight_decay if is_matrix else 0.0}
            for (is_matrix, _), parameters in groups.items()
        ],
        lr=learning_rate(1, settings),
        betas=settings.betas,
        eps=1e-8,
        fused=model.backend.fuses_optimizer() or None,
    )
