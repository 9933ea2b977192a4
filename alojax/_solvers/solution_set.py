"""All the solutions of a problem, from any one of them and its multipliers.

The solutions of a convex problem share their multipliers. So each row's prediction, and each argument of the penalty,
can move only over the range on which its term keeps the slope that it has. That is a single point, unless the term is
linear there. Together the ranges bound a polyhedron.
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
"""In spreads of the labels: how far the range of a user's kinked loss is looked for."""
_MOST_ROUNDING = 1e-2


class Range(NamedTuple):
    """By how much each of some values may change."""

    low: Array
    high: Array

    @property
    def fixed(self) -> Array:
        return self.low == self.high


class SolutionSet(NamedTuple):
    """The changes that lead from one solution to another.

    Attributes
    ----------
    rows
        Of the predictions, or None if the loss is strictly convex and fixes them all.
    coordinates
        Of ``theta``.
    terms
        Of the terms of a generalized lasso, flattened.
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
    # A gradient is known only to some ``noise`` per unit of a column's length, and a subgradient no better.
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
        noise += by_precision(1e-10, 1e-6) * xp.sqrt(total(g.ravel() ** 2))  # where the method of multipliers stops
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
    """Whether a row is at the edge of its loss's curved part. The Hessian may then hide that there are other solutions.

    The weights and ``z`` may have a leading axis.
    """
    if not problem.loss.partly_linear:
        return xp.zeros(problem.weights.shape[:-1], bool)
    low, high = problem.loss.linear_range(problem.y, z)
    edge = xp.where(xp.isfinite(low), low, high)
    near = xp.abs(z - edge) <= tie_tolerance() * xp.maximum(xp.abs(edge - problem.y), problem.loss.categorical)
    return xp.any((low < high) & near & (problem.weights > 0), axis=-1)


def _around(values: Array, low: Array, high: Array, margin: Array | float = np.inf) -> Range:
    """A range that is a point stays one. Any other is widened to hold a value that is outside by less than a margin."""
    below, above = low - values, high - values
    below = xp.where(below < margin, xp.minimum(below, 0), below)
    above = xp.where(-above < margin, xp.maximum(above, 0), above)
    return Range(xp.where(low < high, below, 0), xp.where(low < high, above, 0))


def _rows_of_kinked(problem: Problem, z: Array, slopes: Array, spread: Array, share: Array) -> Range:
    """Slopes tie to a ``share`` of the steepest, since a weak penalty on separable rows makes them all tiny."""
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
    """For a term of the coefficients themselves. It leaves the intercepts free."""
    found = _range_of_term(form, problem.strength, theta, form.arguments(subgradient), form.arguments(noise))
    intercepts = xp.where(form.transposed(xp.ones_like(found.low), len(theta)) == 0, np.inf, 0)
    low, high = (form.transposed(end, len(theta)) for end in found)
    return Range(low - intercepts, high + intercepts)


def _range_of_term(form: Structured, strength: Array, theta: Array, subgradient: Array, noise: Array) -> Range:
    """Each argument's range, by the prox at a huge step and a perturbed slope, which returns the next kink.

    Arguments that the term ties to others, as it does those of a group, are held where they are.
    """
    arguments, slack = form.arguments(theta), tie_tolerance() * xp.abs(subgradient) + noise
    if (separable := form.term.separable(arguments.shape)) is None:
        return Range(xp.zeros_like(arguments), xp.zeros_like(arguments))
    scale = greatest(xp.abs(subgradient) + slack) + strength
    step = by_precision(1e100, 1e18) / xp.where(scale > 0, scale, 1)
    reach = step * slack + by_precision(1e30, 1e6)  # the tilt, which must not vanish with the gradient
    low, high = (form.term.prox(step * subgradient + tilt, step * strength) for tilt in (-reach, reach))
    return _around(arguments, low, xp.where(separable, high, low))
