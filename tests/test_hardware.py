"""The real thing, on a machine that has a GPU. Elsewhere each test is skipped with the backend's reason."""

import json

import checkpoint_kit as kit
import harness
import layouts
import pytest

from backends.registry import load_backend

pytestmark = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "xpu")]
)


def ranks(name):
    return min(load_backend(name).device_count(), 2)


def test_the_doctor_finds_nothing(name):
    result = harness.run_cli(["doctor", "--backend", name, "--spawn", ranks(name), "--json"])
    assert result.returncode == 0 and len(json.loads(result.stdout)["checks"]) > 15, result.output


def test_each_layout_matches_the_plain_loop_on_the_cpu(name, tmp_path):
    cases = ["llama", "gpt2 --deferred-init --no-packing", "gemma2", "mistral --compile --activation-checkpointing"]
    if ranks(name) == 2:
        cases += ["llama --dp-mode fsdp", "qwen3 --tp 2", "mistral --cp 2", "llama --pp 2"]
    for outcome in layouts.train_cases(tmp_path, ranks(name), cases, name).values():
        layouts.assert_matches_plain(outcome)


def test_a_resume_in_the_native_precision_is_bit_identical(name, tmp_path):
    flags = ("--backend", name, "--spawn", ranks(name), "--precision", "auto", "--deterministic", *kit.DROPOUT)
    kit.train(tmp_path / "whole", *flags)
    kit.train(tmp_path / "parts", *flags, before=kit.stop_at(3))
    kit.train(tmp_path / "parts", *flags)
    kit.assert_identical(tmp_path / "parts", tmp_path / "whole")


def test_compiled_fp8_follows_bf16(name, tmp_path):
    result = harness.run_cli(["fp8", "--backend", name, "--steps", 50, "--against", "bf16", "--out", tmp_path / "run"])
    if result.returncode == 2 and "cannot run here" in result.stderr:
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.output
    fp8, bf16 = (kit.numbers(tmp_path / folder)[-1]["val_loss"] for folder in ("run", "run/against-bf16"))
    assert fp8 != bf16 and fp8 == pytest.approx(bf16, rel=0.03)
