"""How a setting is declared: its flag, its limits, and what it means for a resume, a folder's name and `compare`."""

import dataclasses
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

OWN_GROUP = "this recipe"
GROUPS = ("where", "model", "data", "optimisation", "speed", "layout", "run")  # in the order of --help


@dataclass(frozen=True, kw_only=True)
class Policy:
    help: str = ""
    group: str = OWN_GROUP  # its heading in --help
    metavar: str | None = None
    parse: Callable[[Any], Any] | None = None  # from a flag's text or a file's value, where the type does not say how
    least: float | None = None
    most: float | None = None
    # "said": a resume accepts a change and says so. "fixed": it refuses, for the run would not be the same run.
    at_resume: Literal["said", "fixed", "unsaid"] = "said"
    # Whether a value other than the default gives the run another default --out.
    names_run: bool = True
    former_defaults: tuple[Any, ...] = ()  # They give no other name either, so that folders keep theirs.
    # "optimizer": two runs that differ in it are not alike. "validation": their validation losses are not compared.
    in_compare: Literal["listed", "optimizer", "validation", "unlisted"] = "listed"


def setting(default: Any, help: str = "", **policy: Any) -> Any:
    """A field of a `Settings` subclass, with the text for --help and any other fields of `Policy`."""
    return dataclasses.field(default=default, metadata={"policy": Policy(help=help, **policy)})


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def declared_fields(settings_class: type) -> dict[str, dataclasses.Field]:
    """Each setting as it was first declared. A subclass that only changes a default keeps the policy."""
    declared: dict[str, dataclasses.Field] = {}
    for ancestor in reversed(settings_class.__mro__):
        for field in dataclasses.fields(ancestor) if dataclasses.is_dataclass(ancestor) else ():
            declared.setdefault(field.name, field)
    return declared


@functools.cache
def policies(settings_class: type) -> dict[str, Policy]:
    return {name: field.metadata.get("policy", Policy()) for name, field in declared_fields(settings_class).items()}


def default_of(field: dataclasses.Field) -> Any:
    """`dataclasses.MISSING` for a setting that must be given."""
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def as_stored(settings: Any) -> dict[str, Any]:
    """The settings as a reader of run.json will see them."""
    return json.loads(json.dumps(dataclasses.asdict(settings), default=str))
