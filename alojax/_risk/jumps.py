"""What ALO's slope in the bounds of an ℓ1 penalty leaves out.

ALO jumps as a column enters, and between jumps less shrinkage always looks better. So blur each column's correlation
with the residuals by some more noise, and let it be active with the probability that this is past its bound. Its
activity costs one jump, which grows with the variance of the noise. Its shrinkage costs half a jump per squared bound,
in units of the correlation's own noise. The correlations move with the fit, which sets the rate at which they cross.
"""

import equinox as eqx
import jax
import jax.numpy as jnp

from .._backend.arrays import Array, stop_gradient
from .._data.rows import on_rows
from .._model.metric import orientation, score
from .._solvers.problem import Problem
from ..penalties._forms import L1
from .rows import Rows
from .scoring import Scorer

_BLUR = 0.5
"""The added noise, in units of a correlation's own. Less gives a rougher slope, and more a stronger penalty."""


def with_expected_jumps(risk: Array, problem: Problem, scorer: Scorer, theta: Array, rows: Rows) -> Array:
    """The same value. Under an ℓ1 penalty, its derivatives include the jumps."""
    if not isinstance(problem.form, L1):
        return risk
    jumps = _expected_jumps(problem, scorer, theta, rows)
    return risk + jnp.where(jnp.isfinite(jumps), jumps - stop_gradient(jumps), 0)


def _expected_jumps(problem: Problem, scorer: Scorer, theta: Array, rows: Rows) -> Array:
    """A term to add to the risk that JAX differentiates. Its value means nothing."""
    assert isinstance(problem.form, L1)
    columns = problem.design.size - problem.intercept
    bounds = problem.strength * problem.form.l1[:columns]
    ridge = stop_gradient(problem.strength * problem.form.rest.l2[:columns])
    fixed = eqx.combine(stop_gradient(eqx.filter(problem, eqx.is_array)), problem)
    coef, (z, held, leverage) = theta[:columns], stop_gradient((rows.fitted, rows.predictions, rows.leverage))

    held, (_, g, d) = on_rows(fixed.weights > 0, held, z), fixed.terms(fixed.linear(z))
    slopes, shift, d = fixed.linear(_slopes(scorer, z, held)), fixed.linear(held - z), fixed.diagonals(d)
    effects = stop_gradient(slopes) * (g + d * shift) / fixed.weights.sum()
    curvature, variance, effect = fixed.design.squares(jnp.stack([d * (1 - leverage), g**2, effects]))[:, :columns]

    usable = (variance > 0) & (curvature > 0)
    noise, jump = jnp.sqrt(jnp.where(usable, variance, 1)), jnp.where(usable, effect / (curvature + ridge), 0)
    gradient = problem.transposed_times(problem.slopes(problem.linear(rows.fitted)))
    correlation = curvature * coef - gradient[:columns]
    active = jax.scipy.special.ndtr((jnp.stack([correlation, -correlation]) - bounds) / (_BLUR * noise)).sum(axis=0)
    return jump @ ((1 + _BLUR**2) * active + stop_gradient(active - (coef != 0)) * (bounds / noise) ** 2 / 2)


def _slopes(scorer: Scorer, fitted: Array, held: Array) -> Array:
    """Of the risk times the total weight, in each held-out prediction."""
    slopes, metric = orientation(scorer.metric) * scorer.sensitivity(fitted, held).slopes, scorer.metric
    if metric is None or not scorer.pooled:
        return slopes
    # So far they are those of the loss, which has other units. They stand in only for a metric with none, as the AUC.
    own = jax.grad(lambda z: score(metric, scorer.y, z, scorer.tested)[0])(held) * scorer.tested.sum()
    return jnp.where(own.any(), own, slopes)
