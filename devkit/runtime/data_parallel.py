"""Sharded data parallelism. Gradients are summed, never averaged: each loss is already divided by the global count."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from devkit.core.shards import local
from devkit.runtime.ties import frozen_kept


def shard(
    network: nn.Module,
    blocks: Iterable[nn.Module],
    mesh: DeviceMesh,
    dtype: torch.dtype,
    regather: bool,
    ignored: Iterable[nn.Parameter] = (),
) -> None:
    """Shard a model with FSDP2, block by block. Modules that share a weight stay together in the root."""
    owners = Counter(id(weight) for _, weight in network.named_parameters(remove_duplicate=False))
    apart = [block for block in blocks if all(owners[id(weight)] == 1 for weight in block.parameters())]
    ignored = set(ignored)
    for module in (*apart, network):
        inner: list[FSDPModule] = [each for each in module.modules() if isinstance(each, FSDPModule)]
        sharded = shard_module(module, mesh, dtype, regather and module is not network, ignored)
        if inner and module is not network:  # Otherwise their gather would start only once they are needed.
            sharded.set_modules_to_forward_prefetch(inner)
    for module in network.modules() if dtype != torch.float32 else ():
        if type(module) is nn.LayerNorm:
            module.__class__ = _LayerNorm  # Given a `forward` of its own, each block would be compiled anew.


def shard_module(
    module: nn.Module, mesh: DeviceMesh, dtype: torch.dtype, regather: bool, ignored: set[nn.Parameter] | None = None
) -> FSDPModule:
    """Make a module one FSDP unit, which is gathered as a whole."""
    with frozen_kept(module):  # FSDP's move to the device thaws a weight that is wrapped for FP8.
        fully_shard(
            module,
            mesh=mesh,
            mp_policy=MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            reshard_after_forward=regather,
            shard_placement_fn=functools.partial(_even_placement, mesh.size(mesh.ndim - 1)),
            ignored_params=ignored or None,
        )
    sharded = cast(FSDPModule, module)
    sharded.set_force_sum_reduction_for_comms(True)  # Legacy oneCCL has no AVG, and xccl's can divide twice.
    sharded.set_gradient_divide_factor(1.0)
    return sharded


def _even_placement(shards: int, weight: nn.Parameter) -> Shard:
    # Sharded by expert, a stack of 8 would leave all but 8 ranks with padding, which they would also send.
    is_stack = weight.dim() == 3 and len(local(weight)) % shards != 0
    return Shard(1 if is_stack and local(weight).size(1) % shards == 0 else 0)


class _LayerNorm(nn.LayerNorm):
    """A layer norm that upcasts its weights to fp32 hidden states, which not every device's autocast does."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = (None if part is None else part.to(input.dtype) for part in (self.weight, self.bias))
        return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


def release_gathered_weights(network: nn.Module) -> None:
    """Reshard the weights that a forward pass with no backward has left gathered."""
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
