"""The benchmark's problems. Needs only NumPy, since the peers' environment imports it too."""

from typing import NamedTuple

import numpy as np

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


CASES = {
    "lasso 800x200": Case(800, 200, 60, False, True, 50, 2, 2),
    "lasso 800x400": Case(800, 400, 60, False, True, 50, 2, 4),
    "lasso 800x1600": Case(800, 1600, 60, False, True, 50, 2, 8),
    "ridge 10000x1000": Case(10_000, 1000, 300, False, False, 100, 5, 6),
    "ridge logistic 5000x500": Case(5000, 500, 200, True, False, 30, 5, 6),
    "lasso logistic 2000x4000": Case(2000, 4000, 50, True, True, 50, 1.5, 8),
    "lasso 3000x3000": Case(3000, 3000, 300, False, True, 50, 2, 0),
}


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
            y, z = self._labels(X), X @ np.ravel(coef) + np.ravel(intercept)
            values.append(np.logaddexp(0, z) - y * z if self.case.binary else (y - z) ** 2)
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
