"""What a training loop needs from its rank, on any backend and under any launcher."""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from numbers import Real
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import Dataset

from devkit.config.layout import Layout
from devkit.config.options import PrepareOptions
from devkit.config.values import checked
from devkit.core.errors import Failure, Refusal, option
from devkit.core.optimizers import Optimizers, as_list, parameters_of
from devkit.core.private import map_tensors
from devkit.core.seeds import derive_seed, seed_python_and_numpy
from devkit.core.shards import whole
from devkit.launchers.job import Job
from devkit.runtime import prepare, tensor_parallel
from devkit.runtime.averaging import adapt_new_averages
from devkit.runtime.batch import cross_entropy
from devkit.runtime.batch.backward import BackwardPass, Losses, as_number, look_up, stand_in
from devkit.runtime.batch.gather import gather_rows
from devkit.runtime.batch.group import DataGroup
from devkit.runtime.batch.loader import DistributedLoader
from devkit.runtime.batch.pooling import Pool
from devkit.runtime.batch.turns import Turn, Turns
from devkit.runtime.precision import DTYPES, LossScaler
from devkit.runtime.replicas import ForwardHook, Replicas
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
        host_seed = derive_seed(seed, "host")  # Not the seed itself, so that a program's own seeding can be told apart.
        self.data_group = DataGroup(job, host_seed)
        self._pool, self._turns = Pool(self.data_group), Turns(self.data_group)
        self._last_losses = deque[Losses](maxlen=256)  # of the backward passes of the latest update
        self._has_stepped = False
        self._tensor_parallel_steps = 0
        self.backend.seed(seed)
        seed_python_and_numpy(host_seed)
        if self.world_size > 1:
            adapt_new_averages()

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
        tp: int = 1,
        parallelize: tensor_parallel.Parallelize | None = None,
        blocks: prepare.Blocks = None,
        compile: bool = False,
        fp8: str | bool = "off",
        activation_checkpointing: bool | str = False,
        **ddp_options: Any,
    ) -> nn.Module:
        """Move a model to the device, and replicate or shard it over the ranks. Build the optimizer afterwards.

        `blocks` are the units that are sharded, compiled and checkpointed one by one: their class, or the modules
        themselves. By default they are the members of the model's outermost `nn.ModuleList`s.
        `parallelize(model, mesh)` shards it over `tp` ranks. The rest mean what the recipes' flags of their names do.
        """
        if isinstance(fp8, bool):
            fp8 = "tensorwise" if fp8 else "off"
        asked = checked(
            PrepareOptions,
            dp_mode=dp_mode,
            dp_shard=dp_shard,
            tp=tp,
            compile=compile,
            fp8=fp8,
            activation_checkpointing=activation_checkpointing,
        )
        if ddp_options and (dp_mode != "ddp" or tp > 1):
            other = option("tp", tp) if tp > 1 else option("dp_mode", dp_mode)
            raise Refusal(f"{next(iter(ddp_options))}= is an option of DDP, which {other} does not use. Drop it.")
        if tp > 1 and not callable(parallelize):
            raise Refusal("tp= needs parallelize=, a function of the model and a mesh that calls parallelize_module.")
        if isinstance(model, AveragedModel):
            model.requires_grad_(False)
        layout, group = Layout.of(asked, self.world_size), self._activate()
        names = {module: name for name, module in model.named_modules()}
        units = [names[block] for block in prepare.select_blocks(model, blocks)]
        preparation = prepare.Preparation(self.job, asked, layout, units, parallelize, self.dtype)
        if fp8_details := preparation.run(model):
            self.prepared["fp8"] = fp8_details
        # A frozen model, such as a teacher, takes the batches as the trained one has them.
        if tp > 1 or group.tp == 1 or any(weight.requires_grad for weight in model.parameters()):
            self.prepared["layout"] = asdict(layout)
            if tp != group.tp:
                group.use_mesh(self.backend.create_mesh((layout.dp, tp), ("dp", "tp")) if tp > 1 else None)
        group.add_model(model)
        prepare.branch_generators(group)
        if tp > 1:
            self.replicas.tensor_parallel.add(model)
            self._tensor_parallel_steps = 0
        needs_ddp = self.world_size > 1 and tp == 1 and not preparation.uses_fsdp
        prepared = self.replicas.add(model, **ddp_options) if needs_ddp else model
        if prepared is not model or preparation.uses_fsdp:
            prepared.register_forward_pre_hook(ForwardHook(self._turns.note_forward), prepend=True)
        return prepared

    def unwrap(self, model: nn.Module) -> nn.Module:
        """The model that was given to `prepare`, for calling its own methods."""
        return model.module if isinstance(model, DistributedDataParallel) else model

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A copy of the model's state on the host, whole however it is sharded. Call it on every rank."""
        state = prepare.unwrap(model).state_dict()
        return map_tensors(lambda tensor: whole(tensor).to("cpu", copy=True), dict(state))

    def loader(self, dataset: Dataset[Any], batch_size: int | None = None, **options: Any) -> DistributedLoader:
        """A loader of this rank's part of each batch, with torch's options. `batch_size` counts over all ranks."""
        return DistributedLoader(dataset, self._activate(), batch_size, **{"seed": self.seed, **options})

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, self.dtype)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        """Forward and backward passes inside it only accumulate. The next pass outside it synchronises them all."""
        return model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext()

    def note_backward(self) -> None:
        """Tell the Loop that this rank's forward pass is done."""
        if self._record:
            self._record.on_backward()

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss to differentiate: scaled under fp16, and with NaN gradients if it is not finite itself."""
        self._begin_backward()
        # Through the gradients every rank learns of one rank's bad loss, with no collective of its own.
        return loss * (loss.detach() * 0 + (self.scaler.scale if self.scaler else 1))

    def backward(
        self,
        loss: torch.Tensor,
        *,
        count: torch.Tensor | float | None = None,
        reduction: Literal["mean", "sum"] = "mean",
    ) -> None:
        """Add the whole batch's gradients, given the loss of this rank's part. Call it on every rank.

        The loss is a mean over the samples, and may have terms from torch's cross-entropy and NLL. For any other mean
        `count` is what this rank divided by. With `reduction="sum"` the ranks' losses add up.
        """
        if reduction not in ("mean", "sum") or (reduction == "sum" and count is not None):
            raise Refusal('rt.backward takes reduction="mean", with or without count=, or reduction="sum" alone.')
        if loss.numel() != 1 or not loss.requires_grad:
            raise Refusal("rt.backward needs a single number that has a gradient. Reduce the loss, outside no_grad.")
        self._begin_backward()
        self._turns.take(Turn.PASS)
        scale, is_accumulating = self.scaler.scale if self.scaler else 1.0, self.replicas.is_accumulating
        backward = BackwardPass(self.data_group, self._pool, scale, is_accumulating=is_accumulating)
        losses = backward.run(whole(loss), _checked_count(count), is_sum=reduction == "sum")
        if self.device.type == "cpu":  # Elsewhere that would wait for the device.
            self.check_losses()
        if not is_accumulating:
            self._turns.end_pass(is_plain_mean=reduction == "mean" and count is None)
        if self._has_stepped:
            self._last_losses.clear()
        self._has_stepped = False
        if reduction == "mean":
            self._last_losses.append(losses)
        if self._record:
            self._record.losses.append(losses)

    def check_losses(self) -> None:
        """Refuse the backward passes so far if they depend on the number of ranks. It waits for the device."""
        self._pool.check()

    def step(
        self, optimizer: Optimizers, *, clip_norm: float | None = None, check_finite: bool | None = None
    ) -> torch.Tensor:
        """Clip, update and clear the gradients. Returns their norm before clipping.

        `optimizer` may be a list of optimizers, whose gradients are then clipped and skipped together.
        Gradients that are not finite never reach the weights. Unless they are an ordinary fp16 overflow they end the
        job: at once, or in a `Loop` at its next log line. `check_finite=False` leaves them to show in the norm.
        """
        self._turns.take(Turn.UPDATE)
        if self._record is None:  # A Loop checks before it logs or saves.
            self.check_losses()
        self._pool.note_update()
        weights, self._has_stepped = parameters_of(optimizer), True
        self.replicas.average_what_ddp_missed(weights)
        if is_tensor_parallel := self.data_group.tp > 1:
            tensor_parallel.reduce_partial_gradients(weights)
            self._tensor_parallel_steps += 1
            # It waits for the device, so only at steps 1, 2 and 4: some weights have no gradient at first.
            if self._tensor_parallel_steps in (1, 2, 4):
                tensor_parallel.check_unsharded_gradients(self.data_group, weights)
        norm = gradient_norm(self.backend, weights)
        finite = norm < torch.inf
        divisor = scale = self.scaler.scale if self.scaler else None
        if self.scaler:
            norm = norm / self.scaler.scale
            self.scaler.update(finite)
        if clip_norm:
            divisor = ((norm + 1e-6) / clip_norm).clamp(min=1.0)
            divisor = divisor if scale is None else divisor * scale
        accepted, is_spike = finite, None
        if detector := self._record and self._record.spike_detector:
            is_spike = detector.observe(norm)
            accepted = finite & ~is_spike if detector.skips else finite
        with tensor_parallel.groups_split_by_mesh(optimizer) if is_tensor_parallel else nullcontext():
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
        self.data_group.begin_training()
        outer, self._record = self._record, StepRecord(spike_detector)
        try:
            yield self._record
        finally:
            self._record = outer

    def sum(self, value: torch.Tensor | float) -> torch.Tensor:
        """The total over the data-parallel ranks. One that may include a loader's filler row is refused."""
        group, dtype = self.data_group, torch.float32 if isinstance(value, float) else None
        self._turns.take(Turn.REDUCTION)
        group.handed_out.check_sum()
        total = whole(torch.as_tensor(value, dtype=dtype)).detach().as_subclass(torch.Tensor)
        return group.sum_(total.to(self.device).clone(memory_format=torch.contiguous_format))

    def mean(self, value: torch.Tensor | float, *, count: torch.Tensor | float | None = None) -> torch.Tensor:
        """The mean over the data-parallel ranks, each weighted by `count`, or by its part of a loader's batch or pass.

        Of a recent cross-entropy, or of a loss that `backward` was given, it is the whole batch's.
        """
        self._turns.take(Turn.REDUCTION)
        group, means = self.data_group, cross_entropy.recent_means
        values = whole(torch.as_tensor(value)).detach().as_subclass(torch.Tensor).to(self.device)
        share = sum(split.rows for split in group.last_pass) if group.last_pass else group.weight
        weight = as_number(share if count is None else _checked_count(count), self.device)
        # Each reading is a value and its weight. The last that fits on every rank holds.
        readings = [(values.flatten(), weight * bool(share or (count is not None and group.last_pass)))]
        if count is None and values.numel() == 1:
            number, passes = as_number(values, self.device), list(self._last_losses)
            table = [torch.stack([as_number(part, self.device) for part in mean]) for mean in reversed(means)]
            counted = look_up(number, torch.stack(table)) if table else number * torch.nan
            readings.append((number, counted if share else weight))
            readings.append((stand_in(number, passes), as_number(1, self.device)))
        rows = [torch.cat([(each.reshape(-1) * by.view(1)).where(by != 0, 0), by.view(1)]) for each, by in readings]
        result, *better = (row[:-1] / cross_entropy.nonzero(row[-1]) for row in group.sum_(torch.stack(rows)))
        problem = group.handed_out.problem_of_mean(has_count=count is not None)
        # Of a number that the ranks agree on, any weights give the same.
        if problem and all(each.isnan() for each in better) and not self.job.cpu_collectives.is_same(values.tolist()):
            raise Refusal(problem)
        group.handed_out.note_reduction()
        for each in better:
            result = result.where(each.isnan(), each)
        return result.view(values.shape)

    def gather_rows(self, rows: T, *, pad: float | None = None) -> T:
        """Every rank's rows, on every rank and with their gradients: each sample once, in the loader's order.

        They may be those of the batch at hand, or of all the pass that has just ended. `pad` fills shorter rows.
        """
        self._turns.take(Turn.REDUCTION)
        return gather_rows(self.data_group, rows, pad)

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

    def _activate(self) -> DataGroup:
        cross_entropy.install()
        DataGroup.active = self.data_group
        return self.data_group

    def _begin_backward(self) -> None:
        self.note_backward()
        self.replicas.note_backward()
        self.data_group.begin_training()
        self.data_group.handed_out.note_backward()


def _checked_count(count: T) -> T:
    is_number = count.numel() == 1 if isinstance(count, torch.Tensor) else isinstance(count, Real) and float(count) >= 0
    if count is not None and not is_number:
        raise Refusal("count= is the one number, 0 or more, that this rank's mean divided by. For a mask give its sum.")
    return count
