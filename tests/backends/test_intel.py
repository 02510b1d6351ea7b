"""What oneCCL and Intel's kernels really do, through the real xpu class and stand-ins. None of it touches hardware."""

import operator
import os
import re
import threading
import time
from functools import partial

import pytest
import torch

from backends import gpu
from backends.base import Placement
from backends.cpu import CpuBackend
from backends.xpu import XpuBackend
from devkit.launchers import rank
from devkit.models.weights import init
from tests.support import checkpoint_kit as kit
from tests.support import gpu_doubles, harness, layouts
from tests.support.simulated import collective
from tests.support.simulated.plug_in import write_package


class LegacyBackend(CpuBackend):
    """The CPU over a collective with legacy ccl's timing, which it handles as the xpu backend does."""

    name = "legacy"
    collectives = ("ccl",)

    def __init__(self):
        self._xpu = XpuBackend()

    def init_process_group(self, *args):
        collective.Legacy.register("cpu")
        super().init_process_group(*args)

    def start_sum(self, gradients, *, last):
        return self._xpu.start_sum(gradients, last=last)

    def pipeline_obstacle(self, collective):
        return self._xpu.pipeline_obstacle(collective)


@pytest.fixture(scope="module", autouse=True)
def _legacy_backend(tmp_path_factory):
    write_package(folder := tmp_path_factory.mktemp("site"), "legacy", "1", {"legacy": f"{__name__}:LegacyBackend"})
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield


over_legacy_ccl = layouts.matrix({2: ["llama", "llama --dp-mode fsdp", "qwen3 --tp 2"]}, backend="legacy")


def test_legacy_ccl_gives_the_optimizer_summed_gradients(over_legacy_ccl):
    layouts.assert_matches_plain(over_legacy_ccl)


def _own_gradient(rt):
    model = rt.prepare(torch.nn.Linear(2, 1, bias=False))
    rt.backward(model(torch.full((1, 2), rt.rank + 1.0)).sum())
    return rt.unwrap(model).weight.grad.tolist()


def test_legacy_ccl_sums_the_gradients_of_a_loop_of_your_own():
    assert harness.run_ranks(_own_gradient, 2, backend="legacy", precision="fp32") == [[[1.5, 1.5]]] * 2


def test_a_pipeline_over_legacy_ccl_is_refused(tmp_path):
    assert "deadlock" in kit.refused(tmp_path / "run", "--backend", "legacy", "--spawn", 2, "--pp", 2, "--timeout", 20)


def _hang_while_the_weights_are_shared(rank):
    init.SHARED_FROM, LegacyBackend.broadcast = 0, lambda *args: threading.Event().wait()


def test_a_job_whose_first_collective_hangs_ends(tmp_path):
    flags = ("--backend", "legacy", "--spawn", 2, "--timeout", 6)
    result = kit.train(tmp_path / "run", *flags, status=1, timeout=90, before=_hang_while_the_weights_are_shared)
    assert "error: the job hangs at " in result.stderr


def _receive_from_each_other(run):
    torch.distributed.irecv(torch.zeros(1), 1 - torch.distributed.get_rank(), tag=77).wait()


def test_a_collective_that_times_out_by_itself_is_told_with_its_step(tmp_path):
    flags, before = ("--spawn", 2, "--timeout", 6), kit.at_step(3, _receive_from_each_other)
    assert "in step 3, " in kit.train(tmp_path / "run", *flags, status=1, timeout=90, before=before).stderr


def _work_in_one_library_call(rt):
    """One line of the script, in which Python moves on, as it does in a compiler."""
    list(map(operator.call, [partial(threading.Event().wait, 1), partial(time.sleep, 1)] * 2))


def test_ranks_that_are_slow_together_are_left_alone():
    harness.run_ranks(_work_in_one_library_call, 2, backend="legacy", launch_timeout=3)


def environment(launcher, collective="xccl"):
    return XpuBackend().environment(Placement(launcher=launcher, world_size=2, local_size=2), collective)


@pytest.mark.parametrize(
    ("allowed", "workers", "expected"),
    [(range(64), "1", None), (range(8, 16), "1", "15,14"), ([3], "1", "3,3"), (range(60, 63), "2", "62,61,60,62")],
)
def test_oneccls_workers_stay_within_a_cpuset(monkeypatch, allowed, workers, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed), raising=False)
    monkeypatch.setenv("CCL_WORKER_COUNT", workers)
    assert environment("slurm").get("CCL_WORKER_AFFINITY") == expected


def test_oneccl_is_told_to_use_mpi_for_its_keys_only_where_mpi4py_can_start_it(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.path", [])
    assert "CCL_KVS_MODE" not in environment("pals")
    (tmp_path / "mpi4py.py").touch()
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert environment("pals")["CCL_KVS_MODE"] == "mpi"


@pytest.mark.parametrize(("version", "algorithm"), [("2.8.0+xpu", "direct"), ("2.9.0+xpu", None)])
def test_the_first_xccl_sends_directly(monkeypatch, version, algorithm):
    monkeypatch.setattr(torch, "__version__", version)
    assert (environment("spawn").get("CCL_SEND"), environment("spawn").get("CCL_RECV")) == (algorithm, algorithm)


@pytest.mark.parametrize(("launcher", "expected"), [("spawn", "none"), ("torchrun", "torchrun"), ("pals", "pmix")])
def test_auroras_process_launcher_is_corrected_aloud(monkeypatch, capsys, launcher, expected):
    monkeypatch.setattr(os, "environ", {"CCL_PROCESS_LAUNCHER": "pmix", "PMIX_RANK": "0"})
    placement = Placement(launcher=launcher)
    rank._correct_environment(XpuBackend().corrected_environment(placement, "xccl"), placement)
    assert os.environ["CCL_PROCESS_LAUNCHER"] == expected
    assert ("CCL_PROCESS_LAUNCHER=pmix cannot work" in capsys.readouterr().err) == (launcher != "pals")


def test_a_lone_process_uses_no_mpi_and_a_launcher_of_none_gets_its_local_rank(monkeypatch):
    monkeypatch.setattr(os, "environ", {"CCL_PROCESS_LAUNCHER": "none", "CCL_KVS_MODE": "mpi"})
    assert XpuBackend().corrected_environment(Placement(), "xccl") == {"CCL_KVS_MODE": "pmi"}
    assert environment("torchrun")["CCL_LOCAL_SIZE"] == "2"


@pytest.mark.parametrize(("launcher", "corrected"), [("hydra", {"CCL_ATL_TRANSPORT": "ofi"}), ("pals", {})])
def test_an_inherited_mpi_transport_is_corrected_under_hydra(monkeypatch, launcher, corrected):
    monkeypatch.setattr(os, "environ", {"CCL_ATL_TRANSPORT": "mpi"})
    assert XpuBackend().corrected_environment(Placement(launcher=launcher), "xccl") == corrected


def activate(monkeypatch, device, version="2.11.0+xpu"):
    gpu_doubles.install(monkeypatch, device)
    monkeypatch.setattr(torch, "__version__", version)
    (backend := XpuBackend()).activate(Placement())
    return backend


@pytest.mark.parametrize(
    ("device", "version", "change", "reason"),
    [
        ("Max 1550 tile", "2.11.0+xpu", {}, None),
        ("B580", "2.13.0+xpu", {}, None),
        ("B580", "2.10.0+xpu", {}, "from torch 2.11"),
        ("A770", "2.13.0+xpu", {}, "A770"),
        ("B580", "2.13.0+xpu", {"dtype": torch.float32}, "fp32"),
        ("B580", "2.13.0+xpu", {"dropout": True}, "dropout"),
        ("B580", "2.13.0+xpu", {"masks": True}, "mask"),
        ("B580", "2.13.0+xpu", {"deterministic": True}, "--deterministic"),
    ],
)
def test_unfused_attention_has_its_reason(monkeypatch, device, version, change, reason):
    ask = partial(activate(monkeypatch, device, version).unfused_attention, dropout=False, masks=False)
    found = ask(**{"dtype": torch.bfloat16, "deterministic": False, **change})
    assert found is None if reason is None else reason in found


def _never_fuse_attention(rank):
    CpuBackend.unfused_attention = lambda self, dtype, *, dropout, **_: "it has dropout" if dropout else None


def test_a_run_notes_unfused_attention_before_its_first_step(tmp_path):
    output = kit.train(tmp_path / "run", "--steps", 1, *kit.DROPOUT, before=_never_fuse_attention).stdout
    assert "grows with --seq-len squared: it has dropout" in output.partition("step 1/1")[0]


def test_fp8_names_the_format_that_torchao_emulates_it_in(monkeypatch):
    support = activate(monkeypatch, "Max 1550 tile").fp8_support()
    assert support.level == "emulated" and support.reason.endswith("multiplied in fp32")


def _addmm_into_fp32(total, left, right, *, out_dtype, out):
    return out.copy_(total + left.to(out_dtype) @ right.to(out_dtype))


@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_weights_gradient_is_summed_in_fp32_where_torch_has_that_kernel(monkeypatch, has_kernel):
    monkeypatch.setattr(gpu, "_accumulates_in_fp32", gpu._accumulates_in_fp32.__wrapped__)
    if has_kernel:  # The CPU's addmm refuses `out_dtype`, as an older torch does on XPU.
        monkeypatch.setattr(torch, "addmm", _addmm_into_fp32)
    total, ones = torch.zeros(1, 1), torch.ones(1, 257, dtype=torch.bfloat16)
    XpuBackend().add_product(total, ones, ones.T)
    assert total.item() == (257 if has_kernel else 256)


def test_the_pbs_script_suits_aurora(tmp_path):
    script = harness.ROOT / "examples" / "pbs_intel.pbs"
    assert re.search(r"(?m)^#PBS -l filesystems=", script.read_text())
    (tmp_path / "nodes").write_text("a\nb\n")
    (tmp_path / "mpiexec").write_text('#!/bin/sh\nprintf "%s " "$@"\n')
    (tmp_path / "mpiexec").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PBS_O_WORKDIR": tmp_path, "PBS_NODEFILE": tmp_path / "nodes"}
    command = harness.run_command(["bash", script], env=env).stdout
    assert command.startswith("-n 24 --ppn 12 --cpu-bind=list:")
    spans = [range(int(low), int(high) + 1) for low, high in re.findall(r":(\d+)-(\d+)", command)]
    # Six tiles hang on each socket of 52 cores, whose first core is the system's.
    assert [{core // 52 for core in span} for span in spans] == [{0}] * 6 + [{1}] * 6
    assert len({core for span in spans for core in span} - {0, 52}) == 96
