"""Tensor parallelism: each rank holds some heads, some MLP features and a part of the vocabulary."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import Placement

from backends.base import Backend
from devkit.core.errors import Refusal
from devkit.core.seeds import branch_random_state
from devkit.lm.plans import Plan
from devkit.runtime.ties import ties_kept

_BY_POSITION = Shard(1)


def split_blocks(blocks: Sequence[nn.Module], plan: Plan, mesh: DeviceMesh, sequence_parallel: bool) -> None:
    residual = _BY_POSITION if sequence_parallel else Replicate()
    for block in blocks:
        styles: dict[str, ParallelStyle] = {name: RowwiseParallel(output_layouts=residual) for name in plan.rows}
        for name in plan.columns:
            styles[name] = ColwiseParallel(input_layouts=Replicate() if "." in name else residual)
        parallelize_module(block, mesh, styles, src_data_rank=None)  # Every rank has made the same weights.
        # Layers that read one input get it as one DTensor, so that its gradient is summed over the ranks once.
        for parent in _parents(plan.columns):
            module: Any = block.get_submodule(parent)
            module.__class__, module.devkit_input = _sharing_its_input(module.__class__), (mesh, residual)


def needs_grad_allreduce(
    blocks: Sequence[nn.Module], plan: Plan, sequence_parallel: bool
) -> list[tuple[nn.Module, str]]:
    """The unsplit weights that see only this rank's heads or positions, whose gradients must be summed."""
    inside = [""] if sequence_parallel else _parents(plan.rows)
    return [
        (module, key)
        for block in blocks
        for parent in inside
        for module in block.get_submodule(parent).modules()
        for key, parameter in module.named_parameters(recurse=False)
        if not isinstance(parameter, DTensor)
    ]


def _parents(names: Sequence[str]) -> list[str]:
    return sorted({name.rpartition(".")[0] for name in names} - {""})


@functools.cache
def _sharing_its_input(kind: Any) -> type:
    """A subclass, because for a hook that sees keywords torch 2.8 would compile each block anew."""

    def forward(module: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return kind.forward(module, _share(hidden_states, *module.devkit_input), *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})


def _share(hidden: torch.Tensor, mesh: DeviceMesh, placement: Placement) -> DTensor:
    device_type = hidden.device.type
    if torch.is_autocast_enabled(device_type):
        hidden = hidden.to(torch.get_autocast_dtype(device_type))  # The layers would cast it: send half the bytes.
    return DTensor.from_local(hidden, mesh, [placement], run_check=False).redistribute(mesh, [Replicate()])


def _move(tensor: torch.Tensor, mesh: DeviceMesh, source: Placement, target: Placement) -> torch.Tensor:
    return DTensor.from_local(tensor, mesh, [source], run_check=False).redistribute(mesh, [target]).to_local()


def split_positions(blocks: Sequence[nn.Module], mesh: DeviceMesh, backend: Backend) -> None:
    """Sequence parallelism: from the first block to the last, each rank keeps the residuals of some positions."""
    common_seeds = []

    def enter(module: nn.Module, args: tuple) -> tuple:
        common_seeds.append(branch_random_state(backend, mesh.get_local_rank()))
        return (_move(args[0], mesh, Replicate(), _BY_POSITION), *args[1:])

    def leave(module: nn.Module, args: tuple, hidden: torch.Tensor) -> torch.Tensor:
        backend.seed(common_seeds.pop())
        return _move(hidden, mesh, _BY_POSITION, Replicate())

    blocks[0].register_forward_pre_hook(enter)
    blocks[-1].register_forward_hook(leave)


def vocabulary_part(size: int, mesh: DeviceMesh) -> tuple[int, int]:
    """This rank's first token, and the size of the largest part."""
    part_size = -(-size // mesh.size())
    return mesh.get_local_rank() * part_size, part_size


def split_vocabulary(model: Any, mesh: DeviceMesh) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    with ties_kept(model):
        for layer, kind in ((embedding, nn.Embedding), (head, nn.Linear)):
            weights = dict(layer.named_parameters())  # none on a pipeline stage that does without the layer
            if weights and type(layer) is not kind:
                raise Refusal(f"--tp cannot split a {type(layer).__name__} by token. Use --dp-mode fsdp instead.")
            for key, weight in weights.items():
                part = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
                setattr(layer, key, nn.Parameter(part, weight.requires_grad))
            if weights:
                layer.forward = functools.partial(_embed if layer is embedding else _whole_logits, layer)


def _embed(embedding: Any, tokens: torch.Tensor) -> torch.Tensor:
    mesh, weight = embedding.weight.device_mesh, embedding.weight.to_local()
    first_token, _ = vocabulary_part(embedding.num_embeddings, mesh)
    rows = tokens - first_token
    held_here = (rows >= 0) & (rows < len(weight))
    padding = embedding.padding_idx
    padding = padding - first_token if padding is not None and 0 <= padding - first_token < len(weight) else None
    vectors = F.embedding(rows * held_here, weight, padding) * held_here.unsqueeze(-1)
    return _move(vectors, mesh, Partial(), Replicate())


def _whole_logits(head: Any, hidden: torch.Tensor) -> torch.Tensor:
    return F.linear(hidden, head.weight.full_tensor(), None if head.bias is None else head.bias.full_tensor())
