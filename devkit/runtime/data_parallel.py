"""Data parallelism. Gradients are summed, never averaged: each loss is already divided by the global token count."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from backends.base import Backend
from devkit.core.shards import local


def _sum_bucket(backend: Backend, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return backend.start_sum(bucket.buffer(), last=bucket.is_last())


class Replicated(DistributedDataParallel):
    """DDP over all ranks."""

    def __init__(self, network: nn.Module, backend: Backend, tokens: torch.Tensor) -> None:
        """`tokens` is any small batch."""
        # Every rank has made the same weights, and no architecture's buffers need another rank's values.
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        super().__init__(network, gradient_as_bucket_view=True, init_sync=False, **options)
        self.register_comm_hook(backend, _sum_bucket)
        # DDP rearranges its buckets in the second pass, and a sum's rounding depends on its place in a bucket. Left
        # to training, that would make the first step after a resume differ from a run that never stopped.
        for _ in range(2):
            self.zero_grad()
            self(tokens, tokens).backward()
        self._bucket_views = [(weight, weight.grad) for weight in self.parameters() if weight.grad is not None]
        self.zero_grad()

    def accumulate_in_buckets(self) -> None:
        """Passes without synchronisation would otherwise make a second copy of every gradient."""
        for weight, view in self._bucket_views:
            if weight.grad is None:
                weight.grad = view.zero_()


def shard(
    network: nn.Module, blocks: Iterable[nn.Module], mesh: DeviceMesh, dtype: torch.dtype, regather: bool
) -> None:
    """FSDP2. What may share a weight stays together in the root: the embedding, the head, and rarely blocks."""
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    owners = Counter(id(weight) for _, weight in network.named_parameters(remove_duplicate=False))
    apart = [block for block in blocks if all(owners[id(weight)] == 1 for weight in block.parameters())]
    for module in (*apart, network):
        sharded: Any = fully_shard(
            module, mesh=mesh, mp_policy=policy, reshard_after_forward=regather and module is not network
        )
        sharded.set_force_sum_reduction_for_comms(True)  # Legacy oneCCL has no AVG, and xccl's can divide twice.
        sharded.set_gradient_divide_factor(1.0)
    for module in network.modules() if dtype != torch.float32 else ():
        if type(module) is nn.LayerNorm:
            module.__class__ = _LayerNorm  # Given a `forward` of its own, each block would be compiled anew.


class _LayerNorm(nn.LayerNorm):
    """Some architectures keep fp32 hidden states, and not every device's autocast raises the weights to match."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = (None if part is None else part.to(input.dtype) for part in (self.weight, self.bias))
        return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


@contextmanager
def accumulating(network: nn.Module, *, last: bool) -> Iterator[None]:
    """One micro-batch. Replicas exchange gradients after the last only; shards always do, to stay small."""
    if isinstance(network, FSDPModule):
        network.set_requires_all_reduce(last)
    if isinstance(network, Replicated) and not last:
        network.accumulate_in_buckets()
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
