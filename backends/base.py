"""What devkit asks of a vendor. The defaults suit any device that has a torch device module."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from backends.refusal import Refusal

Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True)
class Support:
    """How a device runs a number format. Emulated means the same rounding with no gain in speed."""

    level: Literal["native", "emulated", "unavailable"]
    reason: str


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where this process stands in its job, and who started it."""

    launcher: str = "single"  # single, spawn, torchrun, slurm, openmpi, hydra or pals
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What `devkit doctor` shows about a backend. Each warning and error gives its fix."""

    devices: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    variable_prefixes: tuple[str, ...] = ()  # of the environment variables that steer the vendor's libraries
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class Backend:
    """One vendor's device and collective. A subclass names them, and overrides only what differs."""

    name: ClassVar[str]
    device_type: ClassVar[str]
    collectives: ClassVar[tuple[str, ...]]  # best first
    start_method: ClassVar[str] = "spawn"  # Forking is unsafe once a GPU driver has been touched.
    pin_memory: ClassVar[bool] = False  # whether batches reach the device faster from page-locked memory
    chunk_logits: ClassVar[int] = 2**28  # how many logits the loss holds at once
    tile_tokens: ClassVar[int | None] = None  # how much of the vocabulary it works on at once, if not all

    device: torch.device  # this rank's, once `activate` has run

    @property
    def device_module(self) -> Any:
        return torch.get_device_module(self.device_type)

    # Before a job starts

    def unavailable_reason(self) -> str | None:
        """What is missing and how to get it, or None if the backend can run here."""
        return None if self.device_module.is_available() else f"torch finds no {self.device_type} device."

    def has_hardware(self) -> bool:
        """Whether the machine is known to have such a device, even one that torch cannot use."""
        return False

    def diagnose(self) -> Diagnosis:
        """Called whether or not the backend can run here."""
        return Diagnosis()

    def device_count(self) -> int | None:
        """The devices that this process sees, or None if any number of ranks can share the hardware."""
        return self.device_module.device_count()

    def choose_collective(self, requested: str) -> str:
        if requested == "auto":
            return self.collectives[0]
        if requested not in self.collectives:
            choices = " or ".join(self.collectives)
            raise Refusal(f"The {self.name} backend cannot use --collective {requested}. Use {choices}.")
        return requested

    def environment(self, placement: Placement, collective: str) -> dict[str, str]:
        """Variables that the vendor's libraries need. Those that the user has set are left as they are."""
        return {}

    # Starting a rank, in this order

    def activate(self, placement: Placement) -> None:
        """Take this rank's device. A launcher that shows each rank a single device numbers it 0."""
        self.device = torch.device(self.device_type, placement.local_rank if self.device_count() != 1 else 0)
        self.device_module.set_device(self.device)

    def use_cores(self, cores: Sequence[int], threads: int) -> None:
        """Run on this rank's share of the host. `cores` is empty where ranks outnumber cores."""
        torch.set_num_threads(threads)

    def make_deterministic(self) -> None:
        torch.use_deterministic_algorithms(True)

    def init_process_group(self, collective: str, placement: Placement, store: dist.Store, timeout: timedelta) -> None:
        dist.init_process_group(
            collective, store=store, rank=placement.rank, world_size=placement.world_size, timeout=timeout
        )

    def create_mesh(self, shape: tuple[int, ...], names: tuple[str, ...]) -> DeviceMesh:
        return init_device_mesh(self.device_type, shape, mesh_dim_names=names)

    def start_sum(self, gradients: torch.Tensor, *, last: bool) -> torch.futures.Future[torch.Tensor]:
        """Sum a bucket of gradients over all ranks, in place. No result is awaited before a step's `last` bucket."""
        work: Any = dist.all_reduce(gradients, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    # The active device

    def device_name(self) -> str:
        return self.device_module.get_device_name(self.device)

    def device_id(self) -> str | None:
        """Tells one host's devices apart whatever each rank is shown, or None where that cannot be known."""
        return None

    def precision_support(self, precision: Precision) -> Support:
        if precision == "fp32":
            return Support("native", "every device has fp32")
        return Support("emulated", f"the {self.name} backend does not say that {precision} is native")

    def choose_precision(self, requested: str) -> Precision:
        """The format asked for, or for `auto` the fastest that the hardware has."""
        by_preference: tuple[Precision, ...] = ("bf16", "fp16", "fp32")
        for precision in by_preference:
            support = self.precision_support(precision)
            if requested == precision and support.level == "unavailable":
                raise Refusal(f"--precision {precision} cannot run here: {support.reason}. Use --precision auto.")
            if requested == precision or (requested == "auto" and support.level == "native"):
                return precision
        raise Refusal(f"There is no precision {requested!r}. Use auto, fp32, bf16 or fp16.")

    def fp8_support(self) -> Support:
        return Support("unavailable", f"the {self.name} backend has no FP8")

    def carries_fp8(self, collective: str) -> bool:
        """Whether the collective can all-gather FP8 tensors."""
        return False

    def attends_grouped_heads(self, dtype: torch.dtype) -> bool:
        """Whether a fused attention kernel takes fewer KV heads than query heads. If not, they are repeated for it."""
        return False

    def fuses_optimizer(self) -> bool:
        """Whether torch's fused AdamW runs here. Without it, each step waits for the device."""
        return True

    def peak_tflops(self, number_format: str) -> float | None:
        """The dense peak for fp32, bf16, fp16 or fp8, or None where it is not known."""
        return None

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        self.device_module.manual_seed(seed)

    def rng_state(self) -> torch.Tensor:
        return self.device_module.get_rng_state(self.device)

    def set_rng_state(self, state: torch.Tensor) -> None:
        self.device_module.set_rng_state(state, self.device)

    def matmul(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """The product of two matrices, by the device's fastest route. It need not be differentiable."""
        return torch.mm(left, right)

    def tune_layers(self, model: torch.nn.Module) -> None:
        """Give a model's layers faster kernels for the same arithmetic."""

    def squared_norms(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Each tensor's sum of squares, as one vector on the device."""
        return torch.stack(torch._foreach_norm(list(tensors))).square()

    def synchronize(self) -> None:
        self.device_module.synchronize(self.device)

    def peak_memory(self) -> int:
        """The most bytes that this rank has held since the last reset."""
        return self.device_module.max_memory_allocated(self.device)

    def reset_peak_memory(self) -> None:
        self.device_module.reset_peak_memory_stats(self.device)

    def profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [torch.profiler.ProfilerActivity.CPU]

    def trace_range(self, name: str) -> contextlib.AbstractContextManager[object]:
        """Marks a span for the vendor's own profiler."""
        return contextlib.nullcontext()
