"""Notes down an initialiser's random draws, so that another thread can make them later, with the same result.

Initialisers draw from torch's one global generator, so they cannot run side by side. Noting their draws takes no time.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch

from devkit.core.private import map_tensors
from devkit.models.private import TorchDispatchMode

_DRAWS = (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)
_FILLS = (torch.ops.aten.fill_.Scalar, torch.ops.aten.zero_.default)
_Write = tuple[Any, tuple[Any, ...], dict[str, Any]]  # an operator and its arguments, of which the first is written


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class PostponedWrites(TorchDispatchMode):
    """A mode in which draws and fills of the given tensors wait, until an operator comes that could tell."""

    def __init__(self, tensors: Collection[torch.Tensor], mark_unset: Callable[[torch.Tensor], object]) -> None:
        """The tensors hold garbage. `mark_unset` is called on each, unless its first use overwrites all of it."""
        super().__init__()
        self._tensors = {_storage(tensor): tensor for tensor in tensors if tensor.numel()}
        self._mark_unset = mark_unset
        self._unused = set(self._tensors)
        self._overwritten: set[int] = set()
        self._waiting: list[_Write] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operands = kwargs or {}, list[torch.Tensor]()
        map_tensors(operands.append, (args, kwargs))
        if func.is_view or (operands and all(operand.is_meta for operand in operands)):
            return func(*args, **kwargs)
        used = {_storage(operand) for operand in operands} & self._tensors.keys()
        can_wait = bool(used) and func in (*_DRAWS, *_FILLS) and kwargs.get("generator") is None
        for storage in used & self._unused:
            if can_wait and args[0].numel() == self._tensors[storage].numel():
                self._overwritten.add(storage)
            else:
                self._mark_unset(self._tensors[storage])
        self._unused -= used
        if can_wait:
            self._waiting.append((func, args, kwargs))
            return args[0]
        reads_a_waiting_write = any(_storage(write[1][0]) in used for write in self._waiting)
        if reads_a_waiting_write or torch.Tag.nondeterministic_seeded in func.tags:
            _write_all(self._waiting, torch.default_generator)
        return func(*args, **kwargs)

    def is_overwritten(self, tensor: torch.Tensor) -> bool:
        return _storage(tensor) in self._overwritten

    def remainder(self, needed: Collection[torch.Tensor]) -> Callable[[], None]:
        """What is left to do for the `needed` tensors. Any thread may call it, whatever is drawn in between."""
        for storage in self._unused:
            self._mark_unset(self._tensors[storage])
        # An earlier draw moves the generator on for those after it, so only the last ones can be left out.
        storages, waiting = {_storage(tensor) for tensor in needed}, self._waiting
        while waiting and _storage(waiting[-1][1][0]) not in storages:
            waiting.pop()
        generator = torch.Generator().set_state(torch.get_rng_state())
        return lambda: _write_all(waiting, generator)


def _write_all(writes: list[_Write], generator: torch.Generator) -> None:
    for func, args, kwargs in writes:
        func(*args, **(kwargs | {"generator": generator} if func in _DRAWS else kwargs))
    writes.clear()
