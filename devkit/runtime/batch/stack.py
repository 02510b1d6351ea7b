"""Where in the program a call was made. Ranks match their calls by it."""

import functools
import inspect
import itertools
import os
from collections.abc import Sequence
from types import CodeType

import torch

_LIBRARY_FILES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)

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
    alive, lines = {frame[:2] for frame in running}, []
    for identity, code, instruction in stack:
        lines.append(_place(code, instruction))
        if (identity, code) in alive:
            break
    return " ".join(lines)
