"""The `for` loops around a call, and the iteration that each is at. Order alone does not show a skipped one."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

import torch

_ASSIGNING = ("STORE_", "UNPACK_", "EXTENDED_ARG")
_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>")
_MOST_HEADS = 256  # A longer list is data, and would be slow to search.

Label = int | str | tuple[int, ...]


class Iteration(NamedTuple):
    """A loop's instructions, and what its variables hold, in terms that mean the same on every rank."""

    body: range
    labels: tuple[Label, ...]


def iterations_of(frame: FrameType) -> list[Iteration]:
    """Of the loops that a frame is in, innermost first."""
    if not (loops := _loops(frame.f_code, frame.f_lasti)):
        return []
    variables = _variables(frame)
    return [Iteration(body, _labels(list(map(variables.get, names)), variables.values())) for body, names in loops]


@functools.lru_cache(maxsize=1024)
def _loops(code: CodeType, instruction: int) -> list[tuple[range, list[str]]]:
    steps = list(dis.get_instructions(code))
    return [
        (range(step.offset + 1, step.argval), _assigned(steps[index + 1 :]))
        for index, step in reversed(list(enumerate(steps)))
        if step.opname == "FOR_ITER" and step.offset < instruction < step.argval
    ]


def _assigned(body: Iterable[dis.Instruction]) -> list[str]:
    names: list[str] = []
    for step in itertools.takewhile(lambda step: step.opname.startswith(_ASSIGNING), body):
        # From Python 3.13 one instruction may store two names, or store one and load another.
        names += (step.argval if isinstance(step.argval, tuple) else [step.argval])[: step.opname.count("STORE_")]
    return names


def _variables(frame: FrameType) -> dict[str, object]:
    code, variables = frame.f_code, dict(held := frame.f_locals)
    # Before Python 3.13 a function keeps this copy, and with it its tensors. `locals()` hands out the same one.
    is_copy = isinstance(held, dict) and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and {"locals", "vars"}.isdisjoint(code.co_names):
        held.clear()
    return _variables(frame.f_back) | variables if code.co_name in _COMPREHENSIONS and frame.f_back else variables


def _labels(values: Sequence[object], in_scope: Iterable[object]) -> tuple[Label, ...]:
    first = values[0] if len(values) == 1 else None
    if isinstance(first, torch.Tensor) and not (first.dim() or first.is_floating_point()):
        return (int(first),)  # as in `for task in tasks.unique()`, which has waited for the device already
    return tuple(value if isinstance(value, int | str) else _places(value, in_scope) for value in values)


def _places(value: object, in_scope: Iterable[object]) -> tuple[int, ...]:
    """Which output of its operator a tensor is, as of an `unbind`, and where it stands in lists and dicts."""
    places = [value.output_nr] if isinstance(value, torch.Tensor) else []
    for held in in_scope:
        if isinstance(held, (list, tuple, dict, torch.nn.ModuleList)) and len(held) <= _MOST_HEADS:
            items = held.values() if isinstance(held, dict) else held
            places += [index for index, item in enumerate(items) if item is value]
    return tuple(places)
