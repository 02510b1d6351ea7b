"""Tables and lists within each other, as JSON and TOML give them."""

from collections.abc import Mapping
from typing import Any


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values of all inner tables, under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def is_deeper(value: object, levels: int) -> bool:
    """Whether tables and lists are nested more than so many levels deep."""
    level: list[Any] = [value]
    for _ in range(levels + 1):
        if not (level := [each for each in level if type(each) in (dict, list)]):
            return False
        level = [item for each in level for item in (each.values() if type(each) is dict else each)]
    return True
