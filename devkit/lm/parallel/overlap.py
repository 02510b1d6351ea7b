"""Sequence parallelism's collectives, overlapped with the multiplies that they feed or follow.

The positions travel in chunks, and one chunk is multiplied while the next is under way. Of the backward pass's two
products, each hides one collective. So a column layer can gather its input again there, and keeps only its own part.

Each pass is one operator, whose order the compiler cannot change. It needs only asynchronous gathers and scatters.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from backends.base import Backend
from devkit.config.settings import Settings
from devkit.core.collectives import all_gather_single, reduce_scatter_single
from devkit.core.shards import local
from devkit.lm.amp.linear import Linear, Projection, Switch, add_weight_gradient, joined, use_backend
from devkit.lm.parallel.sequence import BY_POSITION, SequenceParallel
from devkit.lm.plans.plan import Plan
from devkit.lm.private import group_named

_MOST_CHUNKS = 4  # The first to arrive and the last to leave hide behind nothing, but each costs a launch.
_LEAST_TOKENS = 4096  # in a chunk, for its multiply to fill a device

# For each chunk, its collective and the tensor that this reads, whose memory must not be reused before it is done.
_Pending = list[tuple[Any, torch.Tensor]]


def can_overlap(backend: Backend, settings: Settings) -> bool:
    """Under sequence parallelism. FP8 layers and adapters need the whole of their input at once."""
    return backend.overlaps_collectives and settings.fp8 == "off" and not (settings.lora_rank or settings.quantize)


def overlap_collectives(backend: Backend, blocks: Sequence[nn.Module], plan: Plan, sequence: SequenceParallel) -> None:
    """Take over the cut layers. Call it after mixed precision has, whose cast weights and gradients they then use."""
    use_backend(backend)
    for block in blocks:
        groups: dict[str, list[Any]] = {name: [block.get_submodule(name)] for name in plan.within(block).rows}
        for name in plan.within(block).columns:
            groups.setdefault(name.rpartition(".")[0] or name, []).append(block.get_submodule(name))
        for name, layers in groups.items():
            if all(type(layer) in (nn.Linear, Linear) for layer in layers):
                _OverlappedProjection(layers, sequence, is_column=name not in plan.rows).take_over()
                vars(block.get_submodule(name))["devkit_gathers_itself"] = True


class _OverlappedProjection(Projection):
    """A row layer, or column layers with the same input."""

    def __init__(self, layers: Sequence[Any], sequence: SequenceParallel, *, is_column: bool) -> None:
        super().__init__(layers, Switch(torch.float32))
        assert sequence.mesh is not None
        self._sequence, self._mesh, self._group = sequence, sequence.mesh, sequence.mesh.get_group().group_name
        self._ranks, self.is_column = sequence.mesh.size(), is_column
        cast = getattr(layers[0], "devkit_projection", None)
        self._cast: Projection | None = cast if cast is not None and cast.layers == self.layers else None

    def take_over(self) -> None:
        for index, layer in enumerate(self.layers):
            kind: Any = type(layer)
            layer.__class__ = _overlapping(kind)
            vars(layer).update(devkit_overlap=self, devkit_overlap_index=index)

    def serves(self, inputs: Any) -> bool:
        is_cut = inputs.placements[0].is_shard(1) or not self.is_column
        return self._sequence.overlaps and inputs.dim() == 3 and is_cut

    def _multiply(self, inputs: Any) -> Sequence[torch.Tensor]:
        own, ranks, device_type = inputs.to_local(), self._ranks, inputs.device.type
        if torch.is_autocast_enabled(device_type):
            own = own.to(torch.get_autocast_dtype(device_type))
        rows, length = inputs.shape[:2]
        tokens = rows * length
        most = min(_MOST_CHUNKS, max(tokens // _LEAST_TOKENS, 1))
        chunks = max([count for count in range(1, most + 1) if tokens // ranks % count == 0])
        if self.is_column:
            output = _reorder(self._product(own.flatten(0, 1), chunks), chunks, ranks, rows)
            widths = [layer.out_features // ranks for layer in self.layers]
            outputs = output.view(rows, length, -1).split(widths, -1)
        else:
            output = self._product(_reorder(own.flatten(0, 1), rows, ranks, chunks), chunks)
            outputs = (output.view(rows, length // ranks, -1),)
        placement = Shard(2) if self.is_column else BY_POSITION
        return [
            DTensor.from_local(self._add_bias(output, layer.bias), self._mesh, [placement], run_check=False)
            for output, layer in zip(outputs, self.layers, strict=True)
        ]

    def _product(self, inputs: torch.Tensor, chunks: int) -> torch.Tensor:
        weights, cast, how = [layer.weight for layer in self.layers], self._cast, (self.is_column, self._group, chunks)
        is_trained, matrix, total = any(weight.requires_grad for weight in weights), None, None
        if cast is not None and cast.matrix is not None and cast.serves(inputs):
            matrix, total = cast.matrix, cast.total
        else:
            weights = [local(weight) for weight in weights]
        # The compiler miscounts the function's arguments in a call that needs no gradient.
        if torch.is_grad_enabled() and (is_trained or inputs.requires_grad):
            return _Multiply.apply(inputs, how, is_trained, matrix, total, *weights)
        return _linear(inputs, weights if matrix is None else [matrix], *how)

    def _add_bias(self, output: torch.Tensor, bias: Any) -> torch.Tensor:
        if bias is None:
            return output
        bias = local(bias).float()  # so that its gradient is summed in fp32
        if not self.is_column:  # Each rank adds it to its own positions.
            whole = DTensor.from_local(bias, self._mesh, [Replicate()], run_check=False)
            bias = whole.to_local(grad_placements=[Partial()])
        return (output + bias).to(output.dtype)


@functools.cache
def _overlapping(kind: Any) -> type:
    def forward(layer: Any, input: Any) -> torch.Tensor:
        overlap = layer.devkit_overlap
        if overlap.serves(input):
            return overlap.output(layer.devkit_overlap_index, input)
        if overlap.is_column and not input.placements[0].is_replicate():
            input = input.redistribute(placements=[Replicate()])
        return kind.forward(layer, input)

    return type(kind.__name__, (kind,), {"forward": forward})


def _reorder(tokens: torch.Tensor, before: int, ranks: int, after: int) -> torch.Tensor:
    """From one number of runs to another. Each run, a chunk or a row, holds an equal part from every rank in turn."""
    if before == after:
        return tokens
    by_rank = tokens.unflatten(0, (before, ranks, -1)).transpose(0, 1).flatten(1, 2)
    return by_rank.unflatten(1, (after, -1)).transpose(0, 1).flatten(0, 2)


class _Multiply(torch.autograd.Function):
    """Multiplies by the weights, or else by their cast `matrix`, whose gradient is then added to `total`."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        how: tuple[bool, str, int],
        is_trained: bool,
        matrix: torch.Tensor | None,
        total: torch.Tensor | None,
        *weights: torch.Tensor,
    ) -> torch.Tensor:
        factors = list(weights) if matrix is None else [matrix]
        ctx.save_for_backward(inputs if is_trained else None, total, *factors)
        ctx.how, ctx.count = how, len(weights)
        return _linear(inputs, factors, *how)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, total, *factors = ctx.saved_tensors
        grad_input, gradient = torch.ops.devkit.overlapped_linear_backward(
            grad_output, inputs, factors, total, *ctx.how
        )
        if inputs is None or total is not None:
            return grad_input, *[None] * (4 + ctx.count)
        return grad_input, None, None, None, None, *gradient.split([factor.size(0) for factor in factors])


@torch.library.custom_op("devkit::overlapped_linear", mutates_args=())
def _linear(
    inputs: torch.Tensor, weights: list[torch.Tensor], is_column: bool, group: str, chunks: int
) -> torch.Tensor:
    matrix = joined([weight.to(inputs.dtype) for weight in weights]).T
    if is_column:
        return _multiply_arriving(*_gather(inputs, group, chunks), matrix)
    own, pending = _scatter(inputs, group, chunks, matrix)
    _wait(pending)
    return own


def _linear_backward(
    grad_output: torch.Tensor,
    inputs: torch.Tensor | None,
    weights: list[torch.Tensor],
    total: torch.Tensor | None,
    is_column: bool,
    group: str,
    chunks: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The input's gradient, and the weights' unless it is added to `total`. Without `inputs` they are frozen."""
    matrix = joined([weight.to(grad_output.dtype) for weight in weights])
    leaving: _Pending = []
    if not is_column:
        grad_output, arriving = _gather(grad_output, group, chunks)
        grad_input = _multiply_arriving(grad_output, arriving, matrix)
    elif inputs is None:
        grad_input, leaving = _scatter(grad_output, group, chunks, matrix)
    else:
        inputs, arriving = _gather(inputs, group, chunks)
        grad_input, leaving = _scatter(grad_output @ matrix, group, chunks)
        _wait(arriving)
    gradient = weights[0].new_empty(0)
    if inputs is not None and total is not None:
        add_weight_gradient(grad_output, inputs, matrix, total)
    elif inputs is not None and gradient.dtype == inputs.dtype:
        gradient = grad_output.T @ inputs
    elif inputs is not None:  # No fp32 weight's gradient passes through 16 bits.
        add_weight_gradient(grad_output, inputs, matrix, gradient := gradient.new_zeros(matrix.shape))
    _wait(leaving)
    return grad_input, gradient


def _gather(own: torch.Tensor, name: str, chunks: int) -> tuple[torch.Tensor, _Pending]:
    """All ranks' tokens, and what to wait for before reading each chunk of them."""
    group = group_named(name)
    whole = own.new_empty(len(own) * group.size(), own.size(1))
    pairs = zip(whole.chunk(chunks), own.contiguous().chunk(chunks), strict=True)
    return whole, [(all_gather_single(chunk, sent, group=group, async_op=True), sent) for chunk, sent in pairs]


def _multiply_arriving(whole: torch.Tensor, pending: _Pending, matrix: torch.Tensor) -> torch.Tensor:
    output = whole.new_empty(len(whole), matrix.size(1))
    for (work, _), chunk, product in zip(pending, whole.chunk(len(pending)), output.chunk(len(pending)), strict=True):
        work.wait()
        torch.mm(chunk, matrix, out=product)
    return output


def _scatter(
    whole: torch.Tensor, name: str, chunks: int, matrix: torch.Tensor | None = None
) -> tuple[torch.Tensor, _Pending]:
    """The ranks' sum of `whole`, or of `whole @ matrix`, for this rank's tokens, and what to wait for."""
    group = group_named(name)
    own = whole.new_empty(len(whole) // group.size(), (whole if matrix is None else matrix).size(1))
    pending: _Pending = []
    for summed, chunk in zip(own.chunk(chunks), whole.chunk(chunks), strict=True):
        sent = chunk if matrix is None else chunk @ matrix
        pending.append((reduce_scatter_single(summed, sent, group=group, async_op=True), sent))
    return own, pending


def _wait(pending: _Pending) -> None:
    for work, _ in pending:
        work.wait()


def _fake_linear(
    inputs: torch.Tensor, weights: list[torch.Tensor], is_column: bool, group: str, chunks: int
) -> torch.Tensor:
    ranks = group_named(group).size()
    tokens = len(inputs) * ranks if is_column else len(inputs) // ranks
    return inputs.new_empty(tokens, sum(len(weight) for weight in weights))


def _fake_linear_backward(
    grad_output: torch.Tensor,
    inputs: torch.Tensor | None,
    weights: list[torch.Tensor],
    total: torch.Tensor | None,
    is_column: bool,
    group: str,
    chunks: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (grad_output.size(1), weights[0].size(1)) if inputs is not None and total is None else (0,)
    return _fake_linear(grad_output, [weights[0].T], not is_column, group, chunks), weights[0].new_empty(shape)


_linear.register_fake(_fake_linear)
# Not a `custom_op`, which would bump the version of `total`: a pipeline's other micro-batches have saved it too.
torch.library.define(
    "devkit::overlapped_linear_backward",
    "(Tensor grad_output, Tensor? inputs, Tensor[] weights, Tensor(a!)? total, bool is_column, str group, int chunks)"
    " -> (Tensor, Tensor)",
)
torch.library.impl("devkit::overlapped_linear_backward", "default", _linear_backward)
torch.library.register_fake("devkit::overlapped_linear_backward", _fake_linear_backward)
