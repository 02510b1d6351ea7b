"""A save comes once when it is due, waits for every optimizer's gradients, and loses no schedule."""

import time
from unittest import mock

import pytest
import torch
from torch import nn

import devkit
from tests.support import harness


def _train(rt, folder, *, steps=6, stop_at=None, take_turns=False, **options):
    torch.manual_seed(0)
    models = [nn.Linear(2, 1), nn.Linear(2, 1)]
    first, second = optimizers = [torch.optim.Adam(model.parameters(), lr=0.1) for model in models]
    with devkit.Loop(rt, folder, state={"model": models, "optimizer": optimizers}, steps=steps, **options) as loop:
        for step in loop.batches():
            rt.backward(loss := sum(model(torch.full((1, 2), step - 3.5)).square().sum() for model in models))
            if step % 2 or not take_turns:
                rt.step(first)
            if step % 2 == 0:
                rt.step(second)
            loop.report(loss=loss)
            if step == stop_at:
                loop.stop()
    return loop.step, [model.weight.tolist() for model in models]


def _check_all(rt, folder):
    unbroken = _train(rt, folder / "unbroken")
    assert _train(rt, folder / "broken", stop_at=3)[0] == 4
    assert _train(rt, folder / "broken") == unbroken
    assert 3 < _train(rt, folder / "turns", steps=99, stop_at=3, take_turns=True)[0] < 40

    model = nn.Linear(2, 1)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    schedule = torch.optim.lr_scheduler.LambdaLR(state["optimizer"], lambda step: step / 10)
    with (
        pytest.raises(devkit.Refusal, match="Put the scheduler in state"),
        devkit.Loop(rt, folder / "a", state=state, steps=1),
    ):
        pass
    with devkit.Loop(rt, folder / "a", state=state | {"schedules": [schedule]}, steps=1):
        pass


def test_no_optimizers_gradients_and_no_schedule_are_lost_at_a_resume(tmp_path):
    harness.run_ranks(_check_all, 1, tmp_path)


def _train_an_embedding_past_the_clock(rt, folder):
    model = rt.prepare(nn.Embedding(4, 8, max_norm=0.1))
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with devkit.Loop(rt, folder, state=state, steps=8, keep=0, save_minutes=10) as loop:
        for step in loop.batches():
            rt.backward(loss := model(torch.tensor([rt.rank])).sum())
            rt.step(state["optimizer"])
            loop.report(loss=loss)
            if step == 2:
                mock.patch("devkit.loop.saves.time", monotonic=lambda: time.monotonic() + 601).start()


def test_the_clock_asks_for_one_save_and_renormalised_rows_are_no_sick_device(tmp_path):
    harness.run_ranks(_train_an_embedding_past_the_clock, 2, tmp_path)
    assert sorted(path.name[-1] for path in (tmp_path / "checkpoints").glob("step-*")) == ["3", "8"]
