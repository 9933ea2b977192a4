"""A problem with its kinks rounded off: each non-smooth term is replaced by its Moreau envelope.

A kink becomes a spring, which the term's multiplier preloads. With the right multipliers the solution is the same
however soft the springs are. With stiff ones, so are its derivatives and its ALO: a spring holds a row on its margin,
a group at 0 or two coefficients together. So everything that is written for smooth problems serves the others too.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._batch import opaque
from .._curvature.hessian import loss_diagonal
from .._precision import by_precision, eps
from .._problem import Problem
from ..penalties._base import Form, Structured, coefficients_of
from .newton import safe_curvature


def stiff() -> float:
    """The softness at which a solution is read, which is also the relative error that the springs leave in ALO."""
    return by_precision(1e-7, 2e-4)


class Duals(NamedTuple):
    """The multipliers that a solution does not reveal.

    Attributes
    ----------
    rows
        For a kinked loss, each row's slope per unit of weight.
    terms
        For a generalized lasso, each term's force per unit of strength.
    """

    rows: Any
    terms: Any


class Units(NamedTuple):
    """What springs of softness 1 are measured by.

    Attributes
    ----------
    width
        For a kinked loss, the spread of the labels over the greatest slope.
    curvatures, energy
        The diagonal of a typical Hessian, and the size of the loss's changes.
    """

    width: Array
    curvatures: Array
    energy: Array


class Rounded(Problem):
    """A problem whose kinked loss is rounded over a ``width``, and preloaded by ``duals``."""

    duals: Any = None
    width: Any = None

    @property
    def nonsmooth(self) -> bool:
        return False

    def _nearest(self, v: Array, width: Array) -> Array:
        return jax.vmap(self.loss.proximal)(self.y, v, jnp.broadcast_to(width, v.shape))

    def unit_slopes(self, z: Array) -> Array:
        v = z + self.width * self.duals
        nearest = self._nearest(v, self.width)
        pressed, own = (v - nearest) / self.width, jax.vmap(jax.grad(self.loss, 1))(self.y, nearest)
        # Away from a kink the two agree, and the loss's own slope has not been through a subtraction.
        return jnp.where(abs(pressed - own) * self.width <= 2 * eps() * abs(v), own, pressed)

    def slopes(self, z: Array) -> Array:
        return self.weights * self.unit_slopes(z)

    def remainders(self, z: Array, moves: Array, reach: Array) -> Array:
        """The forces that mend a step's passing of kinks, if a unit force moves each row by its ``reach``."""
        slopes, stiffness = jax.jvp(self.unit_slopes, (z,), (jnp.ones_like(z),))
        width = reach * self.weights
        defect = z + moves - self._nearest(z + moves + width * (slopes + stiffness * moves), width)
        return (self.weights * stiffness + jnp.where(width > 0, 1 / reach, 0)) * defect


class Softened(Form):
    """``strength`` times a structured form, whose term is rounded at a ``step`` and preloaded by ``duals``.

    Attributes
    ----------
    reach
        How far a unit force typically moves each of the term's arguments.
    mixing
        If given, the springs act on these combinations of the arguments, which are orthonormal in the coefficients.
    """

    whole: Structured
    strength: Array
    step: Array
    duals: Array
    reach: Array
    mixing: Array | None = None
    quadratic: ClassVar[bool] = False
    stiff: ClassVar[bool] = True

    def forces(self, arguments: Array) -> Array:
        if self.mixing is None:
            return self.whole.term.excess(arguments + self.step * self.duals, self.step * self.strength) / self.step
        return self._preload() + self.stretch(arguments) / self.step

    def _preload(self) -> Array:
        return self.whole.term.excess(self.duals * self.step, self.step * self.strength) / self.step

    def stretch(self, arguments: Array) -> Array:
        """``mixingᵀ · mixing · arguments``, for each output."""
        assert self.mixing is not None
        each = arguments.reshape(len(arguments), -1)
        return jnp.einsum("kam,ka->mk", self.mixing, jnp.einsum("kam,mk->ka", self.mixing, each)).reshape(
            arguments.shape
        )

    def smooth(self, theta: Array) -> Array:
        return self.strength * self.whole.value(theta)

    def gradient(self, theta: Array) -> Array:
        whole, rest = self.whole, self.strength * self.whole.gradient(theta)
        if self.mixing is None or whole.matrix is None:
            return rest + whole.spread(self.forces(whole.arguments(theta)), len(theta))
        # Through the orthonormal rows themselves, the large entries of the mixing add no rounding.
        rows, each = self.mixing @ whole.matrix, theta.reshape(len(self.mixing), -1)
        springs = jnp.einsum("kaj,ka->kj", rows, jnp.einsum("kaj,kj->ka", rows, each[:, : whole.columns])) / self.step
        return (
            rest
            + whole.spread(self._preload(), len(theta))
            + jnp.zeros_like(each).at[:, : whole.columns].set(springs).ravel()
        )

    def hessian(self, theta: Array) -> Array:
        return jax.jacfwd(self.gradient)(theta)

    def held(self, theta: Array) -> Array:
        """In about how many directions the springs hold the solution."""
        return self.step * jnp.trace(self.hessian(theta) - self.strength * self.whole.hessian(theta))

    def remainder(self, theta: Array, step: Array) -> Array:
        forces, change = jax.jvp(self.forces, (self.whole.arguments(theta),), (self.whole.arguments(step),))
        return self.strength * self.whole.rest.remainder(theta, step) + self.imbalance(theta, step, forces + change)

    def imbalance(self, theta: Array, step: Array, forces: Array) -> Array:
        """What stands for the gradient at the end of a step, if the term should have these forces there.

        It frees what pulls too hard, and stops what has crossed a kink. Stiff springs would overdo both, and magnify
        rounding, so the prox is taken at the scale of the problem.
        """
        here = self.whole.arguments(theta)
        v = here + self.whole.arguments(step) + self.reach * forces
        defect = self.whole.term.excess(v, self.reach * self.strength) - self.reach * forces
        return self.whole.spread(jax.jvp(self.forces, (here,), (defect,))[1] + defect / self.reach, len(theta))


def with_reach(smooth: Problem, theta: Array, d: Array, root: Array) -> Problem:
    """With how far a unit force really moves the term's arguments, which on correlated columns is much further."""
    form = smooth.form
    assert isinstance(form, Softened)
    shape, size = form.duals.shape, len(theta)
    variances = jnp.sum(jax.vmap(form.whole.arguments)(root) ** 2, axis=0)
    moving = variances > 30 * form.step
    if form.mixing is None:
        reach = jnp.fmax(jnp.nanmedian(jnp.where(moving, variances, jnp.nan)), form.reach)
        return smooth.replace(form=dataclasses.replace(form, reach=reach))
    # A fused term, once released, opens against the curvature that the other coordinates cannot take up.
    openings = jax.vmap(lambda unit: form.whole.spread(form.stretch(unit.reshape(shape)), size))(
        jnp.eye(form.duals.size)
    )
    pulls = smooth.pull(smooth.bend(d, smooth.shift(openings))) + form.strength * openings @ form.whole.hessian(theta)
    whole = jnp.sum(pulls * openings, axis=1)
    curvatures = jnp.maximum(whole - jnp.sum((pulls @ root.T) ** 2, axis=1), eps() ** 0.75 * whole).reshape(shape)
    fused = jnp.any(form.mixing != 0, axis=1).T.reshape(shape) & (curvatures > 0)
    reach = jnp.where(fused, 1 / curvatures, jnp.maximum(variances, form.step))
    return smooth.replace(form=dataclasses.replace(form, reach=reach))


def first_duals(problem: Problem, theta: Array) -> Duals:
    """A guess from the solution alone."""
    form, z = problem.form, problem.predict(theta)
    rows = jnp.nan_to_num(jax.vmap(jax.grad(problem.loss, 1))(problem.y, z)) if problem.loss.kinked else None
    mapped = isinstance(form, Structured) and form.matrix is not None
    return Duals(rows, jnp.zeros_like(form.arguments(theta)) if isinstance(form, Structured) and mapped else None)


def slopes_of(problem: Problem, theta: Array, duals: Duals) -> Array:
    """``g``, which at a kink only the multipliers tell."""
    return problem.weights * duals.rows if problem.loss.kinked else problem.slopes(problem.predict(theta))


def forces_of(problem: Problem, theta: Array, duals: Duals) -> Array | None:
    """The multipliers of the penalty's term. Without a matrix, they balance the rest of the gradient."""
    if not isinstance(problem.form, Structured):
        return None
    if duals.terms is not None:
        return problem.strength * duals.terms
    return -problem.form.arguments(problem.gradient(theta, slopes_of(problem, theta, duals)))


def steepest(problem: Problem, rows: Array) -> Array:
    """The greatest of a kinked loss's multipliers."""
    slope = jnp.max(abs(rows) * (problem.weights > 0))
    return jnp.where(slope > 0, jnp.maximum(slope, eps() ** 0.5), 1)


def _spread(problem: Problem) -> Array:
    """By medians, since a kinked loss is often chosen for data with outliers."""
    target = jnp.where(problem.weights > 0, problem.y - problem.offset, jnp.nan)
    deviations = abs(target - jnp.nanmedian(target))
    return jnp.nan_to_num(jnp.nanmedian(jnp.where(deviations > 0, deviations, jnp.nan)), nan=1)


def units_of(problem: Problem, theta: Array, duals: Duals) -> Units:
    z, weights, width = problem.predict(theta), problem.weights, jnp.ones(())
    if problem.loss.kinked:
        width = _spread(problem) / steepest(problem, duals.rows)
        g, d = weights * duals.rows, weights / width
    else:
        g, d = problem.derivatives(z)
        d = safe_curvature(problem, z, g, d)
    curvatures = loss_diagonal(problem, d) + abs(problem.strength * problem.form.diagonal(theta))
    total = d.sum() if d.ndim == 1 else jnp.trace(d.sum(axis=0))
    return Units(width, curvatures, jnp.where(total > 0, abs(g).sum() ** 2 / total, 0))


def rounded(problem: Problem, rows: Array | None, forces: Array | None, units: Units, softness: Any) -> Problem:
    """The smooth problem whose springs are preloaded by these multipliers."""
    if isinstance(form := problem.form, Structured):
        assert forces is not None
        curvatures = coefficients_of(units.curvatures, form.columns, form.outputs)
        most, mean = (jnp.where(value > 0, value, 1) for value in (curvatures.max(initial=0), curvatures.mean()))
        softened = Softened(form, problem.strength, softness / most, forces, 1 / mean)
        problem = problem.replace(form=softened, strength=jnp.ones(()))
    if not problem.loss.kinked:
        return problem
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
    return Rounded(**fields, duals=rows, width=softness * units.width)


def stiffened(problem: Problem, theta: Array, duals: Duals) -> Problem:
    """The smooth problem that stands for a solved one."""
    forces, units = opaque(lambda *solved: (forces_of(*solved), units_of(*solved)), problem, theta, duals)
    smooth = rounded(problem, duals.rows, forces, units, stiff())
    if isinstance(form := smooth.form, Softened) and form.whole.matrix is not None:
        smooth = smooth.replace(form=dataclasses.replace(form, **opaque(_evened, form, theta)))
    return smooth


def gradient_at(smooth: Problem, theta: Array, g: Array) -> Array:
    """The gradient of a smooth problem, or of a stiffened one at the solution that it stands for."""
    if isinstance(form := smooth.form, Softened) and form.mixing is None and not smooth.loss.kinked:
        rest = smooth.pull(g) + form.strength * form.whole.gradient(theta)
        return rest + form.whole.spread(form.duals, len(theta)) + form.imbalance(theta, 0 * theta, form.duals)
    return smooth.gradient(theta, g)


def _evened(form: Softened, theta: Array) -> dict[str, Any]:
    """Springs of equal strength in all directions. One per term would barely stop a long run from bending slowly."""
    matrix, arguments = form.whole.matrix, form.whole.arguments(theta)
    assert matrix is not None
    v = arguments + form.step * form.duals
    fused = abs(v) <= abs(form.whole.term.excess(v, form.step * form.strength)) * (1 + by_precision(1e-6, 1e-3))

    def for_output(fused: Array) -> Array:
        left, values, _ = jnp.linalg.svd(matrix * fused[:, None], full_matrices=False)
        kept = values > 8 * eps() * len(values) ** 0.5 * values[0]
        return (left * fused[:, None] * jnp.where(kept, 1 / values, 0)).T

    bound = abs(form.whole.term.excess(2 * form.duals, form.strength))
    fused = (fused | (abs(form.duals) < bound * (1 - 64 * eps()))) & (form.strength > 0)
    mixing = lax.map(for_output, fused.reshape(len(v), -1).T)
    # A term that is not 0 keeps its full force, whatever the strength becomes.
    duals = jnp.where(fused, form.duals * (1 - 16 * eps()), 2 * form.duals + v / form.step)
    return {"mixing": mixing, "duals": duals}


def on_structure(smooth: Problem, theta: Array) -> Array:
    """A solution of a stiffened problem, with the zeros and ties exact that its springs hold to within rounding."""
    if not isinstance(form := smooth.form, Softened):
        return theta
    whole, arguments = form.whole, form.whole.arguments(theta)
    coef = coefficients_of(theta, whole.columns, whole.outputs)
    if whole.matrix is None:
        exact = whole.term.prox(arguments + form.step * form.duals, form.step * form.strength)
    else:
        exact = _tied(coef - whole.matrix.T @ form.stretch(arguments), abs(coef).max())
    return theta.reshape(-1, len(smooth.design)).at[:, : whole.columns].set(exact.T).ravel()


def _tied(coef: Array, size: Array) -> Array:
    """With the values that differ only by rounding made equal, or 0."""
    margin, order = by_precision(1e-12, 2e-6) * size, jnp.argsort(coef.ravel())
    ascending = jnp.where(abs(coef) <= margin, 0, coef).ravel()[order]
    first = lax.cummax(jnp.where(jnp.diff(ascending, prepend=-jnp.inf) > margin, jnp.arange(coef.size), 0))
    return jnp.zeros(coef.size).at[order].set(ascending[first]).reshape(coef.shape)
