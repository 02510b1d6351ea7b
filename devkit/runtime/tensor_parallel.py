"""Tensor parallelism for any module, by a function of the user's that calls torch's `parallelize_module`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from devkit.core.errors import Refusal, option
from devkit.core.optimizers import Optimizers, with_inner_optimizers
from devkit.core.shards import is_dtensor, local
from devkit.launchers.cpu_collectives import first_problem
from devkit.runtime.batch.group import DataGroup
from devkit.runtime.ties import frozen_kept, tied_names, ties_kept

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Parallelize = Callable[[nn.Module, "DeviceMesh"], object]


def apply_plan(model: nn.Module, parallelize: Parallelize, mesh: "DeviceMesh") -> None:
    ties = tied_names(model)
    with frozen_kept(model), ties_kept(model):
        parallelize(model, mesh)
        tensors = dict(model.named_parameters(remove_duplicate=False))
        for names in ties:
            if len({getattr(tensors.get(name), "placements", None) for name in names}) > 1:
                raise Refusal(
                    f"{' and '.join(names)} are one weight, but parallelize shards them differently. Shard both along "
                    "the same dimension, as RowwiseParallel does an embedding and ColwiseParallel a head, or neither."
                )
    model.register_forward_pre_hook(functools.partial(_check_same_rows, mesh.size()))


def _check_same_rows(tp: int, model: nn.Module, inputs: object) -> None:
    if DataGroup.active.tp != tp:
        raise Refusal(
            f"A model with {option('tp', tp)} needs the same rows on {tp} ranks, but one without was prepared after "
            "it, and batches follow the last. Prepare the tensor-parallel model last."
        )


@torch.no_grad()
def reduce_partial_gradients(weights: Sequence[torch.Tensor]) -> None:
    """Sum the gradients of replicated weights that saw different positions on each rank, as under SequenceParallel."""
    for weight in weights:
        gradient = weight.grad
        if gradient is not None and is_dtensor(weight) and is_dtensor(gradient):
            weight.grad = gradient.redistribute(placements=weight.placements)


@torch.no_grad()
def check_unsharded_gradients(group: DataGroup, weights: Sequence[torch.Tensor]) -> None:
    """Refuse a weight that the plan left alone, but that each rank applies to other heads or features."""
    assert group.mesh is not None
    gradients = {
        weight: local(weight.grad)
        for weight in weights
        if weight.grad is not None and not (is_dtensor(weight) and "tp" in (weight.device_mesh.mesh_dim_names or ()))
    }
    problem = None
    if gradients:
        norms = group.job.backend.squared_norms(list(gradients.values()))
        dist.all_reduce(bounds := torch.stack([norms, -norms]), dist.ReduceOp.MAX, group.mesh["tp"].get_group())
        differs = (bounds.sum(0) > 1e-2 * bounds[0] + 1e-6 * bounds[0].max()).tolist()
        names = {id(weight): name for model in group.models for name, weight in model.named_parameters()}
        drifting = (weight for weight, bad in zip(gradients, differs, strict=True) if bad)
        problem = next((names.get(id(weight), "a weight") for weight in drifting), None)
    if found := first_problem(group.job.cpu_collectives, problem):
        raise Refusal(
            f"The tensor-parallel ranks have different gradients for {found[1]}, so its copies would drift apart. "
            "If its layer works on sharded heads or positions, give it SequenceParallel along that dimension."
        )


@contextmanager
def groups_split_by_mesh(optimizers: Optimizers) -> Iterator[None]:
    """A block in which each group of torch's optimizers lies on one mesh, as their foreach and fused kernels demand."""
    with ExitStack() as stack:
        for optimizer in with_inner_optimizers(optimizers):
            if "foreach" in getattr(optimizer, "defaults", ()) and "param_groups" in vars(optimizer):
                stack.callback(setattr, optimizer, "param_groups", optimizer.param_groups)
                optimizer.param_groups = [part for group in optimizer.param_groups for part in _split(group)]
        yield


def _split(group: dict[str, Any]) -> list[dict[str, Any]]:
    by_mesh: dict[object, list[torch.Tensor]] = {}
    for weight in group["params"]:
        by_mesh.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
    return [group | {"params": weights} for weights in by_mesh.values()] if len(by_mesh) > 1 else [group]
