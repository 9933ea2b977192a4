"""Newton's method for the members of a `Batch`, side by side, and the test of their solutions.

Each Newton step is found by conjugate gradients, so members on one design share every product with it. `examine` then
factors each member's own Hessian, to test the solution and give its leverages. Nothing here has a fallback: a member
that fails is left to `optimum.solve`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import Array, dot, greatest_of_each, overwrite, ratio, total, totals, xp
from ..._backend.choice import accelerator
from ..._backend.compilation import fetch, program
from ..._backend.control import batched_loop, choose, in_chunks
from ..._backend.lapack import diagonal_of, plus_diagonal
from ..._backend.memory import CHUNK_NUMBERS, device_chunk_size
from ..._backend.precision import as_floats, by_precision, eps
from ..._backend.tree import Tree, static
from ..._linalg.cg import conjugate_gradients
from ..._linalg.factor import by_cholesky, generic_vector
from ...penalties._forms import L1, Diagonal
from ..l1.active_set import TIE_MARGIN, l1_step, support_of
from ..newton import ARMIJO, relative_size, tolerance
from ..options import tie_tolerance
from ..smooth.newton_cg import FORCING
from .batch import NARROWEST, Batch

_ATTEMPTS = 3
"""A solve starts again from fresh factors up to so many times."""
_STEPS, _PRODUCTS, _L1_PRODUCTS, _L1_SOLVES = 60, 40, 200, 16
"""The most passes of `newton`, and products within one. Under an ℓ1 penalty the preconditioner is only the diagonal."""
_LEAST_CHUNK = 2**26
"""Fewer numbers than this at a time would leave an accelerator partly idle."""
_ROUNDINGS = 64
"""A sum over the rows is off by at most about so many units of rounding."""
_FLOOR = (1e-9, 1e-5)
"""In float64 and float32: under an ℓ1 penalty, this share of the diagonal is added to it. Where columns are dependent,
the step then goes far along their null direction, until one of them leaves."""
_WORST_CONDITION = (1e7, 1e2)
"""In float64 and float32: a Hessian is singular if its inverse lengthens a whitened vector by more."""


def solve_batch(batch: Batch, theta: np.ndarray, cold: bool, count: int | None = None) -> "Examined":
    """Solve each member from its ``theta``, and test it. If ``cold``, the batch's ``inverse`` is of no use yet.

    Any members after the first ``count`` are padding. The result's arrays are where the batch's are, but for
    ``optimal``, which is on the host.
    """
    sparse, size = isinstance(batch.form, L1), theta.shape[1]
    for attempt in range(1 - (cold and not sparse), _ATTEMPTS + 1):
        if attempt:
            theta, converged = fetch(newton(batch, theta, as_floats(tolerance()))[::2])
        width = _width(batch, theta) if sparse else size
        found = examine(batch, theta, width, _factored_at_once(batch, len(theta), width), np.array(count or len(theta)))
        # Only the solver knows that no other column would enter.
        if (optimal := fetch(found.optimal) & (converged if sparse else True)).all():
            break
        batch = batch.replace(inverse=found.inverse)
    return found._replace(optimal=optimal)


def _width(batch: Batch, theta: np.ndarray) -> int:
    """One that holds every support, with its free coordinates: exactly on the host, and else one of a few."""
    assert isinstance(batch.form, L1)
    needed = int(((theta > 0) | (theta < 0)).sum(axis=1).max()) + len(batch.form.rest.free)
    if accelerator() is not None:
        needed = NARROWEST * 4 ** math.ceil(math.log(max(needed / NARROWEST, 1), 4))
    return min(needed, theta.shape[1])


def _factored_at_once(batch: Batch, members: int, width: int) -> int:
    """How many Hessians to form at a time. The host stays within its caches; a device skips chunks of padding."""
    numbers = width * batch.design.rows
    if (held := accelerator()) is None:
        return max(CHUNK_NUMBERS // 8 // numbers, 1)
    numbers += 6 * width**2
    wanted = members if held.shares > 1 else max(members // 8, _LEAST_CHUNK // numbers, 8)
    return min(wanted, members, held.shares * device_chunk_size(numbers))


class _BatchState(NamedTuple):
    """The next point to try is ``theta + length · direction``.

    ``bound`` is the objective at theta, rounded up. ``left`` counts the passes left, and is −1 once it has converged.
    """

    theta: Array
    direction: Array
    length: Array
    bound: Array
    slope: Array
    left: Array


def newton(batch: Batch, theta: np.ndarray, goal: Array) -> tuple[Array, Array, np.ndarray]:
    """From ``theta``: the solutions, their predictions, and which converged.

    Each pass evaluates one point. If that meets Armijo's condition it takes the next Newton step δ, and otherwise it
    halves the last. The last step is one whose size ``√(δᵀHδ / Σ|d|)`` is within ``goal`` times the typical residual
    ``Σ|g| / Σ|d|``. This one loop compiles in half the time of `minimize`, whose damping it lacks.
    """
    zeros = np.zeros(len(theta), theta.dtype)
    found, z, left = _iterate_from(batch, _BatchState(theta, theta, zeros, zeros + np.inf, zeros, zeros + _STEPS), goal)
    return found, z, fetch(left) < 0


@program
def _iterate_from(whole: Batch, start: _BatchState, goal: Array) -> tuple[Array, Array, Array]:
    propose = _step_on_supports if isinstance(whole.form, L1) else _step

    def iterate(last: _BatchState, weighting: Any) -> _BatchState:
        batch, theta = whole.weighted(weighting), last.theta + last.length[:, None] * last.direction
        values, g, d = batch.terms(z := batch.predict(theta))
        loss, magnitude, slopes, curvatures, level = totals(
            values, xp.abs(values), xp.abs(g), xp.abs(d), xp.abs(d) * z**2
        )
        penalty = batch.strength * batch.form.value(theta)
        accepted = loss + penalty <= last.bound + ARMIJO * last.length * last.slope
        gradient = xp.where(accepted[:, None], batch.gradient(theta, g), 0)
        direction, slope, exact = propose(batch, theta, gradient, d)
        small = -slope <= ratio((goal * slopes) ** 2, curvatures) + (_ROUNDINGS * eps()) ** 2 * level
        bound = loss + penalty + _ROUNDINGS * eps() * (magnitude + xp.abs(penalty))
        left = xp.where(small & exact, -1, last.left - 1)
        stepped = _BatchState(theta, direction, xp.ones_like(slope), bound, slope, left)
        return choose(accepted, stepped, last._replace(length=last.length / 2, left=last.left - 1))

    def unfinished(state: _BatchState) -> Array:
        return (state.left > 0) & xp.isfinite(state.slope)

    end = batched_loop(unfinished, iterate, start, whole.weighting)
    theta = xp.where(end.left[:, None] < 0, end.theta + end.direction, end.theta)
    return theta, whole.predict(theta), end.left


class _MemberHessians(Tree):
    """Each member's Hessian, as a `System` that is solved by conjugate gradients."""

    weighting: Any
    d: Array
    diagonal: Array
    batch: Batch = static()
    solves: int = static(default=_L1_SOLVES)

    @classmethod
    def of(cls, batch: Batch, d: Array) -> "_MemberHessians":
        batch = batch.roughly()
        diagonal = d[:, :0]
        if isinstance(batch.form, L1):
            diagonal = batch.design.squares(xp.abs(d)) + batch.strength[:, None] * batch.form.rest.l2
        return cls(batch.weighting, d, diagonal, batch)

    def times(self, vector: Array) -> Array:
        product = self.batch.weighted(self.weighting).hessian_times(vector, self.d, vector)
        return product + by_precision(*_FLOOR) * self.diagonal * vector if self.batch.inverse is None else product

    def precondition(self, vector: Array) -> Array:
        inverse = self.weighting.get("inverse", self.batch.inverse)
        if inverse is None:
            return ratio(vector, self.diagonal)
        return vector @ inverse if inverse.ndim == 2 else (vector[:, None] @ inverse)[:, 0]

    def solve_to(self, forcing: float, member: Array | None, vector: Array) -> tuple[Array, Array]:
        """On the coordinates that are a ``member``, or on all. Also whether the residual shrank by ``forcing``."""
        return conjugate_gradients(
            lambda heading, given: given[0].times(heading) * (1 if given[1] is None else given[1]),
            lambda residual, given: given[0].precondition(residual),
            vector if member is None else member * vector,
            forcing,
            _L1_PRODUCTS if self.batch.inverse is None else _PRODUCTS,
            (self, member),
        )

    def solve(self, member: Array, vector: Array) -> Array:
        found, solved = self.solve_to(FORCING, member, vector)
        return xp.where(solved[:, None], found, np.nan)


def solve_hessians(batch: Batch, d: Array, vectors: Array) -> Array:
    """``H⁻¹v`` for each member of a smooth batch, to four digits or NaN. ``d`` has the rows' curvatures."""
    found, solved = _MemberHessians.of(batch, d).solve_to(1e-4, None, vectors)
    return xp.where(solved[:, None], found, np.nan)


def _step(batch: Batch, theta: Array, gradient: Array, d: Array) -> tuple[Array, Array, Array]:
    """Newton's step, the objective's slope along it, and whether it is exact, so that a small one proves optimality."""
    direction, solved = _MemberHessians.of(batch, d).solve_to(FORCING, None, -gradient)
    return direction, dot(gradient, direction), solved


def _step_on_supports(batch: Batch, theta: Array, gradient: Array, d: Array) -> tuple[Array, Array, Array]:
    """`_step` under an ℓ1 penalty. A column enters if its violation is a quarter of the worst."""
    assert isinstance(batch.form, L1)
    l1, hessians = batch.strength[:, None] * batch.form.l1, _MemberHessians.of(batch, d)
    support, excess = (theta != 0) | (l1 == 0), xp.abs(gradient) - l1 * (1 + by_precision(*TIE_MARGIN))
    urgency = xp.where(support, 0, ratio(excess, xp.sqrt(hessians.diagonal)))
    member = support | (urgency > greatest_of_each(urgency)[:, None] / 4)
    step = l1_step(theta, member * gradient, l1, member, hessians)
    return step.direction, step.slope, step.exact


@program
def is_unique(batch: Batch, theta: Array, z: Array) -> Array:
    """Whether each solution is the only one: its Hessian is regular, and no column at 0 ties with the support.

    A singular Hessian shows as a system that has no solution, or a very long one, for a generic right-hand side.
    """
    _, g, d = batch.terms(z)
    hessians, member, tied = _MemberHessians.of(batch, d), xp.ones(theta.shape, bool), xp.zeros(len(theta), bool)
    if isinstance(batch.form, L1):
        member, tied = support_of(batch, theta), _has_tie(batch, theta, batch.gradient(theta, g))
        scales = xp.sqrt(hessians.diagonal)
    else:
        assert batch.inverse is not None
        scales = ratio(1, xp.sqrt(diagonal_of(batch.inverse)))
    probe = member * scales * generic_vector(np.ones(theta.shape[1], bool))
    found, solved = hessians.solve_to(1e-3 / theta.shape[1] ** 0.5, member, probe)
    bounded = dot(found, probe) <= by_precision(*_WORST_CONDITION) * dot(hessians.precondition(probe), probe)
    return solved & bounded & ~tied


class Examined(NamedTuple):
    """Each member after one exact Newton step.

    Attributes
    ----------
    theta, z, g, d, q
        As in `PathSolutions`.
    inverse
        Of the Hessian, or None under an ℓ1 penalty.
    optimal
        Whether that step passed the optimality test.
    error
        The estimated relative rounding error of the factor.
    tied
        Under an ℓ1 penalty, whether a column at 0 ties with the support. Other solutions may then predict the same.
    """

    theta: Array
    z: Array
    g: Array
    d: Array
    q: Array
    inverse: Array | None
    optimal: Array
    error: Array
    tied: Array | None


@program
def examine(batch: Batch, theta: Array, width: int, at_once: int, count: Array) -> Examined:
    """Under an ℓ1 penalty, each support is gathered to ``width`` columns, and is not optimal if it has more."""
    z, form, every = batch.predict(theta), batch.form, xp.arange(len(theta))[:, None]
    _, g, d = batch.terms(z)
    gradient = batch.gradient(theta, g)
    index, used, fits, tied = None, None, xp.array(True), None
    if isinstance(form, L1):
        used, tied, l2 = support_of(batch, theta), _has_tie(batch, theta, gradient), form.rest.l2
        gradient = used * (gradient + batch.strength[:, None] * form.l1 * xp.sign(theta))
        if width < theta.shape[1]:
            index, fits = xp.argsort(~used, axis=1, stable=True)[:, :width], total(1 * used) <= width
            used, l2, gradient = (xp.take_along_axis(each, index, axis=1) for each in (used, l2, gradient))
        penalties = batch.strength[:, None] * l2
    elif isinstance(form, Diagonal):
        penalties = batch.strength[:, None] * form.l2
    else:
        penalties = batch.strength[:, None, None] * form.hessian(theta)

    values = batch.roughly().design.written_out()

    def factored(some: Any) -> tuple[Any, ...]:
        columns = values[some] if values.ndim == 3 else values if index is None else values[index[some]]
        hessians = (columns * d[some, None].astype(values.dtype)) @ columns.mT
        hessians = hessians.astype(z.dtype)
        hessians = plus_diagonal(hessians, penalties[some]) if penalties.ndim == 2 else hessians + penalties[some]
        hessians = hessians if used is None else hessians * (used[some, None] & used[some, :, None])
        root, error, _ = by_cholesky(hessians, max(eps(), float(np.finfo(values.dtype).eps)))
        white = root.astype(values.dtype) @ columns
        inverse = root.mT @ root
        step = (gradient[some, None] @ inverse)[:, 0]
        return (
            step,
            None if used is not None else inverse,
            xp.einsum("kji,kji->ki", white, white).astype(z.dtype),
            error,
            diagonal_of(hessians),
        )

    step, inverse, q, error, diagonal = in_chunks(factored, len(theta), at_once, count)
    step = step if index is None else overwrite(xp.zeros_like(theta), (every, index), step)
    shift = batch.shift(step)
    # The factor ignores a coordinate that has no curvature, which is right only if it has no slope either.
    ignores_slope = total(1 * ((diagonal == 0) & (gradient != 0))) > 0
    optimal = (relative_size(batch, z, g, d, shift) < tolerance()) & fits & ~ignores_slope
    if inverse is not None:
        # Where a loss is concave the factor may fail, and the diagonal then preconditions the next solve.
        inverse = xp.where(xp.isfinite(error)[:, None, None], inverse, ratio(1, abs(diagonal))[:, None] * xp.eye(width))
    return Examined(theta - step, z - shift, g - d * shift, d, q, inverse, optimal, error, tied)


def _has_tie(batch: Batch, theta: Array, gradient: Array) -> Array:
    """Ties that the ridge term breaks do not count, nor do those at the strength where the first column enters."""
    assert isinstance(batch.form, L1)
    l1 = batch.strength[:, None] * batch.form.l1
    ties = (theta == 0) & (l1 > 0) & (batch.form.rest.l2 == 0) & (xp.abs(gradient) > l1 * (1 - tie_tolerance()))
    tied, active = totals(1 * ties, 1 * ((theta != 0) & (l1 > 0)))
    return (tied > 0) & (active > 0)
