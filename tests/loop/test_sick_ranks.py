"""Replicas whose weights differ, and ranks that are slow."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

import devkit
from devkit.core.fingerprint import checksums, weighted_sums
from devkit.core.messages import collected
from devkit.loop.report import stragglers
from tests.support import checkpoint_kit, harness
from tests.support import loop_kit as kit


def _flip_a_bit(weight):
    getattr(weight.data, "to_local", lambda: weight.data)().view(-1).view(torch.int32)[-1] ^= 1


def _with_a_flipped_bit(rt, folder, prepare):
    def flip(loop, model):
        if loop.step == 4 and rt.rank == 1:
            _flip_a_bit(next(model.parameters()))

    with pytest.raises(devkit.Failure) as failure:
        kit.train(rt, folder, during=flip, save_every=2, prepare=prepare)
    saved = checkpoint_kit.saved_steps(folder)
    rt.barrier()
    return str(failure.value), saved, kit.train(rt, folder, prepare=prepare, steps=4)[0]


@pytest.mark.parametrize(
    ("ranks", "prepare", "named"),
    [(3, {}, "rank 1 differ from those of the other 2"), (4, {"dp_mode": "hsdp", "dp_shard": 2}, "ranks 1, 3 differ")],
)
def test_a_replica_with_a_flipped_bit_is_named_and_never_saved(tmp_path, ranks, prepare, named):
    for said, saved, status in harness.run_ranks(_with_a_flipped_bit, ranks, tmp_path, prepare, precision="fp32"):
        assert f"After step 4, the weights of {named}" in said and (saved, status) == ([2], "finished")


def _flip_in_a_recipe(run):
    _flip_a_bit(run._model.parameters()[-1])


def test_a_recipes_replicas_are_compared_too(tmp_path):
    flip = checkpoint_kit.at_step(4, _flip_in_a_recipe, rank=2)
    result = checkpoint_kit.train(tmp_path / "run", "--spawn", 3, status=1, before=flip)
    assert "weights of rank 2 differ" in result.stderr and checkpoint_kit.saved_steps(tmp_path / "run") == [2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_a_devices_checksum_sees_every_bit_and_the_order(dtype):
    tensor = torch.arange(1, 7).to(dtype)
    variants = [tensor, tensor.flip(0), tensor[:1, None].T, tensor[:0]]
    for bit in range(8 * tensor.nbytes):
        variants.append(tensor.clone())
        variants[-1].view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    for sums in (weighted_sums(variants), checksums(dict(enumerate(variants))).values()):
        assert len(set(sums)) == len(variants)
    assert len(set(weighted_sums([tensor.view(2, 3).T, tensor.view(2, 3).T.contiguous()]))) == 1


def _with_a_slow_rank(rt, folder):
    """Time passes only where this rank says so, whatever the machine's load."""
    clock, said = SimpleNamespace(now=0.0), {}
    stragglers.time = SimpleNamespace(perf_counter=lambda: clock.now)

    def start_timer():
        started = clock.now
        return lambda: partial(float, clock.now - started)

    def spend(here, loop):
        is_slow = here == place and rt.rank == 1 and (here != "now and then" or loop.step % 2)
        clock.now += 3 if is_slow else 1

    rt.backend.start_timer = start_timer
    for place, dp_mode in [("forward", "ddp"), ("before", "fsdp"), ("after", "ddp"), ("now and then", "ddp")]:
        model = rt.prepare(torch.nn.Linear(2, 1), dp_mode=dp_mode)
        optimizer = torch.optim.SGD(model.parameters())
        state = {"model": model, "optimizer": optimizer}
        with collected() as lines, devkit.Loop(rt, folder / place, state=state, steps=20) as loop:
            for _ in loop.batches():
                spend("before", loop)
                spend("now and then", loop)
                loss = model(torch.ones(2)).sum()
                spend("forward", loop)
                rt.backward(loss)
                rt.step(optimizer)
                spend("after", loop)
                loop.report(loss=loss)
        said[place] = [line.partition(" is steadily slower")[0] for line in lines if line.startswith("note:")]
    return said


def test_a_steadily_slower_rank_is_named_once_wherever_it_loses_its_time(tmp_path):
    said, *_ = harness.run_ranks(_with_a_slow_rank, 3, tmp_path, precision="fp32", threads=1)
    assert said == {place: ["note: rank 1"] for place in ("forward", "before", "after")} | {"now and then": []}
