"""A loss's terms, which are sums and means over a rank's targets, and how they are found again in its graph."""

import graphlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

from devkit.core import private
from devkit.runtime.batch.stack import Frame

Edges = dict[Node, list[tuple[Node, int] | None]]
_MOST_TASKS = 32  # that a vector of learned loss weights is taken to have


class Cover(NamedTuple):
    """Where a call's targets lie. It tells the whole batch's from one sample's or one micro-batch's."""

    size: int = 0
    length: int = 0
    rows: int = 0  # that they reach, of the tensor of which they are a view
    of_rows: int = 0  # which that tensor has
    is_view: bool = False
    matches: torch.Tensor | None = None  # the targets, if the classes may be their own rows, as in a contrastive loss
    logits: tuple[Node | None, int] = (None, 0)  # the node that made them, and which of its outputs they are
    address: int = 0  # of the targets
    column: int | None = None  # where they begin in each row of that tensor, if they reach all its rows

    @classmethod
    def of(cls, target: torch.Tensor, logits: torch.Tensor) -> "Cover":
        base, length = private.view_base(target), len(target) if target.dim() else 1
        is_plain = type(target) is torch.Tensor and target.dim() == 1 and logits.dim() == 2
        matches = target if is_plain and length and not logits.size(1) % length else None
        source = (logits.grad_fn, logits.output_nr), target.data_ptr() if type(target) is torch.Tensor else 0
        if base is None or not base.dim():
            return cls(target.numel(), length, length, length, False, matches, *source)
        extent = sum((size - 1) * stride for size, stride in zip(target.shape, target.stride(), strict=True))
        rows = min(extent // max(base.stride(0), 1) + 1, len(base))
        is_column = length == len(base) and target.stride()[:1] == base.stride()[:1]
        column = int(target.storage_offset() - base.storage_offset()) if is_column else None
        return cls(target.numel(), length, rows, len(base), True, matches, *source, column)


@dataclass(eq=False)
class Term:
    """One sum or mean over this rank's targets."""

    # Set during `Runtime.backward`, which then gives each term its gradient.
    reweigh: ClassVar[Callable[["Term", torch.Tensor], torch.Tensor] | None] = None

    value: torch.Tensor  # or, from compiled code, the values that it has yet to reduce
    count: torch.Tensor  # of the targets
    is_mean: bool  # If not, the caller asked for the sum, and divides it itself.
    stack: Sequence[Frame] = ()  # of the call
    cover: Cover = field(default_factory=Cover)
    hides_count: torch.Tensor | bool = False  # whether the whole batch's count may be another than the ranks' sum
    number: int = field(default_factory=itertools.count().__next__)

    def attach(self, value: torch.Tensor) -> None:
        _metadata(value.grad_fn)[Term] = self
        value.register_hook(self.on_gradient)

    def on_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        return Term.reweigh(self, gradient) if Term.reweigh else gradient


class Use(NamedTuple):
    """How a loss depends on a term."""

    derivative: torch.Tensor  # by its value. It has a graph if a weight that is learned multiplies the term.
    divisor: torch.Tensor | None = None  # the first that the sum meets
    is_scaled: bool = True  # whether it is multiplied, divided or averaged at all
    divisions: tuple[Node, ...] = ()  # all that it meets


def _metadata(node: Any) -> dict[object, Any]:
    return node.metadata  # an attribute, which torch's types declare as a method


def _edge(node: Node | None, index: int) -> tuple[Node, int] | None:
    """An edge along which the gradient is a number or a vector, as it is near the loss."""
    node, index = private.past_ddp(node, index)
    return (node, index) if node and len(private.output_shapes(node)[index]) <= 1 else None


class LossGraph:
    """The nodes that put a loss together from its terms."""

    def __init__(self, loss: torch.Tensor) -> None:
        self._loss, self._root = loss, _edge(*get_gradient_edge(loss)[:2])
        self.edges: Edges = {}  # that lead on from each node
        waiting = [self._root]
        while waiting:
            if (edge := waiting.pop()) and (node := edge[0]) not in self.edges:
                self.edges[node] = [] if Term in _metadata(node) else [_edge(*each) for each in node.next_functions]
                waiting += self.edges[node]

    @property
    def term(self) -> Term | None:
        """The one that is all of the loss."""
        return _metadata(self._root[0]).get(Term) if self._root else None

    @property
    def has_terms(self) -> bool:
        return any(Term in _metadata(node) for node in self.edges)

    @property
    def has_only_terms(self) -> bool:
        """Whether every path from the loss ends in a term."""
        return bool(self.edges) and all(
            not isinstance(node, BackwardCFunction) and 0 < sum(map(bool, onward)) == _inputs(node)
            for node, onward in self.edges.items()
            if Term not in _metadata(node)
        )

    @property
    def has_branches(self) -> bool:
        return any(_inputs(node) > 1 for node in self.edges)

    @property
    def may_learn_a_factor(self) -> bool:
        """Whether it multiplies two things that have gradients, or takes in a weight of one number."""
        return any(
            (node.name().startswith(("Div", "Mul")) and _inputs(node) > 1) or _is_weight(node, 1) for node in self.edges
        )

    @property
    def may_learn_factors(self) -> bool:
        """Whether it takes in a short vector of weights, which may just as well be a bias."""
        return any(_is_weight(node, _MOST_TASKS) for node in self.edges)

    @torch.enable_grad()
    def find_terms(self) -> dict[Term, Use]:
        """The terms in the order of their calls.

        Nodes are called one by one, since autograd's engine would also run the hooks of DDP and FSDP. A term behind a
        function written in Python is left out.
        """
        if term := self.term:
            return {term: Use(torch.ones_like(self._loss), is_scaled=False)}
        children = {node: [edge[0] for edge in onward if edge] for node, onward in self.edges.items()}
        leading = dict[Node, None]()
        for node in graphlib.TopologicalSorter(children).static_order():
            if Term in _metadata(node) or any(child in leading for child in children[node]):
                leading[node] = None
        found, uses = {}, {self._root: Use(torch.ones_like(self._loss), is_scaled=False)}
        for node in reversed(leading):
            given = [uses.get((node, index)) for index in range(len(private.output_shapes(node)))]
            if isinstance(node, BackwardCFunction) or (above := next(filter(None, given), None)) is None:
                continue
            if Term in _metadata(node):
                found[_metadata(node)[Term]] = above
                continue
            gradients = private.call_node(node, [use and use.derivative for use in given])
            is_scaled = above.is_scaled or node.name().startswith(("Div", "Mul", "Mean"))
            divisions = (*above.divisions, node) if node.name().startswith("Div") else above.divisions
            for edge, gradient in zip(self.edges[node], gradients, strict=True):
                if edge and edge[0] in leading and gradient is not None:
                    is_division = node.name().startswith("Div") and gradient.numel() == 1
                    divisor = above.derivative / gradient if is_division else above.divisor
                    # The engine, and not the node, undoes broadcasting.
                    gradient = gradient.sum_to_size(private.output_shapes(edge[0])[edge[1]])
                    gradient = uses[edge].derivative + gradient if edge in uses else gradient
                    uses[edge] = Use(gradient, divisor, is_scaled, divisions)
        return dict(sorted(found.items(), key=lambda item: item[0].number))


def _is_weight(node: Node, largest: int) -> bool:
    return not node.next_functions and math.prod(private.output_shapes(node)[0]) <= largest


def _inputs(node: Node) -> int:
    """How many of a node's inputs have a gradient."""
    return sum(child is not None for child, _ in node.next_functions)
