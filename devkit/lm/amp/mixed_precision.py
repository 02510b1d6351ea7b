"""Mixed precision: fp32 weights cast once a step, activations in the compute format, gradients summed in fp32.

No gradient of a weight is ever held in fp16. A sum over some rank's or some micro-batch's tokens could overflow where
the sum over another share of them does not, and the layout would then decide which steps are skipped.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from backends.base import Backend
from devkit.config.layout import Layout
from devkit.core.private import fp8_gathered_shard
from devkit.core.shards import local, local_region
from devkit.lm.amp.fp8 import is_fp8
from devkit.lm.amp.fp8_linear import Fp8Projection, ShardCast, WeightCast
from devkit.lm.amp.grad_buckets import GradientBuckets
from devkit.lm.amp.linear import Projection, Switch, use_backend
from devkit.lm.plans.plan import Plan
from devkit.lm.private import copy_all
from devkit.runtime.blocks import find_blocks


def weight_dtype(dtype: torch.dtype, layout: Layout) -> torch.dtype:
    """The format in which layers find their weights. FSDP makes a weight's gradient in the format that it gathers."""
    return torch.bfloat16 if layout.shards > 1 and dtype == torch.bfloat16 else torch.float32


def downcast_residual_stream(model: nn.Module, first_block: nn.Module) -> None:
    """Keep the residual stream in the compute format from the first block on. Embeddings are added up in fp32."""
    first_block.register_forward_pre_hook(_downcast_input, prepend=True)
    for module in model.modules():
        if type(module) in (nn.LayerNorm, nn.RMSNorm):
            module.register_forward_pre_hook(_match_the_weight)


def downcast_output(norm: nn.Module) -> None:
    """Cast the norm's output inside `forward`, where it is compiled with the norm."""
    vars(norm)["forward"] = functools.partial(_call_and_downcast, norm.forward)


def _downcast(hidden: torch.Tensor) -> torch.Tensor:
    device_type = hidden.device.type
    return hidden.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else hidden


def _downcast_input(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return (_downcast(args[0]), *args[1:]) if args else None


def _match_the_weight(norm: Any, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...] | None:
    """Upcast a norm's input, as CUDA's autocast does. The CPU would sum the weight's gradient in 16 bits."""
    return (args[0].to(norm.weight.dtype),) if args and getattr(norm, "weight", None) is not None else None


def _call_and_downcast(forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    return _downcast(forward(*args, **kwargs))


class MixedPrecision:
    """Takes over a model's plain and FP8 linear layers. Their names, and their fp32 weights, stay as they are."""

    def __init__(
        self,
        backend: Backend,
        model: nn.Module,
        groups: Sequence[Sequence[nn.Module]],
        dtype: torch.dtype,
        *,
        chunked_head: nn.Linear | None,
        is_sharded: bool,
    ) -> None:
        """Each of `groups` holds layers that read one input. The loss multiplies by `chunked_head` itself."""
        use_backend(backend)
        self.switch = Switch(dtype)
        self._is_sharded = is_sharded
        owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        alone = {layer: None for layer in model.modules() if is_plain(layer, nn.Linear) and layer is not chunked_head}
        if is_sharded and dtype != torch.float16:  # FSDP has cast those.
            alone = {}
        alone |= {layer: None for layer in model.modules() if _takes_fp8_layer(layer, is_sharded)}
        units: list[list[Any]] = []
        for group, in_fp8 in itertools.product(groups, (False, True)):
            layers: list[Any] = [layer for layer in group if layer in alone and is_fp8(layer) == in_fp8]
            is_unshared = all(owners[id(layer.weight)] == 1 for layer in layers)
            # Joining them would make a second copy of weights that need no cast.
            is_ready = all(layer.weight.dtype == dtype and not layer.weight.requires_grad for layer in layers)
            if is_unshared and not is_ready and len({(layer.in_features, layer.bias is None) for layer in layers}) == 1:
                units.append(layers)
                alone = {layer: None for layer in alone if layer not in layers}
        units += [[layer] for layer in alone]
        self._projections = [(Fp8Projection if is_fp8(unit[0]) else Projection)(unit, self.switch) for unit in units]
        self._in_fp8 = [each for each in self._projections if isinstance(each, Fp8Projection)]
        self.fp8_cast = ShardCast() if is_sharded else WeightCast()
        for projection in self._projections:
            projection.take_over()
        self.head = None
        if chunked_head is not None and not is_sharded:
            self.head = Projection([chunked_head], self.switch)
            self._projections.append(self.head)
        self._weights: dict[Projection, list[Any]] = {
            projection: [layer.weight for layer in projection.layers] for projection in self._projections
        }

    def is_intact(self) -> bool:
        """False once a layer computes its weight, as after pruning or a parametrisation, or has been given another."""
        return self._is_sharded or all(
            layer.weight is weight
            for projection, weights in self._weights.items()
            for layer, weight in zip(projection.layers, weights, strict=True)
        )

    def joined_weights(self) -> list[list[nn.Parameter]]:
        """The groups of weights whose gradients one matrix multiply makes."""
        return [weights for weights in self._weights.values() if all(weight.requires_grad for weight in weights)]

    def write_to(self, buckets: GradientBuckets) -> None:
        for projection, weights in self._weights.items():
            is_trained = all(weight.requires_grad for weight in weights)
            projection.total = buckets.matrix(weights[0]) if is_trained else None

    @torch.no_grad()
    def cast_weights(self) -> None:
        """Refresh the cast copies, before every step and validation: anything may have changed the weights."""
        if isinstance(self.fp8_cast, ShardCast):
            for each in self._in_fp8:
                each.cast_shards(self.fp8_cast)
            return
        copies, sources = [], []
        for projection in self._projections:
            if isinstance(projection, Fp8Projection):
                projection.cast(self.fp8_cast)
                continue
            weights = [local(layer.weight).detach() for layer in projection.layers]
            if len(weights) == 1 and weights[0].dtype == self.switch.dtype:
                projection.matrix = weights[0]
                continue
            heights = [len(weight) for weight in weights]
            if projection.matrix is None:
                projection.matrix = weights[0].new_empty(sum(heights), weights[0].size(1), dtype=self.switch.dtype)
            copies += projection.matrix.split(heights)
            sources += weights
        if copies:
            copy_all(copies, sources)

    def end_step(self) -> None:
        """From here on the weights may change, so FSDP must not gather their copies."""
        for projection in self._in_fp8:
            projection.end_step()

    def free_copies(self) -> None:
        for projection in self._projections:
            projection.free_copies()

    def scatter_gradient(self, embedding: nn.Embedding) -> None:
        """Add rows' gradients in place. Autograd would make the whole table's in each micro-batch."""
        vars(embedding)["forward"] = functools.partial(_embed, embedding, embedding.forward, self.switch)


def is_plain(layer: nn.Module, kind: type) -> bool:
    """Whether a layer computes what torch's own does, from weights that this rank holds."""
    return (
        type(layer) is kind and "forward" not in vars(layer) and isinstance(getattr(layer, "weight", 0), nn.Parameter)
    )


def _takes_fp8_layer(layer: Any, is_sharded: bool) -> bool:
    """Weights that FSDP gathers in 16 bits stay torchao's. So do frozen 16-bit ones, which copies would double."""
    if not (is_fp8(layer) and is_plain(layer, type(layer))):
        return False
    return fp8_gathered_shard(layer.weight) is not None if is_sharded else layer.weight.dtype == torch.float32


def lookup_tables(model: nn.Module) -> list[nn.Embedding]:
    """The embeddings outside the blocks that do no more than look rows up."""
    inside = {module for block in find_blocks(model).values() for module in block.modules()}
    tables: list[Any] = [layer for layer in model.modules() if is_plain(layer, nn.Embedding) and layer not in inside]
    return [table for table in tables if not (table.max_norm or table.scale_grad_by_freq or table.sparse)]


def shared_inputs(blocks: Sequence[nn.Module], plan: Plan | None) -> list[list[nn.Module]]:
    if plan is None:
        return []
    by_parent: dict[tuple[nn.Module, str], list[nn.Module]] = {}
    for block in blocks:
        for name in plan.within(block).columns:
            by_parent.setdefault((block, name.rpartition(".")[0] or name), []).append(block.get_submodule(name))
    return list(by_parent.values())


def _embed(
    embedding: nn.Embedding, look_up: Callable[[torch.Tensor], torch.Tensor], switch: Switch, input: torch.Tensor
) -> torch.Tensor:
    if switch.is_on and torch.is_grad_enabled() and embedding.weight.requires_grad:
        return _ScatteredGradient.apply(embedding, look_up, input, embedding.weight)
    return look_up(input)


class _ScatteredGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        embedding: nn.Embedding,
        look_up: Callable[[torch.Tensor], torch.Tensor],
        indices: torch.Tensor,
        weight: torch.Tensor,
    ) -> torch.Tensor:
        ctx.embedding = embedding
        ctx.save_for_backward(indices)
        return look_up(indices).detach()  # Some models add to it in place, which autograd forbids for a view.

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[None, ...]:
        weight, padding = ctx.embedding.weight, ctx.embedding.padding_idx
        total, indices = local(weight.grad), ctx.saved_tensors[0].flatten()
        grad_output = grad_output.reshape(len(indices), -1)
        if padding is not None:
            grad_output = grad_output.masked_fill((indices == padding).unsqueeze(1), 0)
        if len(total) != len(weight):  # This rank holds a part of the vocabulary.
            indices = indices - local_region(weight)[0].start
            grad_output = grad_output.masked_fill(((indices < 0) | (indices >= len(total))).unsqueeze(1), 0)
            indices = indices.clamp(0, len(total) - 1)
        total.index_add_(0, indices, grad_output)
        return None, None, None, None
