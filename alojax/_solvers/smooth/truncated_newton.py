"""Newton's method for a `HessianFree` problem or a batch of its refits, with steps by conjugate gradients.

Two programs touch the rows: `evaluated` and `_move`, which runs conjugate gradients in float32. Gradients, and
so solutions, are in the working precision. Under an ℓ1 penalty each step stays in one orthant, as in Keskar, Nocedal,
Öztoprak and Wächter (2016).
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._backend.arrays import Array, Index, Numeric, dot, greatest_of_each, ratio, totals, xp
from ..._backend.choice import accelerator, on_host
from ..._backend.compilation import fetch, program
from ..._backend.control import choose, in_chunks, while_loop
from ..._backend.precision import by_precision
from ..._linalg.cg import conjugate_gradients
from ..._linalg.design import Design
from ..._linalg.factor import Factor
from ..._model.loss import LossTerms
from ...penalties._forms import L1
from ..newton import Position, Step, Stopping, minimize
from ..problem import Problem, SoftmaxProblem, Weighting
from .hessian_free import CACHED_NUMBERS, HessianFree
from .nonlinear_cg import BatchElement, descend

_STEPS, _PATIENCE, _PRODUCTS = 200, 10, 500
_FORCING, ROUGH_FORCING, _SOLVE_FORCING = 0.2, 0.05, 1e-5
"""By how much a residual must shrink: in a step, in one near the optimum, and in a `Factor`'s solve."""
_NEAR = 1e-4
"""A Newton decrement below this share of its scale is near the optimum."""
_MOST_AT_ONCE = 32
_CORRECTIONS = 4
"""How often a step is solved anew, with the coefficients that it took across 0 held there."""
_LEAST_DESCENT = 1e-3
"""As a share of that of a proximal gradient step."""


class Solutions(NamedTuple):
    """For a batch: the coordinates, the predictions, which stay on any accelerator, and which converged."""

    theta: Array
    z: Array
    converged: Array


class Refitted(NamedTuple):
    """As `Solutions`, but the predictions are ``z + shift`` if there is a shift, and all then share one ``z``."""

    theta: Array
    z: Array
    shift: Array | None
    converged: Array


class Evaluation(NamedTuple):
    """For a batch: the sums of the positive and of the negative losses, their gradient, ``Σ g²``, z and g."""

    sums: Array
    gradient: Array
    squares: Array
    z: Array
    g: Array


class _Decrements(NamedTuple):
    """Newton decrements ``−gradient · step``: the sum of all so far, and the last over its scale."""

    total: Array
    last: Array


class _Solve(NamedTuple):
    """Solutions and which converged, the `HessianFree.noise`, and the inverse of the Hessian's approximate diagonal."""

    found: Array
    solved: Array
    noise: Array
    inverse: Array


class _InCoordinates(SoftmaxProblem):
    """For `minimize`, with no array of rows on the host: the whole loss as that of one row, whose ``z`` is ``theta``.

    Its ``d`` is the rows' real predictions.
    """

    whole: HessianFree | None = None

    @property
    def outputs(self) -> None:
        return None

    def of_rows(self) -> HessianFree:
        assert self.whole is not None
        return self.whole.replace(**self.weighting._asdict())

    def terms(self, z: Array, curvature: bool = True) -> LossTerms:
        found = evaluated(self.of_rows(), z)
        return LossTerms(fetch(found.sums), fetch(found.gradient), found.z)

    def transposed_times(self, slopes: Array) -> Array:
        return slopes

    def diagonals(self, d: Any) -> Array:
        return xp.zeros((len(d), 1))


def solve_each(problem: HessianFree, weighting: Weighting, theta: Array, accuracy: Numeric = 0.0) -> Solutions:
    """Solve a `ready` problem for each of a batch of weightings.

    With an ``accuracy`` above 0, it stops after a step that is so small a share of the whole move from ``theta``.
    """
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(Problem)}
    batch, count = _InCoordinates(**fields | weighting._asdict(), whole=problem), len(weighting.strength)
    thetas = xp.tile(theta, (count, 1))
    # A step is `exact` once its decrement is small, so no other measure of its size is needed.
    stopping = Stopping(1.0, _STEPS, _PATIENCE, lambda problem, z, *_: xp.zeros(len(z)))
    propose, none = functools.partial(_propose, accuracy), _Decrements(xp.zeros(count), xp.ones(count))
    end, _, converged = minimize(
        batch, Position(thetas, thetas, batch.terms(thetas)), np.array(False), propose, none, stopping
    )
    return Solutions(end.theta, end.terms.d, converged & xp.isfinite(end.terms.values).all(axis=-1))


def at_once(problem: HessianFree) -> int:
    """How many solves or refits make a batch: what the CPU's caches hold, or on an accelerator or in a trace, one."""
    numbers = problem.offset.shape[1] * (problem.design.rows + problem.design.size)
    return int(np.clip(CACHED_NUMBERS // numbers, 1, _MOST_AT_ONCE)) if on_host() and accelerator() is None else 1


def alone(problem: Problem) -> Weighting:
    """A problem's own weighting, as a batch of one."""
    return Weighting(*(xp.asarray(each)[None] for each in problem.weighting))


@program
def evaluated(problem: HessianFree, theta: Array) -> Evaluation:
    values, g, _ = problem.terms(z := problem.predict(theta), curvature=False)
    *sums, squares = totals(xp.maximum(values, 0), xp.minimum(values, 0), xp.einsum("bik,bik->bi", g, g))
    return Evaluation(xp.stack(sums, axis=-1), problem.transposed_times(g), squares, z, g)


def evaluated_alone(problem: HessianFree, theta: Array) -> Evaluation:
    """At a problem's own weighting, as a batch of one."""
    return evaluated(problem.weighted(alone(problem)), theta[None])


def refit_each(problem: HessianFree, weights: Array, theta: Array, z: Array, accuracy: Array | None) -> Refitted:
    """A `ready` problem at each row of ``weights``, from its solution and its z: exactly, or to this accuracy."""
    weighting = Weighting(weights, weights == 0, xp.full(len(weights), problem.strength))
    if accuracy is None or not problem.uses_nonlinear_cg:
        # Newton's last step is far longer than the error that it leaves.
        end = solve_each(problem, weighting, theta, 0.0 if accuracy is None else xp.minimum(4 * accuracy, 0.06))
        return Refitted(end.theta, end.z, None, end.converged)
    # The start is near and the objective is convex, so one run of conjugate gradients needs no line search after it.
    fewer = problem.weighted(weighting)
    gradient = fewer.gradient(theta, fewer.replace(ignored=problem.ignored).slopes(z[None]))
    move, shift = _solve(fewer, z[None], -gradient, xp.full(len(weights), accuracy), follows=True)
    return Refitted(theta + move.found, z[None], shift, move.solved)


def _propose(
    accuracy: Numeric, batch: Any, theta: Array, gradient: Array, z: Array, _: Array, past: _Decrements
) -> Step:
    problem, forcing = batch.of_rows(), xp.where(past.last < _NEAR, ROUGH_FORCING, _FORCING)
    follows, l1_slope = problem.uses_nonlinear_cg, xp.zeros(len(theta))
    if isinstance(problem.form, L1):
        (direction, solved, scale, _), l1_slope = _within_orthant(problem, theta, gradient, z, forcing)
    else:
        forcing = xp.minimum(forcing, xp.maximum(accuracy, ROUGH_FORCING)) if follows else forcing
        direction, solved, scale, _ = _solve(problem, z, -gradient, forcing, follows=follows)[0]
    # Where there is no minimum, as for separable classes, the scale falls as fast as the decrements do.
    decrement = -dot(gradient, direction) - l1_slope
    total = past.total + decrement
    is_rough_enough = decrement * (forcing**2 if follows else 1) <= accuracy**2 * (total if follows else past.total)
    is_small = is_rough_enough | (decrement <= by_precision(1e-5, 1e-3) ** 2 * scale)
    past = _Decrements(total, ratio(decrement, scale))
    return Step(direction, direction, l1_slope, solved & is_small, xp.zeros_like(solved), past)


def _solve(
    problem: HessianFree,
    z: Array,
    right: Array,
    forcing: Array,
    active: Array | None = None,
    start: Array | None = None,
    follows: bool = False,
) -> tuple[_Solve, Array | None]:
    """``H⁻¹(right − H·start)`` for each element of a batch, at its predictions and on its ``active`` coordinates.

    If it ``follows`` the loss, H changes along the way, and the second result is the change in the predictions.
    """
    # In units of its own size, a gradient near the optimum does not underflow.
    right = problem.on_gauge(right)
    size = greatest_of_each(xp.abs(right))
    per_size = ratio(1, size)[:, None]
    if active is not None:
        start = (xp.zeros_like(right) if start is None else per_size * start).astype(np.float32)
    scale = size.astype(np.float32) if follows else None
    found, shift = _move(problem, z, (per_size * right).astype(np.float32), scale, forcing, active, start)
    found = fetch(found)
    return found._replace(found=size[:, None] * found.found, noise=found.noise.astype(size.dtype)), shift


@program
def _move(
    problem: HessianFree,
    z: Array,
    right: Array,
    scale: Array | None,
    forcing: Array,
    active: Array | None,
    start: Array | None,
) -> tuple[_Solve, Array | None]:
    """`_solve` in float32. With the ``scale`` of ``right``, it follows the loss."""
    rough = problem.along_axes()
    z = z if scale is None else (z - z[..., :1]).astype(np.float32)
    d = rough.curvature_at(z)
    inverse = problem.approximate_inverse(diagonals := rough.diagonals(d))
    given, noise, shift = (rough.weighting, d, active), problem.noise(z, diagonals), None
    del diagonals

    def multiply(vectors: Array, given: tuple[Weighting, Array, Array | None]) -> Array:
        weighting, d, active = given
        product = rough.weighted(weighting).hessian_times(vectors, d, vectors)
        return product if active is None else active * product

    def precondition(vectors: Array, given: tuple[Weighting, Array, Array | None] = given) -> Array:
        own = inverse if given[2] is None else inverse.restricted(problem.by_output(given[2]))
        return problem.on_gauge(own.solve(problem.by_output(vectors)).reshape(vectors.shape))

    right = inverse.axes.along(right) if active is None or start is None else active * right - multiply(start, given)
    if scale is None:
        found, solved = conjugate_gradients(multiply, precondition, right, forcing, _PRODUCTS, given)
    else:
        members = BatchElement(rough.weighting, scale, noise)
        found, solved, shift = descend(rough, precondition, members, (z, d), right, forcing, _PRODUCTS)
    return _Solve(inverse.axes.back(found), solved, noise, inverse.inverse.ravel()), shift


def _within_orthant(
    problem: HessianFree, theta: Array, gradient: Array, z: Array, forcing: Array
) -> tuple[_Solve, Array]:
    """A step, which is ``solved`` if it is Newton's own, and the change in the ℓ1 term."""
    assert isinstance(problem.form, L1)
    l1 = problem.strength[:, None] * problem.form.l1
    active = (theta != 0) | (xp.abs(gradient) > l1) | (l1 == 0)
    # The Hessian is singular where a sliding column is active in all outputs, so the least urgent of those waits.
    urgency = problem.by_output(xp.where(theta != 0, xp.abs(theta), -ratio(l1, xp.abs(gradient))))
    waits = xp.arange(urgency.shape[1])[:, None] == xp.argmin(urgency, axis=1, keepdims=True)
    is_singular = problem.by_output(active).all(axis=1, keepdims=True) & problem.sliding_columns()
    active &= ~(waits & is_singular).reshape(theta.shape)
    signs = xp.sign(xp.where(theta != 0, theta, -gradient)) * (active & (l1 > 0))
    slope = active * (gradient + l1 * signs)

    def crosses(step: Array) -> Array:
        return signs * (theta + step) < 0

    def cut_short(step: Array) -> Array:
        return xp.where(crosses(step), -theta, step)

    def corrected(state: tuple[_Solve, Array, Array]) -> tuple[_Solve, Array, Array]:
        (step, *_), free, count = state
        free, step = free & ~crosses(step), cut_short(step)
        correction, _ = _solve(problem, z, -slope, forcing, free, step)
        return correction._replace(found=step + correction.found), free, count + 1

    none = _Solve(0 * theta, xp.zeros(len(theta), bool), xp.zeros(len(theta)), xp.zeros(theta.shape[1], np.float32))
    last, *_ = while_loop(
        lambda state: (state[2] == 0) | ((state[2] <= _CORRECTIONS) & crosses(state[0].found).any()),
        corrected,
        (none, active, xp.zeros((), int)),
    )
    # If cutting the step short has turned it uphill, a proximal gradient step takes its place.
    step, by_gradient = cut_short(last.found), cut_short(-slope * last.inverse)
    descends = dot(slope, step) < _LEAST_DESCENT * dot(slope, by_gradient)
    end = problem.slid(theta + choose(descends, step, by_gradient))
    solved = last.solved & (descends | (end == theta).all(axis=-1))
    return last._replace(found=end - theta, solved=solved), dot(l1, xp.abs(end) - xp.abs(theta))


class IterativeFactor(Factor):
    """The inverse Hessian of a `ready` problem at ``theta``, by conjugate gradients. A solve that fails gives NaN.

    Under an ℓ1 penalty it is that on the support, and the identity elsewhere.
    """

    problem: HessianFree
    theta: Array

    def whiten(self, vectors: Array) -> Array:
        return vectors

    def finish(self, white: Array) -> Array:
        return inverse_times(self.problem, self.theta, white, _SOLVE_FORCING)

    def unwhiten(self, steps: Array) -> Array:
        return steps

    def whiten_rows(self, design: Design, rows: Index) -> Array:
        raise TypeError("A Hessian-free problem has too many outputs to whiten its rows.")

    def variances(self) -> Array:
        raise TypeError("A Hessian-free problem has too many coordinates for the diagonal of its inverse.")


def inverse_times(problem: HessianFree, theta: Array, vectors: Array, forcing: Numeric) -> Array:
    """The solves of an `IterativeFactor`."""
    flat, active, one = vectors.reshape(-1, len(theta)), active_in(problem, theta), alone(problem)
    z = evaluated_alone(problem, theta).z

    def of_some(index: Index) -> Array:
        def repeated(array: Array) -> Array:
            return array if len(right) == 1 else xp.broadcast_to(array, (len(right), *array.shape[1:]))

        right, among = flat[index], None if active is None else active[None]
        weighting, at, among, forcings = jax.tree.map(repeated, (one, z, among, xp.full(1, forcing)))
        (found, solved, *_), _ = _solve(problem.weighted(weighting), at, right, forcings, among)
        return xp.where(solved[:, None], found if active is None else xp.where(active, found, right), np.nan)

    return in_chunks(of_some, len(flat), at_once(problem)).reshape(vectors.shape)


def active_in(problem: HessianFree, theta: Array) -> Array | None:
    """The coordinates that are free to move, or None if all are."""
    return (theta != 0) | (problem.strength * problem.form.l1 == 0) if isinstance(problem.form, L1) else None


def optimality(problem: HessianFree, support: Array | None, signs: Array, theta: Array) -> Array:
    """What stays 0 as the problem changes: the objective's gradient on the support, and the coefficients off it."""
    gradient = problem.gradient(theta, problem.slopes(problem.predict(theta)))
    if not isinstance(problem.form, L1):
        return gradient
    return xp.where(support, gradient + problem.strength * problem.form.l1 * signs, theta)
