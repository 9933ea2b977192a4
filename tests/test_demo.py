"""The demonstration runs as a user runs it."""

import os
import re
import subprocess
import sys

import matplotlib.pyplot as plt
import pytest

from alojax.__main__ import main


def test_the_demonstration_runs_without_warnings(tmp_path):
    command, default = [sys.executable, "-m", "alojax", "--plot", tmp_path / "risk.png"], os.environ | {"XLA_FLAGS": ""}
    default.pop("OPENBLAS_NUM_THREADS")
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
