"""torch's cross-entropy and NLL, made to remember what they divided by, and found again in a loss's graph.

Ignored targets and class weights give each rank another denominator. The autograd node of the plain case keeps it, but
label smoothing and compiled code do not, and a rank's 0 / 0 would spoil the terms that are added to it. So the two
operators are wrapped. The wrappers make no collective, and their gradients are torch's outside `Runtime.backward`.
"""

import functools
import graphlib
import inspect
import itertools
import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

from devkit.core import private
from devkit.core.shards import is_dtensor, whole

_NONE, _MEAN = 0, 1  # ATen's numbers for a reduction
_LIBRARY_FILES = (os.path.dirname(torch.__file__) + os.sep, __file__)

Frame = tuple[int, CodeType, int]  # its id, its function and its line

recent_means = deque[tuple[torch.Tensor, torch.Tensor]](maxlen=8)  # each with its count, for `Runtime.mean`


@dataclass(eq=False)
class Term:
    """One call's sum over this rank's targets."""

    # Set during `Runtime.backward`, which then gives each sum its gradient.
    reweigh: ClassVar[Callable[["Term", torch.Tensor], torch.Tensor] | None] = None

    total: torch.Tensor
    count: torch.Tensor | None  # None if the caller asked for the sum, and divides it itself
    stack: Sequence[Frame] = ()  # of the call
    one_row_of: int = 0  # If its targets lie in one row of a larger tensor, that tensor's rows.
    number: int = field(default_factory=itertools.count().__next__)

    def site(self, running: Sequence[Frame]) -> str:
        """The lines that led to the call, from the first function that is still running. Ranks match terms by it."""
        alive, lines = {frame[:2] for frame in running}, []
        for identity, code, line in self.stack:
            lines.append(f"{code.co_qualname}:{line}")
            if (identity, code) in alive:
                break
        return " ".join(lines)

    def on_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        return Term.reweigh(self, gradient) if Term.reweigh else gradient


@functools.cache
def install() -> None:
    private.wrap_loss_operators(_remembering)
    # The compiler's cache cannot see the wrappers, and would hand out graphs that were made without them.
    torch.compiler.config.cache_key_tag += "devkit-cross-entropy"


def _remembering(operator: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def loss(
        logits: torch.Tensor,
        target: torch.Tensor,
        weight: torch.Tensor | None = None,
        reduction: int = _MEAN,
        ignore_index: int = -100,
        *smoothing: float,
    ) -> torch.Tensor:
        if reduction == _NONE or not dist.is_initialized() or private.is_in_func_transform():
            return operator(logits, target, weight, reduction, ignore_index, *smoothing)
        each = operator(logits, target, weight, _NONE, ignore_index, *smoothing)
        total = whole(each).sum(dtype=torch.promote_types(each.dtype, torch.float32))
        count = _count(whole(target), weight, ignore_index, each.numel()) if reduction == _MEAN else None
        is_compiled = torch.compiler.is_compiling() or type(total) is not torch.Tensor
        if is_compiled:
            total = _CompiledTerm.apply(total, count)
        elif total.grad_fn:
            term = Term(total.detach().clone(), count, call_stack(), _one_row_of(target))
            _metadata(total.grad_fn)[Term] = term
            total.register_hook(term.on_gradient)
        result = (total if count is None else total / nonzero(count)).to(each.dtype)
        if count is not None and not is_compiled:
            recent_means.append((result.detach().clone(), count))
        if is_dtensor(each):  # as under torch's loss_parallel
            result = type(each).from_local(result, each.device_mesh)
        return result

    return loss


def nonzero(count: torch.Tensor) -> torch.Tensor:
    """The count as a divisor, with which 0 / 0 is 0."""
    return count + (count == 0)


def _count(target: torch.Tensor, weight: torch.Tensor | None, ignore_index: int, rows: int) -> torch.Tensor:
    if target.is_floating_point():  # For probabilities torch divides by the rows, whatever the weights.
        return target.new_full((), rows, dtype=torch.float32)
    counted = target.long() != ignore_index
    terms = counted if weight is None else whole(weight).detach()[target.long() * counted] * counted
    return terms.sum(dtype=torch.float32 if weight is None else torch.promote_types(weight.dtype, torch.float32))


def call_stack() -> list[Frame]:
    """The frames outside torch, innermost first."""
    frame, stack = inspect.currentframe(), []
    while frame := frame and frame.f_back:
        if not frame.f_code.co_filename.startswith(_LIBRARY_FILES):
            stack.append((id(frame), frame.f_code, frame.f_lineno))
    return stack


def _one_row_of(target: torch.Tensor) -> int:
    base = private.view_base(target)
    if base is None or not base.dim():
        return 0
    extent = sum((size - 1) * stride for size, stride in zip(target.shape, target.stride(), strict=True))
    return len(base) if extent < base.stride(0) else 0


@torch.library.custom_op("devkit::term_gradient", mutates_args=())
def _term_gradient(gradient: torch.Tensor, total: torch.Tensor, count: torch.Tensor | None) -> torch.Tensor:
    return Term(total.clone(), count if count is None else count.clone()).on_gradient(gradient).clone()


_term_gradient.register_fake(lambda gradient, total, count: torch.empty_like(gradient))


class _CompiledTerm(torch.autograd.Function):
    """A compiled graph has no hooks, but it calls an operator that it cannot see into."""

    @staticmethod
    def forward(ctx: Any, total: torch.Tensor, count: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(total, count)
        return total.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _term_gradient(gradient, *ctx.saved_tensors), None


def _metadata(node: Any) -> dict[object, Any]:
    return node.metadata  # an attribute, which torch's types declare as a method


def _edge(node: Node | None, index: int) -> tuple[Node, int] | None:
    """An edge along which the gradient is a number or a vector, as it is near the loss."""
    if node and private.is_ddp_identity(node):
        node, index = node.next_functions[index] if index < len(node.next_functions) else (None, 0)
    return (node, index) if node and len(private.output_shapes(node)[index]) <= 1 else None


def top_nodes(loss: torch.Tensor) -> dict[Node, list[tuple[Node, int] | None]]:
    """The nodes that put a loss together from its terms, each with the edges that lead on."""
    edges: dict[Node, list[tuple[Node, int] | None]] = {}
    waiting = [_edge(*get_gradient_edge(loss)[:2])]
    while waiting:
        if (edge := waiting.pop()) and (node := edge[0]) not in edges:
            edges[node] = [] if Term in _metadata(node) else [_edge(*each) for each in node.next_functions]
            waiting += edges[node]
    return edges


@torch.no_grad()
def find_terms(loss: torch.Tensor) -> dict[Term, torch.Tensor]:
    """The loss's terms in the order of their calls, each with the loss's derivative by its sum.

    Nodes are called one by one, since autograd's engine would also run the hooks of DDP and FSDP. A term behind a
    function written in Python is left out.
    """
    edges, leading = top_nodes(loss), dict[Node, None]()
    children = {node: [edge[0] for edge in onward if edge] for node, onward in edges.items()}
    for node in graphlib.TopologicalSorter(children).static_order():
        if Term in _metadata(node) or any(child in leading for child in children[node]):
            leading[node] = None
    found, gradients = {}, {_edge(*get_gradient_edge(loss)[:2]): torch.ones_like(loss)}
    for node in reversed(leading):
        given = [gradients.get((node, index)) for index in range(len(private.output_shapes(node)))]
        if isinstance(node, BackwardCFunction) or all(gradient is None for gradient in given):
            continue
        if Term in _metadata(node):
            found[_metadata(node)[Term]] = gradients[node, 0]
            continue
        for edge, gradient in zip(edges[node], private.call_node(node, given), strict=True):
            if edge and gradient is not None:  # The engine, and not the node, undoes broadcasting.
                gradient = gradient.sum_to_size(private.output_shapes(edge[0])[edge[1]])
                gradients[edge] = gradients[edge] + gradient if edge in gradients else gradient
    return dict(sorted(found.items(), key=lambda item: item[0].number))
