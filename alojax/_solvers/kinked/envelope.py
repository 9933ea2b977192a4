"""A problem with its kinks smoothed: each non-smooth term is replaced by its Moreau envelope.

A term f with the multiplier u is replaced by ``min_v f(v) + ‖x + t·u − v‖² / 2t``. At the optimal u, the solution is
the same for every smoothing t. For small t its derivatives and its ALO agree too, since the curvature 1/t enforces the
active constraints: a row at its kink, a group at 0, two equal coefficients. Code for smooth problems then applies.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import Array, Numeric, median_where, overwrite, put, running_max, xp
from ..._backend.control import map_in_turn, opaque
from ..._backend.lapack import svd
from ..._backend.precision import by_precision, eps
from ..._backend.tree import memoized
from ..._model.loss import LossTerms, envelope_of_pieces
from ...penalties._forms import Form, Structured, coefficients_of
from ..hessian import loss_diagonal
from ..newton import safe_curvature
from ..problem import Problem


def least_smoothing() -> float:
    """The smoothing used for derivatives and ALO, which is also the relative error that it leaves in ALO."""
    return by_precision(1e-7, 2e-4)


class Multipliers(NamedTuple):
    """The dual variables that cannot be computed from the coefficients.

    Attributes
    ----------
    rows
        For a kinked loss, each row's slope per unit of weight.
    terms
        For a generalized lasso, each term's subgradient per unit of strength.
    """

    rows: Any
    terms: Any


class Units(NamedTuple):
    """The problem's scales, which make the smoothing parameter dimensionless.

    Attributes
    ----------
    width
        For a kinked loss, the labels' `median_deviation` divided by the largest slope.
    curvatures, energy
        The diagonal of a typical Hessian, and ``(Σ|g|)² / Σd``, which is a typical change of the loss.
    """

    width: Array
    curvatures: Array
    energy: Array


class SmoothedLoss(Problem):
    """A problem whose kinked loss is replaced by its envelope of this ``width``, shifted by ``multipliers``."""

    multipliers: Array
    width: Array
    nonsmooth = False

    def unit_terms(self, z: Array) -> tuple[Array, Array]:
        """The envelope's slope and curvature, per unit of weight."""
        return self._envelope()(z + self.width * self.multipliers, self.width)

    @memoized
    def _envelope(self) -> Callable[[Array, Array], tuple[Array, Array]]:
        if self.loss.piecewise_linear:
            return functools.partial(envelope_of_pieces, *self.loss.pieces(self.y))
        return functools.partial(self.loss.envelope, self.y)

    def slopes(self, z: Array) -> Array:
        return self.weights * self.unit_terms(z)[0]

    def terms(self, z: Array, curvature: bool = True) -> LossTerms:
        g, d = self.unit_terms(z)
        return LossTerms(super().terms(z, False).values, self.weights * g, self.weights * d)

    def remainders(self, z: Array, moves: Array, reach: Array) -> Array:
        """The correction to ``g + d·moves`` where a step crosses a kink. ``reach`` is each row's ``|∂z/∂g|``."""
        slopes, curvatures = self.unit_terms(z)
        width, predicted = reach * self.weights, slopes + curvatures * moves
        actual, _ = self._envelope()(z + moves + width * predicted, xp.where(width > 0, width, 1))
        return (self.weights * curvatures + xp.where(width > 0, 1 / reach, 0)) * width * (actual - predicted)


class SmoothedPenalty(Form):
    """``strength`` times a structured form whose term is its envelope at ``step``, shifted by ``multipliers``.

    Attributes
    ----------
    reach
        A typical change of each of the term's arguments per unit of gradient. It is the step of the prox in
        `imbalance`.
    mixing
        (outputs, combinations, terms). For a generalized lasso: combinations of the fused terms for which the rows of
        ``mixing @ matrix`` are orthonormal. If given, the envelope has the curvature ``1 / step`` along each.
    """

    whole: Structured
    strength: Array
    step: Array
    multipliers: Array
    reach: Array
    mixing: Array | None = None
    quadratic = False
    stiff = True

    def term_gradient(self, arguments: Array) -> Array:
        if self.mixing is None:
            return self._excess(arguments + self.step * self.multipliers) / self.step
        return (self._excess(self.step * self.multipliers) + self.mixed(arguments)) / self.step

    def term_hessian_times(self, arguments: Array, directions: Array) -> Array:
        if self.mixing is None:
            v = arguments + self.step * self.multipliers
            return self.whole.term.excess_along(v, self.step * self.strength, directions) / self.step
        return self.mixed(directions) / self.step

    def mixed(self, arguments: Array) -> Array:
        """``mixingᵀ·mixing·arguments``, for each output."""
        assert self.mixing is not None
        return _by_output(self.mixing, arguments)

    def smooth(self, theta: Array) -> Array:
        return self.strength * self.whole.value(theta)

    def gradient(self, theta: Array) -> Array:
        whole, rest = self.whole, self.strength * self.whole.gradient(theta)
        if self.mixing is None:
            return rest + whole.transposed(self.term_gradient(whole.arguments(theta)), len(theta))
        shift = whole.transposed(self._excess(self.step * self.multipliers), len(theta))
        return rest + (shift + self._projected(theta)) / self.step

    def hessian_times(self, theta: Array, directions: Array) -> Array:
        whole, rest = self.whole, self.strength * self.whole.hessian_times(theta, directions)
        if self.mixing is None:
            change = self.term_hessian_times(whole.arguments(theta), whole.arguments(directions))
            return rest + whole.transposed(change, len(theta))
        return rest + self._projected(directions) / self.step

    def held(self, theta: Array) -> Array:
        """The approximate number of active constraints: ``step`` times the trace of the envelope's Hessian."""
        return self.step * xp.trace(self.hessian(theta) - self.strength * self.whole.hessian(theta))

    def remainder(self, theta: Array, step: Array) -> Array:
        here, change = self.whole.arguments(theta), self.whole.arguments(step)
        predicted = self.term_gradient(here) + self.term_hessian_times(here, change)
        return self.strength * self.whole.rest.remainder(theta, step) + self.imbalance(theta, step, predicted)

    def imbalance(self, theta: Array, step: Array, subgradient: Array) -> Array:
        """The prox residual after a step, as a gradient, if the term is predicted to have this subgradient there.

        It is nonzero where the subgradient leaves its bounds or an argument crosses a kink. The prox is taken at the
        step ``reach``, because the envelope's own tiny step would exaggerate both and magnify rounding.
        """
        here = self.whole.arguments(theta)
        v = here + self.whole.arguments(step) + self.reach * subgradient
        defect = self.whole.term.excess(v, self.reach * self.strength) - self.reach * subgradient
        return self.whole.transposed(self.term_hessian_times(here, defect) + defect / self.reach, len(theta))

    def _excess(self, v: Array) -> Array:
        return self.whole.term.excess(v, self.step * self.strength)

    def _projected(self, theta: Array) -> Array:
        """The projection on the fused directions. Forming ``mixing @ matrix`` first limits rounding error."""
        assert self.mixing is not None and self.whole.matrix is not None
        plain = self.whole.replace(matrix=None)
        return plain.transposed(_by_output(self.mixing @ self.whole.matrix, plain.arguments(theta)), theta.shape[-1])


def _by_output(rows: Array, values: Array) -> Array:
    """``rows[k]ᵀ·rows[k]·values[..., k]``."""
    each = xp.moveaxis(values.reshape(-1, *values.shape[-2:]), -1, 0)
    return xp.moveaxis(each @ rows.mT @ rows, 0, -1).reshape(values.shape)


def with_prox_step(smooth: Problem, theta: Array, d: Array, root: Array) -> SmoothedPenalty:
    """The penalty with its ``reach`` from the inverse Hessian ``rootᵀ·root``, which allows for correlated columns."""
    form = smooth.form
    assert isinstance(form, SmoothedPenalty)
    shape, count = form.multipliers.shape, form.multipliers.size
    variances = xp.sum(form.whole.arguments(root) ** 2, axis=0)
    if form.mixing is None:
        return form.replace(reach=xp.fmax(median_where(variances > 30 * form.step, variances, 0), form.reach))
    # If a fused term becomes nonzero, its curvature is the Schur complement given the other coordinates.
    unfusing = form.whole.transposed(form.mixed(xp.eye(count).reshape(count, *shape)), len(theta))
    gradients = smooth.replace(form=form.whole, strength=form.strength).hessian_times(theta, d, unfusing)
    whole = xp.sum(gradients * unfusing, axis=1)
    curvatures = xp.maximum(whole - xp.sum((gradients @ root.T) ** 2, axis=1), eps() ** 0.75 * whole).reshape(shape)
    fused = xp.any(form.mixing != 0, axis=1).T & (curvatures > 0)
    return form.replace(reach=xp.where(fused, 1 / curvatures, xp.maximum(variances, form.step)))


def first_multipliers(problem: Problem, theta: Array) -> Multipliers:
    """Initial multipliers: the loss's slopes at ``theta``, and 0 for the terms of a generalized lasso."""
    form, rows, terms = problem.form, None, None
    if problem.loss.kinked:
        rows = xp.nan_to_num(problem.loss.terms(problem.y, problem.predict(theta), None, False).g)
    if isinstance(form, Structured) and form.matrix is not None:
        terms = xp.zeros_like(form.arguments(theta))
    return Multipliers(rows, terms)


def slopes_of(problem: Problem, theta: Array, multipliers: Multipliers | None) -> Array:
    """The rows' slopes ``g``. For a kinked loss they come from the multipliers."""
    if multipliers is not None and problem.loss.kinked:
        return problem.weights * multipliers.rows
    return problem.slopes(problem.predict(theta))


def subgradient_of(problem: Problem, theta: Array, multipliers: Multipliers) -> Array | None:
    """The subgradient of the penalty's term, times the strength. With no matrix it is minus the smooth gradient."""
    if not isinstance(problem.form, Structured):
        return None
    if multipliers.terms is not None:
        return problem.strength * multipliers.terms
    return -problem.form.arguments(problem.gradient(theta, slopes_of(problem, theta, multipliers)))


def max_slope(problem: Problem, rows: Array) -> Array:
    """The largest absolute multiplier of a kinked loss, over the rows of positive weight."""
    slope = xp.max(xp.abs(rows) * (problem.weights > 0))
    return xp.where(slope > 0, xp.maximum(slope, eps() ** 0.5), 1)


def median_deviation(values: Array, counted: Array) -> Array:
    """The median of the nonzero absolute deviations from the median. It is a scale that outliers do not affect."""
    deviations = xp.abs(values - median_where(counted, values, 0))
    return median_where(counted & (deviations > 0), deviations, 1)


def units_of(problem: Problem, theta: Array, multipliers: Multipliers) -> Units:
    weights, width = problem.weights, xp.ones(())
    if problem.loss.kinked:
        width = median_deviation(problem.location - problem.offset, weights > 0) / max_slope(problem, multipliers.rows)
        g, d = weights * multipliers.rows, weights / width
    else:
        terms = problem.terms(z := problem.predict(theta))
        g, d = terms.g, safe_curvature(problem, z, terms)
    curvatures = loss_diagonal(problem, d) + xp.abs(problem.strength * problem.form.diagonal(theta))
    total = xp.trace(d.sum(axis=0)) if problem.has_blocks else d.sum()
    return Units(width, curvatures, xp.where(total > 0, xp.abs(g).sum() ** 2 / total, 0))


def smoothed(
    problem: Problem, rows: Array | None, subgradient: Array | None, units: Units, smoothing: Numeric
) -> Problem:
    """The smooth problem whose envelopes are shifted by these multipliers."""
    if isinstance(form := problem.form, Structured):
        assert subgradient is not None
        curvatures = coefficients_of(units.curvatures, form.columns, form.outputs)
        most, total = (xp.where(value > 0, value, 1) for value in (curvatures.max(initial=0), curvatures.sum()))
        envelope = SmoothedPenalty(form, problem.strength, smoothing / most, subgradient, curvatures.size / total)
        problem = problem.replace(form=envelope, strength=xp.ones(()))
    if rows is None:
        return problem
    return SmoothedLoss(**vars(problem), multipliers=rows, width=smoothing * units.width)


def tightened(problem: Problem, theta: Array, multipliers: Multipliers) -> Problem:
    """The smoothed problem at `least_smoothing`, with the multipliers of a solution."""
    subgradient, units = opaque(
        lambda *solved: (subgradient_of(*solved), units_of(*solved)), problem, theta, multipliers
    )
    smooth = smoothed(problem, multipliers.rows, subgradient, units, least_smoothing())
    if isinstance(form := smooth.form, SmoothedPenalty) and form.whole.matrix is not None:
        mixing, shifts = opaque(_orthonormal_mixing, form, theta)
        smooth = smooth.replace(form=form.replace(mixing=mixing, multipliers=shifts))
    return smooth


def gradient_at(smooth: Problem, theta: Array, g: Array) -> Array:
    """The gradient of a smooth problem, or of a `tightened` one at the original problem's solution."""
    if isinstance(form := smooth.form, SmoothedPenalty) and form.mixing is None:
        rest = smooth.transposed_times(g) + form.strength * form.whole.gradient(theta)
        own = form.whole.transposed(form.multipliers, len(theta))
        return rest + own + form.imbalance(theta, 0 * theta, form.multipliers)
    return smooth.gradient(theta, g)


def _orthonormal_mixing(form: SmoothedPenalty, theta: Array) -> tuple[Array, Array]:
    """The ``mixing`` that gives all fused directions equal curvature, and the multipliers to go with it.

    With equal curvature per term, the low-frequency directions of a long fused run would have almost none.
    """
    matrix, term, multipliers = form.whole.matrix, form.whole.term, form.multipliers
    assert matrix is not None
    v = form.whole.arguments(theta) + form.step * multipliers
    fused = xp.abs(v) <= xp.abs(term.excess(v, form.step * form.strength)) * (1 + by_precision(1e-6, 1e-3))
    bound = xp.abs(term.excess(2 * multipliers, form.strength))
    fused = (fused | (xp.abs(multipliers) < bound * (1 - 64 * eps()))) & (form.strength > 0)

    def for_output(fused: Array) -> Array:
        left, values, _ = svd(matrix * fused[:, None])
        kept = values > 8 * eps() * len(values) ** 0.5 * values[0]
        return (left * fused[:, None] * xp.where(kept, 1 / values, 0)).T

    # Move a nonzero term's multiplier past its bound, so that it keeps its full slope at any nearby strength.
    shifts = xp.where(fused, multipliers * (1 - 16 * eps()), 2 * multipliers + v / form.step)
    return map_in_turn(for_output, fused.T), shifts


def with_exact_structure(smooth: Problem, theta: Array) -> Array:
    """A solution of a `tightened` problem, with its approximate zeros and ties made exact."""
    if not isinstance(form := smooth.form, SmoothedPenalty):
        return theta
    whole, arguments = form.whole, form.whole.arguments(theta)
    coef = coefficients_of(theta, whole.columns, whole.outputs)
    if whole.matrix is None:
        exact = whole.term.prox(arguments + form.step * form.multipliers, form.step * form.strength)
    else:
        exact = _with_exact_ties(coef - whole.matrix.T @ form.mixed(arguments), xp.abs(coef).max())
    return put(theta.reshape(-1, smooth.design.size), np.s_[:, : whole.columns], exact.T).ravel()


def _with_exact_ties(coef: Array, size: Array) -> Array:
    """``coef`` with values that differ from each other, or from 0, only by rounding made equal."""
    margin, order = by_precision(1e-12, 2e-6) * size, xp.argsort(coef.ravel())
    ascending = xp.where(xp.abs(coef) <= margin, 0, coef).ravel()[order]
    first = running_max(xp.where(xp.diff(ascending, prepend=-np.inf) > margin, xp.arange(coef.size), 0))
    return overwrite(xp.zeros(coef.size), order, ascending[first]).reshape(coef.shape)
