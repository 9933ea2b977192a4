"""Causes for a likelihood to have no minimum: an absent class, or shared parameters or a baseline that degenerate."""

import numpy as np

from ..._backend.arrays import Array
from ..._model.links import split
from ..._model.loss import LogLinear, Loss
from ...penalties._forms import L1
from ..coupled.profile import COLLAPSE, total_curvature
from ..newton import cold_start
from .case import Evidence, leading

_FAR = 12.0
"""Predictions whose range exceeds this are taken to be diverging."""
_ABSORBED = 1e-12
"""A direction whose curvature per unit of variance is below this is constant within every risk set."""


def absent_class(evidence: Evidence) -> str | None:
    """Check for a class with no rows, as in a refit. Its threshold or intercept is then infinite."""
    loss, y = evidence.problem.loss, evidence.problem.y
    classes = loss.shared_count + 1 if loss.shared_count else (loss.outputs or 0) * evidence.problem.intercept
    if loss.categorical and len(absent := np.setdiff1d(np.arange(classes), y)):
        return f"It has no row of class {absent[0]}. Merge that class with a neighbor, or collect more of it."
    return None


def absorbed_columns(evidence: Evidence) -> str | None:
    """Check for a combination of columns that is constant within each risk set, which Cox's baseline absorbs."""
    problem, count = evidence.problem, evidence.problem.design.size - 1
    if problem.loss.tie_rule is None or problem.y.shape[1] == 2 or not evidence.has_columns:
        return None
    selected = np.isfinite(evidence.last_point[:count]) & (evidence.last_point[:count] != 0)
    columns = np.union1d(evidence.unpenalized, np.flatnonzero(selected & isinstance(problem.form, L1)))
    columns = columns[problem.design.lengths()[columns] > 0]
    if not 0 < len(columns) < len(evidence.rows) or evidence.values(columns) is None:
        return None
    design, d = problem.design.columns(columns), problem.terms(np.zeros(len(evidence.rows))).d
    whole = design.gram(problem.weights)
    sizes = np.sqrt(np.outer(whole.diagonal(), whole.diagonal()))
    values, vectors = np.linalg.eigh(problem.gram(design, d) / sizes)
    directions = vectors[:, values < _ABSORBED]
    if not np.any(np.diagonal(directions.T @ (whole / sizes) @ directions) > _ABSORBED**0.5):
        return None
    named = evidence.named(columns[leading(np.linalg.norm(directions, axis=1), 0.05)])
    return (
        f"The baseline hazard absorbs {named}, or a combination of them, as it does whatever is constant within each "
        "stratum or depends only on time. Drop such a column, or add a ridge."
    )


def without_minimum(evidence: Evidence) -> str | None:
    """Check a coupled loss for diverging coefficients or shared parameters at the solver's last point."""
    problem = evidence.problem
    if problem.coupling is None:
        return None
    if lacking := _lacking_outcome(problem.loss, problem.y):
        return lacking
    if not np.isfinite(theta := evidence.last_point).all():
        return None
    z, start = problem.predict(theta), problem.terms(problem.predict(cold_start(problem))).d
    ones = np.ones(len(z))
    if problem.intercept and abs(ones @ problem.curvature_times(start, ones)) < 1e-8 * total_curvature(start):
        return "The shared parameters can take the place of the intercept, as thresholds do. Set intercept=False."
    d, count = problem.terms(z).d, problem.design.size - problem.intercept
    if problem.loss.shared_count and total_curvature(d) > COLLAPSE / 10 * total_curvature(start):
        return (
            f"The coefficients can match the labels so closely that the shared parameters, now {_shared(evidence, z)}, "
            "run off and the loss falls without bound, as when a scale shrinks to 0. Strengthen the penalty."
        )
    sizes = (np.abs(theta) * problem.design.lengths())[:count]
    if evidence.has_columns and sizes.any() and np.ptp(z - problem.offset) > _FAR:
        return (
            f"The likelihood keeps rising along {evidence.named(leading(sizes, 0.3))}, which separates the outcomes or "
            "nearly does, as a category with no events would. Add a penalty that covers it, or strengthen it."
        )
    if not d.settled:
        return (
            f"The loss has no single minimum in the shared parameters, which stopped at {_shared(evidence, z)}. One "
            "may be infinite for these rows, or two may be redundant. Otherwise, start them nearer."
        )
    return None


def _lacking_outcome(loss: Loss, y: Array) -> str | None:
    """Check for rows with no event or no count at all, as in a refit."""
    if loss.censored and not loss.spells(y).event.any():
        return "Its rows have no events. Spread the events over several folds, or collect more of them."
    if isinstance(loss, LogLinear) and not y.any():
        return "y is all 0, so the intercept grows without bound. Check y and the weights."
    return None


def _shared(evidence: Evidence, z: Array) -> str:
    _, values = split(evidence.problem.loss.link, evidence.problem.joined(z)[0])
    return np.array2string(np.asarray(values), precision=4, threshold=8)
