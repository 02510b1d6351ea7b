"""A host that cannot hold a save's copy is found before the first step, in a loop of your own too."""

from types import SimpleNamespace
from unittest import mock

import psutil
import torch

import devkit
from backends import host_memory
from tests.support import harness

WEIGHTS = 2**20  # bytes


def _steps_trained(rt, folder, free, make_optimizer=torch.optim.AdamW, dp_mode="ddp", steps=1):
    """None if the loop is refused. Only the last rank's host is short."""
    model = rt.prepare(torch.nn.Linear(512, 512, bias=False), dp_mode=dp_mode)
    state = {"model": model, "optimizer": make_optimizer(model.parameters())}
    free = free * WEIGHTS if rt.rank == rt.world_size - 1 else None
    try:
        with (
            mock.patch.object(host_memory, "free_bytes", lambda: free),
            devkit.Loop(rt, folder, state=state, steps=steps) as loop,
        ):
            for _ in loop.batches():
                rt.backward(loss := model(torch.ones(1, 512)).sum())
                rt.step(state["optimizer"])
                loop.report(loss=loss)
    except devkit.Refusal as refusal:
        assert "on rank 1's host" in str(refusal) and loop.step == steps - 1
        return None
    return loop.step


def _try_each(rt, folder):
    psutil.swap_memory = lambda: SimpleNamespace(free=0)
    # The copy holds the weights and two moments. On a CPU each rank also has yet to make its own moments.
    assert _steps_trained(rt, folder / "ddp", 6.9) is None and _steps_trained(rt, folder / "ddp", 7.1) == 1
    assert _steps_trained(rt, folder / "ddp", 2.9, steps=2) is None
    assert _steps_trained(rt, folder / "ddp", 3.1, steps=2) == 2
    for name, least, options in (("fsdp", 5, {"dp_mode": "fsdp"}), ("sgd", 1, {"make_optimizer": torch.optim.SGD})):
        assert _steps_trained(rt, folder / name, least - 0.1, **options) is None
        assert _steps_trained(rt, folder / name, least + 0.1, **options) == 1
    # On a GPU each rank locks its half of the copy, and may join one piece beside it.
    rt.backend.pin_memory, rt.backend.shares_host_memory = True, lambda: False
    assert _steps_trained(rt, folder / "gpu", 4.9) is None


def test_a_loop_is_refused_just_where_the_copy_would_not_fit(tmp_path):
    harness.run_ranks(_try_each, 2, tmp_path, precision="fp32", threads=1)
