"""Where in the program a call was made. Ranks match their calls by it."""

import dis
import functools
import inspect
import itertools
import os
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from devkit.runtime.batch.for_loops import Iteration, branches_before, iterations_of

_LIBRARY_FILES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_INSTALLED = os.path.dirname(os.path.dirname(torch.__file__)) + os.sep
_ENDS = ("JUMP_FORWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")  # of straight code


class Frame(NamedTuple):
    identity: int
    code: CodeType
    instruction: int
    iterations: Sequence[Iteration]


def _frames() -> Iterator[FrameType]:
    """Those outside torch and the Runtime, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_code.co_filename.startswith(_LIBRARY_FILES):
            yield frame


def call_stack(*, with_loops: bool) -> list[Frame]:
    stack = []
    for frame in _frames():
        stack.append(Frame(id(frame), frame.f_code, frame.f_lasti, iterations_of(frame) if with_loops else ()))
        with_loops = with_loops and "backward" not in frame.f_code.co_names  # Its callers' loops cannot end before it.
    return stack


@functools.lru_cache(maxsize=1024)
def _place(code: CodeType, instruction: int) -> str:
    """With its columns, since one line may make several calls."""
    return f"{code.co_qualname}{next(itertools.islice(code.co_positions(), instruction // 2, None))}"


def running_functions() -> set[CodeType]:
    return {frame.f_code for frame in _frames()}


def site_of(stack: Sequence[Frame], running: Sequence[Frame]) -> str:
    """The places that led to a call, from the first function that is still running."""
    return " ".join(_place(each.code, each.instruction) for each in _up_to(stack, running))


def ended_loops(stack: Sequence[Frame], running: Sequence[Frame]) -> list[tuple[int, Iteration]]:
    """The iterations in which a call was made, of the `for` loops that have ended since, with their frames' depths."""
    return [
        (depth, iteration)
        for depth, frame in enumerate(_up_to(stack, running))
        for iteration in frame.iterations
        if not any(_is_same(frame, now) and now.instruction in iteration.body for now in running)
    ]


def may_be_skipped(stack: Sequence[Frame], loops: Sequence[tuple[int, Iteration]]) -> bool:
    """Whether an `if` lies on the way from one of these loops to the call, but for those of installed libraries."""
    return any(
        branches_before(frame.code, frame.instruction, iteration.body.start if frame is stack[depth] else 0)
        for depth, iteration in loops
        for frame in stack[: depth + 1]
        if frame is stack[depth] or not frame.code.co_filename.startswith(_INSTALLED)
    )


def places_after(stack: Sequence[Frame], running: Sequence[Frame]) -> list[frozenset[str]]:
    """For each function that led to a call, the calls that may follow in it. Those in an `else` cannot."""
    return [_places_after(each.code, each.instruction) for each in _up_to(stack, running)]


@functools.lru_cache(maxsize=1024)
def _places_after(code: CodeType, instruction: int) -> frozenset[str]:
    steps = [step for step in dis.get_instructions(code) if step.offset > instruction]
    reached = {step.offset for step in steps[:1]}
    for step, following in itertools.pairwise(steps):
        if step.offset in reached and step.opcode in dis.hasjrel:
            reached.add(step.argval)
        if step.offset in reached and step.opname not in _ENDS:
            reached.add(following.offset)
    calls = [step.offset for step in steps if step.offset in reached and step.opname.startswith("CALL")]
    return frozenset(_place(code, offset) for offset in calls) - {_place(code, instruction)}


def _up_to(stack: Sequence[Frame], running: Sequence[Frame]) -> Sequence[Frame]:
    """A call's frames, up to the first that is still running."""
    ends = (index + 1 for index, frame in enumerate(stack) if any(_is_same(frame, now) for now in running))
    return stack[: next(ends, None)]


def _is_same(frame: Frame, other: Frame) -> bool:
    return frame.identity == other.identity and frame.code is other.code
