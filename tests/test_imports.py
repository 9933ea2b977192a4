"""Imports point down the floors of docs/architecture.md, and need no optional library."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import alojax as aj

PACKAGE = Path(aj.__file__).parent
FLOORS = [
    ["_backend"],
    ["_data"],
    ["_model", "losses", "metrics", "kernels", "penalties"],
    ["_inputs"],
    ["_linalg"],
    ["_solvers"],
    ["_risk"],
    ["_cv"],
    ["_tuning"],
    ["_subsample"],
    ["_pickles"],
    ["__init__"],
    ["plot", "sklearn"],
    ["__main__"],
]


def test_the_package_imports_no_optional_library():
    code = "import sys, alojax.__main__; print(*{'matplotlib', 'pandas', 'polars', 'sklearn'} & set(sys.modules))"
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip()


def imports_of(file):
    """The package's files that a file imports, also within a function or for type checking alone."""

    def source(path):
        return next((each for each in (path / "__init__.py", path.with_suffix(".py")) if each.exists()), None)

    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("alojax") for alias in node.names), file
        elif isinstance(node, ast.ImportFrom) and node.level:
            module = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            yield from (source(module / alias.name) or source(module) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("alojax"), file


def test_imports_point_down():
    heights = {name: height for height, floor in enumerate(FLOORS) for name in floor}

    def height(file):
        return heights[file.relative_to(PACKAGE).parts[0].removesuffix(".py")]

    pairs = {(file, imported) for file in PACKAGE.rglob("*.py") for imported in imports_of(file)}
    assert not {(file, imported) for file, imported in pairs if height(imported) > height(file)}


def test_there_is_no_import_cycle():
    graphlib.TopologicalSorter({file: set(imports_of(file)) for file in PACKAGE.rglob("*.py")}).prepare()
