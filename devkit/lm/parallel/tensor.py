"""Tensor parallelism: each rank holds some heads, some MLP features and a part of the vocabulary."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import Placement
from transformers import PreTrainedModel

from devkit.core.errors import Refusal
from devkit.lm.parallel.fp8_gather import GatherGradient, GatherInput, shared_recipe
from devkit.lm.parallel.redistribute import normalise_across_ranks, redistribute_output
from devkit.lm.parallel.sequence import SequenceParallel, move
from devkit.lm.plans.plan import Plan
from devkit.lm.plans.tp_shapes import HEAD_COUNTS, KV_HEAD_COUNTS, Region, find_regions, region_of
from devkit.runtime.ties import ties_kept


def split_block(block: nn.Module, plan: Plan, mesh: DeviceMesh, sequence: SequenceParallel) -> None:
    """`plan` has only the layers of this block."""
    regions = find_regions(block, plan)
    frozen = [name for name, weight in block.named_parameters() if not weight.requires_grad]
    if plan.columns:  # Every rank has made the same weights.
        parallelize_module(block, mesh, {name: ColwiseParallel() for name in plan.columns}, src_data_rank=None)
    for name in frozen:  # torch 2.8 thaws the weights that it cuts.
        block.get_parameter(name).requires_grad_(False)
    for name in plan.rows:
        _split_row(block.get_submodule(name), mesh, sequence)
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
    for parent in sorted({name.rpartition(".")[0] or name for name in plan.columns}):
        module: Any = block.get_submodule(parent)
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        has_whole_layers = not all(isinstance(layer.weight, DTensor) for layer in layers)
        module.devkit_input = (sequence, has_whole_layers, shared_recipe(layers))
        module.devkit_gathers_itself = False
        if parent in plan.columns:
            module.register_forward_pre_hook(_share_with_column, prepend=True)
        else:
            module.__class__ = _sharing_its_input(module.__class__)
        for name in plan.columns:
            if has_whole_layers and name.rpartition(".")[0] == parent:
                column = block.get_submodule(name)
                column.devkit_ranks = mesh.size()
                column.register_forward_pre_hook(_return_a_share, prepend=True)


def _split_row(row: Any, mesh: DeviceMesh, sequence: SequenceParallel) -> None:
    """Like torch's RowwiseParallel, whose output has one placement for good."""
    _distribute(row, mesh, {"weight": Shard(1)})
    row.devkit_output = (sequence, shared_recipe([row]) if row.bias is None else None)
    row.register_forward_pre_hook(_join_features)
    row.register_forward_hook(_sum_over_ranks)


def _distribute(layer: nn.Module, mesh: DeviceMesh, placements: Mapping[str, Placement]) -> None:
    for key, weight in list(layer.named_parameters(recurse=False)):
        part = distribute_tensor(weight.detach(), mesh, [placements.get(key, Replicate())], src_data_rank=None)
        setattr(layer, key, nn.Parameter(part, weight.requires_grad))


def _join_features(row: Any, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
    mesh, own = row.devkit_output[0].mesh, args[0]
    return own if isinstance(own, DTensor) else DTensor.from_local(own, mesh, [Shard(own.dim() - 1)], run_check=False)


def _sum_over_ranks(row: Any, args: object, terms: DTensor) -> torch.Tensor:
    sequence, fp8 = row.devkit_output
    if fp8 is not None and sequence.is_on and not _has_adapter(row):
        return GatherGradient.apply(terms, sequence.mesh, fp8)
    if terms.placements[0] != sequence.residual:
        terms = terms.redistribute(placements=[sequence.residual])
    return terms.to_local()


def _has_adapter(module: nn.Module) -> bool:
    """An adapter is attached later, and reads its layer's input and gradient unrounded."""
    return any(hasattr(layer, "devkit_adapter") for layer in module.modules())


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


def outer_layers(blocks: Sequence[nn.Module], plan: Plan) -> set[nn.Module]:
    """The modules that work on the residual stream. The others are among the layers that are cut."""
    outer = {module for block in blocks for module in block.modules()}
    for block in blocks:
        own = plan.within(block)
        for name in (*_parents(own.rows), *own.rows, *own.columns):
            outer -= set(block.get_submodule(name).modules())
    return outer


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
        return kind.forward(module, _share(module, hidden_states), *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})


def _share_with_column(column: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return _share(column, args[0])


def _share(module: Any, hidden: torch.Tensor) -> torch.Tensor:
    """The input, replicated: for whole layers, such as latent attention's, a plain tensor with a partial gradient."""
    (sequence, has_whole_layers, fp8), device_type = module.devkit_input, hidden.device.type
    if torch.is_autocast_enabled(device_type):
        hidden = hidden.to(torch.get_autocast_dtype(device_type))  # The layers would cast it: send half the bytes.
    if fp8 is not None and sequence.is_on and not (has_whole_layers or _has_adapter(module)):
        return GatherInput.apply(hidden, sequence.mesh, fp8)
    own = DTensor.from_local(hidden, sequence.mesh, [sequence.residual], run_check=False)
    if module.devkit_gathers_itself and sequence.overlaps and not has_whole_layers:
        return own
    shared = own.redistribute(placements=[Replicate()])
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
            _distribute(layer, mesh, dict.fromkeys(weights, Shard(0)))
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
    return move(vectors, mesh, Partial(), Replicate())


def _whole_logits(head: Any, hidden: torch.Tensor) -> torch.Tensor:
    return F.linear(hidden, head.weight.full_tensor(), None if head.bias is None else head.bias.full_tensor())
