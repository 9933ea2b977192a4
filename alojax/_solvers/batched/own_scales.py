"""Refits of a standardized model at their own column scales, on the design of all rows.

Let ``rⱼ`` be column j's scale in a refit's rows, divided by its scale in all rows. Rescaling the column is the same as
changing its penalty factors to ``l2ⱼ·rⱼ²`` and ``l1ⱼ·rⱼ``, so all refits can share one design.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import Array, ratio, total, totals, xp
from ..._backend.lapack import plus_diagonal, solve
from ..._inputs.sizes import is_sparse
from ...penalties._forms import L1, Diagonal, Form
from ..newton import Position, Step, minimize
from ..options import FAST
from ..problem import Problem
from ..smooth.newton_cg import stopping_for

_CANCELLED = 1e-6
"""A variance that is less than this share of the mean square has lost too many digits."""
_STEPS = 40


class _ScaledWeighting(NamedTuple):
    weights: Array
    ignored: Array
    strength: Array
    form: Form


class Rescaled(Problem):
    """A batch of refits whose form has a leading axis too."""

    @classmethod
    def of(cls, batch: Problem, ratios: Array) -> "Rescaled":
        return cls(**vars(batch.replace(form=rescaled_form(batch.form, ratios))))

    @property
    def weighting(self) -> Any:
        return _ScaledWeighting(self.weights, self.ignored, self.strength, self.form)


def rescaled_form(form: Form, ratios: Array) -> Form:
    """The penalty of refits whose columns' scales have these ratios to the design's."""
    if isinstance(form, L1):
        return form.replace(rest=form.rest.replace(l2=form.rest.l2 * ratios**2), l1=form.l1 * ratios)
    assert isinstance(form, Diagonal)
    return form.replace(l2=form.l2 * ratios**2)


def can_be_rescaled(problem: Problem) -> bool:
    form = problem.form.rest if isinstance(problem.form, L1) else problem.form
    return problem.regular and isinstance(form, Diagonal) and form.slope is None and problem.design.is_dense


def scale_ratios(batch: Problem, X: Any, scale: Array) -> tuple[Array, Array]:
    """On the host: each refit's r, and whether it is accurate. The design is that of ``X`` divided by ``scale``."""
    shares, design = batch.weights / total(batch.weights)[:, None], batch.design
    squares = design.squares(shares)
    variances = squares - design.transposed_times(shares) ** 2
    variances[:, len(scale) :] = 1  # the intercept needs no test
    lost = variances <= _CANCELLED * squares
    ratios = _ratios(batch, np.where(lost, 0, variances), scale)
    if lost.any() and (isinstance(X, np.ndarray) or is_sparse(X)):
        for column in np.flatnonzero(lost.any(axis=0)):
            values, which = X[:, [column]].toarray()[:, 0] if is_sparse(X) else X[:, column], lost[:, column]
            kept = shares[which] > 0
            lost[which, column] = (kept & (values != values[kept.argmax(axis=1), None])).any(axis=1)
    return ratios, total(lost) == 0


def traced_scale_ratios(batch: Problem, scale: Array) -> Array:
    """Each refit's r, traced. Columns are centred at one of its rows, so a constant one has a variance of exactly 0."""
    shares, values = (batch.weights / total(batch.weights)[:, None])[:, None], batch.design.written_out()
    apart = values - values.T[xp.argmax(batch.weights, axis=1), :, None]
    means, squares = totals(shares * apart, shares * apart**2)
    return _ratios(batch, squares - means**2, scale)


def _ratios(batch: Problem, variances: Array, scale: Array) -> Array:
    """``r = √variance``. A constant column gets the units of X or, if an intercept makes its coefficient 0, r = 1."""
    return xp.where(variances > 0, xp.sqrt(xp.abs(variances)), 1 if batch.intercept else 1 / scale)


def solve_with_own_kernels(batch: Problem, theta: Array) -> tuple[Array, Array, Array]:
    """For wide data with ridge on every column: the solutions, their predictions, and which converged.

    With Λ the penalty's Hessian and ``K = XΛ⁻¹Xᵀ``, the Newton step for a gradient v is ``−Λ⁻¹(v − Xᵀs)``, and ``−c``
    in the intercept, where ``(I + DK)s − Dc = DXΛ⁻¹v`` and ``Σs`` is the intercept's entry of v.
    """
    assert isinstance(batch.form, Diagonal)
    values, inverse = batch.design.written_out(), ratio(1, batch.strength[:, None] * batch.form.l2)
    kernels = np.array([(scaled := values * root[:, None]).T @ scaled for root in np.sqrt(inverse)])

    def propose(problem: Problem, theta: Array, gradient: Array, d: Array, near: Array, which: Array) -> Step:
        sides = np.stack([d * batch.shift(inverse[which] * gradient), d], axis=-1)
        by_gradient, by_level = solve(plus_diagonal(d[..., None] * kernels[which], 1), sides).transpose(2, 0, 1)
        level = batch.intercept * (gradient[:, -1] - total(by_gradient)) / total(by_level)
        direction = inverse[which] * (batch.transposed_times(by_gradient + level[:, None] * by_level) - gradient)
        direction[:, -1] -= level
        descends = np.vecdot(direction, gradient) <= 0
        return Step(direction, problem.shift(direction), np.zeros(len(theta)), descends, ~descends, which)

    thetas = np.tile(theta, (len(inverse), 1))
    start = Position(thetas, z := batch.predict(thetas), batch.terms(z))
    end, _, converged = minimize(batch, start, np.array(False), propose, np.arange(len(z)), stopping_for(FAST, _STEPS))
    # Where a loss is concave, the point might be a saddle.
    return end.theta, end.z, converged & (end.terms.d >= 0).all(axis=1)
