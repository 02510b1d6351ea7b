"""The API for a loop of your own, against plain PyTorch."""

import copy
import os
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from backends import cpu, shared_memory
from backends.base import Placement
from tests.support import harness


def _problem():
    torch.manual_seed(1)
    return (
        torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)),
        torch.randn(15, 5),
        torch.randn(15, 1),
    )


def _train(rt, fused):
    model, inputs, targets = _problem()
    model = rt.prepare(model)
    optimizer, history = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused), []
    for rows, wanted in rt.loader(TensorDataset(inputs, targets), batch_size=7, shuffle=False):
        loss = F.mse_loss(model(rows), wanted)
        rt.backward(loss)
        gradients = [weight.grad.clone() for weight in model.parameters()]
        history.append([rt.mean(loss), *gradients, rt.step(optimizer, clip_norm=0.5)])
    return history, copy.deepcopy(rt.unwrap(model).state_dict())


@pytest.mark.parametrize(("ranks", "fused"), [(1, False), (2, True), (4, False)])
def test_uneven_batches_match_one_process(ranks, fused):
    """Batches of 7, 7 and 1 divide among neither 2 ranks nor 4."""
    model, inputs, targets = _problem()
    optimizer, history = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for rows, wanted in zip(inputs.split(7), targets.split(7), strict=True):
        (loss := F.mse_loss(model(rows), wanted)).backward()
        gradients = [weight.grad.clone() for weight in model.parameters()]
        history.append([loss.detach(), *gradients, torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)])
        optimizer.step()
        optimizer.zero_grad()
    for found in harness.run_ranks(_train, ranks, fused, precision="fp32"):
        torch.testing.assert_close(found, (history, model.state_dict()), rtol=0, atol=1e-6)


def _step_on_nan(rt):
    model = rt.prepare(torch.nn.Linear(2, 1))
    rt.backward(model(torch.ones(2)).sum() + (torch.nan if rt.rank else 0))
    rt.step(torch.optim.SGD(model.parameters()))


def test_one_ranks_nan_ends_the_job():
    with pytest.raises(harness.RanksFailed, match="not finite"):
        harness.run_ranks(_step_on_nan, 2, precision="fp32")


def _sum_buckets(rt, can_share):
    shared_memory._AREA_VALUES = 60
    if not can_share and rt.rank == rt.world_size - 1:
        shared_memory.os.readlink = lambda path: "another host's file"
    sums = []
    for sizes in ((1, 7, 20, 47, 3), (5,)):  # A round holds 20 values, or 15 for two ranks.
        started = [rt.backend.start_sum(torch.arange(n) * 10.0**rt.rank, last=n == sizes[-1]) for n in sizes]
        sums += [future.wait() for future in started]
    return sums, rt.backend._shared_sum is not None


def _are_right(sums, ranks):
    return all(torch.equal(total, torch.arange(len(total)) * float("1" * ranks)) for total in sums)


@pytest.mark.parametrize(("ranks", "can_share"), [(2, True), (3, True), (3, False)])
def test_buckets_are_summed_through_shared_memory_or_else_gloo(ranks, can_share):
    for sums, shares in harness.run_ranks(_sum_buckets, ranks, can_share):
        assert shares == can_share and _are_right(sums, ranks)


def _to_broadcast():
    values = torch.arange(150.0)
    return [values.view(10, 15), values.bfloat16()[:7], values > 9, values.long(), values[3].clone(), values[:0]]


def _broadcast_between_sums(rt, can_share):
    if rt.rank == 1:  # It reads each round late, when the others have gone on to write the next.
        wait = shared_memory._wait_for_all
        shared_memory._wait_for_all = lambda: (wait(), time.sleep(0.005))
    found = []
    for index, tensor in enumerate(_to_broadcast()):
        source = index % rt.world_size
        sums, _ = _sum_buckets(rt, can_share)
        if can_share:
            torch.distributed.broadcast = None
        found.append((sums, tensor.clone() if rt.rank == source else torch.zeros_like(tensor)))
        rt.backend.broadcast(found[-1][1], source)
    return found


@pytest.mark.parametrize(("ranks", "can_share"), [(2, True), (3, True), (3, False)])
def test_any_tensor_is_broadcast_through_shared_memory_or_else_gloo(ranks, can_share):
    for found in harness.run_ranks(_broadcast_between_sums, ranks, can_share):
        torch.testing.assert_close([tensor for _, tensor in found], _to_broadcast(), rtol=0, atol=0)
        assert all(_are_right(sums, ranks) for sums, _ in found)


def _count_native_batch_threads(rt):
    native = set(map(int, os.listdir("/proc/self/task"))) - {thread.native_id for thread in threading.enumerate()}
    return sum(os.sched_getscheduler(thread) == os.SCHED_BATCH for thread in native)


def test_gloos_threads_run_under_the_batch_policy():
    """Two groups have a socket thread and two workers each. They are counted, since torch 2.8 does not name them."""
    assert min(harness.run_ranks(_count_native_batch_threads, 2)) >= 6


@pytest.mark.parametrize(("ranks", "policy"), [(1, "SCHED_OTHER"), (2, "SCHED_IDLE")])
def test_a_lone_ranks_policy_and_the_users_own_are_kept(monkeypatch, ranks, policy):
    changes = []
    monkeypatch.setattr(cpu, "_keep_freed_memory", lambda: None)
    monkeypatch.setattr(os, "sched_getscheduler", lambda pid: getattr(os, policy))
    monkeypatch.setattr(os, "sched_setscheduler", lambda *args: changes.append(args))
    cpu.CpuBackend().activate(Placement(world_size=ranks, local_size=ranks))
    assert not changes


@pytest.mark.parametrize(
    ("features", "precision"), [("avx2 avx512f", "fp32"), ("avx2 avx512_bf16", "bf16"), ("asimd bf16", "bf16")]
)
def test_auto_precision_looks_at_the_processor(monkeypatch, features, precision):
    monkeypatch.setattr(cpu, "_system_field", lambda *args: features)
    assert cpu.CpuBackend().choose_precision("auto") == precision


def test_the_norm_of_a_large_gradient_keeps_its_small_values():
    gradient = torch.randn(2**24, generator=torch.Generator().manual_seed(0)) * 1e-3
    gradient[:4096] *= 1000  # as in an embedding, whose common tokens come first
    assert cpu.CpuBackend().squared_norms([gradient]).item() == pytest.approx(
        gradient.double().square().sum().item(), rel=2e-6
    )
