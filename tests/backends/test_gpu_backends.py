"""The real cuda and xpu classes, against descriptions of devices. None of this touches hardware."""

import functools
import os
import sys
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from backends import cuda, gpu, hardware, legacy_ccl
from backends.base import Placement
from backends.refusal import Refusal
from backends.registry import load_backend, select_backend
from devkit.launchers import rank
from devkit.launchers.watch.watchdog import Watchdog
from devkit.runtime.precision import DTYPES
from tests.support import gpu_doubles, harness
from tests.support.simulated.plug_in import write_package

SECOND_OF_TWO = {"rank": 5, "world_size": 8, "local_rank": 1, "local_size": 2}
XPU_FP8 = "emulated" if torch.__version__ >= (2, 10) else "unavailable"


def activate(monkeypatch, device, **options):
    name, calls = gpu_doubles.install(monkeypatch, device, **options)
    backend = select_backend("auto")
    assert backend.name == name
    backend.activate(Placement(**SECOND_OF_TWO))
    return backend, calls


@pytest.mark.parametrize(
    ("device", "collective", "precision", "fp8", "peak", "fp8_peak"),
    [
        ("A100 slice", "nccl", "bf16", "unavailable", None, None),
        ("unknown", "nccl", "bf16", "unavailable", None, None),
        ("MI300X", "nccl", "bf16", "native", 1307, 2610),
        ("Max 1550 tile", "xccl", "bf16", XPU_FP8, 298, None),
        ("Max 1550 card", "xccl", "bf16", XPU_FP8, 596, None),
        ("A770", "xccl", "bf16", "unavailable", 138, None),
        ("B580", "xccl", "bf16", XPU_FP8, 117, None),
    ],
)
def test_what_each_device_gets(monkeypatch, device, collective, precision, fp8, peak, fp8_peak):
    backend, _ = activate(monkeypatch, device)
    assert (backend.choose_collective("auto"), backend.choose_precision("auto")) == (collective, precision)
    assert backend.fp8_support().level == fp8 and backend.fp8_support().reason
    assert backend.peak_tflops(precision) == (peak and pytest.approx(peak, abs=0.5))
    assert (backend.peak_tflops("fp8"), backend.peak_tflops("fp32")) == (fp8_peak, None)
    grouping = [dtype for dtype in DTYPES if backend.attends_grouped_heads(DTYPES[dtype])]
    assert grouping == ([] if device == "MI300X" or backend.name == "xpu" else ["bf16", "fp16"])
    assert backend.fuses_optimizer() == (device != "A770")
    assert len(backend.diagnose().devices) == 2 and backend.device_name() in backend.diagnose().devices[0]


def test_every_call_exists_and_names_this_ranks_device(monkeypatch):
    backend, calls = activate(monkeypatch, "Max 1550 tile")
    calls.reset_mock()
    backend.seed(7)
    backend.set_rng_state(state := backend.rng_state())
    backend.synchronize()
    backend.reset_peak_memory()
    assert backend.peak_memory() == 2**30
    own, call = torch.device(backend.name, 1), mock.call
    assert calls.mock_calls == [
        *(call.manual_seed(7), call.get_rng_state(own), call.set_rng_state(state, own), call.synchronize(own)),
        *(call.reset_peak_memory_stats(own), call.max_memory_allocated(own)),
    ]
    assert [activity.name for activity in backend.profiler_activities()] == ["CPU", backend.name.upper()]
    assert hasattr(backend.trace_range("step {1}"), "__enter__")


def start_job(monkeypatch, calls, launcher="spawn"):
    """The launcher's own sequence, as far as the process group."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(rank, "CpuCollectives", lambda watchdog: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    seen = {}
    calls.set_device.side_effect = lambda device: seen.update(os.environ)
    place = Placement(launcher=launcher)
    options = {"backend": "auto", "collective": "auto", "threads": 1, "deterministic": False}
    request = rank.Request(main=print, args=(), make_runtime=id, timeout=9, started_at=0, **options)
    return rank._start_job(request, place, Watchdog(place, None, 9)), seen


@pytest.mark.parametrize(("device", "is_bound"), [("H100", True), ("Max 1550 tile", False)])
def test_the_environment_comes_first_then_the_device_then_the_group(monkeypatch, capsys, device, is_bound):
    monkeypatch.setenv("CCL_ATL_TRANSPORT", "the user's")
    _, calls = gpu_doubles.install(monkeypatch, device)
    job, environment = start_job(monkeypatch, calls)
    order = [name for name, *_ in calls.mock_calls]
    assert order.index("set_device") < order.index("init_process_group")
    (collective,), options = calls.init_process_group.call_args
    assert (collective, options["timeout"]) == (job.collective, timedelta(seconds=9))
    assert options.get("device_id") == (job.backend.device if is_bound else None)
    assert environment["CCL_ATL_TRANSPORT"] == "the user's" and ("CCL_LOCAL_RANK" in environment) != is_bound
    assert f"1 of 2 {job.backend.name} devices are idle. Use --spawn 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("launcher", "transport", "process_launcher", "others"),
    [
        ("torchrun", "ofi", "torchrun", {}),
        *(
            (name, "ofi", "none", {"CCL_LOCAL_RANK": "1", "CCL_LOCAL_SIZE": "2"})
            for name in ("spawn", "slurm", "openmpi")
        ),
        ("hydra", "ofi", "hydra", {}),
        ("pals", "mpi", "pmix", {"FI_MR_CACHE_MONITOR": "userfaultfd"}),
    ],
)
def test_oneccl_gets_each_launchers_environment(launcher, transport, process_launcher, others):
    found = load_backend("xpu").environment(Placement(launcher=launcher, **SECOND_OF_TWO), "xccl")
    for name in ("CCL_KVS_MODE", "CCL_SEND", "CCL_RECV", "CCL_WORKER_AFFINITY"):
        found.pop(name, None)  # These depend on the machine, and test_intel.py has them.
    assert found == {"CCL_ATL_TRANSPORT": transport, "CCL_PROCESS_LAUNCHER": process_launcher, **others}


def test_a_rank_that_sees_one_gpu_takes_index_0_and_too_many_ranks_are_refused(monkeypatch):
    backend, _ = activate(monkeypatch, "H100", count=1)
    assert backend.device == torch.device("cuda", 0)
    with pytest.raises(Refusal, match="2 ranks on this host need a cuda device each, but it shows 1"):
        rank.check_device_count(backend, 2)


def test_ranks_that_share_gpus_wrap_round_them_and_each_is_a_host_to_nccl(monkeypatch):
    backend, _ = activate(monkeypatch, "H100")
    places = [Placement(rank=n, world_size=5, local_rank=n, local_size=5, shares_device=True) for n in range(5)]
    assert [backend.activate(place) or backend.device.index for place in places] == [0, 1, 0, 1, 0]
    assert backend.sharing_obstacle("nccl") is None
    assert len({backend.corrected_environment(place, "nccl")["NCCL_HOSTID"] for place in places}) == 5
    assert backend.corrected_environment(places[0], "nccl")["NCCL_MNNVL_ENABLE"] == "0"
    assert backend.environment(places[0], "nccl")["NCCL_SOCKET_IFNAME"] == "lo"
    assert "NCCL_SOCKET_IFNAME" not in backend.environment(replace(places[0], world_size=10), "nccl")
    alone = Placement(**SECOND_OF_TWO)
    assert not [name for name in backend.environment(alone, "nccl") if name.startswith("NCCL")]
    assert backend.corrected_environment(alone, "nccl") == {}


@pytest.mark.parametrize(("device", "field"), [("H100", "is_integrated"), ("B580", "is_integrated_gpu")])
def test_an_integrated_gpu_shares_the_hosts_memory(monkeypatch, device, field):
    backend, _ = activate(monkeypatch, device)
    assert not backend.shares_host_memory()
    setattr(backend._gpu, field, True)
    assert backend.shares_host_memory()


def test_free_memory_counts_the_allocators_cache(monkeypatch):
    backend, _ = activate(monkeypatch, "Max 1550 tile")
    assert (backend.total_memory(), backend.free_memory()) == (2**34, 2**33 + 2**31 - 2**29)


@pytest.mark.parametrize("behaviour", ["adds in fp32", "refuses", "rounds the sum"])
def test_a_product_is_added_inside_the_multiply_only_where_that_is_exact(monkeypatch, behaviour):
    def addmm(total, left, right, *, out_dtype, out):
        if behaviour == "refuses":
            raise RuntimeError("self and mat2 must have the same dtype")
        exact = total + left.float() @ right.float()
        out.copy_(exact if behaviour == "adds in fp32" else exact.to(left.dtype))

    monkeypatch.setattr(torch, "addmm", spy := mock.Mock(wraps=addmm))
    monkeypatch.setattr(gpu, "_accumulates_in_fp32", functools.cache(gpu._accumulates_in_fp32.__wrapped__))
    total, ones = torch.full((2, 2), 2.0**-12), torch.ones(2, 2, dtype=torch.bfloat16)
    for _ in range(2):
        cuda.CudaBackend().add_product(total, ones, ones)
    assert total.eq(4 + 2.0**-12).all() and spy.call_count == (3 if behaviour == "adds in fp32" else 1)


@pytest.mark.parametrize("has_flash", [True, False])
def test_rocm_gets_the_attention_kernel_where_torch_has_flash_attention(monkeypatch, has_flash):
    backend, _ = activate(monkeypatch, "MI300X")
    monkeypatch.setattr(backend, "_has_flash_attention", lambda *_, **__: has_flash)
    assert (backend.attention_kernel(torch.bfloat16, 128) is not None) == has_flash


def test_without_xccl_torch_2_8_falls_back_on_legacy_ccl(monkeypatch, tmp_path):
    for name, module in legacy_ccl.PACKAGES.items():
        write_package(tmp_path, name, "2.8.10+xpu")
        monkeypatch.setitem(sys.modules, module, mock.Mock())
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "__version__", "2.8.0+xpu")
    backend, calls = activate(monkeypatch, "Max 1550 tile", xccl=False)
    monkeypatch.setattr(legacy_ccl, "import_module", calls.import_module)
    assert backend.choose_collective("auto") == "ccl" and not backend.carries_fp8("ccl")
    assert backend.environment(Placement(launcher="slurm", **SECOND_OF_TWO), "ccl")["LOCAL_RANK"] == "1"
    backend.init_process_group("ccl", Placement(), dist.HashStore(), timedelta(seconds=9))
    assert [call.args[0] for call in calls.mock_calls[-3:]] == [*legacy_ccl.PACKAGES.values(), "ccl"]
    monkeypatch.setattr(torch, "__version__", "2.13.0+xpu")
    assert "built for torch 2.8 and crashes on import" in backend.unavailable_reason()


@pytest.mark.parametrize(
    ("device", "vendor", "device_file"), [("H100", "0x10de", "dev/nvidiactl"), ("B580", "0x8086", "dev/dri/renderD128")]
)
def test_a_missing_device_is_told_from_a_missing_driver(monkeypatch, tmp_path, device, vendor, device_file):
    def reason():
        return load_backend(name).unavailable_reason()

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    name, _ = gpu_doubles.install(monkeypatch, device, count=0)
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    assert reason().startswith("The device is missing")
    write("sys/bus/pci/devices/0000:17:00.0/vendor", vendor)
    write("sys/bus/pci/devices/0000:17:00.0/class", "0x030200")
    assert reason().startswith("The driver is missing")
    write(device_file, "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("ZE_AFFINITY_MASK", "9")
    assert reason().startswith("The device is hidden")
    monkeypatch.setattr(torch.version, name, None)
    assert reason().startswith("The build is missing")


@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_without_the_hardware_no_rank_is_spawned(tmp_path, name):
    if not load_backend(name).unavailable_reason():
        pytest.skip(f"this machine can run {name}")
    job = harness.start_cli(["pretrain", "--backend", name, "--spawn", 16], cwd=tmp_path)
    result = job.wait()
    assert result.returncode == 2 and len(result.output.splitlines()) == 1 and " is missing" in result.stderr
    assert not list(job.folder.glob("pid-*")) and not os.listdir(tmp_path)


def test_the_doubles_refuse_a_call_that_torch_does_not_have(monkeypatch):
    gpu_doubles.install(monkeypatch, "B580")
    with pytest.raises(TypeError):
        torch.xpu.synchronize(0, non_blocking=True)
    with pytest.raises(AttributeError):
        torch.xpu.memory_summary()
