"""The models and data on which `accuracy.py` compares estimators."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import alojax as aj
from alojax import losses, penalties

MODELS = {
    "lasso": (losses.Squared, penalties.Lasso),
    "elastic net": (losses.Squared, penalties.ElasticNet),
    "ridge logistic": (losses.Logistic, penalties.Ridge),
    "lasso logistic": (losses.Logistic, penalties.Lasso),
    "ridge Huber": (losses.Huber, penalties.Ridge),
    "ridge Poisson": (losses.Poisson, penalties.Ridge),
    "ridge gamma": (losses.Gamma, penalties.Ridge),
}
REAL = [
    ("riboflavin", "lasso", None),
    ("colon", "ridge logistic", None),
    ("gasoline", "lasso", None),
    ("colon", "lasso logistic", None),
    ("tecator", "lasso", None),
    ("khan", "lasso logistic", None),
    ("spam", "ridge logistic", 1500),
    ("spam", "lasso logistic", 400),
    ("grasshopper", "ridge Poisson", 1500),
    ("car_claims", "ridge Poisson", 1500),
    ("tecator", "ridge Huber", None),
    ("parkinsons", "lasso", 1500),
    ("riboflavin", "elastic net", None),
    ("khan", "ridge logistic", None),
    ("engel", "ridge gamma", None),
]
"""A file, a model, and how many rows to draw so that exact leave-one-out is affordable."""
UNSEEN = {"gasoline", "khan", "grasshopper", "parkinsons"}
ROWS, COLUMNS, DESIGNS = 100, (10, 50, 100, 300, 1000), ("sparse", "dense", "heavy-tailed")


class Study(NamedTuple):
    """``unseen`` studies, a third of all, play no part in calibrating the self-check."""

    data: str
    kind: str
    X: np.ndarray
    y: np.ndarray
    offset: Any
    unseen: bool

    def model(self, strength=1.0):
        loss, penalty = MODELS[self.kind]
        return aj.Model(loss(), penalty(strength))


def real(folder):
    for name, kind, rows in REAL:
        stored = np.load(Path(folder) / f"{name}.npz")
        index = np.random.default_rng(0).permutation(len(stored["y"]))[:rows]
        X, y = stored["X"][index], stored["y"][index]
        X = X[:, X.std(axis=0) > 0]
        offset = stored["offset"][index] if "offset" in stored else None
        yield Study(name, kind, (X - X.mean(0)) / X.std(0), y == 1 if "logistic" in kind else y, offset, name in UNSEEN)


def synthetic():
    shapes = itertools.product(COLUMNS, ("lasso", "ridge logistic", "lasso logistic"))
    for number, (columns, kind) in enumerate(shapes):
        for variant, design in enumerate(DESIGNS):
            rng, shape = np.random.default_rng([number, variant]), (ROWS, columns)
            X = rng.standard_t(2.5, shape) if design == "heavy-tailed" else rng.normal(size=shape)
            X = X / X.std(axis=0) + 0.5 * rng.normal(size=(ROWS, 1))
            z = X @ (rng.normal(size=columns) * (np.arange(columns) < (columns if design == "dense" else 5)))
            z *= 2 / z.std()
            y = rng.logistic(size=ROWS) < z if "logistic" in kind else z + rng.normal(size=ROWS)
            yield Study(f"{ROWS}×{columns}", kind, X, y, None, (number + number // 3 + variant) % 3 == 0)
