"""devkit doctor, the conformance suite, and a third party's backend."""

import json
import os
import shutil
import sys

import pytest
import torch

import devkit
from backends.cuda import CudaBackend
from backends.xpu import XpuBackend
from devkit.commands import main
from devkit.tools.doctor.speed import judge_rates
from tests.support import checkpoint_kit as kit
from tests.support import harness
from tests.support.simulated.plug_in import needs_device, simulated_backends, write_package  # noqa: F401

pytestmark = pytest.mark.usefixtures("simulated_backends")


def doctor(*flags, **options):
    result = harness.run_cli(["doctor", "--json", *flags], **options)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report, {check["name"]: check for check in report["checks"]}


def test_each_backend_is_listed_with_its_reason():
    result = harness.run_cli(["doctor"], env={"GLOO_SOCKET_IFNAME": "nowhere0"})
    assert result.returncode == 0 and "usable, with gloo" in result.stdout
    assert all(f"\n{name} " in result.stdout for name in ("cuda", "xpu", "cpu", "sim"))
    assert "GLOO_SOCKET_IFNAME=nowhere0 names no network interface" in result.stdout


@pytest.mark.slow
def test_four_ranks_pass_every_check():
    groups = ("device", "collectives", "speed", "training", "resume")  # The last, which compiles, is tested below.
    report, checks = doctor("--backend", "cpu", "--share-device", "--timeout", 300, "--checks", *groups)
    assert report["ok"] and checks["save and resume"]["status"] == "passed", report
    assert {"all-to-all", "training, hsdp", "training, fsdp x tp 2 x pp 2", "link bandwidth"} <= checks.keys()
    assert len(checks["matmul rate"]["per_rank"]) == 4


@pytest.mark.slow
def test_the_tuned_path_passes_its_checks():
    _, checks = doctor("--backend", "tuned", "--spawn", 2, "--checks", "tuned", timeout=900)
    assert {name: check["status"] for name, check in checks.items()} == dict.fromkeys(
        ("compile", "compile, fsdp", "graphs", "fp8"), "passed"
    ), checks


def _break_the_compiler_and_lose_the_moments(rank):
    from devkit.run.run import Run

    def broken(*args, **kwargs):
        raise RuntimeError("no compiler")

    def batches_with_a_fresh_optimizer(run, model, optimizer):
        for number, batch in enumerate(batches(run, model, optimizer)):
            if number == 0:
                optimizer.state.clear()
            yield batch

    batches, Run.batches = Run.batches, batches_with_a_fresh_optimizer
    torch.compile = lambda *args, **kwargs: broken


def test_a_broken_compiler_and_a_resume_that_loses_state_are_caught():
    _, checks = doctor(
        "--backend", "cpu", "--checks", "resume", "tuned", before=_break_the_compiler_and_lose_the_moments
    )
    statuses = {name: check["status"] for name, check in checks.items()}
    assert statuses == {"save and resume": "failed", "compile": "warning", "graphs": "skipped", "fp8": "passed"}, checks
    assert "values are wrong" in checks["save and resume"]["detail"] and "no compiler" in checks["compile"]["detail"]


def test_a_collective_with_wrong_values_is_caught():
    report, checks = doctor("--backend", "strict", "--collective", "wrong", "--spawn", 2, "--checks", "collectives")
    assert not report["ok"] and checks["broadcast"]["status"] == "passed"
    assert checks["all-reduce sum"]["detail"].startswith("on rank 1, bf16")


def test_a_collective_that_hangs_is_caught():
    flags = ("--backend", "strict", "--collective", "hanging", "--spawn", 2, "--checks", "collectives", "--timeout", 4)
    report, checks = doctor(*flags, timeout=90)
    assert not report["ok"] and "hangs" in checks["broadcast"]["detail"]


def _lose_a_gradient(rank):
    from devkit.lm.engine.pipeline import Pipeline

    Pipeline.sum_tied_gradient = lambda *args: None


def test_a_layout_that_trains_wrongly_is_caught():
    _, checks = doctor(
        "--backend", "cpu", "--spawn", 2, "--checks", "training", "--timeout", 300, before=_lose_a_gradient
    )
    assert {name.split(" in ")[0] for name, check in checks.items() if check["status"] == "failed"} == {
        "training, pp 2"
    }
    assert checks["training, pp 2"]["status"] == "failed"


def _exit_in_a_broadcast(rank):
    torch.distributed.broadcast = lambda *args, **kwargs: os._exit(0)


def test_a_library_that_exits_with_0_is_caught():
    report, checks = doctor("--backend", "cpu", "--checks", "collectives", before=_exit_in_a_broadcast)
    assert not report["ok"] and "ended with status 0" in checks["broadcast"]["detail"]


def test_a_mismatched_ipex_is_caught_without_importing_it(tmp_path, monkeypatch):
    write_package(tmp_path, "intel-extension-for-pytorch", "2.5.10+xpu")
    (tmp_path / "intel_extension_for_pytorch.py").write_text("import os; os._exit(7)")
    monkeypatch.syspath_prepend(tmp_path)
    report, _ = doctor()
    assert not report["ok"] and "2.5.10+xpu was built for torch 2.5" in report["errors"][0]


def fresh_doctor(site):
    """In a process that has not imported torch yet."""
    result = harness.run_command(
        [sys.executable, "-m", "devkit", "doctor", "--json", "--backend", "cpu"], env={"PYTHONPATH": site}
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import os; os.exit(127)", "has no attribute 'exit'"),
        pytest.param("import os; os.abort()", "Aborted", marks=pytest.mark.slow),
    ],
)
def test_an_ipex_that_crashes_the_import_of_torch_is_caught(tmp_path, code, said):
    """torch loads the GPU builds by itself."""
    write_package(tmp_path, "intel-extension-for-pytorch", "2.5.10+xpu")
    (points,) = tmp_path.glob("*.dist-info/entry_points.txt")
    points.write_text("[torch.backends]\nipex = intel_extension_for_pytorch:_autoload\n")
    (tmp_path / "intel_extension_for_pytorch.py").write_text(code)
    report = fresh_doctor(tmp_path)
    crash, mismatch = report["errors"]
    assert "loads intel-extension-for-pytorch 2.5.10+xpu" in crash and said in crash
    assert "was built for torch 2.5" in mismatch and report["backends"]["cpu"]["usable"]


def test_a_torch_that_does_not_import_is_reported(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    (error,) = fresh_doctor(tmp_path)["errors"]
    assert "libcudnn.so.9" in error and "Reinstall torch" in error


def _doctor_beside_an_unusable_gpu(*flags):
    CudaBackend.has_hardware = lambda self: True
    CudaBackend.unavailable_reason = XpuBackend.unavailable_reason = lambda self: "The build is missing."
    sys.path[:] = [folder for folder in sys.path if not os.path.exists(f"{folder}/simulated-1.dist-info")]
    return main(["doctor", *flags])


def test_a_gpu_that_cannot_be_used_is_a_failure_unless_the_cpu_was_asked_for():
    auto, cpu = (
        harness.start_call(_doctor_beside_an_unusable_gpu, "--backend", name).wait() for name in ("auto", "cpu")
    )
    assert auto.returncode == 1 and "has a GPU that the cuda backend cannot use" in auto.stdout
    assert cpu.returncode == 0 and "see the warnings above" in cpu.stdout.splitlines()[-1]


def test_the_report_holds_no_secret():
    env = {"HF_TOKEN": "hf_abcdefgh123", "NCCL_AUTH_KEY": "k3y", "TORCH_HOME": "/x/hf_abcdefgh123"}
    report, _ = doctor(env=env | {"DEVKIT_MIRROR": "https://me:pa55word@example.org/x?sig=s1gned"})
    assert "TORCH_HOME" in report["environment"]
    assert not [secret for secret in ("hf_abcdefgh123", "k3y", "pa55word", "s1gned") if secret in json.dumps(report)]


def test_a_slow_rank_is_named():
    assert judge_rates([10, 9.5, 10.2, 9.8], "x").status == "passed"
    outcome = judge_rates([10, 9.5, 4, 9.8], "x")
    assert outcome.status == "warning" and "slow: rank 2" in outcome.detail


def _conformance(rt):
    return devkit.check_conformance(rt, ["device", "collectives"])


@needs_device
def test_the_simulated_device_conforms():
    first, second = harness.run_ranks(_conformance, 2, backend="sim")
    assert first == second and {check.status for check in first} == {"passed"}


def test_a_third_partys_backend_installs_trains_and_conforms(tmp_path, monkeypatch):
    source = shutil.copytree(harness.ROOT / "examples" / "plug_in_backend", tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    installed = harness.run_command([*pip, "--target", tmp_path / "site", source])
    assert installed.returncode == 0, installed.output
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert "acme+gloo on Acme One" in kit.train(tmp_path / "run", "--backend", "acme").stdout
    assert "the Acme One has no FP8" in kit.refused(tmp_path / "fp8", "--backend", "acme", "--fp8", "rowwise")
    assert doctor("--backend", "acme", "--checks", "device", "collectives")[0]["ok"]
