"""How much ALO may err under ``standardize=True``, for each set of rows. This orders the refits that correct it.

ALO keeps each column's scale from all rows, but an exact refit scales it by the remaining rows. If a set holds much of
a column's variance, the refit's coefficient can be far larger. So the full fit's scales *leak* the held-out rows.
"""

from typing import Any

import numpy as np
import scipy

from ..._backend.arrays import Array, Numeric, median_where, ratio, total, xp
from ..._backend.choice import on_host
from ..._backend.compilation import fetch, program
from ..._inputs.sets import Sets
from ..._inputs.sizes import is_on_accelerator, is_sparse
from ..._linalg.device_design import part_of
from ..._solvers.problem import Problem
from ...penalties._forms import Nonsmooth
from ..scoring import Scorer
from .priority import error_scale

_MATERIAL, _LEAST = 0.8, 1 / 50
"""Let v be the share of a column's variance that is left without a set. The set matters if v is below the first number.
`_growth` raises v to at least the second."""
_RESOLVED = 1e-9
"""A smaller v may be mostly rounding, and is raised to this."""


def gains_of(X: Any, weights: Array, sets: Sets, fraction: Array, scale: Numeric = 1.0) -> Any:
    """(rows, columns): each entry of ``X / scale``, centred, times the `_growth` of its column without its set.

    So ``gains @ coef`` estimates how far new scales move each held-out prediction. Outside a transformation the result
    is a sparse matrix, and only those columns of a dense X are read in which a set may matter.
    """
    shares = weights / total(weights)
    leaving, scale = shares * (fraction if sets.single else 1), xp.broadcast_to(scale, X.shape[1:])
    if not on_host():
        return _dense_gains(X / scale, shares, leaving, sets)
    if is_sparse(X):
        return _sparse_gains(X / scale, shares, leaving, sets)
    # A set's squares are at most its share of the weight times its column's largest square.
    worst = sets.sum_absent(leaving).max()
    index = np.flatnonzero(_may_count(worst * (fetch(_extents(X, shares)) / scale) ** 2, 1 - worst))
    columns = part_of(X, index, axis=1) if is_on_accelerator(X) else X[:, index]
    found = _sparse_gains(columns / scale[index], shares, leaving, sets)
    return scipy.sparse.csr_array((found.data, index[found.indices], found.indptr), X.shape)


@program
def _extents(X: Array, shares: Array) -> Array:
    """Each column's greatest distance from its mean."""
    means = shares @ X.astype(shares.dtype, copy=False)
    return xp.maximum(X.max(axis=0) - means, means - X.min(axis=0))


def _may_count(squares: Any, remaining: Array) -> Any:
    """Whether a set with these weighted ``squares`` of a scaled column could leave a variance below `_MATERIAL`.

    ``remaining`` is the share of the weight that it leaves. The move of the mean is bounded by Cauchy's inequality.
    """
    return squares * (1 / remaining / (1 - _MATERIAL * remaining)) > 1


def leaked_changes(
    problem: Problem, scorer: Scorer, gains: Any, coef: Array, predictions: Array
) -> tuple[Array, Array]:
    """The larger change in each row's metric if its prediction moves up or down by its `_shifts`.

    The second result is that change capped at the `error_scale`, which is the row's exposure. ``coef`` is for the
    scaled columns.
    """
    before, shifts = scorer.values(predictions), problem.padded(_shifts(problem, gains, coef, predictions))
    ends = scorer.terms(xp.stack([predictions + shifts, predictions - shifts]), slopes=False, stacked=True)[0]
    changes = xp.nan_to_num(xp.maximum(xp.abs(ends[0] - before), xp.abs(ends[1] - before)), nan=np.inf)
    return changes, xp.minimum(changes, error_scale(problem, scorer, before))


def _growth(squares: Array, sums: Array, remaining: Array, varies: Array) -> Array:
    """The relative growth of a coefficient if leaving out a set lowers its column's variance from 1 to v.

    It grows by the factor 1/v if the penalty alone sets it, and by 1/√v if it keeps its standardized size. The set
    holds these weighted ``squares`` and ``sums`` of the centred column, and leaves this share of the weight. Unless the
    column still ``varies``, it has no coefficient at any scale.
    """
    variance = (1 - squares) / remaining - (sums / remaining) ** 2
    factor = xp.maximum(1 / xp.maximum(variance, _LEAST), xp.maximum(variance, _RESOLVED) ** -0.5)
    return xp.where(varies & (variance < _MATERIAL), factor - 1, 0)


def _unusual(X: Array, centred: Array, shares: Array) -> Array:
    """1 at each entry of positive weight that differs from the entry nearest its column's mean, and 0 elsewhere.

    A set that holds all of those leaves the column constant. This test is exact, where a variance would leave rounding.
    """
    counted = shares[:, None] > 0
    central = xp.argmin(xp.where(counted, xp.abs(centred), np.inf), axis=0)
    return 1.0 * (counted & (X[central, xp.arange(X.shape[1])] != X))


def _dense_gains(X: Array, shares: Array, leaving: Array, sets: Sets) -> Array:
    """`gains_of` under a transformation. ``leaving`` is the share of the weight that leaves with each row."""
    centred = X - shares @ X
    unusual = _unusual(X, centred, shares)
    squares, sums = (sets.sum_absent(leaving[:, None] * each) for each in (centred**2, centred))
    varies = sets.sum_absent((leaving == shares)[:, None] * unusual) < total(unusual.T)
    return sets.to_rows(_growth(squares, sums, 1 - sets.sum_absent(leaving)[:, None], varies)) * centred


def _sparse_gains(X: Any, shares: Array, leaving: Array, sets: Sets) -> Any:
    """`gains_of` as a sparse matrix. Of a sparse X, only the stored entries count."""
    if is_sparse(X):
        X = scipy.sparse.csr_array(X)
        centred = scipy.sparse.csr_array((X.data - (shares @ X)[X.indices], X.indices, X.indptr), X.shape)
    else:
        centred = X - shares @ X
    members = _membership(sets)
    by_set = members * leaving
    remaining, squares = 1 - by_set.sum(axis=1), by_set @ (centred * centred)
    index, columns = _may_count(squares, remaining[:, None]).nonzero()
    if not len(index):
        return scipy.sparse.csr_array(X.shape)
    unusual = (X != 0) * (1.0 * (shares[:, None] > 0)) if is_sparse(X) else _unusual(X, centred, shares)
    varies = (members * (leaving == shares) @ unusual)[index, columns] < unusual.sum(axis=0)[columns]
    growth = _growth(squares[index, columns], (by_set @ centred)[index, columns], remaining[index], varies)
    growth = scipy.sparse.csr_array((growth, (index, columns)), (sets.count, X.shape[1]))
    return scipy.sparse.csr_array(growth[np.asarray(sets.labels)] * centred)


def _membership(sets: Sets) -> Any:
    """A sparse (sets, rows) matrix, which is 1 where a row leaves with a set."""
    rows = len(sets.labels)
    buckets = [np.asarray(bucket) for bucket in sets.members] or [np.arange(rows)[:, None]]
    listed = np.concatenate([bucket.ravel() for bucket in buckets])
    starts = np.cumsum([0, *(bucket.shape[1] for bucket in buckets for _ in bucket)])
    return scipy.sparse.csr_array((np.ones(len(listed)), listed, starts), (sets.count, rows + 1))[:, :rows]


def _shifts(problem: Problem, gains: Any, coef: Array, predictions: Array) -> Array:
    """How far each prediction may move if the columns are scaled anew.

    An inactive column may then enter. Its coefficient is taken to be the median size of the active ones or, if there
    are none, about one standard error.
    """
    each = coef.reshape(len(coef), -1)
    if isinstance(problem.form, Nonsmooth):
        _, g, d = problem.terms(problem.linear(xp.nan_to_num(predictions)))
        gradient = problem.transposed_times(g).reshape(-1, problem.design.size)[:, : len(coef)].T
        noise = ratio(xp.sqrt(total(g.ravel() ** 2)), total(xp.abs(problem.diagonals(d)).ravel()))
        each = xp.where(each != 0, each, -xp.sign(gradient) * median_where(each != 0, xp.abs(each), noise))
    # Sum absolute values over columns, but keep each output's sign, since a softmax ignores a common shift.
    return xp.copysign(abs(gains) @ xp.abs(each), gains @ each).reshape(-1, *coef.shape[1:])
