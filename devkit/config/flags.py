"""Turns a command line and its --config file into Settings."""

import argparse
import json
import re
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, NoReturn

from devkit.config.policy import GROUPS, Policy, default_of, flag_name, policies
from devkit.config.settings import Settings
from devkit.config.values import Kind, kinds
from devkit.core.errors import Refusal, did_you_mean, using_flags
from devkit.core.nested import flatten, is_deeper

_DEEPEST_NESTING = 32
_LARGEST_CONFIG = 2**26  # bytes. A manifest lists a file for each rank.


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


@using_flags()
def parse_settings(
    argv: Sequence[str] | None = None,
    *,
    prog: str | None = None,
    description: str | None = None,
    defaults: Mapping[str, Any] | None = None,
    settings_class: type = Settings,
) -> Any:
    """An instance of `settings_class`. Flags override the --config file, which overrides `defaults`."""
    _check_class(settings_class)
    known = kinds(settings_class)
    values = _convert_all(known, defaults or {})
    flags = vars(build_parser(prog, description, values, settings_class).parse_args(argv))
    from_file = _read_config(known, Path(flags.pop("config"))) if "config" in flags else {}
    for layer in (from_file, _convert_all(known, flags)):
        for rivals in ({"steps": None, "epochs": None, "tokens": None}, {"data": None, "mix": ()}):
            if layer.keys() & rivals.keys():  # One of them replaces another that an earlier layer gave.
                values |= rivals
        fields_set = {item.partition("=")[0]: item for each in (values, layer) for item in each.get("model_set", ())}
        values |= layer
        if fields_set:
            values["model_set"] = tuple(fields_set.values())
    for field in fields(settings_class):
        if field.name not in values and default_of(field) is MISSING:
            raise Refusal(f"This recipe needs {flag_name(field.name)}. Give it.")
    return settings_class(**values)


def _check_class(settings_class: type) -> None:
    if not (isinstance(settings_class, type) and issubclass(settings_class, Settings)):
        raise Refusal(f"settings_class is {settings_class!r}. Give a subclass of devkit.Settings.")
    for ancestor in settings_class.__mro__:
        if vars(ancestor).get("__annotations__") and "__dataclass_fields__" not in vars(ancestor):
            raise Refusal(
                f"The fields of {ancestor.__name__} would not become flags. Put "
                "`@dataclass(frozen=True, kw_only=True)` above the class."
            )
    if "config" in (field.name for field in fields(settings_class)):
        raise Refusal(f"{settings_class.__name__} has a setting named config, which is devkit's own flag. Rename it.")


def build_parser(
    prog: str | None = None,
    description: str | None = None,
    defaults: Mapping[str, Any] | None = None,
    settings_class: type = Settings,
) -> Parser:
    """One flag per setting. Only the flags that were given appear in its result, still as text."""
    parser = Parser(prog, "%(prog)s [--config FILE] [flags]", description, argument_default=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="a TOML file with any of these flags as keys, or a run.json")
    policy_of = policies(settings_class)
    titles = dict.fromkeys([*GROUPS, *(policy.group for policy in policy_of.values())])
    groups = {title: parser.add_argument_group(title) for title in titles}
    for field in fields(settings_class):
        default = (defaults or {}).get(field.name, default_of(field))
        policy = policy_of[field.name]
        _add_flag(groups[policy.group], kinds(settings_class)[field.name], policy, default)
    return parser


def add_flags(parser: Parser, names: Sequence[str]) -> None:
    """Give a command the flags of some settings. `given_settings` reads them."""
    group = parser.add_argument_group("as for training", argument_default=argparse.SUPPRESS)
    for name in names:
        _add_flag(group, kinds(Settings)[name], policies(Settings)[name], getattr(Settings(), name))


def given_settings(flags: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    """Those of the settings that a command was given, still as text."""
    return {name: value for name in names if (value := getattr(flags, name, None)) is not None}


def as_flags(values: Mapping[str, Any]) -> str:
    """The command line that gives these settings. None leaves one out."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        elif value is not None:
            words += [flag_name(name), *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words)


def _add_flag(group: Any, kind: Kind, policy: Policy, default: Any) -> None:
    flag, text = flag_name(kind.name), policy.help
    choices = "|".join(map(str, kind.choices))
    options: dict[str, Any]
    if kind.scalar is bool and kind.count is None:
        if default is True:
            text += " (default: on)"
        options = (
            {"nargs": "?", "const": True, "metavar": choices} if choices else {"action": argparse.BooleanOptionalAction}
        )
    else:
        if default not in (None, (), [], MISSING):
            text += f" (default: {' '.join(map(str, default)) if isinstance(default, list | tuple) else default})"
        options = {"metavar": policy.metavar or choices or ("N" if kind.scalar is int else "X"), "nargs": kind.count}
        if kind.count == "+":
            options["action"] = "extend"
    group.add_argument(flag, help=text.strip().replace("%", "%%"), **options)
    if kind.scalar is bool and choices:
        group.add_argument(flag.replace("--", "--no-", 1), dest=kind.name, action="store_const", const=False)


def _convert_all(known: Mapping[str, Kind], given: Mapping[str, Any]) -> dict[str, Any]:
    converted = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        negated = name.removeprefix("no_")
        if name == "model_set" and isinstance(value, dict):  # TOML reads a dotted key as a table within a table.
            value = [
                f"{k}={v if isinstance(v, str) else json.dumps(v, default=str)}" for k, v in flatten(value).items()
            ]
        if name in known:
            converted[name] = None if value is None else known[name].convert(value)
        elif negated in known and known[negated].scalar is bool:
            converted[negated] = not known[negated].convert(value)
        else:
            raise Refusal(f"there is no setting {key!r}. {did_you_mean(name, known)}")
    return converted


def _read_config(known: Mapping[str, Kind], path: Path) -> dict[str, Any]:
    table = _parse_file(path)
    if not isinstance(table, dict):
        raise Refusal(f"--config {path} does not hold keys and values. Give a TOML file or a run.json.")
    if isinstance(table.get("settings"), dict):
        table = table["settings"]
    try:
        return _convert_all(known, {key: value for key, value in table.items() if value is not None})
    except Refusal as refusal:
        raise Refusal(f"In {path}: {refusal}") from None


def _parse_file(path: Path) -> Any:
    too_deep = Refusal(f"--config {path} nests values more than {_DEEPEST_NESTING} deep. No setting needs that.")
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_CONFIG + 1)
        if len(content) > _LARGEST_CONFIG:
            raise Refusal(f"--config {path} is larger than {_LARGEST_CONFIG >> 20} MiB. Give data with --data.")
        text = content.decode(json.detect_encoding(content))
        if path.suffix.lower() == ".json":
            table = json.loads(text)
        elif re.search(rf"(?m)^[ \t\[]*+(?:[\w\"' -]++\.){{{_DEEPEST_NESTING}}}", text):
            raise too_deep  # tomllib's time and memory grow as the square of a dotted key's length.
        else:
            table = tomllib.loads(text)
    except OSError as error:
        raise Refusal(f"--config {path} cannot be read: {error.strerror}. Give a TOML file or a run.json.") from None
    except ValueError as error:
        raise Refusal(f"--config {path} cannot be parsed: {error}. Correct it, and save it as UTF-8.") from None
    except RecursionError:
        raise too_deep from None
    if is_deeper(table, _DEEPEST_NESTING):
        raise too_deep
    return table
