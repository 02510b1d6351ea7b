"""The steps of laying a model out that only a pipeline needs."""

import functools
from collections.abc import Mapping

import torch
from transformers import PreTrainedModel

from devkit.core.errors import Refusal
from devkit.core.shards import shard_count
from devkit.lm.amp.mixed_precision import weight_dtype
from devkit.lm.engine.model import GradientSum
from devkit.lm.engine.network import Stage
from devkit.lm.engine.pipeline import Pipeline
from devkit.lm.engine.stages import keep_stages
from devkit.lm.moe.balance import LoadBalancing
from devkit.lm.parallel.meshes import Meshes
from devkit.lm.parallel.pipeline_schedule import PipelineSchedule
from devkit.lm.plans.plan import Plan
from devkit.runtime.blocks import find_blocks
from devkit.runtime.runtime import Runtime
from devkit.runtime.update import declare_copies


def keep_own_stages(
    rt: Runtime,
    model: PreTrainedModel,
    meshes: Meshes,
    plan: Plan | None,
    balance: LoadBalancing | None,
    schedule: PipelineSchedule | None,
) -> list[Stage]:
    """This rank's stages, after the other ranks' weights are dropped."""
    if plan is None or schedule is None:
        return [Stage(0, plan.blocks_of(model) if plan else list(find_blocks(model).values()), {})]
    stages = keep_stages(model, plan, schedule, meshes.at.pp, weight_dtype(rt.dtype, meshes.layout))
    if balance is not None:
        balance.keep_stage(model)
    if not all(rt.gather(any(weight.requires_grad for weight in model.parameters()))):
        raise Refusal("A stage of --pp has only frozen weights. Use --dp-mode fsdp, or leave some trainable.")
    return stages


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
    for name, weight in sorted(tensors.items()):  # The two stages must exchange them in one order.
        stages = sum(name in names for names in held) * meshes.layout.pp // rt.world_size or 1
        if stages > 1 and not (stages == 2 and name in held[0] and name in held[-1]):
            raise Refusal(f"--pp cannot share {name} between these stages. Use --dp-mode fsdp or --tp instead.")
        declare_copies(weight, stages * rt.world_size // meshes.layout.pp // shard_count(weight))
        if stages == 2:
            sums.append(GradientSum([weight], stages, functools.partial(pipeline.sum_tied_gradient, weight)))
    return sums
