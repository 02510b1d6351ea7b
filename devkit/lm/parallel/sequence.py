"""Sequence parallelism: between the layers that tensor parallelism cuts, each rank keeps only some positions.

It is a switch, and not a part of the layout: the weights are the same either way. So a pass that needs all positions on
every rank can have them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import Placement

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.seeds import branch_random_state
from devkit.lm.private import module_hook_count
from devkit.runtime.runtime import Runtime

BY_POSITION = Shard(1)


def move(tensor: torch.Tensor, mesh: DeviceMesh, source: Placement, target: Placement) -> torch.Tensor:
    return DTensor.from_local(tensor, mesh, [source], run_check=False).redistribute(mesh, [target]).to_local()


def code_of(blocks: Sequence[nn.Module]) -> list[tuple[object, ...]]:
    """A value that changes when a layer is added, hooked or given another `forward`, but not with its weights."""
    return [
        (type(layer), type(layer).forward, vars(layer).get("forward"), module_hook_count(layer))
        for block in blocks
        for layer in block.modules()
    ]


class SequenceParallel:
    """Off outside devkit's own passes, so that a user's call of the model may have any length."""

    def __init__(self, rt: Runtime, mesh: DeviceMesh | None, *, is_used: bool, is_required: bool) -> None:
        """`mesh` has the tensor-parallel ranks. Unless it `is_required`, it gives way to a user's code."""
        self.mesh, self.is_used, self.is_on = mesh, is_used, False
        self.uses_overlap = False  # a fast path
        self._rt, self._is_required = rt, is_required
        self._rank, self._ranks = (0, 1) if mesh is None else (mesh.get_local_rank(), mesh.size())
        self._blocks: Sequence[nn.Module] = ()
        self._code = code_of(())
        self._has_user_code = False
        self._noted: set[str] = set()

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
        mesh, backend, common_seeds = self.mesh, self._rt.backend, []
        assert mesh is not None

        def enter(module: nn.Module, args: tuple) -> tuple | None:
            if not self.is_on:
                return None
            common_seeds.append(branch_random_state(backend, self._rank))
            return (move(args[0], mesh, Replicate(), BY_POSITION), *args[1:])

        def leave(module: nn.Module, args: tuple, hidden: torch.Tensor) -> torch.Tensor | None:
            if not self.is_on:
                return None
            backend.seed(common_seeds.pop())
            return move(hidden, mesh, BY_POSITION, Replicate())

        first.register_forward_pre_hook(enter)
        last.register_forward_hook(leave)

    def watch(self, blocks: Sequence[nn.Module]) -> None:
        """Take any later change to these blocks for a user's."""
        self._blocks, self._code = blocks, code_of(blocks)

    def agree(self, length: int = 0) -> bool:
        """Whether the next passes may cut their positions. All ranks call it: one alone may have a hook.

        A training step gives its rows' `length`, since replicas must make the same parts of a norm's gradient.
        """
        if not self.is_used:
            return False
        own = [int(code_of(self._blocks) != self._code), length * (length % self._ranks > 0)]
        has_user_code, odd_length = self._rt.job.cpu_collectives.start_maximum(own)()
        self._has_user_code = bool(has_user_code)
        if self._is_required and odd_length:
            raise Refusal(
                f"--tp {self._ranks} with --sequence-parallel does not divide a batch's {odd_length} positions. Pad "
                "its rows, or drop --sequence-parallel."
            )
        if odd_length:
            self._note(f"on rows whose length --tp {self._ranks} does not divide")
        elif has_user_code and not self._is_required:
            self._note("while a block has a hook or a layer of your own, which would see only some positions")
        return self._is_required or not (odd_length or has_user_code)

    @contextmanager
    def switched(self, on: bool, length: int = 0) -> Iterator[None]:
        """Passes that cut their positions if `on`, and if the ranks divide their `length`."""
        self.is_on = on and length % self._ranks == 0
        try:
            yield
        finally:
            self.is_on = False

    def _note(self, when: str) -> None:
        if when not in self._noted:
            self._noted.add(when)
            say(f"note: sequence parallelism is off {when}. That takes more memory.")
