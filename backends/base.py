"""What devkit asks of a vendor. The defaults suit any device that has a torch device module."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ClassVar, Literal, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from backends import private
from backends.attention import AttentionKernel
from backends.refusal import Refusal

Precision = Literal["fp32", "bf16", "fp16"]
GroupedKernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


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
    shares_device: bool = False  # --share-device: a host's ranks may outnumber its devices


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What `devkit doctor` shows about a backend. Each warning and error gives its fix."""

    devices: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    variable_prefixes: tuple[str, ...] = ()  # of the environment variables that steer the vendor's libraries
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class _HostEvent:
    """A timing event for a device that has none, by the host's clock."""

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end.seconds - self.seconds)


class Backend:
    """One vendor's device and collective. A subclass names them, and overrides only what differs."""

    name: ClassVar[str]
    device_type: ClassVar[str]
    collectives: ClassVar[tuple[str, ...]]  # best first
    start_method: ClassVar[str] = "spawn"  # Forking is unsafe once a GPU driver has been touched.
    pin_memory: ClassVar[bool] = False  # whether batches reach the device faster from page-locked memory
    chunk_logits: ClassVar[int] = 2**28  # how many logits the loss holds at once
    tile_tokens: ClassVar[int | None] = None  # how much of the vocabulary it works on at once, if not all
    compiles_by_default: ClassVar[bool] = False  # whether a run compiles unless told --no-compile
    overlaps_collectives: ClassVar[bool] = False  # whether an asynchronous collective runs while the device multiplies

    device: torch.device  # this rank's, once `activate` has run

    @property
    def device_module(self) -> Any:
        return torch.get_device_module(self.device_type)

    @property
    def is_accelerator(self) -> bool:
        """Whether to take the paths that suit a GPU: static shapes, no host-device syncs, few and large kernels."""
        return self.device_type != "cpu" or self.compiles_by_default

    # Before a job starts

    def unavailable_reason(self) -> str | None:
        """What is missing and how to get it, or None if the backend can run here."""
        return None if self.device_module.is_available() else f"torch finds no {self.device_type} device."

    def has_hardware(self) -> bool:
        """Whether the machine is known to have such a device, even one that torch cannot use."""
        return False

    def diagnose(self) -> Diagnosis:
        """What `devkit doctor` shows. It is called whether or not the backend can run here."""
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

    def corrected_environment(self, placement: Placement, collective: str) -> dict[str, str]:
        """Variables that replace what is set already, because with any other value this job cannot work."""
        return {}

    def sharing_obstacle(self, collective: str) -> str | None:
        """Why several ranks cannot share one device (--share-device), or None if they can."""
        if self.device_count() is None:
            return None
        return f"the {self.name} backend has no way to run several {collective} ranks on one device"

    def pipeline_obstacle(self, collective: str) -> str | None:
        """Why the collective cannot carry a pipeline's sends and receives, or None if it can."""
        return None

    def enforces_timeout(self, collective: str) -> bool:
        """Whether a collective that hangs raises by itself. If not, devkit ends the job."""
        return collective in ("gloo", "nccl")

    # Starting a rank, in this order

    def activate(self, placement: Placement) -> None:
        """Take this rank's device. A launcher that shows each rank a single device numbers it 0."""
        count, index = self.device_count(), placement.local_rank
        if count and (count == 1 or placement.shares_device):
            index %= count
        self.device = torch.device(self.device_type, index)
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

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """Give every rank's contiguous tensor the values that it has on rank `source`."""
        if tensor.numel():  # Not every collective takes booleans.
            dist.broadcast(tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor, source)

    # The active device

    def device_name(self) -> str:
        return self.device_module.get_device_name(self.device)

    def device_id(self) -> str | None:
        """An id that tells one host's devices apart whatever each rank is shown, or None if there is none."""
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

    def unfused_attention(self, dtype: torch.dtype, *, dropout: bool, masks: bool, deterministic: bool) -> str | None:
        """Why SDPA would hold every score of such a training pass, in memory that grows as the square. Else None."""
        return None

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

    # Kernels

    def matmul(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """The product of two matrices, by the device's fastest route. It need not be differentiable."""
        return torch.mm(left, right)

    def add_product(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """`total += left @ right`, outside autograd and autocast. `total` may be fp32 while the factors are 16-bit."""
        if left.dtype == torch.float16:  # A sum over rows can overflow it. bf16 has fp32's range, and stays fast.
            left, right = left.float(), right.float()
        total.add_(self.matmul(left, right))

    def multiplies_groups(self, dtype: torch.dtype) -> bool:
        """Whether one kernel multiplies for all experts: `grouped_kernel`'s, or torch's. If not, the host loops."""
        return False

    def grouped_kernel(self, dtype: torch.dtype) -> GroupedKernel | None:
        """A `kernel(out, left, right, counts)` that fills `out` with the experts' products, summed in fp32.

        Each expert has the next `counts` rows. Either those are rows of `left` and `out`, and `right` has a matrix for
        each expert. Or they are columns of `left` and rows of `right`, and `out` has one, of zeros for an idle expert.
        """
        return None

    def attention_kernel(self, dtype: torch.dtype, head_width: int) -> AttentionKernel | None:
        """The fastest causal attention for such heads. None means SDPA, with masks where it needs them."""
        return None

    def avoid_faulty_attention(self, seq_len: int) -> None:
        """Keep a model's own calls of SDPA, which may have masks, off the kernels that are wrong at this length."""

    def loss_kernel(self, plain: Callable[Arguments, Result]) -> Callable[Arguments, Result] | None:
        """`plain`, a pass over the head's logits in torch operators, as one kernel. None means the unfused loss."""
        return torch.compile(plain, dynamic=False, fullgraph=True) if self.compiles_by_default else None

    def graph_obstacle(self) -> str | None:
        """Why `capture` cannot record work here, or None if it can."""
        return f"the {self.name} backend cannot record graphs"

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Capture the kernels that `work` launches as a graph. Returns a function that replays it, with no Python.

        `work` first runs some times as a warm-up, so undo afterwards what it adds to, such as gradients. It must not
        wait for the device or call `seed`. A replay reads and writes the same memory each time: copy new inputs into
        the tensors that `work` read, and copy the result out before the next. Dropout follows the latest `seed`.
        """
        raise Refusal(f"--graphs cannot run here: {self.graph_obstacle()}. Use --no-graphs.")

    def mark_capture(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        """Mark this point of the work being captured. The result opens a block whose work may start there in a replay.

        The block is for work that is launched after the replay. Without a mark it waits for the whole graph.
        """
        return contextlib.nullcontext

    def tune_layers(self, model: torch.nn.Module) -> None:
        """Give a model's layers faster kernels for the same arithmetic."""

    def squared_norms(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Each tensor's sum of squares, as one vector on the device."""
        return torch.stack(list(private.norms(tensors))).square()

    # Time and memory

    def synchronize(self) -> None:
        self.device_module.synchronize(self.device)

    def start_timer(self) -> Callable[[], Callable[[], float]]:
        """A function that stops the timer without a sync, and returns one that reads the seconds after a sync."""
        has_events = hasattr(getattr(self.device_module, "Event", None), "elapsed_time")
        start, end = (self.device_module.Event(enable_timing=True) if has_events else _HostEvent() for _ in range(2))
        start.record()

        def stop() -> Callable[[], float]:
            end.record()
            return lambda: start.elapsed_time(end) / 1000

        return stop

    def shares_host_memory(self) -> bool:
        """Whether the device's memory is the host's, as on a CPU or an integrated GPU."""
        return False

    def total_memory(self) -> int | None:
        """The device's bytes, for all the ranks that share it together, or None where that is not known."""
        try:
            return self.device_module.get_device_properties(self.device).total_memory
        except AttributeError:
            return None

    def free_memory(self) -> int | None:
        """The bytes that this rank could still take, its allocator's cache included, or None if not known."""
        module = self.device_module
        try:
            free, _ = module.mem_get_info(self.device)
            return free + module.memory_reserved(self.device) - module.memory_allocated(self.device)
        except (AttributeError, RuntimeError):  # Some drivers do not report it.
            return None

    def peak_memory(self) -> int:
        """The most bytes that this rank has held since the last reset."""
        return self.device_module.max_memory_allocated(self.device)

    def reset_peak_memory(self) -> None:
        self.device_module.reset_peak_memory_stats(self.device)

    def profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [torch.profiler.ProfilerActivity.CPU]

    def trace_range(self, name: str) -> contextlib.AbstractContextManager[object]:
        """A context that marks a range for the vendor's own profiler, as NVTX does."""
        return contextlib.nullcontext()
