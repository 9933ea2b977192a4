"""The set of all solutions of a convex problem, from any one of them and its multipliers.

All solutions have the same multipliers. So each row's prediction, and each argument of the penalty, can move only
within the interval on which its term has the same subgradient. That is a single point unless the term is linear there.
Together the intervals define a polyhedron.
"""

from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, greatest, median_where, total, xp
from .._backend.precision import by_precision, eps
from .._backend.rows import over_rows
from .._model.loss import Loss
from ..penalties._forms import Diagonal, Form, Nonsmooth, Repeated, Structured, as_structured
from .kinked.envelope import Multipliers, least_smoothing, max_slope, median_deviation
from .l1.active_set import slope_rounding
from .options import tie_tolerance
from .problem import Problem

_FAR = 1e3
"""How far to search for the next kink of a user's loss, in units of the labels' `median_deviation`."""
_MOST_ROUNDING = 1e-2


class Range(NamedTuple):
    """Bounds on the changes of some values."""

    low: Array
    high: Array

    @property
    def fixed(self) -> Array:
        return self.low == self.high


class SolutionSet(NamedTuple):
    """Bounds on the changes that lead from one solution to another.

    Attributes
    ----------
    rows
        The bounds for the predictions, or None if the loss is strictly convex and they cannot change.
    coordinates
        The bounds for ``theta``.
    terms
        The bounds for the terms of a generalized lasso, flattened.
    quadratic
        The penalty's smooth part, unless that is diagonal. Changes must lie in the null space of its Hessian.
    """

    rows: Range | None
    coordinates: Range
    terms: Range | None
    quadratic: Form | None


def solution_set(problem: Problem, theta: Array, multipliers: Multipliers | None) -> SolutionSet:
    z = problem.predict(theta)
    rows: Range | None
    # `noise` is the rounding error of the gradient in a column of norm 1.
    if problem.loss.kinked:
        assert multipliers is not None
        g = problem.weights * multipliers.rows
        spread = median_deviation(problem.location - problem.offset, problem.weights > 0)
        # An envelope's slope is a residual over its width, so predictions far from 0 leave it fewer digits.
        rounding = 2 * eps() * median_where(problem.weights > 0, xp.abs(z), 0) / (least_smoothing() * spread)
        rounding = xp.minimum(rounding, _MOST_ROUNDING)
        rows = _rows_of_kinked(problem, z, multipliers.rows, spread, xp.maximum(rounding, tie_tolerance()))
        noise = rounding * greatest(xp.abs(g))
    else:
        _, g, d = problem.terms(z)
        noise = slope_rounding(z, g, problem.diagonals(d))
        rows = _around(z, *problem.loss.linear_range(problem.y, z)) if problem.loss.partly_linear else None
    if problem.nonsmooth:
        noise += by_precision(1e-10, 1e-6) * xp.sqrt(total(g.ravel() ** 2))  # the method of multipliers' tolerance
    if rows is not None:
        counted = problem.weights > 0
        rows = Range(xp.where(counted, rows.low, -np.inf), xp.where(counted, rows.high, np.inf))

    form = as_structured(problem.form, problem.design.size - problem.intercept)
    coordinates, terms = Range(xp.full(len(theta), -np.inf), xp.full(len(theta), np.inf)), None
    if isinstance(form, Structured):
        noise = xp.tile(noise * problem.design.lengths(), problem.outputs or 1)
        if form.matrix is None:
            coordinates = _coordinates_of(problem, form, theta, -problem.gradient(theta, g), noise)
        else:
            assert multipliers is not None
            found = _range_of_term(form, problem.strength, theta, problem.strength * multipliers.terms, noise.min())
            terms = Range(found.low.ravel(), found.high.ravel())

    smooth = form.rest if isinstance(form, Nonsmooth) else form
    if not isinstance(smooth.each if isinstance(smooth, Repeated) else smooth, Diagonal):
        return SolutionSet(rows, coordinates, terms, smooth)
    curved = problem.strength * smooth.diagonal(theta) > 0
    return SolutionSet(rows, Range(*(xp.where(curved, 0, end) for end in coordinates)), terms, None)


def touches_linear_part(problem: Problem, z: Array) -> Array:
    """Whether some row is where its loss turns from curved to linear. A regular Hessian then does not prove uniqueness.

    The weights and ``z`` may have a leading axis.
    """
    if not problem.loss.partly_linear:
        return xp.zeros(problem.weights.shape[:-1], bool)
    low, high = problem.loss.linear_range(problem.y, z)
    edge = xp.where(xp.isfinite(low), low, high)
    near = xp.abs(z - edge) <= tie_tolerance() * xp.maximum(xp.abs(edge - problem.y), problem.loss.categorical)
    return xp.any((low < high) & near & (problem.weights > 0), axis=-1)


def _around(values: Array, low: Array, high: Array, margin: Array | float = np.inf) -> Range:
    """``[low, high] − values``. An interval is widened to include 0 if it misses it by less than ``margin``."""
    below, above = low - values, high - values
    below = xp.where(below < margin, xp.minimum(below, 0), below)
    above = xp.where(-above < margin, xp.maximum(above, 0), above)
    return Range(xp.where(low < high, below, 0), xp.where(low < high, above, 0))


def _rows_of_kinked(problem: Problem, z: Array, slopes: Array, spread: Array, share: Array) -> Range:
    """The rows' ranges. Slopes count as equal within ``share`` of the largest, since a weak penalty makes all tiny."""
    slack = share * max_slope(problem, slopes)
    if problem.loss.piecewise_linear:
        kinks, pieces = problem.loss.pieces(problem.y)
        low = xp.where(pieces[:-1] < slopes - slack, kinks, -np.inf).max(axis=0)
        high = xp.where(pieces[1:] > slopes + slack, kinks, np.inf).min(axis=0)
        return _around(z, low, high, least_smoothing() * spread)
    # With a long step and a slightly perturbed slope, the prox returns the next kink.
    far = _FAR * spread
    step = far / slack
    y, ends = problem.y, z + step * slopes + xp.stack([-far, far])[:, None]
    low, high = over_rows(_proximal, problem.loss, y, ends, step, axes=(y.ndim - 1, 0, 0))
    low, high = xp.where(z - low > far / 2, -np.inf, low), xp.where(high - z > far / 2, np.inf, high)
    return _around(z, low, xp.where(high - low > 100 * tie_tolerance() * spread, high, low))


def _proximal(loss: Loss, y: Array, v: Array, step: Array) -> Array:
    return loss.proximal(y, v, step)


def _coordinates_of(problem: Problem, form: Structured, theta: Array, subgradient: Array, noise: Array) -> Range:
    """The coordinates' ranges under a term with no matrix. The intercepts are unbounded."""
    found = _range_of_term(form, problem.strength, theta, form.arguments(subgradient), form.arguments(noise))
    intercepts = xp.where(form.transposed(xp.ones_like(found.low), len(theta)) == 0, np.inf, 0)
    low, high = (form.transposed(end, len(theta)) for end in found)
    return Range(low - intercepts, high + intercepts)


def _range_of_term(form: Structured, strength: Array, theta: Array, subgradient: Array, noise: Array) -> Range:
    """Each argument's range, from the prox at a huge step and a perturbed slope, which returns the next kink.

    Arguments in which the term is not separable, such as those of a group, are held fixed.
    """
    arguments, slack = form.arguments(theta), tie_tolerance() * xp.abs(subgradient) + noise
    if (separable := form.term.separable(arguments.shape)) is None:
        return Range(xp.zeros_like(arguments), xp.zeros_like(arguments))
    scale = greatest(xp.abs(subgradient) + slack) + strength
    step = by_precision(1e100, 1e18) / xp.where(scale > 0, scale, 1)
    reach = step * slack + by_precision(1e30, 1e6)  # the perturbation, nonzero even if the gradient is 0
    low, high = (form.term.prox(step * subgradient + perturbation, step * strength) for perturbation in (-reach, reach))
    return _around(arguments, low, xp.where(separable, high, low))
