"""Programs, commands and runs of release 0.1 keep working. The files in fixtures/release-0.1 must never be edited."""

import importlib
import shutil
import sys
from dataclasses import replace

import pytest

import devkit
from devkit.run.naming import run_folder
from tests.support import checkpoint_kit as kit
from tests.support import harness
from tests.support.simulated.plug_in import write_package

RELEASE = harness.ROOT / "tests" / "fixtures" / "release-0.1"
FORMAT_1 = RELEASE.parent / "format-1"


def _run_recipe(name, argv, site):
    sys.path[:0] = [str(RELEASE), str(site)]
    importlib.import_module(name).main([str(word) for word in argv[1:]])


@pytest.mark.parametrize(
    ("recipe", "flags", "tolerance"),
    [
        ("pretrain", ("--backend", "acme"), 1e-4),
        ("parallel3d", ("--spawn", 2, "--tp", 2), 1e-4),
        ("fp8", ("--no-compile",), 0.2),
    ],
)
def test_its_recipes_and_its_plug_in_resume_its_stored_run(tmp_path, recipe, flags, tolerance):
    out = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    write_package(tmp_path, "devkit-acme", "1", {"acme": "devkit_acme:AcmeBackend"})
    result = harness.start_call(
        _run_recipe, recipe, kit.command(out, *flags, data=FORMAT_1 / "tokens.bin"), tmp_path
    ).wait()
    assert result.returncode == 0 and "after step 4" in result.stdout, result.output
    for ours, theirs in zip(kit.numbers(out), kit.numbers(FORMAT_1 / "uninterrupted"), strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=0)
        assert ours["batch_checksum"] == theirs["batch_checksum"]


def _run_own_loop():
    sys.path.insert(0, str(RELEASE))
    devkit.launch(importlib.import_module("own_loop").main, backend="cpu", precision="fp32", spawn=2)


def test_its_own_loop_still_learns():
    result = harness.start_call(_run_own_loop).wait()
    assert result.returncode == 0 and float(result.stdout.split()[-1]) < 0.2, result.output


@pytest.mark.parametrize(
    ("flags", "ranks", "name"),
    [
        ("", 1, "tiny-7674a781"),
        ("--steps 7 --no-compile --log-every 3", 2, "tiny-4a177951"),
        ("--data a.txt --compile --activation-checkpointing --betas 0.8 0.9 --lr 1e-3", 1, "tiny-8b33f322"),
        ("--model org/big --pretrained --model-set a=1 b=2 --no-packing --val-data v --tp 2", 4, "big-478dc70e"),
        ("--config gpt2-124m-tokens.toml", 8, "gpt2-124m-3bf7560d"),
        ("--config llama-mini-wikipedia-xpu.toml", 8, "llama-mini-dddf43e7"),
        ("--config llama3-8b-slurm.toml", 8, "llama3-8b-6b262ab8"),
        ("--config llama3.2-1b-fp8.toml", 8, "llama3.2-1b-72053eea"),
        ("--config smollm2-tinystories-3d.toml", 8, "smollm2-1.7b-9e8312f8"),
    ],
)
def test_a_command_keeps_its_default_out(monkeypatch, flags, ranks, name):
    monkeypatch.chdir(RELEASE / "configs")
    assert run_folder(replace(devkit.parse_settings(flags.split()), out=None), ranks).name == name
