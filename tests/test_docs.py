"""The documentation's examples run, and its links and notebooks are whole."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import alojax as aj

ROOT = Path(__file__).parents[1]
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
