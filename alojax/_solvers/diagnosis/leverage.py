"""Causes of a leverage of 1, at which ALO has no prediction for a row."""

import numpy as np

from ...penalties._forms import Nonsmooth
from .case import Evidence, leading

_MOST_COLUMNS = 2000
NO_MINIMUM = "Without such a row or its group, the concave penalty leaves no local minimum near the fit."


def sole_determinant(evidence: Evidence, undetermined: np.ndarray, coef: np.ndarray) -> str:
    """Why the rows in the mask ``undetermined`` have no ALO prediction. ``coef`` holds the fit's coefficients."""
    problem, own = evidence.problem, undetermined[evidence.rows]
    if not own.any():
        return "The fit is not determined to enough digits."
    used = np.arange(len(coef) * evidence.has_columns)
    if isinstance(problem.form, Nonsmooth) and evidence.has_columns:
        used = np.union1d(np.flatnonzero(coef.reshape(len(coef), -1).any(axis=1)), evidence.unpenalized)
    X = evidence.values(used)
    if X is not None and not own.all() and (cause := _by_one_column(evidence, used, X, own)):
        return cause
    if problem.nonconvex:
        return NO_MINIMUM
    if problem.loss.kinked:
        return (
            "The rows at the loss's kink fix the fit, or leave it open, so one Newton step cannot release them. "
            "That is so in quantile regression, or under any kinked loss with no ridge."
        )
    if not evidence.has_columns or len(used) + problem.intercept >= len(own):
        return f"The fit has as many free coefficients as its {len(own)} rows. Strengthen the penalty."
    if X is not None and len(used) <= _MOST_COLUMNS and (cause := _by_several_columns(evidence, used, X, own)):
        return cause
    if not problem.loss.quadratic:
        return "The loss is flat or linear on too many of the other rows. Widen its curved part, or add a ridge."
    return "The other rows say next to nothing about it: it is extreme, or columns are nearly collinear without it."


def _by_one_column(evidence: Evidence, used: np.ndarray, X: np.ndarray, own: np.ndarray) -> str | None:
    """Check for a column that is constant on all rows but those in the mask ``own``."""
    level = X[~own][0] * evidence.problem.intercept
    differs = level != X
    if not (alone := np.flatnonzero(differs.any(axis=0) & ~differs[~own].any(axis=0))).size:
        return None
    rows, named = differs[:, alone[0]], evidence.named(used[alone[0]])
    others = f" The same holds for {evidence.named(used[alone[1:]])}." * (len(alone) > 1)
    return (
        f"Only {evidence.numbered(rows)} {'determines' if rows.sum() == 1 else 'determine'} {named}, which is "
        f"{level[alone[0]]:g} in all other rows.{others} Add a ridge penalty, or merge that category with another."
    )


def _by_several_columns(evidence: Evidence, used: np.ndarray, X: np.ndarray, own: np.ndarray) -> str | None:
    """Check for a combination of columns that is constant but for one row, as for a lone reference category."""
    first = np.arange(len(own)) == own.argmax()
    X, target = (each - evidence.problem.intercept * each.mean(axis=0) for each in (X, 1.0 * first))
    X = X / np.where(X.any(axis=0), np.linalg.norm(X, axis=0), 1)
    combination = np.linalg.lstsq(X, target)[0]
    if np.linalg.norm(X @ combination - target) > 1e-4:
        return None
    return (
        f"Only {evidence.numbered(first)} determines a combination of {evidence.named(used[leading(combination, 0)])}, "
        "which is the same in all other rows. Add a ridge penalty, or merge its category with another."
    )
