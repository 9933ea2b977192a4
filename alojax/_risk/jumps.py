"""The expected jumps in ALO as columns enter or leave under an ℓ1 penalty, as a term for its derivatives.

ALO's derivative with the support held fixed always favours less shrinkage, since the cost of a further column comes as
a jump. Column j is active if ``|cⱼ| > λⱼ``, where ``cⱼ`` is its correlation with the partial residuals, of standard
deviation ``σⱼ``, and ``λⱼ`` is its threshold. Adding Gaussian noise of standard deviation ``β·σⱼ`` makes that a
probability ``Pⱼ``, which is smooth. With ``Jⱼ`` the jump in the risk when the column enters, the added derivative is

    Σⱼ Jⱼ·((1 + β²)·dPⱼ + (Pⱼ − [coefⱼ ≠ 0])·d(λⱼ²) / 2σⱼ²)

The first term is the cost of being active, and the second that of shrinkage.
"""

import equinox as eqx
import jax
import jax.numpy as jnp

from .._backend.arrays import Array, stop_gradient
from .._data.rows import on_rows
from .._model.metric import orientation, score
from .._solvers.problem import Problem
from ..penalties._forms import L1
from .scoring import Rows, Scorer

_BLUR = 0.5
"""β. A smaller one gives a rougher derivative, and a larger one leads to a stronger penalty."""


def with_expected_jumps(risk: Array, problem: Problem, scorer: Scorer, theta: Array, rows: Rows) -> Array:
    """The same value of the risk. Under an ℓ1 penalty, its derivatives include the expected jumps."""
    if not isinstance(problem.form, L1):
        return risk
    jumps = _expected_jumps(problem, scorer, theta, rows)
    return risk + jnp.where(jnp.isfinite(jumps), jumps - stop_gradient(jumps), 0)


def _expected_jumps(problem: Problem, scorer: Scorer, theta: Array, rows: Rows) -> Array:
    """A term whose derivative is the sum at the top of this file. Its value means nothing."""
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
    """The derivative of the signed risk, times the total weight, in each held-out prediction."""
    slopes, metric = orientation(scorer.metric) * scorer.sensitivity(fitted, held).slopes, scorer.metric
    if metric is None or not scorer.pooled:
        return slopes
    # For a pooled metric those are the loss's slopes, in other units. They are used only if the metric has no slope of
    # its own, as the AUC has none.
    own = jax.grad(lambda z: score(metric, scorer.y, z, scorer.tested)[0])(held) * scorer.tested.sum()
    return jnp.where(own.any(), own, slopes)
