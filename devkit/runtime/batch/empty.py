"""A rank's part of a batch that has fewer rows than there are ranks.

With no rows it adds nothing to any sum. But most code cannot take an empty tensor, so this file lets it through.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn

from devkit.core.messages import say
from devkit.core.private import map_tensors

_RESHAPES = (torch.Tensor.view, torch.Tensor.reshape, torch.reshape)
_CHUNKS = (torch.Tensor.chunk, torch.chunk)
_DUMMY_ROWS = 3  # More than one, so that an output shows which dimension is the batch's. An RNN's is the second.
_LEFT_EARLY = (
    "note: a rank had no rows of its last batch, which has fewer than there are ranks. Code that needs a row, such as "
    "a division by len(x), fails there. Divide after the pass, or give rt.loader drop_last=True."
)


class EmptyPart(torch.Tensor):
    """A tensor without rows, for which `view(len(x), -1)` works, and whose mean is 0."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _RESHAPES and args[1:]:
            shape = args[1] if isinstance(args[1], Sequence) else args[1:]
            if 0 in shape and -1 in shape:
                free = math.prod(filter(None, args[0].shape)) // -math.prod(filter(None, shape))
                args = (args[0], [free if size == -1 else size for size in shape])
        result = torch.Tensor.__torch_function__(func, (), args, kwargs)
        if func in _CHUNKS and all(each.shape == args[0].shape for each in result):
            result = result[:1]  # as many micro-batches as a rank with one row makes
        return result if isinstance(result, torch.Size) else map_tensors(mark_empty, result)


def _as_plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor) if isinstance(tensor, EmptyPart) else tensor


def mark_empty(tensor: torch.Tensor) -> torch.Tensor:
    """An EmptyPart of a tensor without rows. Any other is a reduction of one, whose 0 / 0 becomes 0."""
    if not tensor.numel():
        return tensor.as_subclass(EmptyPart)
    return tensor.nan_to_num() if tensor.is_floating_point() else tensor


@contextmanager
def accepting_empty_parts(models: Iterable[nn.Module]) -> Iterator[None]:
    """A block in which models run on a few dummy rows in place of none, and so join the other ranks' collectives."""
    with ExitStack() as stack:
        for model in models:
            for name in filter(functools.partial(hasattr, model), ("forward", "generate")):
                stack.enter_context(mock.patch.object(model, name, _on_dummy_rows(getattr(model, name))))
        try:
            yield
        except GeneratorExit:  # The loop was left here, and most likely by an error.
            say(_LEFT_EARLY, stderr=True)
            raise


def _on_dummy_rows(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)  # transformers reads the signature.
    def call(*args: Any, **kwargs: Any) -> Any:
        empties = []

        def fill(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.numel():
                return tensor
            empties.append(tensor)
            return _as_plain(tensor).new_ones([size or _DUMMY_ROWS for size in tensor.shape])

        args, kwargs = map_tensors(fill, (args, kwargs))
        output = method(*args, **kwargs)
        return map_tensors(_without_rows, output) if empties else output

    return call


def _without_rows(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.dim():
        return tensor.where(torch.zeros_like(tensor, dtype=torch.bool), torch.zeros_like(tensor))  # with its graph
    is_later = len(tensor) % _DUMMY_ROWS and _DUMMY_ROWS in tensor.shape
    return tensor.narrow(tensor.shape.index(_DUMMY_ROWS) if is_later else 0, 0, 0).as_subclass(EmptyPart)
