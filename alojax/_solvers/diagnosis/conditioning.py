"""Causes of failure in ill-conditioning, or in a flat or unbounded objective."""

import numpy as np

from ..._backend.precision import LOST_DIGITS
from ...penalties._forms import WORKING_COLUMNS, Structured
from ..hessian import loss_diagonal
from ..newton import cold_start, safe_curvature
from .case import Evidence, leading

_FLAT, _FAR_APART, _MOST_COLUMNS = 1e-10, 1e6, 2000


def smooth_kernel(evidence: Evidence) -> str | None:
    if evidence.has_columns:
        return None
    return "The kernel is too smooth for so weak a penalty. Strengthen the ridge, or shorten the kernel's length scale."


def too_many_columns(evidence: Evidence) -> str | None:
    problem = evidence.problem
    if not isinstance(problem.form, Structured) or problem.design.size <= WORKING_COLUMNS:
        return None
    if np.count_nonzero(evidence.last_point.reshape(-1, problem.design.size).any(axis=0)) < 0.85 * WORKING_COLUMNS:
        return None
    return f"This penalty allows {WORKING_COLUMNS} nonzero columns, and the fit needs more. Strengthen it."


def runaway(evidence: Evidence) -> str | None:
    """Check whether the objective is flat, concave or unbounded along some columns at the solver's last point."""
    problem, theta = evidence.problem, evidence.last_point
    if problem.loss.kinked or problem.loss.quadratic or not evidence.has_columns or not np.isfinite(theta).all():
        return None
    terms, start = problem.terms(z := problem.predict(theta)), problem.predict(cold_start(problem))
    first, count = problem.terms(start), problem.design.size - problem.intercept
    sizes = (abs(theta).reshape(-1, problem.design.size).max(axis=0) * problem.design.lengths())[:count]
    named = evidence.named(leading(sizes, 0.3)) if sizes.any() else "the intercept"
    if terms.values.sum() < first.values.sum() - 1e6 * np.abs(first.values).sum():
        return f"The loss falls without bound along {named}. Check its sign: it is to be minimized."
    if problem.loss.categorical and np.abs(z).max() > 15:
        return (
            f"The classes are separable, or nearly so, most of all by {named}, and the penalty is too weak to hold the "
            "coefficients. Strengthen it."
        )
    typical = loss_diagonal(problem, safe_curvature(problem, start, first))
    curvatures = loss_diagonal(problem, terms.d) + problem.strength * problem.form.diagonal(theta)
    flat = np.flatnonzero(
        ((curvatures <= _FLAT * typical) & (typical > 0)).reshape(-1, problem.design.size).any(axis=0)
    )
    if len(flat):
        where = evidence.named(flat[flat < count]) if flat[0] < count else "the intercept"
        return f"The loss is flat or concave on the rows that determine {where}. Add a ridge, or widen its curved part."
    curved = np.count_nonzero(problem.diagonals(terms.d) > 0)
    if problem.outputs is None and curved < min(len(evidence.unpenalized), len(z)):
        return (
            f"The loss is curved on only {curved} rows, too few to determine {evidence.named(evidence.unpenalized)}. "
            "Add a ridge, or widen its curved part."
        )
    return None


def collinearity(evidence: Evidence, rounding: float) -> str | None:
    """Check the smallest singular values of the normalized columns, and name the columns in the singular vector.

    An exact dependency is usually harmless, so it is reported only if there is no approximate one.
    """
    problem = evidence.problem
    columns = np.flatnonzero(evidence.lengths)
    if not 1 < len(columns) < min(len(evidence.rows), _MOST_COLUMNS) or evidence.values(columns) is None:
        return None
    X = np.asarray(problem.design.columns(columns).written_out()).T * np.sqrt(problem.weights)[:, None]
    _, values, vectors = np.linalg.svd(X / np.linalg.norm(X, axis=0), full_matrices=False)
    weak, exact = values < (rounding / LOST_DIGITS) ** 0.5, values < 8 * np.finfo(float).eps * values[0]
    if not weak.any():
        return None
    place = np.flatnonzero(weak & ~exact if (weak & ~exact).any() else weak)[-1]
    named = evidence.named(columns[leading(vectors[place], 0.05)])
    how = "collinear" if exact[place] else f"collinear to {-np.log10(values[place]):.0f} digits"
    return f"X's {named} are {how}. Drop one, or add or strengthen a ridge penalty."


def scales(evidence: Evidence) -> str | None:
    """Check whether the columns' norms differ by many orders of magnitude."""
    lengths, used = evidence.lengths, np.flatnonzero(evidence.lengths)
    if not len(used) or lengths.max() < _FAR_APART * lengths[used].min():
        return None
    longest, shortest = lengths.argmax(), used[lengths[used].argmin()]
    return (
        f"The spread of {evidence.named(longest)} is {lengths[longest] / lengths[shortest]:.0e} times that of "
        f"{evidence.named(shortest)}. Rescale the columns."
    )
