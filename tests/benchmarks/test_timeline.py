"""The rule by which `make bench-stacks` estimates a step, on traces short enough to work out by hand."""

import pytest

from tests.support import harness

COMPUTE, NETWORK, READY, SUMMED = 1, 2, 3, 4


@pytest.mark.parametrize(("is_overlapped", "seconds", "exposed"), [(True, 3, 0.5), (False, 4, 1)])
def test_a_collective_costs_the_time_that_no_kernel_covers(monkeypatch, is_overlapped, seconds, exposed):
    monkeypatch.syspath_prepend(harness.ROOT / "benchmarks")
    from roofline_operators import Kernel

    from benchmarks.stacks.timeline import WITHIN_A_HOST, Collective, Request, estimate

    kernel, size = Request("kernel", COMPUTE, Kernel("mm", "matmul", 0)), 2 * WITHIN_A_HOST
    start = [kernel, Request("record", COMPUTE, READY), Request("wait", NETWORK, READY)]
    start += [
        Request("collective", NETWORK, Collective("all_reduce", (0, 1), size)),
        Request("record", NETWORK, SUMMED),
    ]
    wait = Request("wait", COMPUTE, SUMMED)
    found = estimate([*start, kernel, wait] if is_overlapped else [*start, wait, kernel], lambda kernel: 1.0)
    assert (found.seconds, found.exposed_bytes) == pytest.approx((seconds, exposed * size), rel=1e-3)
