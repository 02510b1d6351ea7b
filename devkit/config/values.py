"""The values that a setting takes, as its annotation describes them, from the text of a flag or from a file."""

import functools
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

from devkit.config.policy import policies
from devkit.core.errors import Refusal, option

T = TypeVar("T")

_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


@dataclass(frozen=True)
class Kind:
    name: str
    scalar: type | None = None  # None where only the choices are allowed
    choices: tuple[Any, ...] = ()
    count: int | Literal["+"] | None = None  # None for a single value, "+" for any number
    container: type = tuple
    one_stands_alone: bool = False  # whether one value of any number is kept without its container
    parse: Callable[[Any], Any] | None = None

    def convert(self, value: Any) -> Any:
        if self.parse:
            return self.parse(value)
        if self.count is None:
            return self._convert_one(value)
        values = value if isinstance(value, list | tuple) else [value]
        if self.count not in ("+", len(values)):
            raise Refusal(f"{option(self.name)} is {value!r}. Give {self.count} values.")
        converted = self.container(map(self._convert_one, values))
        return converted[0] if self.one_stands_alone and len(converted) == 1 else converted

    def _convert_one(self, value: Any) -> Any:
        if self.scalar is bool and isinstance(value, bool):
            return value
        for choice in self.choices:
            if str(value) == str(choice):
                return choice
        if self.scalar not in (None, bool) and not isinstance(value, bool | list | dict):
            try:
                return self.scalar(str(value))
            except ValueError:
                pass
        choices = ", ".join(map(str, self.choices))
        wanted = (
            f"one of {choices}" if self.scalar is None else ", or ".join(filter(None, [_SCALARS[self.scalar], choices]))
        )
        raise Refusal(f"{option(self.name)} is {value!r}. Give {wanted}.")


@functools.cache
def kinds(settings_class: type) -> dict[str, Kind]:
    annotations = typing.get_type_hints(settings_class)
    return {name: _kind(name, annotations[name], policy.parse) for name, policy in policies(settings_class).items()}


def _kind(name: str, annotation: Any, parse: Callable[[Any], Any] | None) -> Kind:
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    members = [member for member in typing.get_args(annotation) if member is not NoneType] if is_union else [annotation]
    found: dict[str, Any] = {}
    for member in members:
        if (container := typing.get_origin(member)) in (tuple, list):
            items = typing.get_args(member)
            count = "+" if container is list or items[-1] is ... else len(items)
            found |= {"count": count, "container": container, "one_stands_alone": len(members) > 1}
            member = items[0]
        if typing.get_origin(member) is Literal:
            found["choices"] = typing.get_args(member)
        elif member in _SCALARS and found.get("scalar", member) is member:
            found["scalar"] = member
        elif parse is None:
            raise Refusal(
                f"The setting {name} is a {annotation}, which no flag can give. Use one of bool, int, float, str, "
                "Path and Literal, or a tuple or list of one of them, with or without None."
            )
    return Kind(name, parse=parse, **found)


def checked(record: type[T], /, **arguments: Any) -> T:
    """A record of settings from keyword arguments, which are held to the types and limits of their flags."""
    known = kinds(record)  # type: ignore[arg-type]
    return record(**{name: known[name].convert(value) for name, value in arguments.items() if value is not None})
