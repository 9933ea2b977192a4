"""Fit a model."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import as_matrix, to_working_precision
from .._batch import is_traced
from .._entry import Call, Named, entry_point
from .._expansion import Expansion, kernel_matrix
from .._frames import require_same_order
from .._inputs import Data, as_offset, checked
from .._links import Link
from .._matrix_free import checked_matrix, is_matrix_free, is_sparse
from .._model import Model
from .._names import coefficient_table, in_fitted_order, largest
from .._precision import compiled, working_dtype
from .._problem import Frame, Problem, pose
from .._shards import on_automatic_axes
from .._status import ConvergenceWarning, Status, first_failure, flag, void_unless_ok, warn
from .matrix_free import fit_hosted, predict_sparse
from .newton import safe_curvature
from .optimum import solve

_FAILURES = {
    Status.NOT_CONVERGED: (
        "The fit did not converge. The objective may have no minimum (separable classes, or a category with no "
        "counts): add or strengthen a penalty. Or y has only one class. Or your own loss or penalty has a kink, as "
        "abs does: give it to Custom with a prox. Or, under a structured penalty, the columns are nearly collinear or "
        "more than 4096 are nonzero: strengthen it, or add a ridge."
    ),
    Status.SINGULAR: (
        "The fit is not determined to three digits. Columns are nearly collinear or far apart in scale, or the "
        "objective is flat at the solution, or a kernel is too smooth for so weak a penalty. "
        "Add or strengthen a ridge penalty, or rescale the columns."
    ),
    Status.NOT_FINITE: (
        "The loss or penalty, or a derivative of it, is NaN or infinite. Check it at predictions near 0 and near y, "
        "and for overflow; write log(1 + exp(z)) as jnp.logaddexp(0, z), for example. If it has a kink, as a norm "
        "does at 0, give it to Custom with a prox."
    ),
}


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
    columns
        The labels of X's columns, if it was a data frame. `predict` then finds them by name.
    """

    coef: Array
    intercept: Array
    status: Array
    _kernel: Callable[..., Any] | None = None
    _rows: Array | None = None
    _link: Link | None = None
    _has_offset: bool = eqx.field(static=True, default=False)

    @property
    def converged(self) -> Array:
        """Whether ``status`` is ``OK``."""
        return self.status == Status.OK

    @on_automatic_axes
    def predict(self, X: Any, offset: Any = None) -> Array:
        """The linear predictions ``X·coef + intercept + offset``, before any link function.

        A fit that was made with an offset needs one: a value per row, or one number such as 0.
        """
        if offset is None and self._has_offset:
            raise ValueError(
                "The model was fitted with an offset, and its predictions need one too. Give offset= for these rows, "
                "or offset=0 to leave it out, as for a rate per unit of exposure."
            )
        require_same_order(X=X, offset=offset)
        X = checked_matrix(X) if is_sparse(X) else as_matrix(in_fitted_order(self.columns, X))
        columns = self.coef.shape[self.status.ndim] if self._rows is None else self._rows.shape[-1]
        if X.shape[1] != columns:
            raise ValueError(
                f"X has {X.shape[1]} columns, but the model was fitted on {columns}. Give the same columns."
            )
        outputs = self.intercept.shape[-1] if self.intercept.ndim > self.status.ndim else None
        offset = as_offset(offset, X.shape[0], outputs)
        if is_sparse(X):
            return predict_sparse(self, X, *to_working_precision(offset=offset))
        return _predict(self._made_by(Call()), *to_working_precision(X=X, offset=offset))

    def predict_mean(self, X: Any, offset: Any = None) -> Array:
        """The predicted means of y: rates, amounts, probabilities of a 1, or a row of class probabilities each."""
        if self._link is None:
            raise ValueError(
                "This fit does not know its loss, as none that alojax 0.2 stored does. Apply the inverse link to the "
                "result of predict, or fit the model again."
            )
        return _mean(self._link, self.predict(X, offset), self.status.ndim)

    def _made_by(self, call: Call) -> Self:
        link = None if call.loss is None else call.loss.link
        return dataclasses.replace(self, columns=call.columns, _link=link, _has_offset=call.has_offset)

    def table(self) -> dict[str, np.ndarray]:
        """Each column's label and coefficient, for ``pandas.DataFrame`` or the like."""
        if self._rows is not None:
            raise ValueError("A kernel fit has a coefficient per training row, and none per column. Read coef.")
        return coefficient_table(self.columns, self.coef)

    def __repr__(self) -> str:
        if not is_single(self):
            return eqx.tree_pformat(self)
        if self.status != Status.OK:
            return f"Fit: failed ({Status(int(self.status)).name})"
        nonzero = np.count_nonzero(self.coef)
        summary = f"Fit: {nonzero} of {self.coef.size} coefficients nonzero"
        summary += f" for {self.intercept.size} outputs" if self.intercept.ndim else f", intercept {self.intercept:.6g}"
        return summary + largest(self.columns if self._rows is None else None, self.coef)


@entry_point
def fit(model: Model, X: Any, y: Any, *, weights: Any = None, offset: Any = None) -> Fit:
    """Minimize ``Σ weights · loss(y, X·coef + intercept + offset) + penalty(coef)``.

    Works under ``jit``, ``vmap`` and ``grad``. Under an ℓ1 penalty, derivatives hold the support fixed.

    Parameters
    ----------
    X
        (rows, columns): an array, nested lists, a numeric data frame or a SciPy sparse matrix.
    y, weights, offset
        One number per row. Weights are at least 0, and are not normalized. The squared loss takes a column of y per
        target. The offset may be one number for all rows, and with several outputs has a column for each.

    Raises
    ------
    ValueError
        For bad input. Traced values cannot be checked, and give the status ``NOT_FINITE`` instead.

    Warns
    -----
    ConvergenceWarning
        If the fit failed, unless the call is traced.
    """
    if is_matrix_free(model, X, y, weights, offset):
        result = Fit(*fit_hosted(model, X, y, weights, offset))
    else:
        result = fit_checked(model, checked(model, X, y, weights, offset))
    warn_if_failed(result)
    return result


@compiled
def fit_checked(model: Model, data: Data) -> Fit:
    """`fit` without its checks and warnings."""
    problem, frame = pose(model, data)
    solution = solve(problem, lambda optimum: None)
    return as_fit(problem, frame, solution.theta, solution.status)


def as_fit(problem: Problem, frame: Frame, theta: Array, status: Array) -> Fit:
    """A solution in the user's terms."""
    if frame.expansion is not None:
        z = problem.predict(theta)
        g, d = problem.derivatives(z)
        curvature = safe_curvature(problem, z, g, d).mean() if problem.loss.kinked else d.max()
        resolved = frame.expansion.resolves(problem.strength, curvature)
        status = first_failure(status, flag(~resolved, Status.SINGULAR))
    status = flag(~frame.valid, Status.NOT_FINITE, status)
    theta = void_unless_ok(status, theta).reshape(*problem.offset.shape[1:], len(problem.design))
    found = on_rows(Fit(*frame.coefficients(theta), status), frame.expansion)
    return dataclasses.replace(found, coef=found.coef.T)


def on_rows(fit: Fit, expansion: Expansion | None) -> Fit:
    """From a fit on a kernel's features, if there is one, to a fit that can predict new rows."""
    if expansion is None:
        return fit
    coef = jnp.matmul(fit.coef, expansion.mixing, precision="highest")
    return Fit(coef, fit.intercept, fit.status, expansion.kernel, expansion.rows)


@compiled
def _predict(fit: Fit, X: Array, offset: Array) -> Array:
    if fit.status.ndim:
        return eqx.filter_vmap(_predict, in_axes=(eqx.if_array(0), None, None))(fit, X, offset)
    columns = X if fit._kernel is None or fit._rows is None else kernel_matrix(fit._kernel, X, fit._rows)
    return columns @ fit.coef + fit.intercept + offset


@compiled
def _mean(link: Link, z: Array, stacked_axes: int) -> Array:
    if not stacked_axes:
        return link.mean(z)
    return eqx.filter_vmap(_mean)(link, z, stacked_axes - 1)


def is_single(result: Any) -> bool:
    """Whether a result is one concrete outcome, and not a traced, mapped or differentiated one."""
    if is_traced(result):
        return False
    return eqx.is_array(result.status) and result.status.shape == () and result.status.dtype.kind == "i"


def cause_of(status: Status) -> str:
    """Why a fit may have failed, and what to try."""
    single = " Float64 may help: jax.config.update('jax_enable_x64', True)." * (working_dtype() == np.float32)
    return _FAILURES[status] + single


def warn_if_failed(result: Fit) -> None:
    """Say why a concrete fit failed."""
    if is_single(result) and int(result.status) != Status.OK:
        warn(cause_of(Status(int(result.status))), ConvergenceWarning)
