"""Sharded data parallelism. Gradients are summed, never averaged: each loss is already divided by the global count."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from devkit.core.shards import local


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
