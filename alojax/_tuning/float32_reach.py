"""Warn if a search in float32 could not reach the strengths at which nearly collinear columns are fitted.

A direction whose curvature is a share c of its columns' is fitted only at strengths below about c times that curvature.
If c is tiny, a walk in float32 ends some decades above that, since the fits there fail or look alike.
"""

import numpy as np

from .._backend.arrays import Array
from .._backend.precision import working_dtype
from .._data.status import ReliabilityWarning, warn
from .._linalg.factor import by_cholesky, directions
from .._solvers.problem import Problem

_MOST_INFLATION = 5e4
"""A search in float32 reaches every direction if no column's variance inflation factor is greater."""


def warn_if_out_of_reach(problem: Problem, df: Array) -> None:
    """Warn if no fit of a search, whose ``df`` these are, reached the rank of a nearly collinear X."""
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
