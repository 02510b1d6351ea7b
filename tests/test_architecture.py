"""The rules of docs/architecture.md."""

import ast
import re
import sys
import tomllib

import harness
import pytest

import devkit


def sources(*folders):
    return sorted(path for folder in folders for path in (harness.ROOT / folder).rglob("*.py"))


def imported(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {*names, *(node.module for node in nodes if isinstance(node, ast.ImportFrom))}


def test_imports_point_down():
    for path in sources("backends"):
        assert {name.split(".")[0] for name in imported(path)} <= {"backends", "torch", *sys.stdlib_module_names}, path
    for path in sources("devkit"):
        assert not [name for name in imported(path) if re.match(r"(devkit\.)?recipes|backends\.(cuda|xpu)", name)], path
    for path in sources("recipes"):
        assert {name for name in imported(path) if name.startswith(("devkit", "backends"))} <= {"devkit"}, path


@pytest.mark.parametrize(
    "pattern",
    [
        r"torch\.(cuda|xpu)\b",
        r"\.(cuda|xpu)\(",
        r"ReduceOp\.AVG",
        r"""(==|!=| in) [(\[{]?["'](cuda|xpu|nccl|xccl|ccl)["']""",
    ],
)
def test_vendors_stay_in_backends(pattern):
    assert not [path for path in sources("devkit", "recipes", "examples") if re.search(pattern, path.read_text())]


def test_the_public_names_exist():
    assert [getattr(devkit, name).__name__ for name in devkit.__all__] == devkit.__all__


def test_every_package_is_shipped():
    shipped = tomllib.loads((harness.ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(harness.ROOT).parts) for path in sources("backends", "devkit")}
    assert found | {"devkit.recipes"} == set(shipped)
