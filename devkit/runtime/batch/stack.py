"""Where in the program a call was made. Ranks match their calls by it."""

import dis
import functools
import inspect
import itertools
import os
from collections.abc import Sequence
from types import CodeType

import torch

_LIBRARY_FILES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_ENDS = ("JUMP_FORWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")  # of straight code

Frame = tuple[int, CodeType, int]  # its id, its function and its instruction


def call_stack() -> list[Frame]:
    """The frames outside torch and the Runtime, innermost first."""
    frame, stack = inspect.currentframe(), []
    while frame := frame and frame.f_back:
        if not frame.f_code.co_filename.startswith(_LIBRARY_FILES):
            stack.append((id(frame), frame.f_code, frame.f_lasti))
    return stack


@functools.lru_cache(maxsize=1024)
def _place(code: CodeType, instruction: int) -> str:
    """With its columns, since one line may make several calls."""
    return f"{code.co_qualname}{next(itertools.islice(code.co_positions(), instruction // 2, None))}"


def running_functions() -> set[CodeType]:
    return {code for _, code, _ in call_stack()}


def site_of(stack: Sequence[Frame], running: Sequence[Frame]) -> str:
    """The places that led to a call, from the first function that is still running."""
    return " ".join(_place(code, instruction) for _, code, instruction in _up_to(stack, running))


def is_in_loop(stack: Sequence[Frame], running: Sequence[Frame]) -> bool:
    """Whether a call was made in a `for` loop that has ended since."""
    now = {frame[:2]: frame[2] for frame in running}
    return any(
        step.offset < instruction < step.argval and not step.offset < now.get((identity, code), -1) < step.argval
        for identity, code, instruction in _up_to(stack, running)
        for step in dis.get_instructions(code)
        if step.opname == "FOR_ITER"
    )


def places_after(stack: Sequence[Frame], running: Sequence[Frame]) -> list[frozenset[str]]:
    """For each function that led to a call, the calls that may follow in it. Those in an `else` cannot."""
    return [_places_after(code, instruction) for _, code, instruction in _up_to(stack, running)]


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
    alive = {identity: code for identity, code, _ in running}  # Code is slow to hash.
    ends = (index + 1 for index, (identity, code, _) in enumerate(stack) if alive.get(identity) is code)
    return stack[: next(ends, None)]
