"""A `Model` as the base procedure.

For plain ridge or least squares, one *pass* of recursive least squares over an order gives the fit at every size. Other
models, and sizes at which the pass is inaccurate, get a fit each. On an accelerator those are one batch.
"""

import jax
import numpy as np

from .._backend.arrays import Array, Index, first, to_backend, xp
from .._backend.choice import on_host, without_accelerator
from .._backend.compilation import compiled, fetch, placed, program
from .._backend.control import accumulate, cond, in_any_element, map_together, opaque
from .._backend.derivatives import is_differentiated
from .._backend.memory import batch_size_for_fits, padded_batch
from .._backend.threads import serial_blas
from .._cv.validate import loo
from .._data.status import Status, flag, quiet, void_unless_ok
from .._data.stored import replaced
from .._inputs.checks import Data
from .._inputs.sizes import is_on_accelerator
from .._linalg.device_design import part_of
from .._linalg.kernel_features import KernelFeatures, kernel_features
from .._model.metric import BoundMetric, default_of
from .._model.model import Model, is_plain_ridge, loss_of
from .._risk.leave_out import is_exact
from .._solvers.batched.batch import Batch, as_batch, can_be_batched, members_at_once
from .._solvers.batched.batch_newton import solve_batch
from .._solvers.fit import Fit, fit_checked
from .._solvers.newton import cold_start
from .._solvers.options import GENERAL, is_matrix_free, tolerated_error
from .._solvers.prepared import prepare
from .._solvers.problem import Problem, pose
from .._solvers.smooth.recursive_least_squares import PrefixSolutions, solve_prefixes
from .base import Base, Member, level_fit, prefix_weights


class ModelBase(Base):
    """It predicts z, with the offset. Under a kernel, its ``data`` has the kernel's features as X."""

    def __init__(self, model: Model, data: Data, metric: BoundMetric | None) -> None:
        if data.offset.ndim == 2:
            raise ValueError(
                f"{model} has {data.offset.shape[1]} outputs here, and subsets are scored for one. Call holdout with "
                "weights of 0 for the rows to drop, or pass a scikit-learn estimator."
            )
        if loss_of(model).couples_rows or data.y.ndim == 2:
            raise ValueError(
                f"Subsets are scored for one label and one prediction per row, which {model} does not have. Call "
                "holdout with weights of 0 for the rows to drop."
            )
        self.features: KernelFeatures | None = None
        if model.kernel is not None:
            X, self.features = kernel_features(model.kernel, data.X)
            model, data = replaced(model, kernel=None), data._replace(X=X)
        self.model, self._loss, self._on_device = model, loss_of(model), None
        if is_on_accelerator(data.X):
            self._on_device = DevicePrefixes.of(model, data)
            if self._on_device is None:  # No batch applies, so X is copied to the host.
                data = data._replace(X=part_of(data.X, slice(None), axis=0))
        super().__init__(data, default_of(self._loss) if metric is None else metric)

    @property
    def has_exact_loo(self) -> bool:
        return not self.model.standardize and is_exact(pose(self.model, self.data)[0])

    def take(self, index: Index) -> Data:
        """Some rows of the data, on the host. From an accelerator only those rows are copied."""
        X, *others = self.data
        if not is_on_accelerator(X):
            return self.data.take(index)
        return Data(part_of(X, index, axis=0), *(array[index] for array in others))

    def predictions(self, orders: Array, sizes: np.ndarray, rows: Array) -> Array:
        def of_member(order: Array, sizes: np.ndarray) -> Array:
            return _predict(self._fits(order, sizes), self.take(rows))

        if self._on_device is None:
            return xp.stack([of_member(order, sizes) for order in orders])
        found = self._on_device.predictions(np.asarray(orders), sizes, np.asarray(rows))
        for member in np.flatnonzero((failed := np.isnan(found).any(axis=2)).any(axis=1)):
            found[member, failed[member]] = of_member(orders[member], sizes[failed[member]])
        return found

    def members_at_once(self, members: int, sizes: int) -> int:
        return 1 if self._on_device is None else members

    def member(self, order: Array, size: int) -> Member:
        return Member(jax.tree.map(lambda array: array[0], self._fits(order, np.array([size]))))

    def null(self, level: Array, order: Array) -> Member:
        return Member(level_fit(level, self.data.X.shape[1]))

    def why_no_residuals(self) -> str | None:
        return None if _least_at_y(self.model, self.data) else f"the loss of {self.model} is not least where z equals y"

    def constant(self, pool: Array) -> Array:
        """The fit of the intercept alone."""
        data = self.data._replace(X=xp.zeros((len(self.data.y), 0))).take(pool)
        if not self.model.intercept:
            return xp.zeros(())
        if self._loss.quadratic:
            return xp.average(data.y - data.offset, weights=data.weights)
        return fit_checked(replaced(self.model, penalty=None), data).intercept

    def is_nested(self, order: Array) -> bool:
        sizes = np.array([len(order)])
        with serial_blas(min(self.data.X.shape)):
            return self._passes(len(order), sizes) and bool(_pass(self.model, self.take(order), sizes)[1].all())

    def held_out(self, orders: Array, sizes: np.ndarray) -> Array:
        """(members, sizes, all rows): each row's prediction by the fit on the subset, less that row if it is in it.

        Each order must hold every row.
        """
        shape = (len(orders), len(sizes), orders.shape[1])
        if self._passes(orders.shape[1], sizes):
            with serial_blas(min(self.data.X.shape)):
                data = self.take(slice(None))
                each = map_together(lambda order: _pass_leaving_out(self.model, data.take(order), sizes), orders)
                found, trusted = map(_writable, each)
        else:
            found, trusted = np.zeros(shape, self.data.y.dtype), np.zeros(shape[:2], bool)
        for member, slot in np.argwhere(~trusted):
            found[member, slot] = self._held_out_by_refits(self.take(orders[member]), sizes[slot])
        return xp.asarray(np.take_along_axis(found, np.argsort(np.asarray(orders))[:, None], axis=2))

    def _held_out_by_refits(self, data: Data, size: int) -> np.ndarray:
        """`held_out` at one size by `loo`, for data that are in a member's order."""
        X, y, weights, offset = data.take(slice(size))
        with quiet(), without_accelerator():
            risk = loo(self.model, X, y, weights=weights, offset=offset, uncertainty=False)
        assert risk.fit is not None
        found = np.array(_predict(to_backend(risk.fit), data))
        found[:size] = np.asarray(risk.predictions)[:size]
        return found

    def _passes(self, rows: int, sizes: np.ndarray) -> bool:
        """Whether one pass applies, and is quicker than a fit per size."""
        plain = self._loss.quadratic and is_plain_ridge(self.model.penalty) and not self.model.standardize
        return plain and is_worth_a_pass(rows, len(sizes))

    def _fits(self, order: Array, sizes: np.ndarray) -> Fit:
        """The fits on the first rows of an order, with a leading axis over the sizes."""
        order = order[first(sizes[-1])]
        data, passes = self.take(order), self._passes(len(order), sizes)
        if not on_host():
            return _traced(self.model, data, sizes, passes)

        with serial_blas(min(data.X.shape)):
            fits, trusted = _pass(self.model, data, sizes) if passes else _unfitted(data, sizes)
            fits = jax.tree.map(_writable, fits)
            for slot in np.flatnonzero(~trusted):
                found = fit_prefix(self.model, data, sizes[slot])
                for whole, part in zip(jax.tree.leaves(fits), jax.tree.leaves(found), strict=True):
                    whole[slot] = part
        return fits


def _writable(array: Array) -> np.ndarray:
    return np.require(np.asarray(array), requirements="W")


def is_worth_a_pass(rows: int, sizes: int) -> bool:
    """Whether one pass beats a fit per size. It adds a few rows at a time, so many rows make it slow."""
    return rows <= 2048 + 64 * sizes


def fit_prefix(model: Model, data: Data, size: Array) -> Fit:
    """The fit on the first rows, by the general solver."""
    weighted = data._replace(weights=prefix_weights(data.weights, size))
    return fit_checked(model, Data(*(array[first(size)] for array in weighted)))


def _prefixes(model: Model, data: Data, sizes: Array, leave_out: bool) -> PrefixSolutions:
    """One pass over the rows of the data in their order, with the leave-one-out residuals if ``leave_out``."""
    problem, coordinates = pose(model, data)
    targets = (data.y - data.offset)[:, None]
    found = opaque(solve_prefixes, data.X, targets, data.weights, problem.strength, model.intercept, sizes, leave_out)
    return found._replace(trusted=found.trusted & coordinates.valid)


def _pass(model: Model, data: Data, sizes: Array) -> tuple[Fit, Array]:
    """The fit at each size by one pass, and which of those are accurate."""
    found = _prefixes(model, data, sizes, False)
    coefs, intercepts = found.coefficients()
    status = flag(~xp.isfinite(coefs.sum(axis=1) + intercepts), Status.NOT_FINITE)
    return Fit(coefs, intercepts, status), found.trusted & (status == Status.OK)


def _pass_leaving_out(model: Model, data: Data, sizes: Array) -> tuple[Array, Array]:
    """(sizes, rows): the predictions of `ModelBase.held_out` by one pass. Also which sizes are accurate."""
    found = _prefixes(model, data, sizes, True)
    assert found.residuals is not None
    inside = xp.arange(len(data.y)) < sizes[:, None]
    predictions = xp.where(inside, data.y - found.residuals, found.predict(data.X)[:, 0] + data.offset)
    return predictions, found.trusted & ~xp.isnan(predictions).any(axis=1)


def _unfitted(data: Data, sizes: Array) -> tuple[Fit, Array]:
    """Placeholders in the shape of `_pass`'s results, of which none is accurate."""
    count = len(sizes)
    return Fit(xp.zeros((count, data.X.shape[1])), xp.zeros(count), xp.zeros(count, xp.int32)), sizes < 0


@compiled
def _traced(model: Model, data: Data, sizes: Array, passes: bool) -> Fit:
    """`ModelBase._fits` under a transformation. The pass has no derivative, so under ``grad`` each size is fitted."""
    fits, trusted = _pass(model, data, sizes) if passes else _unfitted(data, sizes)
    differentiated = sum(is_differentiated(leaf) for leaf in jax.tree.leaves((model, data))) > 0

    needed = in_any_element(~trusted | differentiated)

    @jax.checkpoint
    def one(slot: Array) -> tuple[None, Fit]:
        known = jax.tree.map(lambda array: array[slot], fits)
        return None, cond(needed[slot], lambda: fit_prefix(model, data, sizes[slot]), lambda: known)

    return accumulate(one, None, len(sizes), batch_size_for_fits(len(sizes), *data.X.shape))[1]


@compiled
def _predict(fits: Fit, data: Data) -> Array:
    return void_unless_ok(fits.status[..., None], fits.coef @ data.X.T + fits.intercept[..., None] + data.offset)


def _least_at_y(model: Model, data: Data) -> Array:
    """Whether every row's loss is no greater at z = y than a small step to either side."""
    problem, step = pose(model, data)[0], 1e-2 * (data.y.std() + xp.abs(data.y).max() * 1e-2)
    here, *around = (problem.terms(data.y + shift, curvature=False).values for shift in (0, step, -step))
    return (here <= xp.minimum(*around)).all()


class DevicePrefixes:
    """The fits on the first rows of many orders, as one batch on an accelerator. The other rows get weight 0."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._batch = problem, as_batch(problem)

    @classmethod
    def of(cls, model: Model, data: Data) -> "DevicePrefixes | None":
        """None if no batch applies. With no penalty, a small subset needs the host's least-norm solution."""
        if model.standardize or model.penalty is None or not model.penalty.strength > 0:
            return None
        prepared = prepare(model, data)
        applies = can_be_batched(prepared.problem) and not is_matrix_free(prepared.problem, GENERAL)
        return cls(prepared.problem) if applies and (prepared.space is None or prepared.space.accurate) else None

    def predictions(self, orders: np.ndarray, sizes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(orders, sizes, rows), and NaN where a fit failed or may not be unique."""
        ranks = np.full((len(orders), self._problem.design.rows), orders.shape[1], np.int32)
        np.put_along_axis(ranks, orders, np.arange(orders.shape[1]), axis=1)
        which, lengths = np.repeat(np.arange(len(orders)), len(sizes)), np.tile(sizes, len(orders))
        found, size = np.empty((len(which), len(rows))), members_at_once(len(which), self._problem, factored=True)
        for start in range(0, len(which), size):
            part = slice(start, start + size)
            given = (padded_batch(each, size) for each in (ranks[which[part]], lengths[part]))
            members, theta = _on_prefixes(self._batch, *placed(tuple(given), split=True))
            examined = solve_batch(members, fetch(theta), cold=True, count=len(lengths[part]))
            z, error, tied = fetch((examined.z, examined.error, examined.tied))
            trusted = examined.optimal & (error < tolerated_error()) & (tied is None or ~tied)
            found[part] = np.where(trusted[:, None], z[:, rows], np.nan)[: len(found[part])]
        return found.reshape(len(orders), len(sizes), len(rows))


@program
def _on_prefixes(one: Batch, ranks: Array, lengths: Array) -> tuple[Batch, Array]:
    """A batch whose member k keeps the rows with ``ranks[k] < lengths[k]``, and the members' cold starts."""
    members = one.take(xp.zeros(len(lengths), int))
    weights = members.weights * (ranks < lengths[:, None])
    members = members.replace(weights=weights, ignored=weights == 0).with_room_for_inverses()
    return members, cold_start(members)
