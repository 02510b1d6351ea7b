"""Sequence parallelism: between the layers that tensor parallelism cuts, each rank keeps only some positions.

It is a switch, and not a part of the layout: the weights are the same either way. So a pass that needs all positions on
every rank can have them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import Placement

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.seeds import branch_random_state
from devkit.lm.plans.plan import Plan
from devkit.lm.private import hooks_of
from devkit.runtime.runtime import Runtime

BY_POSITION = Shard(1)


def move(tensor: torch.Tensor, mesh: DeviceMesh, source: Placement, target: Placement) -> torch.Tensor:
    return DTensor.from_local(tensor, mesh, [source], run_check=False).redistribute(mesh, [target]).to_local()


def callers_of(model: nn.Module, plan: Plan) -> list[object]:
    """The code of the modules around the blocks, which handles the residual stream between one and the next."""
    path = plan.blocks.split(".")
    return [_forward_of(model.get_submodule(".".join(path[:depth]))) for depth in range(len(path))]


def code_of(model: nn.Module, plan: Plan) -> list[object]:
    """A value that changes when a user's code gets to see the blocks' tensors, but not with their weights."""
    layers = list(model.get_submodule(plan.blocks).modules())
    hooks = [hook for layer in layers for hook in hooks_of(layer)]
    # Such as those that sum gradients, and the idle ones that `output_hidden_states` leaves behind.
    hooks = [hook for hook in hooks if not _is_from(hook, "devkit.", "torch.distributed.", "transformers.")]
    return [*callers_of(model, plan), *map(_forward_of, layers), *hooks]


def is_patched(model: nn.Module, plan: Plan) -> bool:
    """Whether a program has given the classes of the blocks' layers code of its own."""
    layers = model.get_submodule(plan.blocks).modules()
    libraries = ("devkit.", "torch.", "transformers.", "kernels.")  # transformers has the last wrap its attention.
    return not all(_is_from(type(layer).forward, *libraries) for layer in layers)


def _forward_of(module: nn.Module) -> tuple[object, ...]:
    return type(module), type(module).forward, vars(module).get("forward")


def _is_from(function: object, *packages: str) -> bool:
    function = getattr(function, "func", function)  # of a partial
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(packages)


class SequenceParallel:
    """Off outside devkit's own passes, so that a user's call of the model may have any length."""

    def __init__(
        self, rt: Runtime, mesh: DeviceMesh | None, *, is_used: bool, is_required: bool, multiple: int
    ) -> None:
        """`mesh` has the tensor-parallel ranks. Unless it `is_required`, it gives way to a user's code.

        Rows are cut only if their length is a `multiple`.
        """
        self.mesh, self.is_used, self.is_on = mesh, is_used, False
        self.uses_overlap = False  # a fast path
        self._rt, self._is_required, self._multiple = rt, is_required, multiple
        self._rank, self._ranks = (0, 1) if mesh is None else (mesh.get_local_rank(), mesh.size())
        self._has_changed: Callable[[], bool] = lambda: False
        self._has_user_code = False
        self._noted: set[str] = set()

    def __deepcopy__(self, memo: dict[int, object]) -> "SequenceParallel":
        return self  # A copy of the model, such as a moving average, cannot copy the job.

    @property
    def residual(self) -> Placement:
        """How the ranks hold the residual stream."""
        return BY_POSITION if self.is_on else Replicate()

    @property
    def overlaps(self) -> bool:
        return self.is_on and self.uses_overlap and not self._has_user_code

    def dropout_branch(self) -> int | None:
        """This rank, while the ranks draw the same random numbers, and attention must branch off for its own heads."""
        return None if self.is_on or self._ranks == 1 else self._rank

    def split_between(self, first: nn.Module, last: nn.Module) -> None:
        """Cut the residual stream where it enters one block, and join it where it leaves another."""
        mesh, backend, entered = self.mesh, self._rt.backend, []
        assert mesh is not None

        def enter(module: nn.Module, args: tuple) -> tuple | None:
            if not self.is_on:
                return None
            before = torch.get_rng_state(), backend.rng_state()
            entered.append((before, branch_random_state(backend, self._rank), backend.rng_state()))
            return (move(args[0], mesh, Replicate(), BY_POSITION), *args[1:])

        def leave(module: nn.Module, args: tuple, hidden: torch.Tensor) -> torch.Tensor | None:
            if not self.is_on:
                return None
            (on_host, on_device), common_seed, branched = entered.pop()
            if torch.equal(branched, backend.rng_state()):  # The start-up check would take any trace for dropout.
                torch.set_rng_state(on_host)
                backend.set_rng_state(on_device)
            else:
                backend.seed(common_seed)
            return move(hidden, mesh, BY_POSITION, Replicate())

        first.register_forward_pre_hook(enter)
        last.register_forward_hook(leave)

    def watch(self, model: nn.Module, plan: Plan) -> None:
        """Take any later change to the model's code for a user's."""
        code = code_of(model, plan)
        self._has_changed = lambda: code_of(model, plan) != code

    def agree(self, length: int = 0) -> bool:
        """Whether the next passes may cut their positions. All ranks call it: one alone may have a hook.

        A training step gives its rows' `length`, since replicas must make the same parts of a norm's gradient.
        """
        if not self.is_used:
            return False
        own = [int(self._has_changed()), length * (length % self._multiple > 0)]
        has_user_code, odd_length = self._rt.job.cpu_collectives.start_maximum(own)()
        self._has_user_code = bool(has_user_code)
        if self._is_required and odd_length:
            raise Refusal(
                f"--tp {self._ranks} with --sequence-parallel does not divide a batch's {odd_length} positions. Pad "
                "its rows, or drop --sequence-parallel."
            )
        if odd_length:
            self._note(f"on rows whose length is no multiple of {self._multiple}")
        elif has_user_code and not self._is_required:
            self._note("while your own code is in or between the blocks, where it would see only some positions")
        return self._is_required or not (odd_length or has_user_code)

    @contextmanager
    def switched(self, on: bool, length: int = 0) -> Iterator[None]:
        """Passes that cut their positions if `on`, and if their `length` allows it."""
        self.is_on = on and length % self._multiple == 0
        try:
            yield
        finally:
            self.is_on = False

    def _note(self, when: str) -> None:
        if when not in self._noted:
            self._noted.add(when)
            say(f"note: sequence parallelism is off {when}. That takes more memory.")
