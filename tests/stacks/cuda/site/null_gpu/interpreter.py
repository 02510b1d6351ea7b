"""Runs a kernel's source in Triton's interpreter, with what that lacks: bf16, FP8 and libdevice."""

import ast
import functools
import inspect
import itertools
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder
from triton.runtime.jit import JITFunction

# numpy has none of these, so the interpreter keeps their bits as integers.
_NARROW = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}


def _widened(handle):
    if handle.dtype.scalar not in _NARROW:
        return handle
    return TensorHandle(torch.tensor(handle.data).view(_NARROW[handle.dtype.scalar]).float().numpy(), tl.float32)


def _cast(builder, handle, to, rounding=None):
    values = _widened(handle).data
    if to.scalar not in _NARROW:
        return TensorHandle(values.astype(interpreter._get_np_dtype(to)), to.scalar)
    dtype, values = _NARROW[to.scalar], torch.tensor(values, dtype=torch.float32)
    if dtype.itemsize == 1:  # A GPU's conversion saturates.
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return TensorHandle(values.to(dtype).view(torch.uint8 if dtype.itemsize == 1 else torch.uint16).numpy(), to.scalar)


def _in_fp32(method):
    """A builder's method, which widens its operands and rounds its result to the first one's format."""

    def widening(builder, first, *rest):
        rest = [_widened(each) if isinstance(each, TensorHandle) else each for each in rest]
        result = method(builder, _widened(first), *rest)
        rounds = first.dtype.scalar in _NARROW and result.data.dtype != bool and method.__name__ != "create_dot"
        return _cast(builder, result, first.dtype) if rounds else result

    return widening


def _reduce_in_pairs(self, inputs):
    """A reduction by any function, on whole blocks. The interpreter's own goes element by element."""
    inputs, axis = self.unravel(inputs, self.axis)
    while (size := inputs[0].handle.data.shape[axis]) > 1:
        halves = [np.arange(start, size, 2) for start in (0, 1)]
        parts = [self.to_tensor(each.handle.data.take(half, axis), each.dtype) for half in halves for each in inputs]
        combined = self.combine_fn(*parts)
        inputs = combined if isinstance(combined, tuple) else (combined,)
    results = [each.handle.data if self.keep_dims else each.handle.data.squeeze(axis) for each in inputs]
    return [self.to_tensor(result, each.dtype) for result, each in zip(results, inputs, strict=True)]


def _scan_by_doubling(self, inputs):
    """Likewise a scan: each round combines every element with the one a power of two before it."""
    values = [np.moveaxis(each.handle.data.copy(), self.axis, 0) for each in inputs]
    places = np.arange(len(values[0]))
    for step in 2 ** np.arange((len(places) - 1).bit_length()):
        pairs = [
            (value[at], each.dtype)
            for at in (places - step, places)
            for value, each in zip(values, inputs, strict=True)
        ]
        combined = self.combine_fn(*(self.to_tensor(*pair) for pair in pairs))
        for value, result in zip(values, combined if isinstance(combined, tuple) else (combined,), strict=True):
            value[step:] = result.handle.data[step:]
    return [
        self.to_tensor(np.moveaxis(value, 0, self.axis), each.dtype) for value, each in zip(values, inputs, strict=True)
    ]


InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _cast
InterpreterBuilder.get_bf16 = lambda builder, value: _cast(builder, builder.get_fp32(value), tl.bfloat16)
for _name in ("binary_op", "unary_op", "create_dot"):
    setattr(InterpreterBuilder, _name, _in_fp32(getattr(InterpreterBuilder, _name)))
interpreter.ReduceOps.generic_reduce = _reduce_in_pairs
interpreter.ScanOps.generic_scan = _scan_by_doubling
interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)  # as Inductor compiles


class _Libdevice:
    """Its functions, as torch's of the same name."""

    def __getattr__(self, name):
        function = getattr(torch, {"nearbyint": "round", "finitef": "isfinite", "fast_expf": "exp"}.get(name, name))

        def call(*values):
            tensors = [interpreter.interpreter_semantic.to_tensor(value) for value in values]
            data = function(*(torch.tensor(tensor.handle.data) for tensor in tensors)).numpy()
            dtype = tl.int1 if data.dtype == bool else tensors[0].dtype
            is_block = any(tensor.type.is_block() for tensor in tensors)
            handle = TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype)
            return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if is_block else dtype)

        return call


@functools.cache
def _load(path, name):
    """The kernel as a plain function, from the file that Inductor wrote. Importing it would compile it."""
    functions = [node for node in ast.parse(Path(path).read_text()).body if isinstance(node, ast.FunctionDef)]
    for function in functions:
        function.decorator_list = []
    module = ast.fix_missing_locations(interpreter.ASTTransformer().visit(ast.Module(functions, [])))
    scope = {"tl": tl, "tl_math": tl.math, "libdevice": _Libdevice(), "triton_helpers": triton_helpers}
    scope["interpreter_semantic"] = interpreter.interpreter_semantic
    exec(compile(module, path, "exec"), scope)
    return scope[name]


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _argument(value, kind):
    if kind == "constexpr":
        return value
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def run(path, name, *launch):
    _run(_load(path, name), *launch)


def run_handwritten(function, *launch):
    kernel, scope = _interpreted(function), function.__globals__
    names = [name for name, value in scope.items() if inspect.isfunction(value) and "libdevice" in value.__module__]
    with mock.patch.dict(scope, {name: getattr(_Libdevice(), scope[name].__name__) for name in names}):
        _run(kernel, *launch)


def _run(kernel, grid, signature, arguments):
    """`arguments` has an address for each pointer. Triton is put back afterwards: this process also compiles."""
    values = [
        _argument(arguments[key], signature.get(key, "constexpr")) for key in inspect.signature(kernel).parameters
    ]
    patches = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        with (
            mock.patch.object(JITFunction, "__call__", lambda self, *a, **k: _interpreted(self.fn)(*a, **k)),
            mock.patch.object(triton_helpers, "libdevice", _Libdevice()),
            np.errstate(all="ignore"),
        ):
            interpreter_builder.set_grid_dim(*grid)
            for program in itertools.product(*map(range, grid)):
                interpreter_builder.set_grid_idx(*program)
                kernel(*values)
    finally:
        patches.restore()
