"""Causes of failure in the loss or the penalty itself: values that are not finite, and kinks that have no prox."""

from collections.abc import Callable

import numpy as np

from ..._backend.arrays import Array
from ..._linalg.factor import generic_vector
from ...losses import Custom
from ...penalties._forms import Nonsmooth
from ..kinked.envelope import median_deviation
from ..newton import cold_start
from .case import Evidence

_HALVINGS = 44
_WITH_A_PROX = "Give it to {}.Custom with a prox."


def overflow(evidence: Evidence) -> str | None:
    """Check for overflow in the columns' norms, or in the loss or the penalty at the solver's start."""
    problem, lengths = evidence.problem, evidence.lengths
    if evidence.has_columns and not np.isfinite(lengths).all():
        return f"The squares of {evidence.named(np.flatnonzero(~np.isfinite(lengths)))} overflow. Rescale X."
    theta = cold_start(problem)
    if not np.isfinite(problem.form.smooth(theta)):
        return "The penalty is NaN or infinite where the coefficients are 0, at which the solver starts."
    if not np.isfinite(problem.form.gradient(theta) + problem.form.hessian_times(theta, np.ones(len(theta)))).all():
        return f"The penalty has a kink at 0, where a derivative is NaN or infinite. {_WITH_A_PROX.format('penalties')}"
    return _loss_overflow(evidence, theta)


def overflow_on_the_way(evidence: Evidence) -> str | None:
    """Check for overflow in the loss at the solver's last point."""
    theta = evidence.last_point
    return _loss_overflow(evidence, theta) if np.isfinite(theta).all() else None


def _loss_overflow(evidence: Evidence, theta: Array) -> str | None:
    problem = evidence.problem
    values, g, d = problem.terms(z := problem.predict(theta))
    terms = (values, g, d if problem.coupling is None else problem.diagonals(d))
    for what, values in zip(("The loss", "The loss's slope", "The loss's curvature"), terms, strict=True):
        bad = np.asarray(~np.isfinite(values).reshape(len(z), -1).all(axis=1))
        if bad.any():
            first = bad.argmax()
            remedy = "Rescale y."
            if abs(problem.offset[first]).max() > 100:
                remedy = "Check the offset, which is added to the linear prediction: give the logarithm of an exposure."
            elif isinstance(problem.loss, Custom):
                remedy = "Guard it against overflow and 0/0: write log(1 + exp(z)) as jnp.logaddexp(0, z), for example."
            y, at = (np.array2string(np.asarray(each[first]), precision=4) for each in (problem.y, z))
            return (
                f"{what} is NaN or infinite at {evidence.numbered(bad)}. "
                f"In row {evidence.rows[first]}, y is {y} and the prediction is {at}. {remedy}"
            )
    return None


def kink_in_loss(evidence: Evidence) -> str | None:
    """Search for a jump in a user's loss's slope, at predictions around each row's label."""
    problem = evidence.problem
    if not isinstance(problem.loss, Custom) or problem.loss.kinked or problem.outputs or problem.coupling:
        return None
    y = problem.location
    reach = 1.37 * max(float(median_deviation(y, problem.weights > 0)), 2 * (np.abs(y).max() <= 1))
    places, jumps = _jumps(lambda z: problem.terms(z)[1:], y - 1.1 * reach, y + reach)
    if not jumps.any():
        return None
    first = jumps.argmax()
    return (
        f"The loss has a kink: where y is {y[first]:.4g}, its slope jumps at the prediction "
        f"{round(places[first], 9) + 0:.4g}. {_WITH_A_PROX.format('losses')}"
    )


def kink_in_penalty(evidence: Evidence) -> str | None:
    """Search for a jump in the penalty's gradient, on a line through 0 and on one through the solver's last point."""
    problem = evidence.problem
    form = problem.form.rest if isinstance(problem.form, Nonsmooth) else problem.form
    if form.quadratic or problem.strength == 0:
        return None
    last = np.nan_to_num(evidence.last_point)
    line = (abs(last).max() or 1) * generic_vector(np.ones(len(last), bool))
    for origin in (0 * last, last):

        def derivatives(t: Array, origin: Array = origin) -> tuple[Array, Array]:
            return form.gradient(origin + t * line) @ line, form.hessian_times(origin + t * line, line) @ line

        if _jumps(derivatives, np.array(-1.1), np.array(1.0))[1]:
            return f"The penalty has a kink, at which its gradient jumps. {_WITH_A_PROX.format('penalties')}"
    return None


def _jumps(derivatives: Callable[[Array], tuple[Array, ...]], low: Array, high: Array) -> tuple[Array, Array]:
    """For each interval ``[low, high]``: the likeliest point for a jump in the slope, and whether there is one.

    Bisection keeps the half in which the slope's change differs more from the integral of the curvature.
    """
    left, right = (np.array([end, *derivatives(end)]) for end in (low, high))
    scale = np.maximum(abs(left[1]), abs(right[1]))

    def unexplained(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return abs(b[1] - a[1] - (b[0] - a[0]) * (a[2] + b[2]) / 2)

    for _ in range(_HALVINGS):
        place = (left[0] + right[0]) / 2
        middle = np.array([place, *derivatives(place)])
        lower = unexplained(left, middle) > unexplained(middle, right)
        left, right = np.where(lower, left, middle), np.where(lower, middle, right)
    return left[0], abs(right[1] - left[1]) > 1e-4 * scale
