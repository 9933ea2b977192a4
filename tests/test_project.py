"""The documentation runs, and the package keeps its shape."""

import ast
import graphlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import alojax as aj
from alojax.__main__ import main

ROOT = Path(__file__).parents[1]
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
PAGES = sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))
NOTEBOOKS = sorted(f"notebooks/{notebook.name}" for notebook in (ROOT / "notebooks").glob("*.ipynb"))


def examples(page):
    return "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize(
    "page", ["README.md", *(pytest.param(page, marks=pytest.mark.thorough) for page in PAGES if examples(page))]
)
def test_examples_run_without_warnings(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    exec(examples(page), names := {})
    plt.close("all")
    risks = [getattr(value, "risk", value) for value in names.values() if isinstance(value, aj.Risk | aj.Tuned)]
    assert all(risk.reliable.all() for risk in risks)


def test_the_readme_links_to_every_page_and_notebook():
    links = {link.split("#")[0] for link in re.findall(r"]\((.*?)\)", (ROOT / "README.md").read_text("utf-8"))}
    assert {*PAGES, *NOTEBOOKS} - links <= {"docs/index.md"}
    assert all((ROOT / link).exists() for link in links)


@pytest.mark.parametrize("notebook", NOTEBOOKS)
def test_a_notebook_is_stored_with_a_figure_and_no_warning(notebook):
    cells = json.loads((ROOT / notebook).read_text("utf-8"))["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not any(output["output_type"] == "error" or output.get("name") == "stderr" for output in outputs)


def test_the_demonstration_runs_without_warnings(tmp_path):
    command, default = [sys.executable, "-m", "alojax", "--plot", tmp_path / "risk.png"], os.environ | {"XLA_FLAGS": ""}
    run = subprocess.run(command, capture_output=True, text=True, check=True, env=default)
    risks = [float(value) for value in re.findall(r"Risk: (\S+)", run.stdout)]
    assert len(risks) == 2 and all(0.06 < risk < 0.1 for risk in risks)
    assert "Warning" not in run.stderr and plt.imread(tmp_path / "risk.png").std() > 0


@pytest.mark.parametrize(
    "file, hidden, message",
    [("risk", "", "such as .png"), ("nowhere/risk.png", "", "no folder"), ("risk.png", "matplotlib.figure", "[plot]")],
)
def test_a_picture_that_cannot_be_saved_is_refused_at_once(file, hidden, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["alojax", "--plot", file])
    monkeypatch.setitem(sys.modules, hidden, None)
    with pytest.raises(SystemExit):
        main()
    assert message in capsys.readouterr().err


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
