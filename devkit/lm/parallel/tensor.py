"""Tensor parallelism: each rank holds some heads, some MLP features and a part of the vocabulary."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import Placement
from transformers import PreTrainedModel

from backends.base import Backend
from devkit.core.errors import Refusal
from devkit.core.seeds import branch_random_state
from devkit.lm.parallel.redistribute import normalise_across_ranks, redistribute_output
from devkit.lm.plans.plan import Plan
from devkit.lm.plans.tp_shapes import HEAD_COUNTS, KV_HEAD_COUNTS, Region, find_regions, region_of
from devkit.runtime.ties import ties_kept

_BY_POSITION = Shard(1)


def split_blocks(blocks: Sequence[nn.Module], plan: Plan, mesh: DeviceMesh, sequence_parallel: bool) -> None:
    for block in blocks:
        _split_block(block, plan.within(block), mesh, _BY_POSITION if sequence_parallel else Replicate())


def _split_block(block: nn.Module, plan: Plan, mesh: DeviceMesh, residual: Placement) -> None:
    regions = find_regions(block, plan)
    styles: dict[str, ParallelStyle] = {name: RowwiseParallel(output_layouts=residual) for name in plan.rows}
    for name in plan.columns:
        styles[name] = ColwiseParallel(input_layouts=Replicate() if "." in name else residual)
    if styles:
        frozen = [name for name, weight in block.named_parameters() if not weight.requires_grad]
        parallelize_module(block, mesh, styles, src_data_rank=None)  # Every rank has made the same weights.
        for name in frozen:  # torch 2.8 thaws the weights that it cuts.
            block.get_parameter(name).requires_grad_(False)
    for name in plan.columns:
        column: Any = block.get_submodule(name)
        if region := region_of(name, regions):
            width = column.out_features
            redistribute_output(
                column, region.fused_parts(width) if name in plan.fused else [region.part(name, width)], mesh
            )
    for region in regions:
        if region.name:
            _adapt_norms(region, mesh)
            _count_own_heads(region, mesh, is_fused=any(region_of(name, regions) is region for name in plan.fused))
    # Layers that read one input get it as one tensor, so that its gradient is summed over the ranks once.
    for parent in _parents(plan.columns):
        module: Any = block.get_submodule(parent)
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        has_whole_layers = not all(isinstance(layer.weight, DTensor) for layer in layers)
        module.__class__ = _sharing_its_input(module.__class__)
        module.devkit_input = (mesh, residual, has_whole_layers)
        for name in plan.columns:
            if has_whole_layers and name.rpartition(".")[0] == parent:
                column = block.get_submodule(name)
                column.devkit_ranks = mesh.size()
                column.register_forward_pre_hook(_return_a_share, prepend=True)


def _adapt_norms(region: Region, mesh: DeviceMesh) -> None:
    """Adapt the norms with a weight for each of the region's features, or for each of its keys'."""
    widths = {region.width}
    if region.heads and region.kv_heads and region.kv_heads > 1:
        widths.add(region.width // region.heads * region.kv_heads)
    for name, child in region.module.named_children():
        weight = getattr(child, "weight", None)
        if "Norm" in type(child).__name__ and weight is not None and weight.numel() in widths:
            normalise_across_ranks(child, region.part(name, weight.size(0)), mesh)


def _count_own_heads(region: Region, mesh: DeviceMesh, is_fused: bool) -> None:
    """Set the layer's head counts to this rank's, for the families that do not read them from their tensors."""
    if not (region.heads and region.kv_heads):
        return
    module: Any = region.module
    ranks, rank = mesh.size(), mesh.get_local_rank()
    heads, kv_heads = region.heads // ranks, region.kv_heads // math.gcd(region.kv_heads, ranks)
    counts = dict.fromkeys(HEAD_COUNTS, heads) | dict.fromkeys(KV_HEAD_COUNTS, kv_heads)
    counts["num_key_value_groups"] = heads // kv_heads
    owners = [module]
    if is_fused and hasattr(module, "config"):  # Phi-3 finds the end of its queries there.
        module.config = copy.copy(module.config)
        owners.append(module.config)
    for owner in owners:
        vars(owner).update({name: count for name, count in counts.items() if name in vars(owner)})
    module.devkit_heads = (rank * heads, (rank + 1) * heads)


def needs_grad_allreduce(
    blocks: Sequence[nn.Module], plan: Plan, sequence_parallel: bool
) -> list[tuple[nn.Module, str]]:
    """The unsplit weights that see only this rank's heads or positions, whose gradients must be summed."""
    return [
        (module, key)
        for block in blocks
        for parent in ([""] if sequence_parallel else _parents(plan.within(block).rows))
        for module in block.get_submodule(parent).modules()
        for key, parameter in module.named_parameters(recurse=False)
        if not isinstance(parameter, DTensor)
    ]


def _parents(names: Sequence[str]) -> list[str]:
    return sorted({name.rpartition(".")[0] for name in names} - {""})


@functools.cache
def _sharing_its_input(kind: Any) -> type:
    """A subclass that replicates its input. For a hook that sees keywords, torch 2.8 would compile each block anew."""

    def forward(module: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return kind.forward(module, _share(hidden_states, *module.devkit_input), *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})


def _share(hidden: torch.Tensor, mesh: DeviceMesh, placement: Placement, has_whole_layers: bool) -> torch.Tensor:
    """The input, replicated: for whole layers, such as latent attention's, a plain tensor with a partial gradient."""
    device_type = hidden.device.type
    if torch.is_autocast_enabled(device_type):
        hidden = hidden.to(torch.get_autocast_dtype(device_type))  # The layers would cast it: send half the bytes.
    shared = DTensor.from_local(hidden, mesh, [placement], run_check=False).redistribute(mesh, [Replicate()])
    return shared.to_local(grad_placements=[Partial()]) if has_whole_layers else shared


def _return_a_share(column: Any, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Divide the gradient that a column sums over the ranks: the layers before it expect one rank's term."""
    return (_DividedGradient.apply(args[0], column.devkit_ranks), *args[1:])


class _DividedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, divisor: int) -> torch.Tensor:
        ctx.divisor = divisor
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad_output / ctx.divisor, None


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


def vocabulary_problem(model: PreTrainedModel) -> str | None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if isinstance(embedding, nn.Embedding) and type(head) is nn.Linear:
        return None
    return f"--tp cannot split a {type(head if isinstance(embedding, nn.Embedding) else embedding).__name__} by token"


def split_vocabulary(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    if problem := vocabulary_problem(model):
        raise Refusal(f"{problem}. Use --dp-mode fsdp instead.")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    with ties_kept(model):
        for layer in (embedding, head):
            weights = dict(layer.named_parameters(recurse=False))  # none on a stage that does without the layer
            for key, weight in weights.items():
                part = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
                setattr(layer, key, nn.Parameter(part, weight.requires_grad))
            if weights and type(layer) in (nn.Embedding, nn.Linear):
                layer.forward = functools.partial(_embed if layer is embedding else _whole_logits, layer)
            elif weights:  # Its own `forward`, which may scale the rows, gets them from ours in place of torch's.
                layer.__class__ = type(type(layer).__name__, (type(layer), _SplitEmbedding), {})


class _SplitEmbedding(nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _embed(self, input)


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
