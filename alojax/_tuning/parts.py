"""The strength and the degrees of freedom of each part of a sum of penalties, as in an additive model's summary.

With ``G`` the inverse Hessian, a column has the degrees of freedom on the diagonal of ``G·XᵀDX`` (Hastie and Tibshirani
1990). Over all columns and the intercept they sum to the leverages.
"""

import numpy as np

from .._backend.arrays import Array, Index
from .._backend.control import in_chunks
from .._backend.memory import CHUNK_NUMBERS
from .._backend.precision import in_float64
from .._backend.sharding import is_sharded
from .._cv.estimator import Estimator
from .._data.frames import columns_of
from .._data.names import Columns
from .._data.status import Status
from .._data.stored import replaced
from .._data.types import ArrayLike, MatrixLike
from .._inputs.sizes import ALWAYS_FACTORED
from .._model.targets import is_by_target
from .._solvers.local_model import LocalModel
from .._solvers.optimum import solve
from .._solvers.options import Options
from .._solvers.prepared import Prepared, prepare
from ..penalties._base import Penalty
from ..penalties._forms import L1, Dense, Diagonal, Structured
from ..penalties._separable import Separable
from ..penalties._weakly_convex import WeaklyConvex
from .tuned import Tuned

_EXACT = Options(exact=True)
_LISTED = 3


def with_parts(tuned: Tuned, estimator: Estimator, X: MatrixLike, y: ArrayLike) -> Tuned:
    """The result with its table `Tuned.parts`, if at least two parts of the penalty have a strength."""
    penalty = tuned.model.penalty
    if penalty is None or sum(part.has_strength for part in penalty.summands) < 2 or tuned.fit.status != Status.OK:
        return tuned
    columns = len(tuned.fit.coef)
    df: Array = np.full(columns, np.nan)
    if columns <= ALWAYS_FACTORED and not is_sharded(X) and not is_by_target(tuned.model):
        model, data, _ = in_float64(estimator.checked(tuned.model, X, y))
        df = _by_column(prepare(model, data, _EXACT))[:columns]
    penalty = in_float64(penalty)
    parts = [(part, _penalized_by(part, columns)) for part in penalty.summands if part.has_strength]
    table = {
        "part": np.array([_describe(part, index, columns, columns_of(X)) for part, index in parts]),
        "strength": np.array([penalty.strength * part.strength for part, _ in parts]),
        "df": np.array([df[index].sum() for _, index in parts]),
    }
    return replaced(tuned, parts=table)


def _by_column(prepared: Prepared) -> Array:
    """Each column's degrees of freedom, or NaN if the outputs are coupled."""
    problem, design, space = prepared.problem, prepared.given.design, prepared.space
    if problem.couples_outputs:
        return np.full(design.size, np.nan)

    def read(local: LocalModel) -> Array:
        def of_chunk(chunk: Index) -> Array:
            units = np.eye(design.size)[chunk]
            restricted = local.restrict(units if space is None else space.restrict(units))
            moves = local.move(local.solve(local.factor.whiten(restricted)))
            return np.vecdot(local.problem.curvature_times(local.d, moves), design.times(units))

        return in_chunks(of_chunk, design.size, max(CHUNK_NUMBERS // design.rows, 1))

    found = solve(problem.first_output() if problem.shares_factor else problem, read, options=_EXACT)
    return np.where(found.status == Status.OK, found.reading, np.nan)


def _penalized_by(part: Penalty, columns: int) -> np.ndarray:
    """The indices of the columns that a part of the penalty acts on."""
    if isinstance(part, Separable) and part.by_output:
        part = replaced(part, factors=np.sum(np.asarray(part.factors), axis=1))
    form, sizes = part.form(columns, intercept=False), np.ones(columns)
    form = form.rest if isinstance(form, WeaklyConvex) else form
    if isinstance(form, Diagonal | Dense):
        sizes = np.asarray(form.diagonal(sizes))
    elif isinstance(form, L1):
        sizes = np.asarray(form.l1 + form.rest.l2)
    elif isinstance(form, Structured) and form.matrix is not None:
        sizes = np.abs(form.matrix).sum(axis=0)
    return np.flatnonzero(sizes)


def _describe(part: Penalty, index: np.ndarray, columns: int, labels: Columns | None) -> str:
    """Such as ``Quadratic on 10 columns, age_0 to age_9``. Columns that are not adjacent are listed."""
    if len(index) in (0, columns):
        return type(part).__name__
    names = [str(at if labels is None else labels[at]) for at in index]
    if len(names) == 1:
        return f"{type(part).__name__} on column {names[0]}"
    counted = f"{type(part).__name__} on {len(names)} columns"
    if np.ptp(index) == len(index) - 1:
        return f"{counted}, {names[0]} to {names[-1]}"
    return f"{counted}: {', '.join(names[:_LISTED] + ['…'] * (len(names) > _LISTED))}"
