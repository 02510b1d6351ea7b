"""Watches the optimizers' steps: for the rate that a step used, and for what a checkpoint would miss."""

import weakref
from collections.abc import Callable
from typing import Self

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from devkit.core.errors import Refusal
from devkit.core.optimizers import parameter_groups, parameters_of, with_inner_optimizers
from devkit.loop.checkpoint.entries import StateEntries
from devkit.loop.private import has_optimizer_hooks

# Optimizers that take turns leave each other stale gradients at every step, so a save cannot wait for ever.
_LONGEST_WAIT_FOR_ALL = 32  # steps


class OptimizerHooks:
    """A context manager that hears every torch optimizer's step."""

    def __init__(self, entries: StateEntries, after_update: Callable[[], None]) -> None:
        self._entries, self._after_update = entries, after_update
        optimizers = list(entries.optimizers.values())
        self._members = with_inner_optimizers(optimizers)
        self._hears_steps = any(map(has_optimizer_hooks, self._members))
        self._groups = parameter_groups(optimizers)
        self._group_count = self._count_groups()
        self._stepped: list[Optimizer] = []  # in this step
        self._steps_with_some_left = 0  # in a row, after which some optimizer had gradients and had not stepped
        self._has_some_left = False  # at the end of the last step
        self.refusal: Refusal | None = None  # for an optimizer whose work no checkpoint would hold
        self._step: int | None = None  # while the loop's body runs
        self._outsiders = weakref.WeakKeyDictionary[Optimizer, int]()  # the step in which each first stepped
        self._lr: Tensor | float | None = None

    def __enter__(self) -> Self:
        self._hook = register_optimizer_step_post_hook(self._hear)
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()

    def begin_step(self, step: int) -> None:
        self._steps_with_some_left = self._steps_with_some_left + 1 if self._has_some_left else 0
        self._step, self._stepped, self._lr = step, [], None

    def end_step(self) -> None:
        """What steps from now on, as a probe inside a validation may, is no part of the training."""
        self._step, self._has_some_left = None, self._has_unused_gradients()

    def check_new_groups(self) -> None:
        if self._group_count != (count := self._count_groups()):
            self._group_count = count
            self._entries.check_trained_weights()

    @property
    def lr(self) -> Tensor | float | None:
        """The first group's learning rate, as it was when this step updated the weights."""
        if self._lr is None and self._groups:
            return self._groups[0].get("lr")
        return self._lr

    @property
    def is_accumulating(self) -> bool:
        """Whether this step has left gradients for a later update. No checkpoint holds those."""
        has_waited_enough = self.has_stepped and self._steps_with_some_left >= _LONGEST_WAIT_FOR_ALL
        return not has_waited_enough and (self._has_some_left if self._step is None else self._has_unused_gradients())

    @property
    def has_stepped(self) -> bool:
        return bool(self._stepped)

    def _has_unused_gradients(self) -> bool:
        if not self._hears_steps or len(self._stepped) == len(self._members):
            return False
        updated = set(map(id, parameters_of(self._stepped)))
        return any(weight.grad is not None and id(weight) not in updated for weight in parameters_of(self._members))

    def _count_groups(self) -> int:
        return sum(len(getattr(each, "param_groups", ())) for each in self._members)

    def _hear(self, optimizer: Optimizer, *_: object) -> None:
        if any(optimizer is each for each in self._members):
            self._lr = self.lr
            self._stepped = [*(each for each in self._stepped if each is not optimizer), optimizer]
            self._after_update()
        # One that lives for a single step, as in an inner loop, has nothing to carry over a resume.
        elif self._step is not None and self._outsiders.setdefault(optimizer, self._step) != self._step:
            self._check_outsider(optimizer)

    def _check_outsider(self, optimizer: Optimizer) -> None:
        if any(optimizer is each for each in with_inner_optimizers(self._members)):  # A wrapper has made it since.
            return
        names = self._entries.weight_names()
        has_other_weights = any(id(weight) not in names for weight in parameters_of(optimizer))
        if has_other_weights or any(optimizer.state.values()):
            lost, fix = ("training", "it and its model") if has_other_weights else ("state", "it")
            self.refusal = Refusal(
                f"A {type(optimizer).__name__} steps outside the loop's state, so a resume would lose its {lost}. "
                f"Put {fix} in state."
            )
