"""cuda+nccl, on NVIDIA GPUs and, through torch's ROCm builds, on AMD's."""

import functools
import gc
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from backends.attention import AttentionKernel, flash_attention, flash_attention_without_dropout
from backends.base import Diagnosis, GroupedKernel, Placement, Precision, Result, Support
from backends.flex import FlexAttention
from backends.gpu import GpuBackend
from backends.hardware import Vendor, missing_build, reinstall_hint, warn_of_variables
from backends.peaks import cuda_peak
from backends.refusal import Refusal

NVIDIA = Vendor(
    name="NVIDIA",
    pci_id="0x10de",
    device_files="dev/nvidiactl",
    masks=("CUDA_VISIBLE_DEVICES",),
    driver="NVIDIA's driver (https://www.nvidia.com/drivers) until nvidia-smi lists the GPU",
)
AMD = Vendor(
    name="AMD",
    pci_id="0x1002",
    device_files="dev/kfd",
    masks=("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    driver="AMD's amdgpu driver (https://rocm.docs.amd.com) until rocminfo lists the GPU",
)

_AMD_WITHOUT_BF16 = ("gfx8", "gfx900", "gfx906", "gfx10")
_AMD_FP8_SINCE_ROCM = {"gfx94": (6, 0), "gfx120": (6, 3), "gfx95": (6, 5)}

_SUSPECT_VARIABLES = (
    ("CUDA_LAUNCH_BLOCKING", "1", "makes the host wait for every kernel"),
    ("NCCL_P2P_DISABLE", "1", "keeps NCCL off the direct links between GPUs"),
    ("NCCL_IB_DISABLE", "1", "keeps NCCL off InfiniBand"),
    ("TORCH_NCCL_BLOCKING_WAIT", "1", "makes the host wait for every collective"),
    ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", "lets a collective hang past its timeout"),
    ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1", "rounds fp32 matrix products to 10 bits"),
)


class CudaBackend(GpuBackend):
    name = "cuda"
    device_type = "cuda"
    collectives = ("nccl",)

    def unavailable_reason(self) -> str | None:
        if not (torch.version.cuda or torch.version.hip):
            return missing_build("CUDA or ROCm", self.has_hardware(), "NVIDIA or AMD")
        # A driver that is too old shows only as a warning.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if torch.cuda.is_available():
                return None if torch.version.hip else _missing_kernels(self._usable_gpus())
        complaint = re.split(r" Please | \(Triggered", str(caught[0].message))[0] if caught else ""
        return (AMD if torch.version.hip else NVIDIA).why_no_device(complaint)

    def has_hardware(self) -> bool:
        return NVIDIA.has_gpu() or AMD.has_gpu()

    def diagnose(self) -> Diagnosis:
        found = self._usable_gpus()
        versions = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
        if found and dist.is_nccl_available():
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        return Diagnosis(
            devices=[f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, {_architecture(gpu)}" for gpu in found],
            versions={name: version for name, version in versions.items() if version},
            variable_prefixes=("CUDA_", "CUBLAS_", "NCCL_", "NVIDIA_", "HIP_", "HSA_", "RCCL_", "ROCR_"),
            warnings=warn_of_variables(_SUSPECT_VARIABLES),
        )

    def choose_collective(self, requested: str) -> str:
        if not dist.is_nccl_available():
            raise Refusal(f"torch {torch.__version__} was built without NCCL. Use a Linux build, or --backend cpu.")
        return super().choose_collective(requested)

    def environment(self, placement: Placement, collective: str) -> dict[str, str]:
        variables = self.corrected_environment(placement, collective)
        # torch would warn at every --pp job of the sends that its own pipeline schedules make.
        variables["TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING"] = "0"
        if placement.shares_device and placement.local_size == placement.world_size:
            variables["NCCL_SOCKET_IFNAME"] = "lo"
        return variables

    def corrected_environment(self, placement: Placement, collective: str) -> dict[str, str]:
        if not placement.shares_device:
            return {}
        # NCCL refuses two ranks on one GPU of one host. Told that each has a host of its own, it joins them by sockets.
        # On a GB200 it would find through multi-node NVLink that the hosts are one after all.
        return {"NCCL_HOSTID": f"devkit-rank-{placement.rank}", "NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}

    def sharing_obstacle(self, collective: str) -> str | None:
        return None

    def make_deterministic(self) -> None:
        # cuBLAS reads it at the first matrix product.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
        super().make_deterministic()

    def init_process_group(self, collective: str, placement: Placement, store: dist.Store, timeout: timedelta) -> None:
        # Given the device, NCCL connects at once: a broken link shows at the start, not in the first step.
        dist.init_process_group(
            collective,
            store=store,
            rank=placement.rank,
            world_size=placement.world_size,
            timeout=timeout,
            device_id=self.device,
        )

    def device_id(self) -> str:
        if torch.version.hip:  # The partitions of one AMD card can share a UUID.
            return f"{self._gpu.uuid} {AMD.masks_in_force()} {self.device.index}"
        return str(self._gpu.uuid)

    def precision_support(self, precision: Precision) -> Support:
        # torch.cuda.is_bf16_supported counts emulation, and passes every AMD GPU.
        if precision == "fp32":
            return super().precision_support(precision)
        if torch.version.hip:
            native = precision == "fp16" or not self._gpu.gcnArchName.startswith(_AMD_WITHOUT_BF16)
        else:
            native = self._gpu.major >= (8 if precision == "bf16" else 7)
        if native:
            return Support("native", f"{_architecture(self._gpu)} multiplies in {precision}")
        return Support("emulated", f"{_architecture(self._gpu)} has no matrix units for {precision}")

    def fp8_support(self) -> Support:
        architecture = _architecture(self._gpu)
        if not torch.version.hip:
            if (self._gpu.major, self._gpu.minor) >= (8, 9):
                return Support("native", f"{architecture} multiplies in FP8")
            return Support("unavailable", f"FP8 needs compute capability 8.9, and this GPU has {architecture}")
        since = next((rocm for family, rocm in _AMD_FP8_SINCE_ROCM.items() if architecture.startswith(family)), None)
        if since is None:
            return Support("unavailable", f"FP8 needs an MI300 or later, and this GPU is a {architecture}")
        if tuple(map(int, torch.version.hip.split(".")[:2])) < since:
            return Support("unavailable", f"FP8 on {architecture} needs torch for ROCm {since[0]}.{since[1]} or later")
        return Support("native", f"{architecture} multiplies in FP8")

    def carries_fp8(self, collective: str) -> bool:
        return collective == "nccl"

    def attends_grouped_heads(self, dtype: torch.dtype) -> bool:
        # Flash attention does, in half precision from Ampere on. Others would fall back to the unfused kernel.
        return dtype != torch.float32 and not torch.version.hip and self.precision_support("bf16").level == "native"

    def peak_tflops(self, number_format: str) -> float | None:
        if number_format == "bf16" and self.precision_support("bf16").level != "native":
            return None
        return cuda_peak(self._gpu.name, number_format)

    def multiplies_groups(self, dtype: torch.dtype) -> bool:
        # On older GPUs Triton leaves the matrix units idle, which costs far more than the host's wait for the counts.
        return not torch.version.hip and self._gpu.major >= 8

    def grouped_kernel(self, dtype: torch.dtype) -> GroupedKernel | None:
        if dtype == torch.bfloat16 and self._gpu.major in (9, 10):
            return None  # Only here has torch a kernel. Elsewhere it reads the counts on the host, and loops.
        from backends.triton_groups import multiply_groups

        return multiply_groups

    def attention_kernel(self, dtype: torch.dtype, head_width: int) -> AttentionKernel | None:
        if head_width % 8 or not self._has_flash_attention(dtype, head_width, dropout=0.0):
            return None
        # FlexAttention's backward pass needs more shared memory for wider heads than compute capability 12 has.
        has_flex = 16 <= head_width <= (128 if self._gpu.major == 12 else 256)
        has_dropout = self._has_flash_attention(dtype, head_width, dropout=0.1)
        flash: Any = flash_attention if has_dropout else flash_attention_without_dropout
        return FlexAttention(flash) if has_flex else flash

    def avoid_faulty_attention(self, seq_len: int) -> None:
        if seq_len % 128 == 64:  # `masked_sdpa` says why.
            torch.backends.cuda.enable_cudnn_sdp(False)

    def _has_flash_attention(self, dtype: torch.dtype, head_width: int, dropout: float) -> bool:
        """Whether torch can train such heads with it. That depends on the GPU, the build and the dropout."""
        heads = torch.empty(1, 1, 8, head_width, dtype=dtype, device=self.device, requires_grad=True)
        with torch.enable_grad():
            call = torch.backends.cuda.SDPAParams(heads, heads, heads, None, dropout, True, False)
            return torch.backends.cuda.can_use_flash_attention(call)

    def graph_obstacle(self) -> str | None:
        return None

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        # The default stream cannot be captured, and cuBLAS sets up its workspace for each stream: warm up on the other.
        stream, graph = torch.cuda.Stream(self.device), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream(self.device))
        gc.collect()  # What is left of an earlier pass would have autograd add its gradients on the default stream.
        try:
            with torch.cuda.stream(stream):  # `graph` enters it too, but stays on it if the capture fails.
                work()  # The first pass compiles and tunes kernels. The second allocates as every later one will.
                with _waits_refused():
                    work()
                # Other threads go on calling CUDA: NCCL's watchdog, and those that pin batches and checkpoints.
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    result = work()
        finally:
            self.synchronize()
        self.reset_peak_memory()  # From here on `peak_memory` adds the graph's pool, which the peak so far includes.

        def replay() -> Result:
            graph.replay()  # It first copies the generator's present seed and offset to where the kernels read them.
            return result

        return replay

    def mark_capture(self) -> Callable[[], AbstractContextManager[object]]:
        if torch.version.hip or not torch.cuda.is_current_stream_capturing():  # ROCm has no external events.
            return super().mark_capture()
        event = torch.cuda.Event(external=True)  # Each replay records it anew.
        event.record()

        def after_mark() -> AbstractContextManager[object]:
            self._beside_graphs.wait_event(event)
            return torch.cuda.stream(self._beside_graphs)

        return after_mark

    @functools.cached_property
    def _beside_graphs(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def shares_host_memory(self) -> bool:
        return bool(self._gpu.is_integrated)

    def free_memory(self) -> int | None:
        free = super().free_memory()
        return free and free - self._graph_pool_bytes()

    def peak_memory(self) -> int:
        return super().peak_memory() + self._graph_pool_bytes()

    def _graph_pool_bytes(self) -> int:
        """The memory that graphs hold for their replays, which the allocator counts as free."""
        pools = (segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"]))
        return sum(each["total_size"] - each["allocated_size"] for each in pools if each["device"] == self.device.index)

    def profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [*super().profiler_activities(), torch.profiler.ProfilerActivity.CUDA]

    def trace_range(self, name: str) -> AbstractContextManager[object]:
        return torch.cuda.nvtx.range("{}", name)


def _architecture(gpu: Any) -> str:
    return gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"compute capability {gpu.major}.{gpu.minor}"


@contextmanager
def _waits_refused() -> Iterator[None]:
    """Makes a host-device sync an ordinary error. During a capture it would leave torch's generator unusable."""
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)


def _missing_kernels(gpus: list[Any]) -> str | None:
    """Why this build cannot run on the GPUs, or None. torch calls them available, then fails at the first kernel."""
    built = [(kind, int(number)) for kind, number in re.findall(r"(\w+)_(\d+)", " ".join(torch.cuda.get_arch_list()))]

    def runs_on(gpu: Any) -> bool:
        # Machine code (sm) runs within its major version. PTX (compute) also runs on every later one.
        needed = 10 * gpu.major + gpu.minor
        return any(number <= needed and (kind == "compute" or number // 10 == gpu.major) for kind, number in built)

    if not built or not gpus or any(map(runs_on, gpus)):
        return None
    return (
        f"The build is wrong: torch {torch.__version__} has no kernels for the {gpus[0].name} "
        f"({_architecture(gpus[0])}). {reinstall_hint('a CUDA version that supports this GPU')}"
    )
