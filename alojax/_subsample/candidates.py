"""The candidates that `monotonize` chooses among, with how each is scored and trained.

A *zero-step* candidate is the base procedure at one size. A *one-step* candidate adds the least-norm least-squares fit
to its residuals on a second, disjoint subset (Patil, Kuchibhotla, Wei and Rinaldo 2022).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from .._backend.arrays import Array, xp
from .._backend.compilation import compiled
from .._backend.control import opaque
from .._backend.threads import serial_blas
from .._data.rows import by_row
from .._inputs.checks import Data
from .._inputs.sizes import is_on_accelerator
from .._linalg.device_design import part_of
from .._model.model import Model
from .._solvers.fit import Fit
from .._solvers.smooth.recursive_least_squares import solve_prefixes
from ..losses import Squared
from .base import Base, Member
from .models import ModelBase, is_worth_a_pass
from .sizes import at_rounded, rounded

_BAND_STRENGTH = 0.25
"""A ridge stronger than this, times a column's variance, removes the peak in risk at n = p."""


class Candidates(NamedTuple):
    """Pairs of sizes: ``first`` for the base, and ``second`` for its correction. Both begin with 0, for none.

    Attributes
    ----------
    predict
        From some members' orders to the (members, pairs, rows) predictions that are scored.
    allowed
        (first, second). Which pairs may be chosen.
    train
        From an order and a pair to the member.
    """

    first: np.ndarray
    second: np.ndarray
    allowed: np.ndarray
    predict: Callable[[Array], Array]
    train: Callable[[Array, int, int], Member]


def zero_step_candidates(base: Base, pool: Array, sizes: np.ndarray, tested: Array) -> Candidates:
    """The null predictor and the base at each size, trained on rows of the ``pool`` and scored on ``tested``."""
    level = base.constant(pool)

    def predict(orders: Array) -> Array:
        found = base.on_subsets(orders, sizes, tested)
        return _with_null(level + by_row(base.data.offset[tested], found[0, 0]), found)

    def train(order: Array, size: int, second: int) -> Member:
        own, largest = rounded(base.groups, order, np.array([size, sizes[-1]])).tolist()
        return base.member(order[:largest], own) if size else base.null(level, order)

    first = np.append(0, sizes)
    return Candidates(first, np.zeros(1, int), np.ones((len(first), 1), bool), predict, train)


def loo_candidates(base: ModelBase, pool: Array, sizes: np.ndarray) -> Candidates:
    """The zero-step candidates, scored on all rows. A member predicts its own rows by exact leave-one-out."""
    (_, y, weights, offset), plain = base.data, zero_step_candidates(base, pool, sizes, pool)
    terms = weights * (y - offset)
    null = base.model.intercept * (terms.sum() - terms) / (weights.sum() - weights) + offset
    allowed = np.append(True, ~_near_interpolation(base, sizes))[:, None]
    return plain._replace(allowed=allowed, predict=lambda orders: _with_null(null, base.held_out(orders, sizes)))


def one_step_candidates(
    base: Base, X: Array, pool: Array, sizes: np.ndarray, second: np.ndarray, tested: Array
) -> Candidates:
    """Each zero-step candidate with a correction of each ``second`` size, if the two subsets can be disjoint."""
    plain, second = zero_step_candidates(base, pool, sizes, xp.arange(len(X))), np.append(0, second)
    correction = Correction(base.data._replace(X=X), base.model.intercept if isinstance(base, ModelBase) else True)

    def corrected(first: Array, order: Array) -> Array:
        at_sizes = functools.partial(correction.predictions, first, order, rows=tested)
        return at_rounded(base.groups, order[::-1], second, at_sizes, axis=1)

    def predict(orders: Array) -> Array:
        return xp.stack(list(map(corrected, plain.predict(orders), orders))).reshape(len(orders), -1, len(tested))

    def train(order: Array, size: int, second: int) -> Member:
        member = plain.train(order, size, 0)
        if not second:
            return member
        second = int(rounded(base.groups, order[::-1], np.array(second)))
        step = correction.fit(base.everywhere(member), order, second)
        return member._replace(linear=step if member.linear is None else jax.tree.map(xp.add, member.linear, step))

    return Candidates(plain.first, second, plain.first[:, None] + second <= len(pool), predict, train)


def _with_null(null: Array, predictions: Array) -> Array:
    """(members, 1 + sizes, rows): the null predictor's predictions, and then the others."""
    return xp.concatenate([xp.broadcast_to(null, predictions[:, :1].shape), predictions], axis=1)


def _near_interpolation(base: ModelBase, sizes: np.ndarray) -> np.ndarray:
    """The sizes within √p of p, where leave-one-out residuals are so dependent that they can all be small by chance."""
    X, model = base.take(np.flatnonzero(base.data.weights)).X, base.model
    X = X - X[0] * model.intercept
    lengths = np.linalg.norm(X, axis=0)
    X = X[:, lengths > 0]
    variance = (
        np.mean(np.asarray(base.data.weights)) * np.mean(X.var(axis=0) if model.intercept else X**2) if X.size else 0
    )
    if not X.size or (model.penalty is not None and model.penalty.strength > _BAND_STRENGTH * variance):
        return np.zeros(len(sizes), bool)
    rank = np.linalg.matrix_rank(X / lengths[lengths > 0]) if len(X) > X.shape[1] else X.shape[1]
    near = abs(sizes - rank - model.intercept) <= rank**0.5
    return near & ~near.all()


class Correction:
    """The least-norm fit to a member's residuals.

    It takes rows from the end of the order, and the base from the start.
    """

    def __init__(self, data: Data, intercept: bool) -> None:
        if is_on_accelerator(data.X):  # Recursive least squares is sequential, so it runs on the host.
            data = data._replace(X=part_of(data.X, slice(None), axis=0))
        self._data, self._model = data, Model(Squared(), intercept=intercept)

    def predictions(self, first: Array, order: Array, sizes: np.ndarray, rows: Array) -> Array:
        """(first sizes, ``sizes``, rows): the corrected predictions. ``sizes`` begin with 0.

        ``first`` is (first sizes, all rows), and holds the base's predictions.
        """
        back, sizes = order[::-1], sizes[1:]
        found, trusted = np.zeros((len(first), len(sizes), len(rows)), first.dtype), np.zeros(len(sizes), bool)
        if is_worth_a_pass(len(back), len(first) * len(sizes)):
            with serial_blas(min(self._data.X.shape)):
                found, trusted = map(np.array, _pass(self._data, first, back, sizes, rows, self._model.intercept))
        for slot in range(len(first)) if not trusted.all() else ():
            found[slot, ~trusted] = self._on(first[slot]).predictions(back[None], sizes[~trusted], rows)[0]
        return first[:, None, rows] + np.pad(found, ((0, 0), (1, 0), (0, 0)))

    def fit(self, first: Array, order: Array, size: int) -> Fit | None:
        """The correction of one size, to a base whose predictions of all rows are ``first``."""
        return self._on(first).member(order[::-1], size).linear

    def _on(self, first: Array) -> ModelBase:
        """Least squares on the residuals ``y − first``, as a base procedure."""
        data = self._data
        return ModelBase(self._model, data._replace(y=data.y - first, offset=xp.zeros_like(first)), None)


@compiled
def _pass(data: Data, first: Array, back: Array, sizes: Array, rows: Array, intercept: bool) -> tuple[Array, Array]:
    """The corrections' predictions at all sizes by recursive least squares, and which sizes are accurate."""
    X, y, weights, _ = data.take(back)
    found = opaque(solve_prefixes, X, (y - first[:, back]).T, weights, xp.zeros(()), intercept, sizes)
    return found.predict(data.X[rows]).swapaxes(0, 1), found.trusted
