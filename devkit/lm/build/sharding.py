"""Cuts a stage's weights by tensor parallelism and FSDP, and lists the gradients that are left to be summed."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from devkit.lm.amp.mixed_precision import weight_dtype
from devkit.lm.engine.model import GradientSum
from devkit.lm.engine.network import Network
from devkit.lm.moe.expert_parallel import sum_over_replicas
from devkit.lm.parallel import tensor
from devkit.lm.parallel.meshes import Meshes
from devkit.runtime import data_parallel
from devkit.runtime.runtime import Runtime


def split_tensors(network: Network, meshes: Meshes) -> list[tuple[nn.Module, str]]:
    """Apply tensor parallelism. Returns the weights that stay whole, but get only a part of their gradient here."""
    plan, blocks, sequence = network.plan, network.blocks, network.sequence
    if plan is None or meshes.tp is None:
        return []
    for block in blocks:
        tensor.split_block(block, plan.within(block), meshes.tp, sequence)
    tensor.split_vocabulary(network.model, meshes.tp)
    for stage in network.stages.values() if sequence.is_used else ():
        sequence.split_between(stage.blocks[0], stage.blocks[-1])
    return tensor.needs_grad_allreduce(blocks, plan, sequence.is_used)


def shard(rt: Runtime, network: Network, meshes: Meshes) -> None:
    if meshes.fsdp is None:
        return
    dtype, experts = weight_dtype(rt.dtype, meshes.layout), network.experts
    regather = meshes.layout.pp == 1  # A pipeline would gather the weights again for every micro-batch.
    ignored = [] if network.balance is None else network.balance.bias_weights()
    if experts.fsdp is None:
        ignored += experts.split_weights()
    else:
        for module in experts.modules:
            data_parallel.shard_module(module, experts.fsdp, dtype, regather)
    data_parallel.shard(network, network.blocks, meshes.fsdp, dtype, regather, ignored)
    if experts.ranks is not None and regather:
        _prefetch_blocks(network)


def _prefetch_blocks(network: Any) -> None:
    """Gather each block, with its experts, while the block before it runs.

    FSDP's own order counts on a host that runs ahead, which the exchange of tokens prevents. It would also start a
    block's experts, which the backward pass needs first, only when that block's pass begins.
    """
    blocks: list[Any] = [block for block in network.blocks if isinstance(block, FSDPModule)]
    units: dict[Any, list[Any]] = {
        block: [each for each in block.modules() if isinstance(each, FSDPModule)] for block in blocks
    }
    for current, following in itertools.pairwise([network, *blocks]):
        current.set_modules_to_forward_prefetch(units[following])
    for current, following in itertools.pairwise([network, *reversed(blocks)]):
        current.set_modules_to_backward_prefetch(units[following])
    # With one buffer, a block would wait for the sum of its experts' gradients before it starts that of the others.
    if network.experts.fsdp is not None and hasattr(network, "set_reduce_scatter_max_input_buffers"):
        network.set_reduce_scatter_max_input_buffers(2)


def partial_gradients(unsplit: Sequence[tuple[nn.Module, str]], meshes: Meshes, network: Network) -> list[GradientSum]:
    """The sums over tensor-parallel ranks and over the experts' replicas."""
    sums, experts = [], network.experts
    if meshes.tp is not None and network.plan is not None:
        outer = tensor.outer_layers(network.blocks, network.plan)
        for is_outer in (False, True):
            if weights := [getattr(module, key) for module, key in unsplit if (module in outer) == is_outer]:
                run = functools.partial(data_parallel.sum_gradients, weights, meshes.tp.get_group())
                sums.append(GradientSum(weights, meshes.layout.tp, run, is_by_position=is_outer))
    if experts.replicas is not None:
        weights = experts.split_weights()
        sums.append(
            GradientSum(
                weights, experts.replicas.size(), functools.partial(sum_over_replicas, weights, experts.replicas)
            )
        )
    return sums
