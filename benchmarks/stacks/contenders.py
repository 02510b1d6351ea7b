"""devkit and torchtitan as one rank of a large job, whose other ranks only echo it."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from race_contenders import Entry, Workload, titan_spec

import devkit
from backends.registry import select_backend
from devkit.config.layout import Layout
from devkit.config.settings import Settings
from devkit.data.batches import Feed
from devkit.data.sampling.rows import Windows
from devkit.launchers.cpu_collectives import CpuCollectives
from devkit.launchers.job import EarlierStop, Job
from devkit.launchers.watch.watchdog import Watchdog
from devkit.lm.build import optimize
from devkit.lm.moe.private import checkpoint_without_profiler_marks
from devkit.run.batch_shape import choose_shape
from tests.stacks.memory.table import _spec, _without_numbers


@dataclass(frozen=True)
class Row:
    model: str
    gpus: int
    batch_size: int
    seq_len: int
    devkit: str  # flags
    torchtitan: str
    pp: int = 1
    published: int | None = None  # torchtitan's tokens/s on each GPU
    rank: int = 0

    def each_stage(self) -> list["Row"]:
        """The row for one rank of each of its pipeline's stages."""
        return [dataclasses.replace(self, rank=rank) for rank in range(0, self.gpus, self.gpus // self.pp)]


@dataclass(frozen=True)
class Trainer:
    step: Callable[[], object]
    choices: str  # for the report
    stage_passes: int  # a rank's stages times the micro-batches


class _NoPeers(dist.Store):
    """A store in which whatever a peer would have set is there at once, as zeros."""

    def set(self, key: str, value: Any) -> None:
        pass

    def get(self, key: str) -> bytes:
        return bytes(128)  # as long as the id of an NCCL communicator

    def check(self, keys: list[str]) -> bool:
        return False


@contextlib.contextmanager
def _joined(row: Row) -> Iterator[None]:
    os.environ.update(RANK=str(row.rank), LOCAL_RANK="0", WORLD_SIZE=str(row.gpus))
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=(store := _NoPeers()), rank=row.rank, world_size=row.gpus)
    yield
    del store  # Until here, since the group does not keep its Python half alive.


def _runtime(row: Row) -> devkit.Runtime:
    backend, placement = (
        select_backend("cuda"),
        devkit.Placement(launcher="torchrun", rank=row.rank, world_size=row.gpus),
    )
    backend.activate(placement)
    agreement = CpuCollectives(Watchdog(placement, None, 600))
    agreement.gather = lambda value: [value] * row.gpus
    job = Job(
        backend=backend,
        collective="nccl",
        placement=placement,
        threads=1,
        timeout=600,
        cpu_collectives=agreement,
        started_at=time.monotonic(),
        earlier_stop=EarlierStop(),
        restarts=0,
        size_asked_for=row.gpus,
    )
    return devkit.Runtime(job, precision="bf16")


def _choices(settings: Settings) -> str:
    checkpointing = {True: ", checkpointed", "selective": ", selectively checkpointed"}
    schedule = f", {settings.pp_schedule}" * (settings.pp > 1)
    return f"{settings.micro_batch_size} a pass{checkpointing.get(settings.activation_checkpointing, '')}{schedule}"


@contextlib.contextmanager
def devkit_trainer(row: Row, folder: Path) -> Iterator[Trainer]:
    """With the row's flags, and its own choice of all else. The check at start-up needs numbers, and is left out."""
    flags = f"--model {row.model} --batch-size {row.batch_size} --seq-len {row.seq_len} {row.devkit}"
    settings = devkit.parse_settings(f"{flags} --deferred-init --steps 9 --lr 1e-3 --min-lr 0 --warmup-steps 0".split())
    with _joined(row), _without_numbers(settings), mock.patch.object(optimize, "TrialPass", return_value=None):
        rt, spec = _runtime(row), _spec(settings)
        settings = choose_shape(settings, spec, row.gpus, {}, rt=rt, trains_all=True)
        model = devkit.prepare_model(rt, spec, settings)
        optimizer = devkit.build_optimizer(model, settings)
        rows = Windows(np.arange(row.batch_size * row.seq_len + 1) % 1000, row.seq_len)
        batches = Feed(rt, settings, 0).training(rows, 1)

        def step() -> None:
            model.forward_backward(next(batches))
            rt.step(optimizer, clip_norm=1.0, check_finite=False)

        passes = row.batch_size // Layout.of(settings, row.gpus).dp // settings.micro_batch_size
        yield Trainer(step, _choices(settings), len(model._runner.network.stages) * passes)
        if failure := model._runner.compiler and model._runner.compiler.failure:
            raise RuntimeError(failure)


@contextlib.contextmanager
def torchtitan_trainer(row: Row, folder: Path) -> Iterator[Trainer]:
    """torchtitan's own Trainer, by the interface of its release 0.2."""
    from torchtitan import train
    from torchtitan.config import ConfigManager
    from torchtitan.protocols.train_spec import get_train_spec, register_train_spec

    options = f"--model.name bench --job.dump-folder {folder} --training.seq-len {row.seq_len} --debug.seed 0 "
    options += f"--training.global-batch-size {row.batch_size} {row.torchtitan}"
    config = ConfigManager().parse_args(options.split())
    work = Workload(row.model, row.batch_size, row.seq_len, 0)
    entry = Entry("torchtitan", work, False, backend="cuda", micro_rows=config.training.local_batch_size, compile=True)
    family = {"llama": "llama3", "qwen3_moe": "qwen3"}[work.config.model_type]
    spec = titan_spec(entry) if config.model.flavor == "race" else get_train_spec(family)
    tokens = torch.arange(entry.micro_rows * row.seq_len).view(-1, row.seq_len) % 1000
    batches = iter(lambda: ({"input": tokens}, tokens), None)
    changes = {"state_dict_adapter": None, "build_tokenizer_fn": None, "build_dataloader_fn": lambda **_: batches}
    register_train_spec("bench", dataclasses.replace(spec, **changes))
    with _joined(row), _known_stage_shapes(work), _even_experts():
        trainer = train.Trainer(config)
        if config.parallelism.expert_parallel_degree > 1:
            _allow_checkpointed_experts(trainer.model_parts[0])
        source = trainer.batch_generator(trainer.dataloader)

        def step() -> None:
            trainer.step += 1
            trainer.train_step(source)

        rows = config.parallelism.pipeline_parallel_microbatch_size if row.pp > 1 else entry.micro_rows
        checkpointing = "" if config.activation_checkpoint.mode == "none" else ", selectively checkpointed"
        yield Trainer(step, f"{rows} a pass{checkpointing}", len(trainer.model_parts) * entry.micro_rows // rows)


@contextlib.contextmanager
def _known_stage_shapes(work: Workload) -> Iterator[None]:
    """A stage would ask its neighbours for the shapes that pass between them."""
    from torchtitan.distributed import pipeline_parallel

    def rows_of(width: int) -> tuple[torch.Tensor]:
        return (torch.empty(1, work.seq_len, width, dtype=torch.bfloat16, device="meta", requires_grad=True),)

    class Stage(pipeline_parallel.PipelineStage):
        def __init__(self, model: Any, index: int, count: int, device: torch.device, group: Any) -> None:
            config = work.config
            made = rows_of(config.vocab_size if index == count - 1 else config.hidden_size)
            tokens = (torch.empty(1, work.seq_len, dtype=torch.long, device="meta"),)
            given = rows_of(config.hidden_size) if index else tokens
            super().__init__(model, index, count, device, given, made, group=group)

        def _warmup_forward_vote(self, *args: Any, **options: Any) -> torch.Tensor:
            return torch.ones(1)

        _warmup_backward_result = _warmup_forward_vote

    with mock.patch.object(pipeline_parallel, "PipelineStage", Stage):
        yield


def _allow_checkpointed_experts(model: Any) -> None:
    """torch 2.14 refuses a recomputation with more operators than the forward pass had, such as an FSDP gather."""
    last = list(model.layers.values())[-1]
    model.output.set_modules_to_backward_prefetch([last, last.moe.experts])
    checkpoint_without_profiler_marks()


def _even_experts() -> contextlib.AbstractContextManager[object]:
    """Every expert gets as many tokens, as in devkit's run: the router's choices are not computed."""
    from torchtitan.distributed.expert_parallel import ExpertParallel

    dispatch = ExpertParallel._token_dispatch

    @functools.wraps(dispatch)
    def evenly(self: Any, module: Any, inputs: tuple[torch.Tensor, torch.Tensor], mesh: Any) -> Any:
        rows, counts = inputs
        return dispatch(self, module, (rows, torch.full_like(counts, len(rows) // len(counts))), mesh)

    return mock.patch.object(ExpertParallel, "_token_dispatch", evenly)


CONTENDERS = {"devkit": devkit_trainer, "torchtitan": torchtitan_trainer}
