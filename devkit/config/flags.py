"""Turns a command line and its --config file into Settings."""

import argparse
import json
import re
import tomllib
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn

from devkit.config.settings import Settings, flag_name
from devkit.core.errors import Refusal, did_you_mean

_FIELDS = {setting.name: setting for setting in fields(Settings)}
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are refusals, and which offers the nearest name for an unknown flag."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **options})
        # Without this, argparse takes -1e-3 for a flag.
        self._negative_number_matcher = re.compile(r"^-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message.removeprefix('argument ')}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            raise Refusal(f"There is no flag {flag}. {did_you_mean(flag, self._option_string_actions)}")
        return parsed, unknown


def parse_settings(
    argv: Sequence[str] | None = None,
    *,
    prog: str | None = None,
    description: str | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """Flags override the --config file, which overrides `defaults`."""
    values = {name: _convert(name, value) for name, value in (defaults or {}).items()}
    flags = vars(build_parser(prog, description, values).parse_args(argv))
    from_file = _read_config(Path(flags.pop("config"))) if "config" in flags else {}
    for layer in (from_file, {name: _convert(name, value) for name, value in flags.items()}):
        if "steps" in layer or "epochs" in layer:
            values |= {"steps": None, "epochs": None}
        fields_set = {item.partition("=")[0]: item for each in (values, layer) for item in each.get("model_set", ())}
        values |= layer | {"model_set": tuple(fields_set.values())}
    return Settings(**values)


def build_parser(
    prog: str | None = None, description: str | None = None, defaults: Mapping[str, Any] | None = None
) -> Parser:
    """One flag per setting. Only the flags that were given appear in its result, still as text."""
    parser = Parser(prog, "%(prog)s [--config FILE] [flags]", description, argument_default=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="a TOML file with any of these flags as keys, or a run.json")
    titles = dict.fromkeys(setting.metadata["group"] for setting in _FIELDS.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, setting in _FIELDS.items():
        default = (defaults or {}).get(name, setting.default)
        groups[setting.metadata["group"]].add_argument(flag_name(name), **_argument_options(setting, default))
    return parser


def _argument_options(setting: Field, default: Any) -> dict[str, Any]:
    kind, count = _kind_and_count(setting)
    text = setting.metadata["help"].replace("%", "%%")
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction, "help": text + (" (default: on)" if default else "")}
    if default not in (None, ()):
        text += f" (default: {' '.join(map(str, default)) if count else default})"
    choices = "|".join(typing.get_args(kind))
    options = {"help": text, "metavar": setting.metadata["metavar"] or choices or ("N" if kind is int else "X")}
    return options | ({"nargs": "+", "action": "extend"} if count == "+" else {"nargs": count})


def _kind_and_count(setting: Field) -> tuple[Any, int | str | None]:
    """The type of one value, and how many values the setting takes: None for a single one, "+" for any number."""
    kind: Any = setting.type
    if typing.get_origin(kind) in (typing.Union, UnionType):
        (kind,) = (member for member in typing.get_args(kind) if member is not NoneType)
    if typing.get_origin(kind) is not tuple:
        return kind, None
    members = typing.get_args(kind)
    return members[0], "+" if members[-1] is ... else len(members)


def _convert(name: str, value: Any) -> Any:
    kind, count = _kind_and_count(_FIELDS[name])
    if count is None:
        return _convert_one(name, kind, value)
    if name == "model_set" and isinstance(value, dict):
        value = list(_assignments(value))
    values = value if isinstance(value, list | tuple) else [value]
    if count not in ("+", len(values)):
        raise Refusal(f"{flag_name(name)} is {value!r}. Give {count} values.")
    return tuple(_convert_one(name, kind, item) for item in values)


def _assignments(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """TOML reads a dotted key as a table within a table."""
    for key, item in table.items():
        if isinstance(item, dict):
            yield from _assignments(item, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={item if isinstance(item, str) else json.dumps(item)}"


def _convert_one(name: str, kind: Any, value: Any) -> Any:
    if typing.get_origin(kind) is Literal:
        if value not in (choices := typing.get_args(kind)):
            raise Refusal(f"{flag_name(name)} is {value!r}. Give one of {', '.join(choices)}.")
        return value
    if kind is bool and isinstance(value, bool):
        return value
    if kind is not bool and not isinstance(value, bool | list | dict):
        try:
            return kind(str(value))
        except ValueError:
            pass
    raise Refusal(f"{flag_name(name)} is {value!r}. Give {_KIND_NAMES[kind]}.")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        table = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except OSError as error:
        raise Refusal(f"--config {path} cannot be read: {error.strerror}. Give a TOML file or a run.json.") from None
    except ValueError as error:
        raise Refusal(f"--config {path} cannot be parsed: {error}. Correct it, and save it as UTF-8.") from None
    if not isinstance(table, dict):
        raise Refusal(f"--config {path} does not hold keys and values. Give a TOML file or a run.json.")
    if isinstance(table.get("settings"), dict):
        table = table["settings"]
    try:
        return dict(_config_entry(key, value) for key, value in table.items() if value is not None)
    except Refusal as refusal:
        raise Refusal(f"In {path}: {refusal}") from None


def _config_entry(key: str, value: Any) -> tuple[str, Any]:
    name = key.replace("-", "_")
    negated = name.removeprefix("no_")
    if negated != name and negated in _FIELDS and _FIELDS[negated].type is bool:
        return negated, not _convert(negated, value)
    if name not in _FIELDS:
        raise Refusal(f"there is no setting {key!r}. {did_you_mean(name, _FIELDS)}")
    return name, _convert(name, value)
