"""Tune ridge and lasso logistic regressions on the Wisconsin breast cancer data, and print the results."""

import argparse
import os
from importlib import resources
from typing import Any

import jax
import numpy as np

from . import Model, losses, metrics, path, penalties, tune


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m alojax", description=__doc__)
    parser.add_argument(
        "--plot", metavar="FILE", help="save the risk curves as a picture, such as risk.png or risk.pdf"
    )
    file = parser.parse_args().plot
    panels = None if file is None else _panels(parser, file)

    lines = (resources.files(__package__) / "_demo" / "breast_cancer.csv").read_text(encoding="utf-8").splitlines()
    names, table = np.array(lines[0].split(",")[:-1]), np.loadtxt(lines[1:], delimiter=",")
    X, y = table[:, :-1], table[:, -1]
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    print(
        f"Wisconsin breast cancer (Wolberg, Street and Mangasarian): {len(X)} rows, {len(names)} standardized columns"
    )
    print("Risks are leave-one-out log losses, approximated from one fit and then checked by refits.")

    with jax.enable_x64(True):
        for index, penalty in enumerate((penalties.Ridge(), penalties.Lasso())):
            model, name = Model(losses.Logistic(), penalty), type(penalty).__name__
            tuned = tune(model, X, y)
            assert tuned.model.penalty is not None
            around = float(tuned.model.penalty.strength) * np.logspace(1.5, -1.5, 25 if panels else 7)
            coef = np.asarray(tuned.fit.coef)
            largest = ", ".join(f"{names[column]} {coef[column]:+.2f}" for column in np.argsort(-abs(coef))[:3])
            curve = path(model, X, y, strengths=around, uncertainty="all" if panels else False)
            print(f"\n== {name} ==", curve, tuned, sep="\n")
            print(f"  Held-out error rate: {float(tuned.risk.score(metrics.error_rate)):.1%}")
            print(f"  Largest coefficients: {largest}")
            if panels:
                from . import plot

                plot.risk(curve, ax=panels[index]).set(title=f"{name} logistic regression", ylabel="held-out log loss")

    if panels:
        panels[0].figure.savefig(file, dpi=150)
        print(f"\nSaved {file}")


def _panels(parser: argparse.ArgumentParser, file: str) -> list[Any]:
    """Two axes to draw on. Whatever would keep them from being saved is refused before any work."""
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        parser.error('--plot needs matplotlib. Install it, or from a clone: pip install ".[plot]"')
    figure, (folder, name) = Figure(figsize=(10, 3.9), layout="constrained"), os.path.split(file)
    if os.path.splitext(name)[1][1:].lower() not in figure.canvas.get_supported_filetypes():
        parser.error(f"--plot got {file!r}, which must end in a kind of picture, such as .png, .pdf or .svg.")
    if not os.path.isdir(folder or "."):
        parser.error(f"--plot got {file!r}, but there is no folder {folder!r}.")
    return list(figure.subplots(1, 2, sharey=True))


if __name__ == "__main__":
    main()
