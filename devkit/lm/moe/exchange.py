"""Sends each token to the ranks that hold its experts and back, while the experts multiply.

The backward pass is written out, because autograd would wait for each all-to-all where it starts it, and would keep
every token once for each of its experts: on the way there, and again on the way back. Here each expert's output is
never kept, and its input is sent a second time. Every rank takes part, with rows or without: the others wait.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from devkit.core.shards import local
from devkit.lm.moe.grouped_mm import grouped_linear
from devkit.lm.moe.mlp import activate, converts_stacks, matrix_names, multiply, project, weight_gradients
from devkit.lm.private import mark_rows_dynamic
from devkit.runtime.compiling import Compiler

_CHUNKS = 2  # of a rank's experts: one's rows travel while the other multiplies. With more, the host falls behind.
_HOST_RANKS = 8  # More than these exchange over a network.
_LEAST_WEIGHT = 2.0**-10  # that an fp16 gradient is multiplied by. The routing weight's own must not underflow.
Splits = list[list[int]]  # numbers of rows, by chunk and rank


def keeps_rows(ep_size: int, activation_checkpointing: object) -> bool:
    """Whether the experts' inputs are kept after all: where sending them again is slow, or would save no memory."""
    return ep_size > _HOST_RANKS or activation_checkpointing is True


def sorting(keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The order that sorts them, and the order that undoes it."""
    order = keys.argsort(stable=True)
    return order, torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))


def _sort_choices(top_k: torch.Tensor, experts: int, held: int, chunk: int) -> tuple[torch.Tensor, ...]:
    """The order in which choices are sent, which is by chunk, rank and expert, their tokens, and the inverse order."""
    order, inverse = sorting((top_k % held // chunk * experts + top_k).flatten().int())
    return order, order // top_k.size(1), inverse.view(top_k.shape)


def _combine(
    rows: torch.Tensor, inverse: torch.Tensor, routing_weights: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """The sum of each token's rows."""
    by_choice = rows.index_select(0, inverse.flatten()).unflatten(0, inverse.shape)
    return (by_choice if routing_weights is None else by_choice * routing_weights.unsqueeze(-1)).sum(1).to(dtype)


@dataclass(frozen=True)
class Fusible:
    """The work between the all-to-alls and the products, which gains from compiling."""

    sort_choices: Callable[..., Any] = _sort_choices
    activate: Callable[..., torch.Tensor] = activate
    combine: Callable[..., torch.Tensor] = _combine
    recomputes: bool = False  # the up projection, under a selective checkpointing that the compiler cannot apply here


def compile_exchange(experts: Sequence[Any], compiler: Compiler, selective: bool) -> None:
    compiled = compiler.function
    fusible = Fusible(compiled(_sort_choices), compiled(activate), compiled(_combine), recomputes=selective)
    for module in experts:
        module.devkit_fusible = fusible


def _activate(module: Any, *by_row: torch.Tensor) -> torch.Tensor:
    if len(by_row[0]) < 2:  # The compiler would make a graph for each of these sizes.
        return activate(module, *by_row)
    return module.devkit_fusible.activate(module, *map(mark_rows_dynamic, by_row))


class _Transfer:
    """An all-to-all for each chunk, into one tensor. Other work goes on until the rows are asked for."""

    def __init__(self, group: dist.ProcessGroup, sent: Splits, received: Splits, like: torch.Tensor) -> None:
        self._group, self._sent, self._received = group, sent, received
        self._arrived = like.new_empty(sum(map(sum, received)), like.size(1))
        self._pending: dict[int, tuple[Any, torch.Tensor]] = {}  # the collective, and the rows that it reads

    def _place(self, chunk: int) -> torch.Tensor:
        return self._arrived.split(list(map(sum, self._received)))[chunk]

    def send(self, chunk: int, rows: torch.Tensor) -> None:
        splits = self._received[chunk], self._sent[chunk]
        self._pending[chunk] = dist.all_to_all_single(self._place(chunk), rows, *splits, self._group, True), rows

    def send_all(self, rows: torch.Tensor, order: torch.Tensor) -> "_Transfer":
        for chunk, own in enumerate(order.split(list(map(sum, self._sent)))):
            self.send(chunk, rows.index_select(0, own))
        return self

    def receive(self, chunk: int) -> torch.Tensor:
        self._pending.pop(chunk)[0].wait()
        return self._place(chunk)

    def receive_all(self) -> torch.Tensor:
        """All the rows, which this object then lets go of."""
        for chunk in list(self._pending):
            self.receive(chunk)
        return vars(self).pop("_arrived")


def exchange(
    module: Any, tokens: torch.Tensor, top_k: torch.Tensor, routing_weights: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """The layer's output in `dtype`. `tokens` is [token, feature], and the others are [token, choice]."""
    trained = {name: local(weight) for name, weight in module.named_parameters() if weight.requires_grad}
    names = tuple(trained) if torch.is_grad_enabled() else None
    return _Exchange.apply(tokens, routing_weights, top_k, module, dtype, names, *trained.values())


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: torch.Tensor,
        routing_weights: torch.Tensor,
        top_k: torch.Tensor,
        module: Any,
        dtype: torch.dtype,
        trained: tuple[str, ...] | None,  # the names of the `weights`, or None if no backward pass will follow
        *weights: torch.Tensor,
    ) -> torch.Tensor:
        context, (up, down), device_type = module.devkit_experts, matrix_names(module), tokens.device.type
        group, experts = context.ep_group, top_k.flatten()
        held = module.num_experts // group.size()
        chunk_size = held if converts_stacks(module, tokens.dtype) else math.ceil(held / _CHUNKS)
        leaving = experts.new_zeros(module.num_experts).scatter_add(0, experts, torch.ones_like(experts))
        arriving = torch.empty_like(leaving)
        order, sources, inverse = module.devkit_fusible.sort_choices(top_k, module.num_experts, held, chunk_size)
        dist.all_to_all_single(arriving, leaving, group=group)
        on_device = torch.stack([leaving, arriving]).view(2, group.size(), held)
        on_host = on_device.cpu()  # the layer's one host wait
        sent, received = ([each.sum(1).tolist() for each in way.split(chunk_size, 1)] for way in on_host)
        there = _Transfer(group, sent, received, tokens).send_all(tokens, sources)

        sizes = list(map(sum, received))
        by_expert, by_sender = _sort_arrivals(on_device[1], chunk_size, sum(sizes))
        counts = (on_device if context.kernel else on_host)[1].sum(0)  # A loop over the experts reads them.
        back, kept, inner, start = _Transfer(group, received, sent, tokens), [], [], 0
        for chunk, size in enumerate(sizes):
            first, span = chunk * chunk_size, slice(start, start + size)
            own_counts = F.pad(own := counts[first : first + chunk_size], (first, held - first - len(own)))
            rows = there.receive(chunk).index_select(0, by_expert[span] - start)
            if trained is not None and context.keeps_rows:
                kept.append(rows)
            rows = project(module, up, rows, own_counts)
            if trained is not None and not module.devkit_fusible.recomputes:
                inner.append(rows)
            rows = project(module, down, _activate(module, rows), own_counts)
            back.send(chunk, rows.index_select(0, by_sender[span] - start))
            start += size
        del there, rows

        ctx.module, ctx.trained, ctx.sent, ctx.received = module, trained, sent, received
        ctx.autocast = device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
        inputs = torch.cat(kept) if kept else tokens
        joined = torch.cat(inner) if inner else None
        ctx.save_for_backward(inputs, joined, routing_weights, counts, order, sources, inverse, by_expert, by_sender)
        del kept, inner
        return module.devkit_fusible.combine(back.receive_all(), inverse, routing_weights.detach(), dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """The down projection is linear, so a routing weight may as well have scaled its input. Its gradient then
        follows from that input, and needs no output of the expert's."""
        inputs, inner, routing_weights, counts, order, sources, inverse, by_expert, by_sender = ctx.saved_tensors
        module, context, (up, down) = ctx.module, ctx.module.devkit_experts, matrix_names(ctx.module)

        def to_experts(rows: torch.Tensor, order: torch.Tensor) -> Callable[[], torch.Tensor]:
            transfer = _Transfer(context.ep_group, ctx.sent, ctx.received, rows).send_all(rows, order)
            return lambda: transfer.receive_all().index_select(0, by_expert)

        def to_tokens(rows: torch.Tensor) -> Callable[[], torch.Tensor]:
            return _Transfer(context.ep_group, ctx.received, ctx.sent, rows).send_all(rows, by_sender).receive_all

        def inputs_to_experts() -> Callable[[], torch.Tensor]:
            return (lambda: inputs) if context.keeps_rows else functools.cache(to_experts(inputs, sources))

        trains_up = any(name.startswith(up) for name in ctx.trained)
        scales, grad_order, early = routing_weights.float(), sources, None
        if inputs.dtype == torch.float16:  # Unweighted, a gradient would overflow sooner than in other layouts.
            early = scales.abs().clamp(min=_LEAST_WEIGHT)
            scales, grad_order = scales / early, order
            grad_output = (grad_output.unsqueeze(1) * early.unsqueeze(2)).flatten(0, 1)
        grad_output = grad_output.to(inputs.dtype)
        get_scales = to_experts(scales.reshape(-1, 1), order)
        if inner is None:  # The all-to-alls run in turn, so what is needed first goes first.
            get_inputs, get_grad = inputs_to_experts(), to_experts(grad_output, grad_order)
            inner = project(module, up, get_inputs(), counts)
        else:
            get_grad = to_experts(grad_output, grad_order)
            if trains_up:
                get_inputs = inputs_to_experts()
        del grad_output
        inner, scales = inner.detach().requires_grad_(), get_scales().requires_grad_()
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            active = _activate(module, inner, scales)

        grad = get_grad()
        found = weight_gradients(module, down, active.detach(), scales.detach(), grad, counts)
        grad_inner, grad_scales = torch.autograd.grad(
            active, (inner, scales), multiply(module, down, grad, counts, back=True)
        )
        if module.has_bias:
            bias = local(module.down_proj_bias).unsqueeze(1)
            grad_scales = grad_scales + grouped_linear(grad, bias, None, counts, context.kernel)
        del grad, active
        get_grad_scales = to_tokens(grad_scales)
        get_grad_rows = to_tokens(multiply(module, up, grad_inner, counts, back=True))
        if trains_up:  # last, since nothing waits for it and the rows' gradients can travel meanwhile
            found |= weight_gradients(module, up, get_inputs(), torch.ones_like(scales), grad_inner, counts)

        grad_weights = get_grad_scales().flatten()[inverse]
        grad_weights = (grad_weights if early is None else grad_weights / early).to(routing_weights.dtype)
        grad_tokens = module.devkit_fusible.combine(get_grad_rows(), inverse, None, inner.dtype)
        return grad_tokens, grad_weights, None, None, None, None, *(found[name] for name in ctx.trained)


def _sort_arrivals(counts: torch.Tensor, chunk_size: int, total: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`sorting` by expert, of rows that come by chunk, rank and expert. `counts` is [rank, expert]."""
    experts = torch.arange(counts.size(1), dtype=torch.int32, device=counts.device).expand_as(counts)
    experts, counts = (
        torch.cat([each.flatten() for each in table.split(chunk_size, 1)]) for table in (experts, counts)
    )
    return sorting(experts.repeat_interleave(counts, output_size=total))
