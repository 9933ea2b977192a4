"""Shared parameters, profiled out: each evaluation of the loss first minimizes over them.

Let C hold the rows' mixed second derivatives in those parameters and ``z``, and S be the Hessian in the parameters. The
Hessian in ``z`` is then ``diag(d) − CᵀS⁻¹C``. This is variable projection (Golub and Pereyra 1973).
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np

from ..._backend.arrays import Array, greatest_of_each, ratio, stop_gradient, xp
from ..._backend.choice import on_host
from ..._backend.compilation import traced_once
from ..._backend.control import batched_loop, choose, if_needed, opaque
from ..._backend.derivatives import implicit
from ..._backend.lapack import diagonally_dominant, inverses
from ..._backend.precision import by_precision, eps
from ..._backend.tree import static
from ..._linalg.design import DenseDesign, Design
from ..._model.links import Shared, beside
from ..._model.loss import LogLinear, Loss, LossTerms
from .coupling import Blocks, Coupled, Coupling, CouplingData
from .windows import RowParameters, row_parameters

_STEPS, _STEPS_FROM_NEAR = 100, 7
COLLAPSE = 1e6
"""The growth of the rows' curvatures that indicates a scale tending to 0. It means a thousandfold smaller scale."""


class _ProfileTerms(NamedTuple):
    """The unconstrained shared parameters, the `Profile._level` included in them, ``C`` and ``S⁻¹``."""

    shared: Array
    level: Array
    cross: Array
    inverse: Array


class Profile(Coupling):
    """The coupling of a loss with shared parameters.

    Attributes
    ----------
    absorbs_level
        Whether the first shared parameter absorbs any constant that is added to ``z``, as a threshold does.
    start
        On the host, a warm start: the shared parameters at nearby predictions, less their `_level`.
    """

    absorbs_level: bool = static()
    start: Array | None = None
    convex: ClassVar[bool] = False

    @traced_once
    def terms(self, sample: CouplingData, z: Array) -> LossTerms:
        z = xp.where(sample.ignored, 0, z)
        level = self._level(sample, z)
        shared, settled = opaque(_minimum, sample, z, None if self.start is None else self.start + level)

        def gradient(shared: Array) -> Array:
            (_, g, _), parameters = _row_terms(sample, z, shared, curvature=False)
            return parameters.gradient(g[..., 1:])

        def solve(vector: Array) -> Array:
            return _times(_inverse(stop_gradient(_hessian(*_row_terms(sample, z, found))), settled), vector)

        found = shared
        shared = implicit(gradient, found, solve)
        terms, parameters = _row_terms(sample, z, shared)
        values, g, d = terms
        cross, inverse = parameters.in_whole(d[..., 0, 1:]).mT, _inverse(_hessian(terms, parameters), settled)
        parts = _ProfileTerms(shared, level, cross, inverse)
        return LossTerms(values, g[..., 0], Coupled(d[..., 0, 0], parts, xp.ones(settled.shape), settled))

    def coupled_times(self, parts: _ProfileTerms, shift: Array) -> Array:
        return _times(parts.cross.mT, _times(parts.inverse, _times(parts.cross, shift)))

    def times(self, d: Coupled, shift: Array) -> Array:
        if not self.absorbs_level:
            return Coupling.times(self, d, shift)
        # The loss is invariant to adding a constant to z, so that direction is projected out of the damping.
        product = Coupling.times(self, d, _centred(shift, d))
        return product - _shares(d) * product.sum(axis=-1, keepdims=True)

    def gram(self, design: Design, d: Coupled) -> Array:
        if self.absorbs_level and design.fits_on_host:
            # Without an intercept the columns are not centred, and their means would cancel in the difference.
            design = DenseDesign(_centred(self.seen(design.written_out(), d.diagonal), d))
        cross = design.transposed_times(d.parts.cross)
        return design.gram(d.diagonal) - d.share * cross.T @ d.parts.inverse @ cross

    def blocks(self, sample: CouplingData, z: Array, d: Coupled) -> Blocks:
        shared, _, cross, inverse = d.parts
        (_, g, curvatures), parameters = _row_terms(sample, xp.where(sample.ignored, 0, z), shared)
        functions = beside(z, parameters.of_rows())
        jacobians, corrections = parameters.jacobians(), parameters.corrections(g[:, 1:])
        return SharedBlocks(functions, g, curvatures, inverse, inverse @ cross, shared, jacobians, corrections)

    def predictions(self, sample: CouplingData, z: Array, d: Coupled | None) -> Array:
        return beside(z, (d or self.terms(sample, z).d).parts.shared[..., None, :])

    def seen(self, shift: Array, weights: Array) -> Array:
        return shift - shift[..., xp.argmax(weights), None] if self.absorbs_level else shift

    def near(self, d: Coupled) -> Self:
        if not on_host() or not d.settled.all():
            return self
        starts = d.parts.shared - d.parts.level
        return self.replace(start=starts.reshape(-1, starts.shape[-1])[0])

    def _level(self, sample: CouplingData, z: Array) -> Array:
        """The mean of ``z`` for the parameter that absorbs it, and 0 for the others."""
        takes_up = self.absorbs_level & (xp.arange(sample.loss.shared_count) == 0)
        return xp.where(takes_up, z.mean(axis=-1, keepdims=True), 0)


def total_curvature(d: Coupled) -> Array:
    return xp.abs(d.diagonal).sum(axis=-1)


def _shares(d: Coupled) -> Array:
    return ratio(d.diagonal, d.diagonal.sum(axis=-1, keepdims=True))


def _centred(values: Array, d: Coupled) -> Array:
    """``values`` less their mean over the rows, weighted by curvature."""
    return values - xp.vecdot(_shares(d), values)[..., None]


def has_collapsed(theta: Array, d: Coupled, before: Array) -> Array:
    """Whether a shared scale is tending to 0, judged by how the `total_curvature` has grown from ``before``.

    The threshold is lower if the fit can interpolate, since reaching the higher one would take many costly steps.
    """
    curvature = total_curvature(d)
    interpolates = xp.count_nonzero(theta, axis=-1) * xp.vecdot(d.diagonal, d.diagonal) >= curvature**2
    return curvature > before * xp.where(interpolates, COLLAPSE, eps() ** -1.5)


def lacks_an_outcome(loss: Loss, y: Array, weights: Array) -> Array:
    """Whether the rows have no event, no count or no row of some class, as a refit's may. There is then no minimum."""
    if loss.censored:
        outcomes = loss.spells(y).event[:, None]
    elif loss.categorical:
        outcomes = 1.0 * (y[:, None] == xp.arange(loss.shared_count + 1))
    else:
        outcomes = y[:, None] if isinstance(loss, LogLinear) else xp.ones((len(y), 1))
    return (weights @ outcomes == 0).any(axis=-1)


class SharedBlocks(Blocks):
    """A row's functions are its ``z`` and the shared parameters that it reads.

    Attributes
    ----------
    response
        ``S⁻¹C``. A change Δz moves the optimal ``shared`` parameters by ``−S⁻¹C·Δz``.
    jacobians
        (rows, functions after the first, parameters), or None if each row reads them all.
    corrections
        Each row's `Shared.window_correction`, or None without windows.
    """

    response: Array
    shared: Array
    jacobians: Array | None
    corrections: Array | None

    def extended(self, shift: Array, own: Array) -> Array:
        change = own - shift @ self.response.T
        return beside(shift, change[..., None, :] if self.jacobians is None else xp.inner(change, self.jacobians))

    def collected(self, slopes: Array) -> tuple[Array, Array]:
        own = slopes[..., 1:].sum(axis=-2) if self.jacobians is None else xp.tensordot(slopes[..., 1:], self.jacobians)
        return slopes[..., 0] - own @ self.response, own

    def predictions(self, shift: Array, own: Array) -> Array:
        return beside(self.z[:, 0] + shift, (self.shared + own - shift @ self.response.T)[..., None, :])

    def held_out(self, moved: Array, design: Design, steps: Callable[[], Array]) -> Array:
        if self.jacobians is None:
            return moved
        by_columns, own = xp.split(steps(), [design.size], axis=1)
        return beside(moved[:, 0], self.shared + own - by_columns @ design.transposed_times(self.response).T)

    def leverage(self, of_blocks: Array, variances: Callable[[], Array]) -> Array:
        """The leverages ``of_blocks``, corrected to the windows' natural form, in which the rows' Hessians add up.

        ``variances()`` is the covariance matrix of each row's functions.
        """
        if self.corrections is None:
            return of_blocks
        return of_blocks - xp.vecdot(self.corrections, xp.diagonal(variances(), axis1=1, axis2=2)[:, 1:])

    def changes(self, shift: Array) -> Array:
        if self.jacobians is None:
            return shift
        return beside(shift[:, 0], xp.einsum("imk,ik->im", self.jacobians, shift[:, 1:]))

    def with_slopes(self, slopes: Array) -> tuple[Blocks, Array]:
        """A metric may depend on parameters outside the row's window, so its gradient is added as one more function."""
        if self.jacobians is None:
            return self, slopes
        z, g = (xp.pad(each, ((0, 0), (0, 1))) for each in (self.z, self.g))
        jacobians = xp.concatenate([self.jacobians, slopes[:, None, 1:]], axis=1)
        wider = self.replace(z=z, g=g, d=xp.pad(self.d, ((0, 0), (0, 1), (0, 1))), jacobians=jacobians)
        return wider, beside(slopes[:, 0], xp.eye(jacobians.shape[1])[-1])


def _row_terms(
    sample: CouplingData, z: Array, shared: Array, curvature: bool = True
) -> tuple[LossTerms, RowParameters]:
    """Each row's weighted loss and derivatives in its ``z`` and its shared parameters, and the `RowParameters`."""
    loss, y, weights, ignored = sample
    parameters = row_parameters(loss, y, shared)

    def weighted(array: Array) -> Array:
        spread = (..., *(None,) * (array.ndim - z.ndim))
        return weights[spread] * if_needed(ignored, lambda: xp.where(ignored[spread], 0, array), lambda: array)

    joined = beside(z, parameters.of_rows())
    return LossTerms(*map(weighted, loss.of_window.terms(y, joined, joined.shape[-1], curvature))), parameters


def _hessian(terms: LossTerms, parameters: RowParameters) -> Array:
    """``S``."""
    return parameters.hessian(terms.g[..., 1:], terms.d[..., 1:, 1:])


def _inverse(hessian: Array, settled: Array) -> Array:
    """``S⁻¹``, or 0 where the parameters have no minimum, which holds them fixed."""
    known = settled[..., None, None]
    return known * _inverses(xp.where(known, hessian, xp.eye(hessian.shape[-1])))


def _inverses(matrices: Array) -> Array:
    if matrices.shape[-1] == 1:
        return 1 / matrices
    return inverses(matrices.reshape(-1, *matrices.shape[-2:])).reshape(matrices.shape)


def _times(matrices: Array, vectors: Array) -> Array:
    return vectors @ matrices.T if matrices.ndim == 2 else (matrices @ vectors[..., None])[..., 0]


class _LineSearchState(NamedTuple):
    """The best point so far, and the next trial, which is ``point + length · direction``.

    ``decrement`` is the Newton decrement ``gᵀS⁻¹g``, and ``size`` that of the loss's terms.
    """

    point: Array
    direction: Array
    length: Array
    value: Array
    decrement: Array
    size: Array
    settled: Array
    steps: Array


def _minimum(sample: CouplingData, z: Array, near: Array | None) -> tuple[Array, Array]:
    """The optimal shared parameters, and whether they were found. The warm start ``near`` is tried first."""
    link = sample.loss.link
    assert isinstance(link, Shared)
    weights, ignored = (xp.broadcast_to(each, z.shape) for each in (sample.weights, sample.ignored))
    sample, shape = sample._replace(weights=weights, ignored=ignored), (*z.shape[:-1], link.count)
    if near is not None and (found := _descend(sample, z, xp.broadcast_to(near, shape), _STEPS_FROM_NEAR))[1].all():
        return found
    start = link.free(sample.loss.shared_start(sample.y, z, weights))
    return _descend(sample, z, xp.broadcast_to(start, shape), _STEPS)


def _descend(sample: CouplingData, z: Array, start: Array, limit: int) -> tuple[Array, Array]:
    """Minimize over the shared parameters by Newton's method. Each iteration evaluates one trial of the line search."""
    small = by_precision(1e-12, 1e-6)

    def advance(last: _LineSearchState, given: tuple[Array, Array, Array]) -> _LineSearchState:
        weights, ignored, z = given
        point = last.point + last.length[..., None] * last.direction
        terms, parameters = _row_terms(sample._replace(weights=weights, ignored=ignored), z, point)
        value, size = terms.values.sum(axis=-1), xp.abs(terms.values).sum(axis=-1)
        bound = xp.maximum(size, weights.sum(axis=-1))  # bounds the decrement of a damped step
        gradient = parameters.gradient(terms.g[..., 1:])
        direction, decrement, definite = _newton_step(gradient, _hessian(terms, parameters), bound)
        # On the way to a minimum that is infinitely far, the decrement shrinks only by a factor of e each time.
        settled = definite & (decrement <= small * size) & (decrement <= last.decrement / 4)
        # On an exponential tail Newton steps have constant length. Double them while they gain, and otherwise stop.
        repeats = (last.steps > 0) & (xp.vecdot(direction - 0.8 * last.direction, last.direction) > 0)
        length = xp.where(repeats & (decrement > size / 100), xp.maximum(2 * last.length, 1), 1)
        # A trust region that at most doubles, since a user's loss may be inaccurate at extreme values.
        radius = xp.maximum(2 * greatest_of_each(xp.abs(point - last.point)), 2)
        length = xp.minimum(length, radius / greatest_of_each(xp.abs(direction)))
        length *= ~(repeats & definite & (decrement < small**0.5 * size))
        point = xp.where(settled[..., None], point + direction, point)
        taken = _LineSearchState(point, direction, length, value, decrement, size, settled, last.steps + 1)
        # A large Armijo constant, 0.1, rejects steps that overshoot into a region where the loss is flat.
        required_gain = xp.where(
            last.steps > 0, xp.minimum(last.length, 1) * last.decrement / 10 - eps() ** 0.5 * last.size, 0
        )
        lower = xp.isfinite(value + decrement) & (value <= last.value - required_gain)
        return choose(lower, taken, last._replace(length=last.length / 4 * (last.steps > 0), steps=last.steps + 1))

    def unfinished(search: _LineSearchState) -> Array:
        promising = (search.length > 0) & (search.length * search.decrement > small / 30 * search.size)
        return ~search.settled & promising & (search.steps < limit)

    zero = xp.zeros(z.shape[:-1])
    length = xp.where(lacks_an_outcome(sample.loss, sample.y, sample.weights), zero, 1)
    first = _LineSearchState(start, 0 * start, length, zero + np.inf, zero + np.inf, zero, zero > 0, zero.astype(int))
    end = batched_loop(unfinished, advance, first, (sample.weights, sample.ignored, z))
    return end.point, end.settled


def _newton_step(gradient: Array, hessian: Array, bound: Array) -> tuple[Array, Array, Array]:
    """The step, its decrement, and whether the Hessian looks positive definite. If not, its diagonal is raised."""
    inverse = _inverses(hessian)
    direction, diagonal = -_times(inverse, gradient), xp.diagonal(hessian, axis1=-2, axis2=-1)
    definite = ((diagonal > 0) & (xp.diagonal(inverse, axis1=-2, axis2=-1) > 0)).all(axis=-1)
    definite &= xp.vecdot(gradient, direction) <= 0

    def raised() -> Array:
        own = xp.maximum(xp.abs(diagonal), ratio(gradient**2, bound[..., None]))
        downhill = -_times(_inverses(diagonally_dominant(hessian, xp.where(own > 0, own, 1))), gradient)
        return xp.where(definite[..., None], direction, downhill)

    step = if_needed(~definite, raised, lambda: direction)
    return step, -xp.vecdot(gradient, step), definite
