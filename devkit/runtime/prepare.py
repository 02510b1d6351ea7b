"""`Runtime.prepare` for any nn.Module: its blocks, FP8, sharding, compile and activation checkpointing."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from devkit.config.layout import Layout
from devkit.core import private
from devkit.core.errors import Refusal
from devkit.launchers.job import Job
from devkit.runtime.blocks import find_blocks
from devkit.runtime.fp8 import convert_to_fp8, precompute_fp8_scales_in_forward
from devkit.runtime.ties import named_tensors, tied_names

Blocks = type[nn.Module] | nn.Module | Iterable[type[nn.Module] | nn.Module] | None

# Layers that compute the same under autocast whether their weights arrive in fp32 or in the compute format.
_CAST_BY_AUTOCAST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.LayerNorm)


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP's and torch.compile's wrappers, whose prefixes no stored name should have."""
    inner = model.module if isinstance(model, DistributedDataParallel) else private.compiled_original(model)
    return model if inner is None else unwrap(inner)


def select_blocks(model: nn.Module, blocks: Blocks) -> list[nn.Module]:
    """The outermost modules that `blocks` names, by class or one by one."""
    if blocks is None:
        return list(find_blocks(model).values())
    wanted: list[object] = [blocks] if isinstance(blocks, type) or not isinstance(blocks, Iterable) else list(blocks)
    for each in wanted:
        if not any(_is_named(module, each) for module in model.modules()):
            what = each.__name__ if isinstance(each, type) else f"such {type(each).__name__}"
            raise Refusal(
                f"blocks= names a layer that the model lacks: it has no {what}. Give the class of the layer that it "
                "repeats, or those layers themselves."
            )
    found: dict[int, nn.Module] = {}

    def visit(module: nn.Module) -> None:
        for child in module.children():
            if any(_is_named(child, each) for each in wanted):
                found[id(child)] = child
            else:
                visit(child)

    visit(model)
    return list(found.values())


def _is_named(module: nn.Module, wanted: object) -> bool:
    return isinstance(module, wanted) if isinstance(wanted, type) else module is wanted


def check_weights(model: nn.Module, layout: Layout) -> None:
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise Refusal(f"{name} is on the meta device, and has no values. Build the model on the CPU.")
        if layout.shards > 1 and weight.dim() == 0:
            raise Refusal(f"FSDP cannot cut {name}, which has no dimensions. Give it the shape (1,).")


def use_fp8(job: Job, model: nn.Module, blocks: Sequence[nn.Module], scaling: str, layout: Layout) -> dict[str, Any]:
    # The output layer is the one most sensitive to rounding. It is taken to be the last outside the blocks.
    in_blocks = {module for block in blocks for module in block.modules()}
    outside = [module for module in model.modules() if isinstance(module, nn.Linear) and module not in in_blocks]
    ties = tied_names(model)
    details = convert_to_fp8(job, model, scaling, shards=layout.shards, head=outside[-1] if outside else None)
    if untied := [names for names in ties if names not in tied_names(model)]:
        raise Refusal(f'FP8 under FSDP would untie {" and ".join(untied[0])}. Use fp8="rowwise", or dp_mode="ddp".')
    return details


@torch.no_grad()
def broadcast_weights(job: Job, model: nn.Module) -> None:
    """Give every rank the weights of rank 0, one at a time: the device may be too small for the whole model."""
    for tensor in named_tensors(model).values():
        if tensor.numel():
            on_device = tensor.detach().to(job.backend.device).contiguous()
            dist.broadcast(on_device, 0)
            tensor.copy_(on_device)


def gather_dtype(model: nn.Module, compute: torch.dtype) -> torch.dtype:
    """The dtype in which FSDP gathers: the compute format, if every layer is known to take it, or else fp32."""
    with_weights = [module for module in model.modules() if list(module.parameters(recurse=False))]
    return compute if all(type(module) in _CAST_BY_AUTOCAST for module in with_weights) else torch.float32


def shard_model(job: Job, model: nn.Module, blocks: Sequence[nn.Module], layout: Layout, dtype: torch.dtype) -> None:
    """Shard with FSDP, with gradients averaged over the ranks as under DDP."""
    from torch.distributed.fsdp import FSDPModule

    from devkit.runtime.data_parallel import shard

    sizes = {"replicate": layout.replicas, "shard": layout.shards}
    sizes = {axis: size for axis, size in sizes.items() if size > 1}
    shard(model, blocks, job.backend.create_mesh(tuple(sizes.values()), tuple(sizes)), dtype, regather=True)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(float(layout.dp))
    precompute_fp8_scales_in_forward(model)
    if dtype != torch.float32:  # Its weights now fit its inputs only under autocast, which a caller may leave out.
        vars(model)["forward"] = torch.autocast(job.backend.device_type, dtype)(model.forward)
    if any(True for _ in model.buffers()):
        model.register_forward_pre_hook(_share_statistics)
    model.register_forward_hook(_reshard_unless_trained)


def _reshard_unless_trained(model: Any, inputs: Any, output: Any) -> None:
    """FSDP keeps the root's weights gathered for the backward pass. With none, they would outlive the next update."""
    if not torch.is_grad_enabled() or not any(weight.requires_grad for weight in model.parameters()):
        model.reshard()


@torch.no_grad()
def _share_statistics(model: nn.Module, inputs: Any) -> None:
    """DDP gives every rank the running statistics of rank 0 before a pass, and FSDP does not."""
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            for buffer in module.buffers(recurse=False):
                dist.broadcast(buffer.data, 0)
