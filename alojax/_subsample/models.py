"""A `Model` as the base: every size from one pass where that applies and passes its check, else a fit per size."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import metrics
from .._abreast import padded
from .._batch import (
    accumulate,
    cond,
    in_any_lane,
    is_differentiated,
    is_traced,
    lanes_for_fits,
    opaque,
    rounded_up,
)
from .._blas import serial_blas
from .._expansion import expand
from .._inputs import Data
from .._metric import bound, default_of
from .._model import Model, is_plain_ridge, loss_of
from .._precision import compiled
from .._problem import pose
from .._risk.check import is_exact
from .._risk.validate import loo
from .._solve.fit import Fit, fit_checked
from .._solve.prefixes import Prefixes, solve_prefixes
from .._status import Status, flag, quiet, void_unless_ok
from .base import Base, Member, level_fit


class ModelBase(Base):
    """Predictions are z, with the offset. Under a kernel, the columns are its features."""

    def __init__(self, model: Model, data: Data, metric: Any) -> None:
        if data.offset.ndim == 2:
            raise ValueError(
                f"{model} has {data.offset.shape[1]} outputs here, and subsets are scored for one. Call holdout with "
                "weights of 0 for the rows to drop, or pass a scikit-learn estimator."
            )
        self.expansion = None
        if model.kernel is not None:
            features, self.expansion = _expand(model.kernel, data.X)
            model, data = Model(model.loss, model.penalty, intercept=model.intercept), data._replace(X=features)
        self.model, self._loss = model, loss_of(model)
        metric = metrics.squared_error if metric is None and self._loss.quadratic else metric
        super().__init__(data, default_of(self._loss) if metric is None else bound(metric, self._loss.link))

    @property
    def has_exact_loo(self) -> bool:
        return is_exact(jax.eval_shape(pose, self.model, self.data)[0])

    def predictions(self, order: Array, sizes: np.ndarray, rows: Array) -> Array:
        return _predict(self._fits(order, sizes), self.data.take(rows))

    def member(self, order: Array, size: int) -> Member:
        return Member(jax.tree.map(lambda array: array[0], self._fits(order, np.array([size]))))

    def null(self, level: Array, order: Array) -> Member:
        return Member(level_fit(level, self.data.X.shape[1]))

    def why_no_residuals(self) -> str | None:
        return None if _least_at_y(self.model, self.data) else f"the loss of {self.model} is not least where z equals y"

    def constant(self, pool: Array) -> Array:
        """The fit of the intercept alone."""
        data = self.data._replace(X=self.data.X[:, :0]).take(pool)
        if not self.model.intercept:
            return jnp.zeros(())
        if self._loss.quadratic:
            return jnp.average(data.y - data.offset, weights=data.weights)
        return fit_checked(Model(self.model.loss), data).intercept

    def is_nested(self, order: Array) -> bool:
        sizes = np.array([len(order)])
        with serial_blas(min(self.data.X.shape)):
            return self._passes(len(order), sizes) and bool(_pass(self.model, self.data.take(order), sizes)[1].all())

    def held_out(self, order: Array, sizes: np.ndarray) -> Array:
        """(sizes, all rows). Each row's prediction from the rest of the subset. ``order`` has every row."""
        data = self.data.take(order)
        found, trusted = np.zeros((len(sizes), len(order)), data.y.dtype), np.zeros(len(sizes), bool)
        if self._passes(len(order), sizes):
            with serial_blas(min(data.X.shape)):
                found, trusted = map(np.array, _pass_leaving_out(self.model, data, sizes))
        # Only wide data has a closed form at a leverage of 1, so a small subset is not padded with all rows.
        wide = data.X.shape[1] + self.model.intercept
        for slot in np.flatnonzero(~trusted):
            X, y, weights, offset = data.take(np.arange(len(order))[: wide if sizes[slot] <= wide else None])
            with quiet():
                weights = weights * (np.arange(len(y)) < sizes[slot])
                risk = loo(self.model, X, y, weights=weights, offset=offset, uncertainty=False)
            found[slot] = _predict(risk.fit, data)
            found[slot, : sizes[slot]] = np.asarray(risk.predictions)[: sizes[slot]]
        return jnp.asarray(found[:, np.argsort(np.asarray(order))])

    def _passes(self, rows: int, sizes: np.ndarray) -> bool:
        """Whether one pass applies, and is quicker than a fit per size."""
        return self._loss.quadratic and is_plain_ridge(self.model.penalty) and is_worth_a_pass(rows, len(sizes))

    def _fits(self, order: Array, sizes: np.ndarray) -> Fit:
        data, passes = self.data.take(order), self._passes(len(order), sizes)
        if is_traced((self.model, data)):
            return _traced(self.model, data, sizes, passes)
        with serial_blas(min(data.X.shape)):
            fits, trusted = jax.tree.map(np.array, _pass(self.model, data, sizes) if passes else _unfitted(data, sizes))
            pending = np.flatnonzero(~trusted)
            lanes = lanes_for_fits(rounded_up(len(pending)), *data.X.shape[::-1])
            for start in range(0, len(pending), lanes):
                slots = pending[start : start + lanes]
                found = _fit_prefixes(self.model, data, padded(sizes[slots], lanes))
                for whole, part in zip(jax.tree.leaves(fits), jax.device_get(jax.tree.leaves(found)), strict=True):
                    whole[slots] = part[: len(slots)]
        return fits


_expand = compiled(expand)


def is_worth_a_pass(rows: int, sizes: int) -> bool:
    """A pass takes the rows one at a time, which is slow if they are many and the sizes few."""
    return rows <= 2048 + 64 * sizes


@compiled
def fit_prefix(model: Model, data: Data, size: Array) -> Fit:
    """The fit on the first rows, by the general solver."""
    return fit_checked(model, data._replace(weights=data.weights * (jnp.arange(len(data.y)) < size)))


@compiled
def _fit_prefixes(model: Model, data: Data, sizes: Array) -> Fit:
    if len(sizes) == 1:
        return jax.tree.map(lambda array: array[None], fit_prefix(model, data, sizes[0]))
    return jax.vmap(lambda size: fit_prefix(model, data, size))(sizes)


def _prefixes(model: Model, data: Data, sizes: Array, leave_out: bool) -> Prefixes:
    problem, frame = pose(model, data)
    targets = (data.y - data.offset)[:, None]
    found = opaque(solve_prefixes, data.X, targets, data.weights, problem.strength, model.intercept, sizes, leave_out)
    return found._replace(trusted=found.trusted & frame.valid)


@compiled
def _pass(model: Model, data: Data, sizes: Array) -> tuple[Fit, Array]:
    found = _prefixes(model, data, sizes, False)
    coefs, intercepts = found.coefficients()
    status = flag(~jnp.isfinite(coefs.sum(axis=1) + intercepts), Status.NOT_FINITE)
    return Fit(coefs, intercepts, status), found.trusted & (status == Status.OK)


@compiled
def _pass_leaving_out(model: Model, data: Data, sizes: Array) -> tuple[Array, Array]:
    found = _prefixes(model, data, sizes, True)
    assert found.residuals is not None
    inside = jnp.arange(len(data.y)) < sizes[:, None]
    predictions = jnp.where(inside, data.y - found.residuals, found.predict(data.X)[:, 0] + data.offset)
    return predictions, found.trusted & ~jnp.isnan(predictions).any(axis=1)


@compiled
def _unfitted(data: Data, sizes: Array) -> tuple[Fit, Array]:
    count = len(sizes)
    return Fit(jnp.zeros((count, data.X.shape[1])), jnp.zeros(count), jnp.zeros(count, jnp.int32)), sizes < 0


@compiled
def _traced(model: Model, data: Data, sizes: Array, passes: bool) -> Fit:
    """The pass has no derivatives, so under differentiation the general solver takes every size."""
    fits, trusted = _pass(model, data, sizes) if passes else _unfitted(data, sizes)
    differentiated = sum(is_differentiated(leaf) for leaf in jax.tree.leaves((model, data))) > 0

    needed = in_any_lane(~trusted | differentiated)

    @jax.checkpoint
    def one(slot: Array) -> tuple[None, Fit]:
        known = jax.tree.map(lambda array: array[slot], fits)
        return None, cond(needed[slot], lambda: fit_prefix(model, data, sizes[slot]), lambda: known)

    return accumulate(one, None, len(sizes), lanes_for_fits(len(sizes), *data.X.shape[::-1]))[1]


@compiled
def _predict(fits: Fit, data: Data) -> Array:
    return void_unless_ok(fits.status[..., None], fits.coef @ data.X.T + fits.intercept[..., None] + data.offset)


@compiled
def _least_at_y(model: Model, data: Data) -> Array:
    problem, step = pose(model, data)[0], 1e-2 * (data.y.std() + abs(data.y).max() * 1e-2)
    here, *around = (problem.losses(data.y + shift) for shift in (0, step, -step))
    return (here <= jnp.minimum(*around)).all()
