"""The `Landmarks` of a problem: where its search starts, and between which strengths its fit changes.

They come from each column's gradient or curvature at the null model, divided by its penalty. So they scale with the
units of X and y. A sparse penalty's *top strength* is the least at which the fit is the null model.
"""

import numpy as np

from ..._backend.arrays import Array, greatest_of_each, ratio, total, totals, xp
from ..._backend.compilation import fetch
from ..._backend.precision import by_precision, working_dtype
from ..._data.status import ReliabilityWarning, warn
from ..._linalg.factor import by_cholesky, directions
from ..._solvers.batched.batch import Batch
from ..._solvers.hessian import loss_diagonal
from ..._solvers.newton import cold_start, point_at, safe_curvature
from ..._solvers.nonconvex.continuation import follow_path
from ..._solvers.problem import Problem
from ...penalties._forms import L1, Structured, coefficients_of
from .sweeps import Sweep

_MOST_INFLATION = 5e4
"""A search in float32 reaches every direction if no column's variance inflation factor is greater."""


def has_top_strength(problem: Problem) -> bool:
    """Whether the penalty has a kink that keeps the fit constant above some strength."""
    if problem.nonconvex:
        return True
    if isinstance(problem.form, Structured):
        return bool(_of_structured(problem)[0] < np.inf)
    return isinstance(problem.form, L1) and bool(problem.form.l1.any())


def is_dominated(problem: Problem) -> bool:
    """Whether a few rows make up the null model's loss, as with huge counts."""
    return bool(_has_few_rows(problem.slopes(problem.predict(cold_start(problem))).ravel()))


def measure(problem: Problem, sweep: Sweep) -> Array:
    """The four `Landmarks` of one problem."""
    if problem.nonconvex:
        marks = _of_nonconvex(problem)
    elif not has_top_strength(problem):
        marks = smooth_landmarks(problem)
    elif isinstance(problem.form, Structured):
        marks = _of_structured(problem)
    else:
        # At a practically infinite strength, only the unpenalized columns are fitted.
        null = sweep.at(np.array([by_precision(1e280, 1e28)])).batch.rows.fitted[0]
        marks = _of_sparse(problem, *_gradients(problem, problem.linear(null)))
    return _lowered(marks, np.array(is_dominated(problem)))


def smooth_landmarks(problem: Problem) -> Array:
    """`measure` for a penalty that has no top strength."""
    return of_smooth(problem, *_curvatures(problem))


def batch_landmarks(batch: Batch, cold_starts: Array, measured: tuple[Array, ...]) -> np.ndarray:
    """(members, 4): the `Landmarks` of a batch, from the results of `by_column`. An ℓ1 start is only near the top."""
    form, (dominated, *columns) = fetch(batch.form), fetch(measured)
    if isinstance(form, L1):
        return _lowered(_of_sparse(batch.replace(form=form), *columns), dominated)
    curvature, rows = columns
    return _lowered(of_smooth(batch, curvature, form.diagonal(cold_starts[0]), rows), dominated)


def by_column(batch: Batch, cold_starts: Array) -> tuple[Array, ...]:
    """The sums over the rows that `batch_landmarks` needs. This part runs on the device."""
    z = batch.predict(cold_starts)
    dominated = _has_few_rows(batch.slopes(z))
    if isinstance(batch.form, L1):
        return dominated, *_gradients(batch, z)
    return dominated, batch.design.squares(safe_curvature(batch, z, batch.terms(z))), total(1 * (batch.weights > 0))


def _has_few_rows(slopes: Array) -> Array:
    """Whether the effective number of rows, (Σ g²)² / Σ g⁴ over the last axis, is below 4."""
    squares = ratio(slopes, greatest_of_each(xp.abs(slopes))[..., None]) ** 2
    second, fourth = totals(squares, squares**2)
    return second**2 < 4 * fourth


def _lowered(marks: Array, dominated: Array) -> np.ndarray:
    """Lower the weak landmark if a few rows dominate the loss, since the others are fitted only far below it."""
    return np.asarray(marks) * np.where(dominated[..., None], [1, 1, by_precision(1e-4, 1e-1), 1], 1)


def _of_structured(problem: Problem) -> Array:
    """For a penalty R with a prox.

    The start is ``1.5·‖g‖² / R(±g)`` for the gradient g, or infinity if R is a constraint.
    """
    assert isinstance(problem.form, Structured)
    gradients = problem.transposed_times(problem.slopes(problem.predict(cold_start(problem))))
    own = coefficients_of(gradients, problem.form.columns, problem.outputs)
    sizes = (problem.form.term.value(problem.form.arguments(each)) for each in (gradients, -gradients))
    guess = 1.5 * xp.sum(own**2) / xp.maximum(*sizes)
    start = xp.where(guess > 0, guess, xp.inf)
    return xp.array([start, start, 1e-4 * start, _full_df(problem)])


def _of_nonconvex(problem: Problem) -> Array:
    """For a concave penalty. The search starts above the top strength, where no column enters a refit either."""
    top = float(follow_path(problem.replace(strength=xp.asarray(1e90)), cold_start(problem)).top)
    if not 0 < top < np.inf:  # No column can enter.
        return xp.array([1.0, 1.0, 1.0, 0.0])
    return xp.array([1.25 * top, top, 1e-5 * top, _full_df(problem)])


def _full_df(problem: Problem) -> Array:
    rank = xp.minimum(problem.coordinates, xp.count_nonzero(problem.weights) * (problem.outputs or 1))
    return rank + _beside_columns(problem)


def _gradients(problem: Problem, z: Array) -> tuple[Array, Array, Array]:
    """At the null model's ``z``: each column's gradient, its variance if there is no signal, and the number of rows."""
    g = problem.slopes(z)
    return problem.transposed_times(g), problem.design.squares(g**2), total(1 * (problem.weights > 0))


def _of_sparse(problem: Problem, gradient: Array, variance: Array, rows: Array) -> np.ndarray:
    """For an ℓ1 penalty, from the `_gradients`. The start is the top strength, ``max |gradientⱼ| / l1ⱼ``."""
    assert isinstance(problem.form, L1)
    start = np.nanmax(_ratios(np.abs(gradient), problem.form.l1), axis=-1) * (1 + by_precision(1e-9, 1e-5))
    weak = 1e-3 * np.minimum(start, np.nanmin(_ratios(np.sqrt(variance), problem.form.l1), axis=-1))
    rank = np.minimum(rows, np.count_nonzero(variance, axis=-1))
    return np.stack([start, start, weak, rank + _beside_columns(problem)], axis=-1)


def of_smooth(problem: Problem, curvature: Array, penalty: Array, rows: Array) -> np.ndarray:
    """For a smooth penalty, from the `_curvatures`. The start is the geometric mean of ``curvatureⱼ / penaltyⱼ``."""
    outputs = 1 if problem.shares_factor else problem.outputs or 1
    rank = np.minimum(rows, np.count_nonzero(curvature, axis=-1) // outputs)
    ratios = _ratios(curvature, penalty)
    middle, weak = np.exp(np.nanmean(np.log(ratios), axis=-1)), np.nanmin(ratios, axis=-1) * by_precision(1e-7, 1e-3)
    full_df = rank * (outputs - problem.loss.shift_invariant) + _beside_columns(problem)
    return np.stack([middle, np.nansum(ratios, axis=-1), weak, full_df], axis=-1)


def _beside_columns(problem: Problem) -> int:
    """The degrees of freedom of any shared parameters, less 1 if the loss has no intercept to fit."""
    return 0 if problem.coupling is None else problem.loss.shared_count - problem.coupling.centres


def _ratios(gradients: Array, penalties: Array) -> Array:
    """``gradients / penalties``, with NaN unless both are positive and finite. A last entry is 1 if all are NaN."""
    usable = (gradients > 0) & (penalties > 0) & np.isfinite(gradients) & np.isfinite(penalties)
    stand_in = np.where(usable.any(axis=-1, keepdims=True), np.nan, 1.0)
    return np.concatenate([np.where(usable, gradients / penalties, np.nan), stand_in], axis=-1)


def _curvatures(problem: Problem) -> tuple[Array, Array, Array]:
    """The diagonals of the loss's Hessian at the null model, and of the penalty's at coefficients of a likely size.

    Also how many rows have weight.
    """
    problem = problem.first_output() if problem.shares_factor else problem
    _, z, terms = point_at(problem, cold_start(problem))
    d = safe_curvature(problem, z, terms)
    curvature = loss_diagonal(problem, d)
    likely = xp.where(curvature > 0, xp.abs(terms.g).sum() / xp.sqrt(xp.abs(d).sum() * curvature), 1)
    penalty = problem.form.diagonal(likely)
    if not problem.form.quadratic:
        # Where the penalty is linear its curvature is 0, so use the secant |slope| / |coefficient| if larger.
        penalty = xp.fmax(penalty, xp.abs(problem.form.gradient(likely)) / likely)
    return curvature, penalty, total(1 * (problem.weights > 0))


def warn_if_out_of_reach(problem: Problem, df: Array) -> None:
    """Warn if a search in float32, whose fits had these ``df``, never reached the rank of a nearly collinear X.

    A direction whose curvature is a share c of its columns' is fitted only at strengths below about c times that
    curvature. If c is tiny, a walk in float32 ends some decades above that, since the fits there fail or look alike.
    Exact dependence, as of one-hot columns, is harmless.
    """
    design, weights = problem.design, problem.weights
    if working_dtype() != np.float32 or problem.interpolates or design.size >= design.rows:
        return
    gram = design.gram(weights)
    if by_cholesky(gram, 1.0)[1] < _MOST_INFLATION:
        return
    found = directions(gram, lambda basis: design.in_basis(basis).gram(weights))
    inflation = np.sum((found.basis[found.kept] / found.scale) ** 2, axis=0).max(initial=1)
    reached = np.nanmax(np.asarray(df), initial=0) / ((problem.outputs or 1) - problem.loss.shift_invariant)
    if inflation >= _MOST_INFLATION and reached < np.count_nonzero(found.kept) - 0.5:
        warn(
            f"The columns of X are so nearly dependent (a variance inflation of {inflation:.0e}) that this device, "
            "which has only float32, could not try the weakest penalties. One of those may be far better. Pass X as a "
            "NumPy array with ALOJAX_STRATEGY=serial, which searches on the CPU in float64.",
            ReliabilityWarning,
        )
