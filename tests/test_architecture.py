"""The rules of docs/architecture.md."""

import ast
import graphlib
import re
import sys
import tomllib
from collections import Counter

import pytest

import devkit
from tests.support import harness

LAYERS = "core config launchers runtime optim loop models data lm run tools commands".split()  # noqa: SIM905


def sources(*folders):
    return sorted(path for folder in folders for path in (harness.ROOT / folder).rglob("*.py"))


def imported(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {*names, *(node.module for node in nodes if isinstance(node, ast.ImportFrom))}


def test_imports_point_down():
    for path in sources("backends"):
        allowed = {"backends", "torch", *sys.stdlib_module_names, *["triton"] * path.name.startswith("triton_")}
        assert {name.split(".")[0] for name in imported(path)} <= allowed, path
    for path in sources("devkit"):
        assert not [name for name in imported(path) if re.match(r"(devkit\.)?recipes|backends\.(cuda|xpu)", name)], path
    for path in sources("recipes"):
        assert {name for name in imported(path) if name.startswith(("devkit", "backends"))} <= {"devkit"}, path


def own_imports(path):
    """Those inside functions and for type checking too."""
    modules = [name for name in imported(path) if name.startswith("devkit.")]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("devkit"):
            modules += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name for name in modules if (harness.ROOT / f"{name.replace('.', '/')}.py").exists()}


def module_name(path):
    return ".".join(path.relative_to(harness.ROOT).with_suffix("").parts)


def test_each_layer_imports_only_from_those_below_it():
    entries = {path.stem for path in (harness.ROOT / "devkit").iterdir() if not path.name.startswith("__")}
    assert entries == {*LAYERS, "py"}
    for height, layer in enumerate(LAYERS):
        for path in sources(f"devkit/{layer}"):
            assert {name.split(".")[1] for name in own_imports(path)} <= set(LAYERS[: height + 1]), path


def test_each_package_imports_only_the_siblings_that_its_docstring_names():
    graph = {}
    for package in (harness.ROOT / "devkit").glob("*/*/__init__.py"):
        layer, name = package.parts[-3:-1]
        _, found, rule = ast.get_docstring(ast.parse(package.read_text())).partition("May import")
        graph[layer, name] = {(layer, sibling) for sibling in re.findall(r"`(\w+)`", rule)}
        modules = [module.split(".") for path in sources(package.parent) for module in own_imports(path)]
        siblings = {(layer, parts[2]) for parts in modules if parts[1] == layer and len(parts) > 3}
        assert found and siblings <= graph[layer, name] | {(layer, name)}, package
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_no_folder_holds_more_than_20_python_files():
    counts = Counter(path.parent for path in sources("backends", "benchmarks", "devkit", "tests"))
    assert not {folder: count for folder, count in counts.items() if count > 20}


def test_no_files_import_each_other_in_a_cycle():
    graph = {module_name(path): own_imports(path) for path in sources("devkit")}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_the_device_layer_knows_no_language_library_or_setting():
    for path in sources(*(f"devkit/{layer}" for layer in LAYERS[: LAYERS.index("loop") + 1])):
        assert not {name.split(".")[0] for name in imported(path)} & {"transformers", "datasets", "tokenizers"}, path
        assert path.parent.name == "config" or "devkit.config.settings" not in imported(path), path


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


STANDARD_LIBRARY = {"_exit", "_replace", "_asdict", "_fields", "_current_frames", "_DummyThread", "_inheriting"}


def private_names(path):
    """Those that the file takes from other objects than its own."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (part for alias in node.names for part in alias.name.split("."))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield from (each.value for each in node.args[1:2] if isinstance(each, ast.Constant))


def test_private_names_of_other_libraries_stay_in_private_py():
    found, paths = {}, sources("backends", "devkit", "recipes")
    own = {name for path in paths for name in re.findall(r"self\.(_\w+)(?=[,:]| =)", path.read_text())}
    for path in paths:
        names = {name for name in private_names(path) if re.match("_[^_]", name)} - own - STANDARD_LIBRARY
        names -= set(re.findall(r"(?:def|class) (_\w+)", path.read_text()))
        if names and path.name != "private.py":
            found[str(path.relative_to(harness.ROOT))] = names
    assert not found, found


def test_the_public_names_exist():
    assert [getattr(devkit, name).__name__ for name in devkit.__all__] == devkit.__all__


def test_the_reference_has_every_public_name():
    headings = re.findall(r"(?m)^## (\w+)$", (harness.ROOT / "docs" / "reference" / "api.md").read_text())
    assert sorted(headings) == sorted(devkit.__all__)


def test_every_link_in_the_docs_leads_somewhere():
    for page in (*harness.ROOT.glob("*.md"), *(harness.ROOT / "docs").rglob("*.md")):
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
                assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles], (
                    page.name,
                    anchor,
                )


def test_every_package_is_shipped():
    shipped = tomllib.loads((harness.ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(harness.ROOT).parts) for path in sources("backends", "devkit")}
    assert found | {"devkit.recipes"} == set(shipped)
