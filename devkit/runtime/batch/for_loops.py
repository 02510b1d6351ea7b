"""The `for` loops around a call. The calls' order alone does not show which iterations a rank has skipped."""

import dis
import functools
import inspect
import sys
from types import CodeType, FrameType
from typing import NamedTuple

import torch


class ForLoop(NamedTuple):
    body: range  # its instructions
    variable: str | None  # the first. None for a training loop, which ends with no term left to pool.


class Iteration(NamedTuple):
    body: range
    name: int | str | None  # what the loop's first variable holds, if that means the same on every rank


def iterations_of(frame: FrameType) -> list[Iteration]:
    """Of the loops that a frame is in."""
    loops = _loops(frame.f_code, frame.f_lasti)
    return [Iteration(body, _name(frame, variable) if variable else None) for body, variable in loops]


@functools.lru_cache(maxsize=1024)
def branches_before(code: CodeType, instruction: int, start: int) -> bool:
    """Whether there is an `if` between `start` and an instruction."""
    return any("JUMP" in step.opname and "_IF_" in step.opname for step in _steps(code, range(start, instruction)))


@functools.lru_cache(maxsize=1024)
def _loops(code: CodeType, instruction: int) -> list[ForLoop]:
    loops = []
    for head in dis.get_instructions(code):
        if head.opname == "FOR_ITER" and instruction in (body := range(head.offset + 1, head.argval)):
            steps = _steps(code, body)
            stored = next((step.argval for step in steps if step.opname.startswith("STORE_")), None)
            first = stored[0] if isinstance(stored, tuple) else stored  # From Python 3.13, one may have two names.
            trains = any(step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "backward" for step in steps)
            loops.append(ForLoop(body, None if trains else first))
    return loops


def _steps(code: CodeType, span: range) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.offset in span]


def _name(frame: FrameType, variable: str) -> int | str | None:
    code, variables = frame.f_code, frame.f_locals
    value = variables.get(variable)
    # Before Python 3.13 a function keeps this copy, and so its tensors. Debuggers and `locals()` use the same one.
    is_copy = isinstance(variables, dict) and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and not (sys.gettrace() or frame.f_trace or {"locals", "vars"} & set(code.co_names)):
        variables.clear()
    if type(value) is torch.Tensor and value.is_cpu and not value.dim() and value.dtype == torch.long:
        return int(value)  # as in `for task in tasks.unique()`
    return value if isinstance(value, int | str) else None
