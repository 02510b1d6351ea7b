"""Watches the optimizers' steps: for the rate that a step used, and for what a checkpoint would miss."""

from typing import Self

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from devkit.core.messages import say
from devkit.core.optimizers import parameter_groups, parameters_of, with_inner_optimizers
from devkit.loop.checkpoint.entries import StateEntries
from devkit.loop.private import has_optimizer_hooks


class OptimizerHooks:
    """A context manager that hears every torch optimizer's step."""

    def __init__(self, parts: StateEntries) -> None:
        self._parts = parts
        optimizers = list(parts.optimizers.values())
        self._members = with_inner_optimizers(optimizers)
        self._hears_steps = any(map(has_optimizer_hooks, self._members))
        self._groups = parameter_groups(optimizers)
        self._group_count = self._count_groups()
        self._has_stepped = self._has_warned = False
        self._lr: Tensor | float | None = None

    def __enter__(self) -> Self:
        self._hook = register_optimizer_step_post_hook(self._hear)
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()

    def begin_step(self) -> None:
        self._has_stepped, self._lr = False, None

    def check_new_groups(self) -> None:
        if self._group_count != (count := self._count_groups()):
            self._group_count = count
            self._parts.check_trained_weights()

    @property
    def lr(self) -> Tensor | float | None:
        """The first group's learning rate, as it was when this step updated the weights."""
        if self._lr is None and self._groups:
            return self._groups[0].get("lr")
        return self._lr

    @property
    def is_accumulating(self) -> bool:
        """Whether this step has left gradients for a later update. No checkpoint holds those."""
        if self._has_stepped or not self._hears_steps:
            return False
        return any(weight.grad is not None for weight in parameters_of(list(self._parts.optimizers.values())))

    def _count_groups(self) -> int:
        return sum(len(getattr(each, "param_groups", ())) for each in self._members)

    def _hear(self, optimizer: Optimizer, *_: object) -> None:
        if any(optimizer is each for each in self._members):
            self._has_stepped, self._lr = True, self.lr
        elif optimizer.state and not self._has_warned:
            names = self._parts.weight_names()
            self._has_warned = True
            if any(id(weight) in names for weight in parameters_of(optimizer)):
                say(
                    f"warning: A {type(optimizer).__name__} updates the model, but the loop was not given it, so a "
                    "resume would start its state afresh. Give it to the loop beside the other optimizers."
                )
