"""Fit a model."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import equinox as eqx
import numpy as np

from .._backend.arrays import Array, as_jax, xp
from .._backend.choice import is_traced, on_host
from .._backend.compilation import compiled, fetch, program, split_arrays
from .._backend.control import map_in_turn, map_together
from .._backend.precision import LOST_DIGITS, working_dtype
from .._data.arrays import as_array, is_for_accelerator, on_accelerator, require, to_working_precision
from .._data.domain import NONNEGATIVE
from .._data.frames import columns_of, require_same_order
from .._data.names import coefficient_table, in_fitted_order, largest_coefficients
from .._data.status import ConvergenceWarning, PrecisionWarning, Status, first_failure, flag, void_unless_ok, warn
from .._data.stored import replaced
from .._data.types import ArrayLike, JaxFunction, MatrixLike, Numbers
from .._inputs.checks import Data, as_design_matrix, as_offset, checked
from .._inputs.entry import Call, Named, entry_point, result_method
from .._inputs.sizes import is_sparse
from .._inputs.start import with_start
from .._linalg.kernel_features import KernelFeatures
from .._model.baseline import baseline_hazard, checked_strata, log_cumulative_hazard
from .._model.function import frozen
from .._model.kernel import kernel_matrix, kernel_snapshot
from .._model.links import Link, joined, split
from .._model.model import Model, loss_of
from .._model.shared import LogTime
from .._model.targets import is_by_target, of_target
from .diagnosis.case import Case
from .diagnosis.causes import cause_of
from .least_norm import break_l1_ties
from .newton import safe_curvature
from .optimum import solve_from
from .problem import Coordinates, Problem, pose
from .smooth.hessian_free import by_cost

R = TypeVar("R")


class Fit(Named):
    """A fitted model.

    Attributes
    ----------
    coef
        One coefficient per column or, under a kernel, per training row; NaN unless ``status`` is ``OK``. With K
        outputs it is (columns, K).
    intercept
        One per output, and 0 if the model has none.
    status
        A `Status`, as an integer array.
    shared
        The parameters that the rows share, if the loss has any: such as thresholds, a dispersion or a scale.
    columns
        The labels of X's columns, if it was a data frame. `predict` then finds them by name.
    """

    coef: Array
    intercept: Array
    status: Array
    _kernel: JaxFunction | None = None
    _rows: Array | None = None
    _link: Link | None = None
    _has_offset: bool = eqx.field(static=True, default=False)
    shared: Array | None = None
    _baseline: Array | None = None
    _strata: tuple[str, ...] | None = eqx.field(static=True, default=None)
    """The names of the strata, if they are not numbers. ``_baseline`` holds indices into these."""

    @property
    def converged(self) -> Array:
        """Whether ``status`` is ``OK``."""
        return xp.equal(self.status, Status.OK) if is_traced(self.status) else as_jax(np.equal(self.status, Status.OK))

    @result_method
    def predict(self, X: MatrixLike, offset: Numbers | None = None) -> Array:
        """The linear predictions ``X·coef + intercept + offset``, before any link function.

        A fit that was made with an offset needs one: a value per row, or one number such as 0.
        """
        return self._predictions(X, offset)

    @result_method
    def predict_mean(self, X: MatrixLike, offset: Numbers | None = None) -> Array:
        """The predicted means of y: rates, amounts, probabilities of a 1, or a row of class probabilities each."""
        if self._link is None:
            raise ValueError(
                "This fit does not know its loss, as none that alojax 0.2 stored does. Apply the inverse link to the "
                "result of predict, or fit the model again."
            )
        return mean_of(self._link, self._predictions(X, offset), self.shared, self.status.ndim)

    @result_method
    def survival(self, X: MatrixLike, times: Numbers, offset: Numbers | None = None, *, strata: Any = None) -> Array:
        """(rows, times). The chance of no event up to and at each time, under ``Cox`` or ``Weibull``.

        Cox's curves are steps, from Breslow's estimate of the baseline hazard, and stay level after the last event. For
        a single time, the result has one number per row. A fit of ``Cox(strata=True)`` needs the ``strata`` of the
        rows, or one for all.
        """
        if self._baseline is None and not isinstance(self._link, LogTime):
            raise ValueError("survival needs a fit of the loss Cox() or Weibull(). For others, call predict_mean.")
        (times,) = to_working_precision(times=as_array("times", times))
        if times.ndim > 1:
            raise ValueError(f"times has shape {times.shape}, and must be one number or a list of them.")
        require("times", times, NONNEGATIVE, " (never negative)")
        require_same_order(X=X, strata=strata)
        z = self._predictions(X, offset)
        return _survival(z, self.shared, self._baseline, times, checked_strata(strata, self._strata, self._baseline, z))

    def _require_offset(self, offset: Numbers | None) -> None:
        if offset is None and self._has_offset:
            raise ValueError(
                "The model was fitted with an offset, and its predictions need one too. Give offset= for these rows, "
                "or offset=0 to leave it out, as for a rate per unit of exposure."
            )

    def _predictions(self, X: MatrixLike, offset: Numbers | None) -> Array:
        self._require_offset(offset)
        require_same_order(X=X, offset=offset)
        stays = is_for_accelerator(X) and self._rows is None
        X = on_accelerator(X) if stays else as_design_matrix(in_fitted_order(self.columns, X), self._rows is not None)
        columns = self.coef.shape[self.status.ndim] if self._rows is None else self._rows.shape[-1]
        if X.shape[1] != columns:
            raise ValueError(
                f"X has {X.shape[1]} columns, but the model was fitted on {columns}. Give the same columns."
            )
        outputs = self.intercept.shape[-1] if self.intercept.ndim > self.status.ndim else None
        offset = np.zeros((), working_dtype()) if offset is None else as_offset(offset, X.shape[0], outputs)
        X, offset = (
            (X, *to_working_precision(offset=offset))
            if is_sparse(X) or stays
            else to_working_precision(X=X, offset=offset)
        )
        return _predict(replaced(self, columns=None, _link=None), X, offset)

    def _made_by(self, call: Call) -> Self:
        fit = replaced(self, columns=call.columns, _has_offset=call.has_offset, _strata=call.strata)
        if call.model is None:
            return fit
        loss, kernel = loss_of(call.model), call.model.kernel
        if kernel is not None and self._rows is not None:
            kernel = frozen(kernel, kernel_snapshot(kernel, self._rows.shape[-1]))
        link = frozen(loss.link, loss.link.snapshot(self.intercept.shape[self.status.ndim :]))
        return replaced(fit, _link=link, _kernel=kernel)

    def table(self) -> dict[str, np.ndarray]:
        """Each column's label and coefficient, and last the intercept, for ``pandas.DataFrame`` or the like."""
        if self._rows is not None:
            raise ValueError("A kernel fit has a coefficient per training row, and none per column. Read coef.")
        return coefficient_table(self.columns, self.coef, self.intercept)

    def __repr__(self) -> str:
        if not is_single(self):
            return eqx.tree_pformat(self)
        if int(self.status) != Status.OK:
            return f"Fit: failed ({Status(int(self.status)).name})"
        nonzero = np.count_nonzero(np.asarray(self.coef))
        summary = f"Fit: {nonzero} of {self.coef.size} coefficients nonzero"
        summary += f" for {self.intercept.size} outputs" if self.intercept.ndim else f", intercept {self.intercept:.6g}"
        if self.shared is not None:
            summary += f", shared {np.array2string(np.asarray(self.shared), precision=4, threshold=8)}"
        return summary + largest_coefficients(self.columns if self._rows is None else None, self.coef)


@entry_point
def fit(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    start: Fit | None = None,
) -> Fit:
    """Minimize ``Σ weights · loss(y, X·coef + intercept + offset) + penalty(coef)``.

    Works under ``jit``, ``vmap`` and ``grad``. Under an ℓ1 penalty, derivatives hold the support fixed.

    Parameters
    ----------
    X
        (rows, columns): an array, nested lists, a numeric data frame or a SciPy sparse matrix.
    y, weights, offset
        One number per row. Weights are at least 0, and are not normalized. Where one is 0, y may be NaN. The squared
        loss takes a column of y per target. The offset may be one number for all rows, and with several outputs has a
        column for each.
    start
        A `Fit` of any model on these columns, traced or not, at which the solver begins. That changes no convex
        problem's answer, and picks the local minimum of any other. A start that failed is not used.

    Raises
    ------
    ValueError
        For bad input. Traced values cannot be checked, and give the status ``NOT_FINITE`` instead.

    Warns
    -----
    ConvergenceWarning
        If the fit failed, unless the call is traced.
    """
    model, data, _ = checked(model, X, y, weights, offset, in_turn=True)
    model = with_start(model, data, X, start)
    in_turn = is_by_target(model)
    result = joined_fits(for_each_target(fit_checked, model, data)) if in_turn else fit_checked(model, data)
    warn_if_failed(result, case_of(model, data, X))
    return result


@compiled
def fit_checked(model: Model, data: Data) -> Fit:
    """`fit` without its checks and warnings."""
    problem, coordinates = pose(model, data)
    problem = by_cost(problem, model, data)
    solution = solve_from(problem, coordinates.start)
    return as_fit(problem, coordinates, solution.theta, solution.status)


def for_each_target(solve: Callable[[Model, Data], R], model: Model, data: Data) -> R:
    """``solve`` for each target of a model that `is_by_target`, stacked along a leading axis."""
    return map_in_turn(lambda target: solve(of_target(model, target), data.of_target(target)), xp.arange(data.outputs))


def joined_fits(each: Fit) -> Fit:
    """One fit of several outputs, from the stacked fits of `for_each_target`. It fails if any of them did."""
    status = each.status[xp.argmax(each.status != Status.OK)]
    return Fit(void_unless_ok(status, each.coef.T), void_unless_ok(status, each.intercept), xp.asarray(status))


def case_of(model: Model, data: Data, X: MatrixLike) -> Case | None:
    """The input for diagnosing a failure, or None if the targets are too many to examine together."""
    return None if is_by_target(model) else Case(model, data, columns_of(X))


def as_fit(problem: Problem, coordinates: Coordinates, theta: Array, status: Array, ties: bool = True) -> Fit:
    """A `Fit` from a solution in the solver's coordinates. ``ties`` is as in `Options`."""
    if coordinates.features is not None:
        terms = problem.terms(z := problem.predict(theta))
        curvature = problem.diagonals(terms.d).max()
        curvature = safe_curvature(problem, z, terms).mean() if problem.loss.kinked else curvature
        status = first_failure(
            status, flag(~coordinates.features.resolves(problem.strength, curvature), Status.SINGULAR)
        )
    status = flag(~coordinates.valid, Status.NOT_FINITE, status)
    theta = break_l1_ties(problem, theta, status == Status.OK) if ties else theta
    shared, baseline = _beside_coefficients(problem, theta, status)
    theta = void_unless_ok(status, theta).reshape(*problem.offset.shape[1:], problem.design.size)
    found = in_kernel_terms(Fit(*coordinates.coefficients(theta), status), coordinates.features)
    return replaced(found, coef=found.coef.T, shared=shared, _baseline=baseline)


def _beside_coefficients(problem: Problem, theta: Array, status: Array) -> tuple[Array | None, Array | None]:
    """The shared parameters and the baseline hazard, for a loss that has either."""
    if problem.coupling is None:
        return None, None
    z = problem.predict(theta)
    if problem.loss.tie_rule is not None:
        return None, baseline_hazard(problem.loss.spells(problem.y), z, problem.weights)
    _, shared = split(problem.loss.link, problem.joined(z)[0])
    assert shared is not None
    return void_unless_ok(status, shared), None


def in_kernel_terms(fit: Fit, features: KernelFeatures | None) -> Fit:
    """Convert coefficients of a kernel's features to one coefficient per training row. Without a kernel, ``fit``."""
    if features is None:
        return fit
    return Fit(_times(fit.coef, features.mixing), fit.intercept, fit.status, features.kernel, xp.array(features.rows))


_times = compiled(lambda a, b: a @ b)


def _predict(fit: Fit, X: Any, offset: Array) -> Array:
    if fit.status.ndim:
        return _for_each(lambda one: _predict(one, X, offset), fit)
    z = _linear(replaced(fit, _kernel=fit._kernel and kernel_snapshot(fit._kernel, X.shape[1])), X, offset)
    if not on_host():
        return z
    z = fetch(z)
    if fit.coef.dtype == np.float32 and fit._rows is None and _cancels(X, fit.coef, z):
        warn(
            "The terms of these predictions cancel, and the fit holds its coefficients only in float32. Centre X, or "
            "call jax.config.update('jax_enable_x64', True) at start-up.",
            PrecisionWarning,
        )
    return z


def _cancels(X: Any, coef: Array, z: Array) -> bool:
    """Whether the predictions are so much smaller than ``|X|·|coef|`` that they have lost digits."""
    sizes = np.abs(coef)
    return bool(np.any(fetch(_terms(X, sizes)) * LOST_DIGITS > np.abs(z).max(axis=0, initial=0) + sizes.max(initial=0)))


_terms = program(lambda X, sizes: abs(X) @ sizes)


@program
@compiled
def _linear(fit: Fit, X: Any, offset: Array) -> Array:
    z = X @ fit.coef if fit._kernel is None or fit._rows is None else kernel_matrix(fit._kernel, X, fit._rows, fit.coef)
    z += fit.intercept + offset
    return z


def mean_of(link: Link, z: Array, shared: Array | None, stacked_axes: int) -> Array:
    """The means of y at the linear predictions ``z``, which have ``stacked_axes`` leading axes from ``jax.vmap``."""
    if stacked_axes:
        return _for_each(lambda own: mean_of(*own, stacked_axes - 1), (link, z, shared))
    return link.snapshot(z.shape[1:]).mean(joined(link, z, shared))


@compiled
def _survival(z: Array, scale: Array | None, baseline: Array | None, times: Array, strata: Array | None) -> Array:
    if z.ndim > 1:
        return map_together(lambda own: _survival(own[0], own[1], own[2], times, strata), (z, scale, baseline))
    z = z.reshape(z.shape + (1,) * times.ndim)
    if baseline is None:
        assert scale is not None
        logs = xp.where(times > 0, (xp.log(xp.where(times > 0, times, 1)) - z) / scale[0], z - np.inf)
    else:
        logs = z + log_cumulative_hazard(baseline, times, None if strata is None else strata.reshape(z.shape))
    return xp.exp(-xp.exp(logs))


def _for_each(fn: Callable[[R], Array], stacked: R) -> Array:
    """Map ``fn`` over the leading axis that ``jax.vmap`` gave to every array of a result."""
    arrays, layout = split_arrays(stacked)
    return map_together(lambda own: fn(layout.filled(own)), arrays)


def is_single(result: Any) -> bool:
    """Whether a result is one concrete outcome, and not a traced, mapped or differentiated one."""
    if is_traced(result):
        return False
    return eqx.is_array(result.status) and result.status.shape == () and result.status.dtype.kind == "i"


def warn_if_failed(result: Fit, case: Case | None = None) -> None:
    """Warn if a concrete fit failed. The specific cause is diagnosed only if a ``case`` is given."""
    if is_single(result) and int(result.status) != Status.OK:
        warn(cause_of(Status(int(result.status)), case), ConvergenceWarning)
