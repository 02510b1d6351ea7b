"""What a training loop needs from its rank, on any backend and under any launcher."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

from devkit.config.layout import Layout
from devkit.config.options import PrepareOptions
from devkit.config.values import checked
from devkit.core.errors import Failure, Refusal
from devkit.core.optimizers import Optimizers, as_list, parameters_of
from devkit.core.private import map_tensors
from devkit.core.seeds import derive_seed
from devkit.core.shards import whole
from devkit.launchers.job import Job
from devkit.runtime import prepare
from devkit.runtime.compiling import wrap_blocks
from devkit.runtime.loader import DistributedLoader
from devkit.runtime.precision import DTYPES, LossScaler
from devkit.runtime.replicas import Replicas
from devkit.runtime.spikes import SpikeDetector
from devkit.runtime.update import StepListener, StepRecord, Update, apply_update, gradient_norm

T = TypeVar("T")


class Runtime:
    """One rank's device, collectives and training calls. `devkit.launch` hands one to `main` on every rank."""

    def __init__(self, job: Job, *, precision: str = "auto", seed: int = 0) -> None:
        self.job = job
        self.backend = job.backend
        self.device = job.backend.device
        self.rank = job.placement.rank
        self.local_rank = job.placement.local_rank
        self.world_size = job.placement.world_size
        self.is_main = self.rank == 0
        self.seed = seed
        self.precision = job.backend.choose_precision(precision)
        self.dtype = DTYPES[self.precision]
        self.scaler = LossScaler(self.device) if self.precision == "fp16" else None
        self.replicas = Replicas(self.backend)
        self.prepared: dict[str, Any] = {}  # how `prepare` laid the model out, for run.json
        self.step_listeners = weakref.WeakSet[StepListener]()  # Each is told whether an update was made.
        self._record: StepRecord | None = None
        self._open_loops: list[DistributedLoader] = []  # innermost last
        self.backend.seed(seed)

    def describe(self) -> str:
        """One line on where the job runs and what `auto` chose."""
        support = self.backend.precision_support(self.precision)
        caveat = "" if support.level == "native" else f" ({support.level}: {support.reason})"
        ranks = f"{self.world_size} rank{'s' * (self.world_size > 1)}"
        threads = f"{self.job.threads} thread{'s' * (self.job.threads > 1)}"
        return (
            f"{self.backend.name}+{self.job.collective} on {self.backend.device_name()}, {ranks} of {threads} "
            f"({self.job.placement.launcher}), {self.precision}{caveat}"
        )

    def print(self, *values: object, **options: Any) -> None:
        """Print from one rank."""
        if self.is_main:
            print(*values, **{"flush": True, **options})  # noqa: T201

    def prepare(
        self,
        model: nn.Module,
        *,
        dp_mode: str = "ddp",
        dp_shard: int | None = None,
        blocks: prepare.Blocks = None,
        compile: bool = False,
        fp8: str | bool = "off",
        activation_checkpointing: bool | str = False,
        **ddp_options: Any,
    ) -> nn.Module:
        """Move a model to the device, and replicate or shard it over the ranks. Build the optimizer afterwards.

        `blocks` are the units that are sharded, compiled and checkpointed one by one: their class, or the modules
        themselves. By default they are the members of the model's outermost `nn.ModuleList`s. The other arguments
        take what the recipes' flags of the same names take.
        """
        if isinstance(fp8, bool):
            fp8 = "tensorwise" if fp8 else "off"
        asked = checked(
            PrepareOptions,
            dp_mode=dp_mode,
            dp_shard=dp_shard,
            compile=compile,
            fp8=fp8,
            activation_checkpointing=activation_checkpointing,
        )
        if ddp_options and dp_mode != "ddp":
            raise Refusal(f"{next(iter(ddp_options))}= is an option of DDP, but dp_mode is {dp_mode!r}. Drop it.")
        layout, units = Layout.of(asked, self.world_size), prepare.select_blocks(model, blocks)
        prepare.check_weights(model, layout)
        gather_dtype = prepare.gather_dtype(model, self.dtype)
        self.prepared["layout"] = asdict(layout)
        is_frozen = not any(weight.requires_grad for weight in model.parameters())
        if layout.shards > 1 or (is_frozen and self.world_size > 1):  # Otherwise DDP does it.
            prepare.broadcast_weights(self.job, model)
        if layout.shards == 1:
            model = model.to(self.device)
        if fp8 != "off":
            self.prepared["fp8"] = prepare.use_fp8(self.job, model, units, fp8, layout)
        if compile or activation_checkpointing:
            wrap_blocks(
                self.backend, units or [model], compile=bool(compile), activation_checkpointing=activation_checkpointing
            )
        if self.world_size == 1:
            return model
        # The weights came from one seed. From here on ranks see different data, and need different dropout masks.
        self.backend.seed(derive_seed(int(torch.randint(2**31, ())), self.rank))
        if layout.shards == 1:
            return self.replicas.add(model, **ddp_options)
        prepare.shard_model(self.job, model, units, layout, gather_dtype)
        return model

    def unwrap(self, model: nn.Module) -> nn.Module:
        """The model that was given to `prepare`, for calling its own methods."""
        return model.module if isinstance(model, DistributedDataParallel) else model

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A copy of the model's state on the host, whole however it is sharded. Call it on every rank."""
        state = prepare.unwrap(model).state_dict()
        return map_tensors(lambda tensor: whole(tensor).to("cpu", copy=True), dict(state))

    def loader(
        self, dataset: Dataset, batch_size: int, *, shuffle: bool = True, drop_last: bool = False, **options: Any
    ) -> DistributedLoader:
        """A loader of this rank's part of each batch. `batch_size` counts over all ranks; `options` go to torch's."""
        options = {"batch_size": batch_size, "shuffle": shuffle, "drop_last": drop_last, "seed": self.seed, **options}
        return DistributedLoader(dataset, self.backend, self.job.placement, self._open_loops, **options)

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, self.dtype)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Forward and backward passes inside it only accumulate. The next pass outside it synchronises them all."""
        with model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext():
            yield

    def note_backward(self) -> None:
        """Tell the Loop that this rank's forward pass is done."""
        if self._record:
            self._record.on_backward()

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss to differentiate: scaled under fp16, and with NaN gradients if it is not finite itself."""
        self.note_backward()
        self.replicas.note_backward()
        # Through the gradients every rank learns of one rank's bad loss, with no collective of its own.
        return loss * (loss.detach() * 0 + (self.scaler.scale if self.scaler else 1))

    def backward(self, loss: torch.Tensor) -> None:
        """Add the gradients of `loss`, the mean over this rank's part of the batch."""
        self.scaled(loss * self._batch_weight()).backward()

    def step(
        self, optimizer: Optimizers, *, clip_norm: float | None = None, check_finite: bool | None = None
    ) -> torch.Tensor:
        """Clip, update and clear the gradients. Returns their norm before clipping.

        `optimizer` may be a list of optimizers, whose gradients are then clipped and skipped together.
        Gradients that are not finite never reach the weights. Unless they are an ordinary fp16 overflow they end the
        job: at once, or in a `Loop` at its next log line. `check_finite=False` leaves them to show in the norm.
        """
        weights = parameters_of(optimizer)
        self.replicas.average_what_ddp_missed(weights)
        norm = gradient_norm(self.backend, weights)
        finite = norm.isfinite()
        divisor = scale = self.scaler.scale if self.scaler else None
        if self.scaler:
            norm = norm / self.scaler.scale
            self.scaler.update(finite)
        if clip_norm:
            divisor = ((norm + 1e-6) / clip_norm).clamp(min=1.0) * (1 if scale is None else scale)
        accepted, is_spike = finite, None
        if detector := self._record and self._record.spike_detector:
            is_spike = detector.observe(norm)
            accepted = finite & ~is_spike if detector.skips else finite
        apply_update(as_list(optimizer), divisor, accepted)
        for listener in self.step_listeners:
            listener.after_step(accepted)
        if self._record:
            self._record.updates.append(Update(norm, is_spike))
        if check_finite is None:
            check_finite = self._record is None
        if check_finite and not finite and (scale is None or scale <= LossScaler.MIN_SCALE):
            raise Failure("The loss or a gradient is not finite. The weights were left as they were.")
        return norm

    @contextmanager
    def record_step(self, spike_detector: SpikeDetector | None = None) -> Iterator[StepRecord]:
        """A Loop's block around one step, in which `step` records what it finds, and does not wait to check it."""
        outer, self._record = self._record, StepRecord(spike_detector)
        try:
            yield self._record
        finally:
            self._record = outer

    def sum(self, value: torch.Tensor | float) -> torch.Tensor:
        """The total over all ranks."""
        dtype = torch.float32 if isinstance(value, float) else None
        total = (
            torch.as_tensor(value, dtype=dtype).detach().to(self.device).clone(memory_format=torch.contiguous_format)
        )
        dist.all_reduce(total)
        return total

    def mean(self, value: torch.Tensor | float) -> torch.Tensor:
        """The mean over all ranks. Inside a loop over `loader`, each counts by its part of the batch."""
        return self.sum(value * self._batch_weight()) / self.world_size

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. For small Python objects, which travel on the CPU."""
        return self.job.cpu_collectives.gather(value)

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank. For small Python objects, which travel on the CPU."""
        return self.job.cpu_collectives.broadcast(value)

    def barrier(self) -> None:
        self.job.cpu_collectives.barrier()

    def suspend_watchdog(self) -> AbstractContextManager[None]:
        """A block, entered by every rank, for work that may take longer than the timeout, such as a download.

        On leaving it each rank waits for the others. A collective inside it still has its timeout.
        """
        return self.job.cpu_collectives.suspend_watchdog()

    def _batch_weight(self) -> float:
        return self._open_loops[-1].weight if self._open_loops else 1.0
