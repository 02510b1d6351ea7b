"""The steps of laying a model out that only a pipeline needs."""

import functools
from collections.abc import Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

from devkit.config.settings import BatchShape
from devkit.core.errors import Refusal
from devkit.core.shards import shard_count
from devkit.lm.amp.mixed_precision import weight_dtype
from devkit.lm.engine.model import GradientSum
from devkit.lm.engine.pipeline import Pipeline, keep_stage
from devkit.lm.engine.step import StepRunner
from devkit.lm.moe.balance import LoadBalancing
from devkit.lm.parallel.meshes import Meshes
from devkit.lm.plans.plan import Plan
from devkit.runtime.blocks import find_blocks
from devkit.runtime.runtime import Runtime
from devkit.runtime.update import declare_copies


def keep_own_stage(
    rt: Runtime, model: PreTrainedModel, meshes: Meshes, plan: Plan | None, balance: LoadBalancing | None
) -> list[nn.Module]:
    """This rank's blocks, after the other stages' weights are dropped."""
    if plan is None:
        return list(find_blocks(model).values())
    blocks = plan.blocks_of(model)
    kept = meshes.layout.stage_blocks(meshes.at.pp, len(blocks))
    if meshes.pp is not None:
        keep_stage(model, plan, kept, weight_dtype(rt.dtype, meshes.layout))
        if balance is not None:
            balance.keep_stage(model)
        if not all(rt.gather(any(weight.requires_grad for weight in model.parameters()))):
            raise Refusal("A stage of --pp has only frozen weights. Use --dp-mode fsdp, or leave some trainable.")
    return blocks[kept.start : kept.stop]


def create_pipeline(rt: Runtime, runner: StepRunner, meshes: Meshes, shape: BatchShape) -> Pipeline | None:
    if meshes.pp is None:
        return None
    size = (shape.micro_batch_size, shape.seq_len // meshes.layout.cp, runner.network.width)
    micro_batches = shape.batch_size // meshes.layout.dp // shape.micro_batch_size
    return Pipeline(runner, meshes.pp, torch.empty(size, dtype=rt.dtype, device=rt.device), micro_batches)


def join_stages(
    rt: Runtime,
    pipeline: Pipeline | None,
    meshes: Meshes,
    tensors: Mapping[str, torch.Tensor],
    first_names: Mapping[str, str],
) -> list[GradientSum]:
    """The sums for the weights that two stages hold. It also has the gradient norm count each weight once."""
    sums: list[GradientSum] = []
    if pipeline is None:
        return sums
    held = rt.gather([name for name in tensors if name in first_names])
    for name, weight in tensors.items():
        stages = sum(name in names for names in held) * meshes.layout.pp // rt.world_size or 1
        if stages > 1 and not (stages == 2 and name in held[0] and name in held[-1]):
            raise Refusal(f"--pp cannot share {name} between these stages. Use --dp-mode fsdp or --tp instead.")
        declare_copies(weight, stages * rt.world_size // meshes.layout.pp // shard_count(weight))
        if stages == 2:
            sums.append(GradientSum([weight], stages, functools.partial(pipeline.sum_tied_gradient, weight)))
    return sums
