"""What an optimizer is made of. It may be one of torch's, a wrapper around several, or a list of either."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch

_DEEPEST_WRAPPING = 4
_PLAIN = (int, float, str, type(None))  # Most attributes are, and each step searches them.


class Optimizer(Protocol):
    """One of torch's optimizers, or a wrapper around several."""

    def step(self) -> object: ...
    def zero_grad(self) -> None: ...


Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]


def as_list(optimizer: Any) -> list[Any]:
    if isinstance(optimizer, Mapping):
        return list(optimizer.values())
    return list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]


def is_optimizer(value: object) -> bool:
    """Whether this has parameter groups, or gradients to clear. A scheduler has neither."""
    return not isinstance(value, torch.nn.Module) and (hasattr(value, "param_groups") or hasattr(value, "zero_grad"))


def inner_optimizers(wrapper: object) -> list[torch.optim.Optimizer]:
    """torch's optimizers among a wrapper's attributes, at any depth, in the order in which they were set."""
    if isinstance(wrapper, torch.optim.Optimizer) and type(wrapper).__module__.startswith("torch.optim."):
        return []  # Each step asks, and the search takes as long as a small model's clipping.
    found: dict[int, torch.optim.Optimizer] = {}

    def visit(values: Iterable[object], depth: int) -> None:
        if depth == _DEEPEST_WRAPPING:
            return
        for value in values:
            if isinstance(value, _PLAIN):
                continue
            if isinstance(value, torch.optim.Optimizer) and value is not wrapper:
                found.setdefault(id(value), value)
            if isinstance(value, list | tuple | Mapping):
                visit(as_list(value), depth + 1)
            elif is_optimizer(value):
                visit(_attributes(value), depth + 1)

    visit(_attributes(wrapper), 0)
    return list(found.values())


def _attributes(optimizer: object) -> list[object]:
    return [
        value for name, value in getattr(optimizer, "__dict__", {}).items() if name not in ("state", "param_groups")
    ]


def with_inner_optimizers(optimizer: Optimizers) -> list[Any]:
    """Each optimizer that was given, followed by those inside it."""
    return [member for each in as_list(optimizer) for member in (each, *inner_optimizers(each))]


def parameter_groups(optimizer: Optimizers) -> list[dict[str, Any]]:
    """The parameter groups, each once. A wrapper may share its members' groups, or keep copies of them."""
    members = with_inner_optimizers(optimizer)
    return list({id(group): group for member in members for group in getattr(member, "param_groups", ())}.values())


def parameters_of(optimizer: Optimizers) -> list[torch.Tensor]:
    return list({id(weight): weight for group in parameter_groups(optimizer) for weight in group["params"]}.values())
