"""Data parallelism. Gradients are summed, never averaged: each loss is already divided by the global token count."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from backends.base import Backend
from devkit.shards import local


def _sum_bucket(backend: Backend, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return backend.start_sum(bucket.buffer())


def replicate(network: nn.Module, backend: Backend, tokens: torch.Tensor) -> DistributedDataParallel:
    """DDP over all ranks. `tokens` is any small batch."""
    # Every rank has made the same weights, and no architecture's buffers need another rank's values.
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    replicated = DistributedDataParallel(network, gradient_as_bucket_view=True, init_sync=False, **options)
    replicated.register_comm_hook(backend, _sum_bucket)
    # DDP rearranges its buckets after one pass, and a sum's rounding depends on its place in a bucket. Without this
    # pass, the first step after a resume would differ from that step in a run that never stopped.
    replicated(tokens, tokens).backward()
    replicated.zero_grad()
    return replicated


def shard(
    network: nn.Module, blocks: Iterable[nn.Module], mesh: DeviceMesh, dtype: torch.dtype, regather: bool
) -> None:
    """FSDP2. The embedding and the head stay together in the root, because they may be one weight."""
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in (*blocks, network):
        sharded: Any = fully_shard(
            module, mesh=mesh, mp_policy=policy, reshard_after_forward=regather and module is not network
        )
        sharded.set_force_sum_reduction_for_comms(True)  # Legacy oneCCL has no AVG, and xccl's can divide twice.
        sharded.set_gradient_divide_factor(1.0)


@contextmanager
def accumulating(network: nn.Module, *, last: bool) -> Iterator[None]:
    """One micro-batch. Replicas exchange gradients after the last only; shards always do, to stay small."""
    if isinstance(network, FSDPModule):
        network.set_requires_all_reduce(last)
    if isinstance(network, DistributedDataParallel) and not last:
        with network.no_sync():
            yield
    else:
        yield


def release_gathered_weights(network: nn.Module) -> None:
    """A forward pass with no backward leaves whole weights in the shards' place."""
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@torch.no_grad()
def sum_gradients(parameters: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
    """Sum small gradients over a group, in one collective."""
    gradients = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
    if any(gradient.numel() for gradient in gradients):
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat, group=group)
        for gradient, total in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(total.view_as(gradient))
