"""The real intel-extension-for-pytorch, which patches torch on import. `make test-versions` installs it.

oneCCL's own bindings need an Intel GPU, so the strict collective stands in for them.
"""

import json
from importlib import import_module

import pytest

from backends import legacy_ccl
from tests.support import checkpoint_kit as kit
from tests.support import harness, layouts
from tests.support.simulated.plug_in import simulated_backends  # noqa: F401

IPEX = "intel-extension-for-pytorch"

pytestmark = [
    pytest.mark.skipif(IPEX not in legacy_ccl.installed_versions(), reason=f"needs torch 2.8 with {IPEX}"),
    pytest.mark.usefixtures("simulated_backends"),
]


def _import_ipex(rank):
    import_module(legacy_ccl.PACKAGES[IPEX])


outcome = layouts.matrix(
    {2: ["llama", "gpt2 --dp-mode fsdp --deferred-init", "qwen3 --tp 2", "mistral --cp 2", "llama --pp 2"]},
    backend="strict",
    before=_import_ipex,
)


def test_the_legacy_stack_matches_the_plain_loop(outcome):
    layouts.assert_matches_plain(outcome)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_a_run_resumes_bit_for_bit(tmp_path, mode):
    flags = ("--backend", "strict", "--spawn", 2, "--dp-mode", mode, *kit.DROPOUT)
    kit.train(tmp_path / "whole", *flags, before=_import_ipex)
    resumed = kit.train(
        tmp_path / "branch", *flags, "--resume", kit.checkpoint(tmp_path / "whole", 4), before=_import_ipex
    )
    assert "step 4/8" not in resumed.stdout and "step 5/8" in resumed.stdout
    weights = [(tmp_path / name / "model/model.safetensors").read_bytes() for name in ("whole", "branch")]
    assert weights[0] == weights[1]


def test_the_doctor_lists_it_and_finds_no_mismatch():
    report = json.loads(harness.run_cli(["doctor", "--json"]).stdout)
    assert report["ok"] and report["backends"]["xpu"]["versions"][IPEX].startswith("2.8")
