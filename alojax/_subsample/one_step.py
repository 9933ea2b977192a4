"""A base corrected by a least-norm fit to its residuals on other rows."""

import numpy as np

from .._backend.arrays import Array, xp
from .._backend.compilation import compiled
from .._backend.control import opaque
from .._backend.threads import serial_blas
from .._inputs.checks import Data
from .._inputs.sizes import is_on_accelerator
from .._linalg.device_design import part_of
from .._model.model import Model
from .._solvers.fit import Fit
from .._solvers.smooth.recursive_least_squares import solve_prefixes
from ..losses import Squared
from .models import ModelBase, is_worth_a_pass


class Correction:
    """The second stage. It takes its rows from the end of an order whose beginning the base takes."""

    def __init__(self, data: Data, intercept: bool) -> None:
        if is_on_accelerator(data.X):  # One pass takes every row in turn, which is work for the host.
            data = data._replace(X=part_of(data.X, slice(None), axis=0))
        self._data, self._model = data, Model(Squared(), intercept=intercept)

    def predictions(self, first: Array, order: Array, sizes: np.ndarray, rows: Array) -> Array:
        """(first sizes, ``sizes``, rows), from the first stage's predictions of all rows. ``sizes`` begin with 0."""
        back, sizes = order[::-1], sizes[1:]
        found, trusted = np.zeros((len(first), len(sizes), len(rows)), first.dtype), np.zeros(len(sizes), bool)
        if is_worth_a_pass(len(back), len(first) * len(sizes)):
            with serial_blas(min(self._data.X.shape)):
                found, trusted = map(np.array, _pass(self._data, first, back, sizes, rows, self._model.intercept))
        for slot in range(len(first)) if not trusted.all() else ():
            found[slot, ~trusted] = self._on(first[slot]).predictions(back[None], sizes[~trusted], rows)[0]
        return first[:, None, rows] + np.pad(found, ((0, 0), (1, 0), (0, 0)))

    def fit(self, first: Array, order: Array, size: int) -> Fit | None:
        """At one size, from the first stage's predictions of all rows."""
        return self._on(first).member(order[::-1], size).linear

    def _on(self, first: Array) -> ModelBase:
        data = self._data
        return ModelBase(self._model, data._replace(y=data.y - first, offset=xp.zeros_like(first)), None)


@compiled
def _pass(data: Data, first: Array, back: Array, sizes: Array, rows: Array, intercept: bool) -> tuple[Array, Array]:
    X, y, weights, _ = data.take(back)
    found = opaque(solve_prefixes, X, (y - first[:, back]).T, weights, xp.zeros(()), intercept, sizes)
    return found.predict(data.X[rows]).swapaxes(0, 1), found.trusted
