"""The null GPU itself: it catches planted faults, carries NCCL's data, and counts what it is asked."""

import null_gpu
import psutil
import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from triton.language.extra.libdevice import rsqrt

from tests.stacks.cuda.kit import NO_PTXAS, in_a_rank, on_gpus
from tests.support import harness

GIB = 2**30


@in_a_rank
def test_a_tensor_left_on_the_host_is_caught(rt):
    for operator in (torch.add, torch.equal):
        with pytest.raises(RuntimeError, match="same device"):
            operator(torch.ones(4, device=rt.device), torch.ones(4))
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(4))


@in_a_rank
def test_each_wait_for_the_device_is_caught_with_its_line(rt):
    values, event = torch.arange(4.0, device=rt.device), torch.cuda.Event()
    event.record()
    for waits_for_device in (
        lambda: values.sum().item(),
        lambda: values[values > 1],
        lambda: values.to("cpu"),
        lambda: torch.tensor([1.0], device=rt.device),
        lambda: event.synchronize(),
        lambda: torch.cuda.synchronize(),
    ):
        with null_gpu.host_waits() as waits:
            waits_for_device()
        assert waits and "lambda: " in waits[0]
    before = null_gpu.counts()
    with null_gpu.host_waits() as waits:
        (values + 1).square().to("cpu", non_blocking=True)
    asked = null_gpu.counts() - before
    assert not waits and (asked["launch"], asked["copy"], asked["wait"]) == (2, 1, 0)


@in_a_rank
def test_a_missing_stream_wait_is_caught(rt):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    with torch.cuda.stream(side):
        values = torch.ones(4, device=rt.device)
    with pytest.raises(RuntimeError, match=r"race: mul.* on the default stream reads what fill_.* on stream \d+ wrote"):
        values * 2
    main.wait_stream(side)
    doubled = values * 2
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match=r"race: .* overwrites what mul.* read"):
        values.zero_()
    assert doubled.tolist() == [2] * 4
    with torch.cuda.stream(side):  # The host has waited since, which orders everything before.
        values.zero_()


@in_a_rank(ranks=2)
def test_a_collective_that_nothing_waits_for_is_caught(rt):
    values = torch.ones(4, device=rt.device)
    work = dist.all_reduce(values, async_op=True)
    with pytest.raises(RuntimeError, match="reads what result of all_reduce"):
        values.sum()
    work.wait()
    assert values.sum().item() == 8


@in_a_rank
def test_a_stale_address_in_a_graph_is_caught(rt):
    held = {"inputs": torch.ones(4, device=rt.device)}
    replay = rt.backend.capture(lambda: held["inputs"] * 2)
    held["inputs"].fill_(3)
    assert replay().tolist() == [6] * 4
    held["inputs"] = torch.zeros(4, device=rt.device)
    with pytest.raises(RuntimeError, match="stale address"):
        replay()


@in_a_rank(ranks=3)
def test_nccl_carries_data(rt):
    def own(*shape, dtype=torch.float32):
        return torch.full(shape, rt.rank + 1, dtype=dtype, device=rt.device)

    for name, expected in {"SUM": 6, "PRODUCT": 6, "MAX": 3, "MIN": 1, "AVG": 2}.items():
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64):
            dist.all_reduce(values := own(2, dtype=dtype), getattr(dist.ReduceOp, name))
            assert values.tolist() == [expected] * 2
    dist.broadcast(values := own(1), 1)
    assert values.item() == 2
    dist.all_gather_into_tensor(values := own(3), own(1))
    assert values.tolist() == [1, 2, 3]
    dist.reduce_scatter_tensor(part := own(1), values * own(1))
    assert part.item() == 6 * (rt.rank + 1)
    dist.all_to_all_single(exchanged := own(3), values + 10 * own(1))
    assert exchanged.tolist() == [11 + rt.rank, 21 + rt.rank, 31 + rt.rank]
    dist.all_to_all_single(uneven := own(6), own(3 * (rt.rank + 1)), [1, 2, 3], [rt.rank + 1] * 3)
    assert uneven.tolist() == [1, 2, 2, 3, 3, 3]
    ring = [dist.P2POp(dist.irecv, part, (rt.rank - 1) % 3), dist.P2POp(dist.isend, own(1), (rt.rank + 1) % 3)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert part.item() == (rt.rank - 1) % 3 + 1
    ends = dist.new_group([0, 2])
    if rt.rank != 1:
        dist.all_reduce(values := own(1), group=ends)
        assert values.item() == 4


@in_a_rank(env=NO_PTXAS)
def test_operators_and_compiled_kernels_give_the_cpus_numbers(rt):
    def compute(values):
        return 3.0**values, values.cumsum(1), *values.max(1), values.var(1), values.bfloat16().square()

    values = torch.randn(5, 24, generator=torch.Generator().manual_seed(0))
    for on_gpu in (compute, torch.compile(compute)):
        torch.testing.assert_close(on_gpu(values.to(rt.device)), compute(values), check_device=False)


@triton.jit
def _reciprocal_roots(values, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(values + at, rsqrt(tl.load(values + at, at < count)), at < count)


@in_a_rank
def test_a_handwritten_triton_kernel_gives_numbers(rt):
    values = torch.arange(1.0, 7.0, device=rt.device).square()
    _reciprocal_roots[(2,)](values, 5, block=4)
    assert values.tolist() == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4, 1 / 5, 36])
    outer = values.view(2, 3, 1) @ values.view(2, 1, 3)  # torch has such a kernel for this.
    torch.testing.assert_close(outer, values.view(2, 3, 1) * values.view(2, 1, 3))


def _disagree(rt):
    dist.all_reduce(torch.ones(1 + rt.rank, device=rt.device))


def test_ranks_that_disagree_about_a_collective_are_caught():
    with pytest.raises(harness.RanksFailed, match=r"expects all_reduce of . fp32, but rank . calls all_reduce of"):
        on_gpus(_disagree, 2)


@in_a_rank(env={"NULL_GPU": "RTX4090", "NULL_GPU_NO_NUMBERS": "1"})
def test_without_numbers_the_real_allocator_fills_the_gpu_and_not_the_host(rt):
    resident = psutil.Process().memory_info().rss
    values = torch.ones(8 * GIB, dtype=torch.uint8, device=rt.device)
    doubled = values * 2
    assert rt.backend.peak_memory() == pytest.approx(16 * GIB, rel=1e-3)
    with pytest.raises(torch.OutOfMemoryError):
        values + doubled
    assert psutil.Process().memory_info().rss < resident + GIB
    assert torch.ones(3, device=rt.device).sum().item() == 3
