"""Descent to a nearby local minimum under a weakly convex penalty, for a batch of problems, its *members*.

If the convex part is ℓ1, an active-set Newton method is used, and otherwise the proximal gradient method. No member's
steps depend on the others, so a refit reaches the same minimum in a batch as alone.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import Array, greatest_of_each, overwrite, ratio, total, totals, xp
from ..._backend.control import at_size, batched_loop, if_any, while_loop
from ..._backend.lapack import cholesky, diagonal_of, plus_diagonal
from ..._backend.memory import padded_sizes
from ..._backend.precision import by_precision, eps
from ..._linalg.design import DenseDesign
from ...penalties._forms import L1, Form, Structured
from ...penalties._weakly_convex import Concave, WeaklyConvex
from ..batched.batched_refits import Hessians
from ..kinked.proximal_gradient import FistaState, advance, at_rest
from ..l1.active_set import TIE_MARGIN, l1_step
from ..newton import Step, Stopping, minimize, point_at, relative_size, safe_curvature
from ..problem import Problem

_ENTERING = 8
"""In one round, this many columns may enter, plus a quarter of the number that are active."""
_ROUGH = 0.02
"""At the intermediate strengths of a path, the iteration ends at a Newton step of this `relative_size`."""
_SHARES = np.array([1, 0.95, 0.7, 0])
"""A step uses the first of these shares of the concave part's Hessian that leaves the total positive definite. A share
of 0 gives the local linear approximation of Zou and Li (2008)."""
_FLOOR = (1e-10, 1e-5)
"""In float64 and float32: a ridge, relative to the diagonal, that makes a semidefinite matrix definite."""
_PROXIMAL_STEPS = (150, 2000)
"""The most steps at an intermediate strength, and at the last."""


class MemberWeighting(NamedTuple):
    """The fields of `Members` that have a leading axis."""

    weights: Array
    ignored: Array
    strength: Array
    ratios: Array | None


class Members(Problem):
    """A batch of problems. Each member's columns are divided by its ``ratios``, if there are any."""

    form: WeaklyConvex
    ratios: Array | None = None

    @property
    def weighting(self) -> Any:
        return MemberWeighting(self.weights, self.ignored, self.strength, self.ratios)

    def weighted(self, weighting: Any) -> "Members":
        return self.replace(**weighting._asdict())

    def shift(self, direction: Array) -> Array:
        return super().shift(self.per_ratio(direction))

    def transposed_times(self, slopes: Array) -> Array:
        return self.per_ratio(super().transposed_times(slopes))

    def per_ratio(self, values: Array) -> Array:
        return values if self.ratios is None else values / self.ratios

    def concave(self) -> Concave:
        return self.form.concave_at(self.strength, self.weights)


class Entering(NamedTuple):
    """For each member, the strength at which more coordinates enter.

    Attributes
    ----------
    strength
        The greatest strength at which a coordinate that is 0 would become nonzero.
    steady
        Whether the solution is constant down to that strength.
    by_coordinate
        Under an ℓ1 term, that strength for each coordinate: ``|gradient| / weight``.
    """

    strength: Array
    steady: Array
    by_coordinate: Array | None = None


class _Ridged(Concave):
    """A `Concave` form plus ``Σ l2·θ²/2``."""

    l2: Array

    def smooth(self, theta: Array) -> Array:
        return super().smooth(theta) + total(self.l2 * theta**2) / 2

    def gradient(self, theta: Array) -> Array:
        return super().gradient(theta) + self.l2 * theta


class _Gathered(Problem):
    """A batch in which each member is restricted to its own active coordinates, with the strength absorbed in the form.

    Attributes
    ----------
    images
        (members, coordinates, rows · outputs). Each coordinate's column of the design, or 0 for padding.
    l1, size_factor
        Each coordinate's ℓ1 weight, and a factor on the size of each member's steps, which loosens its goal.
    constant
        The loss's Hessian, if that is constant.
    """

    form: _Ridged
    images: Array
    l1: Array
    size_factor: Array
    constant: Array | None = None

    @property
    def weighting(self) -> Any:
        names = ("weights", "ignored", "strength", "form", "images", "l1", "size_factor", "constant")
        return {name: getattr(self, name) for name in names}

    def weighted(self, weighting: Any) -> "_Gathered":
        return self.replace(**weighting)

    def shift(self, direction: Array) -> Array:
        return (direction[:, None] @ self.images).reshape(-1, *self.offset.shape)

    def transposed_times(self, slopes: Array) -> Array:
        return (self.images @ slopes.reshape(len(slopes), -1, 1))[..., 0]

    def loss_hessians(self, d: Any) -> Array:
        images = self.images.reshape(*self.images.shape[:2], *self.offset.shape)
        if self.has_blocks:
            curved = (images.swapaxes(1, 2) @ d).swapaxes(1, 2)
        else:
            curved = self.curvature_times(d, images.swapaxes(0, 1)).swapaxes(0, 1)
        return curved.reshape(self.images.shape) @ self.images.mT


class ByActiveSets:
    """Newton's method on each member's nonzero coordinates, and those that most violate optimality."""

    def entering(self, members: Members, theta: Array, is_null: Array) -> Entering:
        sparse, z = _sparse(members), members.predict(theta)
        g, by_member = members.slopes(z), (len(z), -1)
        slopes, levels = totals(
            g.reshape(by_member) ** 2, (members.by_row(members.weights) * z).reshape(by_member) ** 2
        )
        noise = eps() * (4 * xp.sqrt(slopes) + 16 * xp.sqrt(levels / z[0].size))
        lengths = members.per_ratio(xp.tile(members.design.lengths(), members.outputs or 1))
        excess = xp.abs(members.transposed_times(g)) - noise[:, None] * lengths
        strengths = excess * ratio(1, sparse.l1)
        is_flat = (theta == 0) | (sparse.l1 == 0) | (xp.abs(theta) >= members.concave().high)
        steady = is_flat.all(axis=1) & ~sparse.rest.l2.any()
        return Entering(greatest_of_each(strengths * (theta == 0)), steady, strengths)

    def descend(
        self, members: Members, theta: Array, entering: Entering, is_null: Array, exact: Array
    ) -> tuple[Array, Array]:
        """A lower point, and whether it is a local minimum on the active set. Unless ``exact``, the goal is loose."""
        by_coordinate = entering.by_coordinate
        assert by_coordinate is not None
        sparse, goal = _sparse(members), by_precision(1e-7, 1e-4)
        support = (theta != 0) | (sparse.l1 == 0)
        violates = by_coordinate > members.strength[:, None] * (1 + by_precision(*TIE_MARGIN))
        # Rounding to float32 makes copies of a column tie exactly, so the stable sort keeps their order.
        shares = (by_coordinate * ratio(1, entering.strength)[:, None]).astype(np.float32)
        urgency = xp.where(support, np.float32(2), violates * shares)
        present, candidates = totals(1 * support, 1 * (urgency > 0))
        sizes = padded_sizes(min(theta.shape[1], 2 * members.offset.size + _ENTERING))
        wanted = xp.minimum(candidates, present + _ENTERING + present // 4)
        order, each = xp.argsort(-urgency, axis=1, stable=True), xp.arange(len(theta))[:, None]

        def within(count: int) -> tuple[Array, Array]:
            index = order[:, :count]
            # A copy of an earlier column has the same slope. If it entered, the two could stop at a saddle point.
            own = by_coordinate[each, index]
            ties = xp.abs(own[:, :, None] - own[:, None]) < by_precision(1e-7, 1e-5) * own[:, :, None]
            is_copy = (ties & np.tri(count, k=-1, dtype=bool)).any(axis=2) & ~support[each, index]
            used = (xp.arange(count) < wanted[:, None]) & ~is_copy
            part = _gathered(members, sparse, index, used, xp.where(exact, 1, goal / _ROUGH))
            start = point_at(part, theta[each, index])
            part = part.replace(constant=part.loss_hessians(start.terms.d)) if part.loss.quadratic else part
            end, _, converged = minimize(
                part, start, xp.array(False), _propose, None, Stopping(goal, 200, 8, _scaled_size)
            )
            return overwrite(xp.zeros_like(theta), (each, index), end.theta), converged & (present <= count)

        return at_size(xp.maximum(wanted.max(), 1), sizes, within)


def _sparse(members: Members) -> L1:
    sparse = members.form.as_sparse()
    assert sparse is not None
    return sparse


def _gathered(members: Members, sparse: L1, index: Array, used: Array, size_factor: Array) -> _Gathered:
    size, each = members.design.size, xp.arange(len(index))[:, None]
    if isinstance(members.design, DenseDesign):
        images = members.design.values[index % size]
    else:
        distinct, places = np.unique(index % size, return_inverse=True)
        images = members.design.columns(distinct).written_out()[places.reshape(index.shape)]
    images = images * (used if members.ratios is None else used / members.ratios[each, index])[..., None]
    if members.outputs is not None:
        in_output = index[..., None] // size == xp.arange(members.outputs)
        # Under a shift-invariant loss, project out the change of the outputs' mean, which does not affect it.
        in_output = in_output - members.loss.shift_invariant / members.outputs
        images = (images[..., None] * in_output[:, :, None]).reshape(*index.shape, -1)
    strength = members.strength[:, None]
    concave = members.form.replace(curvature=members.form.curvature[index]).concave_at(
        members.strength, members.weights
    )
    low, high = (xp.broadcast_to(knot, strength.shape) for knot in (concave.low, concave.high))
    form = _Ridged(concave.curvature, low, high, strength * sparse.rest.l2[index])
    fields = {name: value for name, value in vars(members).items() if name != "ratios"}
    fields |= {"form": form, "strength": xp.ones(len(index))}
    return _Gathered(
        **fields, images=images, l1=xp.where(used, strength * sparse.l1[index], 1), size_factor=size_factor
    )


def _scaled_size(problem: Any, *step: Array) -> Array:
    return problem.size_factor * relative_size(problem, *step)


def _propose(problem: Any, theta: Array, gradient: Array, d: Any, *unused: object) -> Step:
    """A Newton step with as much of the concave part's curvature as keeps the Hessian positive definite."""
    l1, form = problem.l1, problem.form
    member = (theta != 0) | (l1 == 0) | (xp.abs(gradient) > l1 * (1 + by_precision(*TIE_MARGIN)))
    by_loss = problem.loss_hessians(d) if problem.constant is None else xp.array(problem.constant)
    convex = Hessians.scaling(plus_diagonal(by_loss, form.l2))
    concavity = member * form.diagonal(theta) / convex.diagonal
    share, definite = _definite_share(convex.scaled * (member[:, None] & member[..., None]), concavity, member)
    floor = by_precision(*_FLOOR) * problem.loss.shift_invariant
    hessians = convex.replace(scaled=plus_diagonal(convex.scaled, share[:, None] * concavity + floor))

    step, l1_slope, _, exact, _ = l1_step(theta, gradient, l1, member, hessians)
    sound = definite & xp.isfinite(l1_slope)
    step, l1_slope = xp.where(sound[:, None], step, 0), xp.where(sound, l1_slope, 0)
    return Step(step, problem.shift(step), l1_slope, sound & exact & (share == 1), ~sound, None)


def _definite_share(convex: Array, concavity: Array, member: Array) -> tuple[Array, Array]:
    """The first share s in `_SHARES` for which ``convex + s·diag(concavity)`` is definite, and whether there is one."""
    shares = xp.asarray(_SHARES, convex.dtype)

    def attempt(state: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[Array, Array]:
        place = state[0] + 1
        lower = cholesky(plus_diagonal(xp.array(given[0]), shares[place, None] * given[1]))
        return place, xp.isfinite(total(diagonal_of(lower)))

    shifted, none = plus_diagonal(convex, xp.where(member, by_precision(*_FLOOR), 1)), xp.zeros(len(convex), int)
    place, definite = batched_loop(
        lambda state: ~state[1] & (state[0] < len(shares) - 1), attempt, (none - 1, none > 0), (shifted, concavity)
    )
    return shares[place], definite


class ByProximalSteps:
    """The accelerated proximal gradient method, with the concave part among the smooth terms."""

    def entering(self, members: Members, theta: Array, is_null: Array) -> Entering:
        """Only the top strength is computed: by bisection, as the least at which a proximal step stays at 0."""
        convex, none = _structured(members), xp.zeros(len(theta))

        def top() -> Array:
            step = ratio(1, _curvatures(members, theta)[:, 0])[:, None, None]
            v = -step * convex.arguments(members.transposed_times(members.slopes(members.predict(theta))))

            def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
                exponent, width = state
                left = convex.term.prox(v, step * 10 ** exponent[:, None, None])
                moves = xp.abs(left).max(axis=(1, 2)) > 1e-3 * xp.abs(v).max(axis=(1, 2))
                return exponent + xp.where(moves, width, -width), width / 2

            first = (none, xp.asarray(by_precision(32.0, 8.0)))
            return is_null * 10 ** while_loop(lambda state: state[1] > 1e-3, halve, first)[0]

        return Entering(if_any(is_null, top, lambda: none), none > 0)

    def descend(
        self, members: Members, theta: Array, entering: Entering, is_null: Array, exact: Array
    ) -> tuple[Array, Array]:
        convex, curvatures = _structured(members), _curvatures(members, theta)
        penalized = convex.transposed(xp.ones_like(convex.arguments(theta[0])), theta.shape[1]) > 0

        def step(state: tuple[FistaState, Array], given: Any) -> tuple[FistaState, Array]:
            own = members.weighted(given[0])
            strength = xp.where(given[2], 0, own.strength)
            smooth = _Smooth(convex.rest, strength, members.form.concave_at(strength, own.weights))

            def prox(v: Array, steps: Array) -> Array:
                coef = convex.term.prox(convex.arguments(v), (steps[:, 0] * strength)[:, None, None])
                return xp.where(penalized, convex.transposed(coef, v.shape[1]) * ~given[2][:, None], v)

            plain = own.replace(form=smooth, strength=xp.ones_like(strength))
            now = advance(plain, state[0], given[1], prox)
            return now, xp.where(now.lipschitz * now.energy <= given[3], -1, state[1] - 1)

        terms = members.terms(z := members.predict(theta))
        slopes, curvature = (each.reshape(len(z), -1) for each in (terms.g, _safe_diagonals(members, z, terms)))
        goal = ratio(total(xp.abs(slopes)) ** 2, total(curvature)) * xp.where(exact, by_precision(1e-16, 1e-10), 1e-6)
        first = at_rest(members, theta), xp.where(exact, *_PROXIMAL_STEPS[::-1])
        end, left = batched_loop(
            lambda state: state[1] > 0, step, first, (members.weighting, curvatures, is_null, goal)
        )
        return end.theta, (left < 0) | ~exact


class _Smooth(Form):
    """The smooth part of a penalty, ``strength · convex + concave``, with a strength for each member."""

    convex: Form
    strength: Array
    concave: Concave

    def smooth(self, theta: Array) -> Array:
        return self.strength * self.convex.smooth(theta) + self.concave.smooth(theta)

    def gradient(self, theta: Array) -> Array:
        return self.strength[:, None] * self.convex.gradient(theta) + self.concave.gradient(theta)

    def hessian_times(self, theta: Array, directions: Array) -> Array:
        by_convex = self.strength[:, None] * self.convex.hessian_times(theta, directions)
        return by_convex + self.concave.hessian_times(theta, directions)


def _structured(members: Members) -> Structured:
    assert isinstance(members.form.rest, Structured)
    return members.form.rest


def _safe_diagonals(members: Members, z: Array, terms: Any) -> Array:
    d = safe_curvature(members, z, terms)
    return xp.broadcast_to(members.diagonals(d), z.shape)


def _curvatures(members: Members, theta: Array) -> Array:
    """The metric of a proximal step: the largest curvature of any column for all columns, and the intercept's own."""
    d = _safe_diagonals(members, z := members.predict(theta), members.terms(z))
    squares = members.design.squares(d if members.outputs is None else d.max(axis=-1))
    each = members.per_ratio(members.per_ratio(xp.tile(squares, members.outputs or 1)))
    is_column = xp.arange(theta.shape[1]) % members.design.size < members.form.columns
    return xp.where(is_column, greatest_of_each(each * is_column)[:, None], each)
