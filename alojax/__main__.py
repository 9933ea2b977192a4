"""Tune ridge and lasso logistic regressions on the Wisconsin breast cancer data, and print the results."""

import argparse
import warnings
from importlib import resources

import jax
import numpy as np

from . import Model, ReliabilityWarning, losses, metrics, path, penalties, tune


def main() -> None:
    argparse.ArgumentParser(prog="python -m alojax", description=__doc__).parse_args()
    lines = (resources.files(__package__) / "_demo" / "breast_cancer.csv").read_text(encoding="utf-8").splitlines()
    names, table = np.array(lines[0].split(",")[:-1]), np.loadtxt(lines[1:], delimiter=",")
    X, y = table[:, :-1], table[:, -1]
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    print(
        f"Wisconsin breast cancer (Wolberg, Street and Mangasarian): {len(X)} rows, {len(names)} standardized columns"
    )
    print("Risks are leave-one-out log losses: approximate along a path, and checked by refits once tuned.")

    with jax.enable_x64(True):
        for penalty in (penalties.Ridge(), penalties.Lasso()):
            model = Model(losses.Logistic(), penalty)
            tuned = tune(model, X, y)
            assert tuned.model.penalty is not None
            around = float(tuned.model.penalty.strength) * np.logspace(1.5, -1.5, 7)
            coef = np.asarray(tuned.fit.coef)
            largest = ", ".join(f"{names[column]} {coef[column]:+.2f}" for column in np.argsort(-abs(coef))[:3])
            # The table marks the risks that are unreliable, which is all that the warning would say.
            with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
                curve = path(model, X, y, strengths=around, uncertainty=False)
            print(f"\n== {type(penalty).__name__} ==", curve, tuned, sep="\n")
            print(f"  Held-out error rate: {float(tuned.risk.score(metrics.error_rate)):.1%}")
            print(f"  Largest coefficients: {largest}")


if __name__ == "__main__":
    main()
