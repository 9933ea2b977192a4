"""The benchmark's problems. The peers' environment imports this too."""

from typing import NamedTuple

import numpy as np
import real_data

FRESH_ROWS = 5000


class Case(NamedTuple):
    """A shape, a model, the grid that the peers search, and any speed-up over the fastest peer that we aim for."""

    rows: int
    columns: int
    nonzero: int
    binary: bool
    sparse: bool
    strengths: int
    decades: float
    target: float
    source: str | None = None


CASES = {
    "lasso 800x200": Case(800, 200, 60, False, True, 50, 2, 1.3),
    "lasso 800x400": Case(800, 400, 60, False, True, 50, 2, 5),
    "lasso 800x1600": Case(800, 1600, 60, False, True, 50, 2, 12),
    "ridge 10000x1000": Case(10_000, 1000, 300, False, False, 100, 5, 7),
    "ridge logistic 5000x500": Case(5000, 500, 200, True, False, 30, 5, 10),
    "lasso logistic 2000x4000": Case(2000, 4000, 50, True, True, 50, 1.5, 10),
    "lasso 3000x3000": Case(3000, 3000, 300, False, True, 50, 2, 0),
}
REAL = {
    "houses, ridge": Case(2344, 265, 0, False, False, 100, 5, 1, "houses"),
    "houses, lasso": Case(2344, 265, 0, False, True, 100, 3, 1, "houses"),
    "meats, lasso": Case(172, 100, 0, False, True, 100, 3, 1, "meats"),
    "caravans, ridge logistic": Case(4657, 85, 0, True, False, 10, 5, 1, "caravans"),
    "caravans, lasso logistic": Case(4657, 85, 0, True, True, 20, 2, 1, "caravans"),
    "breast cancer, lasso logistic": Case(455, 30, 0, True, True, 20, 3, 1, "breast cancer"),
    "cell lines, lasso logistic": Case(51, 6830, 0, True, True, 20, 2, 1, "cell lines"),
}
EVERY = REAL | CASES


class RealSplit:
    """Some rows of a real data set, drawn at random. The others are the fresh ones."""

    def __init__(self, case, seed):
        X, y = real_data.load(case.source, seed=seed)
        self.case, self.X, self.y, self._fresh = case, X[: case.rows], y[: case.rows], (X[case.rows :], y[case.rows :])

    def fresh_risk(self, coef, intercept):
        return float(np.mean(_losses(self.case, *self._fresh, coef, intercept)))


def _losses(case, X, y, coef, intercept):
    z = X @ np.ravel(coef) + np.ravel(intercept)
    return np.logaddexp(0, z) - y * z if case.binary else (y - z) ** 2


class Population:
    """Gaussian columns with neighbours correlated at 0.5, a sparse signal of standard deviation 2, and unit noise."""

    def __init__(self, case, seed):
        self.case, self.rng = case, np.random.default_rng(seed)
        self.X = self._rows(case.rows)
        coef = np.zeros(case.columns)
        coef[self.rng.choice(case.columns, case.nonzero, replace=False)] = self.rng.normal(size=case.nonzero)
        self.plant(coef)

    def plant(self, coef):
        """Draw the labels from a signal in this direction."""
        self.coef = coef * (2 / np.std(self.X @ coef))
        self.y = self._labels(self.X)

    def fresh_risk(self, coef, intercept):
        """The log loss or squared error of a model on new rows, drawn in blocks so as not to raise peak memory."""
        values = []
        for _ in range(FRESH_ROWS // 250):
            X = self._rows(250)
            values.append(_losses(self.case, X, self._labels(X), coef, intercept))
        return float(np.mean(values))

    def _rows(self, count):
        X = self.rng.normal(size=(count, self.case.columns))
        for column in range(1, self.case.columns):
            X[:, column] = 0.866 * X[:, column] + 0.5 * X[:, column - 1]
        return X

    def _labels(self, X):
        z = X @ self.coef
        if self.case.binary:
            return 1.0 * (self.rng.random(len(z)) < 1 / (1 + np.exp(-z)))
        return z + self.rng.normal(size=len(z))
