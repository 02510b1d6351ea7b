"""A loop's own decisions (finish, stop, save, the best checkpoint), and state that must survive a resume."""

import gc
import os
import signal
import time

import pytest
import torch
import torch.nn.functional as F

import devkit
from devkit.core.messages import collected
from devkit.loop import garbage
from devkit.loop.checkpoint import writer
from devkit.loop.checkpoint.manifest import verify
from devkit.loop.checkpoint.weights import read_state
from devkit.loop.report.metrics import read_metrics
from tests.support import checkpoint_kit, harness
from tests.support import loop_kit as kit
from tests.support.checkpoint_kit import checkpoint, run_json, saved_steps

VAL_LOSSES = {2: 5.0, 4: 1.0, 6: 3.0, 8: 2.0, 10: 4.0, 12: 1.5}
_SLOW_LAYOUTS = [(1, "ddp"), (2, "fsdp"), (3, "ddp"), (3, "fsdp")]
LAYOUTS = [(2, "ddp"), *(pytest.param(layout, marks=pytest.mark.slow) for layout in _SLOW_LAYOUTS)]


def new_net():
    torch.manual_seed(1)
    return torch.nn.Sequential(torch.nn.Linear(5, 4, bias=False), torch.nn.Tanh(), torch.nn.Linear(4, 1, bias=False))


def _train(rt, folder, dp_mode="ddp", *, before=None, updated=None, after=None, validate=None, state=None, **options):
    """Each hook is given the loop, and breaks out of it by returning True. Returns the status, steps and weights."""
    best = rt.prepare(new_net().requires_grad_(False), dp_mode=dp_mode)
    model = rt.prepare(new_net(), dp_mode=dp_mode)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    state, trained = {"model": model, "optimizer": optimizer, "best": best, **(state or {})}, []
    if validate:
        options |= {"validate": lambda: validate(loop, state), "eval_every": options.get("eval_every", 2)}
    with devkit.Loop(rt, folder, state=state, **{"steps": 12, "log_every": 1, "keep": 0, **options}) as loop:
        for inputs, targets in loop.batches(rt.loader(kit.samples(), batch_size=kit.SAMPLES)):
            if before and before(loop):
                break
            rt.backward(loss := F.mse_loss(model(inputs), targets))
            rt.step(optimizer)
            trained.append(loop.step)
            if updated and updated(loop):
                break
            loop.report(loss=loss)
            if after and after(loop):
                break
    return loop.status, trained, rt.full_state_dict(model)


def plain_weights(steps, change_after=None):
    model, (inputs, targets) = new_net(), kit.samples().tensors
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        if change_after and step % change_after == 0:
            optimizer.param_groups[0]["lr"] /= 2
    return dict(model.state_dict())


def assert_weights(weights, steps, **options):
    torch.testing.assert_close(dict(weights), plain_weights(steps, **options), rtol=0, atol=1e-5)


def _collect_garbage(rt, folder):
    """Rank 1 alone collects its young objects often, in step 3. Returns the steps that end in a full collection."""
    garbage._FIRST_SECONDS, counts, thresholds = 0, {}, gc.get_threshold()

    def count(loop):
        counts[loop.step] = gc.get_stats()[2]["collections"]
        for _ in range(20 if (loop.step, rt.rank) == (3, 1) else 0):
            gc.collect(1)

    gc.collect()
    _train(rt, folder, before=count, steps=7)
    assert gc.get_threshold() == thresholds
    return [step for step in range(1, 7) if counts[step + 1] > counts[step]]


def test_all_ranks_collect_their_garbage_after_the_same_step(tmp_path):
    assert harness.run_ranks(_collect_garbage, 2, tmp_path / "run", threads=1) == [[4], [4]]


def _val_loss(loop, state):
    return VAL_LOSSES.get(loop.step, 9.0)


def _track_the_best(loop, state):
    """Changes a dict, a model and the optimizer."""
    state["optimizer"].param_groups[0]["lr"] /= 2
    state["seen"]["steps"] = [*state["seen"]["steps"], loop.step]
    for kept, weight in zip(state["best"].parameters(), state["model"].parameters(), strict=True):
        kept.copy_(weight)
    return 1.0


def _at(step, action=None, rank=None):
    def hook(loop, *_):
        if loop.step == step and rank in (None, torch.distributed.get_rank()):
            return getattr(loop, action)() if action else True

    return hook


def _all_cases(rt, folder, dp_mode):
    def train(name, **options):
        return _train(rt, folder / name, dp_mode, **options)

    endings = {
        "finish": {"updated": _at(3, "finish"), "validate": _val_loss},
        "break": {"after": _at(3), "validate": _val_loss},
        "break-before-report": {"updated": _at(3)},
        "break-at-the-top": {"before": _at(4)},
        "from-validate": {"validate": lambda loop, state: _at(3, "finish")(loop) or 1.0, "eval_every": 3},
        "after-end-step": {"after": lambda loop: loop.end_step() or _at(3, "finish")(loop), "validate": _val_loss},
        "one-rank": {"after": _at(3 - (rt.world_size > 1), "finish", rank=rt.world_size - 1)},
    }
    found = {name: [train(name, **hooks), train(name)] for name, hooks in endings.items()}
    found["extended"] = train("extended", after=_at(3)), train("extended", steps=5)
    found["stop"] = train("stop", after=_at(3, "stop"), steps=5), train("stop", steps=5)
    train("save", after=lambda loop: _at(2, "save")(loop) or _at(4, "save", rank=0)(loop), steps=7)
    train("clock", after=lambda loop: time.sleep(0.07 * rt.is_main), save_minutes=0.001, steps=4)
    best = {"validate": _val_loss, "keep_best": "val_loss", "keep": 1, "save_every": 3}
    train("best", after=_at(5, "stop"), **best)
    train("best", **best)
    train("best-is-last", **best | {"steps": 4})
    best["save_every"] = 4
    train("best-dropped", after=_at(4, "stop"), **best)
    train("best-dropped", keep=1)
    seen = {"steps": []}
    for steps in (2, 4, 4):
        seen["steps"] = []
        found["changes"] = train("changes", validate=_track_the_best, state={"seen": seen}, steps=steps), seen
    return found


@pytest.fixture(scope="module", params=LAYOUTS, ids=str)
def cases(request, tmp_path_factory):
    folder, (ranks, dp_mode) = tmp_path_factory.mktemp("control"), request.param
    return folder, harness.run_ranks(_all_cases, ranks, folder, dp_mode, precision="fp32", threads=1)


@pytest.mark.parametrize(
    "name",
    ["finish", "break", "break-before-report", "break-at-the-top", "from-validate", "after-end-step", "one-rank"],
)
def test_a_run_that_ends_early_is_finished_and_stays_so(cases, name):
    folder, by_rank = cases
    for (status, trained, _), (again, trained_again, weights) in (found[name] for found in by_rank):
        assert (status, trained, again, trained_again) == ("finished", [1, 2, 3], "finished", [])
        assert_weights(weights, 3)
    lines = read_metrics(folder / name)
    assert [line["step"] for line in lines] == ([1, 2] if name == "break-before-report" else [1, 2, 3])
    assert ("val_loss" in lines[-1]) == (name in ("finish", "break", "from-validate", "after-end-step"))
    assert (saved_steps(folder / name), run_json(folder / name)["status"]) == ([3], "finished")


@pytest.mark.parametrize(("name", "status"), [("extended", "finished"), ("stop", "interrupted")])
def test_a_stopped_run_goes_on_and_other_steps_extend_one_that_ended_early(cases, name, status):
    for first, (_, trained, weights) in (found[name] for found in cases[1]):
        assert (first[0], trained) == (status, [4, 5])
        assert_weights(weights, 5)


def test_ranks_save_together_on_request_and_by_the_clock(cases):
    folder, delay = cases[0], int(len(cases[1]) > 1)
    assert saved_steps(folder / "save") == [2, 4 + delay, 7]
    assert set(saved_steps(folder / "clock")) >= ({2, 4} if delay else {1, 2, 3, 4})


def test_the_best_checkpoint_outlives_pruning_and_resumes(cases):
    folder = cases[0]
    assert [saved_steps(folder / name) for name in ("best", "best-is-last", "best-dropped")] == [[4, 12], [4], [4, 12]]
    assert run_json(folder / "best")["best"] == {"metric": "val_loss", "step": 4, "value": 1.0}
    assert_weights(read_state(verify(checkpoint(folder / "best", 4)), "model"), 4)


def test_what_validate_changes_is_in_the_checkpoint(cases):
    for (status, trained, weights), seen in (found["changes"] for found in cases[1]):
        assert (status, trained, seen) == ("finished", [], {"steps": [2, 4]})
        assert_weights(weights, 4, change_after=2)
    assert_weights(read_state(verify(checkpoint(cases[0] / "changes", 4)), "best"), 4, change_after=2)


def _die_before_the_second_save(rt, folder, dies):
    save = writer.Writer.save

    def save_or_die(self, manifest, replaces):
        if dies and replaces:
            os.kill(os.getpid(), signal.SIGKILL)
        save(self, manifest, replaces)

    writer.Writer.save, seen = save_or_die, {"steps": []}
    return _train(rt, folder, validate=_track_the_best, state={"seen": seen}, steps=2)[:2], seen


def test_a_kill_between_a_validation_and_its_save_repeats_the_validation(tmp_path):
    assert harness.start_ranks(_die_before_the_second_save, 1, tmp_path, True).wait().returncode
    assert saved_steps(tmp_path) == [2] and "val_loss" in read_metrics(tmp_path)[-1]
    checkpoint(tmp_path, 2).rename(tmp_path / "checkpoints" / ".replaced-step-00000002")  # as a later kill leaves it
    assert harness.run_ranks(_die_before_the_second_save, 1, tmp_path, False) == [(("finished", []), {"steps": [2]})]
    assert [line["step"] for line in read_metrics(tmp_path)] == [1, 2]


def _refusals(rt, folder):
    said = {}

    def attempt(name, function=_train, **options):
        with pytest.raises(devkit.Refusal) as refusal:
            function(rt, folder / name, **options)
        said[name] = str(refusal.value)

    def step_from(first, optimizer):
        return lambda loop: loop.step >= first and optimizer().step()

    outside = torch.ones(2, requires_grad=True)
    outside.grad = torch.ones(2)
    adam = torch.optim.Adam([outside])
    attempt("early", updated=step_from(1, lambda: adam))
    attempt("late", updated=step_from(4, lambda: adam))
    _train(rt, folder / "inner-loop", updated=step_from(1, lambda: torch.optim.Adam([outside])), steps=3)
    for name, entry in (("dropped", {"a": 1}), ("per-rank", {"a": rt.rank})):
        _train(rt, folder / name, state={"mine": entry}, steps=1)
    attempt("dropped")
    attempt("no-validation", keep_best="val_loss")
    attempt("no-such-metric", keep_best="error", validate=_val_loss)
    attempt("higher-is-better", keep_best="val/acc_top1", validate=lambda: {"val/acc_top1": 0.5})
    _train(rt, folder / "fewer-steps", after=_at(3, "stop"))
    attempt("fewer-steps", steps=2)
    attempt("inner-loop", resume="never")
    attempt("momentum", _with_momentum, gives_optimizer=False)
    _with_momentum(rt, folder / "added", gives_optimizer=False, steps=1)
    with collected() as lines:
        _with_momentum(rt, folder / "added", gives_optimizer=True)
    assert "optimizer was not in the loop's state at step 1, so it starts afresh." in lines
    attempt("added", _with_momentum, gives_optimizer=True, lr=0.5, steps=4)
    return said


def _with_momentum(rt, folder, gives_optimizer, steps=3, lr=0.1):
    model, (inputs, targets) = rt.prepare(new_net()), kit.samples().tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    with devkit.Loop(
        rt, folder, state={"model": model} | ({"optimizer": optimizer} if gives_optimizer else {}), steps=steps
    ) as loop:
        for _ in loop.batches():
            rt.backward(loss := F.mse_loss(model(inputs), targets))
            rt.step(optimizer)
            optimizer.param_groups[0]["lr"] *= 0.9
            loop.report(loss=loss)


def _on_other_ranks(rt, folder):
    with pytest.raises(devkit.Refusal, match="mine that differed between its 2 ranks"):
        _train(rt, folder / "per-rank", state={"mine": {}}, steps=2)
    mine = {}
    _train(rt, folder / "branch", state={"mine": mine}, steps=2, resume=folder / "per-rank")
    return mine, _train(rt, folder / "branch-without", steps=2, resume=folder / "dropped")[1]


def test_state_that_a_resume_would_lose_is_refused_in_a_scripts_own_words(tmp_path):
    expected = {
        "early": "Adam steps outside the loop's state, so a resume would lose its training",
        "late": "Adam steps outside",
        "momentum": "SGD steps outside the loop's state, so a resume would lose its state",
        "dropped": "holds mine, which is not in the loop's state now",
        "no-validation": 'keep_best="val_loss" names no result',
        "no-such-metric": "Give one of: val_loss. Step 2 is saved",
        "higher-is-better": "lowest value, and prune the best",
        "fewer-steps": "steps=2 leaves nothing",
        "inner-loop": 'resume="never" will not overwrite',
        "added": "lr=0.5, which would have no effect",
    }
    for said in harness.run_ranks(_refusals, 2, tmp_path, precision="fp32", threads=1, flags=False):
        assert {name: text for name, text in said.items() if expected[name] not in text or " --" in text} == {}
    assert [saved_steps(tmp_path / name) for name in ("early", "late")] == [[], [5]]
    assert harness.run_ranks(_on_other_ranks, 1, tmp_path, precision="fp32") == [({"a": 0}, [2])]


def test_a_recipe_keeps_its_best_checkpoint_and_refuses_an_unknown_metric(tmp_path):
    out = tmp_path / "run"
    assert "Give one of: val_loss" in checkpoint_kit.refused(out, "--keep-best", "accuracy")
    checkpoint_kit.train(out, "--keep-best", "val_loss", "--keep", 1, "--eval-every", 1, "--save-every", 0)
    best = min(read_metrics(out), key=lambda line: line["val_loss"])["step"]
    assert best < 8 and saved_steps(out) == [best, 8]
