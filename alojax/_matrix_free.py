"""Which calls leave X where it is on the host, and the problem that they then solve."""

from typing import Any, NamedTuple

import numpy as np
import scipy  # its sparse, which is slow to import, loads on first use

from ._arrays import as_matrix
from ._batch import batches_models, is_traced, on_host
from ._inputs import Data, checked
from ._memory import describe, host_memory, shortfall
from ._model import Model, loss_of
from ._operator import Operator, as_operator
from ._precision import compiled, working_dtype
from ._problem import Frame, Problem, pose
from .penalties import ElasticNet, Lasso, Ridge
from .penalties._base import Sparse

FACTORED = 2000
"""A Hessian is factored if its coordinates or the rows are at most this many. Otherwise leverages are randomized."""
_TALL = 2**26
"""On a CPU, an X of this many entries and few columns is not copied, which costs no accuracy."""


class Hosted(NamedTuple):
    """A problem whose design is an `Operator`.

    Attributes
    ----------
    l1, l2
        The penalty's factors at strength 1.
    """

    problem: Problem
    frame: Frame
    l1: np.ndarray
    l2: np.ndarray

    @property
    def design(self) -> Operator:
        design: Any = self.problem.design
        return design

    def at(self, strength: Any) -> "Hosted":
        return self._replace(problem=self.problem.replace(strength=np.asarray(strength, working_dtype())))


def is_sparse(X: Any) -> bool:
    return hasattr(X, "tocsc")


def is_matrix_free(model: Any, X: Any, y: Any, *others: Any) -> bool:
    """Whether X is sparse, or is an array that is better not copied. ``others`` are the call's other arrays."""
    if not isinstance(model, Model):
        return False
    if is_sparse(X):
        return True
    if type(X) is not np.ndarray or X.ndim != 2 or X.dtype != np.float64 or working_dtype() != np.float64:
        return False
    tall = X.size >= _TALL and X.shape[1] < FACTORED and not batches_models()
    if not (tall or shortfall(X, 5 * X.shape[1] + 16, 10 * min(X.shape) ** 2)):
        return False
    return _unsupported(model, y, others) is None and X.nbytes + _bytes_needed(model, X) <= host_memory()


def checked_matrix(X: Any) -> Any:
    """A sparse matrix in canonical CSC form, or an array, in float64 and checked to be finite."""
    if X.ndim != 2:
        raise ValueError(f"X has shape {X.shape}, and must have shape (rows, columns). Use X.reshape(-1, 1).")
    if X.dtype.kind not in "biuf":
        raise ValueError(f"X holds {X.dtype}, and must hold real numbers. Encode it as numbers.")
    if is_sparse(X):
        X = scipy.sparse.csc_array(X, dtype=np.float64, copy=True)
        X.sum_duplicates()
    values = X.data if is_sparse(X) else X
    if not np.isfinite(values.min(initial=0) + values.max(initial=0)):
        first = np.argmin(np.isfinite(values))
        row, column = (axis[first] for axis in X.tocoo().coords) if is_sparse(X) else np.unravel_index(first, X.shape)
        raise ValueError(
            f"X must be finite, but got {values.flat[first]:g} at row {row}, column {column}. "
            "Drop or impute the missing (NaN) and infinite values."
        )
    return X


def checked_rows(model: Model, X: Any, y: Any, weights: Any, offset: Any, metric: Any = None) -> Data:
    """`checked`, with an X that stays on the host."""
    X = X if is_sparse(X) or is_traced(X) else np.asarray(as_matrix(X), np.float64)
    stand_in = np.zeros((X.shape[0], min(X.shape[-1], 1)), working_dtype())
    if isinstance(model, Model) and (lack := _unsupported(model, y, (X, weights, offset))):
        raise ValueError(f"A sparse X, or probes, cannot go with {lack}. Pass a dense X, such as X.toarray(), alone.")
    data = checked(model, stand_in, y, weights, offset, metric)
    if X.ndim == 2 and (lack := describe(_bytes_needed(model, X), host_memory())):
        raise ValueError(f"X of shape {X.shape} needs {lack}. Use fewer rows or columns.")
    return Data(checked_matrix(X), *data[1:])


def host(model: Model, data: Data) -> Hosted:
    """Join a model to data from `checked_rows`."""
    no_columns: Any = np.zeros((len(data.y), 0), working_dtype())
    rows, form = _pose_rows(model, data._replace(X=no_columns), data.X.shape[1])
    design, shift = as_operator(data.X, np.asarray(data.weights, np.float64), model.intercept)
    frame = Frame(np.asarray(shift + design.centre[:-1]) if model.intercept else None, np.array(True), None)  # type: ignore[arg-type]
    assert model.penalty is not None
    problem = on_host(rows.replace(form=form, strength=model.penalty.strength)).replace(design=design)
    l1, l2 = (form.l1, form.ridge.l2) if isinstance(form, Sparse) else (np.zeros(len(design)), form.l2)
    return Hosted(problem, frame, np.asarray(l1, np.float64), np.asarray(l2, np.float64))


@compiled
def _pose_rows(model: Model, data: Data, columns: int) -> tuple[Problem, Any]:
    assert model.penalty is not None
    problem, _ = pose(Model(model.loss, intercept=model.intercept), data)
    return problem, model.penalty.form(columns, model.intercept)


def _unsupported(model: Model, y: Any, others: Any) -> str | None:
    loss = loss_of(model)
    if is_traced((model, y, others)):
        return "jit, vmap or grad, since the work is done on the host"
    if model.kernel is not None:
        return "a kernel"
    if not isinstance(model.penalty, Ridge | Lasso | ElasticNet):
        name = "no penalty" if model.penalty is None else type(model.penalty).__name__
        return f"{name}, but only with Ridge, Lasso or ElasticNet"
    if loss.kinked or loss.outputs is not None:
        return f"the loss {type(loss).__name__}, but only with a smooth loss of one output"
    return "several targets" if np.shape(y)[1:] not in ((), (1,)) else None


def _bytes_needed(model: Model, X: Any) -> int:
    """Copies of X or of its active columns, blocks of probes, and the largest factor."""
    rows, columns = X.shape
    entries = 8 * X.nnz if is_sparse(X) else X.size * (1 if isinstance(model.penalty, Ridge) else 2)
    side = min(rows, columns, FACTORED)
    return 8 * (entries + (24 if side < FACTORED else 100) * (rows + columns) + 8 * side**2)
