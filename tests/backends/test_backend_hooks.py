"""The defaults of the hooks for kernels, graphs and memory, and the CPU's stand-in for a graph."""

import time

import pytest
import torch
import torch.nn.functional as F

from backends import host_memory
from backends.base import Backend
from backends.cpu import CpuBackend
from backends.refusal import Refusal
from tests.support.simulated.plug_in import TunedBackend

GIB = 2**30


class Minimal(Backend):
    name, device_type, collectives, device = "minimal", "cpu", ("gloo",), torch.device("cpu")


def test_a_backend_that_overrides_nothing_takes_the_plain_path():
    backend = Minimal()
    assert not (backend.compiles_by_default or backend.is_accelerator or backend.shares_host_memory())
    assert backend.loss_kernel(torch.neg) is backend.attention_kernel(torch.bfloat16, 64) is None
    assert backend.total_memory() is backend.free_memory() is None
    assert "several gloo ranks on one device" in backend.sharing_obstacle("gloo")
    assert CpuBackend().sharing_obstacle("gloo") is None
    with pytest.raises(Refusal, match="the minimal backend cannot record graphs"):
        backend.capture(print)
    total = torch.full((2, 2), 2.0**-10)
    backend.add_product(total, torch.ones(2, 3, dtype=torch.bfloat16), torch.ones(3, 2, dtype=torch.bfloat16))
    assert total.eq(3 + 2.0**-10).all()
    large = torch.full((2, 2), 256.0, dtype=torch.float16)
    backend.add_product(total.zero_(), large, large)
    assert total.eq(2.0**17).all()


def test_a_device_of_its_own_or_compiling_by_default_makes_an_accelerator():
    assert type("Own", (Minimal,), {"device_type": "hpu"})().is_accelerator
    assert type("Compiling", (Minimal,), {"compiles_by_default": True})().is_accelerator


def test_without_events_a_timer_reads_the_hosts_clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([5.0, 7.5]).__next__)
    read = Minimal().start_timer()()
    monkeypatch.undo()
    assert read() == 2.5


@pytest.mark.parametrize(
    ("membership", "files", "total", "free"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/step/memory.current": "5"}, None, 8 * GIB),
        (
            "0::/job/step",
            {
                "job/memory.max": 1000,
                "job/memory.current": 700,
                "job/memory.stat": "anon 500\nactive_file 150\ninactive_file 50",
                "job/step/memory.max": 2000,
                "job/step/memory.current": 100,
            },
            1000,
            500,
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/outside/the/container",
            {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 300},
            900,
            600,
        ),
    ],
)
def test_the_hosts_memory_counts_every_control_group_above_the_process(
    monkeypatch, tmp_path, membership, files, total, free
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership, "proc/meminfo": "MemAvailable: 8388608 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host_memory, "ROOT", tmp_path)
    assert CpuBackend().free_memory() == free
    assert CpuBackend().total_memory() == total if total else CpuBackend().total_memory() > GIB


@pytest.mark.parametrize("compiled", [False, True])
def test_a_simulated_replay_runs_no_python_and_follows_the_seed(compiled):
    backend, calls = TunedBackend(), []
    weight, inputs = torch.randn(4, 4, requires_grad=True), torch.randn(3, 4)
    weight.grad = torch.zeros(4, 4)

    def layer(inputs):
        return F.dropout(inputs @ weight, 0.5).square().sum()

    forward = torch.compile(layer) if compiled else layer

    def work():
        calls.append(None)
        (loss := forward(inputs)).backward()
        return loss.detach()

    replay = backend.capture(work)
    for seed in (1, 2):
        inputs.normal_()
        results = []
        for run in (replay, work):
            weight.grad.zero_()
            backend.seed(seed)
            calls.clear()
            results.append((run().clone(), weight.grad.clone()))
            assert len(calls) == (run is work)
        torch.testing.assert_close(*results, rtol=0, atol=0)
    for forbidden in (lambda: backend.seed(0), lambda: inputs.sum().item()):
        with pytest.raises(RuntimeError, match="not permitted while"):
            backend.capture(forbidden)
