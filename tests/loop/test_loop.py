"""devkit.Loop and rt.prepare, for a model that is not a language model."""

import copy
import json
import math
import shutil
import sys
from collections import Counter, deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import devkit
from devkit.commands import main
from devkit.loop.checkpoint.tree import Encoder, decode
from devkit.loop.report.metrics import read_metrics
from tests.support import checkpoint_kit, harness
from tests.support import loop_kit as kit

FSDP = {"dp_mode": "fsdp"}


def on_ranks(ranks, function, *args, **options):
    return harness.run_ranks(partial(function, **options), ranks, *args, precision="fp32", threads=1)


def series(folder, field):
    return [line.get(field) for line in read_metrics(folder)]


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """Stopped by SIGTERM on 2 FSDP ranks, and resumed on 3 DDP ranks."""
    folder = tmp_path_factory.mktemp("moved") / "run"
    first = on_ranks(2, kit.train, folder, stop_at=3, prepare=FSDP | {"activation_checkpointing": True})
    return folder, first, on_ranks(3, kit.train, folder, tracker="csv")


def test_a_run_moves_from_fsdp_to_ddp_and_matches_plain_pytorch(moved):
    folder, first, second = moved
    losses, gradients, weights = kit.train_plainly()
    assert [status for status, *_ in first + second] == ["interrupted"] * 2 + ["finished"] * 3
    assert 3 <= max(first[0][1]) == min(second[0][1]) - 1 <= 4
    for _, later, last in second:
        torch.testing.assert_close(list((first[0][1] | later).values()), gradients, rtol=0, atol=1e-5)
        torch.testing.assert_close(last, dict(weights), rtol=0, atol=1e-5)
    assert series(folder, "loss") == pytest.approx(losses, abs=1e-5)
    assert series(folder, "doubled") == pytest.approx([2 * loss for loss in losses], abs=1e-5)
    assert series(folder, "step") == series(folder, "step_again") == list(range(1, 13))
    assert series(folder, "lr") == [0.01] * 3 + [0.005] * 5 + [0.0025] * 4
    assert series(folder, "samples")[3:6] == [28, 29, 36]
    assert len((folder / "metrics.csv").read_text().splitlines()) == 13


def test_commands_work_on_a_loops_folder(moved, tmp_path, capsys):
    folder, _, ((*_, weights), *_) = moved
    on_ranks(1, kit.train, tmp_path / "one")
    for words in (
        ["compare", folder, tmp_path / "one"],
        ["plot", folder, "--out", tmp_path / "plot.png"],
        ["checkpoint", "list", folder],
        ["checkpoint", "verify", folder],
        ["checkpoint", "export", folder, tmp_path / "net.pt"],
        ["checkpoint", "export", folder, tmp_path / "net"],
        ["checkpoint", "export", folder, tmp_path / "schedule.pt", "--name", "schedule"],
    ):
        assert main(list(map(str, words))) == 0, capsys.readouterr()
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("Initial weights: the same", "Batches: the same", "samples/s", "72 samples")
    )
    for exported in (torch.load(tmp_path / "net.pt"), load_file(tmp_path / "net" / "model.safetensors")):
        torch.testing.assert_close(exported, weights, rtol=0, atol=0)
    assert torch.load(tmp_path / "schedule.pt")["last_epoch"] == 12
    assert "loop of your own" in checkpoint_kit.refused(folder)


def _whole_and_in_parts(rt, folder, **options):
    options |= {"dropout": 0.3, "dataset": kit.Augmented()}
    whole = kit.train(rt, folder / "whole", **options)
    kit.train(rt, folder / "parts", during=lambda loop, _: loop.step == 2 and loop.stop(), **options)
    kit.train(rt, folder / "parts", steps=7, **options)
    return whole[2], kit.train(rt, folder / "parts", workers=int(rt.world_size == 1), **options)[2]


@pytest.mark.parametrize(("ranks", "prepare"), [(1, {}), (3, {}), (2, FSDP)])
def test_a_resume_is_bit_identical_with_dropout_and_augmentation(tmp_path, ranks, prepare):
    for whole, parts in on_ranks(ranks, _whole_and_in_parts, tmp_path, prepare=prepare):
        torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    assert series(tmp_path / "parts", "loss") == series(tmp_path / "whole", "loss")


def _options_of_prepare(rt, folder):
    hsdp = kit.train(rt, folder / "hsdp", steps=2, prepare={"dp_mode": "hsdp", "dp_shard": 2, "blocks": None})[1]
    half = devkit.Runtime(rt.job, precision="bf16")
    fp8 = kit.train(half, folder / "fp8", steps=1, prepare=FSDP | {"fp8": "tensorwise"})[1]
    return hsdp, fp8


def test_hsdp_and_fp8_train_any_module(tmp_path):
    expected = kit.train_plainly()[1]
    for hsdp, fp8 in on_ranks(4, _options_of_prepare, tmp_path):
        torch.testing.assert_close(list(hsdp.values()), expected[:2], rtol=0, atol=1e-6)
        errors = [(fp8[1][name] - gradient).norm() / gradient.norm() for name, gradient in expected[0].items()]
        assert 0.01 < max(errors) < 0.25
    assert checkpoint_kit.run_json(tmp_path / "fp8")["fp8"]["converted"] == 2


def _batch_norm(rt, folder):
    """Under FSDP each rank starts from other weights, and must end as under DDP."""

    def run(name, dp_mode, steps):
        torch.manual_seed(rt.rank)
        model = rt.prepare(nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), dp_mode=dp_mode)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        with devkit.Loop(rt, folder / name, state={"net": model, "sgd": optimizer}, steps=steps) as loop:
            for inputs, targets in loop.batches(rt.loader(kit.samples(), batch_size=8, drop_last=True)):
                rt.backward(loss := F.mse_loss(model(inputs), targets))
                rt.step(optimizer)
                loop.report(loss=loss)
        return rt.full_state_dict(model)

    run("parts", "fsdp", 2)
    return run("ddp", "ddp", 5), run("parts", "fsdp", 5)


def test_running_statistics_follow_rank_0_under_fsdp_too(tmp_path):
    for ddp, fsdp in on_ranks(2, _batch_norm, tmp_path):
        torch.testing.assert_close(fsdp, ddp, rtol=0, atol=1e-6)


def _around_the_wrapper(rt):
    model = rt.prepare(kit.new_net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for through in (model.module, model, model.module):
        for inputs, targets in rt.loader(kit.samples(), batch_size=kit.SAMPLES):
            rt.backward(F.mse_loss(through(inputs), targets))
        if through is not model:
            rt.step(optimizer)
    return rt.full_state_dict(model), copy.deepcopy(model) is not model


def test_a_pass_around_the_ddp_wrapper_is_still_averaged():
    model, (inputs, targets) = kit.new_net(), kit.samples().tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for passes in (1, 2):
        (passes * F.mse_loss(model(inputs), targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
    for weights, _ in on_ranks(2, _around_the_wrapper):
        torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=1e-6)


class Counting:
    """An iterable that keeps its own place, which differs between the ranks."""

    def __init__(self, rank):
        self.place = 100 * rank

    def __iter__(self):
        for _ in range(3):
            self.place += 1
            yield self.place

    def state_dict(self):
        return {"place": self.place, "as_tensor": torch.tensor(self.place)}

    def load_state_dict(self, state):
        assert state["place"] == state["as_tensor"]
        self.place = state["place"]


def _other_sources(rt, folder):
    def run(name, steps, source=None, **state):
        with devkit.Loop(rt, folder / name, state=state, steps=steps) as loop:
            return [(batch, loop.report(loss=0.0))[0] for batch in loop.batches(source)]

    seen = {}
    for steps in (2, 5):
        counting, best = Counting(rt.rank), {"loss": math.inf if steps == 2 else 0}
        seen["own"] = run("own", steps, counting, data=counting, best=best), best
        seen["list"], seen["steps"] = run("list", steps, "abc"), run("steps", steps)
        seen["function"] = run("function", steps, lambda first: range(10 * first, 99, 10))
    return seen


def test_every_kind_of_source_goes_on_from_its_place(tmp_path):
    for rank, seen in enumerate(on_ranks(2, _other_sources, tmp_path)):
        own = [100 * rank + place for place in (3, 4, 5)], {"loss": math.inf}
        assert seen == {"own": own, "list": ["c", "a", "b"], "steps": [3, 4, 5], "function": [30, 40, 50]}


def _accumulate_and_spike(rt, folder):
    def run(name, steps, every=1, **options):
        model = rt.prepare(kit.new_net())
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
        state, (inputs, targets) = {"model": model, "optimizer": optimizer}, kit.samples().tensors
        with devkit.Loop(rt, folder / name, state=state, steps=steps, keep=0, log_every=4, **options) as loop:
            for step in loop.batches():
                rt.backward(loss := F.mse_loss(model(inputs), targets) * {14: 50, 15: math.nan}.get(step, 1))
                if step % every == 0:
                    rt.step(optimizer)
                loop.report(loss=loss)
        return rt.full_state_dict(model)

    run("accumulated", 9, every=3, save_every=2)
    skipping = {"on_spike": "skip", "on_nonfinite": "skip"}
    before, after = run("skipped", 13, **skipping), run("skipped", 15, **skipping)
    return before, after, run("warned", 14, on_spike="warn")


def test_spikes_are_skipped_after_a_resume_and_saves_wait_for_an_update(tmp_path, capsys):
    for before, skipped, warned in on_ranks(2, _accumulate_and_spike, tmp_path):
        torch.testing.assert_close(skipped, before, rtol=0, atol=0)
        assert not torch.equal(warned["last.weight"], before["last.weight"])
    assert checkpoint_kit.saved_steps(tmp_path / "accumulated") == [3, 6, 9]
    assert [series(tmp_path / "skipped", field)[-1] for field in ("skipped_steps", "spikes")] == [[14, 15], [14]]
    assert [series(tmp_path / "warned", field)[-1] for field in ("skipped_steps", "spikes")] == [None, [14]]
    assert capsys.readouterr().out.count("Step 14 is a spike") == 2


def _refusals(rt, folder):
    said = []

    def attempt(state=None, source=None, **options):
        with (
            pytest.raises(devkit.Refusal) as refusal,
            devkit.Loop(rt, folder, state=state or {}, **{"steps": 3, **options}) as loop,
        ):
            next(loop.batches(source))
        said.append(str(refusal.value))

    model, stray = rt.prepare(kit.new_net()), nn.Linear(2, 2)
    attempt({"model": model, "optimizer": torch.optim.SGD([*model.parameters(), *stray.parameters()])})
    attempt({"model": stray, "optimizer": torch.optim.SGD(stray.parameters())})
    attempt({"best": 0.5})
    attempt({"odd": {"function": print}})
    attempt(source=iter([1, 2]))
    attempt(steps=None)
    attempt(tracker="tensorbored")
    kit.train(rt, folder, steps=1)
    optimizer, schedule = kit.optimizer_and_schedule(model)
    attempt({"model": model, "optimizer": optimizer, "schedule": schedule}, rt.loader(kit.samples(), batch_size=8))
    attempt({"model": model, "average": copy.deepcopy(rt.unwrap(model))})
    attempt({"model": stray})
    for options in ({"blocks": nn.Conv1d}, {"dp_mode": "zero"}):
        with pytest.raises(devkit.Refusal) as refusal:
            rt.prepare(kit.new_net(), **options)
        said.append(str(refusal.value))
    return said


def test_what_would_be_lost_is_refused(tmp_path):
    expected = [
        *(
            "no checkpoint would",
            "would drift apart",
            "cannot be restored",
            "odd.function is a builtin",
            "find its place",
        ),
        *("steps= or epochs=", "Give one of tensorboard", "batch_size was 7 and is now 8", "nothing for average"),
        *("does not fit this model", "no Conv1d", "Give one of ddp"),
    ]
    for said in on_ranks(2, _refusals, tmp_path / "run"):
        assert [text for text, message in zip(expected, said, strict=True) if text not in message] == []


def test_a_state_dict_comes_back_as_it_was():
    tied = torch.arange(3)
    plain = {"$": (1, [2.5, -math.inf, None]), 7: Counter({3: 2}), "set": {"a"}, "last": deque([b"\xff"], 4)}
    plain |= {"number": np.float32(0.1), "kind": torch.bfloat16, "path": Path("a"), "large": 2**100}
    array = np.arange(6, dtype=">u4").reshape(2, 3).T
    encoder = Encoder()
    stored = json.loads(json.dumps(encoder.encode([plain, array, tied, tied], "x"), allow_nan=False))
    back, back_array, *tensors = decode(stored, None, lambda name, *_: encoder.tensors[name])
    assert repr(back) == repr(plain) and all(tensor is tied for tensor in tensors) and len(encoder.tensors) == 2
    assert back_array.dtype == array.dtype and back_array.tolist() == array.tolist()


def test_the_hand_written_gpt_learns_and_imports_no_language_library(tmp_path):
    flags = ["--backend", "cpu", "--out", tmp_path / "run", "--width", 32, "--layers", 1, "--steps", 20, "--lr", 0.03]
    script = harness.ROOT / "examples" / "own_gpt.py"
    result = harness.run_command([sys.executable, "-X", "importtime", script, *flags, "--data", script])
    assert result.returncode == 0 and "checkpoint export" in result.stdout, result.stdout + result.stderr[-3000:]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "devkit.loop.step_end" in imported and not imported & {"transformers", "datasets"}
    assert series(tmp_path / "run", "val_loss")[-1] < series(tmp_path / "run", "loss")[0] - 1


def _fail_after_the_report(loop, model):
    if loop.step == 5:
        raise ConnectionError("my own tracker is down")


def test_an_error_after_the_report_is_saved_first(tmp_path):
    with pytest.raises(harness.RanksFailed, match="my own tracker is down"):
        on_ranks(2, kit.train, tmp_path / "run", during=_fail_after_the_report)
    assert checkpoint_kit.saved_steps(tmp_path / "run") == [5]


def test_a_stored_loop_of_format_2_still_resumes(tmp_path):
    """The fixture ended after step 4 on two FSDP ranks. Never write it again: add one for each new format."""
    folder = shutil.copytree(harness.ROOT / "tests" / "fixtures" / "format-2" / "loop", tmp_path / "loop")
    ((_, gradients, weights),) = on_ranks(1, kit.train, folder)
    assert min(gradients) == 5
    torch.testing.assert_close(weights, dict(kit.train_plainly()[2]), rtol=0, atol=1e-5)
