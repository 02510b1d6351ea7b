"""What tells apart the cross-entropies that one loop makes, so that ranks which skip different ones are found."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.autograd.graph import Node

from devkit.core import private

Path = tuple[int, ...]  # the outputs that were taken on the way to a node, as of an `unbind`


class Head(NamedTuple):
    """One call of a loop."""

    weights: tuple[object, ...]  # the nearest to its logits
    labels: tuple[int | str | None, ...]  # its targets' column and the loop's first variable, where they are known

    def has_weights_of(self, other: "Head") -> bool:
        """A layer adds its bias apart if its input is not contiguous, which may depend on a rank's number of rows."""
        own, others = set(self.weights), set(other.weights)
        return own <= others or others <= own

    def has_labels_of(self, other: "Head") -> bool:
        return all(None in pair or pair[0] == pair[1] for pair in zip(self.labels, other.labels, strict=False))


def are_other_heads(by_rank: Sequence[Sequence[Head]], *, by_label: bool) -> bool:
    """Whether the ranks have made equally many calls, but not the same ones."""
    first, *others = by_rank
    if any(len(heads) != len(first) for heads in others):
        return False
    # A loop's variable may be a count of the rank's own, so it has no say where the weights have.
    by_label = by_label and not len({head.weights for head in first}) == len(first) > 1
    pairs = (pair for heads in others for pair in zip(first, heads, strict=True))
    return any(not one.has_weights_of(other) or (by_label and not one.has_labels_of(other)) for one, other in pairs)


def nearest_weights(edge: tuple[Node | None, int], names: Mapping[int, object]) -> tuple[object, ...]:
    """Those behind the fewest operators with several inputs, each with its path. `names` are the weights', by id."""
    level: dict[Any, Path] = dict([_along_single_inputs(*edge, ())])
    while level and not any(hasattr(node, "variable") for node in level):
        level = dict(_along_single_inputs(*each, path) for node, path in level.items() for each in _onward(node))
    return tuple((names.get(id(node.variable)), *path) for node, path in level.items() if hasattr(node, "variable"))


def _along_single_inputs(node: Node | None, index: int, path: Path) -> tuple[Node | None, Path]:
    while True:
        node, index = private.past_ddp(node, index)
        path += (index,) if index else ()
        if len(edges := _onward(node)) != 1:
            return node, path
        node, index = edges[0]


def _onward(node: Node | None) -> list[tuple[Node | None, int]]:
    return [edge for edge in node.next_functions if edge[0] is not None] if node else []
