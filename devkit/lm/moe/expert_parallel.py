"""Expert parallelism: shares an MoE's experts out among the ranks of a pipeline stage.

Under --ep or --tp the experts get a mesh of their own: neighbouring ranks hold different experts, and the ranks that
are left copy them or, under FSDP, shard them further.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel

from devkit.config.layout import ExpertRanks, Layout
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.shards import EXPERT_AXIS, local
from devkit.launchers.cpu_collectives import first_problem
from devkit.lm.moe.exchange import keeps_rows
from devkit.lm.moe.experts import ExpertContext, replace_forward
from devkit.lm.moe.grouped_mm import Stack, kernel_problem
from devkit.lm.moe.mlp import matrix_names
from devkit.lm.moe.private import checkpoint_without_profiler_marks
from devkit.lm.parallel.meshes import Meshes
from devkit.lm.parallel.sequence import SequenceParallel
from devkit.models.config.moe import find_experts
from devkit.runtime.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """This rank's experts. Without `ranks` they are laid out like any other weight."""

    modules: Sequence[nn.Module] = ()
    kernel: bool = False
    are_gathered: bool = False  # by FSDP, which casts them as it does so
    ranks: ExpertRanks | None = None
    fsdp: DeviceMesh | None = None
    replicas: dist.ProcessGroup | None = None  # the ranks with the same experts, where FSDP does not look after them

    def split_weights(self) -> list[nn.Parameter]:
        """The weights on the experts' own mesh."""
        return [weight for module in self.modules for weight in module.parameters()] if self.ranks else []


def count_experts(model: PreTrainedModel, layout: Layout) -> int:
    """The largest number that divides each layer's experts, or 0. Call it on the whole model."""
    count = math.gcd(*(module.down_proj.size(0) for module in find_experts(model)))
    if layout.ep > 1 and not count:
        raise Refusal(
            f"--ep cannot share out the experts of this {model.config.model_type} model: no layer has them as "
            "plain stacks of matrices behind transformers' experts interface. Use --ep 1, with --dp-mode fsdp to "
            "save memory."
        )
    if count % layout.ep:
        raise Refusal(f"--ep {layout.ep} does not divide every layer's experts. Use --ep {math.gcd(count, layout.ep)}.")
    return count


def lay_out_experts(
    rt: Runtime, model: PreTrainedModel, meshes: Meshes, count: int, settings: Settings, sequence: SequenceParallel
) -> ExpertLayout:
    """Give each rank its experts. Call it on all, once the model is down to its stage, before tensor parallelism."""
    if not count:
        return ExpertLayout()
    modules, layout = find_experts(model), meshes.layout
    kernel = _takes_kernel(rt, modules, layout.expert_ranks(count).ep_size, settings.lora_rank)
    if layout.ep * layout.tp == 1:
        replace_forward(modules, ExpertContext(kernel=kernel))
        return ExpertLayout(modules=modules, kernel=kernel, are_gathered=meshes.fsdp is not None)
    ranks = layout.expert_ranks(count)
    # Named apart from the other mesh's axes, because torch 2.8 finds a mesh's parent by its ranks and names.
    sizes = {"expert_stage": layout.pp, "expert_replicate": ranks.replicas, "expert_shard": ranks.shards}
    sizes = {axis: size for axis, size in sizes.items() if size > 1} | {EXPERT_AXIS: ranks.ep_size}
    mesh = rt.backend.create_mesh(tuple(sizes.values()), tuple(sizes))
    ep_mesh = mesh[EXPERT_AXIS]
    for module in modules:
        for key, weight in list(module.named_parameters()):
            own = weight.detach().chunk(ranks.ep_size)[ep_mesh.get_local_rank()].clone()
            part = DTensor.from_local(own, ep_mesh, [Shard(0)], run_check=False)
            setattr(module, key, nn.Parameter(part, weight.requires_grad))
    context = ExpertContext(
        kernel=kernel,
        is_split=True,
        ep_group=ep_mesh.get_group() if ranks.ep_size > 1 else None,
        keeps_rows=keeps_rows(ranks.ep_size, settings.activation_checkpointing),
        sequence=sequence if meshes.tp else None,
    )
    replace_forward(modules, context)
    fsdp = replicas = None
    if ranks.shards > 1:
        checkpoint_without_profiler_marks()
        fsdp = mesh[("expert_replicate", "expert_shard") if ranks.replicas > 1 else "expert_shard"]
    elif ranks.replicas > 1:
        replicas = mesh["expert_replicate"].get_group()
    return ExpertLayout(
        modules=modules, kernel=kernel, are_gathered=fsdp is not None, ranks=ranks, fsdp=fsdp, replicas=replicas
    )


def _takes_kernel(rt: Runtime, modules: Sequence[Any], ep_size: int, lora_rank: int | None) -> bool:
    if not all(rt.gather(rt.backend.multiplies_groups(rt.dtype))):
        return False
    stacks = []
    for module in modules:
        for weight in (getattr(module, name) for name in matrix_names(module)):
            experts, outputs, inputs = (weight.mT if module.is_transposed else weight).shape
            stacks.append(Stack(held := experts // ep_size, outputs, inputs, module.is_transposed))
            if lora_rank:
                stacks += [Stack(held, lora_rank, inputs), Stack(held, outputs, lora_rank)]
            if module.has_bias and ep_size > 1:  # The exchange takes a bias for a matrix with one input.
                stacks += [Stack(held, outputs, 1), Stack(held, 1, outputs)]
    if found := first_problem(rt, kernel_problem(rt.backend, rt.dtype, stacks)):
        say(f"note: the experts multiply one by one, and not in the grouped kernel, because {found[1]}.")
    return found is None


@torch.no_grad()
def sum_over_replicas(weights: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
    """Sum the experts' gradients in place: they are too large to copy into a bucket."""
    gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
    for pending in [dist.all_reduce(gradient, group=group, async_op=True) for gradient in gradients]:
        pending.wait()
