"""Checks of a backend's device: its arithmetic, its random state and what it reports."""

from functools import partial

import torch

from backends.base import Precision
from devkit.runtime.precision import DTYPES
from devkit.runtime.runtime import Runtime
from devkit.tools.doctor.check import Check, Probe, difference, outcome_of

# A few roundings of each format.
_TOLERANCES: dict[Precision, float] = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 3e-3}


def probes(rt: Runtime) -> dict[str, Probe]:
    return {
        **{f"{precision} arithmetic": partial(_arithmetic, rt, precision) for precision in _TOLERANCES},
        "gradient norm": partial(_norms, rt),
        "random state": partial(_random_state, rt),
        "reports": partial(_reports, rt),
    }


def _numbers(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _arithmetic(rt: Runtime, precision: Precision) -> Check:
    support = rt.backend.precision_support(precision)
    if support.level == "unavailable":
        return Check(support.reason, "skipped")
    left, right = _numbers(48, 64), _numbers(64, 32)
    weight = right.to(rt.device, copy=True).requires_grad_()
    low = precision != "fp32"
    with torch.autocast(rt.device.type, DTYPES[precision] if low else None, enabled=low):
        product = left.to(rt.device) @ weight
    (gradient,) = torch.autograd.grad(product.float().square().sum(), weight)
    exact = left.double() @ right.double()
    problems = [
        f"autocast computed in {product.dtype}" if product.dtype != DTYPES[precision] else None,
        difference("a matrix product", product, exact, _TOLERANCES[precision]),
        difference("its gradient", gradient, 2 * left.double().T @ exact, _TOLERANCES[precision]),
    ]
    return outcome_of(problems, f"{support.level}: {support.reason}")


def _norms(rt: Runtime) -> Check:
    # A rank's shard of a parameter can be empty, which has misled batched kernels about the tensors after it.
    tensors = [_numbers(7), torch.zeros(0), _numbers(300, 200).T / 100, _numbers(5)]
    squares = rt.backend.squared_norms([tensor.to(rt.device) for tensor in tensors])
    expected = torch.stack([tensor.double().square().sum() for tensor in tensors])
    misplaced = f"squared_norms gave a tensor on {squares.device}" if squares.device != rt.device else None
    return outcome_of([misplaced, difference("squared_norms", squares, expected, 1e-4)], "matches float64")


def _random_state(rt: Runtime) -> Check:
    def draw() -> list[float]:
        return torch.rand(16, device=rt.device).tolist()

    rt.backend.seed(1)
    first, state, second = draw(), rt.backend.rng_state(), draw()
    rt.backend.set_rng_state(state)
    restored = draw()
    rt.backend.seed(1)
    again = draw()
    rt.backend.seed(2)
    problems = [
        "the same seed gave other numbers" if again != first else None,
        "another seed gave the same numbers" if draw() == first else None,
        "a restored state gave other numbers, so a resumed run would not repeat" if restored != second else None,
    ]
    return outcome_of(problems, "seeds and saved states repeat")


def _reports(rt: Runtime) -> Check:
    backend = rt.backend
    backend.reset_peak_memory()
    with backend.trace_range("doctor"):
        backend.synchronize()
    fp8, peak = backend.fp8_support(), backend.peak_tflops(rt.precision)
    problems = [
        "device_name is empty" if not backend.device_name() else None,
        "peak_memory is negative" if backend.peak_memory() < 0 else None,
        f"peak_tflops is {peak}, where an unknown peak is None" if peak is not None and not peak > 0 else None,
        "fp8_support gives no reason" if not fp8.reason else None,
        "profiler_activities is empty" if not backend.profiler_activities() else None,
    ]
    known = f"peak {peak:.0f} TFLOP/s in {rt.precision}" if peak else "peak not known"
    return outcome_of(problems, f"{known}; FP8 {fp8.level}: {fp8.reason}")
