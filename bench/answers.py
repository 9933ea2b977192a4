"""Prediction intervals on real data, beside MAPIE's jackknife+ and CV+: coverage, width and time. Needs ``mapie``.

All three get the same splits, and the strength that `tune` chooses on the training rows. Times are the process's CPU
time to fit and to predict the test rows, so run it with one thread: ``OMP_NUM_THREADS=1 python bench/answers.py``.
"""

import argparse
import logging
import time
import warnings

import jax
import numpy as np
from mapie.regression import CrossConformalRegressor
from real_data import load
from sklearn import linear_model
from sklearn.model_selection import KFold, LeaveOneOut

import alojax as aj
from alojax import losses, penalties

LEVEL, FOLDS, MOST_TESTED = 0.9, 10, 500
MODELS = {
    "ridge": (aj.Model(losses.Squared(), penalties.Ridge()), lambda strength, rows: linear_model.Ridge(strength)),
    "lasso": (
        aj.Model(losses.Squared(), penalties.Lasso()),
        lambda strength, rows: linear_model.Lasso(strength / rows, precompute=True),
    ),
}
CASES = [
    ("diabetes", 300, "ridge"),
    ("diabetes", 300, "lasso"),
    ("meats", 150, "ridge"),
    ("salaries", 180, "lasso"),
    ("houses", 200, "lasso"),
    ("houses", 1000, "ridge"),
    ("houses", 1000, "lasso"),
]


def by_alojax(model, X, y, new):
    return np.array(aj.prediction_interval(model, X, y, new, LEVEL))


def by_mapie(estimator, splitter, X, y, new):
    conformal = CrossConformalRegressor(estimator, LEVEL, method="plus", cv=splitter).fit_conformalize(X, y)
    return conformal.predict_interval(new)[1][..., 0].T


def measured(method, *arguments, truth):
    """Percent covered, mean width and seconds."""
    start = time.process_time()
    low, high = method(*arguments)
    seconds = time.process_time() - start
    return 100 * np.mean((low <= truth) & (truth <= high)), np.mean(high - low), seconds


def one_split(source, rows, kind, seed):
    (model, rival), (X, y) = MODELS[kind], load(source, rows + MOST_TESTED, seed)
    arrays, scoring = (X[:rows], y[:rows], X[rows:]), {"truth": y[rows:]}
    model = aj.tune(model, *arrays[:2], uncertainty=False).model
    strength, folds = float(model.penalty.strength), KFold(FOLDS, shuffle=True, random_state=seed)
    return X.shape[1], [
        measured(by_alojax, model, *arrays, **scoring),
        measured(by_mapie, rival(strength, rows - 1), LeaveOneOut(), *arrays, **scoring),
        measured(by_mapie, rival(strength, rows - rows // FOLDS), folds, *arrays, **scoring),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=5)
    splits = parser.parse_args().splits
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(
        "Each cell: alojax / jackknife+ / CV+\n\n| data | model | covered, % | mean width | ms |\n|---|---|---|---|---|"
    )
    for source, rows, kind in CASES:
        columns, found = zip(*(one_split(source, rows, kind, seed) for seed in range(splits)), strict=True)
        (covered, width, _), seconds = np.mean(found, axis=0).T, np.median(found, axis=0)[:, 2]
        cells = ((covered, ".1f"), (width, ".4g"), (1e3 * seconds, ".1f"))
        figures = " | ".join(" / ".join(format(value, form) for value in values) for values, form in cells)
        print(f"| {source}, {rows} × {max(columns)} | {kind} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
