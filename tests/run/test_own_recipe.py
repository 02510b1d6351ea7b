"""A recipe with flags, optimizers and numbers of its own."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest
import torch
import torch.nn.functional as F

import devkit
from devkit.loop.report.metrics import read_metrics
from devkit.run.naming import run_folder
from tests.support import checkpoint_kit as kit
from tests.support import harness


@dataclass(frozen=True, kw_only=True)
class Mine(devkit.Settings):
    smoothing: float = 0.0
    teacher: Path | None = devkit.setting(None, "a model to learn from", at_resume="fixed")
    modes: "list[Literal['a', 'b']]" = field(default_factory=list)
    weight_decay: float = 0.3


def _train_smoothed(rt, settings):
    def loss(logits, targets):
        return F.cross_entropy(logits, targets, label_smoothing=settings.smoothing, reduction="none")

    with devkit.Run(rt, settings) as run:
        model = devkit.prepare_model(rt, run.spec, run.settings, loss=loss)
        optimizer = devkit.build_optimizer(model, run.settings)
        for batch in run.batches(model, optimizer):
            share = model.forward_backward(batch)
            grad_norm = rt.step(optimizer)
            own = {"mine": share, "as_float": share.item(), "whole": rt.sum(share), "rank": rt.rank}
            if batch.step == 3:
                own["doubled"] = 2 * share
            run.report(loss=share, grad_norm=grad_norm, lr=0.0, **own)


def _recipe(argv):
    devkit.launch_recipe(_train_smoothed, [str(word) for word in argv], settings_class=Mine)


def test_its_flags_and_numbers_are_recorded(tmp_path):
    out = tmp_path / "run"
    (tmp_path / "a.toml").write_text('smoothing = 0.2\nmodes = ["b"]\n')
    argv = kit.command(out, "--config", tmp_path / "a.toml", "--teacher", "big", "--spawn", 2)[1:]
    result = harness.start_call(_recipe, argv).wait()
    assert result.returncode == 2 and "doubled differs between the ranks" in result.stderr, result.output
    assert result.stdout.count("rank differs between the ranks, so it is logged as rank/rank0") == 1
    assert kit.saved_steps(out)[-1] >= 3
    for line in read_metrics(out):
        assert line["rank/rank0"] == 0 and "rank" not in line
        assert [line["mine"], line["as_float"], line["whole"]] == pytest.approx([line["loss"]] * 3, abs=1e-6)
    own = {"smoothing": 0.2, "teacher": "big", "modes": ["b"], "weight_decay": 0.3}
    assert kit.run_json(out)["settings"].items() >= own.items()
    again = devkit.parse_settings(["--config", str(out / "run.json")], settings_class=Mine)
    assert (again.smoothing, again.teacher, again.modes) == (0.2, Path("big"), ["b"])
    assert "--teacher was big and is now" in harness.start_call(_recipe, [*argv, "--teacher", "small"]).wait().stderr


def test_its_flags_are_in_the_help_and_in_the_default_out(capsys):
    with pytest.raises(SystemExit):
        devkit.parse_settings(["--help"], settings_class=Mine)
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("--smoothing X", "a model to learn from", "--modes a|b", "(default: 0.3)"))
    usual = {"weight_decay": 0.1}
    names = [run_folder(each, 1) for each in (devkit.Settings(), Mine(**usual), Mine(**usual, smoothing=0.1), Mine())]
    assert names[0] == names[1] and len(set(names)) == 3


def test_a_class_that_cannot_give_flags_is_refused():
    class Undecorated(devkit.Settings):
        smoothing: float = 0.0

    @dataclass(frozen=True, kw_only=True)
    class Odd(devkit.Settings):
        table: dict | None = None

    @dataclass(frozen=True, kw_only=True)
    class Needy(devkit.Settings):
        teacher: str

    for settings_class, said in ((Undecorated, "@dataclass"), (Odd, "no flag can give"), (Needy, "needs --teacher")):
        with pytest.raises(devkit.Refusal, match=said):
            devkit.parse_settings([], settings_class=settings_class)


class Wrapper:
    """Two optimizers behind one, as people write it for Muon."""

    def __init__(self, matrices, rest):
        self.members = {"matrices": matrices, "rest": rest}
        self.param_groups, self.steps = matrices.param_groups + rest.param_groups, 0

    def step(self):
        self.steps += 1
        for member in self.members.values():
            member.step()

    def zero_grad(self):
        for member in self.members.values():
            member.zero_grad()

    def state_dict(self):
        return {"steps": self.steps, **{name: member.state_dict() for name, member in self.members.items()}}

    def load_state_dict(self, state):
        self.steps = state["steps"]
        for name, member in self.members.items():
            member.load_state_dict(state[name])


def _two_optimizers(rt, argv, wrap, leave_after=None):
    with devkit.Run(rt, devkit.parse_settings([str(word) for word in argv[1:]])) as run:
        model = devkit.prepare_model(rt, run.spec, run.settings)
        matrices = torch.optim.SGD([w for w in model.parameters() if w.dim() == 2], lr=0.2, momentum=0.9, foreach=False)
        rest = torch.optim.AdamW([w for w in model.parameters() if w.dim() == 1], foreach=False)
        optimizer = Wrapper(matrices, rest) if wrap else [matrices, rest]
        seen = {"tokens": 0}
        for batch in run.batches(model, optimizer, state={"seen": seen}):
            lr = devkit.set_learning_rate(optimizer, batch.step, run.settings)
            assert [each.param_groups[0]["lr"] for each in (matrices, rest)] == pytest.approx([20 * lr, lr])
            loss = model.forward_backward(batch)
            seen["tokens"] += batch.tokens
            run.report(loss=loss, grad_norm=rt.step(optimizer, clip_norm=1.0), lr=lr, seen=seen["tokens"])
            assert not wrap or optimizer.steps == batch.step
            if batch.step == leave_after:
                break


def _both_kinds(rt, folder, name, flags, leave_after=None):
    for wrap in (True, False):
        argv = kit.command(folder / f"{name}-{wrap}", *flags, data=folder / "tokens.bin")
        _two_optimizers(rt, argv, wrap, leave_after)


def test_several_optimizers_keep_their_state_and_rates_through_layouts(tmp_path):
    kit.write_tokens(tmp_path / "tokens.bin")
    harness.run_ranks(_both_kinds, 2, tmp_path, "moved", ("--pp", 2), 3, precision="fp32")
    harness.run_ranks(_both_kinds, 2, tmp_path, "moved", ("--dp-mode", "fsdp"), precision="fp32")
    harness.run_ranks(_both_kinds, 1, tmp_path, "one", (), precision="fp32")
    for wrap in (True, False):
        moved, one = (tmp_path / f"{name}-{wrap}" for name in ("moved", "one"))
        assert all(line["seen"] == line["tokens"] for line in read_metrics(moved))
        ours, theirs = (kit.tensors(kit.checkpoint(out, kit.STEPS), ("model", "optimizer")) for out in (moved, one))
        assert any("momentum_buffer" in name for name in ours) and any("exp_avg" in name for name in ours)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def _adapter_added_late(rt, argv):
    with devkit.Run(rt, devkit.parse_settings([str(word) for word in argv[1:]])) as run:
        model = devkit.prepare_model(rt, run.spec, run.settings)
        model.module.model.layers[0].adapter = torch.nn.Linear(16, 16)
        next(run.batches(model, torch.optim.AdamW(model.module.parameters())))


def test_weights_that_no_checkpoint_would_hold_are_refused(tmp_path):
    with pytest.raises(harness.RanksFailed, match=r"adapter.weight was added .* transform="):
        harness.run_ranks(_adapter_added_late, 1, kit.command(tmp_path / "run"), precision="fp32")
    assert not (tmp_path / "run").exists()


def _wrapped_muon(rt, folder):
    for name, leave_after in (("whole", None), ("parts", 3), ("parts", None)):
        with devkit.Run(rt, devkit.parse_settings([str(word) for word in kit.command(folder / name)[1:]])) as run:
            model = devkit.prepare_model(rt, run.spec, run.settings)
            muon = torch.optim.Muon([weight for weight in model.parameters() if weight.dim() == 2], lr=0.02)
            optimizer = Wrapper(muon, torch.optim.AdamW([weight for weight in model.parameters() if weight.dim() == 1]))
            for batch in run.batches(model, optimizer):
                lr = devkit.set_learning_rate(optimizer, batch.step, run.settings)
                assert muon.param_groups[0]["lr"] == pytest.approx(2 * lr)
                run.report(loss=model.forward_backward(batch), grad_norm=rt.step(optimizer), lr=lr)
                if batch.step == leave_after:
                    break


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_a_wrapped_muon_of_torchs_keeps_its_state_and_its_rate(tmp_path):
    harness.run_ranks(_wrapped_muon, 1, tmp_path, precision="fp32")
    kit.assert_identical(tmp_path / "parts", tmp_path / "whole")
