"""What an optimizer is made of. It may be one of torch's, a wrapper around several, or a list of either."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

_DEEPEST_WRAPPING = 4
_PLAIN = (int, float, str, type(None))  # Most attributes are, and each step searches them.


def as_list(optimizer: Any) -> list[Any]:
    if isinstance(optimizer, Mapping):
        return list(optimizer.values())
    return list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]


def is_optimizer(value: Any) -> bool:
    """A scheduler holds an optimizer too, but has neither groups nor gradients to clear."""
    return not isinstance(value, torch.nn.Module) and (hasattr(value, "param_groups") or hasattr(value, "zero_grad"))


def inner_optimizers(wrapper: Any) -> list[torch.optim.Optimizer]:
    """torch's optimizers among a wrapper's attributes, at any depth, in the order in which they were set."""
    found: dict[int, torch.optim.Optimizer] = {}

    def visit(values: Iterable[Any], depth: int) -> None:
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


def _attributes(optimizer: Any) -> list[Any]:
    return [
        value for name, value in getattr(optimizer, "__dict__", {}).items() if name not in ("state", "param_groups")
    ]


def with_inner_optimizers(optimizer: Any) -> list[Any]:
    """Each optimizer that was given, followed by those inside it."""
    return [member for each in as_list(optimizer) for member in (each, *inner_optimizers(each))]


def parameter_groups(optimizer: Any) -> list[dict[str, Any]]:
    """Each group once. A wrapper may share its members' groups, or keep copies of them."""
    members = with_inner_optimizers(optimizer)
    return list({id(group): group for member in members for group in getattr(member, "param_groups", ())}.values())


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return list({id(weight): weight for group in parameter_groups(optimizer) for weight in group["params"]}.values())
