"""The documentation runs, and the package keeps its shape."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import alojax as aj

ROOT = Path(__file__).parents[1]
FLOORS = ["_curvature", "_solve", "_risk", "_search", "_subsample"]


def run_page(page):
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)), names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/validation.md", "docs/search.md"])
def test_examples_run(page):
    assert run_page(page)["best"].risk.reliable


def test_the_example_of_subsets_runs():
    names = run_page("docs/subsets.md")
    assert names["curve"].risks.argmax() == 3 and names["predictions"].shape == (150,)


def test_the_notebook_runs():
    cells, names = json.loads((ROOT / "notebooks/first-tuning.ipynb").read_text("utf-8"))["cells"], {}
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), names)
    assert float(names["best"].risk.value) == pytest.approx(names["refitted"])


def test_the_demonstration_runs_without_warnings():
    default = os.environ | {"XLA_FLAGS": ""}
    run = subprocess.run([sys.executable, "-m", "alojax"], capture_output=True, text=True, check=True, env=default)
    risks = [float(value) for value in re.findall(r"Risk: (\S+)", run.stdout)]
    assert len(risks) == 2 and all(0.06 < risk < 0.1 for risk in risks)
    assert "Warning" not in run.stderr


def test_imports_point_down():
    package = Path(aj.__file__).parent
    for file in set(package.rglob("*.py")) - set(package.glob("__*")):
        own = FLOORS.index(file.parent.name) if file.parent.name in FLOORS else -1
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert (node.module or "").split(".")[0] not in FLOORS[own + 1 :], file
