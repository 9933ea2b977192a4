"""The models and data on which `accuracy.py` compares estimators: awkward, and small enough for exact refits."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import real_data
import scipy.sparse

import alojax as aj
from alojax import losses, penalties

MODELS = {
    "lasso": (losses.Squared(), penalties.Lasso),
    "elastic net": (losses.Squared(), penalties.ElasticNet),
    "ridge logistic": (losses.Logistic(), penalties.Ridge),
    "lasso logistic": (losses.Logistic(), penalties.Lasso),
    "ridge Huber": (losses.Huber(), penalties.Ridge),
    "ridge Poisson": (losses.Poisson(), penalties.Ridge),
    "lasso Poisson": (losses.Poisson(), penalties.Lasso),
    "ridge multinomial": (losses.Multinomial(3), penalties.Ridge),
    "SVM": (losses.Hinge(), penalties.Ridge),
    "ridge quantile": (losses.Pinball(0.7), penalties.Ridge),
    "group lasso": (losses.Squared(), None),
    "fused lasso": (losses.Squared(), penalties.FusedLasso),
}
REGULAR, OTHERS = list(MODELS)[:7], list(MODELS)[7:]
REAL = [
    ("breast cancer", "ridge logistic", 569),
    ("breast cancer", "lasso logistic", 300),
    ("breast cancer", "SVM", 200),
    ("diabetes", "lasso", 442),
    ("diabetes", "ridge Huber", 200),
    ("wine", "ridge multinomial", 178),
    ("spam", "ridge logistic", 800),
    ("spam", "lasso logistic", 300),
    ("salaries", "lasso", 263),
    ("doctor visits", "ridge Poisson", 600),
    ("doctor visits", "lasso Poisson", 300),
    ("cell lines", "lasso logistic", 64),
    ("caravans", "ridge logistic", 500),
    ("meats", "lasso", 215),
    ("houses", "lasso", 300),
]
"""A data set, a model, and how many rows to draw."""


def rare_levels(rng, shape):
    return np.where(np.arange(shape[1]) < 3, rng.normal(size=shape), rng.random(shape) < 2.5 / shape[0])


DESIGNS: dict[str, Callable[..., Any]] = {
    "Gaussian": lambda rng, shape: rng.normal(size=shape) + 0.5 * rng.normal(size=(shape[0], 1)),
    "few positives": lambda rng, shape: rng.normal(size=shape),
    "rare levels": rare_levels,
    "Cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "lognormal": lambda rng, shape: np.exp(1.5 * rng.normal(size=shape)),
    "sparse counts": lambda rng, shape: rng.poisson(rng.gamma(0.2, 8 / np.arange(2, shape[1] + 2), shape)) * 1.0,
    "groups": lambda rng, shape: rng.standard_t(3, shape),
}
SHAPES = [(60, 8), (80, 150), (300, 30)]


class Study(NamedTuple):
    """``unseen`` studies, a third of all, play no part in calibrating the check."""

    data: str
    kind: str
    given: dict[str, Any]
    unseen: bool

    def model(self, strength=1.0):
        loss, penalty = MODELS[self.kind]
        groups = np.arange(self.given["X"].shape[1]) // 3
        return aj.Model(loss, penalty(strength) if penalty else penalties.GroupLasso(strength, groups=groups))


def labels(rng, kind, z, rare):
    if "logistic" in kind or kind == "SVM":
        noisy = z + rng.logistic(size=len(z))
        return noisy > np.quantile(noisy, 0.92 if rare else 0.5)
    if "Poisson" in kind:
        return rng.poisson(np.exp(np.tanh(z / 3) * 2 - 2 * rare))
    if "multinomial" in kind:
        noisy = z + rng.logistic(size=len(z))
        return np.digitize(noisy, np.quantile(noisy, [0.7, 0.94] if rare else [1 / 3, 2 / 3]))
    return z + rng.standard_t(3 if rare else 30, len(z))


def synthetic(seed=0):
    cases = [*itertools.product(DESIGNS, REGULAR, SHAPES), *itertools.product(DESIGNS, OTHERS, [(70, 12)])]
    for number, (design, kind, shape) in enumerate(sorted(cases, key=lambda case: list(DESIGNS).index(case[0]))):
        rng = np.random.default_rng([seed, number])
        X = DESIGNS[design](rng, shape)
        z = (X[:, :4] - X[:, :4].mean(axis=0) * (design != "Cauchy")).sum(axis=1) * 0.7
        given = {"X": scipy.sparse.csr_array(X) if design == "sparse counts" else X}
        given["y"] = labels(rng, kind, z, design == "few positives")
        given |= {"groups": np.arange(shape[0]) // 3} if design == "groups" else {}
        yield Study(design, kind, given, rng.random() < 1 / 3)


def real():
    for number, (name, kind, rows) in enumerate(REAL):
        X, y = real_data.load(name, rows)
        yield Study("real data", kind, {"X": X, "y": y}, number % 3 == 2)
