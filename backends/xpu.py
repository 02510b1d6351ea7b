"""xpu+xccl on Intel GPUs, or xpu+ccl on a torch that has no xccl."""

import functools
import os
import re
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from backends import legacy_ccl, oneccl
from backends.attention import AttentionKernel
from backends.base import Diagnosis, Placement, Precision, Support
from backends.flex import FlexAttention
from backends.gpu import GpuBackend
from backends.hardware import Vendor, missing_build, reinstall_hint, warn_of_variables
from backends.peaks import intel_peak
from backends.refusal import Refusal

INTEL = Vendor(
    name="Intel",
    pci_id="0x8086",
    device_files="dev/dri/renderD*",
    masks=("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
    driver="Intel's GPU driver and Level Zero runtime (https://dgpu-docs.intel.com)",
)

_SUSPECT_VARIABLES = (
    ("FI_PROVIDER", "tcp", "keeps oneCCL off every fast fabric"),
    ("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE", "joins a card's tiles into one device, where one rank a tile is advised"),
    ("CCL_ZE_IPC_EXCHANGE", "sockets", "can hang when each rank has its own ZE_AFFINITY_MASK"),
)
_WITH_FLASH_ATTENTION = re.compile(r"GPU Max|\bB\d+|0xe2", re.IGNORECASE)  # Older drivers name the B-series by PCI id.


class XpuBackend(GpuBackend):
    name = "xpu"
    device_type = "xpu"
    collectives = ("xccl", "ccl")

    def unavailable_reason(self) -> str | None:
        if not torch.version.xpu:
            return missing_build("XPU", self.has_hardware(), "Intel")
        if not self._usable_gpus():
            return INTEL.why_no_device()
        if not dist.is_xccl_available() and (no_ccl := legacy_ccl.unavailable_reason()):
            return f"The collective is missing. {_no_xccl()} Legacy ccl cannot stand in: {no_ccl}"
        return None

    def has_hardware(self) -> bool:
        return INTEL.has_gpu()

    def diagnose(self) -> Diagnosis:
        found = self._usable_gpus()
        versions = {"oneAPI": torch.version.xpu, "driver": found[0].driver_version if found else None}
        return Diagnosis(
            devices=[f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, {gpu.max_compute_units} units" for gpu in found],
            versions={name: version for name, version in versions.items() if version} | legacy_ccl.installed_versions(),
            variable_prefixes=("CCL_", "FI_", "I_MPI_", "ONEAPI_", "SYCL_", "ZE_"),
            warnings=warn_of_variables(_SUSPECT_VARIABLES),
            errors=legacy_ccl.mismatches(),
        )

    def choose_collective(self, requested: str) -> str:
        if requested == "auto":
            requested = "xccl" if dist.is_xccl_available() else "ccl"
        if requested == "xccl" and not dist.is_xccl_available():
            raise Refusal(f"--collective xccl cannot run here. {_no_xccl()}")
        if requested == "ccl" and (reason := legacy_ccl.unavailable_reason()):
            raise Refusal(f"--collective ccl cannot run here. {reason} Or use --collective xccl.")
        return super().choose_collective(requested)

    def environment(self, placement: Placement, collective: str) -> dict[str, str]:
        return oneccl.environment(placement, collective)

    def corrected_environment(self, placement: Placement, collective: str) -> dict[str, str]:
        return oneccl.corrections(placement)

    def pipeline_obstacle(self, collective: str) -> str | None:
        if collective == "ccl":
            return "legacy ccl runs a rank's sends and receives in turn, so two stages that both send would deadlock"
        return None

    def make_deterministic(self) -> None:
        torch.backends.mkldnn.deterministic = True  # type: ignore[assignment]  # oneDNN runs the matrix products
        super().make_deterministic()

    def init_process_group(self, collective: str, placement: Placement, store: dist.Store, timeout: timedelta) -> None:
        if collective == "ccl":
            legacy_ccl.register()
        if os.environ.get("CCL_KVS_MODE") == "mpi":
            with suppress(ImportError):  # In that mode oneCCL expects MPI to be running, and this import starts it.
                import_module("mpi4py.MPI")
        # No device_id: DeviceMesh would then split this group, which neither collective can do.
        super().init_process_group(collective, placement, store, timeout)
        if placement.world_size > 1:  # Up to 2021.16, oneCCL fails unless its first communicator has every rank.
            dist.all_reduce(torch.zeros(1, device=self.device))

    def start_sum(self, gradients: torch.Tensor, *, last: bool) -> torch.futures.Future[torch.Tensor]:
        if dist.get_backend() == "ccl":
            return self._legacy_sums.start(gradients, last=last)
        return super().start_sum(gradients, last=last)

    @functools.cached_property
    def _legacy_sums(self) -> legacy_ccl.Sums:
        return legacy_ccl.Sums()

    def device_id(self) -> str | None:
        # torch 2.8 has no UUID. The mask and the index keep two tiles of one card apart.
        uuid = getattr(self._gpu, "uuid", None)
        return None if uuid is None else f"{uuid} {INTEL.masks_in_force()} {self.device.index}"

    def precision_support(self, precision: Precision) -> Support:
        gpu = self._gpu
        if precision == "fp32":
            return super().precision_support(precision)
        if precision == "fp16":
            return Support("native", "this GPU has fp16") if gpu.has_fp16 else Support("unavailable", "it has no fp16")
        # Some drivers clear this flag on GPUs that do multiply in bf16, so those that we know count too.
        if gpu.has_bfloat16_conversions or intel_peak(gpu.name, gpu.max_compute_units):
            return Support("native", "this GPU multiplies in bf16")
        return Support("emulated", "the driver reports no bf16 instructions")

    def fp8_support(self) -> Support:
        if TorchVersion(torch.__version__) < "2.10":
            return Support("unavailable", f"FP8 on Intel GPUs needs torch 2.10, and this is {torch.__version__}")
        if not self._gpu.has_fp64:
            return Support("unavailable", "torchao computes its scales in float64, which this GPU lacks")
        return Support("emulated", "Intel GPUs have no FP8 units, so values are rounded to FP8 and multiplied in fp32")

    def carries_fp8(self, collective: str) -> bool:
        return collective == "xccl"

    def attention_kernel(self, dtype: torch.dtype, head_width: int) -> AttentionKernel | None:
        # FlexAttention serves only the calls for which SDPA would need a mask, and so hold every score.
        fits = TorchVersion(torch.__version__) >= "2.10" and dtype != torch.float32 and head_width >= 16
        return FlexAttention() if fits and _WITH_FLASH_ATTENTION.search(self._gpu.name) else None

    def unfused_attention(self, dtype: torch.dtype, *, dropout: bool, masks: bool, deterministic: bool) -> str | None:
        if TorchVersion(torch.__version__) < "2.11":
            return f"Intel GPUs train with fused attention from torch 2.11, and this is {torch.__version__}"
        # A plan is made with no device at hand.
        if hasattr(self, "device") and not _WITH_FLASH_ATTENTION.search(self._gpu.name):
            return f"only Intel's Max and Arc B-series GPUs have fused attention, and this is an {self._gpu.name}"
        obstacles = {
            "fp32": dtype == torch.float32,
            "--deterministic": deterministic,
            "attention dropout": dropout,
            "an attention mask": masks,
        }
        found = [name for name, applies in obstacles.items() if applies]
        return f"Intel's fused attention does not train with {' or '.join(found)}" if found else None

    def fuses_optimizer(self) -> bool:
        return self._gpu.has_fp64  # The fused kernel takes its rates as doubles.

    def shares_host_memory(self) -> bool:
        return getattr(self._gpu, "is_integrated_gpu", False)  # Older versions of torch do not say.

    def peak_tflops(self, number_format: str) -> float | None:
        return intel_peak(self._gpu.name, self._gpu.max_compute_units) if number_format in ("bf16", "fp16") else None

    def profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [*super().profiler_activities(), torch.profiler.ProfilerActivity.XPU]

    def trace_range(self, name: str) -> AbstractContextManager[object]:
        return torch.profiler.itt.range("{}", name) if torch.profiler.itt.is_available() else nullcontext()


def _no_xccl() -> str:
    return f"torch {torch.__version__} was built without xccl, which its Linux builds have. {reinstall_hint('XPU')}"
